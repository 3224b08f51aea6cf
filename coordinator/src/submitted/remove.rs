//! `job.delete`

use bytes::Bytes;
use ortyard_shared::job_store::RESULT_TOKEN;
use ortyard_shared::lane::Way;
use ortyard_shared::limits::RESULT_NOTICED;
use ortyard_shared::result::JobResult;
use ortyard_shared::{Failure, JobId};

use super::{finished, groups, unknown};
use crate::State;
use crate::scan::stored_at;

pub async fn delete(state: &State, id: &JobId) -> Result<Bytes, Failure> {
    let result = finished(state, id, "deleted").await?;
    if let Some((group, body)) = state.jobs.group(id).await? {
        let delete_part = async |part: JobId| delete_one(state, &part, finished(state, &part, "deleted").await?).await;
        groups::for_each_part(groups::unshared_parts(state, &group, &body).await?, delete_part).await?;
    }
    delete_one(state, id, result).await
}

async fn delete_one(state: &State, id: &JobId, result: JobResult) -> Result<Bytes, Failure> {
    let record = state.jobs.record(id, RESULT_TOKEN).await?.ok_or_else(|| unknown(id))?;
    if result.worker.is_none() && result.error.is_some() {
        tokio::time::sleep(RESULT_NOTICED.saturating_sub(stored_at(record.time).elapsed())).await;
    }
    // Read while the job still holds its id, so that no record of a successor is among them.
    let newest = state.jobs.record(id, ">").await?.map_or(record.sequence, |newest| newest.sequence);
    let is_same = state.jobs.record(id, RESULT_TOKEN).await?.is_some_and(|now| now.sequence == record.sequence);
    if is_same {
        let summary = state.jobs.summary(id, &record.headers).await?;
        if let Some(summary) = &summary {
            state.farm.delete_message(&state.farm.names.queue_stream(Way::Submit), summary.sequence).await?;
        }
        remove_records(state, id, newest).await?;
        state.sweeper.release(summary.into_iter().flat_map(|summary| summary.blobs));
    }
    Ok(JobResult::state(id.clone(), result.state).encode())
}

/// Removes a job's result, chunks and attempts, up to the sequence `last`.
pub async fn remove_records(state: &State, id: &JobId, last: u64) -> Result<(), Failure> {
    let names = &state.farm.names;
    state.farm.purge(&names.results_stream(), &names.results(format!("{id}.>")), last).await
}
