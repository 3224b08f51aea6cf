//! Removes the jobs that finished longest ago, and then their records.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use futures_util::future::try_join_all;
use ortyard_shared::group::group_of;
use ortyard_shared::job_store::RESULT_TOKEN;
use ortyard_shared::lane::Way;
use ortyard_shared::limits::RESULT_NOTICED;
use ortyard_shared::{Failure, JobId};

use super::Retention;
use crate::State;
use crate::scan::{EVERYTHING, Entry, Scan, stored_at};

const JOBS_AT_ONCE: usize = 20_000;
const REQUESTS_AT_ONCE: usize = 64;
/// A purge with a filter has the server read every block that the filter matches. Any purge of jobs
/// makes those that are due to be delivered again wait another lease.
const WORTH_A_PURGE: usize = 1000;

/// Returns whether more are due.
pub async fn remove_old_jobs(state: &State) -> Result<bool, Failure> {
    let (farm, names, Retention { keep_for, keep_jobs }) = (&state.farm, &state.farm.names, state.sweeper.retention);
    let (jobs_stream, results_stream) = (names.queue_stream(Way::Submit), names.results_stream());
    let records = farm.stream_state(&results_stream).await?;
    if records.messages == 0
        || (records.messages <= keep_jobs && stored_at(records.first_timestamp).elapsed() < keep_for)
    {
        return Ok(false);
    }
    let (results, mut taken) = (names.results(format!("*.{RESULT_TOKEN}")), 0);
    let is_due = |result: &Entry| {
        taken += 1;
        let age = result.stored.elapsed();
        taken <= JOBS_AT_ONCE && age > RESULT_NOTICED && (age > keep_for || result.later >= keep_jobs)
    };
    let mut due = Scan::open(farm, &results_stream, &results, EVERYTHING).await?.take_while(is_due).await?;
    due.truncate(before_a_needed_part(state, &due).await?);
    let Some(last) = due.last().map(|result| result.sequence) else { return Ok(false) };

    let (mut ids, mut lanes, mut blobs) = (HashSet::new(), HashMap::<String, BTreeSet<u64>>::new(), Vec::new());
    for (id, result) in due.iter().filter_map(|result| Some((result.record_of(names)?, result))) {
        if let Some(summary) = state.jobs.summary(&id, &result.headers).await? {
            lanes.entry(summary.lane).or_default().insert(summary.sequence);
            blobs.extend(summary.blobs);
        }
        ids.insert(id);
    }
    remove_jobs(state, &jobs_stream, lanes).await?;
    remove_records(state, &results_stream, &results, &ids, last).await?;
    state.sweeper.release(blobs);
    tracing::debug!(jobs = due.len(), "removed old jobs");
    Ok(due.len() == JOBS_AT_ONCE)
}

/// A part stays while its group has no result, and ages from that result. Later jobs wait for it.
async fn before_a_needed_part(state: &State, due: &[Entry]) -> Result<usize, Failure> {
    let (Retention { keep_for, keep_jobs }, mut groups) = (state.sweeper.retention, HashMap::new());
    for (index, result) in due.iter().enumerate() {
        let Some(group) = result.record_of(&state.farm.names).and_then(|id| group_of(&id)) else { continue };
        if !groups.contains_key(&group) {
            let ended = state.jobs.record(&group, RESULT_TOKEN).await?.map(|result| stored_at(result.time));
            groups.insert(group.clone(), (state.jobs.is_stored(&group).await?, ended));
        }
        let (is_stored, ended) = groups[&group];
        if is_stored && ended.is_none_or(|ended| ended.elapsed() < keep_for && result.later < keep_jobs) {
            return Ok(index);
        }
    }
    Ok(due.len())
}

/// Jobs finish nearly in order, so most go in one purge of the stream's front, or of their lane's.
async fn remove_jobs(state: &State, stream: &str, lanes: HashMap<String, BTreeSet<u64>>) -> Result<(), Failure> {
    let purge_front = async |filter: &str, due: &BTreeSet<u64>| {
        if due.len() < WORTH_A_PURGE {
            return Ok(0);
        }
        let scan = Scan::open(&state.farm, stream, filter, EVERYTHING).await?;
        let front = scan.take_while(|job| due.contains(&job.sequence)).await?;
        let Some(last) = front.last().map(|job| job.sequence) else { return Ok(0) };
        state.farm.purge(stream, filter, last).await.map(|()| last)
    };
    let purged = purge_front(">", &lanes.values().flatten().copied().collect()).await?;
    for (lane, mut due) in lanes {
        due = due.split_off(&(purged + 1));
        due = due.split_off(&(purge_front(&lane, &due).await? + 1));
        delete_each(state, stream, due.into_iter().collect()).await?;
    }
    Ok(())
}

/// Removes all up to `last`, but for the chunks and attempts of jobs that are still stored.
async fn remove_records(
    state: &State,
    stream: &str,
    results: &str,
    removed: &HashSet<JobId>,
    last: u64,
) -> Result<(), Failure> {
    let (farm, names) = (&state.farm, &state.farm.names);
    let (mut scan, mut is_stored) = (Scan::open(farm, stream, ">", 1..=last).await?, HashMap::new());
    // Whether each is a result, from the first record that must stay.
    let (mut first_kept, mut behind_it) = (None, BTreeMap::new());
    while let Some(page) = scan.next_page().await? {
        for (id, record) in page.iter().filter_map(|record| Some((record.record_of(names)?, record))) {
            if !removed.contains(&id) && !is_stored.contains_key(&id) {
                is_stored.insert(id.clone(), state.jobs.is_stored(&id).await?);
            }
            if is_stored.get(&id) == Some(&true) {
                first_kept.get_or_insert(record.sequence);
            } else if first_kept.is_some() {
                behind_it.insert(record.sequence, record.subject.ends_with(RESULT_TOKEN));
            }
        }
    }
    farm.purge(stream, ">", first_kept.map_or(last, |kept| kept - 1)).await?;
    let purges_results = behind_it.len() >= WORTH_A_PURGE;
    behind_it.retain(|_, is_result| !(purges_results && *is_result));
    delete_each(state, stream, behind_it.into_keys().collect()).await?;
    if purges_results {
        farm.purge(stream, results, last).await?;
    }
    Ok(())
}

async fn delete_each(state: &State, stream: &str, sequences: Vec<u64>) -> Result<(), Failure> {
    for some in sequences.chunks(REQUESTS_AT_ONCE) {
        try_join_all(some.iter().map(|&sequence| state.farm.delete_message(stream, sequence))).await?;
    }
    Ok(())
}
