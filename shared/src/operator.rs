//! What an operator asks of one worker, on subjects that callers can be denied.

use serde::{Deserialize, Serialize};

use crate::Name;
use crate::advert::Advert;
use crate::clock::Timestamp;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case", deny_unknown_fields)]
pub enum Order {
    Inspect,
    Drain {
        /// Put running jobs back too.
        #[serde(default)]
        now: bool,
    },
    Resume,
    Load {
        model: Name,
        /// The most slots that the model may use from now on.
        slots: Option<usize>,
    },
    Unload {
        model: Name,
    },
}

/// The reply to every order.
#[derive(Debug, Serialize, Deserialize)]
pub struct Inspection {
    #[serde(flatten)]
    pub advert: Advert,
    /// The last of each model, newest first.
    pub endings: Vec<RunnerEnding>,
}

/// A runner that ended without being asked to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunnerEnding {
    pub model: Name,
    pub pid: u32,
    pub at_us: Timestamp,
    /// Its exit status or signal.
    pub status: String,
    /// The last of it. It may quote any caller's input.
    pub stderr: String,
}
