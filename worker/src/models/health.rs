//! How a model has fared on this worker, and so when to try it again.
//!
//! Failing is quicker than working, so a broken worker that went on pulling would take most of a queue.

use std::time::{Duration, Instant};

use ortyard_shared::Failure;
use ortyard_shared::backoff::Backoff;

const RESTS: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(60) };
const RESTARTS: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(2) };
/// Jobs that come this soon after a failed load get its error, without another load.
const FAILURE_STANDS: Duration = Duration::from_secs(2);
const FAILURES_TO_REST: u32 = 3;

/// The counts are of events since the last job that succeeded.
#[derive(Default)]
pub struct Health {
    failed_jobs: u32,
    last_failure: String,
    deaths: u32,
    last_death: Option<Instant>,
    rests: u32,
    rest: Option<(Instant, String)>,
    failed_load: Option<(Instant, Failure)>,
}

impl Health {
    pub fn job_succeeded(&mut self) {
        (self.failed_jobs, self.deaths, self.rests) = (0, 0, 0);
    }

    /// `how` must hold nothing of the job's input, because it is advertised.
    pub fn job_failed(&mut self, how: String) {
        (self.failed_jobs, self.last_failure) = (self.failed_jobs + 1, how);
    }

    pub fn is_failing(&self) -> bool {
        self.failed_jobs >= FAILURES_TO_REST || self.rests > 0
    }

    /// Only this shows that the fault is the worker's and not the jobs'. Returns whether a rest begins.
    pub fn job_succeeded_elsewhere(&mut self, now: Instant) -> bool {
        let rests = self.failed_jobs >= FAILURES_TO_REST && self.rest(now).is_none();
        if rests {
            let Self { failed_jobs, last_failure, .. } = self;
            let reason =
                format!("{failed_jobs} jobs in a row failed here ({last_failure}), and such jobs succeed elsewhere");
            self.failed_jobs = 0;
            self.begin_rest(reason, now);
        }
        rests
    }

    pub fn runner_died(&mut self, now: Instant) {
        (self.deaths, self.last_death) = (self.deaths + 1, Some(now));
    }

    /// The first restart comes at once.
    pub fn restart_at(&self) -> Option<Instant> {
        Some(self.last_death? + RESTARTS.after(self.deaths.saturating_sub(1)))
    }

    pub fn load_failed(&mut self, failure: &Failure, now: Instant) {
        self.failed_load = Some((now, failure.clone()));
        if failure.retryable {
            self.begin_rest(failure.message.clone(), now);
        }
    }

    pub fn standing_failure(&self, now: Instant) -> Option<Failure> {
        self.failed_load
            .as_ref()
            .filter(|(failed, _)| now - *failed < FAILURE_STANDS)
            .map(|(_, failure)| failure.clone())
    }

    /// With no job to ask for it, a load that has failed is tried again only as often as the longest rest allows.
    pub fn may_preload(&self, now: Instant) -> bool {
        let is_broken = |(failed, failure): &(Instant, Failure)| !failure.retryable && now - *failed < RESTS.longest;
        self.rest(now).is_none() && !self.failed_load.as_ref().is_some_and(is_broken)
    }

    fn begin_rest(&mut self, reason: String, now: Instant) {
        self.rests += 1;
        self.rest = Some((now + RESTS.after(self.rests), reason));
    }

    /// For how much longer the model is not pulled, and why.
    pub fn rest(&self, now: Instant) -> Option<(Duration, &str)> {
        self.rest.as_ref().filter(|(until, _)| *until > now).map(|(until, reason)| (*until - now, reason.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_in_a_row_that_succeed_elsewhere_begin_a_rest_and_rests_grow() {
        let (mut health, mut now) = (Health::default(), Instant::now());
        let fail = |health: &mut Health, times| (0..times).for_each(|_| health.job_failed("model_failed".into()));
        fail(&mut health, 100);
        assert!(health.rest(now).is_none());
        health.job_succeeded();
        fail(&mut health, 2);
        assert!(!health.job_succeeded_elsewhere(now));
        for seconds in [2, 4, 8] {
            fail(&mut health, 3);
            assert!(health.job_succeeded_elsewhere(now));
            assert_eq!(health.rest(now).unwrap().0.as_secs(), seconds);
            now += Duration::from_secs(seconds);
            assert!(!health.job_succeeded_elsewhere(now));
        }
    }

    #[test]
    fn restarts_back_off_until_a_job_succeeds() {
        let (mut health, now) = (Health::default(), Instant::now());
        let die = |health: &mut Health| {
            health.runner_died(now);
            (health.restart_at().unwrap() - now).as_millis()
        };
        assert_eq!([(); 8].map(|()| die(&mut health)), [0, 100, 200, 400, 800, 1600, 2000, 2000]);
        health.job_succeeded();
        assert_eq!(die(&mut health), 0);
    }
}
