//! Finds, fetches and verifies what ortyard runs on: nats-server, ONNX Runtime and models.
//! Functions that are not `async` block.

pub mod child;
mod download;
mod folder;
pub mod home;
mod hub;
pub mod nats_process;
pub mod nats_server;
pub mod onnxruntime;
pub mod progress;
pub mod source;
pub mod staging;

pub use home::Home;
