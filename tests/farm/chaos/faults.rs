use std::time::Duration;

use futures_util::future::join_all;
use proptest::prelude::RngExt;
use proptest::test_runner::TestRng;
use rustix::process::{Pid, kill_process};

use super::cluster::{COORDINATORS, Cluster, NATS, WORKERS};
use crate::harness::{Signal, signal};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Nats,
    Coordinator,
    Worker,
    Runner,
}

#[derive(Clone, Copy, Debug)]
enum Harm {
    Kill,
    Stop,
    Partition,
}

#[derive(Debug)]
pub struct Fault {
    target: Target,
    harm: Harm,
    host: usize,
    lasts: Duration,
}

/// The calm before each fault.
const GAP: Duration = Duration::from_secs(1);

/// Three series that run side by side, so NATS never loses its majority and no process gets two faults at once.
pub type Schedule = [Vec<Fault>; 3];

/// Goes through every kind of fault in turn, on a random host and for up to two leases.
pub fn schedule(random: &mut TestRng, count: usize, with_partitions: bool) -> Schedule {
    let harms = &[Harm::Kill, Harm::Stop, Harm::Partition][..2 + usize::from(with_partitions)];
    let targets = [Target::Nats, Target::Coordinator, Target::Worker, Target::Runner];
    let kinds = harms.iter().flat_map(|harm| targets.map(|target| (target, *harm)));
    let mut schedule = Schedule::default();
    for (target, harm) in kinds.filter(|kind| !matches!(kind, (Target::Runner, Harm::Partition))).cycle().take(count) {
        let (series, hosts) = match target {
            Target::Nats => (0, NATS),
            Target::Coordinator => (1, COORDINATORS),
            Target::Worker | Target::Runner => (2, WORKERS),
        };
        let longest = if matches!(harm, Harm::Kill) { 3_000 } else { 12_000 };
        let (host, lasts) = (random.random_range(hosts), Duration::from_millis(random.random_range(200..longest)));
        schedule[series].push(Fault { target, harm, host, lasts });
    }
    schedule
}

pub fn duration(schedule: &Schedule) -> Duration {
    schedule.iter().map(|series| series.iter().map(|fault| fault.lasts + GAP).sum()).max().unwrap()
}

/// Returns what was done, once all is healed.
pub async fn inflict(cluster: &Cluster, schedule: Schedule) -> Vec<String> {
    let whole = duration(&schedule);
    let series = schedule.into_iter().map(async |series| {
        // The shorter series are spread over the whole run.
        let gap = (whole - series.iter().map(|fault| fault.lasts).sum::<Duration>()) / series.len().max(1) as u32;
        let mut done = Vec::new();
        for fault in series {
            tokio::time::sleep(gap).await;
            eprintln!("{fault:?}");
            fault.inflict(cluster).await;
            done.push(format!("{:?} {:?}", fault.harm, fault.target));
        }
        done
    });
    join_all(series).await.concat()
}

impl Fault {
    async fn inflict(&self, cluster: &Cluster) {
        let (pid, pass) = (cluster.pid(self.host), || tokio::time::sleep(self.lasts));
        match (self.harm, self.target) {
            (Harm::Kill, Target::Runner) => signal_runners(pid, Signal::KILL),
            (Harm::Stop, Target::Runner) => {
                signal_runners(pid, Signal::STOP);
                pass().await;
                signal_runners(pid, Signal::CONT);
            }
            (Harm::Kill, _) => {
                signal(pid, Signal::KILL);
                pass().await;
                cluster.start_again(self.host).await;
            }
            (Harm::Stop, _) => {
                signal(pid, Signal::STOP);
                pass().await;
                signal(pid, Signal::CONT);
            }
            (Harm::Partition, _) => {
                cluster.network.connect(self.host, false).await;
                pass().await;
                cluster.network.connect(self.host, true).await;
            }
        }
    }
}

fn signal_runners(worker: u32, signal: Signal) {
    let mut system = sysinfo::System::new().unwrap();
    system.refresh_processes(sysinfo::ProcessesToUpdate::All, true);
    for (pid, process) in system.processes() {
        if process.parent() == Some(sysinfo::Pid::from_u32(worker)) && process.thread_kind().is_none() {
            // It may just have ended.
            let _ = kill_process(Pid::from_raw(pid.as_u32() as i32).unwrap(), signal);
        }
    }
}
