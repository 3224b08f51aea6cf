use std::io::IsTerminal;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use clap::builder::BoolishValueParser;
use ortyard_provision::Home;
use ortyard_provision::access::credentials_file;
use ortyard_runner::describe::Wishes;
use ortyard_shared::roles::Role;

use super::access::join_line;

use crate::described::Described;
use crate::farm::{FarmSettings, Reach, Running, with_farm};
use crate::flags::{Global, GraceFlag, HttpFlags, StoreFlags, WorkerFlags};
use crate::print;
use crate::signals::Signals;

#[derive(Args)]
pub struct Up {
    /// Let other machines join on this address, such as 0.0.0.0 or 10.0.0.5:4222, with credentials and TLS
    #[arg(long, env = "ORTYARD_LISTEN", value_name = "ADDR", value_parser = listen_address)]
    listen: Option<Listen>,
    /// A name or address by which they reach this one; may be repeated [default: the addresses it listens on]
    #[arg(long, env = "ORTYARD_ADVERTISE", value_name = "HOST", value_delimiter = ',', requires = "listen", value_parser = host)]
    advertise: Vec<String>,
    /// The NATS port; 0 picks a free one
    #[arg(long, env = "ORTYARD_PORT", default_value_t = 4222, value_name = "N")]
    port: u16,
    #[command(flatten)]
    http: HttpFlags,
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

#[derive(Clone)]
struct Listen {
    address: IpAddr,
    port: Option<u16>,
    name: Option<String>,
}

fn host(text: &str) -> anyhow::Result<String> {
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_'));
    anyhow::ensure!(is_name || text.parse::<IpAddr>().is_ok(), "give a host's name or address, without a port");
    Ok(text.to_owned())
}

fn listen_address(text: &str) -> anyhow::Result<Listen> {
    let bare = |text: &str| text.trim_matches(['[', ']']).to_owned();
    let (name, port) = match text.rsplit_once(':').filter(|_| bare(text).parse::<IpAddr>().is_err()) {
        Some((name, port)) => (
            if name.is_empty() { "0.0.0.0".to_owned() } else { bare(name) },
            Some(port.parse().context("the port is not a number")?),
        ),
        None => (bare(text), None),
    };
    let found = (host(&name)?, 0).to_socket_addrs()?.map(|found| found.ip());
    let address = found.min_by_key(|address| (address.is_loopback(), *address)).context("the name has no address")?;
    let is_meant = !address.is_loopback() || name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok();
    anyhow::ensure!(
        is_meant,
        "here that name is {address}, which no other machine reaches; give --listen 0.0.0.0 --advertise {name}"
    );
    Ok(Listen { address, port, name: Some(name).filter(|name| name.parse::<IpAddr>().is_err()) })
}

/// A secret is printed only to a terminal: anything else may be a log.
fn announce(global: &Global, data: &Path, Running { url, worker_credentials, .. }: Running<'_>) -> anyhow::Result<()> {
    let file = std::path::absolute(credentials_file(data, Role::Worker))?;
    let by_file = format!("ortyard worker --creds '{}'", file.to_string_lossy().replace('\'', r"'\''"));
    if global.json {
        let mut ready = serde_json::json!({"state": "ready", "server": url});
        if worker_credentials.is_some() {
            ready["join"] = by_file.into();
        }
        return print::json(&ready);
    }
    print::line(format_args!("ortyard is ready at {url}"))?;
    match worker_credentials {
        Some(credentials) if std::io::stdout().is_terminal() => {
            print::line(format_args!("join a node with this line, and keep it secret:\n{}", join_line(&credentials)))
        }
        Some(_) => print::line(format_args!(
            "join a node that has a copy of this file, or with the line from `ortyard credentials worker`:\n{by_file}"
        )),
        None => Ok(()),
    }
}

impl Up {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let signals = Signals::listen(self.stop.grace.0)?;
        let data = self.data_dir.map_or_else(|| anyhow::Ok(Home::from_environment()?.data()), Ok)?;
        let settings = FarmSettings {
            prefix: global.connect.plain().prefix,
            sources: global.sources(),
            port: self.listen.as_ref().and_then(|listen| listen.port).unwrap_or(self.port),
            http: self.http.settings()?,
            data: data.clone(),
            worker: (!self.no_worker).then_some(self.worker),
            store: self.store,
            reach: self.listen.map_or(Reach::Loopback, |Listen { address, name, .. }| Reach::Network {
                address,
                hosts: self.advertise.into_iter().chain(name).collect(),
            }),
        };
        with_farm(settings, &signals, async |farm| {
            for source in &self.models {
                let add =
                    async { Described::read(source, None, Wishes::default()).await?.store(farm.client, false).await };
                let model = signals.unless_stopped(add).await?;
                tracing::info!(model = %model.name, capability = %model.capability, "model added");
            }
            announce(global, &data, farm)?;
            signals.wait().await;
            Ok(())
        })
        .await
    }
}
