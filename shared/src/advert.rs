//! What a worker says of itself.

use serde::{Deserialize, Serialize};

use crate::lane::{Flavour, Placement};
use crate::{Code, Digest, Name};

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
    /// The folders in which jobs may open files.
    #[serde(default)]
    pub allowed_paths: Vec<std::path::PathBuf>,
    pub slots: Slots,
    /// The models that have a live runner here.
    pub models: Vec<Name>,
    pub runners: Vec<RunnerInfo>,
    /// The models that it has stopped pulling for now.
    pub resting: Vec<Rest>,
    pub jobs_done: u64,
    pub jobs_per_s: f64,
}

impl Advert {
    pub fn fits(&self, placement: &Placement) -> bool {
        placement.admits(self.flavour, self.pool.as_ref())
    }

    pub fn rest_from(&self, model: &Digest) -> Option<&Rest> {
        self.resting.iter().find(|rest| rest.digest == *model)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    Ready,
    Draining,
    /// It holds no job and no model, and waits for `resume`.
    Drained,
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
    pub active: usize,
    /// Jobs that wait for a slot, or for a management step of their model.
    pub waiting_runs: usize,
    /// Loads, unloads and resizes that wait for older jobs.
    pub waiting_management: usize,
}

impl std::iter::Sum for Slots {
    fn sum<I: Iterator<Item = Self>>(workers: I) -> Self {
        workers.fold(Self::default(), |sum, more| Self {
            total: sum.total + more.total,
            free: sum.free + more.free,
            active: sum.active + more.active,
            waiting_runs: sum.waiting_runs + more.waiting_runs,
            waiting_management: sum.waiting_management + more.waiting_management,
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rest {
    pub model: Name,
    pub digest: Digest,
    /// `busy` if what it would wait for has overrun, and `unavailable` after failures.
    pub code: Code,
    pub reason: String,
    pub retry_in_s: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunnerInfo {
    pub model: Name,
    pub digest: Digest,
    pub pid: u32,
    /// Fewer than the worker has, if memory is short or the model is limited.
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
