//! A group is a job that stands for many, its parts. It ends when they all have.

use serde::{Deserialize, Serialize};

use crate::clock::Timestamp;
use crate::job::JobSpec;
use crate::range::Range;
use crate::{Failure, JobId};

/// In a group's lane, where a job's has its capability. No worker pulls from such a lane.
pub const GROUP_TOKEN: &str = "group";
const PART_MARK: &str = "~part";

/// A group's stored body, and its output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parts {
    /// In order. A retry keeps the parts that succeeded, so they may be of several groups.
    pub parts: Vec<PartRange>,
    /// No part was stored before this.
    pub since_us: Timestamp,
}

/// The parts `first` to `last` of `group`, counted from 1.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartRange {
    pub group: JobId,
    pub first: u32,
    pub last: u32,
}

pub fn part_id(group: &JobId, number: u32) -> Result<JobId, Failure> {
    format!("{group}{PART_MARK}{number}").parse()
}

/// The group that a job was submitted for, if it is a part.
pub fn group_of(id: &JobId) -> Option<JobId> {
    part_of(id).map(|(group, _)| group)
}

/// With the part's number.
pub fn part_of(id: &JobId) -> Option<(JobId, u32)> {
    let (group, number) = id.as_str().rsplit_once(PART_MARK)?;
    Some((group.parse().ok()?, number.parse().ok()?))
}

impl Parts {
    pub fn decode(json: &[u8]) -> Result<Self, Failure> {
        serde_json::from_slice(json).map_err(|error| Failure::unavailable("read a group's parts", error))
    }

    /// From the stored body of any kind of group.
    pub fn of(group: &JobSpec, body: &[u8]) -> Result<Self, Failure> {
        let Some(range) = Range::decode(body) else { return Self::decode(body) };
        let all = PartRange { group: group.id.clone(), first: 1, last: range.frames.0.len() as u32 };
        Ok(Self { parts: vec![all], since_us: group.admitted_us })
    }

    pub fn ids(&self) -> Result<Vec<JobId>, Failure> {
        self.parts
            .iter()
            .flat_map(|range| (range.first..=range.last).map(|number| part_id(&range.group, number)))
            .collect()
    }

    pub fn push(&mut self, group: &JobId, number: u32) {
        match self.parts.last_mut() {
            Some(range) if range.group == *group && range.last + 1 == number => range.last = number,
            _ => self.parts.push(PartRange { group: group.clone(), first: number, last: number }),
        }
    }
}
