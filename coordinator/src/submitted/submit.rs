//! `submit` and `job.retry`

use bytes::Bytes;
use ortyard_shared::create_once::Written;
use ortyard_shared::failure::quoted;
use ortyard_shared::job::{Job, JobSpec};
use ortyard_shared::job_store::StoredJob;
use ortyard_shared::lane::Way;
use ortyard_shared::options::{Options, Span};
use ortyard_shared::result::{self, JobResult};
use ortyard_shared::{Code, Digest, Failure, JobId};

use super::remove::remove_records;
use super::{find, finished, get};
use crate::State;
use crate::admission::{Admitted, admit};

pub async fn submit(state: &State, model: &str, options: Options, body: Bytes) -> Result<Bytes, Failure> {
    let may_be_used = options.id.as_ref().is_some_and(|id| !id.is_newly_generated());
    let admitted = admit(state, Way::Submit, model, options, body).await?;
    let job_state = store(state, &admitted, may_be_used).await?;
    Ok(JobResult::state(admitted.job.spec.id, job_state).encode())
}

/// Whether a finished or started job has the id. A job is removed before its records, and a new
/// job that came in between would be given them.
async fn is_taken(state: &State, id: &JobId) -> Result<bool, Failure> {
    let Some(newest) = state.jobs.record(id, ">").await? else { return Ok(false) };
    if state.jobs.is_stored(id).await? {
        return Ok(true);
    }
    remove_records(state, id, newest.sequence).await.map(|()| false)
}

#[tracing::instrument(level = "debug", skip_all, fields(job = %job.spec.id, model = %lane.model, trace_id = job.spec.trace_id))]
async fn store(
    state: &State,
    admitted @ Admitted { lane, job, .. }: &Admitted,
    may_be_used: bool,
) -> Result<result::State, Failure> {
    let (id, mut refusal) = (&job.spec.id, None);
    if !(may_be_used && is_taken(state, id).await?) {
        match state.room.claim(state, job.body.len()).await {
            Ok(_place) => {
                let open = state.lanes.lane(lane).await?;
                let written = state.jobs.put_job(lane, job).await?;
                state.lanes.announce(&open);
                if written == Written::Created {
                    return Ok(result::State::Queued);
                }
            }
            // The same job again needs no room.
            Err(busy) => refusal = Some(busy),
        }
    }
    let Some((first, first_body)) = state.jobs.job(id).await? else {
        admitted.discard(state).await;
        return Err(
            refusal.unwrap_or_else(|| Failure::unavailable("store the job", "another with its id is being removed"))
        );
    };
    if first.spec.blob != job.spec.blob {
        state.sweeper.release(job.spec.blob.iter().map(|blob| blob.name.clone()));
    }
    let Job { spec, body } = job;
    if first.lane.model != lane.model || input_hash(&first.spec, &first_body) != input_hash(spec, body) {
        let message =
            format!("the id {} belongs to a job with another model or input; use a new id", quoted(id.as_str()));
        return Err(Failure::new(Code::IdConflict, message));
    }
    Ok(JobResult::decode(&get(state, id).await?)?.state)
}

fn input_hash(spec: &JobSpec, body: &[u8]) -> String {
    spec.blob.as_ref().map_or_else(|| Digest::of(body).hex().to_owned(), |blob| blob.sha256.clone())
}

/// A new job with the old one's input and, unless `given` has others, its options. It runs on what
/// the model's name means now, because a mended model is a usual reason to retry.
pub async fn retry(state: &State, id: &JobId, given: Options) -> Result<Bytes, Failure> {
    finished(state, id, "retried").await?;
    if given.id.as_ref() == Some(id) {
        return Err(Failure::new(Code::IdConflict, "a retry is a new job; give it another Ortyard-Id, or none"));
    }
    let (StoredJob { lane, spec, .. }, body) = find(state, id).await?;
    let options = Options {
        priority: given.priority.or(Some(lane.priority)),
        flavour: given.flavour.or(Some(lane.placement.flavour)),
        pool: given.pool.or(lane.placement.pool),
        deadline: given.deadline.or(Some(Span(spec.deadline_us.since(spec.admitted_us)))),
        timeout: given.timeout.or(spec.timeout().map(Span)),
        accept: given.accept.or(spec.accept),
        content_type: spec.content_type,
        input: spec.blob.as_ref().map(|blob| blob.name.clone()),
        ..given
    };
    if let Some(blob) = &spec.blob {
        state.blobs().confirm(&blob.name, &blob.sha256).await?;
    }
    submit(state, lane.model.as_str(), options, body).await
}
