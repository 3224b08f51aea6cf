//! Fails the jobs that are past their deadline, whether or not a worker ever pulls them.

use std::ops::RangeInclusive;

use async_nats::jetstream::consumer;
use futures_util::{StreamExt, TryStreamExt, stream};
use ortyard_shared::Failure;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::job_store::StoredJob;

use crate::State;
use crate::scan::Scan;
use crate::submitted::end_if_overdue;

const JOBS_AT_ONCE: usize = 256;

/// Of one lane. Each job is read once, and again only when a deadline among its neighbours has passed.
#[derive(Default)]
pub struct Deadlines {
    read_up_to: u64,
    /// Runs of jobs, each with its first deadline that has not been enforced.
    blocks: Vec<(RangeInclusive<u64>, Timestamp)>,
}

impl Deadlines {
    pub async fn enforce(&mut self, state: &State, lane: &consumer::Info) -> Result<(), Failure> {
        let (settled, now) = (lane.ack_floor.stream_sequence, Timestamp::now());
        self.blocks.retain(|(sequences, _)| *sequences.end() > settled);
        while let Some(due) = self.blocks.iter().position(|(_, deadline)| *deadline <= now) {
            let (sequences, deadline) = self.blocks[due].clone();
            self.read(state, lane, sequences, Some(deadline)).await?;
            self.blocks.swap_remove(due);
        }
        self.read(state, lane, settled.max(self.read_up_to) + 1..=u64::MAX, None).await
    }

    /// Deadlines before `from` have been enforced.
    async fn read(
        &mut self,
        state: &State,
        lane: &consumer::Info,
        sequences: RangeInclusive<u64>,
        from: Option<Timestamp>,
    ) -> Result<(), Failure> {
        let mut scan = Scan::open(&state.farm, &lane.stream_name, &lane.config.filter_subject, sequences).await?;
        while let Some(page) = scan.next_page().await? {
            let Some((first, last)) = page.first().zip(page.last()) else { continue };
            let jobs = page.iter().filter_map(|entry| entry.job(&state.farm.names));
            let now = Timestamp::now();
            let (overdue, later): (Vec<StoredJob>, _) =
                jobs.filter(|job| Some(job.spec.deadline_us) >= from).partition(|job| job.spec.deadline_us <= now);
            let end = async |job: StoredJob| end_if_overdue(state, &job).await.map(drop);
            stream::iter(overdue).map(Ok).try_for_each_concurrent(JOBS_AT_ONCE, end).await?;
            let next = later.iter().map(|job| job.spec.deadline_us).min();
            self.blocks.extend(next.map(|next| (first.sequence..=last.sequence, next)));
            self.read_up_to = self.read_up_to.max(last.sequence);
        }
        Ok(())
    }
}
