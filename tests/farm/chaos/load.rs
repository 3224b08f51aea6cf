//! The jobs of a chaos run, and what must be true of their results.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use ortyard_shared::job_store::JobStore;
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::result::{JobResult, State};
use ortyard_shared::{Code, Failure, JobId};
use proptest::prelude::RngExt;
use proptest::test_runner::TestRng;
use tokio::time::{Instant, sleep, sleep_until};

use super::cluster::Cluster;
use crate::harness::*;

const EMBEDDER: &str = "all-minilm-l6-v2";
/// Three chunks.
const TEXTS: usize = 70;
const FACTORS: [f32; 3] = [2.0, 3.0, 5.0];
const SWAP_EVERY: Duration = Duration::from_secs(5);
const MOST_OPEN: usize = 4000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Times,
    Slow,
    Embed,
}

pub struct Ending {
    number: u64,
    kind: Kind,
    is_run: bool,
    /// What the reply to its cancel said, if it was sent one.
    after_cancel: Option<JobResult>,
    result: JobResult,
    /// As a `run` streamed them.
    chunks: Vec<Bytes>,
}

impl Ending {
    pub fn label(&self) -> String {
        let outcome = self.result.error.as_ref().map_or("succeeded".to_owned(), |failure| failure.code.to_string());
        let again = if self.result.attempts > Some(1) { " after more than one attempt" } else { "" };
        format!("{} {outcome}{again}", if self.is_run { "run" } else { "submit" })
    }
}

pub struct Load<'a> {
    cluster: &'a Cluster,
    factors: HashMap<String, f64>,
    vectors: Vec<Vec<f64>>,
    /// The numbers of the jobs that have no result yet.
    open: RefCell<BTreeSet<u64>>,
}

fn id(number: u64) -> JobId {
    format!("job-{number}").parse().unwrap()
}

fn input(kind: Kind, number: u64) -> (&'static str, Value) {
    match kind {
        Kind::Times => ("times", row(&[number as f64])),
        Kind::Slow => ("slow", graphs::steps(100_000)),
        Kind::Embed => (EMBEDDER, json!({"texts": (0..TEXTS).map(|text| text.to_string()).collect::<Vec<_>>()})),
    }
}

fn vectors(output: &Value) -> Vec<Vec<f64>> {
    output["items"].as_array().unwrap().iter().map(|item| floats(&item["vector"])).collect()
}

fn output(result: &JobResult) -> Value {
    serde_json::from_str(result.output.as_ref().unwrap().get()).unwrap()
}

/// The client gives up after a minute of faults, which a caller who must not lose a job would not.
async fn insist<T>(request: impl AsyncFn() -> Result<T, Failure>) -> T {
    loop {
        match request().await {
            Ok(answer) => return answer,
            Err(failure) => assert!(failure.retryable, "{failure:?}"),
        }
        sleep(Duration::from_millis(100)).await;
    }
}

impl<'a> Load<'a> {
    pub async fn prepare(cluster: &'a Cluster) -> Self {
        let mut load = Self { cluster, factors: HashMap::new(), vectors: Vec::new(), open: RefCell::default() };
        for factor in FACTORS {
            let digest = load.swap_to(factor).await.json()["digest"].as_str().unwrap().to_owned();
            load.factors.insert(digest, factor.into());
        }
        let slow = cluster.write("slow.onnx", graphs::encode(&graphs::slow()));
        for source in [slow.to_str().unwrap(), MINILM] {
            cluster.cli(&["model", "add", source]).await.succeeded();
        }
        load.vectors = vectors(&output(&load.follow(0, Kind::Embed, true, None).await.result));
        load
    }

    async fn swap_to(&self, factor: f32) -> Ran {
        let file = self.cluster.write("times.onnx", graphs::encode(&graphs::times(factor)));
        self.cluster.cli(&["--json", "model", "add", file.to_str().unwrap(), "--replace"]).await
    }

    /// Spreads `jobs` submitted jobs, and a twentieth as many `run`s, evenly over `duration`.
    pub async fn offer(&self, random: &mut TestRng, jobs: u64, duration: Duration) -> Vec<Ending> {
        let (began, all) = (Instant::now(), jobs + jobs / 20);
        let job = |number: u64| {
            // About one of each a second, so that most faults meet a running job.
            let kind = [Kind::Slow, Kind::Embed]
                .get(random.random_range(0..all / duration.as_secs().max(1)) as usize)
                .copied()
                .unwrap_or(Kind::Times);
            let cancels = random.random_ratio(1, if kind == Kind::Times { 50 } else { 5 });
            let cancel_after = cancels.then(|| Duration::from_millis(random.random_range(0..300)));
            self.open.borrow_mut().insert(number);
            self.follow(number, kind, number.is_multiple_of(21), cancel_after)
                .inspect(move |_| _ = self.open.borrow_mut().remove(&number))
        };
        let on_time = async |number| {
            sleep_until(began + duration.mul_f64(number as f64 / all as f64)).await;
            number
        };
        let swaps = async {
            for factor in FACTORS.into_iter().cycle() {
                sleep(SWAP_EVERY).await;
                // One that a fault interrupts may or may not have happened.
                self.swap_to(factor).await;
            }
        };
        tokio::select! {
            endings = stream::iter(1..=all).then(on_time).map(job).buffer_unordered(MOST_OPEN).collect() => endings,
            () = swaps => unreachable!(),
        }
    }

    async fn follow(&self, number: u64, kind: Kind, is_run: bool, cancel_after: Option<Duration>) -> Ending {
        let (client, (model, body)) = (&self.cluster.client, input(kind, number));
        let (model, body, id) = (model.parse().unwrap(), Bytes::from(body.to_string()), id(number));
        if is_run {
            let options = Options { stream: Some(Switch::On), ..Options::default() };
            let run = async || {
                let mut chunks = Vec::new();
                let mut finished =
                    client.run_streaming(&model, body.clone(), &options, |chunk| chunks.push(chunk)).await?;
                finished.result.output = serde_json::from_slice(&finished.output).ok();
                Ok((finished.result, chunks))
            };
            let (result, chunks) = insist(run).await;
            return Ending { number, kind, is_run, after_cancel: None, result, chunks };
        }
        let options = Options { id: Some(id.clone()), ..Options::default() };
        insist(async || client.submit(&model, body.clone(), &options).await).await;
        let cancel = async {
            sleep(cancel_after?).await;
            Some(insist(async || client.cancel(&id).await).await)
        };
        let (after_cancel, result) = tokio::join!(cancel, insist(async || client.wait(&id).await));
        Ending { number, kind, is_run, after_cancel, result, chunks: Vec::new() }
    }

    /// What there is to see of a run that does not end.
    pub async fn describe_open_jobs(&self) -> String {
        let (client, open) = (&self.cluster.client, self.open.borrow().clone());
        let mut lines =
            vec![format!("{} jobs are open\n{:?}\n{:?}", open.len(), client.status().await, client.workers().await)];
        let lanes = client.connection().jetstream.get_stream_no_info("ortyard-jobs").await.unwrap().consumers();
        lines.extend(lanes.map(|lane| format!("{lane:?}")).collect::<Vec<_>>().await);
        for number in open.into_iter().take(20) {
            let stored = JobStore::start(client.connection()).job(&id(number)).await.map(|job| Some(job?.0));
            lines.push(format!("{number}: {:?} {stored:?}", client.job(&id(number)).await));
        }
        lines.join("\n")
    }

    pub async fn check(&self, endings: &[Ending]) {
        let farm = self.cluster.client.connection();
        let subjects = insist(async || farm.subjects("ortyard-results", ">").await).await;
        let records = insist(async || farm.stream_state("ortyard-results").await).await.messages;
        assert_eq!(records, subjects.len() as u64, "a result or chunk is stored twice");
        let submitted = endings.iter().filter(|ending| !ending.is_run).count();
        assert_eq!(subjects.iter().filter(|subject| subject.ends_with(".result")).count(), submitted);
        assert_eq!(insist(async || farm.stream_state("ortyard-jobs").await).await.messages, submitted as u64);
        let (store, subjects) = (JobStore::start(farm), HashSet::from_iter(subjects));
        stream::iter(endings).for_each_concurrent(64, |ending| self.check_one(&store, &subjects, ending)).await;
    }

    async fn check_one(&self, store: &JobStore, subjects: &HashSet<String>, ending: &Ending) {
        let Ending { number, kind, is_run, after_cancel, result, .. } = ending;
        let (id, mut chunks) = (id(*number), ending.chunks.clone());
        if !is_run {
            let stored = JobResult::decode(&insist(async || store.result(&id).await).await.unwrap()).unwrap();
            for seen in after_cancel.iter().chain([result]) {
                assert_eq!(seen.encode(), stored.encode(), "a caller was given another result than the stored one");
            }
            let has_chunk = [1, 2, 3, 4].map(|seq| subjects.contains(&format!("ortyard.results.{id}.chunk.{seq}")));
            assert!(has_chunk.is_sorted_by(|earlier, later| earlier >= later), "{id} has a gap in its chunks");
            for seq in (1..).take(has_chunk.iter().filter(|has| **has).count()) {
                chunks.push(insist(async || store.chunk(&id, seq).await).await.unwrap());
            }
        }
        if result.state != State::Succeeded {
            let code = result.error.as_ref().unwrap().code;
            // A job that was by chance alone in three processes that were killed cannot be told from their cause.
            let was_unlucky =
                matches!(code, Code::RunnerCrashed | Code::WorkerLost) && (*is_run || result.history.len() > 3);
            return assert!(was_unlucky || (code == Code::Cancelled && after_cancel.is_some()), "{result:?}");
        }
        let output = output(result);
        match kind {
            Kind::Times => {
                let factor = self.factors[result.model.as_ref().unwrap().digest.as_str()];
                assert_eq!(output["outputs"][0]["data"], json!([factor * *number as f64]));
            }
            Kind::Slow => assert_close(&floats(&output["outputs"][0]["data"]), &[graphs::SLOW_ANSWER], 1e-5),
            Kind::Embed => {
                let chunks: Vec<Value> = chunks.iter().map(|chunk| serde_json::from_slice(chunk).unwrap()).collect();
                assert_eq!(chunks.iter().map(|chunk| &chunk["offset"]).collect::<Vec<_>>(), [0, 32, 64]);
                for found in [vectors(&output), chunks.iter().flat_map(vectors).collect()] {
                    assert_close(&found.concat(), &self.vectors.concat(), 1e-4);
                }
            }
        }
    }
}
