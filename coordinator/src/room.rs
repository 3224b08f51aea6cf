//! Refuses submitted jobs early enough that those already accepted have room for their results.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ortyard_shared::lane::Way;
use ortyard_shared::limits::MIB;
use ortyard_shared::{Code, Failure};

use crate::State;

const MEASURE_EVERY: Duration = Duration::from_millis(500);
/// So that a caller who has been refused is not refused for long after room has come.
const MEASURE_WHEN_FULL: Duration = Duration::from_millis(50);
const MEASURE_WAIT: Duration = Duration::from_secs(2);
/// A tenth of the store stays free, up to this.
const MOST_RESERVED: u64 = 1024 * MIB as u64;
/// What a job's headers take, and the least that its result does.
const RECORD_BYTES: u64 = 1024;

#[derive(Clone)]
pub struct RoomSettings {
    pub max_queued: u64,
    /// For a server whose own limit no client can see.
    pub max_store: Option<u64>,
    /// The server's folder, if it is on this machine.
    pub folder: Option<PathBuf>,
}

pub struct Room {
    settings: RoomSettings,
    usage: Mutex<Usage>,
    measured: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Measure {
    unfinished: u64,
    /// What is left beyond the reserve, if the store has a known limit.
    spare_bytes: Option<u64>,
    bytes_a_result: u64,
}

#[derive(Clone, Copy, Default)]
struct Jobs {
    count: u64,
    bytes: u64,
}

#[derive(Default)]
struct Usage {
    measure: Measure,
    /// Admitted here, and perhaps not seen by that measure.
    since: Jobs,
    being_stored: Jobs,
    refusing: bool,
}

/// Held while a job is being stored.
pub struct Place<'a>(&'a Room, u64);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let being_stored = &mut self.0.usage.lock().unwrap().being_stored;
        (being_stored.count, being_stored.bytes) = (being_stored.count - 1, being_stored.bytes - self.1);
    }
}

impl Usage {
    fn check(&self, max_queued: u64, bytes: u64) -> Result<(), String> {
        let unfinished = self.measure.unfinished + self.since.count;
        if unfinished >= max_queued {
            return Err(format!("{unfinished} jobs are waiting, which is the limit; try again later, or add workers"));
        }
        let needed = self.since.bytes + bytes + (unfinished + 1) * self.measure.bytes_a_result;
        match self.measure.spare_bytes {
            Some(spare) if needed > spare => Err(format!(
                "the store has {spare} bytes to spare, and the results of {unfinished} waiting jobs come first; try again later, delete finished jobs, or add disk"
            )),
            _ => Ok(()),
        }
    }
}

impl Room {
    pub fn new(settings: RoomSettings) -> Self {
        Self { settings, usage: Mutex::default(), measured: Default::default() }
    }

    pub async fn claim(&self, state: &State, input_bytes: usize) -> Result<Place<'_>, Failure> {
        self.refresh(state).await;
        let (mut usage, bytes) = (self.usage.lock().unwrap(), input_bytes as u64 + RECORD_BYTES);
        let verdict = usage.check(self.settings.max_queued, bytes);
        usage.refusing = verdict.is_err();
        verdict.map_err(|why| Failure::new(Code::Busy, why))?;
        let Usage { since, being_stored, .. } = &mut *usage;
        for jobs in [since, being_stored] {
            (jobs.count, jobs.bytes) = (jobs.count + 1, jobs.bytes + bytes);
        }
        Ok(Place(self, bytes))
    }

    async fn refresh(&self, state: &State) {
        let mut measured = self.measured.lock().await;
        let (refusing, unseen) = {
            let usage = self.usage.lock().unwrap();
            (usage.refusing, usage.being_stored)
        };
        if measured.is_some_and(|at| at.elapsed() < if refusing { MEASURE_WHEN_FULL } else { MEASURE_EVERY }) {
            return;
        }
        let measure = tokio::time::timeout(MEASURE_WAIT, Box::pin(self.measure(state))).await;
        *measured = Some(Instant::now());
        let mut usage = self.usage.lock().unwrap();
        match measure {
            Ok(Ok(measure)) => (usage.measure, usage.since) = (measure, unseen),
            // A server stops answering for its streams when its disk is full.
            _ if self.free_disk().is_some_and(|free| free < MIB as u64) => usage.measure.spare_bytes = Some(0),
            // Otherwise the write that follows says what is wrong.
            _ => tracing::debug!("could not measure the store"),
        }
    }

    fn free_disk(&self) -> Option<u64> {
        fs4::available_space(self.settings.folder.as_ref()?).ok()
    }

    async fn measure(&self, state: &State) -> anyhow::Result<Measure> {
        let (farm, names) = (&state.farm, &state.farm.names);
        let streams = [names.queue_stream(Way::Submit), names.results_stream()];
        let (lanes, jobs, results, account) = tokio::join!(
            state.lanes.with_work(Way::Submit),
            farm.stream_state(&streams[0]),
            farm.stream_state(&streams[1]),
            farm.jetstream.query_account()
        );
        let unfinished: u64 = lanes?.iter().map(|(_, info)| info.num_pending + info.num_ack_pending as u64).sum();
        let (account, replicas) = (account?, state.lanes.replicas as u64);
        // An account is charged for every replica.
        let used = account.storage / replicas;
        let account_limit = account.limits.max_storage.and_then(|limit| u64::try_from(limit).ok());
        let limits = [account_limit.map(|limit| limit / replicas), self.settings.max_store];
        let limit = limits.into_iter().chain([self.free_disk().map(|free| used + free)]).flatten().min();
        let results = results?;
        Ok(Measure {
            unfinished,
            spare_bytes: limit.map(|limit| limit.saturating_sub(used + MOST_RESERVED.min(limit / 10))),
            bytes_a_result: (results.bytes / results.messages.min(jobs?.messages).max(1)).max(RECORD_BYTES),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_jobs_keep_room_for_results_of_the_usual_size() {
        let measure = Measure { unfinished: 8, spare_bytes: Some(10_000), bytes_a_result: 1000 };
        let usage = |since: u64| Usage { measure, since: Jobs { count: since, bytes: 0 }, ..Usage::default() };
        assert!(usage(0).check(100, 1000).is_ok());
        assert!(usage(0).check(100, 1001).unwrap_err().contains("10000 bytes to spare"));
        assert!(usage(2).check(100, 0).is_err());
        assert!(usage(0).check(8, 0).unwrap_err().contains("8 jobs are waiting"));
    }
}
