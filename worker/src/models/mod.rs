//! The models on a worker: each gets a runner at its first job, and keeps it until room is needed
//! or it has been idle for long.

mod files;
mod health;
mod load;
mod model;
pub mod upkeep;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ortyard_provision::Home;
use ortyard_shared::advert::{Rest, RunnerInfo};
use ortyard_shared::connection::Connection;
use ortyard_shared::limits::{HEARTBEAT, MAX_MANAGEMENT_WAIT};
use ortyard_shared::model_store::ModelStore;
use ortyard_shared::operator::RunnerEnding;
use ortyard_shared::{Code, Digest, Failure, Name, QuickMap};

pub use model::{LoadTimes, Model};

use crate::device::Device;
use crate::gate::{self, Gate, Refused, Step, Tenant};
use crate::runner::Runner;

/// A killed process ends at once, unless it is stuck in a driver.
const UNLOAD_DUE: Duration = Duration::from_secs(10);

const NO_ROOM_REST: Duration = Duration::from_millis(500);

pub type Pass = gate::Pass<Arc<Model>>;

#[derive(Clone)]
pub struct ModelSettings {
    pub paths: ortyard_shared::frames::PathRules,
    /// Bytes of main memory that the models' plans may add up to.
    pub memory: Option<u64>,
    pub unload_after: Duration,
    pub preload: Vec<Name>,
    pub slots: HashMap<Name, usize>,
}

pub struct Models {
    pub gate: Arc<Gate<Arc<Model>>>,
    pub store: ModelStore,
    pub tallies: Arc<ortyard_shared::tally::Tallies>,
    home: Home,
    device: Device,
    slots: usize,
    settings: Mutex<ModelSettings>,
    known: Mutex<QuickMap<Digest, Arc<Model>>>,
    /// What the names of `--preload` point at.
    pinned: Mutex<HashSet<Digest>>,
    endings: Arc<Mutex<VecDeque<RunnerEnding>>>,
}

/// What the puller needs to know of a model.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    /// A job pulled now would be put back, or held back.
    pub is_closed: bool,
    pub is_loaded: bool,
    pub yields: bool,
    /// It has to take another's room, and that one has not had its turn yet.
    pub waits_for_room: bool,
}

/// Each job holds its model for as long as it is here.
fn is_in_use(model: &Arc<Model>) -> bool {
    Arc::strong_count(model) > 1
}

pub fn stuck() -> Failure {
    Failure::new(
        Code::Busy,
        "every slot of the worker, or a load or unload of this model, has overrun; try again later",
    )
}

impl Models {
    pub fn new(farm: &Connection, home: Home, device: Device, slots: usize, settings: ModelSettings) -> Self {
        Self {
            gate: Gate::new(slots),
            store: ModelStore::new(farm),
            tallies: Arc::default(),
            home,
            device,
            slots,
            settings: Mutex::new(settings),
            known: Mutex::default(),
            pinned: Mutex::default(),
            endings: Arc::default(),
        }
    }

    pub fn model(&self, name: &Name, digest: &Digest) -> Arc<Model> {
        let new = || Arc::new(Model::new(name.clone(), digest.clone(), self.slots));
        let model = self.known.lock().unwrap().entry(digest.clone()).or_insert_with(new).clone();
        model.presence().last_used = Instant::now();
        model
    }

    pub fn find(&self, digest: &Digest) -> Option<Arc<Model>> {
        self.known.lock().unwrap().get(digest).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Model>> {
        self.known.lock().unwrap().values().cloned().collect()
    }

    pub fn standing(&self, digest: &Digest, now: Instant) -> Standing {
        let Some(model) = self.find(digest) else { return Standing::default() };
        let is_resting = model.health().rest(now).is_some();
        let (is_held_back, is_loaded, yields) =
            (self.gate.is_closed(&model), model.live_runner().is_some(), model.yields());
        let presence = model.presence();
        let is_closed = is_resting || is_held_back || presence.no_room_at.is_some_and(|at| now - at < NO_ROOM_REST);
        let waits_for_room = presence.displaced_at.is_some_and(|at| now - at < presence.turn());
        Standing { is_closed, is_loaded, yields, waits_for_room }
    }

    /// Waits for the model's older jobs, and holds back its newer ones.
    async fn manage(&self, model: &Arc<Model>, due: Duration) -> Result<Pass, Failure> {
        let entered = self.gate.enter(model, Step::Manage, 0, MAX_MANAGEMENT_WAIT).await;
        entered.inspect(|pass| pass.due_in(due)).map_err(|refused| match refused {
            Refused::Stuck => stuck(),
            Refused::Expired => Failure::new(
                Code::Busy,
                format!("jobs of `{}` are still running after {MAX_MANAGEMENT_WAIT:?}; try again later", model.name),
            ),
        })
    }

    pub async fn unload(&self, model: &Arc<Model>, why: &str) -> Result<(), Failure> {
        let _turn = self.manage(model, UNLOAD_DUE).await?;
        model.stop(why).await;
        Ok(())
    }

    pub fn live(&self) -> Vec<(Arc<Model>, Arc<Runner>)> {
        self.all().into_iter().filter_map(|model| model.live_runner().map(|runner| (model, runner))).collect()
    }

    /// Jobs that are running are put back, at no cost to them.
    pub async fn stop_all(&self, why: &str) {
        futures_util::future::join_all(self.all().iter().map(|model| model.stop(why))).await;
    }

    pub fn runners(&self) -> Vec<RunnerInfo> {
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

    pub fn resting(&self) -> Vec<Rest> {
        let rest = |model: &Arc<Model>| {
            let resting =
                model.health().rest(Instant::now()).map(|(left, why)| (left, Failure::new(Code::Unavailable, why)));
            let (left, why) = resting.or_else(|| self.gate.is_stuck(model).then(|| (HEARTBEAT, stuck())))?;
            let (name, digest, retry_in_s) = (model.name.clone(), model.digest.clone(), left.as_secs_f64().ceil());
            Some(Rest { model: name, digest, code: why.code, reason: why.message, retry_in_s })
        };
        self.all().iter().filter_map(rest).collect()
    }

    /// For an operator who has mended something.
    pub fn end_rests(&self) {
        self.all().iter().for_each(|model| *model.health() = Default::default());
    }

    pub fn endings(&self) -> Vec<RunnerEnding> {
        self.endings.lock().unwrap().iter().cloned().collect()
    }
}
