//! What a caller gets back: a receipt, a state, a result or a refusal, all of one shape.

use std::{fmt, str::FromStr};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::blobs::BlobRef;
use crate::failure::quoted;
use crate::history::{History, Setback};
use crate::job::JobSpec;
use crate::lane::{Flavour, Lane, keywords};
use crate::{Code, Digest, Failure, JobId, Name};

keywords!(#[derive(Default)] State, "state", {
    #[default] Queued = "queued",
    Running = "running",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
});

impl State {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct JobResult {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<JobId>,
    pub state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Setback>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<ModelVersion>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<Name>,
    /// Only of a job that failed there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flavour: Option<Flavour>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timings: Option<Timings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_ref: Option<BlobRef>,
    /// The output is so many bytes after the result's JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attached_bytes: Option<usize>,
    #[serde(skip)]
    pub attached: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelVersion {
    pub name: Name,
    /// The commit on Hugging Face; for a model from disk, the start of its digest.
    pub revision: String,
    pub digest: Digest,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timings {
    pub queue_ms: f64,
    pub load_ms: f64,
    pub run_ms: f64,
}

impl JobResult {
    pub fn state(id: JobId, state: State) -> Self {
        Self { id: Some(id), state, ..Self::default() }
    }

    pub fn refusal(failure: Failure) -> Self {
        Self { state: State::Failed, error: Some(failure), ..Self::default() }
    }

    /// The part of a final result that does not depend on where the job ran.
    pub fn ended(lane: &Lane, job: &JobSpec, history: History, error: Option<Failure>) -> Self {
        Self {
            id: Some(job.id.clone()),
            state: match error.as_ref().map(|failure| failure.code) {
                None => State::Succeeded,
                Some(Code::Cancelled) => State::Cancelled,
                Some(_) => State::Failed,
            },
            error,
            attempts: Some(history.attempts),
            history: history.setbacks,
            cached: Some(false),
            trace_id: Some(job.trace_id.clone()),
            model: Some(ModelVersion {
                name: lane.model.clone(),
                revision: job.revision.clone(),
                digest: lane.digest.clone(),
            }),
            ..Self::default()
        }
    }

    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("results are plain data").into()
    }

    /// Encodes the result with `output`, which is already JSON, without parsing it again.
    pub fn encode_with_output(&self, output: &[u8]) -> Bytes {
        let mut json = Vec::with_capacity(512 + output.len());
        serde_json::to_writer(&mut json, self).expect("results are plain data");
        json.pop();
        json.extend_from_slice(br#","output":"#);
        json.extend_from_slice(output);
        json.push(b'}');
        json.into()
    }

    pub fn encode_with_attached(&mut self, output: &[u8]) -> Bytes {
        self.attached_bytes = Some(output.len());
        [&self.encode(), output].concat().into()
    }

    /// Leaves out anything attached.
    pub fn decode(json: &[u8]) -> Result<Self, Failure> {
        Self::deserialize(&mut serde_json::Deserializer::from_slice(json))
            .map_err(|error| Failure::unavailable("read a result", error))
    }

    pub fn decode_with_attached(reply: &Bytes) -> Result<Self, Failure> {
        let mut result = Self::decode(reply)?;
        result.attached = result.attached_bytes.take().map(|bytes| reply.slice(reply.len().saturating_sub(bytes)..));
        Ok(result)
    }
}

/// The reply to `job.input`.
#[derive(Debug, Serialize, Deserialize)]
pub struct StoredInput {
    /// `group` for a group.
    pub capability: Name,
    /// Unless it is not JSON.
    pub input: Option<Box<RawValue>>,
    pub input_ref: Option<BlobRef>,
}

/// Stands for a chunk that is too large for a message.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LargeChunk {
    pub output_ref: BlobRef,
}

impl LargeChunk {
    pub fn object_in(chunk: &[u8]) -> Option<BlobRef> {
        serde_json::from_slice(chunk).ok().map(|chunk: Self| chunk.output_ref)
    }
}
