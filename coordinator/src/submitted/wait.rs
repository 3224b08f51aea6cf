//! `job.wait`

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::caller::Caller;
use ortyard_shared::job_store::{JobStore, RESULT_TOKEN, StoredJob};

use ortyard_shared::options::{Options, Switch};
use ortyard_shared::range::Range;
use ortyard_shared::result::JobResult;
use ortyard_shared::{Failure, JobId};
use tokio::time::{Instant, sleep_until};

use super::ranges::follow::follow;
use super::{find, get, result_by_now};
use crate::State;
use crate::runs::stopping;

/// A quick job's result comes before this, and its waiter never reads the job itself.
const FIRST_LOOK: Duration = Duration::from_millis(100);
/// News of a result can be lost with a connection, so waiters also read the store, ever less often.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A waiter cannot tell that its caller has gone, so without `Ortyard-Wait` it gives up after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

pub async fn wait(state: &State, caller: &Caller<'_>, id: &JobId, options: &Options) -> Result<Bytes, Failure> {
    caller.with_heartbeats(options.heartbeat == Some(Switch::On), until_ended(state, caller, id, options)).await
}

async fn until_ended(state: &State, caller: &Caller<'_>, id: &JobId, options: &Options) -> Result<Bytes, Failure> {
    let began = Instant::now();
    let give_up = began + options.wait.map_or(LONGEST_WAIT, |span| span.0);
    let mut sent_chunks = (options.stream == Some(Switch::On)).then(|| options.after.unwrap_or(0));
    if let Some(after) = sent_chunks
        && let Some((job, body)) = state.jobs.group(id).await?
        && let Some(range) = Range::decode(&body)
    {
        return Box::pin(follow(state, caller, (&job, &body, &range), after, give_up)).await;
    }
    let _waiter = state.early_watches.count_waiter();
    let (mut news, mut result) = match state.early_watches.take(id).filter(|_| sent_chunks.is_none()) {
        Some(news) => (news, None),
        None => {
            // A wildcard has a server search its whole cache of subjects.
            let news = state.jobs.watch(id, if sent_chunks.is_some() { ">" } else { RESULT_TOKEN }).await?;
            // Subscribing before reading leaves no gap for the result to fall in.
            (news, state.jobs.result(id).await?)
        }
    };
    let (mut job, mut next_look) = (None, began + FIRST_LOOK);
    loop {
        // Chunks are stored before the result, so with a result in hand this finds them all.
        while let Some(sent) = &mut sent_chunks
            && let Some(chunk) = state.jobs.chunk(id, sent.saturating_add(1)).await?
        {
            *sent += 1;
            caller.chunk(*sent, chunk).await;
        }
        match result {
            Some(result) => {
                if let Some(sent) = sent_chunks
                    && let JobResult { cached: Some(true), output: Some(output), .. } = JobResult::decode(&result)?
                {
                    caller.chunks_of(output.get().as_bytes(), sent).await;
                }
                return Ok(result);
            }
            None if Instant::now() >= give_up => return get(state, id).await,
            None => {}
        }
        result = tokio::select! {
            Some(message) = news.next() => JobStore::result_in(message),
            () = state.draining.cancelled() => return Err(stopping()),
            () = sleep_until(next_look.min(give_up)) => {
                let found;
                (found, next_look) = Box::pin(look(state, id, &mut job, began)).await?;
                found
            }
        };
    }
}

/// Returns the result, if there is one by now, and when to look again.
async fn look(
    state: &State,
    id: &JobId,
    known: &mut Option<(StoredJob, Bytes)>,
    began: Instant,
) -> Result<(Option<Bytes>, Instant), Failure> {
    let (job, body) = match known {
        Some(known) => known,
        None => {
            let (job, body) = find(state, id).await?;
            // Only a group's body is needed, and another's may be large.
            let body = if job.lane.is_of_groups() { body } else { Bytes::new() };
            known.insert((job, body))
        }
    };
    // Nobody announces that the last part of a group has ended.
    let shortest = if job.lane.is_of_groups() { FIRST_LOOK } else { SHORTEST_PAUSE };
    let pause = (began.elapsed() / 4).clamp(shortest, LONGEST_PAUSE).min(job.spec.time_left());
    let next_look = Instant::now() + pause.max(FIRST_LOOK);
    match result_by_now(state, job, body).await {
        // While NATS restarts, the caller is better served by more waiting than by an error.
        Err(fault) if fault.retryable => Ok((None, next_look)),
        found => Ok((found?, next_look)),
    }
}
