//! `tensor`: named tensors in and out of any ONNX model, in the terms of the KServe v2 protocol.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Input, tensor_json, tensor_safetensors};
use crate::failure::quoted;
use crate::limits::MAX_TENSOR_RANK;
use crate::{Code, Failure};

pub use super::tensor_binary::InferRequest;
pub use tensor_json::{encode as to_json, outputs_in_json};
pub use tensor_safetensors::{decode as from_safetensors, encode as to_safetensors};

pub const SAFETENSORS: &str = "application/x-safetensors";

const _: () = assert!(cfg!(target_endian = "little"), "tensor bytes are little-endian on the wire and in memory");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Datatype {
    Bool,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int8,
    Int16,
    Int32,
    Int64,
    Fp16,
    Bf16,
    Fp32,
    Fp64,
    Bytes,
}

impl Datatype {
    /// The bytes of one element; `None` for strings.
    pub fn width(self) -> Option<usize> {
        match self {
            Self::Bool | Self::Uint8 | Self::Int8 => Some(1),
            Self::Uint16 | Self::Int16 | Self::Fp16 | Self::Bf16 => Some(2),
            Self::Uint32 | Self::Int32 | Self::Fp32 => Some(4),
            Self::Uint64 | Self::Int64 | Self::Fp64 => Some(8),
            Self::Bytes => None,
        }
    }
}

impl fmt::Display for Datatype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    pub datatype: Datatype,
    pub shape: Vec<usize>,
    pub data: Elements,
}

/// In row-major order.
#[derive(Clone, Debug, PartialEq)]
pub enum Elements {
    Packed(Bytes),
    Strings(Vec<String>),
}

/// An input or output as a model declares it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorSpec {
    pub name: String,
    pub datatype: Datatype,
    /// -1 is any size. `None` is any rank.
    pub shape: Option<Vec<i64>>,
    /// An input that the model has a value for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.shape {
            Some(shape) => write!(f, "`{}` {} {shape:?}", self.name, self.datatype),
            None => write!(f, "`{}` {} of any shape", self.name, self.datatype),
        }
    }
}

impl TensorSpec {
    fn fits(&self, shape: &[usize]) -> bool {
        let fits = |(&wanted, &given): (&i64, &usize)| wanted < 0 || wanted as usize == given;
        self.shape.as_ref().is_none_or(|wanted| wanted.len() == shape.len() && wanted.iter().zip(shape).all(fits))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
}

/// What a request says of an input before its elements are read.
pub struct Header<'a> {
    pub name: &'a str,
    pub datatype: Datatype,
    pub shape: &'a [usize],
}

impl Header<'_> {
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }
}

#[derive(Debug)]
pub struct TensorRequest {
    /// In the model's order.
    pub inputs: Vec<Tensor>,
    /// Indices into the model's outputs.
    pub outputs: Vec<usize>,
    pub wants_safetensors: bool,
}

fn names_safetensors(media_type: Option<&str>) -> bool {
    media_type
        .map(str::to_ascii_lowercase)
        .is_some_and(|given| given.contains("safetensors") || given.starts_with("application/octet-stream"))
}

impl Signature {
    /// Reads a request, and refuses one that does not fit the model with what the model expects.
    pub fn parse(&self, input: Input<'_>) -> Result<TensorRequest, Failure> {
        let (mut inputs, wanted) = if names_safetensors(input.content_type) {
            (from_safetensors(&input.to_bytes(), |headers| self.check(headers))?, Vec::new())
        } else {
            tensor_json::decode(input, self)?
        };
        inputs.sort_by_cached_key(|tensor| self.inputs.iter().position(|spec| spec.name == tensor.name));
        let outputs = self.output_indices(&wanted)?;
        let wants_safetensors = names_safetensors(input.accept);
        if wants_safetensors
            && let Some(spec) =
                outputs.iter().map(|&index| &self.outputs[index]).find(|spec| spec.datatype == Datatype::Bytes)
        {
            return Err(Failure::invalid(format!(
                "safetensors cannot hold the strings of the output {spec}; ask for JSON"
            )));
        }
        Ok(TensorRequest { inputs, outputs, wants_safetensors })
    }

    pub(super) fn output_indices(&self, wanted: &[String]) -> Result<Vec<usize>, Failure> {
        let mut indices = Vec::new();
        for name in wanted {
            let index = self.outputs.iter().position(|spec| spec.name == *name);
            let index = index.ok_or_else(|| {
                Failure::invalid(format!(
                    "there is no output {}; the model gives {}",
                    quoted(name),
                    listed(&self.outputs)
                ))
            })?;
            if !indices.contains(&index) {
                indices.push(index);
            }
        }
        Ok(if wanted.is_empty() { (0..self.outputs.len()).collect() } else { indices })
    }

    /// Checks names, types and shapes, so that no time goes into the elements of a wrong input.
    pub(super) fn check(&self, given: &[Header<'_>]) -> Result<(), Failure> {
        let refuse =
            |problem: String| Failure::invalid(format!("{problem}; the model expects {}", listed(&self.inputs)));
        for (position, &Header { name, datatype, shape }) in given.iter().enumerate() {
            let spec = self
                .inputs
                .iter()
                .find(|spec| spec.name == name)
                .ok_or_else(|| refuse(format!("there is no input {}", quoted(name))))?;
            if given[..position].iter().any(|earlier| earlier.name == name) {
                return Err(refuse(format!("the input `{name}` is given twice")));
            }
            if datatype != spec.datatype {
                return Err(refuse(format!("the input `{name}` has the datatype {datatype}")));
            }
            // Zero-sized dimensions must not hide an overflow in the others.
            let extent = shape.iter().try_fold(1usize, |extent, &size| extent.checked_mul(size.max(1)));
            if shape.len() > MAX_TENSOR_RANK || extent.is_none_or(|extent| extent > u32::MAX as usize) {
                let message =
                    format!("the input `{name}` has more than {MAX_TENSOR_RANK} dimensions or {} elements", u32::MAX);
                return Err(Failure::new(Code::TooLarge, message));
            }
            if !spec.fits(shape) {
                return Err(refuse(format!("the input `{name}` has the shape {shape:?}")));
            }
        }
        match self.inputs.iter().find(|spec| !spec.optional && given.iter().all(|header| header.name != spec.name)) {
            Some(missing) => Err(refuse(format!("the input `{}` is missing", missing.name))),
            None => Ok(()),
        }
    }
}

fn listed(specs: &[TensorSpec]) -> String {
    match specs {
        [] => "nothing".to_owned(),
        _ => specs.iter().map(TensorSpec::to_string).collect::<Vec<_>>().join(", "),
    }
}
