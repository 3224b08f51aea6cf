use clap::Args;
use ortyard_coordinator::{Coordinator, CoordinatorSettings};

use crate::flags::{Global, GraceFlag, HttpFlags, StoreFlags};
use crate::print;
use crate::signals::Signals;

#[derive(Args)]
pub struct CoordinatorFlags {
    /// Copies of each stream, on a NATS cluster [default: as they are, or 1]
    #[arg(long, env = "ORTYARD_REPLICAS", value_name = "N", value_parser = clap::value_parser!(u8).range(1..=5))]
    replicas: Option<u8>,
    #[command(flatten)]
    http: HttpFlags,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    stop: GraceFlag,
}

pub async fn execute(global: &Global, flags: CoordinatorFlags) -> anyhow::Result<()> {
    let signals = Signals::listen(flags.stop.grace.0)?;
    let settings = CoordinatorSettings {
        shortcut: Default::default(),
        connect: global.connect.settings()?,
        replicas: flags.replicas.map(usize::from),
        http: flags.http.settings()?,
        input_check: ortyard_runner::capability::input_check,
        room: flags.store.room(None),
        retention: flags.store.retention(),
        cache: flags.store.cache(),
    };
    let coordinator = signals.unless_stopped(Coordinator::start(settings)).await?;
    print::ready(global, "coordinator")?;
    signals.wait().await;
    coordinator.drain(&signals.out_of_time).await;
    Ok(())
}
