//! Stores a job for each frame of a range. Each write is create-once, so coordinators may feed a
//! range side by side, or go on where one has died. A range that is not fed is asked for again by
//! each sweep, and by each caller who waits for it.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use ortyard_shared::caller::json;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::create_once::Written;
use ortyard_shared::group::part_id;
use ortyard_shared::job::{Job, JobSpec};
use ortyard_shared::job_store::StoredJob;
use ortyard_shared::lane::Lane;
use ortyard_shared::model_store::ModelStore;
use ortyard_shared::range::{Range, RangeOutput};
use ortyard_shared::result::{JobResult, State as JobState};
use ortyard_shared::trace::{Context, Service};
use ortyard_shared::{Code, Failure, JobId};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::submitted::{cancel_parts, end, get};
use crate::{State, turns};

const RANGES_AT_ONCE: usize = 16;
/// They share one sync of the server's disk.
const FRAMES_A_WRITE: usize = 256;

/// The channel holds each range once.
pub struct Feeder {
    wanted: Mutex<HashSet<JobId>>,
    queue: UnboundedSender<JobId>,
}

impl Feeder {
    pub fn new() -> (Self, UnboundedReceiver<JobId>) {
        let (queue, receiver) = mpsc::unbounded_channel();
        (Self { wanted: Mutex::default(), queue }, receiver)
    }

    pub fn want(&self, range: &JobId) {
        if self.wanted.lock().unwrap().insert(range.clone()) {
            // It fails only when the coordinator is stopping.
            let _ = self.queue.send(range.clone());
        }
    }
}

pub async fn keep_feeding(state: Arc<State>, mut queue: UnboundedReceiver<JobId>) {
    let state = &*state;
    let take = |id: JobId| async move {
        if let Err(error) = feed(state, &id).await {
            tracing::warn!(%error, range = %id, "could not queue all frames for now");
        }
        state.feeder.wanted.lock().unwrap().remove(&id);
    };
    stream::poll_fn(|context| queue.poll_recv(context)).for_each_concurrent(RANGES_AT_ONCE, take).await;
}

async fn feed(state: &State, id: &JobId) -> Result<(), Failure> {
    let Some((job, body)) = state.jobs.group(id).await? else { return Ok(()) };
    let Some(range) = Range::decode(&body) else { return Ok(()) };
    if state.jobs.has_result(id).await? || state.jobs.is_fed(id).await? {
        return Ok(());
    }
    let Some(held_back) = held_back(state, &job, &range).await? else { return Ok(()) };
    let capability = match ModelStore::new(&state.farm).manifest(&job.lane.digest).await {
        Err(damaged) if !damaged.retryable => return end(state, &job, damaged).await.map(drop),
        manifest => manifest?.capability,
    };
    let lane = Lane { capability, ..job.lane.clone() };
    let frames = range.frames.0.iter().zip(1..).filter(|(frame, _)| !held_back.contains(frame));
    let frames: Vec<(i32, JobId)> =
        frames.map(|(frame, number)| Ok((*frame, part_id(id, number)?))).collect::<Result<_, _>>()?;
    let mut may_be_stored = true;
    for some in frames.chunks(FRAMES_A_WRITE) {
        may_be_stored = may_be_stored && state.jobs.is_stored(&some[0].1).await?;
        let lane = turns::lane_for(state, id, lane.clone()).await?;
        let (open, lane, range, job) = (state.lanes.lane(&lane).await?, &lane, &range, &job);
        let store = |(frame, id): (i32, JobId)| async move {
            if may_be_stored && state.jobs.is_stored(&id).await? {
                return Ok(());
            }
            let mut spec = JobSpec { id, chunks: false, after: None, ..job.spec.clone() };
            // No viewer would show all frames in one trace.
            let span = job.spec.traced().map(|range| {
                Context::new_trace()
                    .span(Service::Coordinator, format!("frame {}", lane.model), Timestamp::now())
                    .linked_to([range])
            });
            span.iter().for_each(|span| spec.follow_trace(span.own));
            let job = Job { spec, body: json(&range.job_for(frame)) };
            let _place = state.room.claim(state, job.body.len()).await?;
            let is_new = state.jobs.put_job(lane, &job).await? != Written::AlreadyThere;
            span.into_iter().filter(|_| is_new).for_each(|span| {
                span.of_job(&job.spec.id).of_model(&lane.model).with("ortyard.frame", i64::from(frame)).send()
            });
            Ok::<_, Failure>(())
        };
        let stored = try_join_all(some.iter().cloned().map(store)).await;
        state.lanes.announce(&open);
        // A cancel may have passed these by. The range may even be gone, and its id another's.
        let is_ours = state.jobs.group(id).await?.is_some_and(|(now, _)| now.sequence == job.sequence);
        if !is_ours || state.jobs.has_result(id).await? {
            return cancel_parts(state, some.iter().map(|(_, id)| id.clone()).collect()).await;
        }
        stored?;
    }
    state.jobs.put_fed(id).await
}

/// The frames that must not run, because the job before did not make them. `None` until that job has ended.
async fn held_back(state: &State, job: &StoredJob, range: &Range) -> Result<Option<HashSet<i32>>, Failure> {
    let Some(after) = &job.spec.after else { return Ok(Some(HashSet::new())) };
    let earlier = match get(state, after).await {
        Err(failure) if failure.code == Code::UnknownJob => JobResult::refusal(failure),
        result => JobResult::decode(&result?)?,
    };
    let output = earlier.output.and_then(|json| serde_json::from_str::<RangeOutput>(json.get()).ok());
    Ok(match earlier.state {
        JobState::Queued | JobState::Running => None,
        JobState::Succeeded => Some(HashSet::new()),
        _ => Some(output.map_or_else(|| range.frames.clone(), |output| output.failed_frames).0.into_iter().collect()),
    })
}
