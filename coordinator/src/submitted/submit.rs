//! `submit` and `job.retry`

use bytes::Bytes;
use ortyard_shared::caller::{Caller, json};
use ortyard_shared::create_once::Written;
use ortyard_shared::failure::quoted;
use ortyard_shared::job::{Job, JobSpec};
use ortyard_shared::job_store::StoredJob;
use ortyard_shared::lane::Way;
use ortyard_shared::options::{Options, Span, Switch};
use ortyard_shared::range::Range;
use ortyard_shared::result::{self, JobResult};
use ortyard_shared::{Code, Digest, Failure, JobId};

use super::remove::remove_records;
use super::{find, finished, get, groups, ranges, wait};
use crate::State;
use crate::admission::{Admitted, admit};
use crate::cache::Found;

pub async fn submit(state: &State, model: &str, options: Options, mut body: Bytes) -> Result<Bytes, Failure> {
    if let Some(count) = options.parts {
        body = json(&groups::parts_of(state, options.id.as_ref(), count, &body).await?);
    }
    accept(state, model, options, body, false).await
}

async fn accept(state: &State, model: &str, options: Options, body: Bytes, is_retry: bool) -> Result<Bytes, Failure> {
    let asked = Asked {
        id_may_be_used: options.id.as_ref().is_some_and(|id| !id.is_newly_generated()),
        exact_version: options.digest.is_some(),
    };
    let mut admitted = admit(state, Way::Submit, model, options, body).await?;
    let Admitted { lane, job: Job { spec, .. }, key, found, .. } = &mut admitted;
    (spec.cache_key, spec.is_retry) = (*key, is_retry);
    spec.twin = match (*key, &*found) {
        (None, _) => None,
        (_, Found::Output(_)) => Some(spec.id.clone()),
        (Some(key), found) => state.cache.first_of(key, found, lane, spec).await,
    };
    let job_state = store(state, &admitted, asked).await?;
    Ok(JobResult::state(admitted.job.spec.id, job_state).encode())
}

/// `run` of a range, which is stored like a submitted one.
pub async fn run_range(
    state: &State,
    caller: &Caller<'_>,
    range: Admitted,
    options: &Options,
) -> Result<Bytes, Failure> {
    store(state, &range, Asked { id_may_be_used: false, exact_version: false }).await?;
    wait(state, caller, &range.job.spec.id, options).await
}

#[derive(Clone, Copy)]
struct Asked {
    id_may_be_used: bool,
    exact_version: bool,
}

/// If this fails, a worker runs the job.
async fn answer_from_cache(state: &State, Admitted { lane, job, found, .. }: &Admitted, sequence: u64) {
    if let Found::Output(output) = found {
        let (stored, (result, encoded)) =
            (StoredJob { lane: lane.clone(), spec: job.spec.clone(), sequence }, output.result_for(lane, &job.spec));
        match state.jobs.put_result(&stored, &result, encoded, None).await {
            Ok(Written::AlreadyThere) => {}
            Ok(_) => state.counts.reused(&lane.model, job.spec.admitted_us),
            Err(error) => tracing::warn!(%error, "could not store a result from the cache"),
        }
    }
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
    asked: Asked,
) -> Result<result::State, Failure> {
    let (id, mut refusal) = (&job.spec.id, None);
    if !(asked.id_may_be_used && is_taken(state, id).await?) {
        match state.room.claim(state, job.body.len()).await {
            Ok(_place) => {
                let open = state.lanes.lane(lane).await?;
                let watch = if asked.id_may_be_used { None } else { state.early_watches.begin(&state.jobs, id).await };
                let written = state.jobs.put_job(lane, job).await?;
                if let Written::Created(sequence) = written {
                    watch.into_iter().for_each(|watch| state.early_watches.keep(id.clone(), watch));
                    answer_from_cache(state, admitted, sequence).await;
                }
                state.lanes.announce(&open);
                if lane.is_of_groups() {
                    state.feeder.want(id);
                }
                if written != Written::AlreadyThere {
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
    let is_same_model = first.lane.model == lane.model && (first.lane.digest == lane.digest || !asked.exact_version);
    if !is_same_model || input_hash(&first.spec, &first_body) != input_hash(spec, body) {
        let message = format!(
            "the id {} belongs to a job with another model, version or input; use a new id",
            quoted(id.as_str())
        );
        return Err(Failure::new(Code::IdConflict, message));
    }
    Ok(JobResult::decode(&get(state, id).await?)?.state)
}

fn input_hash(spec: &JobSpec, body: &[u8]) -> String {
    spec.blob.as_ref().map_or_else(|| Digest::of(body).hex().to_owned(), |blob| blob.sha256.clone())
}

/// A new job with the old one's input and, unless `given` has others, its options. It runs on what
/// the model's name means now, because a mended model is a usual reason to retry.
pub async fn retry(state: &State, id: &JobId, mut given: Options) -> Result<Bytes, Failure> {
    finished(state, id, "retried").await?;
    if given.id.as_ref() == Some(id) {
        return Err(Failure::new(Code::IdConflict, "a retry is a new job; give it another Ortyard-Id, or none"));
    }
    let (job, mut body) = find(state, id).await?;
    given.parts = None;
    if job.lane.is_of_groups() {
        if let Some(range) = Range::decode(&body) {
            body = ranges::redo(state, &job, range).await?;
            if let Some(after) = &job.spec.after
                && given.after_job.is_none()
                && state.jobs.is_stored(after).await?
            {
                given.after_job = Some(after.clone());
            }
        } else {
            body =
                groups::redo(state, &job, &body, &given.id.get_or_insert_with(JobId::generate).clone(), &given).await?;
            // It is a group by having parts, however many its body lists.
            (given.parts, given.digest) = (Some(0), None);
        }
        (given.digest, given.superseded) = (given.digest.or(Some(job.lane.digest.clone())), Some(Switch::On));
    }
    resubmit(state, job, body, given).await
}

pub async fn resubmit(
    state: &State,
    StoredJob { lane, spec, .. }: StoredJob,
    body: Bytes,
    given: Options,
) -> Result<Bytes, Failure> {
    let switched_off = |is_off: bool| is_off.then_some(Switch::Off);
    let options = Options {
        stream: given.stream.or(switched_off(!spec.chunks)),
        cache: given.cache.or(switched_off(spec.cache_key.is_none())),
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
        state.blobs().confirm(&blob.name, Some(&blob.sha256)).await?;
    }
    accept(state, lane.model.as_str(), options, body, true).await
}
