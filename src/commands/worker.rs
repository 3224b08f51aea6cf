use clap::Args;
use futures_util::future::{join_all, try_join_all};
use ortyard_provision::Home;
use ortyard_provision::choice::choose;
use ortyard_provision::host::Host;
use ortyard_provision::install::Sources;
use ortyard_shared::connection::{ConnectSettings, Connection};
use ortyard_worker::{Worker, WorkerSettings, device};

use crate::flags::{Global, GraceFlag, WorkerFlags};
use crate::print;
use crate::signals::Signals;

#[derive(Args)]
pub struct WorkerCommand {
    #[command(flatten)]
    flags: WorkerFlags,
    #[command(flatten)]
    stop: GraceFlag,
}

pub async fn execute(global: &Global, WorkerCommand { flags, stop }: WorkerCommand) -> anyhow::Result<()> {
    let signals = Signals::listen(stop.grace.0)?;
    let workers = signals.unless_stopped(start(&global.connect.settings()?, &flags, &global.sources())).await?;
    print::ready(global, "worker")?;
    signals.wait().await;
    drain(workers, &signals).await;
    Ok(())
}

/// Starts one worker on the CPU, or one on each card.
pub async fn start(connect: &ConnectSettings, flags: &WorkerFlags, sources: &Sources) -> anyhow::Result<Vec<Worker>> {
    let home = Home::from_environment()?;
    let host = Host::probe(&home);
    // A flavour that cannot work and a wrong address are told before any download.
    choose(&host, &flags.wish()).map_err(anyhow::Error::msg)?;
    Connection::open(connect, "worker").await?.close().await;
    let devices = device::set_up(&home, &host, flags.wish(), sources).await?;
    let models = flags.model_settings(devices.len())?;
    try_join_all(devices.into_iter().map(async |device| {
        let settings = WorkerSettings {
            home: home.clone(),
            device,
            slots: flags.slots,
            pool: flags.pool.clone(),
            models: models.clone(),
        };
        Worker::start(Connection::open(connect, "worker").await?, settings).await
    }))
    .await
}

pub async fn drain(workers: Vec<Worker>, signals: &Signals) {
    join_all(workers.into_iter().map(|worker| worker.drain(&signals.out_of_time))).await;
}
