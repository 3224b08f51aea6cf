//! Takes one job through a runner to its result, whichever way it came in.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use ortyard_shared::blobs::Bucket;
use ortyard_shared::clock::{Timestamp, millis};
use ortyard_shared::frames::{JobEvent, OutputKind};
use ortyard_shared::job::{Job, JobSpec};
use ortyard_shared::lane::{Flavour, Lane};
use ortyard_shared::limits::{MAX_BLOB_BYTES, MAX_CRASHES};
use ortyard_shared::result::{JobResult, Timings};
use ortyard_shared::{Code, Failure, JobId};
use tokio::time::{Instant, sleep_until};

use crate::State;
use crate::runner::Sent;

/// A job that has not started by now was prefetched in error, and may do better on another worker.
const WITHDRAW_AFTER: Duration = Duration::from_secs(2);
/// Slower than any pipe: an input must be given time to reach its runner.
const PIPE_BYTES_PER_MS: usize = 20_000;
/// A runner answers a withdrawal at once, whatever its slots are doing.
const FROZEN_AFTER: Duration = Duration::from_secs(30);
/// Quicker jobs are over before anyone could ask whether they are running.
const WORTH_RECORDING: Duration = Duration::from_millis(100);
/// How long a runner gets to finish a job that nobody waits for any more, before it is killed.
const OVERRUN_GRACE: Duration = Duration::from_secs(2);

/// Hears of a job before it ends.
pub trait Listener: Sync {
    fn chunk(&self, id: &JobId, seq: u32, chunk: Bytes) -> impl Future<Output = ()> + Send;
    fn running(&self, id: &JobId, attempt: u32) -> impl Future<Output = ()> + Send;
}

pub enum Ended {
    With {
        result: Bytes,
        slot_time: Duration,
    },
    /// It never started.
    HandedBack,
}

/// `Err` is a fault of this worker or of NATS, which says nothing about the job.
#[tracing::instrument(level = "debug", skip_all, fields(job = %job.spec.id, model = %lane.model, trace_id = job.spec.trace_id))]
pub async fn execute(
    state: &State,
    lane: &Lane,
    job: &Job,
    earlier_attempts: u32,
    listener: &impl Listener,
) -> Result<Ended, Failure> {
    let spec = &job.spec;
    let mut execution = Execution {
        state,
        lane,
        spec,
        listener,
        attempts: earlier_attempts,
        flavour: state.device.flavour,
        load_time: Duration::ZERO,
        run_time: Duration::ZERO,
        slot_time: Duration::MAX,
    };
    let output = match execution.run_until_answered(&job.body).await {
        Ok(None) => return Ok(Ended::HandedBack),
        Err(fault) if fault.retryable => return Err(fault),
        Ok(Some(output)) => Ok(output),
        Err(failure) => Err(failure),
    };
    let Execution { attempts, flavour, load_time, run_time, slot_time, .. } = execution;
    let queue_time = Timestamp::now().since(spec.admitted_us).saturating_sub(load_time + run_time);
    let mut result = JobResult {
        attempts: Some(attempts),
        worker: Some(state.id.clone()),
        flavour: Some(flavour),
        timings: Some(Timings { queue_ms: millis(queue_time), load_ms: millis(load_time), run_ms: millis(run_time) }),
        ..JobResult::ended(lane, spec, output.as_ref().err().cloned())
    };
    let result = match output {
        Ok((OutputKind::Json, json)) if json.len() <= state.farm.inline_limit() => result.encode_with_output(&json),
        Ok((_, bytes)) => {
            result.output_ref = Some(Box::pin(Bucket::blobs(&state.farm).put_new("output", &bytes)).await?);
            result.encode()
        }
        Err(_) => result.encode(),
    };
    state.jobs_done.fetch_add(1, Relaxed);
    Ok(Ended::With { result, slot_time })
}

struct Execution<'a, L> {
    state: &'a State,
    lane: &'a Lane,
    spec: &'a JobSpec,
    listener: &'a L,
    attempts: u32,
    flavour: Flavour,
    load_time: Duration,
    run_time: Duration,
    /// Stays at its largest unless a runner answers, so that failures never pass for quick work.
    slot_time: Duration,
}

enum Try {
    Answered(Result<(OutputKind, Bytes), Failure>),
    Withdrawn,
    Overran(Failure),
    RunnerDied,
}

impl<L: Listener> Execution<'_, L> {
    /// `None` if the job was handed back.
    async fn run_until_answered(&mut self, body: &Bytes) -> Result<Option<(OutputKind, Bytes)>, Failure> {
        let State { farm, runners, draining, blob_room, .. } = self.state;
        self.spec.check_deadline()?;
        let (input, _room) = match &self.spec.blob {
            Some(blob) => {
                let room = blob_room.acquire_many(blob.size.min(MAX_BLOB_BYTES as u64) as u32).await;
                (Box::pin(Bucket::blobs(farm).read(blob)).await?, room.ok())
            }
            None => (body.clone(), None),
        };
        let patience = WITHDRAW_AFTER + Duration::from_millis((input.len() / PIPE_BYTES_PER_MS) as u64);
        // After a crash each job of that runner runs alone, to find the one that caused it.
        let (model, mut alone, mut crashes) = (runners.model(self.lane), false, 0);
        loop {
            let turn = model.turn(alone).await;
            let (runner, load_time) = runners.runner(&model).await?;
            self.load_time += load_time;
            if runner.ready().runs_on_cpu {
                self.flavour = Flavour::Cpu;
                if !self.lane.placement.admits(Flavour::Cpu, self.state.pool.as_ref()) {
                    return Err(Failure::new(
                        Code::ModelFailed,
                        "CUDA lacks this model's operators, so it runs only on the CPU; leave out Ortyard-Flavour",
                    ));
                }
            }
            self.spec.check_deadline()?;
            if draining.is_cancelled() {
                return Ok(None);
            }
            let mut sent = runner.send(self.lane.rank(), self.spec, input.clone());
            match self.follow(&mut sent, patience).await? {
                Try::Answered(output) => return output.map(Some),
                Try::Withdrawn => return self.spec.check_deadline().map(|()| None),
                Try::Overran(failure) => {
                    tokio::spawn(async move {
                        sent.kill_unless_finished_in(OVERRUN_GRACE).await;
                        drop(turn);
                    });
                    return Err(failure);
                }
                Try::RunnerDied => crashes += u32::from(std::mem::replace(&mut alone, true)),
            }
            if crashes == MAX_CRASHES {
                let message = format!(
                    "the runner died {MAX_CRASHES} times with this job alone ({}); check its input and the worker's memory",
                    runner.ending()
                );
                return Err(Failure::new(Code::RunnerCrashed, message));
            }
        }
    }

    async fn follow(&mut self, sent: &mut Sent, patience: Duration) -> Result<Try, Failure> {
        let mut alarm = pin!(sleep_until(Instant::now() + patience));
        let (mut started, mut first_alarm) = (None, true);
        loop {
            let event = tokio::select! {
                biased;
                event = sent.next() => event,
                () = &mut alarm => {
                    let next = match (started.map(|started| self.time_left(started)), std::mem::take(&mut first_alarm)) {
                        (None, true) => {
                            sent.withdraw();
                            FROZEN_AFTER
                        }
                        (None, false) => {
                            Box::pin(sent.kill_frozen_runner()).await;
                            FROZEN_AFTER
                        }
                        (Some(Err(failure)), _) => return Ok(Try::Overran(failure)),
                        (Some(Ok(time_left)), true) => {
                            Box::pin(self.listener.running(&self.spec.id, self.attempts)).await;
                            time_left
                        }
                        (Some(Ok(time_left)), false) => time_left,
                    };
                    alarm.as_mut().reset(Instant::now() + next);
                    continue;
                }
            };
            match event {
                None => return Ok(Try::RunnerDied),
                Some((JobEvent::Withdrawn, _)) => return Ok(Try::Withdrawn),
                Some((JobEvent::Started, _)) => {
                    (self.attempts, first_alarm) = (self.attempts + 1, true);
                    let now = *started.insert(Instant::now());
                    alarm.as_mut().reset(now + self.time_left(now).unwrap_or_default().min(WORTH_RECORDING));
                }
                Some((JobEvent::Chunk(seq), chunk)) => Box::pin(self.pass_on(seq, chunk)).await?,
                Some((JobEvent::Finished { outcome, run_time, slot_time }, output)) => {
                    (self.run_time, self.slot_time) = (run_time, slot_time);
                    return Ok(Try::Answered(outcome.map(|kind| (kind, output))));
                }
            }
        }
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

    async fn pass_on(&self, seq: u32, mut chunk: Bytes) -> Result<(), Failure> {
        if chunk.len() > self.state.farm.inline_limit() {
            let blob = Bucket::blobs(&self.state.farm).put_new("chunk", &chunk).await?;
            chunk = serde_json::json!({"output_ref": blob}).to_string().into();
        }
        self.listener.chunk(&self.spec.id, seq, chunk).await;
        Ok(())
    }
}
