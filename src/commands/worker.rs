use clap::Args;
use futures_util::future::{join_all, try_join_all};
use ortyard_provision::Home;
use ortyard_provision::choice::choose;
use ortyard_provision::host::Host;
use ortyard_provision::install::Sources;
use ortyard_shared::connection::{ConnectSettings, Connection};
use ortyard_shared::shortcut::WorkerEnd;
use ortyard_worker::device::{self, Device};
use ortyard_worker::{Worker, WorkerSettings};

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
    let (connect, devices) = (global.connect.settings()?, devices(&flags, global.sources())?);
    let join = async {
        // A wrong address is told before any download.
        Connection::open(&connect, "worker").await?.close().await;
        start(&connect, &flags, devices.await?, WorkerEnd::default()).await
    };
    let workers = signals.unless_stopped(join).await?;
    print::ready(global, "worker")?;
    signals.wait().await;
    drain(workers, &signals).await;
    Ok(())
}

/// Fails at once for a flavour that cannot work. The rest installs and tries one.
pub fn devices(
    flags: &WorkerFlags,
    sources: Sources,
) -> anyhow::Result<impl Future<Output = anyhow::Result<Vec<Device>>> + use<>> {
    let (home, wish) = (Home::from_environment()?, flags.wish());
    let host = Host::probe(&home);
    choose(&host, &wish).map_err(anyhow::Error::msg)?;
    Ok(async move { device::set_up(&home, &host, wish, &sources).await })
}

/// Starts one worker on the CPU, or one on each card.
pub async fn start(
    connect: &ConnectSettings,
    flags: &WorkerFlags,
    devices: Vec<Device>,
    shortcut: WorkerEnd,
) -> anyhow::Result<Vec<Worker>> {
    let (home, mut shortcut) = (Home::from_environment()?, (devices.len() == 1).then_some(shortcut));
    let models = flags.model_settings(devices.len())?;
    try_join_all(devices.into_iter().map(|device| {
        let settings = WorkerSettings {
            home: home.clone(),
            device,
            slots: flags.slots,
            pool: flags.pool.clone(),
            models: models.clone(),
            shortcut: shortcut.take().unwrap_or_default(),
        };
        async { Worker::start(Connection::open(connect, "worker").await?, settings).await }
    }))
    .await
}

pub async fn drain(workers: Vec<Worker>, signals: &Signals) {
    join_all(workers.into_iter().map(|worker| worker.drain(&signals.out_of_time))).await;
}
