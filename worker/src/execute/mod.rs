//! Takes one job to its result, or back to its queue, whichever way it came in.

mod attempt;
mod blame;
mod input;
mod live;
mod timeline;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use attempt::Outcome;
use bytes::Bytes;
use ortyard_shared::blobs::Bucket;
use ortyard_shared::bundle::News;
use ortyard_shared::cache::Reuse;
use ortyard_shared::clock::{Timestamp, millis};
use ortyard_shared::frames::OutputKind;
use ortyard_shared::history::{Attempt, Cause, History};
use ortyard_shared::job::{Job, JobSpec};
use ortyard_shared::lane::{Flavour, Lane};
use ortyard_shared::limits::MAX_BLOB_BYTES;
use ortyard_shared::result::{JobResult, Timings};
use ortyard_shared::tally::Stage;
use ortyard_shared::{Code, Failure, JobId};

use input::Input;
pub use input::remove_abandoned;
use timeline::Timeline;
pub use timeline::span_of_try;

use crate::models::Model;
use crate::runner::Ending;
use crate::{State, peers};

/// A small input is read before its job counts as started. So a job that two runners in a row
/// died holding may be the cause, though neither had started it.
const DEATHS_BEFORE_START: u32 = 2;

/// Hears of a job before it ends.
pub trait Listener: Sync {
    /// False if it has that chunk from another run.
    fn chunk(&self, id: &JobId, seq: u32, chunk: Bytes) -> impl Future<Output = bool> + Send;
    /// Those that it keeps of other runs.
    fn earlier_chunks(&self, _id: &JobId) -> impl Future<Output = Result<Vec<Bytes>, Failure>> + Send {
        async { Ok(Vec::new()) }
    }
    /// Of a live session.
    fn news(&self, _id: &JobId, _news: News) {}
    fn record(&self, id: &JobId, attempt: Attempt) -> impl Future<Output = ()> + Send;
    /// Whether the job may end its worker before there is time to record that it runs.
    fn records_first(&self) -> bool;
    fn was_delivered_before(&self) -> bool;
}

pub enum Ended {
    With {
        result: Box<JobResult>,
        encoded: Bytes,
        reuse: Reuse,
        slot_time: Duration,
    },
    PutBack {
        history: History,
        pause: Duration,
    },
    /// A fault of this worker or of NATS, which says nothing about the job.
    Fault {
        history: History,
        fault: Failure,
    },
}

struct Execution<'a, L> {
    state: &'a Arc<State>,
    lane: &'a Lane,
    spec: &'a JobSpec,
    listener: &'a L,
    history: History,
    timeline: Timeline,
    alone: bool,
    /// The listener has been told of this attempt.
    is_recorded: bool,
    /// A runner here has had it.
    was_sent: bool,
    /// It is live, and its input has begun to come.
    session: Option<Box<live::Session>>,
    may_be_cached: bool,
    is_random: bool,
    flavour: Flavour,
    load_time: Duration,
    run_time: Duration,
    /// Stays at its largest unless the job succeeds or its input is bad, so that failures never pass for quick work.
    slot_time: Duration,
}

enum Answer {
    Output(OutputKind, Bytes),
    PutBack(Duration),
}

#[tracing::instrument(level = "debug", skip_all, fields(job = %job.spec.id, model = %lane.model, trace_id = job.spec.trace_id))]
pub async fn execute(state: &Arc<State>, lane: &Lane, job: &Job, history: History, listener: &impl Listener) -> Ended {
    let queued = history.setbacks.last().map_or(job.spec.admitted_us, |setback| setback.at_us);
    let mut execution = Execution {
        timeline: Timeline::begin(lane, &job.spec, &state.id, queued),
        state,
        lane,
        spec: &job.spec,
        listener,
        history,
        alone: false,
        is_recorded: false,
        was_sent: false,
        session: None,
        may_be_cached: false,
        is_random: false,
        flavour: state.device.flavour,
        load_time: Duration::ZERO,
        run_time: Duration::ZERO,
        slot_time: Duration::MAX,
    };
    let setbacks_before = execution.history.setbacks.len();
    let ended = match execution.run_until_answered(&job.body).await {
        Ok(Answer::PutBack(pause)) => {
            execution.timeline.discard();
            Ok(Ended::PutBack { history: execution.history.clone(), pause })
        }
        Ok(Answer::Output(kind, output)) => execution.conclude(Ok((kind, output))).await,
        Err(fault) if fault.retryable => Err(fault),
        Err(failure) => execution.conclude(Err(failure)).await,
    };
    if let Err(fault) = &ended {
        execution.timeline.send(execution.history.attempts, Some(fault.code));
    }
    let ended = ended.unwrap_or_else(|fault| Ended::Fault { history: execution.history.clone(), fault });
    let has_news = execution.is_recorded || execution.history.setbacks.len() != setbacks_before;
    if has_news && !matches!(ended, Ended::With { .. }) {
        Box::pin(execution.record(execution.history.attempts, true)).await;
    }
    ended
}

fn session_lost(how: Ending) -> Failure {
    match how {
        Ending::Stopped => {
            Failure::new(Code::WorkerLost, "the session's worker has stopped its model; open a new session")
        }
        Ending::Died(status) => {
            Failure::new(Code::RunnerCrashed, format!("the session's runner died ({status}); open a new session"))
        }
    }
}

/// A try that is dropped before it has sent its spans was called off.
impl<L> Drop for Execution<'_, L> {
    fn drop(&mut self) {
        self.timeline.send(self.history.attempts, Some(Code::Cancelled));
    }
}

impl<L: Listener> Execution<'_, L> {
    async fn run_until_answered(&mut self, body: &Bytes) -> Result<Answer, Failure> {
        let State { farm, models, blob_room, spool, suspects, mode, .. } = &**self.state;
        self.spec.check_deadline()?;
        if let Some(answer) = self.judge(None).await? {
            return Ok(answer);
        }
        let fetch = async {
            // One at a time, so that an innocent one is not lost again with the guilty one.
            let turn = if blame::may_kill_workers(&self.history) { Some(suspects.lock().await) } else { None };
            let Some(blob) = &self.spec.blob else {
                return Ok::<_, Failure>((Input::of(body, spool).await?, turn, None));
            };
            let room = blob_room.acquire_many(blob.size.min(MAX_BLOB_BYTES as u64) as u32).await;
            Ok((Box::pin(Input::fetch(farm, blob, spool)).await?, turn, room.ok()))
        };
        let Some((input, _turn, _room)) = mode.unless_draining(fetch).await.transpose()? else {
            return Ok(Answer::PutBack(Duration::ZERO));
        };
        let (model, mut deaths_before_start) = (models.model(&self.lane.model, &self.lane.digest), 0);
        loop {
            self.alone = blame::runs_alone(&self.history);
            let failure = match self.attempt(&model, &input).await? {
                Outcome::Answered(Ok((kind, output))) => {
                    model.health().job_succeeded();
                    return Ok(Answer::Output(kind, output));
                }
                // A session's input is gone, so there is no second try.
                Outcome::Answered(Err(failure)) if self.session.is_some() => return Err(failure),
                Outcome::RunnerEnded { how, .. } if self.session.is_some() => return Err(session_lost(how)),
                // Another worker may have the mount that this one lacks.
                Outcome::Answered(Err(failure)) if matches!(failure.code, Code::PathDenied | Code::FileError) => {
                    self.note_failure(&model, Cause::Files, failure)
                }
                Outcome::Answered(Err(failure)) if failure.code != Code::ModelFailed => return Err(failure),
                Outcome::NotStarted(pause) => return Ok(Answer::PutBack(pause)),
                Outcome::Answered(Err(failure)) => self.note_failure(&model, Cause::ModelFailed, failure),
                Outcome::NotLoaded(failure) => self.note_failure(&model, Cause::NotLoaded, failure),
                Outcome::Overtaken => {
                    self.history.attempts -= 1;
                    continue;
                }
                Outcome::RunnerEnded { how: Ending::Stopped, had_started } => {
                    if had_started {
                        self.next_try(Code::Unavailable);
                    }
                    self.history.attempts -= u32::from(had_started);
                    continue;
                }
                Outcome::RunnerEnded { how: Ending::Died(status), had_started } => {
                    deaths_before_start = if had_started { 0 } else { deaths_before_start + 1 };
                    if had_started || deaths_before_start >= DEATHS_BEFORE_START {
                        self.history.note(&self.state.id, Cause::RunnerDied, self.alone, &status);
                        model.health().job_failed(format!("its runner died: {status}"));
                    }
                    None
                }
            };
            if self.is_recorded {
                // The job may have to wait for its next turn, and is not running until then.
                Box::pin(self.record(self.history.attempts, true)).await;
            }
            let code = failure.as_ref().map_or(Code::RunnerCrashed, |failure| failure.code);
            let verdict = self.judge(failure).await?;
            self.next_try(code);
            if let Some(answer) = verdict {
                return Ok(answer);
            }
        }
    }

    /// The try that is over was not the job's last.
    fn next_try(&mut self, failure: Code) {
        self.timeline.send(self.history.attempts, Some(failure));
        self.timeline = Timeline::begin(self.lane, self.spec, &self.state.id, Timestamp::now());
    }

    fn note_failure(&mut self, model: &Model, cause: Cause, failure: Failure) -> Option<Failure> {
        self.slot_time = Duration::MAX;
        self.history.note(&self.state.id, cause, self.alone, &failure.message);
        model.health().job_failed(failure.code.to_string());
        Some(failure)
    }

    /// Decides what follows a job's setbacks, of which `failure` has just happened. `None` is another try here.
    async fn judge(&self, failure: Option<Failure>) -> Result<Option<Answer>, Failure> {
        if self.history.setbacks.is_empty() {
            return Ok(None);
        }
        let is_failing = self.state.models.find(&self.lane.digest).is_some_and(|model| model.health().is_failing());
        if let Some(pause) = blame::pause_for_another(&self.history, &self.state.id, is_failing)
            && Box::pin(peers::any_other_serves(self.state, self.lane, self.spec, &blame::failed_on(&self.history)))
                .await?
        {
            return Ok(Some(Answer::PutBack(pause)));
        }
        failure.or_else(|| blame::too_many_crashes(&self.history)).map_or(Ok(None), Err)
    }

    async fn record(&mut self, number: u32, over: bool) {
        let (worker, setbacks) = (self.state.id.clone(), self.history.setbacks.clone());
        let attempt = Attempt { number, worker, started_us: Timestamp::now(), alone: self.alone, over, setbacks };
        self.is_recorded = !over;
        self.listener.record(&self.spec.id, attempt).await;
    }

    async fn conclude(&mut self, output: Result<(OutputKind, Bytes), Failure>) -> Result<Ended, Failure> {
        let Self { state, lane, spec, ref history, flavour, load_time, run_time, slot_time, .. } = *self;
        let queue_time = spec.admitted_us.elapsed().saturating_sub(load_time + run_time);
        let mut result = Box::new(JobResult {
            worker: Some(state.id.clone()),
            host: output.is_err().then(|| state.host.clone()),
            flavour: Some(flavour),
            timings: Some(Timings {
                queue_ms: millis(queue_time),
                load_ms: millis(load_time),
                run_ms: millis(run_time),
            }),
            ..JobResult::ended(lane, spec, history.clone(), output.as_ref().err().cloned())
        });
        let mut reuse = if self.is_random { Reuse::Never } else { Reuse::No };
        let encoded = match &output {
            Ok((OutputKind::Json, json)) if json.len() <= state.farm.inline_limit() => {
                if self.may_be_cached && !self.is_random {
                    reuse = Reuse::Yes { flavour, output_bytes: json.len() };
                }
                result.encode_with_output(json)
            }
            Ok((_, bytes))
                if spec.attaches_output && (spec.takes_any_size || bytes.len() <= state.farm.inline_limit()) =>
            {
                result.encode_with_attached(bytes)
            }
            Ok((_, bytes)) => {
                result.output_ref = Some(Box::pin(Bucket::blobs(&state.farm).put_new("output", &bytes[..])).await?);
                result.encode()
            }
            Err(_) => result.encode(),
        };
        for worker in blame::failed_on(history).into_iter().filter(|worker| output.is_ok() && **worker != state.id) {
            Box::pin(peers::tell_of_success(state, worker, &lane.digest)).await;
        }
        state.jobs_done.fetch_add(1, Relaxed);
        let failure = output.err().map(|failure| failure.code);
        state.models.tallies.note(&lane.model, |tally| {
            tally.ended(failure);
            tally.took(Stage::Total, spec.admitted_us.elapsed());
            self.timeline.count(tally);
        });
        self.timeline.send(self.history.attempts, failure);
        Ok(Ended::With { result, encoded, reuse, slot_time })
    }
}
