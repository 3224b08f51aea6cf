//! Ends jobs that are past their deadline, and removes what is old: finished jobs, then their
//! results, then the objects and models that nothing refers to.
//!
//! Every coordinator sweeps. All removal is by sequence, so two that meet do no harm.

mod deadlines;
mod models;
mod objects;
mod retention;
mod unserved;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ortyard_shared::Failure;
use ortyard_shared::blobs::is_own;
use ortyard_shared::lane::Way;
use tokio::sync::Notify;

use crate::State;

const EVERY: Duration = Duration::from_secs(5);
/// Lets a run of cancels or deletes share one sweep.
const LEAST_PAUSE: Duration = Duration::from_millis(250);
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
    let (mut deadlines, mut versions) = (deadlines::Deadlines::default(), models::Unused::default());
    let mut waste_swept = Instant::now();
    loop {
        let began = Instant::now();
        report("end the jobs that are past their deadline", sweep_lanes(state, &mut deadlines).await);
        let removal = retention::remove_old_jobs(state).await;
        let is_behind = removal == Ok(true);
        report("remove old jobs", removal.map(drop));
        let released = std::mem::take(&mut *sweeper.released.lock().unwrap());
        report("remove the objects of removed jobs", objects::remove_unless_inputs(state, released).await);
        if waste_swept.elapsed() > WASTE_EVERY.min(sweeper.retention.keep_for) {
            waste_swept = Instant::now();
            report("remove old objects", objects::remove_old(state).await);
            report("remove unused models", versions.remove(state).await);
        }
        if !is_behind {
            tokio::time::sleep(LEAST_PAUSE.max(began.elapsed())).await;
            let _ = tokio::time::timeout(EVERY, sweeper.wanted.notified()).await;
        }
    }
}

async fn sweep_lanes(state: &State, deadlines: &mut deadlines::Deadlines) -> Result<(), Failure> {
    let lanes = state.lanes.last_seen_with_work();
    deadlines.keep_only(&lanes);
    for (lane, info) in &lanes {
        deadlines.enforce(state, lane, info).await?;
        if !state.workers.any_ready(&lane.placement) {
            unserved::settle_ended(state, &state.farm.names.queue_stream(Way::Submit), &info.name).await?;
        }
    }
    Ok(())
}

fn report(what: &str, outcome: Result<(), Failure>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "could not {what}");
    }
}
