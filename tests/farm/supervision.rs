//! Leases, and runners and workers that die, hang or go bad.

use futures_util::StreamExt;
use futures_util::future::join_all;
use ortyard_shared::limits::{LEASE, LEASE_RENEWAL, MAX_CRASHES};

use crate::harness::*;

fn causes(result: &Value) -> Vec<(&str, bool)> {
    let setbacks = result["history"].as_array().into_iter().flatten();
    setbacks.map(|setback| (setback["cause"].as_str().unwrap(), setback["alone"] == true)).collect()
}

#[tokio::test]
async fn a_job_that_lasts_five_leases_runs_once() {
    let farm = Farm::with(&["--slots", "1"]).await;
    let _second = farm.worker(&["--slots", "1"]).await;
    farm.add("slow", &graphs::slow()).await;
    let mut renewals = farm.nats().subscribe("$JS.ACK.>").await.unwrap();
    let id = farm.submit("slow", &graphs::endless()).await;
    for _ in 0..5 * LEASE.as_millis() / LEASE_RENEWAL.as_millis() {
        assert_eq!(soon(renewals.next()).await.unwrap().payload, "+WPI");
    }
    let mut lanes = farm.client.connection().jetstream.get_stream("ortyard-jobs").await.unwrap().consumers();
    while let Some(lane) = lanes.next().await.transpose().unwrap() {
        assert!(lane.config.durable_name.is_none() || lane.delivered.consumer_sequence == 1, "{lane:?}");
    }
    assert_eq!(farm.client.status().await.unwrap().slots.active, 1);
    assert_eq!(farm.job("cancel", &id).await["attempts"], 1);
}

#[tokio::test]
async fn a_worker_that_stood_still_past_its_lease_makes_no_second_result() {
    let farm = Farm::with(&["--no-worker"]).await;
    let first = farm.worker(&["--slots", "1"]).await;
    let id = farm.submit("slow", &farm.add_slow(2.0).await).await;
    farm.until_running(&id).await;
    signal(first.pid, Signal::STOP);
    let second = farm.worker(&["--slots", "1"]).await;
    let result = farm.wait(&id).await;
    assert_slow_answer(&result);
    assert_eq!(result["worker"], farm.advert(&second).await.id.as_str());
    assert_eq!((&result["attempts"], causes(&result)), (&json!(2), vec![("worker_lost", false)]));

    // Not even once the job is deleted, and nothing is left to say that it has a result.
    farm.job("delete", &id).await;
    signal(first.pid, Signal::CONT);
    let first = farm.advert(&first).await.id;
    farm.cli(&["drain", first.as_str(), "--wait"]).await.succeeded();
    assert_eq!(farm.stored("ortyard-results").await, 0);
}

/// Only x86 traps on the one integer division that overflows.
#[cfg(target_arch = "x86_64")]
#[tokio::test]
async fn a_job_that_aborts_its_batch_fails_alone_and_can_be_listed_and_retried() {
    let farm = Farm::with(&["--slots", "8", "--model-slots", "divide=1"]).await;
    farm.write("divide.onnx", graphs::encode(&graphs::divide()));
    farm.cli(&["model", "add", "divide.onnx", "--batch-rows"]).await.succeeded();
    let input = |x: i64| json!({"inputs": [tensor("x", "INT64", &[1, 1], json!([x])), tensor("by", "INT64", &[1, 1], json!([-1]))]});
    farm.output("divide", &input(1)).await;
    let runner = farm.until_workers(|workers| Some(workers[0].runners.first()?.pid)).await;
    signal(runner, Signal::STOP);
    let inputs = [1, 2, i64::MIN, 3, 4, 5].map(input);
    let mut ids = join_all(inputs.iter().map(|input| farm.submit("divide", input))).await;
    farm.until_workers(|workers| (workers[0].slots.waiting_runs == 5).then_some(())).await;
    signal(runner, Signal::CONT);

    let guilty = ids.remove(2);
    for (id, x) in ids.iter().zip(1..) {
        let result = farm.wait(id).await;
        assert_eq!(result["output"]["outputs"][0]["data"], json!([-x]), "{result}");
        assert!(result["attempts"].as_u64() <= Some(2), "{result}");
    }
    let result = farm.wait(&guilty).await;
    assert_fails(&result, "runner_crashed", "SIGFPE");
    assert_eq!(causes(&result), [false, true, true, true].map(|alone| ("runner_died", alone)));
    assert_eq!(farm.cli(&["job", "list", "--ids", "--code", "runner_crashed"]).await.succeeded().trim(), guilty);
    let retried = farm.cli(&["job", "retry", &guilty]).await.succeeded();
    assert_fails(&farm.wait(retried.trim()).await, "runner_crashed", "SIGFPE");
    farm.output("divide", &input(1)).await;
}

#[tokio::test]
async fn a_runner_that_dies_before_it_has_a_job_costs_none_anything() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    farm.output("double", &row(&[1.0])).await;
    let runner = farm.until_workers(|workers| Some(workers[0].runners.first()?.pid)).await;
    signal(runner, Signal::STOP);
    let run = farm.send("run.double", &[], &row(&[1.0])).await;
    farm.until_workers(|workers| (workers[0].slots.active == 1).then_some(())).await;
    signal(runner, Signal::KILL);
    let result = run.result().await;
    assert_eq!((&result["state"], &result["attempts"], causes(&result)), (&json!("succeeded"), &json!(1), vec![]));
}

#[tokio::test]
async fn a_hung_runner_is_killed_and_its_last_words_reach_only_the_operator() {
    let farm = Farm::with(&["--no-worker"]).await;
    let worker = Daemon::start(
        ortyard().args(["worker", "--server", &farm.url]).env("ORTYARD_LOG", "info,ortyard_runner=debug"),
    )
    .await;
    let id = farm.submit("slow", &farm.add_slow(2.0).await).await;
    farm.until_running(&id).await;
    signal(farm.busy_runner(&[]).await.1, Signal::STOP);
    let result = farm.wait(&id).await;
    assert_slow_answer(&result);
    assert_eq!(causes(&result), [("runner_died", false)]);

    let inspection = farm.cli(&["--json", "status", farm.advert(&worker).await.id.as_str()]).await.json();
    let ending = &inspection["endings"][0];
    assert!(ending["model"] == "slow" && ending["status"].as_str().unwrap().contains("it hung"), "{ending}");
    let last_words = "warmed up";
    assert!(ending["stderr"].as_str().unwrap().contains(last_words), "{ending}");
    assert!(worker.logged("a runner died", 0).await.contains(last_words));
    for public in [result, farm.ask("workers", &[], &json!({})).await, farm.ask("status", &[], &json!({})).await] {
        assert!(!public.to_string().contains(last_words), "{public}");
    }
}

#[tokio::test]
async fn a_job_that_keeps_losing_its_worker_ends() {
    let farm = Farm::with(&["--no-worker"]).await;
    farm.add("slow", &graphs::slow()).await;
    let id = farm.submit("slow", &graphs::endless()).await;
    let mut attempts = farm.nats().subscribe(format!("ortyard.stored.{id}.attempt.*")).await.unwrap();
    for _ in 0..2 + MAX_CRASHES {
        let mut worker = farm.worker(&[]).await;
        soon(attempts.next()).await;
        worker.stop(Signal::KILL).await;
    }
    let _survivor = farm.worker(&[]).await;
    let result = farm.wait(&id).await;
    assert_fails(&result, "worker_lost", "3 times");
    assert_eq!(causes(&result), [false, false, true, true, true].map(|alone| ("worker_lost", alone)));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_worker_whose_jobs_succeed_elsewhere_stops_pulling_and_tries_again_later() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let farm = Farm::with(&["--no-worker"]).await;
    farm.add("hungry", &graphs::hungry()).await;
    let sick = farm.worker(&["--slots", "1"]).await;
    let floats = |count: i64| json!({"inputs": [tensor("shape", "INT64", &[1], json!([count]))]});
    for _ in 0..4 {
        farm.output("hungry", &floats(1)).await;
    }
    // From here on its runners can start, and have no memory for a job.
    let runner = farm.inspected().await.iter().find(|advert| advert.pid == sick.pid).unwrap().runners[0].pid;
    let limit_data = |pid: u32, current| {
        prlimit(Pid::from_raw(pid as i32), Resource::Data, Rlimit { current, maximum: None }).unwrap()
    };
    let limit = process::memory(runner, "VmData") + (64 << 20);
    [sick.pid, runner].iter().for_each(|pid| _ = limit_data(*pid, Some(limit)));
    let healthy = farm.worker(&["--slots", "1"]).await;
    let (sick_id, healthy_id) = (farm.advert(&sick).await.id, farm.advert(&healthy).await.id);

    let input = floats(32 << 20);
    let ids = join_all((0..100).map(|_| farm.submit("hungry", &input))).await;
    let reason = farm.until_workers(|workers| {
        Some(workers.iter().find(|worker| worker.id == sick_id)?.resting.first()?.reason.clone())
    });
    let (reason, run) = tokio::join!(reason, farm.ask("run.hungry", &[], &input));
    assert!(reason.contains("model_failed") && reason.contains("succeed elsewhere"), "{reason}");
    let results = join_all(ids.iter().map(|id| farm.wait(id))).await;
    for result in results.iter().chain([&run]) {
        assert!(result["state"] == "succeeded" && result["worker"] == healthy_id.as_str(), "{result}");
    }
    assert!(results.iter().any(|result| result["history"][0]["worker"] == sick_id.as_str()));

    limit_data(sick.pid, None);
    farm.advert(&sick).await.runners.iter().for_each(|runner| _ = limit_data(runner.pid, None));
    farm.cli(&["drain", healthy_id.as_str(), "--wait"]).await.succeeded();
    let result = farm.wait(&farm.submit("hungry", &input).await).await;
    assert!(result["state"] == "succeeded" && result["worker"] == sick_id.as_str(), "{result}");
}

#[tokio::test]
async fn bad_input_is_not_retried_and_a_failure_everywhere_rests_no_worker() {
    let farm = Farm::with(&["--slots", "1"]).await;
    let _second = farm.worker(&["--slots", "1"]).await;
    farm.add("hungry", &graphs::hungry()).await;
    farm.add("lookup", &graphs::lookup()).await;
    let out_of_range = json!({"inputs": [tensor("index", "INT64", &[1], json!([7]))]});
    let refused = farm.wait(&farm.submit("lookup", &out_of_range).await).await;
    assert_fails(&refused, "invalid_input", "refused the input");
    assert_eq!((&refused["attempts"], causes(&refused)), (&json!(1), vec![]));

    let petabytes = json!({"inputs": [tensor("shape", "INT64", &[1], json!([1i64 << 50]))]});
    let ids = join_all((0..10).map(|_| farm.submit("hungry", &petabytes))).await;
    let run = farm.ask("run.hungry", &[], &petabytes).await;
    for result in join_all(ids.iter().map(|id| farm.wait(id))).await.iter().chain([&run]) {
        assert_fails(result, "model_failed", "out of memory");
        assert_eq!(result["attempts"], 2, "{result}");
        assert_ne!(result["history"][0]["worker"], result["history"][1]["worker"]);
    }
    assert!(farm.client.workers().await.unwrap().iter().all(|worker| worker.resting.is_empty()));
}
