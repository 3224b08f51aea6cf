//! `job.list`: jobs without a result, newest first, and then finished jobs, latest first.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::failure::quoted;
use ortyard_shared::group::group_of;
use ortyard_shared::job_store::{RESULT_TOKEN, StoredJob};
use ortyard_shared::lane::{Lane, Way};
use ortyard_shared::limits::MAX_LISTED_JOBS;
use ortyard_shared::listing::{JobPage, JobQuery, ListedJob};
use ortyard_shared::result::State as JobState;
use ortyard_shared::{Failure, JobId};

use super::{end_if_overdue, unfinished};
use crate::State;
use crate::scan::{Entry, Scan};

const DEFAULT_LIMIT: usize = 100;
/// A search among many jobs is answered in parts, each well within a usual timeout.
const TIME_A_PAGE: Duration = Duration::from_millis(500);
/// A stream is read only forwards, so it is gone through backwards in windows of sequences.
const WINDOWS: RangeInclusive<u64> = 256..=16_384;
const LOOKUPS_AT_ONCE: usize = 128;

/// The part of the list, and the highest sequence in it that is still to be read.
#[derive(Clone, Copy)]
enum Cursor {
    Unfinished(u64),
    Finished(u64),
}

impl Cursor {
    fn parse(text: &str) -> Result<Self, Failure> {
        match text.split_at_checked(1).map(|(part, sequence)| (part, sequence.parse())) {
            Some(("u", Ok(sequence))) => Ok(Self::Unfinished(sequence)),
            Some(("f", Ok(sequence))) => Ok(Self::Finished(sequence)),
            _ => Err(Failure::invalid(format!("{} is not the `next` of a page of jobs", quoted(text)))),
        }
    }

    fn text(self) -> String {
        match self {
            Self::Unfinished(sequence) => format!("u{sequence}"),
            Self::Finished(sequence) => format!("f{sequence}"),
        }
    }
}

struct Search<'a> {
    state: &'a State,
    query: JobQuery,
    limit: usize,
    began: Instant,
    jobs: Vec<ListedJob>,
}

pub async fn list(state: &State, body: &[u8]) -> Result<JobPage, Failure> {
    let body = if body.trim_ascii().is_empty() { b"{}" } else { body };
    let query: JobQuery =
        serde_json::from_slice(body).map_err(|error| Failure::invalid(format!("the query cannot be read: {error}")))?;
    let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LISTED_JOBS).contains(&limit) {
        return Err(Failure::invalid(format!("a page holds 1 to {MAX_LISTED_JOBS} jobs; use `after` for more")));
    }
    let mut next = Some(query.after.as_deref().map_or(Ok(Cursor::Unfinished(u64::MAX)), Cursor::parse)?);
    let mut search = Search { state, query, limit, began: Instant::now(), jobs: Vec::new() };
    if let Some(Cursor::Unfinished(from)) = next {
        next = Some(search.unfinished(from).await?.map_or(Cursor::Finished(u64::MAX), Cursor::Unfinished));
    }
    if let Some(Cursor::Finished(from)) = next {
        next = search.finished(from).await?.map(Cursor::Finished);
    }
    Ok(JobPage { jobs: search.jobs, next: next.map(Cursor::text) })
}

impl Search<'_> {
    async fn unfinished(&mut self, from: u64) -> Result<Option<u64>, Failure> {
        let (state, query, names) = (self.state, self.query.clone(), &self.state.farm.names);
        if query.state.is_some_and(JobState::is_final) || query.code.is_some() {
            return Ok(None);
        }
        let lanes = state.lanes.with_work(Way::Submit).await?;
        let lanes: HashMap<Lane, _> = lanes.into_iter().filter(|(lane, _)| query.takes_lane(lane)).collect();
        let Some(settled) = lanes.values().map(|info| info.ack_floor.stream_sequence).min() else { return Ok(None) };
        let stream = names.queue_stream(Way::Submit);
        let stored = state.farm.stream_state(&stream).await?;
        let last = match query.state {
            Some(JobState::Running) if !lanes.keys().any(Lane::is_of_groups) => {
                lanes.values().map(|info| info.delivered.stream_sequence).max().unwrap_or(0)
            }
            _ => stored.last_sequence,
        };
        let describe = async |entry: Entry| {
            let Some(job) = entry.job(names).filter(|job| query.parts || group_of(&job.spec.id).is_none()) else {
                return Ok(None);
            };
            let Some(info) = lanes.get(&job.lane).filter(|info| job.sequence > info.ack_floor.stream_sequence) else {
                return Ok(None);
            };
            if end_if_overdue(state, &job).await? {
                return Ok(None);
            }
            let is_delivered = job.sequence <= info.delivered.stream_sequence || job.lane.is_of_groups();
            let job_state = if is_delivered { unfinished(state, &job).await? } else { JobState::Queued };
            let StoredJob { lane, spec, .. } = job;
            Ok(Some(listed(spec.id, lane, job_state, spec.admitted_us)))
        };
        let sequences = stored.first_sequence.max(settled + 1)..=last.min(from);
        self.backwards(&stream, &names.queue_subjects(Way::Submit), sequences, describe).await
    }

    async fn finished(&mut self, from: u64) -> Result<Option<u64>, Failure> {
        let (state, query, names) = (self.state, self.query.clone(), &self.state.farm.names);
        if query.state.is_some_and(|state| !state.is_final()) {
            return Ok(None);
        }
        let describe = async |entry: Entry| {
            let Some(id) = entry.record_of(names) else { return Ok(None) };
            let Some(summary) = state.jobs.summary(&id, &entry.headers).await? else { return Ok(None) };
            Ok(Lane::from_subject(names, &summary.lane).filter(|lane| query.takes_lane(lane)).map(|lane| ListedJob {
                code: summary.code,
                finished_us: Some(entry.stored),
                ..listed(id, lane, summary.state, summary.admitted_us)
            }))
        };
        let stream = names.results_stream();
        let stored = state.farm.stream_state(&stream).await?;
        let sequences = stored.first_sequence.max(1)..=stored.last_sequence.min(from);
        self.backwards(&stream, &names.results(format!("*.{RESULT_TOKEN}")), sequences, describe).await
    }

    /// Returns the sequence to go on from, unless it has reached the first.
    async fn backwards<Described: Future<Output = Result<Option<ListedJob>, Failure>>>(
        &mut self,
        stream: &str,
        filter: &str,
        sequences: RangeInclusive<u64>,
        describe: impl Fn(Entry) -> Described,
    ) -> Result<Option<u64>, Failure> {
        let ((first, mut last), mut window) = (sequences.into_inner(), *WINDOWS.start());
        while last >= first {
            let start = first.max(last.saturating_sub(window - 1));
            let mut entries = Scan::open(&self.state.farm, stream, filter, start..=last).await?.all().await?;
            while !entries.is_empty() {
                let some: Vec<Entry> = entries.drain(entries.len().saturating_sub(LOOKUPS_AT_ONCE)..).rev().collect();
                if !self.query.is_recent(some[0].stored) {
                    return Ok(None);
                }
                let places: Vec<u64> = some.iter().map(|entry| entry.sequence).collect();
                for (job, sequence) in try_join_all(some.into_iter().map(&describe)).await?.into_iter().zip(places) {
                    if let Some(job) = job.filter(|job| self.query.takes_job(job)) {
                        if self.jobs.len() == self.limit {
                            return Ok(Some(sequence));
                        }
                        // It may have finished since it was listed as unfinished.
                        self.jobs.retain(|earlier| earlier.id != job.id);
                        self.jobs.push(job);
                    }
                    last = sequence - 1;
                }
                if self.began.elapsed() > TIME_A_PAGE {
                    return Ok(Some(last));
                }
            }
            (last, window) = (start - 1, (window * 4).min(*WINDOWS.end()));
            if last >= first && self.began.elapsed() > TIME_A_PAGE {
                return Ok(Some(last));
            }
        }
        Ok(None)
    }
}

fn listed(id: JobId, lane: Lane, state: JobState, admitted_us: Timestamp) -> ListedJob {
    let Lane { model, capability, priority, placement, .. } = lane;
    ListedJob {
        id,
        state,
        code: None,
        model,
        capability,
        priority,
        pool: placement.pool,
        admitted_us,
        finished_us: None,
    }
}
