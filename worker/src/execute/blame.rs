//! What a job's history says about where and how it should run next.

use std::time::Duration;

use ortyard_shared::history::{Cause, History, Setback};
use ortyard_shared::limits::MAX_CRASHES;
use ortyard_shared::{Code, Failure, Name};

/// A job that fails on this many workers is at fault itself.
const MOST_OPINIONS: usize = 3;
/// One lost worker is bad luck. After two, the job may be what kills them.
const LOST_WORKERS_TO_SUSPECT: usize = 2;
/// The others may all be on long jobs.
const OPINION_WAIT: Duration = Duration::from_secs(10);
const LEAST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Whether no other job can have caused it.
fn is_its_own(setback: &Setback) -> bool {
    match setback.cause {
        Cause::ModelFailed | Cause::NotLoaded | Cause::Files => true,
        Cause::RunnerDied => setback.alone,
        Cause::WorkerLost => false,
    }
}

/// The workers on which the job has failed, each once.
pub fn failed_on(history: &History) -> Vec<&Name> {
    let mut workers: Vec<&Name> =
        history.setbacks.iter().filter(|setback| is_its_own(setback)).map(|setback| &setback.worker).collect();
    workers.sort();
    workers.dedup();
    workers
}

/// If another worker should have the job rather than this one, how long it waits before it is offered.
/// A worker that is failing job after job never has the last word while there is another.
pub fn pause_for_another(history: &History, worker: &Name, is_failing: bool) -> Option<Duration> {
    let tried = failed_on(history);
    let first = history.setbacks.iter().find(|setback| is_its_own(setback))?;
    (tried.contains(&worker) && tried.len() < MOST_OPINIONS && (is_failing || first.at_us.elapsed() < OPINION_WAIT))
        .then(|| (first.at_us.elapsed() / 2).clamp(LEAST_PAUSE, LONGEST_PAUSE))
}

pub fn may_kill_workers(history: &History) -> bool {
    history.setbacks.iter().filter(|setback| setback.cause == Cause::WorkerLost).count() >= LOST_WORKERS_TO_SUSPECT
}

pub fn runs_alone(history: &History) -> bool {
    may_kill_workers(history) || history.setbacks.iter().any(|setback| setback.cause == Cause::RunnerDied)
}

/// The end of a job that has too often been alone in a process that died.
pub fn too_many_crashes(history: &History) -> Option<Failure> {
    let is_crash = |setback: &&Setback| setback.alone && matches!(setback.cause, Cause::RunnerDied | Cause::WorkerLost);
    let crashes: Vec<&Setback> = history.setbacks.iter().filter(is_crash).collect();
    let (last, times) = (crashes.last().filter(|_| crashes.len() >= MAX_CRASHES as usize)?, crashes.len());
    let advice = "check its input and the worker's memory";
    Some(match last.cause {
        Cause::WorkerLost => {
            Failure::new(Code::WorkerLost, format!("a worker died {times} times with this job alone; {advice}"))
        }
        _ => Failure::new(
            Code::RunnerCrashed,
            format!("the runner died {times} times with this job alone ({}); {advice}", last.detail),
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(setbacks: &[(&str, Cause, bool)]) -> History {
        let mut history = History::default();
        setbacks.iter().for_each(|(worker, cause, alone)| history.note(&worker.parse().unwrap(), *cause, *alone, ""));
        history
    }

    #[test]
    fn only_deaths_alone_end_a_job() {
        let code = |setbacks: &[_]| too_many_crashes(&history(setbacks)).map(|failure| failure.code);
        assert_eq!(code(&[("a", Cause::RunnerDied, false); 9]), None);
        assert_eq!(code(&[("a", Cause::RunnerDied, true); 2]), None);
        assert_eq!(code(&[("a", Cause::RunnerDied, true); 3]), Some(Code::RunnerCrashed));
        assert_eq!(code(&[("a", Cause::WorkerLost, true); 3]), Some(Code::WorkerLost));
    }

    #[test]
    fn a_failure_is_tried_on_three_workers_at_most() {
        let moves_on = |workers: &[&str], from: &str| {
            let setbacks: Vec<_> = workers.iter().map(|worker| (*worker, Cause::ModelFailed, false)).collect();
            pause_for_another(&history(&setbacks), &from.parse().unwrap(), true).is_some()
        };
        assert!(moves_on(&["a"], "a") && moves_on(&["a", "b", "a"], "b"));
        assert!(!moves_on(&["a"], "b") && !moves_on(&["a", "b", "c"], "c"));
    }
}
