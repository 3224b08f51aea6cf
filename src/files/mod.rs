//! Users' files in, and result files out.

pub mod jobs;
pub mod lines;
pub mod output;
pub mod rows;
