//! A job as it waits in a queue.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::blobs::BlobRef;
use crate::cache::CacheKey;
use crate::clock::Timestamp;
use crate::trace::{self, Context};
use crate::{Code, Failure, JobId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub spec: JobSpec,
    /// The caller's input as it was sent. Empty when `spec.blob` holds it.
    pub body: Bytes,
}

/// Stored as JSON beside each submitted job: a new field needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub id: JobId,
    /// The revision that the model's name had at admission.
    pub revision: String,
    pub trace_id: String,
    pub admitted_us: Timestamp,
    pub deadline_us: Timestamp,
    pub timeout_ms: Option<u64>,
    pub content_type: Option<String>,
    pub accept: Option<String>,
    /// Whether anyone can ask for this job's chunks.
    pub chunks: bool,
    pub blob: Option<BlobRef>,
    /// Under which a submitted job's result may answer identical jobs.
    pub cache_key: Option<CacheKey>,
    /// An identical job whose result will do for this one. It is this job's own id if the coordinator
    /// has the output, and is about to write the result.
    pub twin: Option<JobId>,
    #[serde(default)]
    pub is_retry: bool,
    /// A range starts when this job has ended.
    pub after: Option<JobId>,
    /// The parent of its spans, if its trace is sampled.
    pub span: Option<u64>,
    /// Makes it a live session, which waits this long for a piece.
    pub idle: Option<Duration>,
    #[serde(default)]
    pub attaches_output: bool,
    /// Its reply need not fit a message. That holds only while the job stays in its coordinator's process.
    #[serde(skip)]
    pub takes_any_size: bool,
}

impl JobSpec {
    /// `None` unless this process is to send spans for it.
    pub fn traced(&self) -> Option<Context> {
        let span = self.span.filter(|_| trace::is_on())?;
        Some(Context { trace: u128::from_str_radix(&self.trace_id, 16).ok()?, span, is_sampled: true })
    }

    pub fn follow_trace(&mut self, parent: Context) {
        (self.trace_id, self.span) =
            (parent.trace_id(), Some(parent.span).filter(|span| parent.is_sampled && *span != 0));
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timeout_ms.map(Duration::from_millis)
    }

    pub fn time_left(&self) -> Duration {
        self.deadline_us.since(Timestamp::now())
    }

    pub fn check_deadline(&self) -> Result<(), Failure> {
        if !self.time_left().is_zero() {
            return Ok(());
        }
        let life = humantime::format_duration(self.deadline_us.since(self.admitted_us));
        let message =
            format!("the job did not finish within its deadline of {life}; add workers or raise Ortyard-Deadline");
        Err(Failure::new(Code::DeadlineExceeded, message))
    }
}
