//! The child process that runs one model on ONNX Runtime, and all that is known of each
//! capability. Knows nothing of NATS.

pub mod audio;
pub mod capability;
pub mod describe;
mod device;
mod engine;
mod files;
mod interrupt;
mod memory;
pub mod onnx;
mod panics;
pub mod picture;
mod session;
mod trial;

use anyhow::bail;
use ortyard_shared::frames::{FromRunner, Ready, ToRunner};
use ortyard_shared::manifest::Manifest;

use crate::engine::Link;

/// Loads the model that the worker names on stdin, and runs its jobs until stdin closes.
pub fn serve() -> anyhow::Result<()> {
    let mut link = Link::to_parent()?;
    let (mut engine, first) = (None, link.orders.next()?);
    let version = |library| device::library_version(library).map(|version| Ready { version, ..Ready::default() });
    let answer = || {
        Ok(match &first {
            Some((ToRunner::Inspect(library), _)) => version(library),
            Some((ToRunner::Trial(runtime), _)) => {
                version(&runtime.library).and_then(|ready| trial::run(runtime).map(|()| ready))
            }
            Some((ToRunner::Load(order), manifest)) => {
                // Started as /proc/self/exe, it would be listed as `exe`.
                #[cfg(target_os = "linux")]
                let _ = std::fs::write("/proc/self/comm", "ortyard-runner");
                let manifest: Manifest = serde_json::from_slice(manifest)?;
                let _span = tracing::debug_span!("load", capability = %manifest.capability).entered();
                let loaded = capability::find(&manifest.capability, &manifest.options)
                    .and_then(|capability| capability.load(&manifest, order));
                loaded.map(|loaded| {
                    engine = Some(loaded.serve);
                    loaded.ready
                })
            }
            _ => bail!("a runner is started by a worker"),
        })
    };
    let ready = link.outbox.with_heartbeat(answer)?;
    link.outbox.send(&FromRunner::Loaded(ready), &[]);
    link.outbox.flush();
    // ONNX Runtime frees much of what a load takes.
    memory::give_back();
    engine.map_or_else(|| engine::exit_now(0), |serve| serve(link))
}
