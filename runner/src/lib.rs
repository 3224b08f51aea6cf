//! The child process that runs one model on ONNX Runtime, and all that is known of each
//! capability. Knows nothing of NATS.

pub mod capability;
pub mod describe;
mod engine;
pub mod onnx;
mod session;

use anyhow::bail;
use ortyard_shared::frames::{FromRunner, ToRunner};
use ortyard_shared::manifest::Manifest;

use crate::engine::Link;

/// Loads the model that the worker names on stdin, and runs its jobs until stdin closes.
pub fn serve() -> anyhow::Result<()> {
    // Started as /proc/self/exe, it would be listed as `exe`.
    #[cfg(target_os = "linux")]
    let _ = std::fs::write("/proc/self/comm", "ortyard-runner");
    let mut link = Link::to_parent()?;
    let loaded = match link.orders.next()? {
        Some((ToRunner::Probe(library), _)) => session::open_library(&library).map(|_| None),
        Some((ToRunner::Load(order), manifest)) => {
            let manifest: Manifest = serde_json::from_slice(&manifest)?;
            let _span = tracing::debug_span!("load", capability = %manifest.capability).entered();
            capability::find(&manifest.capability).and_then(|capability| capability.load(&manifest, &order)).map(Some)
        }
        _ => bail!("a runner is started by a worker"),
    };
    link.outbox.send(&FromRunner::Loaded(loaded.as_ref().map(drop).map_err(Clone::clone)), &[]);
    link.outbox.flush();
    loaded.ok().flatten().map_or(Ok(()), |engine| engine(link))
}
