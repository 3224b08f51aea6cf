//! Frame ranges: how their frames stand, and their results.
//!
//! The range is stored first, so its one write is the receipt. Any coordinator can then store its frames.

pub mod feed;
pub mod follow;

use std::pin::pin;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use ortyard_shared::caller::json;
use ortyard_shared::capability::image::{PathInput, WrittenFile};
use ortyard_shared::failure::quoted;
use ortyard_shared::group::part_id;
use ortyard_shared::job_store::{RESULT_TOKEN, StoredJob};
use ortyard_shared::range::{Range, RangeOutput};
use ortyard_shared::result::JobResult;
use ortyard_shared::sequence::Frames;
use ortyard_shared::{Code, Failure, JobId};

use super::unknown;
use crate::State;

const FRAMES_AT_ONCE: usize = 64;

/// The body to store for a new range with the id `id`.
pub async fn body_of(state: &State, id: &JobId, mut input: PathInput, after: Option<&JobId>) -> Result<Bytes, Failure> {
    if let Some(after) = after {
        let earlier = state.jobs.group(after).await?.and_then(|(_, body)| Range::decode(&body));
        if earlier.is_none() && !state.jobs.is_stored(after).await? {
            return Err(unknown(after));
        }
        input.frames = input.frames.or(earlier.map(|range| range.frames));
    }
    let no_frames = || Failure::invalid("the path is a pattern, and a coordinator sees no disk; give `frames`");
    part_id(id, input.frames.as_ref().ok_or_else(no_frames)?.0.len() as u32)?;
    input.check_no_output_is_an_input()?;
    let first = part_id(id, 1)?;
    if state.jobs.is_stored(&first).await? && !state.jobs.is_stored(id).await? {
        let message =
            format!("the job {} is stored, and a frame would need its id; use a new id", quoted(first.as_str()));
        return Err(Failure::new(Code::IdConflict, message));
    }
    Ok(json(&input))
}

enum Standing {
    Open,
    Succeeded {
        skipped: bool,
    },
    Failed(Failure),
    /// It was never stored, or has been deleted.
    Absent,
}

/// Of the parts with these numbers, in their order. An ended one comes with its result's place in the stream.
fn standings<'a>(
    state: &'a State,
    range: &'a JobId,
    numbers: Vec<u32>,
) -> impl Stream<Item = Result<(u32, Option<u64>, Standing), Failure>> + Send + 'a {
    let look = move |number| async move {
        let id = part_id(range, number)?;
        let Some(record) = state.jobs.record(&id, RESULT_TOKEN).await? else {
            return Ok((
                number,
                None,
                if state.jobs.is_stored(&id).await? { Standing::Open } else { Standing::Absent },
            ));
        };
        let JobResult { error, output, .. } = JobResult::decode(&record.payload)?;
        let written = output.and_then(|json| serde_json::from_str::<WrittenFile>(json.get()).ok());
        let succeeded = Standing::Succeeded { skipped: written.is_some_and(|file| file.skipped) };
        Ok((number, Some(record.sequence), error.map_or(succeeded, Standing::Failed)))
    };
    stream::iter(numbers).map(look).buffered(FRAMES_AT_ONCE)
}

/// Why a frame has no job, in a range that ran to its end.
fn why_absent(job: &StoredJob) -> Failure {
    match &job.spec.after {
        Some(after) => Failure::new(
            Code::AfterFailed,
            format!(
                "the job {} did not make this frame; retry that job, and then this one with --after the new id",
                quoted(after.as_str())
            ),
        ),
        None => Failure::new(Code::UnknownJob, "the frame's job has been deleted"),
    }
}

/// `None` while a frame is open. With the output comes the failure of the first frame that failed.
async fn tally(
    state: &State,
    job: &StoredJob,
    range: &Range,
) -> Result<Option<(RangeOutput, Option<Failure>)>, Failure> {
    let (total, mut failed, mut skipped, mut first_failure) = (range.frames.0.len(), Vec::new(), 0, None);
    // Frames finish nearly in order, so most looks need only the last.
    for numbers in [vec![total as u32], (1..total as u32).rev().collect()] {
        let mut standings = pin!(standings(state, &job.spec.id, numbers));
        while let Some((number, _, standing)) = standings.try_next().await? {
            first_failure = Some(match standing {
                Standing::Open => return Ok(None),
                Standing::Succeeded { skipped: is_skipped } => {
                    skipped += usize::from(is_skipped);
                    continue;
                }
                Standing::Failed(failure) => failure,
                Standing::Absent => why_absent(job),
            });
            failed.push(range.frames.0[number as usize - 1]);
        }
    }
    failed.sort();
    let (frames, succeeded) = (range.frames.clone(), total - failed.len());
    let output = RangeOutput { frames, total, succeeded, skipped, failed: failed.len(), failed_frames: Frames(failed) };
    Ok(Some((output, first_failure)))
}

/// The range's output and failure, once all its frames have ended.
pub async fn outcome(
    state: &State,
    job: &StoredJob,
    range: &Range,
) -> Result<Option<(Bytes, Option<Failure>)>, Failure> {
    if !state.jobs.is_fed(&job.spec.id).await? {
        state.feeder.want(&job.spec.id);
        return Ok(None);
    }
    let Some((output, first)) = tally(state, job, range).await? else { return Ok(None) };
    let failure = first.map(|first| {
        let (RangeOutput { failed, total, .. }, frames) = (&output, quoted(&output.failed_frames.to_string()));
        let advice = "`job get --failed` lists them and `job retry` repeats only those";
        Failure::new(
            Code::PartsFailed,
            format!("{failed} of {total} frames failed, {frames}; {advice}. The first: {first}"),
        )
    });
    Ok(Some((json(&output), failure)))
}

/// The body of a range of the frames that did not succeed.
pub async fn redo(state: &State, job: &StoredJob, range: Range) -> Result<Bytes, Failure> {
    let open = || Failure::new(Code::NotFinished, "some of the frames are still being ended; try again soon");
    match tally(state, job, &range).await?.ok_or_else(open)? {
        (RangeOutput { failed: 0, .. }, _) => {
            Err(Failure::invalid("every frame succeeded, so there is none to repeat"))
        }
        (RangeOutput { failed_frames, .. }, _) => Ok(json(&range.narrowed_to(failed_frames))),
    }
}
