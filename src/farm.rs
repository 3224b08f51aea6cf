//! A whole farm in this process, around a nats-server child.

use std::net::IpAddr;
use std::path::PathBuf;

use ortyard_coordinator::{Coordinator, CoordinatorSettings, HttpSettings};
use ortyard_provision::Home;
use ortyard_provision::access::{Access, withdraw_credentials};
use ortyard_provision::install::{Sources, nats_server};
use ortyard_provision::nats_process::{DataFolder, Door, NatsProcess, NatsSettings};
use ortyard_shared::Name;
use ortyard_shared::client::Client;
use ortyard_shared::connection::{ConnectSettings, Connection, Login, MIN_GUARDED_NATS_VERSION, MIN_NATS_VERSION};
use ortyard_shared::credentials::Credentials;
use ortyard_shared::roles::Role;
use ortyard_shared::shortcut;
use ortyard_worker::Worker;
use ortyard_worker::device::Device;
use tokio::runtime::{Builder, Handle};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use crate::commands::worker;
use crate::flags::{StoreFlags, WorkerFlags};
use crate::signals::Signals;

pub struct FarmSettings {
    pub prefix: Name,
    pub sources: Sources,
    pub port: u16,
    pub http: Option<HttpSettings>,
    pub data: PathBuf,
    pub worker: Option<WorkerFlags>,
    pub store: StoreFlags,
    pub reach: Reach,
}

pub enum Reach {
    /// For one command only: nobody else may connect, and nothing needs to last.
    Private,
    Loopback,
    /// With credentials and TLS. `hosts` are the names by which other machines know this one.
    Network {
        address: IpAddr,
        hosts: Vec<String>,
    },
}

/// A farm that is up.
pub struct Running<'a> {
    pub client: &'a Client,
    pub url: String,
    /// If it listens on the network.
    pub worker_credentials: Option<Credentials>,
}

/// Runs a farm for as long as `work` takes. Whatever happens, no process is left afterwards.
pub async fn with_farm(
    settings: FarmSettings,
    signals: &Signals,
    work: impl AsyncFnOnce(Running<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (home, sources) = (Home::from_environment()?, settings.sources.clone());
    let least =
        if matches!(settings.reach, Reach::Network { .. }) { MIN_GUARDED_NATS_VERSION } else { MIN_NATS_VERSION };
    let program = signals
        .unless_stopped(async { spawn_blocking(move || nats_server::locate(&home, &sources, &least)).await? })
        .await?;
    let data = DataFolder::claim(settings.data.clone())?;
    let devices = settings.worker.as_ref().map(|flags| worker::devices(flags, settings.sources.clone())).transpose()?;
    // They are tried while the server starts.
    let devices = devices.map(|devices| AbortOnDropHandle::new(tokio::spawn(devices)));
    let (door, access) = match &settings.reach {
        Reach::Private => (Door::Private(uuid::Uuid::new_v4().simple().to_string()), None),
        Reach::Loopback => {
            withdraw_credentials(&data);
            (Door::Loopback, None)
        }
        Reach::Network { address, hosts } => {
            let access = Access::open(&data, settings.prefix.clone(), *address, hosts.clone())?;
            (Door::Guarded(*address, access.server_settings()?), Some(access))
        }
    };
    let login = if let Door::Private(token) = &door { Some(Login::Token(token.clone())) } else { None };
    let mut nats =
        signals.unless_stopped(NatsProcess::start(NatsSettings { program, port: settings.port, data, door })).await?;
    let port = nats.port();
    let serve = async {
        let Some(access) = &access else {
            let connect = ConnectSettings {
                prefix: settings.prefix.clone(),
                login,
                ..ConnectSettings::new(format!("nats://127.0.0.1:{port}"))
            };
            return serve(settings, devices, [connect.clone(), connect], None, signals, work).await;
        };
        access.write_credentials(&settings.data, port)?;
        let connect = [Role::Admin, Role::Worker].map(|role| ConnectSettings::from(access.own_credentials(role, port)));
        let admin = Connection::open(&connect[0], "doorman").await?;
        let doorman = access.let_clients_in(&admin).await?;
        let joining = Some(access.credentials(Role::Worker, port));
        tokio::select! {
            outcome = serve(settings, devices, connect, joining, signals, work) => outcome,
            () = doorman => anyhow::bail!("the connection that lets clients in has closed"),
        }
    };
    let outcome = tokio::select! {
        outcome = serve => outcome,
        error = nats.keep_alive() => Err(error),
    };
    nats.stop().await;
    outcome
}

async fn serve(
    settings: FarmSettings,
    devices: Option<AbortOnDropHandle<anyhow::Result<Vec<Device>>>>,
    [connect, as_worker]: [ConnectSettings; 2],
    worker_credentials: Option<Credentials>,
    signals: &Signals,
    work: impl AsyncFnOnce(Running<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (input_check, (shortcut, workers_end)) = (ortyard_runner::capability::input_check, shortcut::open());
    let coordinator = CoordinatorSettings {
        connect: connect.clone(),
        replicas: None,
        http: settings.http,
        input_check,
        room: settings.store.room(Some(settings.data)),
        retention: settings.store.retention(),
        cache: settings.store.cache(),
        shortcut,
    };
    let coordinator = another_thread()?.spawn(Coordinator::start(coordinator));
    let (coordinator, client) = tokio::try_join!(async { coordinator.await? }, Client::connect(&connect))?;
    let mut workers = Vec::new();
    let outcome = async {
        if let Some((flags, devices)) = settings.worker.zip(devices) {
            let start = async { worker::start(&as_worker, &flags, devices.await??, workers_end).await };
            workers = signals.unless_stopped(start).await?;
        }
        let url = worker_credentials.as_ref().map_or(&connect.server, |joining| &joining.server).clone();
        work(Running { client: &client, url, worker_credentials }).await
    };
    let outcome = outcome.await;
    client.connection().close().await;
    match (settings.reach, &outcome) {
        (Reach::Private, Ok(())) => workers.iter().for_each(Worker::give_up),
        (Reach::Private, Err(_)) => signals.out_of_time.cancel(),
        _ => {}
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
