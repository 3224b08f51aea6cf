//! Joins tensors of one shape along their first axis, and parts them again.

use ortyard_shared::capability::tensor::{Elements, Tensor};

pub fn stack<'a>(mut tensors: impl Iterator<Item = &'a Tensor>) -> Tensor {
    let mut stacked = tensors.next().expect("a batch is never empty").clone();
    for tensor in tensors {
        stacked.shape[0] += tensor.shape[0];
        match (&mut stacked.data, &tensor.data) {
            (Elements::Packed(all), Elements::Packed(more)) => all.extend_from_slice(more),
            (Elements::Strings(all), Elements::Strings(more)) => all.extend_from_slice(more),
            _ => unreachable!("an input has one datatype"),
        }
    }
    stacked
}

/// Share number `index` of `count` equal ones.
pub fn share(stacked: &Tensor, index: usize, count: usize) -> Tensor {
    let range = |length: usize| length / count * index..length / count * (index + 1);
    let data = match &stacked.data {
        Elements::Packed(all) => Elements::Packed(all[range(all.len())].to_vec()),
        Elements::Strings(all) => Elements::Strings(all[range(all.len())].to_vec()),
    };
    let mut shape = stacked.shape.clone();
    shape[0] /= count;
    Tensor { name: stacked.name.clone(), datatype: stacked.datatype, shape, data }
}
