//! `submit`, `job.get` and `job.wait`: jobs that are stored until they have a result.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::create_once::Written;
use ortyard_shared::failure::quoted;
use ortyard_shared::job::{Job, JobSpec};
use ortyard_shared::job_store::JobStore;
use ortyard_shared::lane::{Lane, Way};
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::result::{self, JobResult};
use ortyard_shared::{Code, Digest, Failure, JobId};
use tokio::time::{Instant, sleep_until};

use crate::State;
use crate::admission::{Admitted, admit};
use crate::caller::Caller;
use crate::runs::stopping;

/// A quick job's result comes before this, and its waiter never reads the job itself.
const FIRST_LOOK: Duration = Duration::from_millis(100);
/// News of a result can be lost with a connection, so waiters also read the store, ever less often.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A waiter cannot tell that its caller has gone, so without `Ortyard-Wait` it gives up after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

pub async fn submit(state: &State, model: &str, options: Options, body: Bytes) -> Result<Bytes, Failure> {
    let admitted = admit(state, Way::Submit, model, options, body).await?;
    store(state, &admitted).await.map(|job_state| JobResult::state(admitted.job.spec.id.clone(), job_state).encode())
}

#[tracing::instrument(level = "debug", skip_all, fields(job = %job.spec.id, model = %lane.model, trace_id = job.spec.trace_id))]
async fn store(state: &State, admitted @ Admitted { lane, job, .. }: &Admitted) -> Result<result::State, Failure> {
    let open = state.lanes.lane(lane).await?;
    let written = state.jobs.put_job(lane, job).await?;
    state.lanes.announce(&open);
    if written == Written::Created {
        return Ok(result::State::Queued);
    }
    let id = &job.spec.id;
    let (first_lane, first) = find(state, id).await?;
    if first.spec.blob != job.spec.blob {
        admitted.discard(state).await;
    }
    if first_lane.model != lane.model || !same_input(&first, job) {
        let message =
            format!("the id {} belongs to a job with another model or input; use a new id", quoted(id.as_str()));
        return Err(Failure::new(Code::IdConflict, message));
    }
    Ok(JobResult::decode(&get(state, id).await?)?.state)
}

fn same_input(a: &Job, b: &Job) -> bool {
    let hash = |job: &Job| {
        job.spec.blob.as_ref().map_or_else(|| Digest::of(&job.body).hex().to_owned(), |blob| blob.sha256.clone())
    };
    hash(a) == hash(b)
}

async fn find(state: &State, id: &JobId) -> Result<(Lane, Job), Failure> {
    let unknown = || {
        Failure::new(
            Code::UnknownJob,
            format!("no submitted job has the id {}; `run` jobs are not stored", quoted(id.as_str())),
        )
    };
    state.jobs.job(id).await?.ok_or_else(unknown)
}

pub async fn get(state: &State, id: &JobId) -> Result<Bytes, Failure> {
    if let Some(result) = state.jobs.result(id).await? {
        return Ok(result);
    }
    let (lane, Job { spec, .. }) = find(state, id).await?;
    match result_by_now(state, &lane, &spec).await? {
        Some(result) => Ok(result),
        None => unfinished(state, id).await,
    }
}

/// Ends a job that is past its deadline, unless a worker was first.
async fn result_by_now(state: &State, lane: &Lane, spec: &JobSpec) -> Result<Option<Bytes>, Failure> {
    if let Err(failure) = spec.check_deadline() {
        state.jobs.put_result(&spec.id, JobResult::ended(lane, spec, Some(failure)).encode()).await?;
    }
    state.jobs.result(&spec.id).await
}

async fn unfinished(state: &State, id: &JobId) -> Result<Bytes, Failure> {
    let running = state.jobs.last_attempt(id).await?.is_some_and(|attempt| state.workers.is_alive(&attempt.worker));
    Ok(JobResult::state(id.clone(), if running { result::State::Running } else { result::State::Queued }).encode())
}

pub async fn wait(state: &State, caller: &Caller<'_>, id: &JobId, options: &Options) -> Result<Bytes, Failure> {
    let began = Instant::now();
    let give_up = began + options.wait.map_or(LONGEST_WAIT, |span| span.0);
    let mut sent_chunks = (options.stream == Some(Switch::On)).then(|| options.after.unwrap_or(0));
    // Subscribing before reading leaves no gap for the result to fall in.
    let mut news = state.jobs.watch(id).await?;
    let (mut result, mut job, mut next_look) = (state.jobs.result(id).await?, None, began + FIRST_LOOK);
    loop {
        // Chunks are stored before the result, so with a result in hand this finds them all.
        while let Some(sent) = &mut sent_chunks
            && let Some(chunk) = state.jobs.chunk(id, sent.saturating_add(1)).await?
        {
            *sent += 1;
            caller.chunk(*sent, chunk).await;
        }
        match result {
            Some(result) => return Ok(result),
            None if Instant::now() >= give_up => return get(state, id).await,
            None => {}
        }
        result = tokio::select! {
            Some(message) = news.next() => JobStore::result_in(message),
            () = state.draining.cancelled() => return Err(stopping()),
            () = sleep_until(next_look.min(give_up)) => {
                let (lane, spec) = match &job {
                    Some(job) => job,
                    None => job.insert(find(state, id).await.map(|(lane, job)| (lane, job.spec))?),
                };
                let pause = (began.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).min(spec.time_left());
                next_look = Instant::now() + pause.max(FIRST_LOOK);
                // While NATS restarts, the caller is better served by more waiting than by an error.
                result_by_now(state, lane, spec).await.unwrap_or_default()
            }
        };
    }
}
