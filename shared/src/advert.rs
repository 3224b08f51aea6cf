//! What a worker says of itself.

use serde::{Deserialize, Serialize};

use crate::Name;
use crate::lane::Flavour;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Advert {
    pub id: Name,
    pub host: String,
    pub pid: u32,
    pub version: String,
    pub state: WorkerState,
    pub flavour: Flavour,
    pub pool: Option<Name>,
    pub slots: Slots,
    /// The models that have a live runner here.
    pub models: Vec<Name>,
    pub runners: Vec<RunnerInfo>,
    pub jobs_done: u64,
    pub jobs_per_s: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    Ready,
    Draining,
    Stopped,
}

impl std::fmt::Display for WorkerState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Slots {
    pub total: usize,
    pub free: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunnerInfo {
    pub model: Name,
    pub digest: crate::Digest,
    pub pid: u32,
    pub busy_slots: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerList {
    pub workers: Vec<Advert>,
}
