//! Probes the host, and finds, fetches and verifies what ortyard runs on: ONNX Runtime, CUDA
//! libraries, nats-server and models. Functions that are not `async` block.

pub mod access;
pub mod child;
pub mod choice;
mod download;
mod folder;
pub mod home;
pub mod host;
mod hub;
pub mod install;
pub mod nats_process;
pub mod plan;
pub mod platform;
pub mod progress;
pub mod source;
pub mod staging;

pub use home::Home;
pub use hub::NotDownloaded;
