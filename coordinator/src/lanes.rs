//! A consumer for each lane, and announcements that tell workers which lanes have work.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_nats::jetstream::consumer::{self, AckPolicy, pull};
use async_nats::jetstream::stream;
use futures_util::TryStreamExt;
use ortyard_shared::Failure;
use ortyard_shared::connection::Connection;
use ortyard_shared::lane::{Announcement, Lane, Way};
use ortyard_shared::limits::{HEARTBEAT, LEASE};
use tokio::sync::{Notify, OnceCell};

use crate::{State, storage};

/// Announcements are at least this far apart; a worker that is pulling needs none.
const ANNOUNCEMENT_GAP: Duration = Duration::from_millis(2);
/// Open pulls on one lane, so about the most workers in a farm.
const MAX_WAITING_PULLS: i64 = 8192;

/// A place in the queue of `run` jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// Tells apart the streams before and after a restart of the server. It is in each consumer's
    /// name, so that a late acknowledgement cannot remove another job with the same sequence.
    pub generation: u64,
    pub sequence: u64,
}

impl Position {
    fn first_in(runs: &stream::Info) -> Self {
        Self { generation: (runs.created.unix_timestamp_nanos() / 1000) as u64, sequence: runs.state.first_sequence }
    }
}

/// A lane whose consumer exists.
pub struct OpenLane {
    pub announcement: Announcement,
    pub generation: u64,
}

pub struct Lanes {
    farm: Connection,
    replicas: usize,
    oldest_run: Mutex<Position>,
    open: Mutex<HashMap<Lane, Arc<OnceCell<Arc<OpenLane>>>>>,
    to_announce: Mutex<HashSet<Announcement>>,
    announce_now: Notify,
    survey_now: Notify,
}

impl Lanes {
    pub async fn open(farm: &Connection, replicas: usize) -> anyhow::Result<Self> {
        Ok(Self {
            farm: farm.clone(),
            replicas,
            oldest_run: Mutex::new(Position::first_in(&storage::prepare_runs(farm, replicas).await?)),
            open: Mutex::default(),
            to_announce: Mutex::default(),
            announce_now: Notify::new(),
            survey_now: Notify::new(),
        })
    }

    /// Call this before storing a job: a job in a lane without a consumer would never be announced.
    pub async fn lane(&self, lane: &Lane) -> Result<Arc<OpenLane>, Failure> {
        if let Some(open) = self.open.lock().unwrap().get(lane).and_then(|cell| cell.get()) {
            return Ok(open.clone());
        }
        let cell = self.open.lock().unwrap().entry(lane.clone()).or_default().clone();
        let opened = Box::pin(cell.get_or_try_init(|| self.create_consumer(lane))).await.cloned();
        if opened.is_err() {
            self.open.lock().unwrap().remove(lane);
        }
        opened
    }

    async fn create_consumer(&self, lane: &Lane) -> Result<Arc<OpenLane>, Failure> {
        let generation = self.oldest_run.lock().unwrap().generation;
        let mut consumer = format!("{}_{}_{}", lane.model, lane.digest.short(), lane.token());
        if lane.way == Way::Run {
            consumer = format!("{consumer}_{generation:x}");
        }
        let config = pull::Config {
            durable_name: Some(consumer.clone()),
            filter_subject: lane.subject(&self.farm.names, "*"),
            ack_policy: AckPolicy::Explicit,
            ack_wait: LEASE,
            max_deliver: -1,
            max_ack_pending: -1,
            max_waiting: MAX_WAITING_PULLS,
            ..pull::Config::default()
        };
        let stream = self.farm.names.queue_stream(lane.way);
        // A consumer made for an older generation would block the lane's subjects in the new stream.
        if lane.way == Way::Run
            && self.refresh_runs().await.is_ok_and(|runs| Position::first_in(&runs).generation != generation)
        {
            return Box::pin(self.create_consumer(lane)).await;
        }
        let created = self.farm.jetstream.create_consumer_on_stream(config, stream).await;
        created.map_err(|error| Failure::unavailable("open the job's queue", error))?;
        Ok(Arc::new(OpenLane { announcement: Announcement { lane: lane.clone(), consumer }, generation }))
    }

    /// Whether the message at `position` has left the queue, by being done or by being lost.
    pub fn is_gone(&self, position: Position) -> bool {
        let oldest = *self.oldest_run.lock().unwrap();
        position.generation != oldest.generation || position.sequence < oldest.sequence
    }

    pub fn announce(&self, announcement: &Announcement) {
        let mut waiting = self.to_announce.lock().unwrap();
        if !waiting.contains(announcement) {
            waiting.insert(announcement.clone());
            self.announce_now.notify_one();
        }
    }

    /// For a worker that has just joined, or a queue that has just failed.
    pub fn survey_soon(&self) {
        self.survey_now.notify_one();
    }

    /// The lanes of one stream that hold unfinished work.
    pub async fn with_work(&self, way: Way) -> anyhow::Result<Vec<(Lane, consumer::Info)>> {
        let stream = self.farm.jetstream.get_stream_no_info(self.farm.names.queue_stream(way)).await?;
        let consumers: Vec<consumer::Info> = stream.consumers().try_collect().await?;
        let busy = consumers.into_iter().filter(|info| info.num_pending > 0 || info.num_ack_pending > 0);
        Ok(busy
            .filter_map(|info| Some((Lane::from_subject(&self.farm.names, &info.config.filter_subject)?, info)))
            .collect())
    }

    pub async fn stream_info(&self, way: Way) -> anyhow::Result<stream::Info> {
        Ok(self.farm.jetstream.get_stream(self.farm.names.queue_stream(way)).await?.cached_info().clone())
    }

    async fn refresh_runs(&self) -> anyhow::Result<stream::Info> {
        let runs = match self.stream_info(Way::Run).await {
            Ok(runs) => runs,
            Err(_) => storage::prepare_runs(&self.farm, self.replicas).await?,
        };
        let oldest = Position::first_in(&runs);
        if std::mem::replace(&mut *self.oldest_run.lock().unwrap(), oldest).generation != oldest.generation {
            self.open.lock().unwrap().retain(|_, cell| !cell.initialized());
        }
        Ok(runs)
    }

    /// Announces every lane that has work. `idle_at` is the last sequence at which none had, so
    /// that an idle farm costs the same however many lanes it has.
    async fn survey(&self, way: Way, idle_at: &mut Option<(i128, u64)>) -> anyhow::Result<()> {
        let info = if way == Way::Run { self.refresh_runs().await? } else { self.stream_info(way).await? };
        let newest = Some((info.created.unix_timestamp_nanos(), info.state.last_sequence));
        if *idle_at != newest {
            let lanes = self.with_work(way).await?;
            *idle_at = newest.filter(|_| lanes.is_empty());
            lanes.into_iter().for_each(|(lane, info)| self.announce(&Announcement { lane, consumer: info.name }));
        }
        Ok(())
    }
}

pub async fn announce(state: Arc<State>) {
    let State { lanes, farm, .. } = &*state;
    loop {
        lanes.announce_now.notified().await;
        let announcements = std::mem::take(&mut *lanes.to_announce.lock().unwrap());
        for announcement in announcements {
            farm.tell(farm.names.announcements(), serde_json::to_vec(&announcement).expect("lanes are plain data"))
                .await;
        }
        tokio::time::sleep(ANNOUNCEMENT_GAP).await;
    }
}

/// Repairs missed announcements, and tells of jobs whose lease has run out.
pub async fn survey(state: Arc<State>) {
    let mut streams = [(Way::Run, None), (Way::Submit, None)];
    loop {
        for (way, idle_at) in &mut streams {
            // A request sent as the server went down is never answered.
            match tokio::time::timeout(2 * HEARTBEAT, state.lanes.survey(*way, idle_at)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::warn!(%way, "cannot look at the queues: {error:#}"),
                Err(_) => tracing::debug!(%way, "NATS did not answer in time"),
            }
        }
        let _ = tokio::time::timeout(HEARTBEAT, state.lanes.survey_now.notified()).await;
    }
}
