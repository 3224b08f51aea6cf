//! The input and output types of each capability, and the one thing a coordinator needs of any.

pub mod embed;
pub mod scoring;
pub mod tensor;
mod tensor_json;
mod tensor_safetensors;
pub mod text;

use serde::Deserialize;

use crate::Failure;
use crate::manifest::Manifest;

/// A job's input as the caller sent it.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub body: &'a [u8],
    pub content_type: Option<&'a str>,
    /// The format that the caller wants back.
    pub accept: Option<&'a str>,
}

impl<'a> Input<'a> {
    pub fn json(body: &'a [u8]) -> Self {
        Self { body, content_type: None, accept: None }
    }

    /// Parses the body as JSON. `expected` shows the caller what would have been right.
    pub fn parse_json<T: Deserialize<'a>>(&self, expected: &str) -> Result<T, Failure> {
        let body = self.body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(self.body);
        // serde would also read a list as the fields in order, and mislead with its error.
        if body.trim_ascii_start().first() != Some(&b'{') {
            return Err(Failure::invalid(format!("expected {expected}: the body is not a JSON object")));
        }
        serde_json::from_slice(body).map_err(|error| Failure::invalid(format!("expected {expected}: {error}")))
    }
}

/// Refuses inputs that one model cannot take, without loading it.
pub type InputCheck = Box<dyn Fn(Input<'_>) -> Result<(), Failure> + Send + Sync>;

/// How a coordinator gets the check for a model of any capability.
pub type InputCheckFactory = fn(&Manifest) -> Result<InputCheck, Failure>;
