//! Cancelling, listing, retrying and deleting submitted jobs.

use futures_util::StreamExt;
use futures_util::future::join_all;

use crate::harness::process::json_lines;
use crate::harness::*;

const NOWHERE: (&str, &str) = ("Ortyard-Pool", "nowhere");

#[tokio::test]
async fn a_cancelled_job_never_runs_and_leaves_its_queue_without_a_worker() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let (first, kept) = (farm.submit_with("double", &[NOWHERE], &row(&[1.0])).await, row(&[2.0]));
    let kept = farm.submit_with("double", &[NOWHERE], &kept).await;
    let behind = farm.submit_with("double", &[NOWHERE], &row(&[3.0])).await;
    let waiter = farm.send(&format!("job.wait.{first}"), &[], &json!({})).await;
    let cancelled = farm.job("cancel", &first).await;
    assert_eq!((&cancelled["state"], &cancelled["attempts"]), (&json!("cancelled"), &json!(0)));
    assert_eq!([farm.job("cancel", &first).await, waiter.result().await], [cancelled.clone(), cancelled]);
    assert_eq!(farm.cli(&["job", "cancel", &behind]).await.succeeded(), format!("{behind} cancelled\n"));
    farm.until(async || farm.client.status().await.unwrap().queues[0].queued == 2).await;

    // A worker would start a cancelled job that is newer than this.
    assert_eq!(
        farm.ask(&format!("job.wait.{kept}"), &[("Ortyard-Wait", "250ms")], &json!({})).await["state"],
        "queued"
    );
    let worker = farm.worker(&["--pool", "nowhere"]).await;
    let result = farm.wait(&kept).await;
    assert_eq!(farm.job("cancel", &kept).await, result);
    farm.until_queues_are_empty().await;
    assert_eq!(farm.inspected().await.iter().find(|advert| advert.pid == worker.pid).unwrap().jobs_done, 1);
    farm.cli(&["job", "wait", &behind]).await.fails_with("(cancelled)");
    assert_fails(&farm.job("cancel", "nobody").await, "unknown_job", "nobody");
}

#[tokio::test]
async fn cancelling_a_running_job_frees_its_slot_and_spares_its_neighbour() {
    let farm = Farm::start().await;
    let input = farm.add_slow(2.0).await;
    let (endless, neighbour) = (farm.submit("slow", &graphs::endless()).await, farm.submit("slow", &input).await);
    farm.until_running(&endless).await;
    let (_, runner) = farm.busy_runner(&[]).await;
    let cancelled = farm.job("cancel", &endless).await;
    assert_eq!((&cancelled["state"], &cancelled["attempts"]), (&json!("cancelled"), &json!(1)));
    assert_eq!(farm.wait(&neighbour).await["attempts"], 1);
    let idle = farm.until_workers(|workers| (workers[0].slots.free == 2).then(|| workers[0].runners[0].pid)).await;
    assert_eq!(idle, runner);
    assert_slow_answer(&farm.ask("run.slow", &[], &graphs::steps(100)).await);
    farm.until_queues_are_empty().await;
}

#[tokio::test]
async fn cancelling_one_member_of_a_batch_spares_the_others() {
    let farm = Farm::with(&["--slots", "4", "--model-slots", "rows=1"]).await;
    let rows = graphs::slow_rows();
    farm.write("rows.onnx", graphs::encode(&rows));
    farm.cli(&["model", "add", "rows.onnx", "--batch-rows"]).await.succeeded();
    // Only the jobs of a model that has proved quick wait in its runner.
    farm.until(async || farm.ask("run.rows", &[], &row(&[1.0])).await["timings"]["run_ms"].as_f64().unwrap() < 50.0)
        .await;
    let runner = farm.until_workers(|workers| Some(workers[0].runners.first()?.pid)).await;
    signal(runner, Signal::STOP);
    let input = row(&[graphs::SECONDS_OF_STEPS]);
    let ids = join_all((0..3).map(|_| farm.submit("rows", &input))).await;
    farm.until_workers(|workers| (workers[0].slots.waiting_runs == 2).then_some(())).await;
    signal(runner, Signal::CONT);
    // They have one slot, so they can all be running only as one batch.
    join_all(ids.iter().map(|id| farm.until_running(id))).await;
    assert_eq!(farm.job("cancel", &ids[1]).await["state"], "cancelled");
    for result in [farm.wait(&ids[0]).await, farm.wait(&ids[2]).await] {
        assert_eq!((&result["state"], &result["attempts"]), (&json!("succeeded"), &json!(1)), "{result}");
    }
    assert_eq!(farm.inspected().await[0].runners[0].pid, runner);
}

#[tokio::test]
async fn a_deadline_ends_a_job_that_nobody_pulls_or_asks_about() {
    let farm = Farm::with(&["--no-worker"]).await;
    farm.add("double", &graphs::double()).await;
    let mut results = farm.nats().subscribe("ortyard.stored.*.result").await.unwrap();
    let mut ids = Vec::new();
    for deadline in ["7s", "1s", "1h"] {
        ids.push(farm.submit_with("double", &[("Ortyard-Deadline", deadline)], &row(&[1.0])).await);
    }
    let mut ended = Vec::new();
    for _ in 0..2 {
        let result = parse(&soon(results.next()).await.unwrap());
        assert_fails(&result, "deadline_exceeded", "deadline of");
        ended.push(result["id"].as_str().unwrap().to_owned());
    }
    ended.sort();
    assert_eq!(ended, ids[..2]);
    farm.until(async || farm.client.status().await.unwrap().queues[0].queued == 1).await;
}

#[tokio::test]
async fn jobs_are_listed_by_any_filter_across_pages() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    farm.add("slow", &graphs::slow()).await;
    let input = row(&[1.0]);
    let timed_out = farm.submit_with("slow", &[("Ortyard-Timeout", "10ms")], &graphs::endless()).await;
    farm.wait(&timed_out).await;
    let mut done = join_all((0..1200).map(|_| farm.submit("double", &input))).await;
    join_all(done.iter().map(|id| farm.wait(id))).await;
    let running = farm.submit_with("slow", &[("Ortyard-Priority", "high")], &graphs::endless()).await;
    farm.until_running(&running).await;
    let queued = farm.submit_with("double", &[NOWHERE], &input).await;
    let cancelled = farm.submit_with("double", &[NOWHERE], &input).await;
    farm.job("cancel", &cancelled).await;

    let list = async |flags: &[&str]| {
        let listed = farm.cli(&[&["job", "list", "--ids"], flags].concat()).await.succeeded();
        listed.lines().map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(list(&["--limit", "3"]).await, [&*queued, &running, &cancelled]);
    for (flags, id) in [
        (["--state", "FAILED"], &timed_out),
        (["--code", "timed_out"], &timed_out),
        (["--state", "running"], &running),
        (["--state", "queued"], &queued),
        (["--state", "cancelled"], &cancelled),
        (["--priority", "high"], &running),
    ] {
        assert_eq!(list(&flags).await, [id.as_str()], "{flags:?}");
    }
    assert_eq!(list(&["--model", "slow"]).await, [&*running, &timed_out]);
    assert_eq!(list(&["--pool", "nowhere", "--since", "1h"]).await, [&*queued, &cancelled]);
    assert!(list(&["--since", "0s"]).await.is_empty());
    let mut succeeded = list(&["--state", "succeeded"]).await;
    succeeded.sort();
    done.sort();
    assert_eq!(succeeded, done);
    assert_eq!(json_lines(&farm.cli(&["job", "list", "--json"]).await.succeeded()).len(), 100);
    assert_fails(&farm.ask("job.list", &[], &json!({"stat": "failed"})).await, "invalid_input", "stat");
    assert_fails(&farm.ask("job.list", &[], &json!({"after": "é"})).await, "invalid_input", "next");
}

#[tokio::test]
async fn a_retry_is_a_new_job_with_the_old_input_and_options() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let id = farm.submit_with("double", &[NOWHERE, ("Ortyard-Priority", "low")], &row(&[4.0])).await;
    assert_fails(&farm.job("retry", &id).await, "not_finished", "queued");
    farm.job("cancel", &id).await;
    let receipt = farm.job("retry", &id).await;
    assert!(receipt["state"] == "queued" && receipt["id"] != id, "{receipt}");
    let queued = farm.ask("job.list", &[], &json!({"state": "queued", "pool": "nowhere", "priority": "low"})).await;
    assert_eq!(queued["jobs"][0]["id"], receipt["id"]);

    let _worker = farm.worker(&["--pool", "here"]).await;
    let again = farm.cli(&["job", "retry", &id, "--pool", "here"]).await.succeeded();
    let watched = farm.cli(&["job", "watch", again.trim()]).await;
    assert!(watched.stderr.ends_with("succeeded\n"), "{watched:?}");
    assert_eq!(watched.json()["output"]["outputs"][0]["data"], json!([8.0]));
    assert_eq!(farm.job("get", &id).await["state"], "cancelled");
}

#[tokio::test]
async fn a_deleted_job_leaves_nothing_and_frees_its_id() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let unfinished = farm.submit_with("double", &[NOWHERE], &row(&[1.0])).await;
    for value in [1.0, 2.0] {
        let headers = [("Ortyard-Id", "mine"), ("Accept", "application/x-safetensors")];
        farm.submit_with("double", &headers, &row(&[value])).await;
        assert!(farm.wait("mine").await["output_ref"].is_object());
        farm.cli(&["job", "delete", &unfinished, "mine"]).await.fails_with("only a finished one can be deleted");
        assert_fails(&farm.job("get", "mine").await, "unknown_job", "mine");
        assert_eq!([farm.stored("ortyard-jobs").await, farm.stored("ortyard-results").await], [1, 0]);
        farm.until(async || farm.stored("OBJ_ortyard-blobs").await == 0).await;
    }
}

#[tokio::test]
async fn a_result_whose_job_is_half_removed_is_not_given_to_a_new_job() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    for value in [1.0, 2.0] {
        farm.submit_with("double", &[("Ortyard-Id", "mine")], &row(&[value])).await;
        assert_eq!(farm.wait("mine").await["output"]["outputs"][0]["data"], json!([2.0 * value]));
        farm.client.connection().jetstream.get_stream("ortyard-jobs").await.unwrap().purge().await.unwrap();
    }
}

#[tokio::test]
async fn a_wait_gets_its_own_result_however_many_others_wait() {
    let farm = Farm::with(&["--cache", "memory"]).await;
    farm.add("double", &graphs::double()).await;
    let parked = farm.submit_with("double", &[("Ortyard-Pool", "nowhere")], &row(&[1.0])).await;
    let others = futures_util::future::join_all((0..20).map(|_| farm.wait(&parked)));
    let jobs = async {
        // A result from the cache is stored before the receipt is sent.
        for value in (0..100).map(|value| f64::from(value / 2)) {
            let id = farm.submit("double", &row(&[value])).await;
            for _ in 0..2 {
                assert_eq!(floats(&farm.wait(&id).await["output"]["outputs"][0]["data"]), [2.0 * value]);
            }
        }
        farm.job("cancel", &parked).await
    };
    assert!(tokio::join!(others, jobs).0.iter().all(|result| result["state"] == "cancelled"));
}
