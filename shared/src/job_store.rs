//! Submitted jobs, and their attempts, chunks and results, as they are stored.

use async_nats::{HeaderMap, Subscriber};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::clock::Timestamp;
use crate::connection::Connection;
use crate::create_once::{CreateOnce, Record, Written};
use crate::job::{Job, JobSpec};
use crate::lane::{Lane, Way};
use crate::manifest::{STORED_FORMAT, check_format};
use crate::{Failure, JobId, Name};

const FORMAT_HEADER: &str = "Ortyard-Format";
/// Holds a job's [`JobSpec`], so that the message's body is the caller's input unchanged.
const SPEC_HEADER: &str = "Ortyard-Job";
const RESULT_TOKEN: &str = "result";

/// A worker has been running a job for long enough to be worth a record.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub worker: Name,
    pub started_us: Timestamp,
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

/// Reads a message of the jobs stream.
pub fn decode_job(headers: &HeaderMap, body: Bytes) -> Result<Job, Failure> {
    check_version(headers)?;
    let spec = headers.get(SPEC_HEADER).ok_or_else(|| unreadable("it is not a job"))?;
    let spec: JobSpec = serde_json::from_str(spec.as_str()).map_err(unreadable)?;
    Ok(Job { spec, body })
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

    pub async fn job(&self, id: &JobId) -> Result<Option<(Lane, Job)>, Failure> {
        let names = &self.farm.names;
        let Some(message) = self.farm.last_message(&names.queue_stream(Way::Submit), &names.any_job(id)).await? else {
            return Ok(None);
        };
        let lane =
            Lane::from_subject(names, &message.subject).ok_or_else(|| unreadable("its subject names no lane"))?;
        Ok(Some((lane, decode_job(&message.headers, message.payload)?)))
    }

    pub async fn put_result(&self, id: &JobId, result: Bytes) -> Result<Written, Failure> {
        self.put(format!("{id}.{RESULT_TOKEN}"), result).await
    }

    pub async fn result(&self, id: &JobId) -> Result<Option<Bytes>, Failure> {
        self.get(format!("{id}.{RESULT_TOKEN}")).await
    }

    pub async fn put_chunk(&self, id: &JobId, seq: u32, chunk: Bytes) -> Result<Written, Failure> {
        self.put(format!("{id}.chunk.{seq}"), chunk).await
    }

    pub async fn chunk(&self, id: &JobId, seq: u32) -> Result<Option<Bytes>, Failure> {
        self.get(format!("{id}.chunk.{seq}")).await
    }

    pub async fn put_attempt(&self, id: &JobId, attempt: &Attempt) -> Result<Written, Failure> {
        let json = serde_json::to_vec(attempt).expect("attempts are plain data");
        self.put(format!("{id}.attempt.{}", attempt.number), json.into()).await
    }

    pub async fn last_attempt(&self, id: &JobId) -> Result<Option<Attempt>, Failure> {
        let json = self.get(format!("{id}.attempt.*")).await?;
        json.map(|json| serde_json::from_slice(&json).map_err(unreadable)).transpose()
    }

    /// Hears of everything stored for a job from now on, at most once: read the store too.
    pub async fn watch(&self, id: &JobId) -> Result<Subscriber, Failure> {
        let subscription = self.farm.nats.subscribe(self.farm.names.stored(format!("{id}.>"))).await;
        subscription.map_err(|error| Failure::unavailable("watch the job", error))
    }

    /// The result, if that is what a message from [`Self::watch`] carries.
    pub fn result_in(message: async_nats::Message) -> Option<Bytes> {
        (message.subject.rsplit('.').next() == Some(RESULT_TOKEN)).then_some(message.payload)
    }

    async fn put(&self, key: String, payload: Bytes) -> Result<Written, Failure> {
        let subject = self.farm.names.results(key);
        self.results.write(Record { guard: subject.clone(), subject, headers: versioned(), payload }).await
    }

    async fn get(&self, key: String) -> Result<Option<Bytes>, Failure> {
        let names = &self.farm.names;
        let message = self.farm.last_message(&names.results_stream(), &names.results(key)).await?;
        message.map(|message| check_version(&message.headers).map(|()| message.payload)).transpose()
    }
}
