//! A runner for each model in use: started on demand, and stopped when idle.

use std::collections::HashMap;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ortyard_provision::Home;
use ortyard_provision::plan::{Free, Plan};
use ortyard_shared::advert::RunnerInfo;
use ortyard_shared::connection::Connection;
use ortyard_shared::frames::{LoadOrder, ToRunner};
use ortyard_shared::lane::Lane;
use ortyard_shared::limits::MAX_CRASHES;
use ortyard_shared::manifest::Manifest;
use ortyard_shared::model_store::ModelStore;
use ortyard_shared::{Code, Digest, Failure, Name};
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::device::{self, Device};
use crate::runner::Runner;
use crate::{State, model_files};

const UNLOAD_AFTER: Duration = Duration::from_secs(300);
/// Jobs that come this soon after a failed load get its error, without another load.
const FAILURE_STANDS: Duration = Duration::from_secs(2);

/// Models are placed one at a time, so that two never count on the same free memory.
static PLACING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub struct Runners {
    store: ModelStore,
    home: Home,
    device: Device,
    slots: usize,
    models: Mutex<HashMap<Digest, (Arc<Model>, Instant)>>,
}

pub struct Model {
    name: Name,
    digest: Digest,
    turns: Arc<RwLock<()>>,
    runner: Mutex<Option<Arc<Runner>>>,
    loading: tokio::sync::Mutex<()>,
    last_failure: Mutex<Option<(Instant, Failure)>>,
}

/// The right to have a job in a model's runner.
#[expect(dead_code, reason = "the guards are held, not read")]
pub enum Turn {
    Shared(OwnedRwLockReadGuard<()>),
    Alone(OwnedRwLockWriteGuard<()>),
}

impl Model {
    pub async fn turn(&self, alone: bool) -> Turn {
        let turns = self.turns.clone();
        if alone { Turn::Alone(turns.write_owned().await) } else { Turn::Shared(turns.read_owned().await) }
    }

    async fn unload(&self, why: &str) {
        if let Some(runner) = self.live_runner() {
            tracing::info!(model = %self.name, why, "unloading a model");
            runner.stop().await;
        }
    }

    fn standing_failure(&self) -> Option<Failure> {
        let last = self.last_failure.lock().unwrap();
        last.as_ref().filter(|(failed, _)| failed.elapsed() < FAILURE_STANDS).map(|(_, failure)| failure.clone())
    }

    fn live_runner(&self) -> Option<Arc<Runner>> {
        self.runner.lock().unwrap().clone().filter(|runner| runner.is_alive())
    }
}

/// Each job holds its model for as long as it is here.
fn is_in_use(model: &Arc<Model>) -> bool {
    Arc::strong_count(model) > 1
}

impl Runners {
    pub fn new(farm: &Connection, home: Home, device: Device, slots: usize) -> Self {
        Self { store: ModelStore::new(farm), home, device, slots, models: Mutex::default() }
    }

    pub fn model(&self, lane: &Lane) -> Arc<Model> {
        let new = || {
            let (name, digest) = (lane.model.clone(), lane.digest.clone());
            (
                Arc::new(Model {
                    name,
                    digest,

                    turns: Arc::default(),
                    runner: Mutex::default(),
                    loading: Default::default(),
                    last_failure: Mutex::default(),
                }),
                Instant::now(),
            )
        };
        let mut models = self.models.lock().unwrap();
        let (model, last_used) = models.entry(lane.digest.clone()).or_insert_with(new);
        *last_used = Instant::now();
        model.clone()
    }

    /// Whether this worker has just failed to load a model that another worker might load. Failing
    /// is quicker than working, so if it went on pulling it would take most of the queue.
    pub fn is_resting(&self, model: &Digest) -> bool {
        let models = self.models.lock().unwrap();
        models.get(model).and_then(|(model, _)| model.standing_failure()).is_some_and(|failure| failure.retryable)
    }

    /// The model's runner, and how long it took to have one.
    pub async fn runner(&self, model: &Model) -> Result<(Arc<Runner>, Duration), Failure> {
        if let Some(runner) = model.live_runner() {
            return Ok((runner, Duration::ZERO));
        }
        let (began, _loading) = (Instant::now(), model.loading.lock().await);
        let runner = match (model.live_runner(), model.standing_failure()) {
            (Some(runner), _) => runner,
            (None, Some(failure)) => return Err(failure),
            (None, None) => Box::pin(self.load(model)).await.inspect_err(|failure| {
                tracing::error!(model = %model.name, %failure, "could not load a model");
                *model.last_failure.lock().unwrap() = Some((Instant::now(), failure.clone()));
            })?,
        };
        *model.runner.lock().unwrap() = Some(runner.clone());
        Ok((runner, began.elapsed()))
    }

    #[tracing::instrument(level = "debug", skip_all, fields(model = %model.name))]
    async fn load(&self, model: &Model) -> Result<Arc<Runner>, Failure> {
        let began = Instant::now();
        let manifest = self.store.manifest(&model.digest).await?;
        let folder = self.home.models().join(model.digest.hex());
        // Before the fetch too, which a model that cannot be placed is not worth.
        self.place(&manifest, folder.is_dir()).await?;
        let folder = model_files::fetch(&self.store, folder, &manifest).await?;
        let _placing = PLACING.lock().await;
        let plan = self.place(&manifest, true).await?;

        let runtime = self.device.runtime.clone();
        let order = LoadOrder {
            runtime,
            arena_bytes: plan.arena_bytes(),
            folder,
            slots: plan.slots_fit,
            cores: device::cores(),
        };
        let mut crashes = 0;
        let runner = loop {
            match Runner::start(ToRunner::Load(order.clone()), manifest.encode().into()).await {
                Err(failure) if failure.code == Code::RunnerCrashed && crashes + 1 < MAX_CRASHES => crashes += 1,
                started => break started?,
            }
        };
        tracing::info!(model = %model.name, digest = model.digest.short(), pid = runner.pid, slots = plan.slots_fit, ms = began.elapsed().as_millis(), "model loaded");
        if runner.ready().runs_on_cpu && self.device.card.is_some() {
            tracing::warn!(model = %model.name, "THIS MODEL RUNS ON THE CPU, because CUDA lacks its operators; a worker with --flavour cpu is faster at it");
        }
        Ok(runner)
    }

    /// Unloads models that have no job, longest unused first, until at least one slot of this one fits.
    async fn place(&self, manifest: &Manifest, cached: bool) -> Result<Plan, Failure> {
        loop {
            let plan = Plan::new(
                manifest.sizes().collect(),
                cached,
                self.slots,
                Free::now(&self.home, self.device.card.as_ref()),
            );
            let Some(shortage) = plan.shortage() else { return Ok(plan) };
            let Some(model) = plan.disk.fits().then(|| self.take_longest_unused()).flatten() else {
                return Err(Failure::new(
                    Code::Unavailable,
                    format!("the model does not fit on a worker ({shortage}); see `ortyard doctor`"),
                ));
            };
            model.unload("to make room").await;
        }
    }

    fn take_longest_unused(&self) -> Option<Arc<Model>> {
        let mut models = self.models.lock().unwrap();
        let unused = models.values().filter(|(model, _)| !is_in_use(model) && model.live_runner().is_some());
        let digest = unused.min_by_key(|(_, last_used)| *last_used)?.0.digest.clone();
        models.remove(&digest).map(|(model, _)| model)
    }

    fn live(&self) -> Vec<(Arc<Model>, Arc<Runner>)> {
        self.models
            .lock()
            .unwrap()
            .values()
            .filter_map(|(model, _)| Some((model.clone(), model.live_runner()?)))
            .collect()
    }

    pub fn info(&self) -> Vec<RunnerInfo> {
        let info = |(model, runner): (Arc<Model>, Arc<Runner>)| RunnerInfo {
            model: model.name.clone(),
            digest: model.digest.clone(),
            pid: runner.pid,
            slots: runner.slots,
            busy_slots: runner.busy_slots(),
        };
        let mut runners: Vec<RunnerInfo> = self.live().into_iter().map(info).collect();
        runners.sort_by(|a, b| a.model.cmp(&b.model));
        runners
    }

    pub fn withdraw_all(&self) {
        self.live().iter().for_each(|(_, runner)| runner.withdraw_all());
    }

    pub async fn stop_all(&self) {
        for (_, runner) in self.live() {
            runner.stop().await;
        }
    }

    fn take_idle(&self) -> Vec<Arc<Model>> {
        let mut models = self.models.lock().unwrap();
        let idle = models.extract_if(|_, (model, last_used)| {
            if is_in_use(model) {
                *last_used = Instant::now();
            }
            last_used.elapsed() > UNLOAD_AFTER
        });
        idle.map(|(_, (model, _))| model).collect()
    }
}

pub async fn unload_idle(state: Arc<State>) {
    loop {
        tokio::time::sleep(UNLOAD_AFTER / 10).await;
        for model in state.runners.take_idle() {
            model.unload("idle").await;
        }
    }
}
