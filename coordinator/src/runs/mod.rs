//! `run`: jobs whose callers are waiting for a reply.

mod bundler;
mod table;

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;

use ortyard_shared::bundle::{News, Report};
use ortyard_shared::cache::{Reusable, Reuse};
use ortyard_shared::caller::Caller;
use ortyard_shared::history::History;
use ortyard_shared::job::Job;
use ortyard_shared::lane::{Announcement, Placement, Way};
use ortyard_shared::limits::{HEARTBEAT, RUN_WITH_FAULTS, RUN_WITHOUT_WORKER};
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::result::JobResult;
use ortyard_shared::shortcut::Offer;
use ortyard_shared::{Code, Failure, Name, live};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

pub use bundler::bundle;
use bundler::{Paces, ToBundle};
pub use table::follow_reports;
use table::{Event, Place, Table};

use crate::admission::{Admitted, admit};

use crate::cache::{Flight, Found};

use crate::live::Relay;
use crate::workers::no_worker;
use crate::{State, submitted};

/// How often, and how far apart, a job is offered to a queue that is being made again.
const QUEUE_TRIES: u32 = 40;
const QUEUE_PAUSE: Duration = Duration::from_millis(250);

pub struct Runs {
    pub table: Table,
    to_bundle: UnboundedSender<ToBundle>,
    shortcut: UnboundedSender<Offer>,
    own_worker: Arc<OnceLock<Name>>,
    paces: Paces,
}

impl Runs {
    pub fn new(
        shortcut: UnboundedSender<Offer>,
        own_worker: Arc<OnceLock<Name>>,
    ) -> (Self, UnboundedReceiver<ToBundle>) {
        let (to_bundle, receiver) = mpsc::unbounded_channel();
        (Self { table: Table::default(), to_bundle, shortcut, own_worker, paces: Paces::default() }, receiver)
    }

    /// Only the queue shares jobs fairly among several workers.
    pub fn may_hand_over(&self, state: &State, placement: &Placement) -> bool {
        self.own_worker.get().is_some_and(|own| state.workers.serves_alone(own, placement))
    }
}

pub async fn run(
    state: &State,
    caller: &Caller<'_>,
    model: &str,
    options: Box<Options>,
    body: Bytes,
) -> Result<Bytes, Failure> {
    if options.parts.is_some() {
        return Err(Failure::invalid("a group is stored; use submit, not run"));
    }
    if options.live == Some(Switch::On) && caller.reply.is_none() {
        return Err(Failure::invalid("a live session needs NATS, and cannot be had over HTTP"));
    }
    let (heartbeats, next_chunk) =
        (options.heartbeat == Some(Switch::On), options.after.unwrap_or(0).saturating_add(1));
    let (stream, heartbeat) = (options.stream, options.heartbeat);
    let takes_any_size = caller.reply.is_none() || options.pieces.is_some();
    // Boxed, like all that is brief or rare: a smaller task is quicker, with thousands waiting.
    let mut admitted = Box::pin(admit(state, Way::Run, model, *options, body)).await?;
    if admitted.lane.is_of_groups() {
        let options = Box::new(Options { stream, heartbeat, after: Some(next_chunk - 1), ..Options::default() });
        return Box::pin(submitted::run_range(state, caller, admitted, &options)).await;
    }
    let Admitted { lane, job: Job { spec, .. }, .. } = &mut admitted;
    spec.takes_any_size = takes_any_size;
    let span = tracing::debug_span!("run", job = %spec.id, model = %lane.model, trace_id = spec.trace_id);
    let mut run = Run {
        state,
        caller,
        admitted: &mut admitted,
        heartbeats,
        next_chunk,
        history: History::default(),
        faults: 0,
        queued_in: None,
        seems_lost: false,
        unserved_since: None,
        relay: None,
    };
    let outcome = run.answer().instrument(span).await;
    run.admitted.discard(state).await;
    let outcome = match outcome {
        Err(failure) if failure.code == Code::DeadlineExceeded || run.relay.is_some() => {
            Ok(JobResult::ended(&run.admitted.lane, &run.admitted.job.spec, run.history, Some(failure)).encode())
        }
        outcome => outcome,
    };
    if let Some((relay, result)) = run.relay.zip(outcome.as_ref().ok()) {
        Box::pin(relay.end(result)).await;
    }
    outcome
}

struct Run<'a> {
    state: &'a State,
    caller: &'a Caller<'a>,
    admitted: &'a mut Admitted,
    heartbeats: bool,
    next_chunk: u32,
    history: History,
    faults: u32,
    queued_in: Option<Arc<Announcement>>,
    seems_lost: bool,
    unserved_since: Option<Instant>,
    /// It is a live session, and has been opened.
    relay: Option<Box<Relay<'a>>>,
}

impl Run<'_> {
    /// From the cache, from an identical job, or from a worker.
    async fn answer(&mut self) -> Result<Bytes, Failure> {
        let (State { cache, runs, .. }, key) = (self.state, self.admitted.key);
        if let Found::Output(output) = &self.admitted.found {
            return Ok(self.reuse(output).await);
        }
        let mut flight = key.map(|key| cache.flights.join(key, self.admitted.lane.priority));
        if let Some(Flight::Later(first)) = &mut flight
            && let Some(output) = Box::pin(self.wait_for(first)).await?
        {
            return Ok(self.reuse(&output).await);
        }
        let outcome = self.follow(runs.table.enter(&self.admitted.job.spec.id)).await;
        runs.table.leave(&self.admitted.job.spec.id);
        let (reply, reuse) = outcome?;
        if let Some((key, output)) = key.and_then(|key| Some((key, reuse.output_in(&reply)?))) {
            if let Some(Flight::First(lead)) = &mut flight {
                lead.output = Some(output.clone());
            }
            Box::pin(cache.keep(key, output)).await;
        } else if key.is_some() && reuse == Reuse::Never {
            cache.note_random(&self.admitted.lane.digest);
        }
        Ok(reply)
    }

    async fn reuse(&self, output: &Reusable) -> Bytes {
        let Admitted { lane, job, .. } = &*self.admitted;
        if job.spec.chunks {
            Box::pin(self.caller.chunks_of(&output.json, self.next_chunk - 1)).await;
        }
        self.state.counts.reused(&lane.model, job.spec.admitted_us);
        output.result_for(lane, &job.spec).1
    }

    fn next_look(&self) -> Duration {
        HEARTBEAT.min(self.admitted.job.spec.time_left())
    }

    async fn wait_for(&mut self, first: &mut oneshot::Receiver<Reusable>) -> Result<Option<Reusable>, Failure> {
        self.state.cache.count_joined();
        loop {
            match tokio::time::timeout(self.next_look(), &mut *first).await {
                Ok(output) => return Ok(output.ok()),
                Err(_) => self.look_after().await?,
            }
        }
    }

    async fn follow(
        &mut self,
        mut events: futures_channel::mpsc::UnboundedReceiver<Event>,
    ) -> Result<(Bytes, Reuse), Failure> {
        self.queue().await?;
        let mut tick = pin!(sleep(self.next_look()));
        loop {
            let event = tokio::select! {
                biased;
                Some(event) = events.next() => event,
                () = &mut tick => {
                    Box::pin(self.look_after()).await?;
                    tick.as_mut().reset(Instant::now() + self.next_look());
                    continue;
                }
                Some(piece) = async { self.relay.as_mut()?.next_piece().await } => {
                    Box::pin(self.relay.as_mut().expect("it gave the piece").pass_on(piece)).await?;
                    continue;
                }
            };
            match event {
                Ok(Report { news: News::Finished { slot_time, reuse }, reply, .. }) => {
                    self.state.runs.paces.record(&self.admitted.lane.digest, slot_time);
                    return Ok((reply, reuse));
                }
                Ok(Report { news: News::Chunk { seq }, reply, .. }) => {
                    // A job that is run again repeats its chunks.
                    if seq == self.next_chunk {
                        self.next_chunk += 1;
                        Box::pin(self.caller.chunk(seq, reply)).await;
                    }
                }
                Ok(Report { news: News::Listening { subject, taken }, .. }) => match &mut self.relay {
                    Some(relay) => Box::pin(relay.hear(&subject, taken)).await,
                    None => self.relay = Some(Box::new(Box::pin(Relay::open(self.state, self.caller, subject)).await?)),
                },
                Ok(Report { news: News::PutBack { .. }, .. }) if self.relay.is_some() => {
                    return Err(live::worker_lost());
                }
                Ok(Report { news: News::PutBack { history, pause }, .. }) => {
                    self.history = history;
                    // Even no time at all would last until the timer's next millisecond.
                    if !pause.is_zero() {
                        Box::pin(sleep(pause.min(self.next_look()))).await;
                    }
                    self.queue().await?;
                }
                // It was queued, though that was not confirmed.
                Err(_) if self.relay.is_some() => {}
                Err(failure) => {
                    Box::pin(self.pause_after(failure)).await?;
                    self.queue().await?;
                }
            }
        }
    }

    async fn queue(&mut self) -> Result<(), Failure> {
        let State { lanes, runs, .. } = self.state;
        let lane = loop {
            match lanes.lane(&self.admitted.lane).await {
                Ok(lane) => break lane,
                Err(failure) => Box::pin(self.pause_after(failure)).await?,
            }
        };
        let (Admitted { job, .. }, is_first) = (&*self.admitted, self.queued_in.replace(lane.clone()).is_none());
        if !is_first {
            runs.table.forget_place(&job.spec.id);
        }
        // A session's pieces come through NATS, and must not pass its worker's subscription.
        let hands_over = is_first && job.spec.idle.is_none() && runs.may_hand_over(self.state, &lane.lane.placement);
        if !hands_over && !self.admitted.fits_a_message(self.state) {
            Box::pin(self.caller.with_heartbeats(self.heartbeats, self.admitted.move_to_an_object(self.state))).await?;
        }
        self.seems_lost = false;
        let job = (self.admitted.job.clone(), self.history.clone());
        runs.to_bundle.send(ToBundle { lane, hands_over, job }).map_err(|_| stopping())
    }

    async fn pause_after(&mut self, failure: Failure) -> Result<(), Failure> {
        self.faults += 1;
        if failure.code != Code::Unavailable || self.faults >= QUEUE_TRIES {
            return Err(failure);
        }
        self.state.lanes.survey_soon();
        sleep(QUEUE_PAUSE).await;
        Ok(())
    }

    async fn look_after(&mut self) -> Result<(), Failure> {
        let State { lanes, runs, workers, draining, giving_up, .. } = self.state;
        let Admitted { lane, job, .. } = &*self.admitted;
        job.spec.check_deadline()?;
        if giving_up.is_cancelled() {
            return Err(stopping());
        }
        if self.heartbeats {
            self.caller.heartbeat().await;
        }
        if let Some(relay) = &self.relay {
            return relay.check_worker();
        }
        let place = runs.table.place(&job.spec.id);
        let hopeless = if workers.any_serving(&lane.placement) {
            self.unserved_since = None;
            workers.why_all_rest(lane).filter(|_| job.spec.admitted_us.elapsed() > RUN_WITH_FAULTS)
        } else {
            let waited = self.unserved_since.get_or_insert_with(Instant::now).elapsed();
            (waited > RUN_WITHOUT_WORKER || draining.is_cancelled()).then(|| no_worker(&lane.placement))
        };
        if let Some(failure) = hopeless {
            if let Some(Place::Queued(receipt)) = place {
                lanes.abandon(receipt).await;
            }
            return Err(failure);
        }
        // A job that has left the queue, and whose report has not come a tick later, was lost
        // with the server's memory or with a connection.
        let gone = self.queued_in.as_ref().zip(place).is_some_and(|(lane, place)| match place {
            Place::Queued(receipt) => lanes.is_gone(lane, receipt),
            Place::HandedOver(held) => held.strong_count() == 0,
        });
        if std::mem::replace(&mut self.seems_lost, gone) && gone {
            tracing::debug!("queueing a lost job again");
            self.queue().await?;
        }
        Ok(())
    }
}

pub fn stopping() -> Failure {
    Failure::new(Code::Unavailable, "this coordinator is stopping; send the request again")
}
