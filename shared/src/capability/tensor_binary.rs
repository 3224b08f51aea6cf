//! A KServe v2 request over HTTP, where tensors may follow the JSON as raw bytes.

use std::borrow::Cow;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::tensor::{Datatype, Elements, Header, Signature, Tensor};
use super::{Input, tensor_json};
use crate::Failure;
use crate::failure::quoted;

#[derive(Deserialize)]
pub struct InferRequest<'a> {
    #[serde(borrow)]
    pub id: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "tensor_json::or_default")]
    parameters: Parameters,
    inputs: Vec<GivenTensor<'a>>,
    #[serde(default, deserialize_with = "tensor_json::or_default")]
    outputs: Vec<WantedOutput>,
}

#[derive(Deserialize)]
struct GivenTensor<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    datatype: Datatype,
    shape: Vec<usize>,
    data: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "tensor_json::or_default")]
    parameters: Parameters,
}

#[derive(Deserialize)]
struct WantedOutput {
    name: String,
    #[serde(default, deserialize_with = "tensor_json::or_default")]
    parameters: Parameters,
}

#[derive(Default, Deserialize)]
struct Parameters {
    binary_data_size: Option<usize>,
    #[serde(alias = "binary_data_output")]
    binary_data: Option<bool>,
    classification: Option<u64>,
    shared_memory_region: Option<String>,
}

impl<'a> InferRequest<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self, Failure> {
        let request: Self = Input::json(json).parse_json(r#"{"inputs": [{"name", "shape", "datatype", "data"}]}"#)?;
        let mut all = request
            .inputs
            .iter()
            .map(|input| &input.parameters)
            .chain(request.outputs.iter().map(|output| &output.parameters));
        match all.any(|given| given.classification.unwrap_or(0) > 0 || given.shared_memory_region.is_some()) {
            true => Err(Failure::invalid("the classification and shared memory extensions are not offered")),
            false => Ok(request),
        }
    }

    fn wants_binary(&self, output: Option<&WantedOutput>) -> bool {
        output.and_then(|output| output.parameters.binary_data).or(self.parameters.binary_data) == Some(true)
    }

    pub fn wants_any_binary(&self) -> bool {
        self.wants_binary(None) || self.outputs.iter().any(|output| self.wants_binary(Some(output)))
    }

    /// `body` is what follows the JSON.
    pub fn tensors(&self, body: &Bytes, signature: &Signature) -> Result<Vec<Tensor>, Failure> {
        let headers: Vec<_> = self
            .inputs
            .iter()
            .map(|input| Header { name: &input.name, datatype: input.datatype, shape: &input.shape })
            .collect();
        signature.check(&headers)?;
        signature.output_indices(&Vec::from_iter(self.outputs.iter().map(|output| output.name.clone())))?;
        let (mut tensors, mut rest) = (Vec::new(), &body[..]);
        for (header, input) in headers.iter().zip(&self.inputs) {
            let data = match (input.parameters.binary_data_size, input.data) {
                (Some(size), None) => rest
                    .split_off(..size)
                    .ok_or_else(|| "the body ends before its bytes do".to_owned())
                    .and_then(|bytes| unpack(header, body, bytes)),
                (None, Some(json)) => tensor_json::read_elements(header, json),
                _ => Err("give either `data` or `binary_data_size`".to_owned()),
            };
            let data =
                data.map_err(|problem| Failure::invalid(format!("the input {}: {problem}", quoted(header.name))))?;
            tensors.push(Tensor {
                name: header.name.to_owned(),
                datatype: header.datatype,
                shape: header.shape.to_vec(),
                data,
            });
        }
        match rest.len() {
            0 => Ok(tensors),
            more => {
                Err(Failure::invalid(format!("the body has {more} bytes more than its inputs' `binary_data_size`")))
            }
        }
    }

    /// The JSON list of the outputs that were asked for, and the bytes to follow the JSON.
    pub fn outputs(&self, all: &[Tensor]) -> (Vec<serde_json::Value>, Vec<u8>) {
        // A sequence becomes several tensors.
        let is_of = |tensor: &Tensor, name: &str| {
            tensor.name.strip_prefix(name).is_some_and(|rest| {
                rest.is_empty() || (rest.starts_with('.') && all.iter().all(|other| other.name != name))
            })
        };
        let chosen: Vec<(&Tensor, _)> = match self.outputs.is_empty() {
            true => all.iter().map(|tensor| (tensor, None)).collect(),
            false => self
                .outputs
                .iter()
                .flat_map(|wanted| {
                    all.iter().filter(|tensor| is_of(tensor, &wanted.name)).map(move |tensor| (tensor, Some(wanted)))
                })
                .collect(),
        };
        let mut bytes = Vec::new();
        let describe = |(tensor @ Tensor { name, datatype, shape, data }, wanted): (&Tensor, _)| {
            let before = bytes.len();
            match data {
                _ if !self.wants_binary(wanted) => return json!(tensor),
                Elements::Packed(packed) => bytes.extend_from_slice(packed),
                Elements::Strings(strings) => strings
                    .iter()
                    .for_each(|text| bytes.extend((text.len() as u32).to_le_bytes().iter().chain(text.as_bytes()))),
            }
            json!({"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": bytes.len() - before}})
        };
        (chosen.into_iter().map(describe).collect(), bytes)
    }
}

/// Each string has its length in four bytes before it.
fn unpack(header: &Header<'_>, body: &Bytes, mut bytes: &[u8]) -> Result<Elements, String> {
    let count = header.element_count();
    if let Some(needed) = header.datatype.width().map(|width| width * count) {
        return match bytes.len() {
            _ if header.datatype == Datatype::Bool && bytes.iter().any(|byte| *byte > 1) => {
                Err("it holds bytes other than 0 and 1".into())
            }
            size if size == needed => Ok(Elements::Packed(body.slice_ref(bytes))),
            size => Err(format!("the shape {:?} needs {needed} bytes, and there are {size}", header.shape)),
        };
    }
    let mut next = || {
        let length = u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?);
        String::from_utf8(bytes.split_off(..length as usize)?.to_vec()).ok()
    };
    let strings: Option<Vec<String>> = (0..count).map(|_| next()).collect();
    strings
        .filter(|_| bytes.is_empty())
        .map(Elements::Strings)
        .ok_or_else(|| format!("it is not {count} strings of UTF-8"))
}
