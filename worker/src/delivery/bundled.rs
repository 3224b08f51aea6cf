//! A bundle of `run` jobs, whose news goes to the coordinator that their callers wait on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::jetstream::AckKind;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ortyard_shared::bundle::{self, JobBundle, News, Report};
use ortyard_shared::cache::Reuse;
use ortyard_shared::history::{Attempt, History};
use ortyard_shared::job::Job;
use ortyard_shared::lane::Lane;
use ortyard_shared::limits::{HEARTBEAT, MAX_CRASHES, RUN_WITH_FAULTS};
use ortyard_shared::result::JobResult;
use ortyard_shared::shortcut::Offer;
use ortyard_shared::{Code, Failure, JobId, live};

use super::{Delivery, Settlement};
use crate::execute::{Ended, Listener, execute, span_of_try};
use crate::reports::Origin;
use crate::{State, peers};

pub async fn run(state: &Arc<State>, delivery: &Delivery) -> anyhow::Result<Settlement> {
    let JobBundle { coordinator, jobs } = bundle::decode(&delivery.message.payload)?;
    // Jobs are put back by their reports, so a bundle comes again only when its worker was lost.
    Ok((AckKind::Ack, run_all(state, &delivery.lane, jobs, Origin::Coordinator(coordinator), delivery.count - 1).await))
}

pub async fn accept(state: &Arc<State>, Offer { lane, jobs }: Offer) -> Option<Duration> {
    state.giving_up.run_until_cancelled(run_all(state, &lane, jobs, Origin::Shortcut, 0)).await?
}

pub fn decline(state: &State, offer: Offer) {
    for (job, history) in offer.jobs {
        let report =
            Report { id: job.spec.id, news: News::PutBack { history, pause: Duration::ZERO }, reply: Bytes::new() };
        state.reports.report(&Origin::Shortcut, report, Duration::ZERO);
    }
}

/// Returns the slot time that they took, unless any was put back.
async fn run_all(
    state: &Arc<State>,
    lane: &Lane,
    jobs: Vec<(Job, History)>,
    origin: Origin,
    lost_workers: u32,
) -> Option<Duration> {
    let is_late = jobs.first().is_some_and(|(job, _)| job.spec.admitted_us.elapsed() > HEARTBEAT);
    let (caller, arrived) = (WaitingCaller { state, origin, is_late }, Instant::now());
    let run = async |(job, mut history): (Job, History)| {
        history.attempts += lost_workers;
        if let Some(parent) = job.spec.traced().filter(|_| lost_workers > 0) {
            span_of_try(parent, lane, &job.spec, None, job.spec.admitted_us).failed_if(Some(Code::WorkerLost)).send();
        }
        let fail = |history, failure: Failure| {
            state.models.tallies.note(&lane.model, |tally| tally.ended(Some(failure.code)));
            let result = JobResult::ended(lane, &job.spec, history, Some(failure));
            (News::Finished { slot_time: Duration::MAX, reuse: Reuse::No }, result.encode(), None)
        };
        let (news, reply, slot_time) = if lost_workers >= MAX_CRASHES {
            let message =
                format!("{lost_workers} workers died holding this job; `submit` finds out whether it is the cause");
            fail(history, Failure::new(Code::WorkerLost, message))
        } else if lost_workers > 0 && job.spec.idle.is_some() {
            fail(history, live::worker_lost())
        } else {
            match execute(state, lane, &job, history, &caller).await {
                Ended::With { encoded, slot_time, reuse, .. } => {
                    (News::Finished { slot_time, reuse }, encoded, Some(slot_time))
                }
                Ended::PutBack { history, pause } => (News::PutBack { history, pause }, Bytes::new(), None),
                Ended::Fault { history, fault } => match Box::pin(pause_after(state, lane, &job, &fault)).await {
                    Some(pause) => (News::PutBack { history, pause }, Bytes::new(), None),
                    None => fail(history, fault),
                },
            }
        };
        let is_saturated = state.deliveries.len() > 2 * state.slots + 1;
        let waited = slot_time.filter(|_| is_saturated).map(|ran| arrived.elapsed().saturating_sub(ran));
        caller.tell(&job.spec.id, news, reply, waited.unwrap_or_default());
        slot_time
    };
    let (mut running, mut total) =
        (jobs.into_iter().map(|job| Box::pin(run(job))).collect::<FuturesUnordered<_>>(), Some(Duration::ZERO));
    while let Some(slot_time) = running.next().await {
        total = total.zip(slot_time).map(|(total, more)| total.saturating_add(more));
    }
    total
}

/// `None` if the caller is better served by hearing of the fault.
async fn pause_after(state: &State, lane: &Lane, job: &Job, fault: &Failure) -> Option<Duration> {
    let (waited, is_busy) = (job.spec.admitted_us.elapsed(), fault.code == Code::Busy);
    // Only then is it sure that another worker gets the job, and not this one again.
    let steps_aside = is_busy || state.models.standing(&lane.digest, Instant::now()).is_closed;
    let goes_on = (waited < RUN_WITH_FAULTS && !is_busy)
        || (steps_aside && peers::any_other_serves(state, lane, &job.spec, &[]).await.unwrap_or(false));
    goes_on.then(|| (waited / 2).max(Duration::from_millis(10)))
}

struct WaitingCaller<'a> {
    state: &'a State,
    origin: Origin,
    /// The coordinator may have queued its jobs a second time.
    is_late: bool,
}

impl WaitingCaller<'_> {
    fn tell(&self, id: &JobId, news: News, reply: Bytes, waited: Duration) {
        self.state.reports.report(&self.origin, Report { id: id.clone(), news, reply }, waited);
    }
}

impl Listener for WaitingCaller<'_> {
    async fn chunk(&self, id: &JobId, seq: u32, chunk: Bytes) -> bool {
        self.tell(id, News::Chunk { seq }, chunk, Duration::ZERO);
        true
    }

    fn news(&self, id: &JobId, news: News) {
        self.tell(id, news, Bytes::new(), Duration::ZERO);
    }

    async fn record(&self, _: &JobId, _: Attempt) {}

    fn records_first(&self) -> bool {
        false
    }

    fn was_delivered_before(&self) -> bool {
        self.is_late
    }
}
