//! Which worker gets a job, and when a job is given up.

use std::collections::HashSet;

use futures_util::TryStreamExt;
use futures_util::future::join_all;

use crate::harness::*;

#[tokio::test]
async fn slow_jobs_stay_in_the_queue_for_workers_that_come_later() {
    let farm = Farm::with(&["--slots", "1"]).await;
    let input = farm.add_slow(1.5).await;
    // The first worker's job lasts until the others are at work, however slowly they start.
    let first_runner = farm.until_workers(|workers| Some(workers.first()?.runners.first()?.pid)).await;
    farm.ask("run.slow", &[], &input).await;
    let ids = join_all((0..8).map(|_| farm.submit("slow", &input))).await;
    farm.busy_runner(&[]).await;
    signal(first_runner, Signal::STOP);
    let _later = join_all((0..3).map(|_| farm.worker(&["--slots", "1"]))).await;
    farm.until_workers(|workers| {
        (workers.iter().filter(|worker| !worker.runners.is_empty()).count() == 4).then_some(())
    })
    .await;
    signal(first_runner, Signal::CONT);
    let results = join_all(ids.iter().map(|id| farm.wait(id))).await;
    assert!(results.iter().all(|result| result["state"] == "succeeded" && result["attempts"] == 1), "{results:?}");
    assert_eq!(results.iter().map(|result| &result["worker"]).collect::<HashSet<_>>().len(), 4);
    let stream = farm.client.connection().jetstream.get_stream("ortyard-jobs").await.unwrap();
    let deliveries: Vec<u64> =
        stream.consumers().map_ok(|lane| lane.delivered.consumer_sequence).try_collect().await.unwrap();
    assert_eq!(deliveries, [8]);
}

#[tokio::test]
async fn slow_jobs_that_follow_quick_ones_are_handed_on() {
    let farm = Farm::with(&["--slots", "1"]).await;
    farm.add("slow", &graphs::slow()).await;
    let quick = graphs::steps(1);
    for _ in 0..10 {
        join_all((0..20).map(|_| farm.output("slow", &quick))).await;
    }
    let _endless = farm.send("run.slow", &[], &graphs::endless()).await;
    let behind = join_all((0..6).map(|_| farm.send("run.slow", &[], &quick))).await;
    let other = farm.worker(&["--slots", "1"]).await;
    let results = join_all(behind.into_iter().map(Replies::result)).await;
    assert!(results.iter().all(|result| result["state"] == "succeeded" && result["attempts"] == 1), "{results:?}");
    drop(other);
}

#[tokio::test]
async fn a_running_job_shows_in_its_state_and_the_free_slots_and_outlasts_its_lease() {
    let farm = Farm::start().await;
    farm.add("slow", &graphs::slow()).await;
    let id = farm.submit("slow", &graphs::endless()).await;
    farm.until_workers(|workers| (workers[0].slots.free == 1).then_some(())).await;
    let beyond_the_lease = format!("{}s", ortyard_shared::limits::LEASE.as_secs() + 2);
    let state = farm.ask(&format!("job.wait.{id}"), &[("Ortyard-Wait", &beyond_the_lease)], &json!({})).await;
    assert_eq!(state, json!({"id": id, "state": "running"}));
    let status = farm.client.status().await.unwrap();
    assert_eq!((status.slots.free, status.queues[0].leased), (1, 1));
}

#[tokio::test]
async fn pools_and_priorities_choose_the_next_job() {
    let farm = Farm::with(&["--no-worker"]).await;
    farm.add("double", &graphs::double()).await;
    let mut stored = farm.nats().subscribe("ortyard.stored.*.result").await.unwrap();
    for (id, header) in [
        ("pooled", ("Ortyard-Pool", "Night")),
        ("low", ("Ortyard-Priority", "low")),
        ("high", ("Ortyard-Priority", "high")),
    ] {
        assert_eq!(farm.ask("submit.double", &[("Ortyard-Id", id), header], &row(&[1.0])).await["state"], "queued");
    }
    let mut next = async || parse(&soon(futures_util::StreamExt::next(&mut stored)).await.unwrap())["id"].take();
    let _plain = farm.worker(&["--slots", "1"]).await;
    assert_eq!([next().await, next().await], ["high", "low"]);
    assert_eq!(farm.ask("job.get.pooled", &[], &json!({})).await["state"], "queued");
    let _pooled = farm.worker(&["--pool", "night"]).await;
    assert_eq!(next().await, "pooled");
}

#[tokio::test]
async fn a_job_past_its_time_fails_and_frees_its_slot() {
    let farm = Farm::with(&["--slots", "1"]).await;
    farm.add("slow", &graphs::slow()).await;
    assert_fails(
        &farm.ask("run.slow", &[("Ortyard-Timeout", "200ms")], &graphs::endless()).await,
        "timed_out",
        "200ms",
    );
    farm.output("slow", &graphs::steps(1)).await;
    assert_fails(
        &farm.ask("run.slow", &[("Ortyard-Deadline", "300ms")], &graphs::endless()).await,
        "deadline_exceeded",
        "300ms",
    );
    farm.output("slow", &graphs::steps(1)).await;
    let unserved = [("Ortyard-Id", "late"), ("Ortyard-Deadline", "100ms"), ("Ortyard-Flavour", "gpu")];
    farm.ask("submit.slow", &unserved, &graphs::steps(1)).await;
    assert_fails(&farm.wait("late").await, "deadline_exceeded", "100ms");
}

#[tokio::test]
async fn jobs_that_expire_in_a_bundle_do_not_stop_the_others() {
    let farm = Farm::with(&["--slots", "1"]).await;
    farm.add("double", &graphs::double()).await;
    let run = async |deadline| farm.ask("run.double", &[("Ortyard-Deadline", deadline)], &row(&[1.0])).await;
    for _ in 0..20 {
        for pair in join_all(["1h", "0s"].repeat(16).into_iter().map(run)).await.chunks(2) {
            assert_eq!(pair[0]["state"], "succeeded");
            assert_fails(&pair[1], "deadline_exceeded", "0s");
        }
    }
}

#[tokio::test]
async fn a_worker_that_cannot_load_a_model_fails_no_job() {
    let farm = Farm::with(&["--no-worker"]).await;
    farm.add("double", &graphs::double()).await;
    let library = tokio::task::spawn_blocking(process::onnxruntime).await.unwrap();
    let mut unfit = ortyard();
    unfit
        .args(["worker", "--server", &farm.url])
        .env("ORT_DYLIB_PATH", library)
        .env("ORTYARD_HOME", farm.write("a-file", ""));
    let unfit = Daemon::start(&mut unfit).await;
    assert_fails(&farm.ask("run.double", &[], &row(&[1.0])).await, "unavailable", "a-file");
    let input = row(&[1.0]);
    let ids = join_all((0..50).map(|_| farm.submit("double", &input))).await;
    unfit.logged("putting a job back", 0).await;
    let _fit = farm.worker(&[]).await;
    assert!(join_all(ids.iter().map(|id| farm.wait(id))).await.iter().all(|result| result["state"] == "succeeded"));
}
