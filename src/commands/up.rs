use std::path::PathBuf;

use clap::Args;
use clap::builder::BoolishValueParser;
use ortyard_provision::Home;
use ortyard_runner::describe::Wishes;

use super::model::Described;
use crate::farm::{FarmSettings, with_farm};
use crate::flags::{Global, GraceFlag, StoreFlags, WorkerFlags};
use crate::print;
use crate::signals::Signals;

#[derive(Args)]
pub struct Up {
    /// The NATS port, on loopback; 0 picks a free one
    #[arg(long, env = "ORTYARD_PORT", default_value_t = 4222, value_name = "N")]
    port: u16,
    /// Serve /healthz and /readyz on this loopback port
    #[arg(long, env = "ORTYARD_HTTP_PORT", value_name = "N")]
    http_port: Option<u16>,
    /// Where jobs, results and models are stored [default: data in ORTYARD_HOME]
    #[arg(long, env = "ORTYARD_DATA_DIR", value_name = "FOLDER")]
    data_dir: Option<PathBuf>,
    /// Start only NATS and the coordinator
    #[arg(long, env = "ORTYARD_NO_WORKER", value_parser = BoolishValueParser::new())]
    no_worker: bool,
    /// Add this model first, as `model add` does; may be repeated
    #[arg(long = "model", env = "ORTYARD_MODEL", value_name = "SOURCE")]
    models: Vec<String>,
    #[command(flatten)]
    worker: WorkerFlags,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    stop: GraceFlag,
}

impl Up {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let signals = Signals::listen(self.stop.grace.0)?;
        let settings = FarmSettings {
            prefix: global.prefix.clone(),
            sources: global.sources(),
            port: self.port,
            http_port: self.http_port,
            data: self.data_dir.map_or_else(|| anyhow::Ok(Home::from_environment()?.data()), Ok)?,
            worker: (!self.no_worker).then_some(self.worker),
            store: self.store,
            private: false,
        };
        with_farm(settings, &signals, async |client, url| {
            for source in &self.models {
                let add = async { Described::read(source, None, Wishes::default()).await?.store(client, false).await };
                let model = signals.unless_stopped(add).await?;
                tracing::info!(model = %model.name, capability = %model.capability, "model added");
            }
            match global.json {
                true => print::json(&serde_json::json!({"state": "ready", "server": url}))?,
                false => print::line(format_args!("ortyard is ready at {url}"))?,
            }
            signals.wait().await;
            Ok(())
        })
        .await
    }
}
