//! Ends jobs that are past their deadline, and removes what is old: finished jobs, then their
//! results, then the objects and models that nothing refers to.
//!
//! Every coordinator sweeps. All removal is by sequence, so two that meet do no harm.

mod deadlines;
mod groups;
mod models;
mod objects;
mod retention;
mod unserved;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use deadlines::Deadlines;
use ortyard_shared::Failure;
use ortyard_shared::blobs::is_own;
use ortyard_shared::lane::Lane;
use tokio::sync::Notify;

use crate::State;

const EVERY: Duration = Duration::from_secs(5);
/// Lets a run of cancels or deletes share one sweep.
const LEAST_PAUSE: Duration = Duration::from_millis(250);
const REMOVE_EVERY: Duration = Duration::from_secs(60);
const BUSIEST_JOBS_A_SECOND: u64 = 10_000;
/// Freeing an object reads every stored job, so it is done for only this fraction of the time.
const RELEASE_RESTS: u32 = 20;
const WASTE_EVERY: Duration = Duration::from_secs(600);
/// Whatever has been half-written or unused for this long is not about to be finished or used.
const LONGEST_GRACE: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub struct Retention {
    pub keep_for: Duration,
    pub keep_jobs: u64,
}

pub struct Sweeper {
    retention: Retention,
    /// The objects of removed jobs. Any that a restart forgets are found by their age.
    released: Mutex<HashSet<String>>,
    wanted: Notify,
}

impl Sweeper {
    pub fn new(retention: Retention) -> Self {
        Self { retention, released: Mutex::default(), wanted: Notify::new() }
    }

    pub fn release(&self, objects: impl IntoIterator<Item = String>) {
        let mut released = self.released.lock().unwrap();
        released.extend(objects.into_iter().filter(|name| is_own(name)));
        if !released.is_empty() {
            self.wanted.notify_one();
        }
    }

    /// Its lane may now begin with a job that no worker needs to see.
    pub fn job_ended(&self) {
        self.wanted.notify_one();
    }

    fn grace(&self) -> Duration {
        self.retention.keep_for.min(LONGEST_GRACE)
    }
}

pub async fn sweep(state: Arc<State>) {
    let (state, sweeper) = (&*state, &state.sweeper);
    let Retention { keep_for, keep_jobs } = sweeper.retention;
    // Seldom, so that jobs go in bulk, but before a busy farm has as many again as it may keep.
    let remove_every = REMOVE_EVERY.min(keep_for).min(Duration::from_secs(keep_jobs / BUSIEST_JOBS_A_SECOND));
    let (mut deadlines, mut versions) = (HashMap::new(), models::Unused::default());
    let (mut removal_due, mut release_due) = (Instant::now(), Instant::now());
    let mut waste_swept = Instant::now();
    loop {
        let began = Instant::now();
        sweep_lanes(state, &mut deadlines).await;
        let mut is_behind = false;
        if began >= removal_due {
            let removal = retention::remove_old_jobs(state).await;
            is_behind = removal == Ok(true);
            removal_due = began + if is_behind { Duration::ZERO } else { remove_every };
            report("remove old jobs", removal.map(drop));
        }
        if began >= release_due {
            let (released, at) = (std::mem::take(&mut *sweeper.released.lock().unwrap()), Instant::now());
            let removal = objects::remove_unless_inputs(state, released, Duration::ZERO).await;
            report("remove the objects of removed jobs", removal);
            release_due = at + at.elapsed() * RELEASE_RESTS;
        }
        if waste_swept.elapsed() > WASTE_EVERY.min(keep_for) {
            waste_swept = Instant::now();
            report("remove old objects", objects::remove_old(state).await);
            report("remove unused models", versions.remove(state).await);
        }
        if !is_behind {
            tokio::time::sleep(began.elapsed().clamp(LEAST_PAUSE, EVERY)).await;
            let _ = tokio::time::timeout(EVERY, sweeper.wanted.notified()).await;
        }
    }
}

async fn sweep_lanes(state: &State, deadlines: &mut HashMap<Lane, Deadlines>) {
    let lanes = state.lanes.last_seen_with_work();
    deadlines.retain(|lane, _| lanes.contains_key(lane));
    for (lane, info) in lanes {
        if lane.is_of_groups() {
            report("end the groups whose parts have ended", groups::conclude(state, &info).await);
        }
        let is_served = !lane.is_of_groups() && state.workers.any_ready(&lane.placement);
        report(
            "end the jobs that are past their deadline",
            deadlines.entry(lane).or_default().enforce(state, &info).await,
        );
        if !is_served {
            report("tidy a queue", unserved::settle_ended(state, &info.stream_name, &info.name).await);
        }
    }
}

fn report(what: &str, outcome: Result<(), Failure>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "could not {what}");
    }
}
