//! Users' files in, and result files out.

pub mod frames;
pub mod inputs;
pub mod jobs;
pub mod journal;
pub mod progress;
pub mod read;
pub mod speech;
pub mod write;

use std::path::Path;
use std::sync::Arc;

use ortyard_shared::Failure;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// Where an input came from. It becomes one row of output, and is stored with a submitted job.
#[derive(Serialize, Deserialize)]
pub struct Record {
    /// A string or a number, as the caller wrote it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<Box<RawValue>>,
    pub file: Arc<str>,
    /// In a Parquet file, the row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
    /// Only of a plain line, which has nothing else to be known by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// Why it could not be read. It is then not in its job's body.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<Failure>,
}

impl Record {
    pub fn of_file(file: Arc<str>) -> Self {
        Self { id: None, file, line: None, text: None, problem: None }
    }
}

pub fn has_extension(path: &Path, wanted: &[&str]) -> bool {
    path.extension().is_some_and(|found| wanted.iter().any(|wanted| found.eq_ignore_ascii_case(wanted)))
}
