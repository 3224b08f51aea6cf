//! Fails the jobs that are past their deadline, whether or not a worker ever pulls them.

use std::collections::HashMap;

use async_nats::jetstream::consumer;
use futures_util::future::try_join_all;
use ortyard_shared::Failure;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::job_store::{RESULT_TOKEN, StoredJob};
use ortyard_shared::lane::Lane;

use crate::State;
use crate::scan::Scan;
use crate::submitted::end;

/// Remembers little of a lane however long it is, and reads it again only when a deadline has passed.
#[derive(Default)]
pub struct Deadlines(HashMap<Lane, Seen>);

#[derive(Clone, Copy, Default)]
struct Seen {
    up_to: u64,
    /// Among those jobs, every deadline up to this has been enforced.
    enforced: Option<Timestamp>,
    next: Option<Timestamp>,
}

impl Deadlines {
    pub fn keep_only(&mut self, lanes: &HashMap<Lane, consumer::Info>) {
        self.0.retain(|lane, _| lanes.contains_key(lane));
    }

    pub async fn enforce(&mut self, state: &State, lane: &Lane, info: &consumer::Info) -> Result<(), Failure> {
        let (before, now) = (self.0.get(lane).copied().unwrap_or_default(), Timestamp::now());
        let (mut seen, mut from) = (Seen { enforced: Some(now), ..before }, info.ack_floor.stream_sequence);
        match before.next {
            Some(next) if next <= now => seen.next = None,
            _ => from = from.max(before.up_to),
        }
        let mut scan =
            Scan::open(&state.farm, &info.stream_name, &info.config.filter_subject, from + 1..=u64::MAX).await?;
        while let Some(page) = scan.next_page().await? {
            let mut overdue = Vec::new();
            for job in page.iter().filter_map(|entry| entry.job(&state.farm.names)) {
                let deadline = job.spec.deadline_us;
                seen.up_to = seen.up_to.max(job.sequence);
                if deadline > now {
                    seen.next = Some(seen.next.map_or(deadline, |next| next.min(deadline)));
                } else if job.sequence > before.up_to || Some(deadline) > before.enforced {
                    overdue.push(fail(state, job));
                }
            }
            try_join_all(overdue).await?;
        }
        self.0.insert(lane.clone(), seen);
        Ok(())
    }
}

async fn fail(state: &State, job: StoredJob) -> Result<(), Failure> {
    match job.spec.check_deadline() {
        Err(failure) if state.jobs.record(&job.spec.id, RESULT_TOKEN).await?.is_none() => {
            end(state, &job, failure).await.map(drop)
        }
        _ => Ok(()),
    }
}
