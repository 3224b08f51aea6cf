//! A whole farm in this process, around a nats-server child.

use std::path::PathBuf;

use ortyard_coordinator::{Coordinator, CoordinatorSettings};
use ortyard_provision::Home;
use ortyard_provision::install::{Sources, nats_server};
use ortyard_provision::nats_process::{NatsProcess, NatsSettings};
use ortyard_shared::Name;
use ortyard_shared::client::Client;
use ortyard_shared::connection::ConnectSettings;
use tokio::runtime::{Builder, Handle};
use tokio::task::spawn_blocking;

use crate::commands::worker;
use crate::flags::{StoreFlags, WorkerFlags};
use crate::signals::Signals;

pub struct FarmSettings {
    pub prefix: Name,
    pub sources: Sources,
    pub port: u16,
    pub http_port: Option<u16>,
    pub data: PathBuf,
    pub worker: Option<WorkerFlags>,
    pub store: StoreFlags,
    /// For one command only: nobody else may connect, and nothing needs to last.
    pub private: bool,
}

/// Runs a farm for as long as `work` takes, which gets a client and the farm's URL. Whatever
/// happens, no process is left afterwards.
pub async fn with_farm(
    settings: FarmSettings,
    signals: &Signals,
    work: impl AsyncFnOnce(&Client, &str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (home, sources) = (Home::from_environment()?, settings.sources.clone());
    let program =
        signals.unless_stopped(async { spawn_blocking(move || nats_server::locate(&home, &sources)).await? }).await?;
    let private_token = settings.private.then(|| uuid::Uuid::new_v4().simple().to_string());
    let credentials = private_token.as_ref().map(|token| format!("{token}@")).unwrap_or_default();
    let start =
        NatsProcess::start(NatsSettings { program, port: settings.port, data: settings.data.clone(), private_token });
    let mut nats = signals.unless_stopped(start).await?;
    let url = format!("nats://{credentials}127.0.0.1:{}", nats.port());
    let outcome = tokio::select! {
        outcome = serve(settings, &url, signals, work) => outcome,
        error = nats.keep_alive() => Err(error),
    };
    nats.stop().await;
    outcome
}

async fn serve(
    settings: FarmSettings,
    url: &str,
    signals: &Signals,
    work: impl AsyncFnOnce(&Client, &str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let connect = ConnectSettings { prefix: settings.prefix, ..ConnectSettings::new(url) };
    let input_check = ortyard_runner::capability::input_check;
    let coordinator = CoordinatorSettings {
        connect: connect.clone(),
        replicas: None,
        http_port: settings.http_port,
        input_check,
        room: settings.store.room(Some(settings.data)),
        retention: settings.store.retention(),
        cache: settings.store.cache(),
    };
    let coordinator = another_thread()?.spawn(Coordinator::start(coordinator));
    let (coordinator, client) = tokio::try_join!(async { coordinator.await? }, Client::connect(&connect))?;
    let mut workers = Vec::new();
    let outcome = async {
        if let Some(flags) = settings.worker {
            workers = signals.unless_stopped(worker::start(&connect, &flags, &settings.sources)).await?;
        }
        work(&client, url).await
    };
    let outcome = outcome.await;
    client.connection().close().await;
    if settings.private && outcome.is_err() {
        signals.out_of_time.cancel();
    }
    // The coordinator goes last, because it relays the worker's last results.
    worker::drain(workers, signals).await;
    coordinator.drain(&signals.out_of_time).await;
    outcome
}

/// Lets the coordinator overlap with the worker. A multi-threaded runtime would not do: it runs a
/// woken task next, so the bundler would never see more than one job.
fn another_thread() -> std::io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("coordinator".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}
