//! Jobs that are stored: how one stands, and how a coordinator ends it.

mod list;
mod remove;
mod submit;
mod wait;

use bytes::Bytes;
use ortyard_shared::failure::quoted;
use ortyard_shared::job_store::StoredJob;
use ortyard_shared::result::{self, JobResult};
use ortyard_shared::{Code, Failure, JobId};

pub use list::list;
pub use remove::delete;
pub use submit::{retry, submit};
pub use wait::wait;

use crate::State;

fn unknown(id: &JobId) -> Failure {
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
    let (job, _) = find(state, id).await?;
    match job.spec.check_deadline() {
        Ok(()) => Ok(JobResult::state(id.clone(), unfinished(state, id).await?).encode()),
        Err(failure) => end(state, &job, failure).await,
    }
}

/// The state of a job that has no result.
async fn unfinished(state: &State, id: &JobId) -> Result<result::State, Failure> {
    let attempt = state.jobs.last_attempt(id).await?;
    let running = attempt.is_some_and(|attempt| !attempt.over && state.workers.is_alive(&attempt.worker));
    Ok(if running { result::State::Running } else { result::State::Queued })
}

/// Only writes the result. The worker that has the job, or pulls it later, finds that and stops.
pub async fn cancel(state: &State, id: &JobId) -> Result<Bytes, Failure> {
    if let Some(result) = state.jobs.result(id).await? {
        return Ok(result);
    }
    let (job, _) = find(state, id).await?;
    let cancelled = Failure::new(Code::Cancelled, "the job was cancelled; `job retry` submits it again");
    end(state, &job, job.spec.check_deadline().err().unwrap_or(cancelled)).await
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
    state.jobs.put_result(job, &result, result.encode()).await?;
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
