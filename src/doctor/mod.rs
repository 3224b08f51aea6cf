//! The checks of `doctor`. They download nothing, write nothing, and load no weights and no CUDA context.

pub mod farm;
pub mod machine;
pub mod model;
pub mod report;
