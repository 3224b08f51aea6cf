//! Pulls jobs, keeps their leases and supervises the runners that execute them. It never loads
//! ONNX Runtime in its own process.

mod adverts;
mod capacity;
mod delivery;
pub mod device;
mod execute;
mod model_files;
mod puller;
mod reports;
mod runner;
mod runners;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ortyard_provision::Home;
use ortyard_shared::Name;
use ortyard_shared::advert::WorkerState;
use ortyard_shared::connection::Connection;
use ortyard_shared::job_store::JobStore;

use ortyard_shared::limits::{HEARTBEAT, MAX_BLOB_BYTES};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub struct WorkerSettings {
    pub home: Home,
    pub device: device::Device,
    /// `None` is what suits the device.
    pub slots: Option<usize>,
    pub pool: Option<Name>,
}

/// What every job can reach.
struct State {
    id: Name,
    host: String,
    device: device::Device,
    pool: Option<Name>,
    slots: usize,
    farm: Connection,
    jobs: JobStore,
    runners: runners::Runners,
    reports: reports::Reports,
    /// Bytes of inputs read from the object store, which their small messages do not show.
    blob_room: Semaphore,
    jobs_done: AtomicU64,
    rate: adverts::Rate,
    deliveries: TaskTracker,
    draining: CancellationToken,
    /// Set when draining has taken too long.
    giving_up: CancellationToken,
}

pub struct Worker {
    state: Arc<State>,
    chores: JoinSet<()>,
}

impl Worker {
    /// Returns once the worker has advertised itself. Call it on the main thread: runners die with
    /// the thread that started them.
    pub async fn start(farm: Connection, settings: WorkerSettings) -> anyhow::Result<Self> {
        let WorkerSettings { home, device, slots, pool } = settings;
        let slots = slots.unwrap_or_else(|| device::default_slots(device.card.as_ref()));
        let host = gethostname::gethostname().to_string_lossy().into_owned();
        let (reports, to_send) = reports::Reports::new();
        let state = Arc::new(State {
            id: Name::unique(&host),
            host,
            device: device.clone(),
            pool,
            slots,
            jobs: JobStore::start(&farm),
            runners: runners::Runners::new(&farm, home, device, slots),
            reports,
            blob_room: Semaphore::new(MAX_BLOB_BYTES),
            jobs_done: AtomicU64::new(0),
            rate: adverts::Rate::default(),
            deliveries: TaskTracker::new(),
            draining: CancellationToken::new(),
            giving_up: CancellationToken::new(),
            farm,
        });
        let mut chores = JoinSet::new();
        chores.spawn(reports::send(state.clone(), to_send));
        chores.spawn(runners::unload_idle(state.clone()));
        chores.spawn(puller::pull(state.clone()).await?);
        chores.spawn(adverts::keep_advertising(state.clone()).await?);
        adverts::advertise(&state, WorkerState::Ready).await;
        state.farm.round_trip().await?;
        tracing::info!(id = %state.id, flavour = %state.device.flavour, card = state.device.card.as_ref().map(|card| card.index), slots, "worker started");
        Ok(Self { state, chores })
    }

    /// Hands back the jobs that have not started, and gives the others time to finish.
    pub async fn drain(mut self, out_of_time: &CancellationToken) {
        let state = &self.state;
        state.draining.cancel();
        adverts::advertise(state, WorkerState::Draining).await;
        state.runners.withdraw_all();
        state.deliveries.close();
        if out_of_time.run_until_cancelled(state.deliveries.wait()).await.is_none() {
            tracing::debug!(deliveries = state.deliveries.len(), "handing back what is still running");
            state.giving_up.cancel();
            state.deliveries.wait().await;
        }
        let last_words = async {
            state.reports.sent().await;
            self.chores.shutdown().await;
            adverts::advertise(state, WorkerState::Stopped).await;
        };
        let _ = tokio::time::timeout(HEARTBEAT, last_words).await;
        tokio::join!(state.runners.stop_all(), state.farm.close());
    }
}
