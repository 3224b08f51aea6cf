//! Where `model add` reads from. Capabilities see a folder and a Hub repository alike.

use std::path::PathBuf;

pub trait ModelSource: std::fmt::Display {
    /// The ONNX files on offer, as paths written with `/`.
    fn graphs(&self) -> anyhow::Result<Vec<String>>;

    /// Where a file is on this machine, fetched if need be. `None` if the source lacks it. Blocks.
    fn file(&self, path: &str) -> anyhow::Result<Option<PathBuf>>;

    /// The Hugging Face repository with this name, if there is one. Blocks.
    fn repository(&self, name: &str) -> anyhow::Result<Option<Box<dyn ModelSource>>>;
}
