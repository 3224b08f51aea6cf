//! One message from a lane, from its arrival to its acknowledgement.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::Message;
use async_nats::jetstream::AckKind;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ortyard_shared::bundle::{self, JobBundle, News, Report};
use ortyard_shared::clock::Timestamp;
use ortyard_shared::job::Job;
use ortyard_shared::job_store::{Attempt, decode_job};
use ortyard_shared::lane::{Lane, Way};
use ortyard_shared::limits::{LEASE, LEASE_RENEWAL};
use ortyard_shared::result::JobResult;
use ortyard_shared::{Failure, JobId, Name};

use crate::State;
use crate::execute::{Ended, Listener, execute};

const STORE_PAUSE: Duration = Duration::from_millis(500);
/// How long a `run` that this worker cannot load for is offered to others, before its caller is told why.
const LOOK_ELSEWHERE: Duration = Duration::from_secs(5);

pub struct Delivery {
    pub lane: Arc<Lane>,
    /// How often the server has delivered this message.
    pub count: u32,
    pub message: Message,
}

/// What the server is told, and the slot time spent if everything ran to its end.
type Settlement = (AckKind, Option<Duration>);

impl Delivery {
    /// Returns the slot time that it took, unless some of it was handed back.
    pub async fn work(mut self, state: &State) -> Option<Duration> {
        let ack_subject = self.message.reply.take().expect("a delivery's details are read from its reply subject");
        let keep_lease = async {
            loop {
                tokio::time::sleep(LEASE_RENEWAL).await;
                state.reports.acknowledge(ack_subject.clone(), AckKind::Progress);
            }
        };
        let settle = async {
            let settled = match self.lane.way {
                Way::Run => self.run_bundle(state).await,
                Way::Submit => Box::pin(self.run_stored(state)).await,
            };
            // Another worker, or this one later, may do better.
            settled.unwrap_or_else(|error| {
                tracing::error!(model = %self.lane.model, "putting a job back: {error:#}");
                (AckKind::Nak(Some(LEASE)), None)
            })
        };
        let (kind, slot_time) = tokio::select! {
            biased;
            settled = settle => settled,
            () = state.giving_up.cancelled() => (AckKind::Nak(None), None),
            never = keep_lease => never,
        };
        state.reports.acknowledge(ack_subject, kind);
        slot_time
    }

    async fn run_bundle(&self, state: &State) -> anyhow::Result<Settlement> {
        let JobBundle { coordinator, jobs } = bundle::decode(&self.message.payload)?;
        let caller = WaitingCaller { state, coordinator: &coordinator };
        let arrived = Instant::now();
        let run = async |job: &Job| {
            let (news, reply, slot_time) = match execute(state, &self.lane, job, self.count - 1, &caller).await {
                Ok(Ended::With { result, slot_time }) => (News::Finished { slot_time }, result, Some(slot_time)),
                Ok(Ended::HandedBack) => (News::HandedBack, Bytes::new(), None),
                Err(_)
                    if Timestamp::now().since(job.spec.admitted_us) < LOOK_ELSEWHERE
                        && state.runners.is_resting(&self.lane.digest) =>
                {
                    (News::HandedBack, Bytes::new(), None)
                }
                Err(fault) => (
                    News::Finished { slot_time: Duration::MAX },
                    JobResult::ended(&self.lane, &job.spec, Some(fault)).encode(),
                    None,
                ),
            };
            let is_saturated = state.deliveries.len() > 2 * state.slots;
            let waited = slot_time.filter(|_| is_saturated).map(|ran| arrived.elapsed().saturating_sub(ran));
            caller.tell(&job.spec.id, news, reply, waited.unwrap_or_default());
            slot_time
        };
        let (mut running, mut total) = (jobs.iter().map(run).collect::<FuturesUnordered<_>>(), Some(Duration::ZERO));
        while let Some(slot_time) = running.next().await {
            total = total.zip(slot_time).map(|(total, more)| total.saturating_add(more));
        }
        Ok((AckKind::Ack, total))
    }

    async fn run_stored(&self, state: &State) -> anyhow::Result<Settlement> {
        let job =
            decode_job(self.message.headers.as_ref().unwrap_or(&Default::default()), self.message.payload.clone())?;
        let (id, mut earlier_attempts) = (&job.spec.id, 0);
        if self.count > 1 {
            if state.jobs.result(id).await?.is_some() {
                return Ok((AckKind::Ack, Some(Duration::ZERO)));
            }
            earlier_attempts = state.jobs.last_attempt(id).await?.map_or(0, |attempt| attempt.number);
        }
        match execute(state, &self.lane, &job, earlier_attempts, &Store(state)).await? {
            Ended::HandedBack => Ok((AckKind::Nak(None), None)),
            Ended::With { result, slot_time } => {
                // Stored before the acknowledgement: swapped, a crash between them would lose the job.
                until_stored(|| state.jobs.put_result(id, result.clone())).await;
                Ok((AckKind::Ack, Some(slot_time)))
            }
        }
    }
}

/// Finished work is kept through a restart of NATS, or a full disk.
async fn until_stored<T, F: Future<Output = Result<T, Failure>>>(write: impl Fn() -> F) {
    while let Err(error) = write().await {
        tracing::warn!(%error, "could not store a job's output; retrying");
        tokio::time::sleep(STORE_PAUSE).await;
    }
}

struct WaitingCaller<'a> {
    state: &'a State,
    coordinator: &'a Name,
}

impl WaitingCaller<'_> {
    fn tell(&self, id: &JobId, news: News, reply: Bytes, waited: Duration) {
        self.state.reports.report(self.coordinator, Report { id: id.clone(), news, reply }, waited);
    }
}

impl Listener for WaitingCaller<'_> {
    async fn chunk(&self, id: &JobId, seq: u32, chunk: Bytes) {
        self.tell(id, News::Chunk { seq }, chunk, Duration::ZERO);
    }

    async fn running(&self, _: &JobId, _: u32) {}
}

struct Store<'a>(&'a State);

impl Listener for Store<'_> {
    async fn chunk(&self, id: &JobId, seq: u32, chunk: Bytes) {
        until_stored(|| self.0.jobs.put_chunk(id, seq, chunk.clone())).await;
    }

    async fn running(&self, id: &JobId, number: u32) {
        let attempt = Attempt { number, worker: self.0.id.clone(), started_us: Timestamp::now() };
        if let Err(error) = self.0.jobs.put_attempt(id, &attempt).await {
            tracing::warn!(%error, "could not record that a job is running");
        }
    }
}
