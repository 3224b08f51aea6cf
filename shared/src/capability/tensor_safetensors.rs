//! Tensors as a safetensors file.

use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::tensor::{Datatype, Elements, Header, Tensor};
use crate::Failure;
use crate::failure::quoted;

const DATATYPES: [(Datatype, Dtype); 13] = [
    (Datatype::Bool, Dtype::BOOL),
    (Datatype::Uint8, Dtype::U8),
    (Datatype::Uint16, Dtype::U16),
    (Datatype::Uint32, Dtype::U32),
    (Datatype::Uint64, Dtype::U64),
    (Datatype::Int8, Dtype::I8),
    (Datatype::Int16, Dtype::I16),
    (Datatype::Int32, Dtype::I32),
    (Datatype::Int64, Dtype::I64),
    (Datatype::Fp16, Dtype::F16),
    (Datatype::Bf16, Dtype::BF16),
    (Datatype::Fp32, Dtype::F32),
    (Datatype::Fp64, Dtype::F64),
];

/// `check` sees the tensors before any is read.
pub fn decode(body: &Bytes, check: impl FnOnce(&[Header<'_>]) -> Result<(), Failure>) -> Result<Vec<Tensor>, Failure> {
    let file = SafeTensors::deserialize(body)
        .map_err(|error| Failure::invalid(format!("the body is not safetensors: {error}")))?;
    let mut views = file.tensors();
    views.sort_by(|a, b| a.0.cmp(&b.0));
    let mut headers = Vec::with_capacity(views.len());
    for (name, view) in &views {
        let known = DATATYPES.iter().find(|(_, dtype)| *dtype == view.dtype());
        let &(datatype, _) = known.ok_or_else(|| {
            Failure::invalid(format!("the input {} has the unsupported type {}", quoted(name), view.dtype()))
        })?;
        headers.push(Header { name, datatype, shape: view.shape() });
    }
    check(&headers)?;
    let tensor = |(header, (_, view)): (&Header, &(String, TensorView))| {
        if header.datatype == Datatype::Bool && view.data().iter().any(|&byte| byte > 1) {
            return Err(Failure::invalid(format!(
                "the input `{}` is BOOL but holds bytes other than 0 and 1",
                header.name
            )));
        }
        Ok(Tensor {
            name: header.name.to_owned(),
            datatype: header.datatype,
            shape: header.shape.to_vec(),
            data: Elements::Packed(body.slice_ref(view.data())),
        })
    };
    headers.iter().zip(&views).map(tensor).collect()
}

pub fn encode(tensors: &[Tensor]) -> Result<Vec<u8>, Failure> {
    let cannot = |why: &dyn std::fmt::Display| {
        Failure::invalid(format!("the outputs cannot be written as safetensors: {why}; ask for JSON"))
    };
    let mut views = Vec::with_capacity(tensors.len());
    for tensor in tensors {
        let dtype = DATATYPES.iter().find(|(datatype, _)| *datatype == tensor.datatype);
        let (Some(&(_, dtype)), Elements::Packed(bytes)) = (dtype, &tensor.data) else {
            return Err(cannot(&format_args!("`{}` holds strings", tensor.name)));
        };
        views
            .push((&tensor.name, TensorView::new(dtype, tensor.shape.clone(), bytes).map_err(|error| cannot(&error))?));
    }
    safetensors::serialize(views, None).map_err(|error| cannot(&error))
}
