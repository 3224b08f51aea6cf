//! A range's chunks: the results of its frames, in the order in which they were stored. That order
//! is the same for every coordinator, so the chunks need no records of their own.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use ortyard_shared::Failure;
use ortyard_shared::caller::Caller;
use ortyard_shared::group::{part_id, part_of};
use ortyard_shared::job_store::{RESULT_TOKEN, StoredJob};
use ortyard_shared::range::Range;
use ortyard_shared::result::JobResult;
use tokio::time::Instant;

use super::{standings, why_absent};
use crate::State;
use crate::runs::stopping;
use crate::scan::Scan;
use crate::submitted::{cancel_parts, get, result_by_now};

const LOOK_EVERY: Duration = Duration::from_secs(1);

struct Follower<'a> {
    state: &'a State,
    caller: &'a Caller<'a>,
    job: &'a StoredJob,
    range: &'a Range,
    /// The numbers of the parts that have had no chunk.
    unsent: BTreeSet<u32>,
    /// The caller has the chunks up to this one.
    after: u32,
}

/// Returns the range's result, or its state at `give_up`.
pub async fn follow(
    state: &State,
    caller: &Caller<'_>,
    (job, body, range): (&StoredJob, &Bytes, &Range),
    after: u32,
    give_up: Instant,
) -> Result<Bytes, Failure> {
    let unsent = (1..=range.frames.0.len() as u32).collect();
    let (mut follower, mut news) = (Follower { state, caller, job, range, unsent, after }, None);
    let mut next_look = Instant::now();
    loop {
        if Instant::now() >= next_look || follower.unsent.is_empty() {
            next_look = Instant::now() + LOOK_EVERY;
            if let Some(result) = result_by_now(state, job, body).await? {
                return follower.finish(&result).await.map(|()| result);
            }
        }
        let scan = match &mut news {
            Some(scan) => scan,
            None => news.insert(follower.catch_up().await?),
        };
        if Instant::now() >= give_up {
            let now = get(state, &job.spec.id).await?;
            if JobResult::decode(&now)?.state.is_final() {
                follower.finish(&now).await?;
            }
            return Ok(now);
        }
        let page = state.draining.run_until_cancelled(scan.news(LOOK_EVERY)).await.ok_or_else(stopping)?;
        let Ok(page) = page else {
            news = None;
            continue;
        };
        for id in page.iter().filter_map(|entry| entry.record_of(&state.farm.names)) {
            match part_of(&id) {
                Some((range, number)) if range == job.spec.id => follower.send(number, None).await?,
                _ if id == job.spec.id => next_look = Instant::now(),
                _ => {}
            }
        }
    }
}

impl Follower<'_> {
    /// Sends what has ended, and returns a scan of all later results.
    async fn catch_up(&mut self) -> Result<Scan, Failure> {
        let (farm, names) = (&self.state.farm, &self.state.farm.names);
        let newest = farm.stream_state(&names.results_stream()).await?.last_sequence;
        self.send_up_to(newest).await?;
        Scan::open(farm, &names.results_stream(), &names.results(format!("*.{RESULT_TOKEN}")), newest + 1..=u64::MAX)
            .await
    }

    async fn send_up_to(&mut self, newest: u64) -> Result<(), Failure> {
        let ended = standings(self.state, &self.job.spec.id, self.unsent.iter().copied().collect());
        let places = ended.map_ok(|(number, sequence, _)| (sequence, number));
        for (sequence, number) in places.try_collect::<BTreeSet<_>>().await? {
            if sequence.is_some_and(|sequence| sequence <= newest) {
                self.send(number, None).await?;
            }
        }
        Ok(())
    }

    /// A frame that was never stored shares the end of a range that was cut short.
    async fn finish(&mut self, result: &[u8]) -> Result<(), Failure> {
        let JobResult { error, output, .. } = JobResult::decode(result)?;
        if output.is_none() {
            // Until a stored frame has its result, it may still succeed.
            let parts = self.unsent.iter().map(|number| part_id(&self.job.spec.id, *number));
            cancel_parts(self.state, parts.collect::<Result<_, _>>()?).await?;
        }
        self.send_up_to(u64::MAX).await?;

        let why = error.filter(|_| output.is_none()).unwrap_or_else(|| why_absent(self.job));
        while let Some(&number) = self.unsent.first() {
            self.send(number, Some(&why)).await?;
        }
        Ok(())
    }

    async fn send(&mut self, number: u32, why: Option<&Failure>) -> Result<(), Failure> {
        let is_new = self.unsent.remove(&number);
        let seq = (self.range.frames.0.len() - self.unsent.len()) as u32;
        if !is_new || seq <= self.after {
            return Ok(());
        }
        let id = part_id(&self.job.spec.id, number)?;
        let stored = if why.is_none() { self.state.jobs.result(&id).await? } else { None };
        let result = stored.unwrap_or_else(|| {
            let why = why.cloned().unwrap_or_else(|| why_absent(self.job));
            let ended = JobResult::ended(&self.job.lane, &self.job.spec, Default::default(), Some(why));
            JobResult { id: Some(id), ..ended }.encode()
        });
        let start = format!(r#"{{"frame":{},"#, self.range.frames.0[number as usize - 1]);
        self.caller.chunk(seq, [start.as_bytes(), &result[1..]].concat().into()).await;
        Ok(())
    }
}
