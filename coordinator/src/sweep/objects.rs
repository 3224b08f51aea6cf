//! Removes the large inputs and outputs that no stored job refers to.

use std::collections::HashSet;
use std::time::Duration;

use ortyard_shared::Failure;
use ortyard_shared::blobs::{Bucket, age_of};
use ortyard_shared::job_store::decode_spec;
use ortyard_shared::lane::Way;

use super::LONGEST_GRACE;
use crate::State;
use crate::scan::{EVERYTHING, Scan, stored_at};

/// One that has been written again within `least_age` stays.
///
/// An object may be the input of any number of jobs: retries, and jobs that go on from an output.
pub async fn remove_unless_inputs(
    state: &State,
    mut objects: HashSet<String>,
    least_age: Duration,
) -> Result<(), Failure> {
    if objects.is_empty() {
        return Ok(());
    }
    let mut scan = Scan::open(&state.farm, &state.farm.names.queue_stream(Way::Submit), ">", EVERYTHING).await?;
    while !objects.is_empty()
        && let Some(page) = scan.next_page().await?
    {
        for job in page {
            if let Some(blob) = decode_spec(&job.headers)?.blob {
                objects.remove(&blob.name);
            }
        }
    }
    for name in objects {
        state.blobs().delete_if_older(&name, least_age).await?;
    }
    Ok(())
}

/// Finds what no removal of a job has named: callers' own objects, outputs of `run`, and large chunks.
pub async fn remove_old(state: &State) -> Result<(), Failure> {
    let records = state.farm.stream_state(&state.farm.names.results_stream()).await?;
    let oldest_record = (records.messages > 0).then(|| stored_at(records.first_timestamp).elapsed());
    // An output is stored before its record, and a worker may hold the record back through an outage.
    let needed_for = oldest_record.map_or(Duration::ZERO, |age| age + LONGEST_GRACE);
    let keep_for = state.sweeper.retention.keep_for.max(needed_for);
    let objects = state.blobs().list().await?.into_iter();
    let old = objects.filter(|object| age_of(object) > keep_for);
    remove_unless_inputs(state, old.map(|object| object.name).collect(), keep_for).await?;
    remove_half_written(state, &state.blobs()).await
}

/// An upload that was cut off leaves its chunks, and no object.
pub async fn remove_half_written(state: &State, bucket: &Bucket) -> Result<(), Failure> {
    let (farm, stream) = (&state.farm, bucket.stream());
    let written = farm.subjects(&stream, &bucket.chunks_subject("*")).await?;
    let whole: HashSet<String> =
        bucket.list().await?.iter().map(|object| bucket.chunks_subject(&object.nuid)).collect();
    for subject in written.iter().filter(|subject| !whole.contains(*subject)) {
        let newest = farm.last_message(&stream, subject).await?;
        if let Some(chunk) = newest.filter(|chunk| stored_at(chunk.time).elapsed() > LONGEST_GRACE) {
            farm.purge(&stream, subject, chunk.sequence).await?;
        }
    }
    Ok(())
}
