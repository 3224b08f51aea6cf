use ortyard_provision::{Home, onnxruntime};
use ortyard_shared::connection::{ConnectSettings, Connection};
use ortyard_worker::{Worker, WorkerSettings};

use crate::flags::{Global, WorkerFlags};
use crate::print;
use crate::signals::Signals;

pub async fn execute(global: &Global, flags: WorkerFlags) -> anyhow::Result<()> {
    let signals = Signals::listen()?;
    let worker = signals.unless_stopped(start(global.connect_settings(), flags)).await?;
    print::ready(global, "worker")?;
    signals.wait().await;
    worker.drain(&signals.out_of_time).await;
    Ok(())
}

pub async fn start(connect: ConnectSettings, WorkerFlags { slots, pool }: WorkerFlags) -> anyhow::Result<Worker> {
    // Before any download, so that a wrong address is told at once.
    let farm = Connection::open(&connect, "worker").await?;
    let home = Home::from_environment()?;
    let (library, home) = tokio::task::spawn_blocking(move || (onnxruntime::locate(&home), home)).await?;
    Worker::start(farm, WorkerSettings { home, library: library?, slots, pool }).await
}
