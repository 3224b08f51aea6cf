//! Writes to a stream that succeed only for the first writer.
//!
//! The server syncs its disk once per publish, so writes that arrive together go as one atomic
//! batch and share the sync.

use std::collections::HashSet;
use std::error::Error as _;
use std::time::Duration;

use async_nats::header::{
    NATS_BATCH_COMMIT, NATS_BATCH_COMMIT_FINAL, NATS_BATCH_ID, NATS_BATCH_SEQUENCE, NATS_EXPECTED_LAST_SUBJECT_SEQUENCE,
};
use async_nats::jetstream::context::{PublishError, PublishErrorKind};
use async_nats::{HeaderMap, jetstream};
use bytes::Bytes;
use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};

use crate::bundle::pack;
use crate::connection::Connection;
use crate::limits::MIB;
use crate::{Code, Failure};

/// The server takes up to 1,000.
const MAX_BATCH: usize = 512;
const MAX_BATCH_BYTES: usize = MIB;
/// The server stages each batch in a store of its own, which costs as much as a few syncs.
const MIN_BATCH: usize = 6;
const RIVAL_TRIES: u32 = 5;
const RIVAL_PAUSE: Duration = Duration::from_millis(10);

pub struct Record {
    pub subject: String,
    /// The write is refused if any stored subject matches this.
    pub guard: String,
    pub headers: HeaderMap,
    pub payload: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Written {
    /// With its sequence in the stream.
    Created(u64),
    /// By a rival, or by an earlier try of this write whose confirmation was lost.
    AlreadyThere,
}

struct Write {
    record: Record,
    done: oneshot::Sender<Result<Written, Failure>>,
}

/// A writer for one stream.
#[derive(Clone)]
pub struct CreateOnce {
    writes: mpsc::Sender<Write>,
}

impl CreateOnce {
    pub fn start(farm: &Connection) -> Self {
        let (writes, mut queue) = mpsc::channel(MAX_BATCH);
        let farm = farm.clone();
        tokio::spawn(async move {
            let mut arrived: Vec<Write> = Vec::new();
            while queue.recv_many(&mut arrived, MAX_BATCH).await > 0 {
                for writes in pack(arrived.drain(..), MAX_BATCH, MAX_BATCH_BYTES, |write| write.record.payload.len()) {
                    write_together(&farm, writes).await;
                }
            }
        });
        Self { writes }
    }

    /// Returns once the server has confirmed that the record, or a rival's, is stored.
    pub async fn write(&self, record: Record) -> Result<Written, Failure> {
        let (done, outcome) = oneshot::channel();
        // If the writer is gone, `done` is dropped and the wait below says so.
        let _ = self.writes.send(Write { record, done }).await;
        outcome.await.map_err(|_| Failure::unavailable("store a record", "the process is stopping"))?
    }
}

async fn write_together(farm: &Connection, writes: Vec<Write>) {
    // The guard does not see batch-mates, so a repeat has to wait for the batch.
    let mut guards = HashSet::new();
    let (mut batch, mut singles): (Vec<Write>, Vec<Write>) =
        writes.into_iter().partition(|write| guards.insert(write.record.guard.clone()));
    if batch.len() >= MIN_BATCH {
        match write_batch(farm, &batch).await {
            // Nothing comes between the records of a batch.
            Ok(last) => {
                let sequences = last + 1 - batch.len() as u64..;
                batch
                    .drain(..)
                    .zip(sequences)
                    .for_each(|(write, sequence)| drop(write.done.send(Ok(Written::Created(sequence)))));
            }
            // One conflict rejects the whole batch.
            Err(error) => tracing::debug!(%error, records = batch.len(), "batch rejected; writing singly"),
        }
    }
    batch.append(&mut singles);
    join_all(
        batch.into_iter().map(|write| async move { drop(write.done.send(write_alone(farm, &write.record).await)) }),
    )
    .await;
}

async fn write_alone(farm: &Connection, record: &Record) -> Result<Written, Failure> {
    // In a cluster, a rival's write that is still on its way. It may yet fail.
    const RIVAL_IN_FLIGHT: u64 = 10164;
    let mut tries = 0;
    loop {
        tries += 1;
        match publish(farm, record, guarded_headers(record)).await {
            Ok(sequence) => return Ok(Written::Created(sequence)),
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => return Ok(Written::AlreadyThere),
            Err(error)
                if tries < RIVAL_TRIES
                    && cause(&error).is_some_and(|cause| cause.error_code().0 == RIVAL_IN_FLIGHT) =>
            {
                tokio::time::sleep(RIVAL_PAUSE * tries).await;
            }
            Err(error) => return Err(publish_failure(&error)),
        }
    }
}

/// Returns the sequence of the last.
async fn write_batch(farm: &Connection, writes: &[Write]) -> anyhow::Result<u64> {
    let batch_id = uuid::Uuid::new_v4().simple().to_string();
    for (Write { record, .. }, number) in writes.iter().zip(1..) {
        let mut headers = guarded_headers(record);
        headers.insert(NATS_BATCH_ID, batch_id.as_str());
        headers.insert(NATS_BATCH_SEQUENCE, number.to_string());
        if number == writes.len() {
            headers.insert(NATS_BATCH_COMMIT, NATS_BATCH_COMMIT_FINAL);
            return Ok(publish(farm, record, headers).await?);
        }
        farm.nats.publish_with_headers(record.subject.clone(), headers, record.payload.clone()).await?;
    }
    anyhow::bail!("the batch is empty")
}

fn guarded_headers(record: &Record) -> HeaderMap {
    let mut headers = record.headers.clone();
    headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, "0");
    if record.guard != record.subject {
        headers.insert("Nats-Expected-Last-Subject-Sequence-Subject", record.guard.as_str());
    }
    headers
}

async fn publish(farm: &Connection, record: &Record, headers: HeaderMap) -> Result<u64, PublishError> {
    farm.jetstream
        .publish_with_headers(record.subject.clone(), headers, record.payload.clone())
        .await?
        .await
        .map(|stored| stored.sequence)
}

fn cause(error: &PublishError) -> Option<&jetstream::Error> {
    error.source()?.downcast_ref()
}

/// What a caller is told when a stream did not take a message.
pub fn publish_failure(error: &PublishError) -> Failure {
    // The account's or server's storage, the stream's limits, or its ingest buffer.
    const FULL: [u64; 5] = [10002, 10023, 10047, 10077, 10167];
    match cause(error) {
        Some(cause) if FULL.contains(&cause.error_code().0) => {
            Failure::new(Code::Busy, format!("NATS has no room: {cause}; try again later"))
        }
        _ => Failure::unavailable("store a message in NATS", error),
    }
}
