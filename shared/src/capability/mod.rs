//! The input and output types of each capability, and the one thing a coordinator needs of any.

pub mod embed;
pub mod image;
pub mod scoring;
pub mod tensor;
mod tensor_binary;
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
    /// The job may have run before, and left files behind.
    pub is_repeat: bool,
}

impl<'a> Input<'a> {
    pub fn json(body: &'a [u8]) -> Self {
        Self { body, content_type: None, accept: None, is_repeat: false }
    }

    /// The body without any byte order mark, if it starts as a JSON object does.
    fn json_object(&self) -> Option<&'a [u8]> {
        let body = self.body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(self.body);
        body.trim_ascii_start().starts_with(b"{").then_some(body)
    }

    /// Parses the body as JSON. `expected` shows the caller what would have been right.
    pub fn parse_json<T: Deserialize<'a>>(&self, expected: &str) -> Result<T, Failure> {
        // serde would also read a list as the fields in order, and mislead with its error.
        let body = self
            .json_object()
            .ok_or_else(|| Failure::invalid(format!("expected {expected}: the body is not a JSON object")))?;
        serde_json::from_slice(body).map_err(|error| Failure::invalid(format!("expected {expected}: {error}")))
    }
}

type Check = dyn Fn(Input<'_>) -> Result<(), Failure> + Send + Sync;

/// What a coordinator knows of one model's inputs, without loading it.
pub struct InputCheck {
    pub check: Box<Check>,
    /// Its jobs may be an [`image::PathInput`], and so a range.
    pub takes_paths: bool,
}

/// How a coordinator gets the check for a model of any capability.
pub type InputCheckFactory = fn(&Manifest) -> Result<InputCheck, Failure>;
