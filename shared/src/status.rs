//! The reply to `status`.

use serde::{Deserialize, Serialize};

use crate::advert::Slots;
use crate::lane::Lane;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub nats_version: String,
    pub worker_count: usize,
    pub slots: Slots,
    pub jobs_per_s: f64,
    /// Submitted jobs in the store, finished ones included.
    pub stored_jobs: u64,
    pub queues: Vec<QueueStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct QueueStatus {
    #[serde(flatten)]
    pub lane: Lane,
    /// Messages that no worker has pulled. A `run` message may bundle several small jobs.
    pub queued: u64,
    /// Messages that workers hold.
    pub leased: u64,
    pub oldest_age_s: Option<f64>,
}
