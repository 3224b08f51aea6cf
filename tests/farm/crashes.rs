//! Killing any process loses nothing.

use futures_util::future::join_all;

use crate::harness::*;

/// One job by each way, both in the middle of their runs on `worker`. Returns that worker's runner.
async fn two_running(farm: &Farm, input: &Value) -> (String, Replies, u32) {
    let (id, run) = (farm.submit("slow", input).await, farm.send("run.slow", &[], input).await);
    let busy = |workers: &[ortyard_shared::advert::Advert]| {
        Some(workers.iter().flat_map(|worker| &worker.runners).find(|runner| runner.busy_slots == 2)?.pid)
    };
    let runner = farm.until_workers(busy).await;
    signal(runner, Signal::STOP);
    farm.until_running(&id).await;
    (id, run, runner)
}

#[tokio::test]
async fn a_killed_runner_loses_nothing() {
    let farm = Farm::start().await;
    let (id, run, runner) = two_running(&farm, &farm.add_slow(2.0).await).await;
    signal(runner, Signal::KILL);
    for result in [farm.wait(&id).await, run.result().await] {
        assert_slow_answer(&result);
        assert_eq!(result["attempts"], 2);
    }
}

#[tokio::test]
async fn a_killed_worker_loses_nothing_and_leaves_no_runner() {
    let farm = Farm::with(&["--no-worker"]).await;
    let mut first = farm.worker(&["--slots", "2"]).await;
    let (id, run, _runner) = two_running(&farm, &farm.add_slow(2.0).await).await;
    first.stop(Signal::KILL).await;
    let _second = farm.worker(&["--slots", "2"]).await;
    for result in [farm.wait(&id).await, run.result().await] {
        assert_slow_answer(&result);
        assert_eq!(result["attempts"], 2);
    }
    #[cfg(target_os = "linux")]
    assert!(!process::is_running(_runner));
}

#[tokio::test]
async fn a_job_that_keeps_killing_its_runner_ends_and_others_go_on() {
    let farm = Farm::start().await;
    farm.add("slow", &graphs::slow()).await;
    assert_fails(&farm.kill_every_try().await, "runner_crashed", "SIGKILL");
    assert_slow_answer(&farm.ask("run.slow", &[], &graphs::steps(100)).await);
}

#[tokio::test]
async fn a_draining_worker_finishes_what_it_started() {
    let farm = Farm::with(&["--no-worker"]).await;
    let mut worker = farm.worker(&["--slots", "2"]).await;
    let (id, run, runner) = two_running(&farm, &farm.add_slow(2.0).await).await;
    signal(worker.pid, Signal::TERM);
    worker.logged("draining", 0).await;
    let left = farm.submit("slow", &graphs::steps(100)).await;
    signal(runner, Signal::CONT);
    assert_eq!(worker.exit_code().await, Some(0));
    for result in [farm.wait(&id).await, run.result().await] {
        assert_slow_answer(&result);
        assert_eq!(result["attempts"], 1);
    }
    assert!(farm.client.workers().await.unwrap().is_empty() && !process::is_running(runner));
    assert_eq!(farm.ask(&format!("job.get.{left}"), &[], &json!({})).await["state"], "queued");
}

#[tokio::test]
async fn up_restarts_a_killed_nats_and_every_job_ends() {
    // Its own worker would get the runs past the queue.
    let farm = Farm::with(&["--no-worker"]).await;
    let _worker = farm.worker(&["--slots", "1"]).await;
    let input = farm.add_slow(0.01).await;
    let runner = farm.until_workers(|workers| Some(workers.first()?.runners.first()?.pid)).await;
    signal(runner, Signal::STOP);
    let ids = join_all((0..200).map(|_| farm.submit("slow", &input))).await;
    let (model, options) = ("slow".parse().unwrap(), Default::default());
    let runs = join_all((0..5).map(|_| farm.client.run(&model, input.to_string().into(), &options)));
    let restart = async {
        while !farm.client.status().await.unwrap().queues.iter().any(|queue| queue.lane.way.to_string() == "run") {}
        signal(farm.up.nats_pid(0).await, Signal::KILL);
        signal(runner, Signal::CONT);
        farm.up.nats_pid(1).await;
    };
    let (runs, ()) = soon(async { tokio::join!(runs, restart) }).await;
    assert!(runs.into_iter().all(|run| run.unwrap().result.error.is_none()));
    join_all(ids.iter().map(|id| farm.wait(id))).await.iter().for_each(assert_slow_answer);
}

#[tokio::test]
async fn jobs_results_and_models_outlive_the_whole_farm() {
    let mut farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let done = farm.submit("double", &row(&[1.0])).await;
    let result = farm.wait(&done).await;
    farm.ask("submit.double", &[("Ortyard-Id", "waiting"), ("Ortyard-Pool", "later")], &row(&[4.0])).await;
    signal(farm.up.pid, Signal::STOP);
    signal(farm.up.nats_pid(0).await, Signal::KILL);
    farm.up.stop(Signal::KILL).await;
    let farm = Farm::in_folder(farm.folder, &["--pool", "later"]).await;
    assert_eq!(farm.wait(&done).await, result);
    assert_eq!(farm.wait("waiting").await["output"]["outputs"][0]["data"], json!([8.0]));
}

#[tokio::test]
async fn a_run_that_vanishes_from_its_queue_is_queued_again() {
    let farm = Farm::start().await;
    farm.add("slow", &graphs::slow()).await;
    let mut queued = farm.nats().subscribe("ortyard.farm.lanes").await.unwrap();
    let mut pooled = farm.worker(&["--pool", "p", "--slots", "1"]).await;
    // An older message in another lane must not hide the loss.
    let _older = farm.send("run.slow", &[("Ortyard-Priority", "low")], &graphs::endless()).await;
    farm.busy_runner(&[]).await;
    signal(pooled.pid, Signal::STOP);
    let run = farm.send("run.slow", &[("Ortyard-Pool", "p")], &graphs::steps(100)).await;
    while parse(&soon(futures_util::StreamExt::next(&mut queued)).await.unwrap())["lane"]["pool"] != "p" {}
    let runs = farm.client.connection().jetstream.get_stream("ortyard-runs").await.unwrap();
    assert_eq!(runs.purge().filter("ortyard.runs.*.*.*.normal-any-p.*").await.unwrap().purged, 1);
    pooled.stop(Signal::KILL).await;
    let _next = farm.worker(&["--pool", "p"]).await;
    assert_slow_answer(&run.result().await);
}
