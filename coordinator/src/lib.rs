//! Admits jobs, owns the streams and consumers, and answers for the farm. It never loads a model,
//! and keeps no state that matters: any number run side by side.

mod admission;
mod cache;
mod counts;
mod http;
mod lanes;
mod live;
mod models;
mod requests;
mod room;
mod runs;
mod scan;
mod service;
mod status;
mod storage;
mod submitted;
mod sweep;
mod transfers;
mod turns;
mod workers;

use std::sync::Arc;

use ortyard_shared::Name;
use ortyard_shared::blobs::Bucket;
use ortyard_shared::capability::InputCheckFactory;
use ortyard_shared::connection::{ConnectSettings, Connection};
use ortyard_shared::job_store::JobStore;
use ortyard_shared::limits::HEARTBEAT;
use ortyard_shared::shortcut::CoordinatorEnd;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use cache::CacheSettings;
pub use http::HttpSettings;
pub use room::RoomSettings;
pub use sweep::Retention;

pub struct CoordinatorSettings {
    pub connect: ConnectSettings,
    /// Copies of each stream, on a cluster. `None` keeps what is there, and is 1 for a new farm.
    pub replicas: Option<usize>,
    pub http: Option<HttpSettings>,
    pub input_check: InputCheckFactory,
    pub room: RoomSettings,
    pub retention: Retention,
    pub cache: CacheSettings,
    pub shortcut: CoordinatorEnd,
}

/// What every request can reach.
struct State {
    id: Name,
    farm: Connection,
    /// Only for what callers send. async-nats drops its connection at a malformed header, and that
    /// must not cost reports or replies.
    front_door: Connection,
    cache: cache::Cache,
    counts: counts::Counts,
    early_watches: submitted::EarlyWatches,
    feeder: submitted::Feeder,
    open: requests::Open,
    jobs: JobStore,
    lanes: lanes::Lanes,
    models: models::Models,
    room: room::Room,
    runs: runs::Runs,
    sweeper: sweep::Sweeper,
    transfers: transfers::Transfers,
    turns: turns::Turns,
    workers: workers::Workers,
    service: service::Service,
    requests: TaskTracker,
    draining: CancellationToken,
    /// Set when draining has taken too long.
    giving_up: CancellationToken,
}

impl State {
    fn blobs(&self) -> Bucket {
        Bucket::blobs(&self.farm)
    }
}

pub struct Coordinator {
    state: Arc<State>,
    chores: JoinSet<()>,
    web: Option<http::Server>,
}

impl Coordinator {
    /// Returns once requests are being answered.
    pub async fn start(settings: CoordinatorSettings) -> anyhow::Result<Self> {
        let farm = Connection::open(&settings.connect, "coordinator").await?;
        let front_door = Connection::open(&settings.connect, "requests").await?;
        // It serves without being found as a service.
        let matters = |subject: &str| {
            !subject.starts_with("$SRV.") && !farm.names.is_safe_reply(subject.replace(['*', '>'], "_").as_str())
        };
        let start = Self::start_on(farm.clone(), front_door.clone(), settings);
        farm.unless_denied(matters, front_door.unless_denied(matters, Box::pin(start))).await
    }

    async fn start_on(farm: Connection, front_door: Connection, settings: CoordinatorSettings) -> anyhow::Result<Self> {
        let (feeder, to_feed) = submitted::Feeder::new();
        let replicas = storage::prepare(&farm, settings.replicas).await?;
        let (runs, to_bundle) = runs::Runs::new(settings.shortcut.outgoing, settings.shortcut.worker);
        let state = Arc::new(State {
            id: Name::unique("coordinator"),
            cache: cache::Cache::open(&farm, settings.cache).await,
            jobs: JobStore::start(&farm),
            lanes: lanes::Lanes::open(&farm, replicas).await?,
            models: models::Models::new(&farm, settings.input_check),
            room: room::Room::new(settings.room),
            runs,
            sweeper: sweep::Sweeper::new(settings.retention),
            counts: counts::Counts::default(),
            open: requests::Open::default(),
            early_watches: Default::default(),
            feeder,
            front_door,
            transfers: transfers::Transfers::default(),
            turns: turns::Turns::default(),
            workers: workers::Workers::new(&farm),
            service: service::Service::default(),
            requests: TaskTracker::new(),
            draining: CancellationToken::new(),
            giving_up: CancellationToken::new(),
            farm,
        });
        let mut chores = JoinSet::new();
        chores.spawn(lanes::announce(state.clone()));
        chores.spawn(lanes::survey(state.clone()));
        chores.spawn(sweep::sweep(state.clone()));
        chores.spawn(runs::bundle(state.clone(), to_bundle));
        chores.spawn(submitted::keep_feeding(state.clone(), to_feed));
        chores.spawn(transfers::serve(state.clone()).await?);
        chores.spawn(models::follow_changes(state.clone()).await?);
        chores.spawn(workers::follow_adverts(state.clone()).await?);
        chores.spawn(runs::follow_reports(state.clone(), settings.shortcut.incoming).await?);
        chores.spawn(service::answer_discovery(state.clone()).await?);
        chores.spawn(cache::control::serve(state.clone()).await?);
        let mut web = None;
        if let Some(http) = settings.http {
            chores.spawn(counts::follow_tallies(state.clone()).await?);
            web = Some(http::Server::start(state.clone(), http).await?);
        }
        chores.spawn(requests::serve(state.clone()).await?);
        tokio::try_join!(state.farm.round_trip(), state.front_door.round_trip())?;
        tracing::info!(id = %state.id, "coordinator started");
        Ok(Self { state, chores, web })
    }

    /// Takes no more requests, and answers every one that it has.
    pub async fn drain(mut self, out_of_time: &CancellationToken) {
        let State { requests, draining, giving_up, farm, front_door, .. } = &*self.state;
        draining.cancel();
        requests.close();
        if out_of_time.run_until_cancelled(requests.wait()).await.is_none() {
            giving_up.cancel();
            let _ = tokio::time::timeout(2 * HEARTBEAT, requests.wait()).await;
        }
        if let Some(web) = self.web {
            web.stop(out_of_time).await;
        }
        self.chores.shutdown().await;
        tokio::join!(farm.close(), front_door.close());
    }
}
