//! What is kept, what is removed, and what happens when there is no room.

use futures_util::future::join_all;
use ortyard_shared::blobs::Bucket;

use crate::harness::*;

#[tokio::test]
async fn only_the_latest_finished_jobs_are_kept_and_no_unfinished_one_is_removed() {
    let farm = Farm::with(&["--slots", "2", "--keep-jobs", "10"]).await;
    farm.add("double", &graphs::double()).await;
    farm.add("slow", &graphs::slow()).await;
    let input = row(&[1.0]);
    let finish = async |count| {
        let ids = join_all((0..count).map(|_| farm.submit("double", &input))).await;
        farm.until(async || {
            farm.client
                .status()
                .await
                .unwrap()
                .queues
                .iter()
                .all(|queue| queue.lane.placement.pool.is_some() || queue.lane.model.as_str() == "slow")
        })
        .await;
        ids
    };
    let first = finish(50).await;
    // These two stand at the front of both streams, so the rest cannot go in one purge.
    let waiting = farm.submit_with("double", &[("Ortyard-Pool", "later")], &row(&[5.0])).await;
    let running = farm.submit("slow", &graphs::endless()).await;
    farm.until_running(&running).await;
    finish(1500).await;
    let last = finish(10).await;
    let is_kept = |subject: &String| last.iter().chain([&running]).any(|id| subject.contains(id));
    let records = async || farm.client.connection().subjects("ortyard-results", ">").await.unwrap();
    farm.until(async || farm.stored("ortyard-jobs").await == 12 && records().await.iter().all(is_kept)).await;
    assert_fails(&farm.job("get", &first[0]).await, "unknown_job", "removed");
    assert!(join_all(last.iter().map(|id| farm.job("get", id))).await.iter().all(|job| job["state"] == "succeeded"));
    assert_eq!(farm.job("get", &running).await["state"], "running");
    let _worker = farm.worker(&["--pool", "later"]).await;
    assert_eq!(farm.wait(&waiting).await["output"]["outputs"][0]["data"], json!([10.0]));
}

#[tokio::test]
async fn old_jobs_go_and_then_the_objects_and_models_that_nothing_refers_to() {
    let farm = Farm::with(&["--keep-for", "1s"]).await;
    let blobs = Bucket::blobs(farm.client.connection());
    let versions =
        async || ortyard_shared::model_store::ModelStore::new(farm.client.connection()).versions().await.unwrap().len();
    farm.add("model", &graphs::times(2.0)).await;
    blobs.put("mine", row(&[1.0]).to_string().as_bytes()).await.unwrap();
    let headers = [("Ortyard-Input", "mine"), ("Ortyard-Pool", "later"), ("Ortyard-Id", "waiting")];
    assert_eq!(parse(&farm.raw("submit.model", &headers, "").await)["state"], "queued");
    farm.replace("model", &graphs::times(3.0)).await;
    let finished = farm.submit_with("model", &[("Accept", "application/x-safetensors")], &row(&[1.0])).await;
    farm.wait(&finished).await;
    farm.replace("model", &graphs::times(4.0)).await;
    blobs.put("forgotten", &b"bytes"[..]).await.unwrap();

    farm.until(async || versions().await == 2 && blobs.list().await.unwrap().len() == 1).await;
    assert_fails(&farm.job("get", &finished).await, "unknown_job", "removed");
    let _worker = farm.worker(&["--pool", "later"]).await;
    assert_eq!(farm.wait("waiting").await["output"]["outputs"][0]["data"], json!([2.0]));

    let left = async || {
        join_all(
            ["ortyard-jobs", "ortyard-results", "OBJ_ortyard-blobs", "OBJ_ortyard-model-files"]
                .map(|stream| farm.stored(stream)),
        )
        .await
    };
    // One model file is left, as its entry and one chunk.
    farm.until(async || left().await == [0, 0, 0, 2]).await;
    assert_eq!(farm.output("model", &row(&[1.0])).await["outputs"][0]["data"], json!([4.0]));
    farm.replace("model", &graphs::times(2.0)).await;
    assert_eq!(
        farm.wait(&farm.submit("model", &row(&[1.0])).await).await["output"]["outputs"][0]["data"],
        json!([2.0])
    );
}

#[tokio::test]
async fn a_full_queue_refuses_and_recovers() {
    let farm = Farm::with(&["--no-worker", "--max-queued", "20"]).await;
    farm.add("double", &graphs::double()).await;
    let submit = async |id: usize| farm.ask("submit.double", &[("Ortyard-Id", &id.to_string())], &row(&[1.0])).await;
    let replies = join_all((0..50).map(submit)).await;
    let accepted: Vec<usize> = (0..50).filter(|id| replies[*id]["state"] == "queued").collect();
    assert_eq!(accepted.len(), 20);
    let refusal = submit(99).await;
    assert_fails(&refusal, "busy", "jobs are waiting");
    assert_eq!(refusal["error"]["retryable"], true);
    assert_eq!(submit(accepted[0]).await["state"], "queued");
    let _worker = farm.worker(&[]).await;
    for id in accepted {
        assert_eq!(farm.wait(&id.to_string()).await["state"], "succeeded");
    }
    farm.until(async || submit(99).await["id"] == "99").await;
}

#[tokio::test]
async fn a_full_store_refuses_while_results_still_have_room_and_recovers() {
    let farm = Farm::with(&["--max-store", "2MB"]).await;
    farm.add("double", &graphs::double()).await;
    let (input, mut ids) = (row(&[1.5; 5000]), Vec::new());
    let refusal = loop {
        let reply = farm.ask("submit.double", &[], &input).await;
        let Some(id) = reply["id"].as_str() else { break reply };
        assert_eq!(farm.wait(id).await["state"], "succeeded");
        ids.push(id.to_owned());
    };
    assert_fails(&refusal, "busy", "bytes to spare");
    let used = farm.client.connection().jetstream.query_account().await.unwrap().storage;
    assert!((1_000_000..2_000_000).contains(&used), "{used}");
    join_all(ids.iter().map(|id| farm.job("delete", id))).await;
    farm.until(async || farm.ask("submit.double", &[], &input).await["state"] == "queued").await;
}

/// The records are written as 0.1.0 wrote them: no summary beside a result, and no history in an attempt.
#[tokio::test]
async fn records_of_the_first_release_are_listed_retried_and_removed() {
    let farm = Farm::with(&["--no-worker"]).await;
    let digest = farm.add("double", &graphs::double()).await["digest"].as_str().unwrap().replace("sha256:", "");
    farm.submit("double", &row(&[0.0])).await;
    let store = async |subject: String, spec: Option<Value>, body: Value| {
        let mut headers = async_nats::HeaderMap::new();
        headers.insert("Ortyard-Format", "1");
        spec.iter().for_each(|spec| headers.insert("Ortyard-Job", spec.to_string()));
        let jetstream = &farm.client.connection().jetstream;
        jetstream.publish_with_headers(subject, headers, body.to_string().into()).await.unwrap().await.unwrap();
    };
    for id in ["failed", "interrupted"] {
        let spec = json!({"id": id, "revision": "r", "trace_id": "t", "admitted_us": 4_000_000_000_000_000u64,
            "deadline_us": 4_000_000_060_000_000u64, "timeout_ms": null, "content_type": null, "accept": null, "chunks": true, "blob": null});
        store(format!("ortyard.jobs.tensor.double.{digest}.normal-any.{id}"), Some(spec), row(&[2.0])).await;
        store(format!("ortyard.results.{id}.attempt.2"), None, json!({"number": 2, "worker": "gone", "started_us": 1}))
            .await;
    }
    let result =
        json!({"id": "failed", "state": "failed", "error": {"code": "timed_out", "message": "m", "retryable": false}});
    store("ortyard.results.failed.result".into(), None, result.clone()).await;

    assert_eq!(farm.job("get", "failed").await, result);
    assert_eq!(farm.cli(&["job", "list", "--ids", "--code", "timed_out"]).await.succeeded(), "failed\n");
    assert_eq!(farm.job("cancel", "interrupted").await["attempts"], 2);
    let retried = farm.job("retry", "failed").await["id"].as_str().unwrap().to_owned();
    let _worker = farm.worker(&[]).await;
    assert_eq!(farm.wait(&retried).await["output"]["outputs"][0]["data"], json!([4.0]));
    let Farm { mut up, folder, .. } = farm;
    up.stop(Signal::TERM).await;
    let farm = Farm::in_folder(folder, &["--keep-jobs", "0"]).await;
    farm.until(async || farm.stored("ortyard-jobs").await + farm.stored("ortyard-results").await == 0).await;
}
