//! A job outside any farm.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use ortyard_shared::frames::{JobEvent, JobOrder, LoadOrder, Runtime, ToRunner};
use ortyard_shared::manifest::Manifest;
use ortyard_shared::{Code, Failure};

use super::Runner;

/// The output of one job, from a runner of its own on the CPU. `folder` has the model's files.
pub async fn run_once(library: &Path, manifest: &Manifest, folder: PathBuf, input: Bytes) -> Result<Bytes, Failure> {
    let runtime = Runtime { library: library.to_owned(), cuda: None };
    let order = LoadOrder { runtime, arena_bytes: None, folder, slots: 1, cores: 1, paths: Default::default() };
    let runner =
        Runner::start(ToRunner::Load(Box::new(order)), manifest.encode().into(), Box::new(|_, _| {}), drop).await?;
    let mut job = runner.send(|ticket| JobOrder { ticket, ..JobOrder::default() }, None, input);
    let output = loop {
        match job.next().await {
            Some((JobEvent::Finished { outcome, .. }, output)) => break outcome.map(|_| output),
            Some(_) => {}
            None => break Err(Failure::new(Code::RunnerCrashed, "the model's runner died")),
        }
    };
    runner.stop().await;
    output
}
