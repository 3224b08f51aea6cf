//! Gives a model a runner, and the room in memory that this needs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ortyard_provision::plan::{Free, Plan};
use ortyard_shared::clock::Timestamp;
use ortyard_shared::frames::{LoadOrder, ToRunner};
use ortyard_shared::limits::{MAX_CRASHES, MAX_LOAD_TIME};
use ortyard_shared::manifest::Manifest;
use ortyard_shared::operator::RunnerEnding;
use ortyard_shared::{Code, Failure, Name};

use super::{Model, Models, files, is_in_use};
use crate::device;
use crate::runner::{Death, Runner};

const MOST_ENDINGS: usize = 32;

/// Models are placed one at a time, so that two never count on the same free memory.
static PLACING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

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
            model.presence().displaced_at.get_or_insert_with(Instant::now);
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
        // Before the fetch too, which a model that cannot be placed is not worth.
        self.place(&manifest, slots, folder.is_dir()).await?;
        let folder = files::fetch(&self.store, folder, &manifest).await?;
        let _placing = PLACING.lock().await;
        let (plan, placed) = (self.place(&manifest, slots, true).await?, Instant::now());

        let (runtime, cores) = (self.device.runtime.clone(), (device::cores() * slots / self.slots).max(1));
        let order = LoadOrder { runtime, arena_bytes: plan.arena_bytes(), folder, slots: plan.slots_fit, cores };
        let mut crashes = 0;
        let runner = loop {
            match Runner::start(ToRunner::Load(order.clone()), manifest.encode().into(), self.mourner(model)).await {
                Err(failure) if failure.code == Code::RunnerCrashed && crashes + 1 < MAX_CRASHES => crashes += 1,
                started => break started?,
            }
        };
        tracing::info!(model = %model.name, digest = model.digest.short(), pid = runner.pid, slots = plan.slots_fit, ms = began.elapsed().as_millis(), "model loaded");
        if runner.ready().runs_on_cpu && self.device.card.is_some() {
            tracing::warn!(model = %model.name, "THIS MODEL RUNS ON THE CPU, because CUDA lacks its operators; a worker with --flavour cpu is faster at it");
        }
        model.set_runner(runner, plan.ram.needed_bytes, placed.elapsed());
        Ok(())
    }

    fn slots_for(&self, model: &Name) -> usize {
        self.settings.lock().unwrap().slots.get(model).map_or(self.slots, |most| self.slots.min(*most))
    }

    /// Keeps a runner's last words for the operator.
    fn mourner(&self, model: &Arc<Model>) -> impl FnOnce(Death) + use<> {
        let (name, model, endings) = (model.name.clone(), Arc::downgrade(model), self.endings.clone());
        move |Death { pid, status, stderr }| {
            tracing::warn!(model = %name, pid, status, stderr, "a runner died");
            model.upgrade().iter().for_each(|model| model.health().runner_died(Instant::now()));
            let mut endings = endings.lock().unwrap();
            endings.retain(|ending| ending.model != name);
            endings.push_front(RunnerEnding { model: name, pid, at_us: Timestamp::now(), status, stderr });
            endings.truncate(MOST_ENDINGS);
        }
    }

    /// Unloads other models until at least one slot of this one fits.
    async fn place(&self, manifest: &Manifest, slots: usize, cached: bool) -> Result<Plan, Failure> {
        let budget = self.settings.lock().unwrap().memory.unwrap_or(u64::MAX);
        let plan = |free: Free| Plan::new(manifest.sizes().collect(), cached, slots, free);
        loop {
            let (free, pinned) =
                (Free::now(&self.home, self.device.card.as_ref()), self.pinned.lock().unwrap().clone());
            let loaded: Vec<(bool, u64)> = self
                .live()
                .iter()
                .map(|(model, _)| (pinned.contains(&model.digest), model.presence().planned_ram))
                .collect();
            let planned =
                |is_pinned: bool| loaded.iter().filter(|model| model.0 == is_pinned).map(|model| model.1).sum::<u64>();
            let (unpinned_budget, evictable) = (budget.saturating_sub(planned(true)), planned(false));
            let now = plan(Free { ram: free.ram.min(unpinned_budget.saturating_sub(evictable)), ..free });
            let Some(shortage) = now.shortage() else { return Ok(now) };
            // A runner can hold far more than its plan, so only the budget and the disk rule a model out early.
            let at_best = plan(Free { ram: unpinned_budget, vram: free.vram.map(|_| u64::MAX), ..free });
            if evictable == 0 || at_best.shortage().is_some() {
                let shortage = at_best.shortage().unwrap_or(shortage);
                let message = format!("the model does not fit on a worker ({shortage}); see `ortyard doctor`");
                return Err(Failure::new(Code::Unavailable, message));
            }
            let no_room = || Failure::new(Code::Busy, "the worker's memory is taken by models in use; try again later");
            let evicted = self.least_recently_used().ok_or_else(no_room)?;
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
