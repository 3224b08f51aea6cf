//! Groups. Their parts are ordinary jobs. The caller submits them before the group itself, unless it is a range.
//!
//! A group is stored like a job, so it has a deadline and one result, and is listed and removed like
//! one. No worker pulls it: any coordinator that finds all its parts finished writes its result.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use ortyard_shared::caller::json;
use ortyard_shared::failure::quoted;
use ortyard_shared::group::{PartRange, Parts, part_id};
use ortyard_shared::job_store::{RESULT_TOKEN, StoredJob};
use ortyard_shared::lane::Way;
use ortyard_shared::limits::MAX_PARTS;
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::range::Range;
use ortyard_shared::result::{JobResult, State as JobState};
use ortyard_shared::{Code, Failure, JobId};

use super::ranges;
use crate::State;
use crate::scan::{EVERYTHING, Scan, stored_at};

const PARTS_AT_ONCE: usize = 64;
/// The streams of jobs and of results may be led by different servers.
const CLOCKS_DIFFER: Duration = Duration::from_secs(2);

/// The body of a new group.
pub async fn parts_of(state: &State, id: Option<&JobId>, count: u32, body: &[u8]) -> Result<Parts, Failure> {
    let Some(id) = id.filter(|_| body.is_empty() && (1..=MAX_PARTS).contains(&count)) else {
        return Err(Failure::invalid(format!("a group has an Ortyard-Id, 1 to {MAX_PARTS} parts, and an empty body")));
    };
    let (names, [first, last]) = (&state.farm.names, [part_id(id, 1)?, part_id(id, count)?]);
    let missing = |part: &JobId| {
        Failure::invalid(format!("there is no job {}; submit a group's parts first", quoted(part.as_str())))
    };
    let stored = state.farm.last_message(&names.queue_stream(Way::Submit), &names.any_job(&first)).await?;
    let since_us = stored_at(stored.ok_or_else(|| missing(&first))?.time);
    if !state.jobs.is_stored(&last).await? {
        return Err(missing(&last));
    }
    Ok(Parts { parts: vec![PartRange { group: id.clone(), first: 1, last: count }], since_us })
}

/// How each part has ended, or `None` while one has not. A part that has been removed has failed.
async fn endings(state: &State, parts: &Parts, ids: &[JobId]) -> Result<Option<Vec<JobState>>, Failure> {
    let is_open =
        async |id: &JobId| Ok::<_, Failure>(!state.jobs.has_result(id).await? && state.jobs.is_stored(id).await?);
    // Parts finish nearly in order, so this spares most looks the reading of all results.
    if is_open(&ids[ids.len() - 1]).await? {
        return Ok(None);
    }
    let (names, wanted, mut ended) = (&state.farm.names, HashSet::<&JobId>::from_iter(ids), HashMap::new());
    let (stream, results) = (names.results_stream(), names.results(format!("*.{RESULT_TOKEN}")));
    let mut scan = Scan::since(&state.farm, &stream, &results, parts.since_us.minus(CLOCKS_DIFFER)).await?;
    while ended.len() < ids.len()
        && let Some(page) = scan.next_page().await?
    {
        for result in page {
            if let Some(id) = result.record_of(names).filter(|id| wanted.contains(id)) {
                ended.extend(state.jobs.summary(&id, &result.headers).await?.map(|summary| (id, summary.state)));
            }
        }
    }
    let mut states = Vec::with_capacity(ids.len());
    for id in ids {
        states.push(match ended.get(id) {
            Some(ending) => *ending,
            None if is_open(id).await? => return Ok(None),
            None => state
                .jobs
                .result(id)
                .await?
                .map_or(Ok(JobState::Failed), |result| JobResult::decode(&result).map(|result| result.state))?,
        });
    }
    Ok(Some(states))
}

/// Writes the group's result if its parts have all ended.
pub async fn conclude(state: &State, group: &StoredJob, body: &Bytes) -> Result<(), Failure> {
    let ended = match Range::decode(body) {
        Some(range) => ranges::outcome(state, group, &range).await?,
        None => outcome(state, body).await?,
    };
    let Some((output, failure)) = ended else { return Ok(()) };
    let result =
        JobResult { attempts: None, ..JobResult::ended(&group.lane, &group.spec, Default::default(), failure) };
    state.jobs.put_result(group, &result, result.encode_with_output(&output), None).await?;
    state.sweeper.job_ended();
    Ok(())
}

async fn outcome(state: &State, body: &Bytes) -> Result<Option<(Bytes, Option<Failure>)>, Failure> {
    let parts = Parts::decode(body)?;
    let ids = parts.ids()?;
    let Some(endings) = endings(state, &parts, &ids).await? else { return Ok(None) };
    let failed: Vec<&JobId> =
        ids.iter().zip(endings).filter(|(_, ending)| *ending != JobState::Succeeded).map(|(id, _)| id).collect();
    let failure = failed.first().map(|first| {
        let (failed, all, first) = (failed.len(), ids.len(), quoted(first.as_str()));
        Failure::new(
            Code::PartsFailed,
            format!("{failed} of {all} parts did not succeed, first {first}; `job retry` repeats only those"),
        )
    });
    Ok(Some((body.clone(), failure)))
}

pub async fn has_begun(state: &State, group: &StoredJob, body: &[u8]) -> Result<bool, Failure> {
    let first = part_id(&Parts::of(&group.spec, body)?.parts[0].group, 1)?;
    // A range's first frame may have been held back.
    Ok(state.jobs.has_record(&first, ">").await?
        || (state.jobs.is_fed(&group.spec.id).await? && !state.jobs.is_stored(&first).await?))
}

/// The parts that were submitted for this group, and not kept from an earlier one.
pub fn own_parts(group: &StoredJob, body: &[u8]) -> Result<Vec<JobId>, Failure> {
    let mut parts = Parts::of(&group.spec, body)?;
    parts.parts.retain(|range| range.group == group.spec.id);
    parts.ids()
}

/// The parts of this group that no other stored group has. Only a retry shares any.
pub async fn unshared_parts(state: &State, group: &StoredJob, body: &[u8]) -> Result<Vec<JobId>, Failure> {
    let (names, id, parts) = (&state.farm.names, &group.spec.id, Parts::of(&group.spec, body)?);
    let mut others: HashSet<JobId> = parts.parts.iter().map(|range| range.group.clone()).collect();
    let mut groups = Scan::open(&state.farm, &names.queue_stream(Way::Submit), &names.groups(), EVERYTHING).await?;
    while let Some(page) = groups.next_page().await? {
        others.extend(
            page.iter()
                .filter_map(|entry| entry.job(names))
                .filter(|group| group.spec.is_retry)
                .map(|group| group.spec.id),
        );
    }
    let mut unshared: HashSet<JobId> = parts.ids()?.into_iter().collect();
    for other in others.iter().filter(|other| *other != id) {
        if let Some((other, body)) = state.jobs.group(other).await? {
            Parts::of(&other.spec, &body)?.ids()?.iter().for_each(|part| _ = unshared.remove(part));
        }
    }
    Ok(unshared.into_iter().collect())
}

/// A part that is gone is passed over.
pub async fn for_each_part<Done: Future<Output = Result<Bytes, Failure>>>(
    parts: Vec<JobId>,
    act: impl Fn(JobId) -> Done,
) -> Result<(), Failure> {
    let unless_gone = async |part| match act(part).await {
        Err(failure) if failure.code != Code::UnknownJob => Err(failure),
        _ => Ok(()),
    };
    stream::iter(parts).map(Ok).try_for_each_concurrent(PARTS_AT_ONCE, unless_gone).await
}

/// Submits again the parts that did not succeed, on the version of the model that the others ran on,
/// and returns the body of the group `new`.
pub async fn redo(state: &State, old: &StoredJob, body: &[u8], new: &JobId, given: &Options) -> Result<Bytes, Failure> {
    let before = Parts::decode(body)?;
    let still_running =
        || Failure::new(Code::NotFinished, "some of the group's parts are still being cancelled; try again soon");
    let ids = before.ids()?;
    let endings = endings(state, &before, &ids).await?.ok_or_else(still_running)?;
    let (mut after, mut again) = (Parts { parts: Vec::new(), since_us: before.since_us }, Vec::new());
    let numbers = before.parts.iter().flat_map(|range| (range.first..=range.last).map(|number| (&range.group, number)));
    for (((group, number), id), ending) in numbers.zip(ids).zip(endings) {
        after.push(if ending == JobState::Succeeded { group } else { new }, number);
        if ending != JobState::Succeeded {
            again.push((id, part_id(new, number)?));
        }
    }
    let retry = async |(part, id): (JobId, JobId)| {
        let pinned = Options {
            id: Some(id),
            digest: Some(old.lane.digest.clone()),
            superseded: Some(Switch::On),
            ..given.clone()
        };
        let (job, body) = super::find(state, &part).await?;
        super::submit::resubmit(state, job, body, pinned).await.map(drop)
    };
    stream::iter(again).map(Ok).try_for_each_concurrent(PARTS_AT_ONCE, retry).await?;
    Ok(json(&after))
}
