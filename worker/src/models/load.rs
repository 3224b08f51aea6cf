//! Gives a model a runner, and the room in memory that this needs.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use ortyard_provision::plan::{Free, Plan};
use ortyard_shared::clock::Timestamp;
use ortyard_shared::frames::{Batch, LoadOrder, PathRules, ToRunner};
use ortyard_shared::limits::{MAX_CRASHES, MAX_LOAD_TIME};
use ortyard_shared::manifest::Manifest;
use ortyard_shared::operator::RunnerEnding;
use ortyard_shared::trace::{Context, Service};
use ortyard_shared::{Code, Failure, Name};
use tokio::sync::{Mutex, MutexGuard};
use tokio_util::sync::DropGuard;

use super::files::Locked;
use super::{LoadTimes, Model, Models, is_in_use};
use crate::device;
use crate::runner::{Death, Runner};

const MOST_ENDINGS: usize = 32;

/// Models are placed one at a time, so that two never count on the same free memory.
static PLACING: Mutex<()> = Mutex::const_new(());

/// A runner that no job knows of yet.
struct Started {
    runner: Arc<Runner>,
    unless_kept: DropGuard,
    plan: Plan,
    placed: Instant,
    fetched: Timestamp,
    _placing: MutexGuard<'static, ()>,
}

fn does_not_fit(shortage: &str) -> Failure {
    Failure::new(Code::Unavailable, format!("the model does not fit on a worker ({shortage}); see `ortyard doctor`"))
}

impl Models {
    /// `busy` means that the model has to wait for its turn in memory.
    pub async fn ensure_loaded(&self, model: &Arc<Model>) -> Result<(), Failure> {
        let _loading = model.loading.lock().await;
        if model.live_runner().is_some() {
            return Ok(());
        }
        if let Some(failure) = model.health().standing_failure(Instant::now()) {
            return Err(failure);
        }
        let _turn = self.manage(model, MAX_LOAD_TIME).await?;
        let restart_at = model.health().restart_at();
        if let Some(at) = restart_at {
            tokio::time::sleep_until(at.into()).await;
        }
        self.load(model).await
    }

    /// Loads the model again with at most `slots`, once no job is in any of them.
    pub async fn resize(&self, model: &Arc<Model>, slots: usize) -> Result<(), Failure> {
        let _loading = model.loading.lock().await;
        let _turn = self.manage(model, MAX_LOAD_TIME).await?;
        self.settings.lock().unwrap().slots.insert(model.name.clone(), slots);
        if model.live_runner().is_some_and(|runner| runner.slots == slots) {
            return Ok(());
        }
        model.stop("to resize it").await;
        self.load(model).await
    }

    async fn load(&self, model: &Arc<Model>) -> Result<(), Failure> {
        let Err(mut failure) = Box::pin(self.start_runner(model)).await else { return Ok(()) };
        if failure.code == Code::Busy {
            let mut presence = model.presence();
            presence.displaced_at.get_or_insert_with(Instant::now);
            presence.no_room_at = Some(Instant::now());
            return Err(failure);
        }
        // What has loaded here before is not broken in itself.
        if model.presence().runner.is_some() && !failure.retryable {
            failure = Failure::unavailable("load the model again", failure);
        }
        tracing::error!(model = %model.name, %failure, "could not load a model");
        model.health().load_failed(&failure, Instant::now());
        Err(failure)
    }

    #[tracing::instrument(level = "debug", name = "load", skip_all, fields(model = %model.name))]
    async fn start_runner(&self, model: &Arc<Model>) -> Result<(), Failure> {
        let began = Instant::now();
        let manifest = self.store.manifest(&model.digest).await?;
        let (folder, slots) = (self.home.models().join(model.digest.hex()), self.slots_for(&model.name));
        let at_best = self.plan_at_best(&manifest, slots, folder.is_dir());
        at_best.shortage().map_or(Ok(()), |shortage| Err(does_not_fit(&shortage)))?;
        let (fetching, mut copy) = (Timestamp::now(), Locked::of(&folder, &manifest).await?);
        let start = || self.start_placed(model, &manifest, &folder, slots);
        let started = 'started: {
            // A copy that is here is hashed while it loads, and no job gets to its runner before that.
            if folder.is_dir() {
                match tokio::try_join!(copy.verify(), start().map(Ok)) {
                    Ok(((), started)) => break 'started started,
                    Err(damaged) => copy = damaged,
                }
            }
            copy.fetch(&self.store).await?;
            start().await
        };
        let Started { runner, unless_kept, plan, placed, fetched, _placing } = started?;
        unless_kept.disarm();
        tracing::info!(model = %model.name, digest = model.digest.short(), pid = runner.pid, slots = plan.slots_fit, ms = began.elapsed().as_millis(), "model loaded");
        if runner.ready().runs_on_cpu && self.device.card.is_some() {
            tracing::warn!(model = %model.name, "THIS MODEL RUNS ON THE CPU, because CUDA lacks its operators; a worker with --flavour cpu is faster at it");
        }
        model.set_runner(runner, plan.ram.needed_bytes, placed.elapsed());
        model.presence().times = Some(LoadTimes { fetching, fetched });
        Ok(())
    }

    async fn start_placed(
        &self,
        model: &Arc<Model>,
        manifest: &Manifest,
        folder: &Path,
        slots: usize,
    ) -> Result<Started, Failure> {
        let fetched = Timestamp::now();
        let ((plan, placing), placed) = (self.place(manifest, slots).await?, Instant::now());
        let (runtime, cores) = (self.device.runtime.clone(), (device::cores() * slots / self.slots).max(1));
        let order = LoadOrder {
            runtime,
            arena_bytes: plan.arena_bytes(),
            folder: folder.to_owned(),
            slots: plan.slots_fit,
            cores,
            paths: self.paths(),
        };
        let mut crashes = 0;
        let runner = loop {
            match Runner::start(
                ToRunner::Load(Box::new(order.clone())),
                manifest.encode().into(),
                Box::new(self.batch_counter(model)),
                self.mourner(model),
            )
            .await
            {
                Err(failure) if failure.code == Code::RunnerCrashed && crashes + 1 < MAX_CRASHES => crashes += 1,
                started => break started?,
            }
        };
        Ok(Started { unless_kept: runner.stop_on_drop(), runner, plan, placed, fetched, _placing: placing })
    }

    pub fn paths(&self) -> PathRules {
        self.settings.lock().unwrap().paths.clone()
    }

    fn slots_for(&self, model: &Name) -> usize {
        self.settings.lock().unwrap().slots.get(model).map_or(self.slots, |most| self.slots.min(*most))
    }

    /// A batch belongs to no one job, so it has a trace of its own, unless it is a single piece.
    fn batch_counter(&self, model: &Model) -> impl Fn(Batch, Vec<Context>) + use<> {
        let (name, tallies) = (model.name.clone(), self.tallies.clone());
        move |batch, jobs| {
            tallies.note(&name, |tally| tally.ran(&batch));
            if !jobs.is_empty() && batch.pieces > 1 {
                let span =
                    Context::new_trace().span(Service::Runner, format!("batch {name}"), batch.run[0]).of_model(&name);
                span.with("ortyard.batch.pieces", batch.pieces as i64)
                    .with("ortyard.batch.padding", batch.padding as i64)
                    .linked_to(jobs)
                    .send_until(batch.run[1]);
            }
        }
    }

    /// Keeps a runner's last words for the operator.
    fn mourner(&self, model: &Arc<Model>) -> impl FnOnce(Death) + use<> {
        let (name, model, endings) = (model.name.clone(), Arc::downgrade(model), self.endings.clone());
        let tallies = self.tallies.clone();
        move |Death { pid, status, stderr }| {
            tallies.note(&name, |tally| tally.runner_deaths += 1);
            tracing::warn!(model = %name, pid, status, stderr, "a runner died");
            model.upgrade().iter().for_each(|model| model.health().runner_died(Instant::now()));
            let mut endings = endings.lock().unwrap();
            endings.retain(|ending| ending.model != name);
            endings.push_front(RunnerEnding { model: name, pid, at_us: Timestamp::now(), status, stderr });
            endings.truncate(MOST_ENDINGS);
        }
    }

    /// What is left of the budget, when the plans of the loaded models that are `counted` are taken from it.
    fn budget_left(&self, counted: impl Fn(&Model) -> bool) -> u64 {
        let live = self.live().into_iter().filter(|(model, _)| counted(model));
        let planned: u64 = live.map(|(model, _)| model.presence().planned_ram).sum();
        self.settings.lock().unwrap().memory.unwrap_or(u64::MAX).saturating_sub(planned)
    }

    fn is_pinned(&self, model: &Model) -> bool {
        self.pinned.lock().unwrap().contains(&model.digest)
    }

    /// As if every model that can be unloaded were. A runner can hold far more than its plan, so
    /// while there is such a model, only the budget and the disk count.
    fn plan_at_best(&self, manifest: &Manifest, slots: usize, cached: bool) -> Plan {
        let mut free = Free::now(&self.home, self.device.card.as_ref());
        if self.live().iter().any(|(model, _)| !self.is_pinned(model)) {
            (free.ram, free.vram) = (u64::MAX, free.vram.map(|_| u64::MAX));
        }
        free.ram = free.ram.min(self.budget_left(|model| self.is_pinned(model)));
        Plan::new(manifest.sizes().collect(), cached, slots, free)
    }

    /// Unloads other models until at least one slot of this one fits. The room is its own while it holds the guard.
    async fn place(&self, manifest: &Manifest, slots: usize) -> Result<(Plan, MutexGuard<'static, ()>), Failure> {
        loop {
            let placing = PLACING.lock().await;
            let free = Free::now(&self.home, self.device.card.as_ref());
            let ram = free.ram.min(self.budget_left(|_| true));
            let plan = Plan::new(manifest.sizes().collect(), true, slots, Free { ram, ..free });
            if plan.shortage().is_none() {
                return Ok((plan, placing));
            }
            if let Some(shortage) = self.plan_at_best(manifest, slots, true).shortage() {
                return Err(does_not_fit(&shortage));
            }
            let no_room = || Failure::new(Code::Busy, "the worker's memory is taken by models in use; try again later");
            let evicted = self.least_recently_used().ok_or_else(no_room)?;
            // Its jobs may take long, and it may be waiting to be placed itself.
            drop(placing);
            self.unload(&evicted, "to make room").await?;
            evicted.presence().displaced_at = Some(Instant::now());
        }
    }

    /// A model that has jobs goes only after its turn, or models would spend their time loading.
    fn least_recently_used(&self) -> Option<Arc<Model>> {
        let (known, pinned) = (self.known.lock().unwrap(), self.pinned.lock().unwrap());
        let loaded = known.values().filter(|model| model.live_runner().is_some() && !pinned.contains(&model.digest));
        let ranked = loaded.filter_map(|model| {
            let presence = model.presence();
            let turn = if is_in_use(model) { presence.turn() } else { Duration::ZERO };
            (presence.loaded_at.elapsed() >= turn).then_some(((is_in_use(model), presence.last_used), model))
        });
        ranked.min_by_key(|(rank, _)| *rank).map(|(_, model)| model.clone())
    }
}
