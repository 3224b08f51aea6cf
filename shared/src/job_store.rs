//! Submitted jobs, and their attempts, chunks and results, as they are stored.

use async_nats::jetstream::message::StreamMessage;
use async_nats::{HeaderMap, Subscriber};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::cache::{CacheKey, Reusable, Reuse};
use crate::clock::Timestamp;
use crate::connection::Connection;
use crate::create_once::{CreateOnce, Record, Written};
use crate::history::Attempt;
use crate::job::{Job, JobSpec};
use crate::lane::{Lane, Way};
use crate::manifest::{STORED_FORMAT, check_format};
use crate::result::{JobResult, State};
use crate::{Code, Failure, JobId};

const FORMAT_HEADER: &str = "Ortyard-Format";
/// Holds a job's [`JobSpec`], so that the message's body is the caller's input unchanged.
const SPEC_HEADER: &str = "Ortyard-Job";
const SUMMARY_HEADER: &str = "Ortyard-Summary";
const FED_TOKEN: &str = "fed";
pub const RESULT_TOKEN: &str = "result";

/// A submitted job without its input.
#[derive(Clone, Debug)]
pub struct StoredJob {
    pub lane: Lane,
    pub spec: JobSpec,
    /// Its place in the stream, which tells it from an earlier or later job with the same id.
    pub sequence: u64,
}

/// Stored beside a result: all that listing or removing its job needs, so that neither reads bodies.
#[derive(Debug, Serialize, Deserialize)]
pub struct Summary {
    pub state: State,
    pub code: Option<Code>,
    /// The subject that the jobs of its lane match.
    pub lane: String,
    pub sequence: u64,
    pub admitted_us: Timestamp,
    /// The objects that hold its input and output.
    pub blobs: Vec<String>,
    /// Its output may answer the jobs that have this key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reusable: Option<(CacheKey, Reuse)>,
}

/// What one job can do for an identical one.
pub enum Twin {
    Answered(Reusable),
    NoResult,
    /// Its result is of no use.
    Spoilt,
}

#[derive(Clone)]
pub struct JobStore {
    farm: Connection,
    jobs: CreateOnce,
    results: CreateOnce,
}

fn versioned() -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(FORMAT_HEADER, STORED_FORMAT.to_string());
    headers
}

fn unreadable(cause: impl std::fmt::Display) -> Failure {
    Failure::unavailable("read a stored record", cause)
}

fn check_version(headers: &HeaderMap) -> Result<(), Failure> {
    let format = headers.get(FORMAT_HEADER).and_then(|format| format.as_str().parse().ok());
    check_format("the job", format.ok_or_else(|| unreadable("it has no format version"))?)
}

/// Reads the headers of a message in the jobs stream.
pub fn decode_spec(headers: &HeaderMap) -> Result<JobSpec, Failure> {
    check_version(headers)?;
    let spec = headers.get(SPEC_HEADER).ok_or_else(|| unreadable("it is not a job"))?;
    serde_json::from_str(spec.as_str()).map_err(unreadable)
}

impl JobStore {
    pub fn start(farm: &Connection) -> Self {
        Self { farm: farm.clone(), jobs: CreateOnce::start(farm), results: CreateOnce::start(farm) }
    }

    /// One write is the receipt, the queue entry and the record that the id is taken.
    pub async fn put_job(&self, lane: &Lane, job: &Job) -> Result<Written, Failure> {
        let (names, id) = (&self.farm.names, &job.spec.id);
        let mut headers = versioned();
        headers.insert(SPEC_HEADER, serde_json::to_string(&job.spec).expect("jobs are plain data"));
        self.jobs
            .write(Record {
                subject: lane.subject(names, id.as_str()),
                guard: names.any_job(id),
                headers,
                payload: job.body.clone(),
            })
            .await
    }

    /// The job and its body.
    pub async fn job(&self, id: &JobId) -> Result<Option<(StoredJob, Bytes)>, Failure> {
        self.job_on(&self.farm.names.any_job(id)).await
    }

    /// Reads nothing of a job that is not a group.
    pub async fn group(&self, id: &JobId) -> Result<Option<(StoredJob, Bytes)>, Failure> {
        self.job_on(&self.farm.names.group(id)).await
    }

    async fn job_on(&self, subject: &str) -> Result<Option<(StoredJob, Bytes)>, Failure> {
        let names = &self.farm.names;
        let Some(message) = self.farm.last_message(&names.queue_stream(Way::Submit), subject).await? else {
            return Ok(None);
        };
        let lane =
            Lane::from_subject(names, &message.subject).ok_or_else(|| unreadable("its subject names no lane"))?;
        let job = StoredJob { lane, spec: decode_spec(&message.headers)?, sequence: message.sequence };
        Ok(Some((job, message.payload)))
    }

    /// `encoded` is `result` with its output.
    pub async fn put_result(
        &self,
        job: &StoredJob,
        result: &JobResult,
        encoded: Bytes,
        reuse: Option<Reuse>,
    ) -> Result<Written, Failure> {
        let reusable = job.spec.cache_key.zip(reuse.filter(|reuse| matches!(reuse, Reuse::Yes { .. })));
        let (mut headers, summary) = (versioned(), Summary { reusable, ..self.summarise(job, result) });
        headers.insert(SUMMARY_HEADER, serde_json::to_string(&summary).expect("it is plain data"));
        self.put(format!("{}.{RESULT_TOKEN}", job.spec.id), headers, encoded).await
    }

    /// The key is compared, because the id may have gone to another job.
    pub async fn twin(&self, id: &JobId, key: CacheKey) -> Result<Twin, Failure> {
        let Some(result) = self.record(id, RESULT_TOKEN).await? else { return Ok(Twin::NoResult) };
        let reusable = self.summary(id, &result.headers).await?.and_then(|summary| summary.reusable);
        let output =
            reusable.filter(|(stored, _)| *stored == key).and_then(|(_, reuse)| reuse.output_in(&result.payload));
        Ok(output.map_or(Twin::Spoilt, Twin::Answered))
    }

    fn summarise(&self, job: &StoredJob, result: &JobResult) -> Summary {
        Summary {
            state: result.state,
            code: result.error.as_ref().map(|failure| failure.code),
            lane: job.lane.subject(&self.farm.names, "*"),
            sequence: job.sequence,
            admitted_us: job.spec.admitted_us,
            blobs: job.spec.blob.iter().chain(&result.output_ref).map(|blob| blob.name.clone()).collect(),
            reusable: None,
        }
    }

    /// The summary in a result's `headers`. One without it is worked out from the records, if both are there.
    pub async fn summary(&self, id: &JobId, headers: &HeaderMap) -> Result<Option<Summary>, Failure> {
        check_version(headers)?;
        if let Some(json) = headers.get(SUMMARY_HEADER) {
            return serde_json::from_str(json.as_str()).map_err(unreadable);
        }
        let records = self.job(id).await?.zip(self.result(id).await?);
        records.map(|((job, _), result)| Ok(self.summarise(&job, &JobResult::decode(&result)?))).transpose()
    }

    /// The newest of a job's results, chunks and attempts that matches `key`.
    pub async fn record(&self, id: &JobId, key: &str) -> Result<Option<StreamMessage>, Failure> {
        let names = &self.farm.names;
        self.farm.last_message(&names.results_stream(), &names.results(format!("{id}.{key}"))).await
    }

    pub async fn has_result(&self, id: &JobId) -> Result<bool, Failure> {
        self.has_record(id, RESULT_TOKEN).await
    }

    /// Reads no body, so it suits many jobs at once.
    pub async fn has_record(&self, id: &JobId, key: &str) -> Result<bool, Failure> {
        let names = &self.farm.names;
        Ok(!self.farm.subjects(&names.results_stream(), &names.results(format!("{id}.{key}"))).await?.is_empty())
    }

    /// Reads no body.
    pub async fn is_stored(&self, id: &JobId) -> Result<bool, Failure> {
        let names = &self.farm.names;
        Ok(!self.farm.subjects(&names.queue_stream(Way::Submit), &names.any_job(id)).await?.is_empty())
    }

    pub async fn result(&self, id: &JobId) -> Result<Option<Bytes>, Failure> {
        self.get(id, RESULT_TOKEN).await
    }

    /// Records that every frame of a range that is to run has its job.
    pub async fn put_fed(&self, range: &JobId) -> Result<(), Failure> {
        self.put(format!("{range}.{FED_TOKEN}"), versioned(), Bytes::new()).await.map(drop)
    }

    pub async fn is_fed(&self, range: &JobId) -> Result<bool, Failure> {
        self.has_record(range, FED_TOKEN).await
    }

    pub async fn put_chunk(&self, id: &JobId, seq: u32, chunk: Bytes) -> Result<Written, Failure> {
        self.put(format!("{id}.chunk.{seq}"), versioned(), chunk).await
    }

    pub async fn chunk(&self, id: &JobId, seq: u32) -> Result<Option<Bytes>, Failure> {
        self.get(id, &format!("chunk.{seq}")).await
    }

    pub async fn put_attempt(&self, id: &JobId, attempt: &Attempt) -> Result<Written, Failure> {
        let json = serde_json::to_vec(attempt).expect("attempts are plain data");
        self.put(format!("{id}.attempt.{}", uuid::Uuid::new_v4().simple()), versioned(), json.into()).await
    }

    pub async fn last_attempt(&self, id: &JobId) -> Result<Option<Attempt>, Failure> {
        let json = self.get(id, "attempt.*").await?;
        json.map(|json| serde_json::from_slice(&json).map_err(unreadable)).transpose()
    }

    /// Hears of a job's records that match `key` from now on, at most once: read the store too.
    pub async fn watch(&self, id: &JobId, key: &str) -> Result<Subscriber, Failure> {
        let subscription = self.farm.nats.subscribe(self.farm.names.stored(format!("{id}.{key}"))).await;
        subscription.map_err(|error| Failure::unavailable("watch the job", error))
    }

    /// The result, if that is what a message from [`Self::watch`] carries.
    pub fn result_in(message: async_nats::Message) -> Option<Bytes> {
        (message.subject.rsplit('.').next() == Some(RESULT_TOKEN)).then_some(message.payload)
    }

    async fn put(&self, key: String, headers: HeaderMap, payload: Bytes) -> Result<Written, Failure> {
        let subject = self.farm.names.results(key);
        self.results.write(Record { guard: subject.clone(), subject, headers, payload }).await
    }

    async fn get(&self, id: &JobId, key: &str) -> Result<Option<Bytes>, Failure> {
        let message = self.record(id, key).await?;
        message.map(|message| check_version(&message.headers).map(|()| message.payload)).transpose()
    }
}
