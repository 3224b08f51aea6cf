//! Jobs that are stored: how one stands, and how a coordinator ends it.

mod early;
mod groups;
mod list;
mod ranges;
mod remove;
mod submit;
mod wait;

use bytes::Bytes;
use ortyard_shared::caller::json;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::create_once::Written;
use ortyard_shared::failure::quoted;
use ortyard_shared::job_store::StoredJob;
use ortyard_shared::result::{self, JobResult, StoredInput};
use ortyard_shared::trace::Service;
use ortyard_shared::{Code, Failure, JobId};

pub use early::EarlyWatches;
pub use list::list;
pub use ranges::body_of as range_body;
pub use ranges::feed::{Feeder, keep_feeding};
pub use remove::delete;
pub use submit::{retry, run_range, submit};
pub use wait::wait;

use crate::State;

pub fn unknown(id: &JobId) -> Failure {
    let message = format!(
        "no submitted job has the id {}; `run` jobs are not stored, and finished jobs are removed in time",
        quoted(id.as_str())
    );
    Failure::new(Code::UnknownJob, message)
}

async fn find(state: &State, id: &JobId) -> Result<(StoredJob, Bytes), Failure> {
    state.jobs.job(id).await?.ok_or_else(|| unknown(id))
}

pub async fn get(state: &State, id: &JobId) -> Result<Bytes, Failure> {
    if let Some(result) = state.jobs.result(id).await? {
        return Ok(result);
    }
    let (job, body) = find(state, id).await?;
    match result_by_now(state, &job, &body).await? {
        Some(result) => Ok(result),
        None => Ok(JobResult::state(id.clone(), unfinished(state, &job).await?).encode()),
    }
}

pub async fn input(state: &State, id: &JobId) -> Result<Bytes, Failure> {
    let (StoredJob { lane, spec, .. }, body) = find(state, id).await?;
    let input = serde_json::from_slice(&body).ok();
    Ok(json(&StoredInput { capability: lane.capability, input, input_ref: spec.blob }))
}

/// Ends a group whose parts have ended, and any job that is past its deadline. `body` is read only for a group.
pub async fn result_by_now(state: &State, job: &StoredJob, body: &Bytes) -> Result<Option<Bytes>, Failure> {
    if job.lane.is_of_groups() && !state.jobs.has_result(&job.spec.id).await? {
        groups::conclude(state, job, body).await?;
    }
    if job.spec.check_deadline().is_err() {
        end_if_overdue(state, job).await?;
    }
    state.jobs.result(&job.spec.id).await
}

/// The state of a job that has no result.
async fn unfinished(state: &State, job: &StoredJob) -> Result<result::State, Failure> {
    let running = match job.lane.is_of_groups() {
        true => groups::has_begun(state, job, &find(state, &job.spec.id).await?.1).await?,
        false => {
            let attempt = state.jobs.last_attempt(&job.spec.id).await?;
            attempt.is_some_and(|attempt| !attempt.over && state.workers.is_alive(&attempt.worker))
        }
    };
    Ok(if running { result::State::Running } else { result::State::Queued })
}

/// Only writes the result. The worker that has the job, or pulls it later, finds that and stops.
pub async fn cancel(state: &State, id: &JobId) -> Result<Bytes, Failure> {
    let (job, body) = find(state, id).await?;
    let result = cancel_one(state, &job, &body).await?;
    // Also when the group has its result, so that asking again finishes what a fault cut short.
    if job.lane.is_of_groups() && JobResult::decode(&result)?.state == result::State::Cancelled {
        cancel_parts(state, groups::own_parts(&job, &body)?).await?;
    }
    Ok(result)
}

async fn cancel_parts(state: &State, parts: Vec<JobId>) -> Result<(), Failure> {
    let cancel_part = async |part: JobId| match state.jobs.has_result(&part).await? {
        true => Ok(Bytes::new()),
        false => cancel_one(state, &find(state, &part).await?.0, &Bytes::new()).await,
    };
    groups::for_each_part(parts, cancel_part).await
}

async fn cancel_one(state: &State, job: &StoredJob, body: &Bytes) -> Result<Bytes, Failure> {
    match result_by_now(state, job, body).await? {
        Some(result) => Ok(result),
        None if !state.jobs.is_stored(&job.spec.id).await? => Err(unknown(&job.spec.id)),
        None => {
            end(state, job, Failure::new(Code::Cancelled, "the job was cancelled; `job retry` submits it again")).await
        }
    }
}

/// For a job that was read a while ago. Returns whether it is over.
pub async fn end_if_overdue(state: &State, job: &StoredJob) -> Result<bool, Failure> {
    let id = &job.spec.id;
    if state.jobs.has_result(id).await? {
        return Ok(true);
    }
    let Err(failure) = job.spec.check_deadline() else { return Ok(false) };
    if state.jobs.is_stored(id).await? {
        end(state, job, failure).await?;
    }
    Ok(true)
}

/// Returns the job's one result, which is a rival's if that was first.
async fn end(state: &State, job: &StoredJob, why: Failure) -> Result<Bytes, Failure> {
    let id = &job.spec.id;
    let history = state.jobs.last_attempt(id).await?.map(|attempt| attempt.history()).unwrap_or_default();
    let result = JobResult::ended(&job.lane, &job.spec, history, Some(why));
    if state.jobs.put_result(job, &result, result.encode(), None).await? != Written::AlreadyThere
        && !job.lane.is_of_groups()
    {
        let code = result.error.map(|failure| failure.code);
        state.counts.recent.note(&job.lane.model, |tally| tally.ended(code));
        job.spec.traced().into_iter().for_each(|parent| {
            parent.span(Service::Coordinator, "end", Timestamp::now()).of_job(id).failed_if(code).send()
        });
    }
    state.sweeper.job_ended();
    state.jobs.result(id).await?.ok_or_else(|| unknown(id))
}

/// Refuses a job that has no result yet, which cannot be `done` to.
async fn finished(state: &State, id: &JobId, done: &str) -> Result<JobResult, Failure> {
    let result = JobResult::decode(&get(state, id).await?)?;
    if result.state.is_final() {
        return Ok(result);
    }
    let message = format!(
        "the job {} is {}, and only a finished one can be {done}; cancel it, or wait for it",
        quoted(id.as_str()),
        result.state
    );
    Err(Failure::new(Code::NotFinished, message))
}
