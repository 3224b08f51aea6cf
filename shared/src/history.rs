//! What has happened to a job so far. It follows the job from worker to worker, and into its result.

use serde::{Deserialize, Serialize};

use crate::Name;
use crate::clock::Timestamp;

/// A whole history has to fit in the envelope of a message.
const MAX_DETAIL_BYTES: usize = 200;
const MAX_SETBACKS: usize = 12;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// Runs that began, less those that the worker itself cut short, as a drain does.
    pub attempts: u32,
    pub setbacks: Vec<Setback>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setback {
    pub worker: Name,
    pub at_us: Timestamp,
    pub cause: Cause,
    /// No other job was in its runner, so no other can be to blame.
    pub alone: bool,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    WorkerLost,
    RunnerDied,
    ModelFailed,
    NotLoaded,
    /// A file of the job was denied, missing or unwritable on that worker.
    Files,
}

impl History {
    pub fn note(&mut self, worker: &Name, cause: Cause, alone: bool, detail: &str) {
        if self.setbacks.len() == MAX_SETBACKS {
            self.setbacks.remove(0);
        }
        let detail = detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)].replace(char::is_control, " ");
        self.setbacks.push(Setback { worker: worker.clone(), at_us: Timestamp::now(), cause, alone, detail });
    }
}

/// The stored record of a run that has lasted long enough to be worth one. A job's latest holds all
/// of its history.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attempt {
    /// Attempts so far, this one included.
    pub number: u32,
    pub worker: Name,
    pub started_us: Timestamp,
    #[serde(default)]
    pub alone: bool,
    /// The worker has put the job back.
    #[serde(default)]
    pub over: bool,
    #[serde(default)]
    pub setbacks: Vec<Setback>,
}

impl Attempt {
    pub fn history(&self) -> History {
        History { attempts: self.number, setbacks: self.setbacks.clone() }
    }
}
