//! Pulls jobs, keeps their leases and supervises the runners that execute them. It never loads
//! ONNX Runtime in its own process.

mod adverts;
mod capacity;
mod delivery;
pub mod device;
mod drain;
mod execute;
mod gate;
mod mode;
mod models;
mod operator;
mod peers;
mod puller;
mod reports;
mod runner;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ortyard_provision::Home;
use ortyard_shared::Name;

use ortyard_shared::connection::Connection;
use ortyard_shared::job_store::JobStore;
use ortyard_shared::limits::{HEARTBEAT, MAX_BLOB_BYTES};
use ortyard_shared::roles::Role;
use ortyard_shared::shortcut::WorkerEnd;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use models::ModelSettings;
pub use runner::once::run_once;

pub struct WorkerSettings {
    pub home: Home,
    pub device: device::Device,
    /// `None` is what suits the device.
    pub slots: Option<usize>,
    pub pool: Option<Name>,
    pub models: ModelSettings,
    pub shortcut: WorkerEnd,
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
    models: models::Models,
    peers: peers::Peers,
    reports: reports::Reports,
    /// Bytes of inputs read from the object store, which their small messages do not show.
    blob_room: Semaphore,
    spool: PathBuf,
    /// Held by the job that runs although it may be what kills workers.
    suspects: tokio::sync::Mutex<()>,
    jobs_done: AtomicU64,
    rate: adverts::Rate,
    deliveries: TaskTracker,
    mode: mode::Mode,
    /// Set when the process cannot wait any longer for NATS to take its jobs back.
    giving_up: CancellationToken,
}

pub fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

pub struct Worker {
    state: Arc<State>,
    chores: JoinSet<()>,
}

impl Worker {
    /// Returns once the worker has advertised itself. Call it on the main thread: runners die with
    /// the thread that started them.
    pub async fn start(farm: Connection, settings: WorkerSettings) -> anyhow::Result<Self> {
        farm.clone().unless_denied(|_| true, Box::pin(Self::start_on(farm, settings))).await
    }

    async fn start_on(farm: Connection, settings: WorkerSettings) -> anyhow::Result<Self> {
        // A worker that may not pull would seem ready for ever.
        Role::Worker.probe(&farm, &Name::unique("probe")).await;
        farm.round_trip().await?;
        let WorkerSettings { home, device, slots, pool, models, shortcut } = settings;
        let slots = slots.unwrap_or_else(|| device::default_slots(device.card.as_ref()));
        let (host, spool) = (host_name(), home.spool());
        execute::remove_abandoned(&spool);
        let (reports, to_send) = reports::Reports::new();
        let state = Arc::new(State {
            id: Name::unique(&host),
            host,
            device: device.clone(),
            pool,
            slots,
            jobs: JobStore::start(&farm),
            models: models::Models::new(&farm, home, device, slots, models),
            peers: peers::Peers::default(),
            suspects: Default::default(),
            reports,
            blob_room: Semaphore::new(MAX_BLOB_BYTES),
            spool,
            jobs_done: AtomicU64::new(0),
            rate: adverts::Rate::default(),
            deliveries: TaskTracker::new(),
            mode: mode::Mode::default(),
            giving_up: CancellationToken::new(),
            farm,
        });
        // Closed, it still takes tasks, and can be waited on whenever it is empty.
        state.deliveries.close();
        let mut chores = JoinSet::new();
        chores.spawn(reports::send(state.clone(), to_send, shortcut.outgoing));
        chores.spawn(drain::free_when_empty(state.clone()));
        chores.spawn(models::upkeep::keep_up(state.clone()).await?);
        chores.spawn(peers::follow_verdicts(state.clone()).await?);
        chores.spawn(operator::serve(state.clone()).await?);
        chores.spawn(puller::pull(state.clone(), shortcut.incoming).await?);
        shortcut.worker.get_or_init(|| state.id.clone());
        chores.spawn(adverts::keep_advertising(state.clone()).await?);
        adverts::advertise(&state).await;
        state.farm.round_trip().await?;
        tracing::info!(id = %state.id, flavour = %state.device.flavour, card = state.device.card.as_ref().map(|card| card.index), slots, "worker started");
        Ok(Self { state, chores })
    }

    /// For a farm that ends with it, where a drain need not wait for its open pulls.
    pub fn give_up(&self) {
        self.state.giving_up.cancel();
    }

    /// Puts back the jobs that have not started, and the others when `out_of_time`.
    pub async fn drain(mut self, out_of_time: &CancellationToken) {
        let state = &self.state;
        drain::begin(state, mode::Stage::Stopping).await;
        out_of_time.run_until_cancelled(state.deliveries.wait()).await;
        state.models.stop_all("the worker is stopping").await;
        if tokio::time::timeout(HEARTBEAT, state.deliveries.wait()).await.is_err() {
            state.giving_up.cancel();
            let _ = tokio::time::timeout(HEARTBEAT, state.deliveries.wait()).await;
        }
        let last_words = async {
            state.reports.sent().await;
            self.chores.shutdown().await;
            adverts::take_leave(state).await;
        };
        let _ = tokio::time::timeout(HEARTBEAT, last_words).await;
        state.farm.close().await;
    }
}
