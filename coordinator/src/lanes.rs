//! A consumer for each lane, and announcements that tell workers which lanes have work.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::{self, AckPolicy, pull};
use async_nats::jetstream::context::ConsumerInfoErrorKind;
use async_nats::jetstream::stream;
use futures_util::{StreamExt, TryStreamExt};
use ortyard_shared::caller::json;
use ortyard_shared::connection::Connection;
use ortyard_shared::lane::{Announcement, Lane, Way};
use ortyard_shared::limits::{HEARTBEAT, LEASE};
use ortyard_shared::{Failure, QuickMap};
use tokio::sync::{Notify, OnceCell};

use crate::{State, storage};

/// Announcements are at least this far apart; a worker that is pulling needs none.
const ANNOUNCEMENT_GAP: Duration = Duration::from_millis(2);
/// How long a stream with no new message is taken to have no work.
const IDLE_TRUSTED: Duration = Duration::from_secs(30);
/// Open pulls on one lane, so about the most workers in a farm.
const MAX_WAITING_PULLS: i64 = 8192;
const LANES_AT_ONCE: usize = 64;

/// A message that the queue of `run` jobs has confirmed.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub sequence: u64,
    pub confirmed: Instant,
}

/// What one look at a stream showed.
struct Survey {
    began: Instant,
    /// For each consumer with unfinished work, the sequence up to which all is finished.
    finished_up_to: HashMap<String, u64>,
}

/// The stream's creation time and last sequence when it had no work, and when that was.
type Idle = Option<((i128, u64), Instant)>;

pub struct Lanes {
    farm: Connection,
    pub replicas: usize,
    runs: Mutex<Survey>,
    submitted: Mutex<HashMap<Lane, consumer::Info>>,
    open: Mutex<QuickMap<Lane, Arc<OnceCell<Arc<Announcement>>>>>,
    to_announce: Mutex<HashSet<Announcement>>,
    announce_now: Notify,
    survey_now: Notify,
}

impl Lanes {
    pub async fn open(farm: &Connection, replicas: usize) -> anyhow::Result<Self> {
        storage::prepare_runs(farm, replicas).await?;
        Ok(Self {
            farm: farm.clone(),
            replicas,
            runs: Mutex::new(Survey { began: Instant::now(), finished_up_to: HashMap::new() }),
            submitted: Mutex::default(),
            open: Mutex::default(),
            to_announce: Mutex::default(),
            announce_now: Notify::new(),
            survey_now: Notify::new(),
        })
    }

    /// Call this before storing a job: a job in a lane without a consumer would never be announced.
    pub async fn lane(&self, lane: &Lane) -> Result<Arc<Announcement>, Failure> {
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

    async fn create_consumer(&self, lane: &Lane) -> Result<Arc<Announcement>, Failure> {
        let kind = if lane.is_of_groups() { "~groups" } else { "" };
        let consumer = format!("{}_{}_{}_{}{kind}", lane.way, lane.model, lane.digest.short(), lane.token());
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
        let create = self.farm.jetstream.create_consumer_on_stream(config, self.farm.names.queue_stream(lane.way));
        create.await.map_err(|error| Failure::unavailable("open the job's queue", error))?;
        Ok(Arc::new(Announcement { lane: lane.clone(), consumer }))
    }

    /// Whether a `run` message has left its queue, by being done or by being lost.
    pub fn is_gone(&self, lane: &Announcement, receipt: Receipt) -> bool {
        let runs = self.runs.lock().unwrap();
        runs.began > receipt.confirmed
            && runs.finished_up_to.get(&lane.consumer).is_none_or(|&finished| finished >= receipt.sequence)
    }

    /// Removes a `run` message that no worker is there to take.
    pub async fn abandon(&self, receipt: Receipt) {
        // If this fails, the job runs for nobody.
        let _ = self.farm.delete_message(&self.farm.names.queue_stream(Way::Run), receipt.sequence).await;
    }

    pub async fn close(&self, lane: &consumer::Info) -> Result<(), Failure> {
        self.forget_open();
        let deleted = self.farm.jetstream.delete_consumer_from_stream(&lane.name, &lane.stream_name).await;
        deleted.map(drop).map_err(|error| Failure::unavailable("remove a queue", error))
    }

    pub fn forget_open(&self) {
        self.open.lock().unwrap().clear();
    }

    pub fn announce(&self, announcement: &Announcement) {
        let mut waiting = self.to_announce.lock().unwrap();
        if !waiting.contains(announcement) && !announcement.lane.is_of_groups() {
            waiting.insert(announcement.clone());
            self.announce_now.notify_one();
        }
    }

    /// For a worker that has just joined, or a queue that has just failed.
    pub fn survey_soon(&self) {
        self.survey_now.notify_one();
    }

    pub async fn all(&self, way: Way) -> Result<Vec<(Lane, consumer::Info)>, Failure> {
        // Not one list of them all: that waits for every consumer, and a scan may be on a node that has died.
        let list = async {
            let stream = self.farm.jetstream.get_stream_no_info(self.farm.names.queue_stream(way)).await?;
            let mut names: Vec<String> = stream.consumer_names().try_collect().await?;
            names.retain(|name| name.starts_with(&format!("{way}_")));
            let info = async |name: String| match stream.consumer_info(name).await {
                Err(error) if error.kind() == ConsumerInfoErrorKind::NotFound => Ok(None),
                info => info.map(Some),
            };
            let infos: Vec<_> =
                futures_util::stream::iter(names).map(info).buffered(LANES_AT_ONCE).try_collect().await?;
            anyhow::Ok(infos.into_iter().flatten().collect())
        };
        let consumers: Vec<consumer::Info> =
            list.await.map_err(|error| Failure::unavailable("list the queues", error))?;
        // A consumer can be lost with the server's memory; the next job in its lane then makes it again.
        let existing: HashSet<&str> = consumers.iter().map(|info| info.name.as_str()).collect();
        let exists = |open: &Arc<Announcement>| open.lane.way != way || existing.contains(open.consumer.as_str());
        self.open.lock().unwrap().retain(|_, cell| cell.get().is_none_or(exists));
        Ok(consumers
            .into_iter()
            .filter_map(|info| Some((Lane::from_subject(&self.farm.names, &info.config.filter_subject)?, info)))
            .collect())
    }

    /// The lanes of one stream that hold unfinished work.
    pub async fn with_work(&self, way: Way) -> Result<Vec<(Lane, consumer::Info)>, Failure> {
        let lanes = self.all(way).await?.into_iter();
        Ok(lanes.filter(|(_, info)| info.num_pending > 0 || info.num_ack_pending > 0).collect())
    }

    /// The lanes of submitted jobs that had work at the last survey.
    pub fn last_seen_with_work(&self) -> HashMap<Lane, consumer::Info> {
        self.submitted.lock().unwrap().clone()
    }

    pub async fn stream_info(&self, way: Way) -> anyhow::Result<stream::Info> {
        Ok(self.farm.jetstream.get_stream(self.farm.names.queue_stream(way)).await?.cached_info().clone())
    }

    /// Announces every lane that has work. The lanes of a stream that is still `idle` are rarely
    /// listed, so that an idle farm costs about the same however many it has.
    async fn survey(&self, way: Way, idle: &mut Idle) -> anyhow::Result<()> {
        let mut survey = Survey { began: Instant::now(), finished_up_to: HashMap::new() };
        let info = match self.stream_info(way).await {
            Err(_) if way == Way::Run => storage::prepare_runs(&self.farm, self.replicas).await?,
            info => info?,
        };
        let newest = (info.created.unix_timestamp_nanos(), info.state.last_sequence);
        if !idle.is_some_and(|(then, at)| then == newest && at.elapsed() < IDLE_TRUSTED) {
            let lanes = self.with_work(way).await?;
            *idle = lanes.is_empty().then_some((newest, survey.began));
            if way == Way::Submit {
                *self.submitted.lock().unwrap() = lanes.iter().cloned().collect();
            }
            for (lane, info) in lanes {
                survey.finished_up_to.insert(info.name.clone(), info.ack_floor.stream_sequence);
                self.announce(&Announcement { lane, consumer: info.name });
            }
        }
        if way == Way::Run {
            *self.runs.lock().unwrap() = survey;
        }
        Ok(())
    }
}

pub async fn announce(state: Arc<State>) {
    let State { lanes, farm, .. } = &*state;
    loop {
        lanes.announce_now.notified().await;
        let mut announcements = Vec::from_iter(std::mem::take(&mut *lanes.to_announce.lock().unwrap()));
        // An idle worker pulls from the first lane that it hears of.
        announcements.sort_by_key(|announcement| announcement.lane.rank());
        for announcement in announcements {
            farm.tell(farm.names.announcements(), json(&announcement)).await;
        }
        tokio::time::sleep(ANNOUNCEMENT_GAP).await;
    }
}

/// Repairs missed announcements, and tells of jobs whose lease has run out.
pub async fn survey(state: Arc<State>) {
    let mut streams = [(Way::Run, None), (Way::Submit, None)];
    loop {
        for (way, idle) in &mut streams {
            // A request sent as the server went down is never answered.
            match tokio::time::timeout(2 * HEARTBEAT, state.lanes.survey(*way, idle)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::warn!(%way, "cannot look at the queues: {error:#}"),
                Err(_) => tracing::debug!(%way, "NATS did not answer in time"),
            }
        }
        let _ = tokio::time::timeout(HEARTBEAT, state.lanes.survey_now.notified()).await;
    }
}
