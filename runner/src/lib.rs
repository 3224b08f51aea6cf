//! The child process that runs one model on ONNX Runtime, and all that is known of each
//! capability. Knows nothing of NATS.

pub mod capability;
pub mod describe;
mod device;
mod engine;
mod interrupt;
pub mod onnx;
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
    let answer = || {
        Ok(match first {
            Some((ToRunner::Inspect(library), _)) => device::library_version(&library),
            Some((ToRunner::Trial(runtime), _)) => {
                device::library_version(&runtime.library).and_then(|version| trial::run(&runtime).map(|()| version))
            }
            Some((ToRunner::Load(order), manifest)) => {
                // Started as /proc/self/exe, it would be listed as `exe`.
                #[cfg(target_os = "linux")]
                let _ = std::fs::write("/proc/self/comm", "ortyard-runner");
                let manifest: Manifest = serde_json::from_slice(&manifest)?;
                let _span = tracing::debug_span!("load", capability = %manifest.capability).entered();
                capability::find(&manifest.capability).and_then(|capability| {
                    engine = Some(capability.load(&manifest, &order)?);
                    device::library_version(&order.runtime.library)
                })
            }
            _ => bail!("a runner is started by a worker"),
        })
    };
    let version = link.outbox.with_heartbeat(answer)?;
    let (runs_on_cpu, divisible) =
        engine.as_ref().map(|loaded| (loaded.runs_on_cpu, loaded.divisible)).unwrap_or_default();
    link.outbox.send(&FromRunner::Loaded(version.map(|version| Ready { version, runs_on_cpu, divisible })), &[]);
    link.outbox.flush();
    engine.map_or_else(|| engine::exit_now(0), |loaded| (loaded.serve)(link))
}
