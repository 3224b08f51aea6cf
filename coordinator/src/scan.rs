//! Reads the headers of a stream's messages in order, without their bodies, and misses none.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, PullConsumer, pull};
use async_nats::{HeaderMap, Subject};
use futures_util::StreamExt;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::connection::Connection;
use ortyard_shared::job_store::{StoredJob, decode_spec};
use ortyard_shared::lane::Lane;
use ortyard_shared::names::Names;
use ortyard_shared::{Failure, JobId, Name};

const PAGES: RangeInclusive<usize> = 64..=2048;
/// A cluster may place a scan on a node that has died. Each try waits longer, for a large stream.
const OPEN_WAIT: Duration = Duration::from_secs(1);
const OPEN_TRIES: u32 = 4;
/// A page sent for as the server went down never comes.
const PAGE_WAIT: Duration = Duration::from_secs(10);
/// How long the server keeps a scan whose coordinator has died.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

pub const EVERYTHING: RangeInclusive<u64> = 1..=u64::MAX;

pub struct Entry {
    pub sequence: u64,
    pub subject: Subject,
    pub headers: HeaderMap,
    pub stored: Timestamp,
    /// How many later messages matched when this one was read.
    pub later: u64,
}

pub fn stored_at(time: impl Into<SystemTime>) -> Timestamp {
    time.into().into()
}

impl Entry {
    /// `None` for a job that this version cannot read.
    pub fn job(&self, names: &Names) -> Option<StoredJob> {
        let (lane, spec) = (Lane::from_subject(names, &self.subject)?, decode_spec(&self.headers).ok()?);
        Some(StoredJob { lane, spec, sequence: self.sequence })
    }

    /// The job whose result, chunk or attempt this is.
    pub fn record_of(&self, names: &Names) -> Option<JobId> {
        names.strip(&self.subject)?.split('.').nth(1)?.parse().ok()
    }
}

pub struct Scan {
    farm: Connection,
    consumer: PullConsumer,
    last: u64,
    read: u64,
    page: usize,
    is_over: bool,
}

impl Scan {
    pub async fn open(
        farm: &Connection,
        stream: &str,
        filter: &str,
        sequences: RangeInclusive<u64>,
    ) -> Result<Self, Failure> {
        let start = DeliverPolicy::ByStartSequence { start_sequence: *sequences.start() };
        Self::between(farm, stream, filter, start, *sequences.end()).await
    }

    pub async fn since(farm: &Connection, stream: &str, filter: &str, time: Timestamp) -> Result<Self, Failure> {
        Self::between(
            farm,
            stream,
            filter,
            DeliverPolicy::ByStartTime { start_time: SystemTime::from(time).into() },
            u64::MAX,
        )
        .await
    }

    async fn between(
        farm: &Connection,
        stream: &str,
        filter: &str,
        start: DeliverPolicy,
        last: u64,
    ) -> Result<Self, Failure> {
        let config = pull::Config {
            deliver_policy: start,
            filter_subject: filter.to_owned(),
            ack_policy: AckPolicy::None,
            headers_only: true,
            memory_storage: true,
            num_replicas: 1,
            inactive_threshold: ABANDONED_AFTER,
            ..pull::Config::default()
        };
        let mut tries = 0;
        let consumer: PullConsumer = loop {
            let name = Name::unique("scan").to_string();
            let create = farm
                .jetstream
                .create_consumer_on_stream(pull::Config { name: Some(name.clone()), ..config.clone() }, stream);
            tries += 1;
            match tokio::time::timeout(OPEN_WAIT * tries, create).await {
                Ok(created) => break created.map_err(|error| Failure::unavailable("read a stream", error))?,
                Err(_) => close(farm, stream.to_owned(), name),
            }
            if tries == OPEN_TRIES {
                return Err(Failure::unavailable("read a stream", "NATS did not answer"));
            }
        };
        let is_over = consumer.cached_info().num_pending == 0;
        Ok(Self { farm: farm.clone(), consumer, last, read: 0, page: *PAGES.start(), is_over })
    }

    pub async fn next_page(&mut self) -> Result<Option<Vec<Entry>>, Failure> {
        if self.is_over {
            return Ok(None);
        }
        let page = tokio::time::timeout(PAGE_WAIT, self.fetch(None)).await.unwrap_or_else(|late| Err(late.into()));
        page.map(Some).map_err(|error| Failure::unavailable("read a stream", error))
    }

    /// What has been stored since the last page, as soon as there is any. It is empty after `patience`.
    pub async fn news(&mut self, patience: Duration) -> anyhow::Result<Vec<Entry>> {
        tokio::time::timeout(PAGE_WAIT, self.fetch(self.is_over.then_some(patience))).await?
    }

    async fn fetch(&mut self, patience: Option<Duration>) -> anyhow::Result<Vec<Entry>> {
        let mut messages = match patience {
            // Only one, or the pull would stay open for messages that nobody reads.
            Some(patience) => self.consumer.batch().max_messages(1).expires(patience).messages().await?,
            None => self.consumer.fetch().max_messages(self.page).messages().await?,
        };
        let mut page = Vec::new();
        self.page = (self.page * 4).min(*PAGES.end());
        while let Some(message) = messages.next().await {
            let message = message.map_err(anyhow::Error::from_boxed)?;
            let info = message.info().map_err(anyhow::Error::from_boxed)?;
            self.read += 1;
            ensure!(info.consumer_sequence == self.read, "a message was lost on the way");
            let (sequence, stored, later) = (info.stream_sequence, stored_at(info.published), info.pending);
            let async_nats::Message { subject, headers, .. } = message.message;
            if sequence <= self.last {
                page.push(Entry { sequence, subject, headers: headers.unwrap_or_default(), stored, later });
            }
            self.is_over = later == 0 || sequence >= self.last;
            if self.is_over {
                return Ok(page);
            }
        }
        if page.is_empty() {
            // The rest was removed meanwhile, or the server has lost its place.
            let info = self.consumer.get_info().await?;
            ensure!(info.delivered.consumer_sequence == self.read, "a message was lost on the way");
            self.is_over = info.num_pending == 0;
        }
        Ok(page)
    }

    /// Reads up to the first entry that is not `wanted`.
    pub async fn take_while(mut self, mut wanted: impl FnMut(&Entry) -> bool) -> Result<Vec<Entry>, Failure> {
        let mut entries = Vec::new();
        while let Some(page) = self.next_page().await? {
            for entry in page {
                if !wanted(&entry) {
                    return Ok(entries);
                }
                entries.push(entry);
            }
        }
        Ok(entries)
    }

    pub async fn all(self) -> Result<Vec<Entry>, Failure> {
        self.take_while(|_| true).await
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        let info = self.consumer.cached_info();
        close(&self.farm, info.stream_name.clone(), info.name.clone());
    }
}

fn close(farm: &Connection, stream: String, consumer: String) {
    let jetstream = farm.jetstream.clone();
    tokio::spawn(async move { drop(jetstream.delete_consumer_from_stream(consumer, stream).await) });
}
