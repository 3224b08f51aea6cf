//! A range is a group whose parts a coordinator makes: one job for each frame.

use serde::{Deserialize, Serialize};

use crate::capability::image::PathInput;
use crate::sequence::Frames;

pub struct Range {
    /// Part 1 is the first of these.
    pub frames: Frames,
    template: PathInput,
}

impl Range {
    /// `None` for the body of another kind of group.
    pub fn decode(body: &[u8]) -> Option<Self> {
        let mut template: PathInput = serde_json::from_slice(body).ok()?;
        Some(Self { frames: template.frames.take()?, template })
    }

    pub fn job_for(&self, frame: i32) -> PathInput {
        PathInput { frame: Some(frame), ..self.template.clone() }
    }

    pub fn narrowed_to(self, frames: Frames) -> PathInput {
        PathInput { frames: Some(frames), ..self.template }
    }
}

/// The output of a range whose frames have all ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct RangeOutput {
    pub frames: Frames,
    pub total: usize,
    /// With those that were skipped.
    pub succeeded: usize,
    pub skipped: usize,
    pub failed: usize,
    pub failed_frames: Frames,
}
