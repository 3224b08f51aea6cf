//! A model is its manifest; a name points at one by its digest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Code, Digest, Failure, Name};

/// The version of every record that this build stores.
pub const STORED_FORMAT: u32 = 1;

/// The folder of the ONNX graph and its external weights among a model's files.
pub const GRAPH_FOLDER: &str = "graph";
pub const GRAPH_FILE: &str = "graph/model.onnx";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub capability: Name,
    /// Whatever else decides the answers. Only the capability knows its shape.
    pub options: serde_json::Value,
    /// Lets a GPU multiply with 10 bits of precision in place of 23.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_tf32: bool,
    pub files: BTreeMap<String, FileEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileEntry {
    pub digest: Digest,
    pub size: u64,
}

impl Manifest {
    /// The bytes that are stored, and whose hash is the model's digest.
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("manifests are plain data")
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.encode())
    }

    /// Each file's name and size.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, u64)> {
        self.files.iter().map(|(name, file)| (name.as_str(), file.size))
    }

    pub fn size(&self) -> u64 {
        self.files.values().map(|file| file.size).sum()
    }

    pub fn options<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        T::deserialize(&self.options).map_err(|error| {
            Failure::new(
                Code::ModelFailed,
                format!("the model's options cannot be read: {error}; upgrade ortyard or add the model again"),
            )
        })
    }
}

/// Whether `path`, written with `/`, stays inside its folder on every platform.
pub fn is_contained(path: &str) -> bool {
    !path.contains(['\\', ':', '\0']) && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Refuses a stored record that a newer version wrote, rather than misread it.
pub fn check_format(what: &str, format: u32) -> Result<(), Failure> {
    if format <= STORED_FORMAT {
        return Ok(());
    }
    let message =
        format!("{what} is stored in format {format} and this ortyard reads up to {STORED_FORMAT}; upgrade it");
    Err(Failure::new(Code::Unavailable, message))
}

/// What a model's name points at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelRecord {
    pub format: u32,
    pub name: Name,
    pub digest: Digest,
    pub revision: String,
    /// The repository, for a model from Hugging Face.
    pub source: Option<String>,
    /// The digests and revisions that the name had before, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub superseded: Vec<(Digest, String)>,
}

/// An entry in the reply to `models`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelInfo {
    pub name: Name,
    pub capability: Name,
    pub digest: Digest,
    pub revision: String,
    pub source: Option<String>,
    pub size: u64,
    pub options: serde_json::Value,
    pub allow_tf32: bool,
}

impl ModelInfo {
    pub fn new(record: &ModelRecord, manifest: &Manifest) -> Self {
        Self {
            name: record.name.clone(),
            capability: manifest.capability.clone(),
            digest: record.digest.clone(),
            revision: record.revision.clone(),
            source: record.source.clone(),
            size: manifest.size(),
            options: manifest.options.clone(),
            allow_tf32: manifest.allow_tf32,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ModelList {
    pub models: Vec<ModelInfo>,
}
