//! Tells the farm what this worker is and how busy.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use ortyard_provision::host::{cards, memory};
use ortyard_shared::advert::{Advert, Slots, WorkerState};
use ortyard_shared::caller::json;
use ortyard_shared::clock::heartbeats;
use ortyard_shared::limits::HEARTBEAT;
use ortyard_shared::{VERSION, bundle};

use crate::State;

/// The heartbeats over which the rate is taken.
const RATE_BEATS: usize = 5;
const MEMORY_TRUSTED: Duration = Duration::from_secs(5);
const TALLIES_A_MESSAGE: usize = 64;

/// The count of finished jobs at the last few heartbeats.
#[derive(Default)]
pub struct Rate(Mutex<VecDeque<(Instant, u64)>>);

impl Rate {
    fn note(&self, done: u64) {
        let mut beats = self.0.lock().unwrap();
        beats.push_front((Instant::now(), done));
        beats.truncate(RATE_BEATS);
    }

    fn per_second(&self, done: u64) -> f64 {
        let oldest = self.0.lock().unwrap().back().copied();
        oldest.map_or(0.0, |(then, before)| {
            ((done - before) as f64 / then.elapsed().max(HEARTBEAT).as_secs_f64() * 10.0).round() / 10.0
        })
    }
}

pub async fn advertise(state: &State) -> Advert {
    let advert = advert(state);
    // While NATS is away, the connection stops taking messages.
    let _ = tokio::time::timeout(HEARTBEAT, state.farm.tell(state.farm.names.adverts(), json(&advert))).await;
    advert
}

async fn send_tallies(state: &State) {
    let (tallies, farm) = (Vec::from_iter(state.models.tallies.take()), &state.farm);
    for some in tallies.chunks(TALLIES_A_MESSAGE) {
        let _ = tokio::time::timeout(
            HEARTBEAT,
            farm.tell(farm.names.tallies(), bundle::encode(&HashMap::<_, _>::from_iter(some.iter().cloned()))),
        )
        .await;
    }
}

pub async fn take_leave(state: &State) {
    send_tallies(state).await;
    state.farm.tell(state.farm.names.adverts(), json(&Advert { state: WorkerState::Stopped, ..advert(state) })).await;
}

/// Reading it is most of what an idle worker does.
fn free_ram() -> u64 {
    static LAST: Mutex<Option<(Instant, u64)>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap();
    last.take_if(|(read, _)| read.elapsed() > MEMORY_TRUSTED);
    last.get_or_insert_with(|| (Instant::now(), memory::free_ram())).1
}

fn advert(state: &State) -> Advert {
    let (runners, jobs_done, held) = (state.models.runners(), state.jobs_done.load(Relaxed), state.models.gate.slots());
    let worker_state = match state.mode.is_draining() {
        false => WorkerState::Ready,
        true if state.deliveries.is_empty() && runners.is_empty() => WorkerState::Drained,
        true => WorkerState::Draining,
    };
    // One large job may be using slots that no job holds.
    let active = held.active.max(runners.iter().map(|runner| runner.busy_slots).sum()).min(held.total);
    Advert {
        id: state.id.clone(),
        host: state.host.clone(),
        pid: std::process::id(),
        version: VERSION.to_owned(),
        state: worker_state,
        flavour: state.device.flavour,
        flavour_reason: state.device.reason.clone(),
        gpu_problem: state.device.gpu_problem.clone(),
        runtime_version: state.device.runtime_version.clone(),
        cards: state.device.card.iter().map(cards::refreshed).collect(),
        memory_free: free_ram(),
        pool: state.pool.clone(),
        allowed_paths: state.models.paths().roots,
        slots: Slots { active, free: if worker_state == WorkerState::Ready { held.total - active } else { 0 }, ..held },
        models: runners.iter().map(|runner| runner.model.clone()).collect(),
        runners,
        resting: state.models.resting(),
        jobs_done,
        jobs_per_s: state.rate.per_second(jobs_done),
    }
}

pub async fn keep_advertising(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let mut roll_calls = state.farm.nats.subscribe(state.farm.names.roll_call()).await?;
    let mut heartbeat = heartbeats();
    Ok(async move {
        loop {
            tokio::select! {
                _ = heartbeat.tick() => {
                    state.rate.note(state.jobs_done.load(Relaxed));
                    send_tallies(&state).await;
                }
                Some(_) = roll_calls.next() => {}
            }
            advertise(&state).await;
        }
    })
}
