//! Programs and libraries in `ORTYARD_HOME`: where they come from, and how they get there.

mod archive;
pub mod bundle;
pub mod catalogue;
pub mod nats_server;
pub mod nvidia;
pub mod onnxruntime;
mod sources;

pub use sources::Sources;
