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
    pub flavour_reason: String,
    /// Why a GPU on this worker's host goes unused.
    pub gpu_problem: Option<String>,
    /// Of ONNX Runtime.
    pub runtime_version: String,
    pub cards: Vec<Card>,
    /// Bytes of main memory, within the container's limit.
    pub memory_free: u64,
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
    /// Fewer than the worker has, if memory is short.
    pub slots: usize,
    pub busy_slots: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerList {
    pub workers: Vec<Advert>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    /// As `nvidia-smi` counts.
    pub index: u32,
    pub name: String,
    pub uuid: String,
    pub compute_capability: (u32, u32),
    pub memory_total: u64,
    pub memory_free: u64,
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (major, minor) = self.compute_capability;
        write!(f, "GPU {} ({}, {major}.{minor})", self.index, self.name)
    }
}
