//! The request and reply of `job.list`.

use serde::{Deserialize, Serialize};

use crate::clock::Timestamp;
use crate::group::group_of;
use crate::lane::{Lane, Priority};
use crate::options::Span;
use crate::result::State;
use crate::{Code, JobId, Name};

/// A job is listed if it matches every filter that is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JobQuery {
    pub state: Option<State>,
    pub model: Option<Name>,
    pub priority: Option<Priority>,
    pub pool: Option<Name>,
    pub code: Option<Code>,
    /// Admitted no longer ago than this.
    pub since: Option<Span>,
    /// List the parts of groups too.
    #[serde(default)]
    pub parts: bool,
    pub limit: Option<usize>,
    /// The `next` of the page before.
    pub after: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobPage {
    pub jobs: Vec<ListedJob>,
    /// There may be more, even if this page is empty.
    pub next: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListedJob {
    pub id: JobId,
    pub state: State,
    pub code: Option<Code>,
    pub model: Name,
    /// `group` for a group.
    pub capability: Name,
    pub priority: Priority,
    pub pool: Option<Name>,
    pub admitted_us: Timestamp,
    pub finished_us: Option<Timestamp>,
}

impl JobQuery {
    pub fn takes_lane(&self, lane: &Lane) -> bool {
        self.model.as_ref().is_none_or(|model| *model == lane.model)
            && self.priority.is_none_or(|priority| priority == lane.priority)
            && (self.pool.is_none() || self.pool == lane.placement.pool)
    }

    pub fn is_recent(&self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| time.elapsed() <= since.0)
    }

    pub fn takes_job(&self, job: &ListedJob) -> bool {
        self.state.is_none_or(|state| state == job.state)
            && (self.code.is_none() || self.code == job.code)
            && self.is_recent(job.admitted_us)
            && (self.parts || group_of(&job.id).is_none())
    }
}
