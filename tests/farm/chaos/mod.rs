//! Seeded faults on real processes: three NATS nodes, two coordinators, three workers and their
//! runners, with cancels and model swaps among the jobs. docs/reliability.md has the long form.

mod cluster;
mod faults;
mod load;
mod network;

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Instant;

use cluster::Cluster;
use futures_util::FutureExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::harness::{PATIENCE, soon};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn seeded(seed: u64, purpose: u8) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &[&seed.to_le_bytes()[..], &[purpose; 24]].concat())
}

fn tally(words: impl IntoIterator<Item = String>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    words.into_iter().for_each(|word| *counts.entry(word).or_default() += 1);
    counts
}

#[tokio::test]
async fn every_receipt_ends_in_one_right_result_whatever_is_killed() {
    let (seed, jobs, fault_count) =
        (setting("CHAOS_SEED", 1), setting("CHAOS_JOBS", 2000), setting("CHAOS_FAULTS", 16));
    let cluster = Cluster::start(setting("CHAOS_PARTITIONS", 0) == 1).await;
    let load = load::Load::prepare(&cluster).await;
    let (schedule, began) =
        (faults::schedule(&mut seeded(seed, 0), fault_count as usize, cluster.network.is_split()), Instant::now());
    let duration = faults::duration(&schedule);
    let mut random = seeded(seed, 1);
    let (mut offered, mut faults) =
        (pin!(load.offer(&mut random, jobs, duration).fuse()), pin!(faults::inflict(&cluster, schedule)));
    let mut endings = None;
    let inflicted = loop {
        tokio::select! {
            inflicted = &mut faults => break inflicted,
            all = &mut offered => endings = Some(all),
        }
    };
    println!("seed {seed}\nfaults in {:.0} s: {:?}", began.elapsed().as_secs_f64(), tally(inflicted));
    // Only a farm that is whole again has to make progress.
    let endings = match endings {
        Some(endings) => Ok(endings),
        None => tokio::time::timeout(PATIENCE, offered).await,
    };
    let Ok(endings) = endings else { panic!("{}", load.describe_open_jobs().await) };
    println!("all ended after {:.0} s", began.elapsed().as_secs_f64());
    println!("results: {:?}", tally(endings.iter().map(load::Ending::label)));

    soon(async { while !cluster.client.status().await.is_ok_and(|status| status.queues.is_empty()) {} }).await;
    soon(load.check(&endings)).await;
}
