//! Jobs on pictures: `image`, and `classify` with a model that reads them.

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroUsize;
use std::ops::Not;

use serde::{Deserialize, Serialize};

use super::{Input, check_path};
use crate::Failure;
use crate::sequence::{Frames, Pattern};

/// A job on files that the workers can reach.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PathInput {
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub out: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask: Option<String>,
    /// Of an OpenEXR file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<String>,
    /// By the names that the model gives them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub extras: BTreeMap<String, Extra>,
    /// Makes it a range, with a job for each frame.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frames: Option<Frames>,
    /// The number to put into each path that has a place for one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frame: Option<i32>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub overwrite: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub skip_existing: bool,
    /// How many labels to give.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top: Option<NonZeroUsize>,
}

/// Where a further input is, such as albedo. By default it is the layer of its name in the job's file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Extra {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<String>,
}

/// The output of an `image` job by path.
#[derive(Debug, Serialize, Deserialize)]
pub struct WrittenFile {
    pub path: String,
    pub size: u64,
    /// `None` if the file was there already, and the job was to skip it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub skipped: bool,
}

impl PathInput {
    /// `None` if the body is not JSON, and so may be a picture.
    pub fn parse(input: Input<'_>) -> Result<Option<Self>, Failure> {
        if input.json_object().is_none() {
            return Ok(None);
        }
        let parsed: Self = input.parse_json(r#"{"path": "…"} or the bytes of a picture"#)?;
        parsed.inputs().chain(&parsed.out).try_for_each(|path| check_path(path))?;
        let is_numbered = |path: &String| Pattern::in_path(path).is_some();
        let has_frames = parsed.is_range() || parsed.frame.is_some();
        let problem = match () {
            () if parsed.overwrite && parsed.skip_existing => "`overwrite` and `skip_existing` contradict each other",
            () if parsed.frames.is_some() && parsed.frame.is_some() => "give `frames` or `frame`, not both",
            () if has_frames && !is_numbered(&parsed.path) => "a range needs #### or %04d in the input's file name",
            () if has_frames && !parsed.out.iter().all(is_numbered) => {
                "a range needs #### or %04d in the output's file name, or all frames would go to one file"
            }
            () if parsed.frames.as_ref().is_some_and(|frames| frames.0.is_empty()) => "`frames` names no frame",
            () => return Ok(Some(parsed)),
        };
        Err(Failure::invalid(problem))
    }

    pub fn is_range(&self) -> bool {
        let is_pattern = || Pattern::in_path(&self.path).is_some_and(|pattern| pattern.is_unmistakable());
        self.frames.is_some() || (self.frame.is_none() && is_pattern())
    }

    /// The paths that are read.
    pub fn inputs(&self) -> impl Iterator<Item = &String> {
        [&self.path].into_iter().chain(&self.mask).chain(self.extras.values().flat_map(|extra| &extra.path))
    }

    /// One of its paths, for its frame.
    pub fn numbered(&self, path: &str) -> String {
        numbered(path, self.frame)
    }

    /// Only a worker can tell that two names mean one file, but none sees all the frames.
    pub fn check_no_output_is_an_input(&self) -> Result<(), Failure> {
        let Some(out) = &self.out else { return Ok(()) };
        let frames: Vec<_> =
            self.frames.as_ref().map_or(vec![self.frame], |all| all.0.iter().copied().map(Some).collect());
        let outputs: HashSet<String> = frames.iter().map(|frame| numbered(out, *frame)).collect();
        let mut inputs = frames.iter().flat_map(|frame| self.inputs().map(|path| numbered(path, *frame)));
        inputs.find(|path| outputs.contains(path)).map_or(Ok(()), |path| Err(would_replace_input(&path)))
    }
}

fn numbered(path: &str, frame: Option<i32>) -> String {
    Pattern::in_path(path).zip(frame).map_or_else(|| path.to_owned(), |(pattern, frame)| pattern.path(frame))
}

pub fn would_replace_input(path: &str) -> Failure {
    Failure::invalid(format!("the output {path:?} is an input too, and an input is never overwritten; name another"))
}
