//! What makes two jobs identical, and what one of them can give the other.

use std::{fmt, str::FromStr};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::failure::quoted;
use crate::history::History;
use crate::job::JobSpec;
use crate::lane::{Flavour, Lane, keywords};
use crate::result::{JobResult, Timings};
use crate::{Failure, Name};

keywords!(CacheBackend, "cache", { Memory = "memory", Nats = "nats", Off = "off" });

/// A SHA-256 hash. It is stored in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CacheKey(#[serde(with = "hex")] [u8; 32]);

impl CacheKey {
    /// The input is hashed as it was sent, so its shapes, names and options are in the key. So is
    /// the pool, because a caller who names one may not want another's work.
    pub fn of(lane: &Lane, job: &JobSpec, body: &[u8]) -> Self {
        let pool = lane.placement.pool.as_ref().map(Name::as_str);
        let object = job.blob.as_ref().map(|blob| blob.sha256.as_str());
        let mut hasher = Sha256::new_with_prefix([lane.placement.flavour as u8]);
        for text in [Some(lane.digest.hex()), pool, job.content_type.as_deref(), job.accept.as_deref(), object] {
            // With its length, so that no field can pass for part of the next.
            hasher.update(text.map_or(u16::MAX, |text| text.len() as u16).to_le_bytes());
            hasher.update(text.unwrap_or_default());
        }
        Self(hasher.chain_update(body).finalize().into())
    }
}

impl fmt::Display for CacheKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// Whether a job's output may answer an identical job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reuse {
    /// The output is this many bytes, before the last brace of the result.
    Yes { flavour: Flavour, output_bytes: usize },
    /// Some of it failed, or it is in the object store.
    No,
    /// The model has random operators.
    Never,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reusable {
    pub flavour: Flavour,
    pub json: Bytes,
}

impl Reuse {
    /// Shares the bytes of `result`.
    pub fn output_in(self, result: &Bytes) -> Option<Reusable> {
        let Self::Yes { flavour, output_bytes } = self else { return None };
        let end = result.len().checked_sub(1)?;
        Some(Reusable { flavour, json: result.slice(end.checked_sub(output_bytes)?..end) })
    }
}

impl Reusable {
    /// The result of a job that did not have to run, and its encoding with the output.
    pub fn result_for(&self, lane: &Lane, job: &JobSpec) -> (JobResult, Bytes) {
        let result = JobResult {
            cached: Some(true),
            flavour: Some(self.flavour),
            timings: Some(Timings::default()),
            ..JobResult::ended(lane, job, History::default(), None)
        };
        let encoded = result.encode_with_output(&self.json);
        (result, encoded)
    }
}

/// One coordinator's reply to `cache.stats` and `cache.clear`. The counts are since it started.
#[derive(Debug, Serialize, Deserialize)]
pub struct CacheStats {
    pub coordinator: Name,
    pub backend: CacheBackend,
    pub entries: u64,
    pub bytes: u64,
    pub max_bytes: u64,
    pub hits: u64,
    pub misses: u64,
    /// Misses that waited for an identical job.
    pub joined: u64,
}
