//! Joins tensors of one shape along their first axis, and parts them again.

use ortyard_shared::capability::tensor::{Elements, Tensor};

pub fn stack<'a>(tensors: impl Iterator<Item = &'a Tensor> + Clone) -> Tensor {
    let first = tensors.clone().next().expect("a batch is never empty");
    let (mut shape, mut packed, mut strings) = (first.shape.clone(), Vec::new(), Vec::new());
    shape[0] *= tensors.clone().count();
    for tensor in tensors {
        match &tensor.data {
            Elements::Packed(more) => packed.extend_from_slice(more),
            Elements::Strings(more) => strings.extend_from_slice(more),
        }
    }
    let data = first.datatype.width().map_or(Elements::Strings(strings), |_| Elements::Packed(packed.into()));
    Tensor { name: first.name.clone(), datatype: first.datatype, shape, data }
}

/// Share number `index` of `count` equal ones.
pub fn share(stacked: &Tensor, index: usize, count: usize) -> Tensor {
    let range = |length: usize| length / count * index..length / count * (index + 1);
    let data = match &stacked.data {
        Elements::Packed(all) => Elements::Packed(all.slice(range(all.len()))),
        Elements::Strings(all) => Elements::Strings(all[range(all.len())].to_vec()),
    };
    let mut shape = stacked.shape.clone();
    shape[0] /= count;
    Tensor { name: stacked.name.clone(), datatype: stacked.datatype, shape, data }
}
