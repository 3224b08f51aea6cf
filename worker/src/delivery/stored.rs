//! A submitted job, whose chunks and result are stored.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_nats::jetstream::AckKind;
use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::create_once::Written;
use ortyard_shared::history::{Attempt, Cause, History};
use ortyard_shared::job::Job;
use ortyard_shared::job_store::{RESULT_TOKEN, StoredJob, Twin, decode_spec};
use ortyard_shared::limits::{LEASE_RENEWAL, RESULT_NOTICED};
use ortyard_shared::tally::Stage;
use ortyard_shared::trace::Service;
use ortyard_shared::{Code, Failure, JobId};

use super::{Delivery, Settlement};
use crate::execute::{Ended, Listener, execute, span_of_try};
use crate::{State, peers};

const STORE_PAUSE: Duration = Duration::from_millis(500);
/// A job this new is started without a look for its result, which would cost more than a quick
/// job does. If it is still here after as long again, the worker looks then.
const FRESH: Duration = Duration::from_millis(250);
/// The deliveries after which a job is recorded before it starts.
const UNSUSPECTED_DELIVERIES: u32 = 2;

/// A job waits this long for an identical one, and is then put back so that it keeps no other waiting.
const TWIN_WAIT: Duration = Duration::from_millis(100);
const TWIN_PAUSE: Duration = Duration::from_secs(1);

const NOTHING_TO_DO: Settlement = (AckKind::Ack, Some(Duration::ZERO));

pub async fn run(state: &Arc<State>, delivery: &Delivery) -> anyhow::Result<Settlement> {
    let spec = decode_spec(delivery.message.headers.as_ref().unwrap_or(&Default::default()))?;
    let job = Job { spec: spec.clone(), body: delivery.message.payload.clone() };
    let stored = StoredJob { lane: (*delivery.lane).clone(), spec, sequence: delivery.sequence };
    let store = Store::new(state, &stored, delivery.count);
    if (delivery.count > 1 || job.spec.admitted_us.elapsed() > FRESH) && store.has_ended().await? {
        return Ok(NOTHING_TO_DO);
    }
    let history = if delivery.count > 1 { store.history().await? } else { History::default() };
    let mut storing_since = None;
    let run = async {
        if let Some(settled) = store.wait_for_twin().await? {
            return Ok(settled);
        }
        match execute(state, &stored.lane, &job, history, &store).await {
            Ended::With { result, encoded, reuse, slot_time } => {
                // Stored before the acknowledgement: swapped, a crash between them would lose the job.
                storing_since = Some(Timestamp::now());
                store.write(|| state.jobs.put_result(&stored, &result, encoded.clone(), Some(reuse))).await;
                Ok((AckKind::Ack, Some(slot_time)))
            }
            Ended::PutBack { pause, .. } => Ok((AckKind::Nak(Some(pause).filter(|pause| !pause.is_zero())), None)),
            Ended::Fault { fault, .. } => Err(fault.into()),
        }
    };
    let settled = tokio::select! {
        biased;
        settled = run => settled,
        () = store.until_ended() => Ok((AckKind::Ack, None)),
    };
    // Only here, because the news of this worker's own result may come before the write's receipt.
    if let Some(began) = storing_since {
        state.models.tallies.note(&stored.lane.model, |tally| tally.took(Stage::Store, began.elapsed()));
        job.spec.traced().into_iter().for_each(|parent| parent.span(Service::Worker, "store result", began).send());
    }
    settled
}

struct Store<'a> {
    state: &'a State,
    job: &'a StoredJob,
    deliveries: u32,
    /// When the job was last known to be stored and unfinished.
    last_look: Mutex<Timestamp>,
}

impl<'a> Store<'a> {
    fn new(state: &'a State, job: &'a StoredJob, deliveries: u32) -> Self {
        Self { state, job, deliveries, last_look: Timestamp::now().into() }
    }

    /// After this long without a look, the job may have ended and been removed, and its id be another's.
    fn is_out_of_touch(&self) -> bool {
        self.last_look.lock().unwrap().elapsed() > RESULT_NOTICED
    }

    async fn has_ended(&self) -> Result<bool, Failure> {
        let (jobs, id, began) = (&self.state.jobs, &self.job.spec.id, Timestamp::now());
        let has_ended = jobs.record(id, RESULT_TOKEN).await?.is_some()
            || (self.is_out_of_touch() && jobs.job(id).await?.is_none_or(|(job, _)| job.sequence != self.job.sequence));
        if !has_ended {
            *self.last_look.lock().unwrap() = began;
        }
        Ok(has_ended)
    }

    /// Returns when a cancel, a deadline or another worker has given the job its result.
    async fn until_ended(&self) {
        tokio::time::sleep(FRESH).await;
        let mut news = self.state.jobs.watch(&self.job.spec.id, RESULT_TOKEN).await.ok();
        // While NATS is away the job runs on.
        while !self.has_ended().await.unwrap_or(false) {
            tokio::select! {
                Some(_) = async { news.as_mut()?.next().await } => return,
                () = tokio::time::sleep(LEASE_RENEWAL) => {}
            }
        }
    }

    /// `None` if the job has to run itself.
    async fn wait_for_twin(&self) -> Result<Option<Settlement>, Failure> {
        let (StoredJob { lane, spec, .. }, jobs) = (self.job, &self.state.jobs);
        let Some((twin, key)) = spec.twin.as_ref().zip(spec.cache_key) else { return Ok(None) };
        let mut found = jobs.twin(twin, key).await?;
        if matches!(found, Twin::NoResult) {
            let mut news = jobs.watch(twin, RESULT_TOKEN).await?;
            if !jobs.has_result(twin).await? {
                let _ = tokio::time::timeout(TWIN_WAIT, news.next()).await;
            }
            found = jobs.twin(twin, key).await?;
        }
        // Its id may have been refused, or have gone to another job.
        let is_identical =
            async || jobs.job(twin).await.map(|job| job.is_some_and(|(job, _)| job.spec.cache_key == Some(key)));
        Ok(match found {
            Twin::NoResult if *twin != spec.id && spec.check_deadline().is_ok() && is_identical().await? => {
                Some((AckKind::Nak(Some(TWIN_PAUSE)), None))
            }
            Twin::NoResult => None,
            _ if *twin == spec.id => Some(NOTHING_TO_DO),
            Twin::Spoilt => None,
            Twin::Answered(output) => {
                let (result, encoded) = output.result_for(lane, spec);
                self.write(|| jobs.put_result(self.job, &result, encoded.clone(), None)).await;
                self.state.models.tallies.note(&lane.model, |tally| tally.ended(None));
                Some(NOTHING_TO_DO)
            }
        })
    }

    async fn history(&self) -> Result<History, Failure> {
        let Some(last) = self.state.jobs.last_attempt(&self.job.spec.id).await? else { return Ok(History::default()) };
        let mut history = last.history();
        // A lease also runs out when NATS is away, which is no fault of the job. Without a
        // coordinator to ask, the job runs and nothing is held against it.
        if !last.over && !peers::is_alive(self.state, &last.worker).await.unwrap_or(true) {
            history.note(&last.worker, Cause::WorkerLost, last.alone, "its lease ran out");
            // That worker could not tell of its own end.
            if let Some(parent) = self.job.spec.traced() {
                let lost = span_of_try(parent, &self.job.lane, &self.job.spec, Some(&last.worker), last.started_us);
                lost.with("ortyard.attempt", i64::from(last.number)).failed_if(Some(Code::WorkerLost)).send();
            }
        }
        Ok(history)
    }

    /// Finished work is kept through a restart of NATS, or a full disk. Nothing is written for a
    /// job that has ended unnoticed.
    async fn write<F: Future<Output = Result<Written, Failure>>>(&self, write: impl Fn() -> F) -> Option<Written> {
        let checked_write = async || match self.is_out_of_touch() && self.has_ended().await? {
            true => Ok(None),
            false => write().await.map(Some),
        };
        loop {
            match checked_write().await {
                Ok(written) => return written,
                Err(error) => tracing::warn!(%error, "could not store a job's output; retrying"),
            }
            tokio::time::sleep(STORE_PAUSE).await;
        }
    }
}

impl Listener for Store<'_> {
    async fn chunk(&self, id: &JobId, seq: u32, chunk: Bytes) -> bool {
        !matches!(self.write(|| self.state.jobs.put_chunk(id, seq, chunk.clone())).await, Some(Written::AlreadyThere))
    }

    async fn earlier_chunks(&self, id: &JobId) -> Result<Vec<Bytes>, Failure> {
        let mut chunks = Vec::new();
        while let Some(chunk) = self.state.jobs.chunk(id, chunks.len() as u32 + 1).await? {
            chunks.push(chunk);
        }
        Ok(chunks)
    }

    async fn record(&self, id: &JobId, attempt: Attempt) {
        self.write(|| self.state.jobs.put_attempt(id, &attempt)).await;
    }

    fn records_first(&self) -> bool {
        self.deliveries > UNSUSPECTED_DELIVERIES
    }

    fn was_delivered_before(&self) -> bool {
        self.deliveries > 1
    }
}
