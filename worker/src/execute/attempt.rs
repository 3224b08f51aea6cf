//! One try of a job: its turn at the gate, and its time in a runner.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ortyard_shared::blobs::Bucket;
use ortyard_shared::caller::json;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::frames::{JobEvent, JobOrder, OutputKind};
use ortyard_shared::lane::Flavour;
use ortyard_shared::limits::MAX_MANAGEMENT_WAIT;
use ortyard_shared::result::LargeChunk;
use ortyard_shared::{Code, Failure};
use tokio::time::{Instant, sleep_until};

use super::live::Session;
use super::{Execution, Input, Listener};
use crate::gate::{Refused, Step};
use crate::models::{Model, Pass, stuck};
use crate::runner::{Ending, Runner, Sent};

/// A job that has not started by now was prefetched in error, and may do better on another worker.
const WITHDRAW_AFTER: Duration = Duration::from_secs(2);
/// Slower than any pipe: an input must be given time to reach its runner.
const PIPE_BYTES_PER_MS: usize = 20_000;
/// Quicker jobs are over before anyone could ask whether they are running.
const WORTH_RECORDING: Duration = Duration::from_millis(100);
/// How long a runner gets to stop a job that nobody waits for any more, before it is killed.
const CANCEL_GRACE: Duration = Duration::from_secs(2);
const CANCEL_DUE: Duration = Duration::from_millis(250);
/// The load goes on, and the job may meanwhile do better on another worker.
const LOAD_PATIENCE: Duration = Duration::from_secs(10);
const NO_ROOM_PAUSE: Duration = Duration::from_millis(100);

pub enum Outcome {
    Answered(Result<(OutputKind, Bytes), Failure>),
    /// It never started, and is for the queue again after this pause.
    NotStarted(Duration),
    NotLoaded(Failure),
    /// Another run has stored a chunk first, and this one has to go on from that.
    Overtaken,
    RunnerEnded {
        how: Ending,
        had_started: bool,
    },
}

/// A job in a runner. If it is dropped there, it is cancelled, and keeps its slot until it has stopped.
struct InRunner(Option<(Sent, Pass)>, Duration);

impl Drop for InRunner {
    fn drop(&mut self) {
        if let Some((sent, pass)) = self.0.take() {
            pass.due_in(CANCEL_DUE);
            let grace = self.1;
            tokio::spawn(async move {
                sent.cancel(grace).await;
                drop(pass);
            });
        }
    }
}

impl<L: Listener> Execution<'_, L> {
    pub async fn attempt(&mut self, model: &Arc<Model>, input: &Input) -> Result<Outcome, Failure> {
        let (runner, pass) = match self.take_turn(model).await? {
            Ok(turn) => turn,
            Err(outcome) => return Ok(outcome),
        };
        if runner.ready().runs_on_cpu {
            self.flavour = Flavour::Cpu;
            if !self.lane.placement.admits(Flavour::Cpu, self.state.pool.as_ref()) {
                return Err(Failure::new(
                    Code::ModelFailed,
                    "CUDA lacks this model's operators, so it runs only on the CPU; leave out Ortyard-Flavour",
                ));
            }
        }
        if self.listener.records_first() {
            Box::pin(self.record(self.history.attempts + 1, false)).await;
        }
        self.spec.check_deadline()?;
        if self.state.mode.is_draining() {
            return Ok(Outcome::NotStarted(Duration::ZERO));
        }
        let in_pipe = Duration::from_millis((input.body.len() / PIPE_BYTES_PER_MS) as u64);
        let is_repeat = std::mem::replace(&mut self.was_sent, true)
            || self.history.attempts > 0
            || self.spec.is_retry
            || self.listener.was_delivered_before();
        let resumes = is_repeat && self.spec.chunks && runner.ready().resumes;
        let earlier = if resumes { Box::pin(self.earlier_chunks()).await? } else { Vec::new() };
        let order = |ticket| JobOrder {
            ticket,
            rank: self.lane.rank(),
            chunks: self.spec.chunks,
            is_repeat,
            is_traced: self.timeline.context().is_some(),
            content_type: self.spec.content_type.clone(),
            accept: self.spec.accept.clone(),
            file: input.file(),
            is_live: self.spec.idle.is_some(),
            earlier,
        };
        let mut job = InRunner(
            Some((runner.send(order, self.timeline.context(), input.body.clone()), pass)),
            CANCEL_GRACE + in_pipe,
        );
        let (sent, _) = job.0.as_mut().expect("it was just put there");
        let outcome = self.follow(model, sent, WITHDRAW_AFTER + in_pipe).await?;
        if matches!(outcome, Outcome::Answered(Ok(_))) {
            model.set_quick(self.slot_time < WORTH_RECORDING);
        }
        job.0.take_if(|_| !matches!(outcome, Outcome::Overtaken));
        Ok(outcome)
    }

    /// The inner `Err` says why the job gets no turn now.
    async fn take_turn(&mut self, model: &Arc<Model>) -> Result<Result<(Arc<Runner>, Pass), Outcome>, Failure> {
        let (mode, gate) = (&self.state.mode, &self.state.models.gate);
        let (step, patience) =
            if self.alone { (Step::RunAlone, MAX_MANAGEMENT_WAIT) } else { (Step::Run, WITHDRAW_AFTER) };
        loop {
            self.spec.check_deadline()?;
            if mode.is_draining() {
                return Ok(Err(Outcome::NotStarted(Duration::ZERO)));
            }
            if model.live_runner().is_none() {
                match Box::pin(self.wait_for_load(model)).await {
                    None => return self.spec.check_deadline().map(|()| Err(Outcome::NotStarted(Duration::ZERO))),
                    Some(Err(failure)) if failure.code == Code::Busy => {
                        return Ok(Err(Outcome::NotStarted(NO_ROOM_PAUSE)));
                    }
                    Some(Err(failure)) if !failure.retryable => return Ok(Err(Outcome::NotLoaded(failure))),
                    Some(loaded) => loaded?,
                }
                continue;
            }
            let entering = gate.enter(model, step, self.lane.rank(), patience.min(self.spec.time_left()));
            match (mode.unless_draining(entering).await, model.live_runner()) {
                (Some(Ok(pass)), Some(runner)) => return Ok(Ok((runner, pass))),
                (Some(Err(Refused::Stuck)), _) => return Err(stuck()),
                (Some(Err(Refused::Expired)), _) => {
                    return self.spec.check_deadline().map(|()| Err(Outcome::NotStarted(Duration::ZERO)));
                }
                // A drain has begun, or the runner has ended meanwhile.
                _ => {}
            }
        }
    }

    /// `None` if the job has stopped waiting.
    async fn wait_for_load(&mut self, model: &Arc<Model>) -> Option<Result<(), Failure>> {
        let (state, wanted, began) = (self.state.clone(), model.clone(), Instant::now());
        // A task of its own, or jobs that end sooner than the load would each begin it again.
        let load = tokio::spawn(async move { state.mode.unless_draining(state.models.ensure_loaded(&wanted)).await });
        let loaded = tokio::time::timeout(self.spec.time_left().min(LOAD_PATIENCE), load).await;
        self.load_time += began.elapsed();
        self.timeline.loaded = Some((Timestamp::now(), model.live_runner().and(model.presence().times)));
        loaded.ok()?.unwrap_or_else(|panic| Some(Err(Failure::unavailable("load the model", panic))))
    }

    async fn follow(&mut self, model: &Model, sent: &mut Sent, patience: Duration) -> Result<Outcome, Failure> {
        let mut alarm = pin!(sleep_until(Instant::now() + patience));
        let mut started = None;
        loop {
            let event = tokio::select! {
                biased;
                event = sent.next() => event,
                Some(piece) = async { Some(self.session.as_mut()?.next().await) } => {
                    piece?.into_iter().for_each(|piece| sent.feed(piece));
                    self.tell_of_session();
                    continue;
                }
                () = &mut alarm => {
                    alarm.as_mut().reset(Instant::now() + Box::pin(self.look_after(model, sent, started)).await?);
                    continue;
                }
            };
            match event {
                None => return Ok(Outcome::RunnerEnded { how: sent.runner.ending(), had_started: started.is_some() }),
                Some((JobEvent::Dropped, _)) => {
                    return self.spec.check_deadline().map(|()| Outcome::NotStarted(Duration::ZERO));
                }
                Some((JobEvent::Started, _)) => {
                    self.history.attempts += 1;
                    let now = *started.insert(Instant::now());
                    alarm.as_mut().reset(now + self.time_left(now).unwrap_or_default().min(WORTH_RECORDING));
                }
                Some((JobEvent::Chunk(seq), chunk)) => {
                    if !Box::pin(self.pass_on(seq, chunk)).await? && sent.runner.ready().resumes {
                        return Ok(Outcome::Overtaken);
                    }
                }
                Some((JobEvent::Fed, _)) => {
                    match &mut self.session {
                        Some(session) => session.runner_read_one(),
                        None => {
                            let idle = self.spec.idle.expect("only a live job is fed");
                            self.session =
                                Some(Box::new(Box::pin(Session::open(self.state, &self.spec.id, idle)).await?));
                        }
                    }
                    self.tell_of_session();
                }
                Some((JobEvent::Finished { outcome, may_be_cached, run_time, slot_time, stages }, output)) => {
                    self.timeline.in_runner = Some(stages);
                    (self.may_be_cached, self.is_random) = (may_be_cached, sent.runner.ready().is_random);
                    (self.run_time, self.slot_time) = (run_time, slot_time);
                    return Ok(Outcome::Answered(outcome.map(|kind| (kind, output))));
                }
            }
        }
    }

    /// Returns when to look again.
    async fn look_after(&mut self, model: &Model, sent: &Sent, started: Option<Instant>) -> Result<Duration, Failure> {
        let Some(started) = started else {
            self.spec.check_deadline()?;
            sent.withdraw();
            return Ok(self.spec.time_left());
        };
        let next = self.time_left(started)?;
        model.set_quick(false);
        if !self.is_recorded {
            self.record(self.history.attempts, false).await;
        }
        Ok(next)
    }

    fn tell_of_session(&mut self) {
        self.session
            .iter_mut()
            .filter_map(|session| session.news())
            .for_each(|news| self.listener.news(&self.spec.id, news));
    }

    fn time_left(&mut self, started: Instant) -> Result<Duration, Failure> {
        self.run_time = started.elapsed();
        self.spec.check_deadline()?;
        match self.spec.timeout() {
            None => Ok(self.spec.time_left()),
            Some(timeout) if self.run_time < timeout => Ok((timeout - self.run_time).min(self.spec.time_left())),
            Some(timeout) => Err(Failure::new(
                Code::TimedOut,
                format!("the job ran longer than its timeout of {timeout:?}; raise Ortyard-Timeout"),
            )),
        }
    }

    async fn pass_on(&self, seq: u32, mut chunk: Bytes) -> Result<bool, Failure> {
        if chunk.len() > self.state.farm.inline_limit() {
            chunk =
                json(&LargeChunk { output_ref: Bucket::blobs(&self.state.farm).put_new("chunk", &chunk[..]).await? });
        }
        Ok(self.listener.chunk(&self.spec.id, seq, chunk).await)
    }

    async fn earlier_chunks(&self) -> Result<Vec<Bytes>, Failure> {
        let mut chunks = self.listener.earlier_chunks(&self.spec.id).await?;
        for chunk in &mut chunks {
            if let Some(blob) = LargeChunk::object_in(chunk) {
                *chunk = Bucket::blobs(&self.state.farm).read(&blob).await?;
            }
        }
        Ok(chunks)
    }
}
