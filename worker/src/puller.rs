//! Pulls from the lanes that have work, best rank first, as far as there is room.
//!
//! Pull requests are sent directly, on one inbox for all lanes, because each must be sized to the
//! room at that moment and every delivery must be accounted for.

use std::collections::{HashMap, HashSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::{Message, StatusCode, jetstream};
use futures_util::{FutureExt, StreamExt};

use ortyard_shared::clock::heartbeats;
use ortyard_shared::lane::{Announcement, Lane, Way};
use ortyard_shared::shortcut::Offer;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::State;
use crate::capacity::Capacity;
use crate::delivery::{Delivery, bundled};
use crate::models::Standing;

/// How long a pull waits on a lane of quick `run` jobs, so that the next needs no announcement.
const LINGER: Duration = Duration::from_millis(250);
/// A pull that the server has not ended by now was lost with a connection.
const PULL_LOST: Duration = Duration::from_secs(2);

struct Puller {
    state: Arc<State>,
    inbox: String,
    /// By the name of their consumers. A lane is dropped as soon as it has nothing to give.
    lanes: HashMap<String, Watched>,
    capacity: Capacity,
    /// The sequences of the submitted jobs that are here.
    held: HashSet<u64>,
    pulls_made: u64,
    /// The rank of the last offer that was taken, and when that was.
    last_offer: Option<(u8, Instant)>,
    finished: UnboundedSender<Finished>,
}

struct Watched {
    lane: Arc<Lane>,
    /// An announcement has come since the last pull was sent.
    announced: bool,
    /// The server said that more was waiting.
    backlog: bool,
    pull: Option<Pull>,
    last_pull: u64,
}

impl Watched {
    /// Its pull was made for jobs that are thought to be there.
    fn is_fetching(&self) -> bool {
        self.pull.as_ref().is_some_and(|pull| !pull.lingers)
    }
}

struct Pull {
    remaining: usize,
    lingers: bool,
    sent: Instant,
}

struct Finished {
    lane: Arc<Lane>,
    sequence: u64,
    bytes: usize,
    slot_time: Option<Duration>,
}

pub async fn pull(state: Arc<State>, mut offers: UnboundedReceiver<Offer>) -> anyhow::Result<impl Future<Output = ()>> {
    let inbox = state.farm.nats.new_inbox();
    let mut messages = state.farm.nats.subscribe(format!("{inbox}.*")).await?;
    let mut announcements = state.farm.nats.subscribe(state.farm.names.announcements()).await?;
    let (finished, mut releases) = mpsc::unbounded_channel();
    let mut puller = Puller {
        capacity: Capacity::new(state.slots),
        state: state.clone(),
        inbox,
        lanes: HashMap::new(),
        held: HashSet::new(),
        pulls_made: 0,
        last_offer: None,
        finished,
    };
    let mut tick = heartbeats();
    Ok(async move {
        // A drain waits for open pulls too, or what they bring would wait out its lease.
        let mut pulling = None;
        loop {
            let (mut arrived, mut offered) = (None, None);
            tokio::select! {
                Some(message) = messages.next() => arrived = Some(message),
                Some(offer) = offers.recv() => offered = Some(offer),
                Some(message) = announcements.next() => puller.note(&message.payload),
                Some(release) = releases.recv() => puller.release(release),
                () = state.models.gate.opened.notified() => {}
                _ = tick.tick() => puller.forget_lost_pulls(),
                () = state.giving_up.cancelled() => return,
            }
            // Take in all that has happened, so that one pull replaces many deliveries. Releases
            // go first, or a job that was put back and has come again would seem to be here still.
            while let Ok(release) = releases.try_recv() {
                puller.release(release);
            }
            while let Some(message) = arrived.take().or_else(|| messages.next().now_or_never()?) {
                puller.receive(message);
            }
            while let Some(offer) = offered.take().or_else(|| offers.try_recv().ok()) {
                puller.consider(offer);
            }
            if !state.mode.is_draining() {
                puller.fill().await;
            }
            let is_pulling = puller.lanes.values().any(|watched| watched.pull.is_some());
            pulling = is_pulling.then(|| pulling.unwrap_or_else(|| state.deliveries.token()));
        }
    })
}

impl Puller {
    fn watch(&mut self, consumer: &str, lane: Lane) -> &mut Watched {
        let new = || Watched { lane: Arc::new(lane), announced: false, backlog: false, pull: None, last_pull: 0 };
        self.lanes.entry(consumer.to_owned()).or_insert_with(new)
    }

    fn admits(&self, lane: &Lane) -> bool {
        lane.placement.admits(self.state.device.flavour, self.state.pool.as_ref())
    }

    fn note(&mut self, announcement: &[u8]) {
        match serde_json::from_slice(announcement) {
            Ok(Announcement { lane, consumer }) if self.admits(&lane) => self.watch(&consumer, lane).announced = true,
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "ignored an announcement that cannot be read"),
        }
    }

    fn receive(&mut self, message: Message) {
        if let Some(status) = message.status {
            let number = message.subject.rsplit('.').next().and_then(|number| number.parse().ok());
            if let Some(watched) =
                self.lanes.values_mut().find(|watched| Some(watched.last_pull) == number && watched.pull.is_some())
            {
                let description = message.description.unwrap_or_default();
                watched.backlog = status == StatusCode::REQUEST_TERMINATED && description.contains("MaxBytes");
                watched.pull = None;
                if !watched.backlog && !matches!(status, StatusCode::NOT_FOUND | StatusCode::TIMEOUT) {
                    // The consumer is gone or moving: wait for an announcement, rather than ask in a loop.
                    tracing::debug!(%status, description, "a pull failed");
                    self.lanes.retain(|_, watched| Some(watched.last_pull) != number || watched.announced);
                }
            }
            return;
        }
        let message = jetstream::Message { message, context: self.state.farm.jetstream.clone() };
        let (Ok(info), Some(lane)) = (message.info(), Lane::from_subject(&self.state.farm.names, &message.subject))
        else {
            return tracing::warn!("ignored a message that is not a job");
        };
        let watched = self.watch(info.consumer, lane);
        // Jobs that wait to be delivered again are not counted as pending.
        watched.backlog = info.pending > 0 || info.delivered > 1;
        watched.pull = watched.pull.take().filter(|pull| pull.remaining > 1).map(|pull| Pull {
            remaining: pull.remaining - 1,
            sent: Instant::now(),
            ..pull
        });
        let (lane, sequence, count) = (watched.lane.clone(), info.stream_sequence, info.delivered as u32);
        // Its lease ran out while NATS or this worker stood still. The first delivery still answers for it.
        if lane.way == Way::Submit && !self.held.insert(sequence) {
            return;
        }
        let delivery = Delivery { lane: lane.clone(), sequence, count, message: message.message };
        let state = self.state.clone();
        self.start(lane, sequence, delivery.message.length, async move { delivery.work(&state).await });
    }

    /// Takes jobs of a loaded model past the queue, unless that would put them ahead of any in it.
    fn consider(&mut self, offer: Offer) {
        let (state, lane, now) = (self.state.clone(), offer.lane.clone(), Instant::now());
        let standing = |model: &_| state.models.standing(model, now);
        let is_ahead = |watched: &Watched| {
            let has_work = watched.backlog || watched.is_fetching() || (watched.announced && watched.pull.is_none());
            has_work && watched.lane.rank() <= lane.rank()
        };
        let own @ Standing { is_loaded, is_closed, .. } = standing(&lane.digest);
        let is_welcome = is_loaded && !is_closed && !state.mode.is_draining() && self.admits(&lane);
        if !is_welcome
            || self.lanes.values().any(is_ahead)
            || self.capacity.room(now, standing).for_lane(&lane, own) == 0
        {
            return bundled::decline(&state, offer);
        }
        self.last_offer = Some((lane.rank(), now));
        let bytes = offer.jobs.iter().map(|(job, _)| job.body.len()).sum();
        self.start(lane, 0, bytes, async move { bundled::accept(&state, offer).await });
    }

    fn start(
        &mut self,
        lane: Arc<Lane>,
        sequence: u64,
        bytes: usize,
        work: impl Future<Output = Option<Duration>> + Send + 'static,
    ) {
        self.capacity.hold(&lane, bytes);
        // Even a panic must give the room back. The lease then runs out, and the job is delivered again.
        let (work, finished) = (AssertUnwindSafe(Box::pin(work)).catch_unwind(), self.finished.clone());
        self.state.deliveries.spawn(async move {
            let slot_time = work.await.unwrap_or_default();
            let _ = finished.send(Finished { lane, sequence, bytes, slot_time });
        });
    }

    fn release(&mut self, Finished { lane, sequence, bytes, slot_time }: Finished) {
        if lane.way == Way::Submit {
            self.held.remove(&sequence);
        }
        self.capacity.release(&lane, bytes, slot_time, Instant::now());
    }

    fn forget_lost_pulls(&mut self) {
        for watched in self.lanes.values_mut() {
            if watched.pull.take_if(|pull| pull.sent.elapsed() > PULL_LOST).is_some() {
                // The consumer may be gone. If it is not, it is announced again.
                watched.backlog = false;
            }
        }
    }

    async fn fill(&mut self) {
        let Self { state, inbox, lanes, capacity, pulls_made, last_offer, .. } = self;
        let now = Instant::now();
        let standing = |model: &_| state.models.standing(model, now);
        let mut room = capacity.room(now, standing);
        let lingers = |watched: &Watched| watched.lane.way == Way::Run && capacity.is_warm(&watched.lane.digest, now);
        let has_work = |watched: &Watched| watched.announced || watched.backlog;
        // A `run` lane that has just been pulled from may be warm in a moment.
        let may_warm = |watched: &Watched| {
            watched.lane.way == Way::Run && watched.last_pull > 0 && capacity.is_busy(&watched.lane.digest)
        };
        lanes.retain(|_, watched| watched.pull.is_some() || has_work(watched) || may_warm(watched));
        // Models that take turns in memory would otherwise be loaded for every few jobs.
        let has_its_turn = |watched: &&Watched| {
            (has_work(watched) || watched.is_fetching()) && standing(&watched.lane.digest).is_loaded
        };
        let offered = last_offer.filter(|(_, at)| now - *at < LINGER).map(|(rank, _)| rank);
        let best_loaded = lanes.values().filter(has_its_turn).map(|watched| watched.lane.rank()).chain(offered).min();
        let mut in_order: Vec<(&String, &mut Watched)> = Vec::new();
        for (consumer, watched) in lanes.iter_mut() {
            match &watched.pull {
                // A pull that only waits, on an empty lane, must not keep other lanes from the room.
                Some(pull) if pull.lingers && !watched.backlog => {}
                Some(pull) => room.take(&watched.lane, pull.remaining),
                None if has_work(watched) || lingers(watched) => in_order.push((consumer, watched)),
                None => {}
            }
        }
        in_order.sort_by_key(|(_, watched)| (watched.lane.rank(), watched.last_pull));
        for (consumer, watched) in in_order {
            let standing = standing(&watched.lane.digest);
            let (batch, lingers) = (room.for_lane(&watched.lane, standing), lingers(watched));
            let gives_way = standing.waits_for_room && best_loaded.is_some_and(|rank| rank <= watched.lane.rank());
            if batch == 0 || standing.is_closed || gives_way {
                continue;
            }
            if !lingers || watched.backlog {
                room.take(&watched.lane, batch);
            }
            *pulls_made += 1;
            (watched.announced, watched.last_pull) = (false, *pulls_made);
            watched.pull = Some(Pull { remaining: batch, lingers, sent: now });
            let max_bytes = Capacity::pull_bytes(state.farm.nats.max_payload());
            let patience =
                if lingers { format!(r#""expires":{}"#, LINGER.as_nanos()) } else { r#""no_wait":true"#.to_owned() };
            let subject = state
                .farm
                .names
                .api(format!("CONSUMER.MSG.NEXT.{}.{consumer}", state.farm.names.queue_stream(watched.lane.way)));
            let request = format!(r#"{{"batch":{batch},"max_bytes":{max_bytes},{patience}}}"#);
            if let Err(error) =
                state.farm.nats.publish_with_reply(subject, format!("{inbox}.{pulls_made}"), request.into()).await
            {
                tracing::warn!(%error, "could not pull");
            }
        }
    }
}
