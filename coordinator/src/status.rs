//! The farm at a glance.

use async_nats::jetstream::consumer;

use ortyard_shared::clock::Timestamp;
use ortyard_shared::lane::{Lane, Way};
use ortyard_shared::status::{QueueStatus, Status};
use ortyard_shared::{Failure, VERSION};

use crate::State;
use crate::scan::stored_at;

pub async fn status(state: &State) -> Result<Status, Failure> {
    gather(state).await.map_err(|error| Failure::unavailable("read the queues", error))
}

pub async fn queues(state: &State) -> Result<Vec<QueueStatus>, Failure> {
    let mut queues: Vec<QueueStatus> = Vec::new();
    let mut add = |more: QueueStatus| match queues.iter_mut().find(|queue| queue.lane == more.lane) {
        Some(queue) => {
            (queue.queued, queue.leased) = (queue.queued + more.queued, queue.leased + more.leased);
            queue.oldest_age_s = queue.oldest_age_s.into_iter().chain(more.oldest_age_s).reduce(f64::max);
        }
        None => queues.push(more),
    };
    for lane in state.runs.table.handed_over() {
        add(QueueStatus { lane: (*lane).clone(), queued: 0, leased: 1, oldest_age_s: None });
    }
    for way in [Way::Run, Way::Submit] {
        for (lane, info) in state.lanes.with_work(way).await?.into_iter().filter(|(lane, _)| !lane.is_of_groups()) {
            let oldest_age_s = oldest_waiting(state, &info).await.map(|stored| stored.elapsed().as_secs_f64());
            let (lane, queued, leased) = (Lane { turn: 0, ..lane }, info.num_pending, info.num_ack_pending as u64);
            add(QueueStatus { lane, queued, leased, oldest_age_s });
        }
    }
    Ok(queues)
}

async fn gather(state: &State) -> anyhow::Result<Status> {
    let (workers, queues) = (state.workers.list().await, queues(state).await?);
    Ok(Status {
        version: VERSION.to_owned(),
        nats_version: state.farm.nats.server_info().version,
        worker_count: workers.len(),
        slots: workers.iter().map(|worker| worker.slots).sum(),
        jobs_per_s: workers.iter().fold(0.0, |sum, worker| sum + worker.jobs_per_s),
        stored_jobs: state.lanes.stream_info(Way::Submit).await?.state.messages,
        queues,
    })
}

/// When the first message that no worker has pulled was stored.
async fn oldest_waiting(state: &State, lane: &consumer::Info) -> Option<Timestamp> {
    let stream = state.farm.jetstream.get_stream_no_info(&lane.stream_name).await.ok()?;
    let next = stream.get_first_raw_message_by_subject(&lane.config.filter_subject, lane.delivered.stream_sequence + 1);
    Some(stored_at(next.await.ok()?.time))
}
