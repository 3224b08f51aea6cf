//! The input and output types of each capability, and the one thing a coordinator needs of any.

pub mod embed;
pub mod image;
pub mod scoring;
pub mod speak;
pub mod tensor;
mod tensor_binary;
mod tensor_json;
mod tensor_safetensors;
pub mod text;
pub mod transcribe;

use bytes::Bytes;
use serde::Deserialize;

use crate::failure::quoted;
use crate::limits::MAX_PATH_BYTES;
use crate::manifest::Manifest;
use crate::{Code, Failure};

/// A job's input as the caller sent it.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub body: &'a [u8],
    /// The body again, where parts of it can be kept without a copy.
    pub shared: Option<&'a Bytes>,
    pub content_type: Option<&'a str>,
    /// The format that the caller wants back.
    pub accept: Option<&'a str>,
    /// The job may have run before, and left files behind.
    pub is_repeat: bool,
    /// The input is yet to come, in pieces.
    pub is_live: bool,
    /// The chunks that an earlier run has stored, from which this one goes on.
    pub earlier: &'a [Bytes],
}

impl<'a> Input<'a> {
    pub fn json(body: &'a [u8]) -> Self {
        Self { body, shared: None, content_type: None, accept: None, is_repeat: false, is_live: false, earlier: &[] }
    }

    pub fn sharing(body: &'a Bytes) -> Self {
        Self { shared: Some(body), ..Self::json(body) }
    }

    pub fn to_bytes(self) -> Bytes {
        self.shared.cloned().unwrap_or_else(|| Bytes::copy_from_slice(self.body))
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

/// On any platform: a worker may map another's paths to its own.
pub fn is_absolute(path: &str) -> bool {
    matches!(path.as_bytes(), [b'/', ..] | [b'\\', b'\\', ..] | [b'a'..=b'z' | b'A'..=b'Z', b':', b'/' | b'\\', ..])
}

/// Of a file that a job names.
fn check_path(path: &str) -> Result<(), Failure> {
    if path.len() > MAX_PATH_BYTES {
        return Err(Failure::new(Code::TooLarge, format!("a path is over the limit of {MAX_PATH_BYTES} bytes")));
    }
    if !is_absolute(path) || path.contains('\0') {
        return Err(Failure::invalid(format!("{} is not an absolute path, which workers need", quoted(path))));
    }
    Ok(())
}

/// The chunks that the job with this output would have streamed, for one that did not run.
pub fn chunks_of(output: &[u8]) -> Vec<Vec<u8>> {
    match serde_json::from_slice::<transcribe::Transcript>(output) {
        Ok(transcript) => transcribe::chunks(&transcript.segments, transcript.language.as_deref()),
        Err(_) => text::chunks_of(output),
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
