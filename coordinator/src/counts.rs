//! What the farm has done since this coordinator started, and in each moment of the last minutes.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::tally::{SECONDS, Stage, Tallies, Tally};
use ortyard_shared::{Code, Name};
use serde::Serialize;
use tokio::time::{Instant, MissedTickBehavior};

use crate::State;

pub const STEP: Duration = Duration::from_secs(2);
const SAMPLES: usize = 300;

#[derive(Default)]
pub struct Counts {
    /// Since the last sample.
    pub recent: Tallies,
    earlier: Tallies,
    pub refusals: Mutex<HashMap<Code, u64>>,
    pub samples: Mutex<VecDeque<Sample>>,
}

#[derive(Serialize)]
pub struct Sample {
    at_us: Timestamp,
    models: BTreeMap<Name, Pulse>,
}

#[derive(Serialize)]
struct Pulse {
    jobs_per_s: f64,
    failed_per_s: f64,
    p50_ms: Option<f64>,
    p99_ms: Option<f64>,
}

impl Counts {
    /// A job has been given the answer of another.
    pub fn reused(&self, model: &Name, admitted: Timestamp) {
        self.recent.note(model, |tally| {
            tally.ended(None);
            tally.took(Stage::Total, admitted.elapsed());
        });
    }

    pub fn refused(&self, code: Code) {
        *self.refusals.lock().unwrap().entry(code).or_default() += 1;
    }

    pub fn totals(&self) -> BTreeMap<Name, Tally> {
        let mut totals = BTreeMap::from_iter(self.earlier.copy());
        self.recent.copy().into_iter().for_each(|(model, more)| totals.entry(model).or_default().add(&more));
        totals
    }

    fn take_sample(&self, seconds: f64) {
        let recent = self.recent.take();
        self.earlier.add(&recent);
        let pulse = |(model, tally): (Name, Tally)| {
            let failed: f64 = tally.failed.values().map(|count| *count as f64).sum();
            let millis =
                |share| tally.stages[Stage::Total as usize].quantile(&SECONDS, share).map(|seconds| seconds * 1000.0);
            let (jobs_per_s, failed_per_s) = ((tally.succeeded as f64 + failed) / seconds, failed / seconds);
            (jobs_per_s > 0.0)
                .then(|| (model, Pulse { jobs_per_s, failed_per_s, p50_ms: millis(0.5), p99_ms: millis(0.99) }))
        };
        let mut samples = self.samples.lock().unwrap();
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample { at_us: Timestamp::now(), models: recent.into_iter().filter_map(pulse).collect() });
    }
}

pub async fn follow_tallies(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let (mut tallies, mut last) = (state.farm.nats.subscribe(state.farm.names.tallies()).await?, Instant::now());
    let mut steps = tokio::time::interval_at(last + STEP, STEP);
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    Ok(async move {
        loop {
            tokio::select! {
                _ = steps.tick() => state.counts.take_sample(std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64()),
                Some(message) = tallies.next() => match ortyard_shared::bundle::decode(&message.payload) {
                    Ok(more) => state.counts.recent.add(&more),
                    Err(error) => tracing::warn!("ignored a worker's counts: {error:#}"),
                },
            }
        }
    })
}
