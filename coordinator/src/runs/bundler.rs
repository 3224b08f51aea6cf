//! Queues `run` jobs. Those that arrive while the last were being queued travel together, so
//! bundles form under load and no timer delays a job when there is none.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use ortyard_shared::bundle::{self, BUNDLE_BYTES, JobBundle};
use ortyard_shared::create_once::publish_failure;
use ortyard_shared::history::History;
use ortyard_shared::job::Job;
use ortyard_shared::lane::Announcement;
use ortyard_shared::limits::ENVELOPE_BYTES;
use ortyard_shared::pace::Pace;
use ortyard_shared::shortcut::Offer;
use ortyard_shared::{Digest, Failure, QuickMap};
use tokio::sync::mpsc::UnboundedReceiver;

use super::Runs;
use super::table::Place;
use crate::State;
use crate::lanes::Receipt;

const MAX_JOBS: usize = 128;
/// A bundle goes to one worker, so heavy jobs must travel apart to spread.
const MAX_WORK: Duration = Duration::from_millis(50);
/// More than a job's spec takes in a bundle.
const SPEC_BYTES: usize = ENVELOPE_BYTES / 4;
/// A publish sent as the server went down is never answered, and must not hold up the next.
const CONFIRMATION_WAIT: Duration = Duration::from_secs(2);

pub struct ToBundle {
    pub lane: Arc<Announcement>,
    pub hands_over: bool,
    pub job: (Job, History),
}

/// How quick each model's jobs have been lately.
#[derive(Default)]
pub struct Paces(Mutex<QuickMap<Digest, Pace>>);

impl Paces {
    pub fn record(&self, model: &Digest, slot_time: Duration) {
        self.0.lock().unwrap().entry(model.clone()).or_default().record(Instant::now(), slot_time);
    }

    fn jobs_a_bundle(&self, model: &Digest) -> usize {
        self.0.lock().unwrap().get(model).map_or(1, |pace| pace.fitting_in(Instant::now(), MAX_WORK)).clamp(1, MAX_JOBS)
    }
}

pub async fn bundle(state: Arc<State>, mut jobs: UnboundedReceiver<ToBundle>) {
    let mut arrived = Vec::new();
    while jobs.recv_many(&mut arrived, 8 * MAX_JOBS).await > 0 {
        let mut by_lane: Vec<(Arc<Announcement>, bool, Vec<_>)> = Vec::new();
        for ToBundle { lane, hands_over, job } in arrived.drain(..) {
            match by_lane.iter_mut().find(|known| Arc::ptr_eq(&known.0, &lane) && known.1 == hands_over) {
                Some((.., jobs)) => jobs.push(job),
                None => by_lane.push((lane, hands_over, vec![job])),
            }
        }
        let max_bytes = BUNDLE_BYTES.min(state.farm.inline_limit());
        let mut sends = Vec::new();
        for (lane, hands_over, jobs) in by_lane {
            let max_jobs = state.runs.paces.jobs_a_bundle(&lane.lane.digest);
            let packs = bundle::pack(jobs, max_jobs, max_bytes, |(job, history)| {
                job.body.len() + if history.setbacks.is_empty() { SPEC_BYTES } else { ENVELOPE_BYTES }
            });
            match hands_over {
                true => packs.into_iter().for_each(|jobs| offer(&state.runs, &lane, jobs)),
                false => sends.extend(packs.into_iter().map(|jobs| send(&state, lane.clone(), jobs))),
            }
        }
        join_all(sends).await;
    }
}

fn offer(Runs { shortcut, table, .. }: &Runs, lane: &Announcement, jobs: Vec<(Job, History)>) {
    let lane = Arc::new(lane.lane.clone());
    table.placed(&jobs, &Ok(Place::HandedOver(Arc::downgrade(&lane))));
    // If the worker has gone just now, the jobs are seen to be lost.
    drop(shortcut.send(Offer { lane, jobs }));
}

#[tracing::instrument(level = "debug", name = "queue", skip_all, fields(jobs = jobs.len()))]
async fn send(state: &State, lane: Arc<Announcement>, jobs: Vec<(Job, History)>) {
    let bundle = JobBundle { coordinator: state.id.clone(), jobs };
    let subject = lane.lane.subject(&state.farm.names, state.id.as_str());
    let publish = async { state.farm.jetstream.publish(subject, bundle::encode(&bundle)).await?.await };
    let receipt = match tokio::time::timeout(CONFIRMATION_WAIT, publish).await {
        Ok(Ok(stored)) => Ok(Receipt { sequence: stored.sequence, confirmed: Instant::now() }),
        Ok(Err(error)) => Err(publish_failure(&error)),
        Err(error) => Err(Failure::unavailable("queue the job", error)),
    };
    state.runs.table.placed(&bundle.jobs, &receipt.map(Place::Queued));
    state.lanes.announce(&lane);
}
