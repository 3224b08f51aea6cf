//! Identical jobs run once.

use futures_util::future::join_all;
use ortyard_shared::capability::tensor::Datatype::Fp32;

use crate::harness::graphs::{model, node, value};
use crate::harness::toys::toy_farm;
use crate::harness::*;

const OFF: (&str, &str) = ("Ortyard-Cache", "off");

async fn jobs_done(farm: &Farm) -> u64 {
    farm.inspected().await.iter().map(|worker| worker.jobs_done).sum()
}

/// Runs a job that must not be cached yet, and then must be, and returns its output.
async fn twice(farm: &Farm, model: &str, headers: &[(&str, &str)], body: &Value) -> Value {
    let subject = format!("run.{model}");
    let [mut first, second] = [farm.ask(&subject, headers, body).await, farm.ask(&subject, headers, body).await];
    assert_eq!([&first["cached"], &second["cached"]], [false, true], "{first}");
    assert!(first["id"] != second["id"] && first["model"] == second["model"] && second["flavour"] == "cpu", "{second}");
    let uncached = farm.ask(&subject, &[headers, &[OFF]].concat(), body).await;
    assert_eq!((&uncached["cached"], [&first["output"]; 2]), (&json!(false), [&second["output"], &uncached["output"]]));
    first["output"].take()
}

#[tokio::test]
async fn whatever_can_change_an_answer_is_in_the_key() {
    for backend in ["memory", "nats"] {
        let farm = toy_farm(&["--cache", backend]).await;
        let [query, passage] = ["query", "passage"].map(|kind| json!({"texts": ["a"], "kind": kind}));
        assert_ne!(twice(&farm, "toy", &[], &query).await, twice(&farm, "toy", &[], &passage).await);
        twice(&farm, "toy", &[("Ortyard-Flavour", "cpu")], &query).await;
        assert_fails(&farm.ask("run.toy", &[("Ortyard-Flavour", "gpu")], &query).await, "no_worker", "gpu");

        farm.add("model", &graphs::times(2.0)).await;
        let shaped = |shape: &[usize]| json!({"inputs": [tensor("x", "FP32", shape, json!([1, 2, 3, 4, 5, 6]))]});
        for shape in [[2, 3], [3, 2]] {
            assert_eq!(twice(&farm, "model", &[], &shaped(&shape)).await["outputs"][0]["shape"], json!(shape));
        }
        assert!(
            farm.ask("run.model", &[("Accept", "application/x-safetensors")], &shaped(&[2, 3])).await["output_ref"]
                .is_object()
        );
        farm.replace("model", &graphs::times(3.0)).await;
        assert_eq!(twice(&farm, "model", &[], &shaped(&[2, 3])).await["outputs"][0]["data"][0], 3.0);

        let blobs = ortyard_shared::blobs::Bucket::blobs(farm.client.connection());
        for value in [1.0, 2.0] {
            blobs.put("frame", row(&[value]).to_string().as_bytes()).await.unwrap();
            let result = parse(&farm.raw("run.model", &[("Ortyard-Input", "frame")], "").await);
            assert_eq!(result["output"]["outputs"][0]["data"], json!([3.0 * value]));
        }

        let stats = farm.cli(&["--json", "cache", "stats"]).await.json();
        assert_eq!((&stats["backend"], &stats["hits"], &stats["entries"]), (&json!(backend), &json!(6), &json!(8)));
        assert_eq!(farm.cli(&["--json", "cache", "clear"]).await.json()["entries"], 0);
        twice(&farm, "toy", &[], &query).await;
    }
}

#[tokio::test]
async fn failures_and_random_models_are_never_cached() {
    let farm = toy_farm(&["--cache", "memory"]).await;
    let [x, y] = ["x", "y"].map(|name| value(name, Fp32, &[-1, -1]));
    farm.add("dice", &model(vec![x], vec![], vec![node("RandomUniformLike", &["x"], "y")], vec![y])).await;
    let (one_nan, input) = (json!({"texts": ["a", "nan", "b"]}), row(&[0.0; 4]));
    for _ in 0..2 {
        for result in [farm.ask("run.toy", &[], &one_nan).await, farm.wait(&farm.submit("toy", &one_nan).await).await] {
            assert_eq!(
                (&result["cached"], &result["output"]["items"][2]["vector"]),
                (&json!(false), &json!([1.0, 4.0]))
            );
            assert_fails(&result["output"]["items"][1], "model_failed", "NaN");
        }
    }
    let submit = async || farm.wait(&farm.submit("dice", &input).await).await["output"].to_string();
    let mut throws = join_all((0..8).map(|_| submit())).await;
    for _ in 0..2 {
        throws.extend(join_all((0..8).map(|_| farm.output("dice", &input))).await.iter().map(Value::to_string));
    }
    assert_eq!(throws.into_iter().collect::<std::collections::HashSet<_>>().len(), 24);
}

#[tokio::test]
async fn both_ways_in_share_answers_and_a_hit_streams_the_same_chunks() {
    let farm = toy_farm(&["--cache", "memory"]).await;
    let chunks = async |subject: &str, body: &Value| {
        let (mut replies, mut chunks) =
            (farm.send(subject, &[("Ortyard-Stream", "true"), ("Ortyard-After", "1")], body).await, Vec::new());
        loop {
            match replies.next().await {
                (None, result) => return (result["cached"] == true, chunks),
                chunk => chunks.push(chunk),
            }
        }
    };
    let submitted = async |body: &Value| chunks(&format!("job.wait.{}", farm.submit("toy", body).await), body).await;
    let [by_run, by_submit] = ["a", "b"].map(|text| json!({"texts": vec![text; 70]}));
    let (first, second) = (chunks("run.toy", &by_run).await, submitted(&by_submit).await);
    assert_eq!((first.0, second.0, first.1.len()), (false, false, 2));
    // No worker is needed any more.
    farm.cli(&["drain", farm.client.workers().await.unwrap()[0].id.as_str(), "--wait"]).await.succeeded();
    for (body, (_, expected)) in [(&by_run, first), (&by_submit, second)] {
        assert_eq!(
            [chunks("run.toy", body).await, submitted(body).await],
            [(true, expected.clone()), (true, expected)]
        );
    }
    farm.until_queues_are_empty().await;
}

#[tokio::test]
async fn identical_jobs_in_flight_run_once_and_cancelling_one_spares_the_others() {
    let farm = Farm::with(&["--slots", "2", "--cache", "memory"]).await;
    farm.add("slow", &graphs::slow()).await;
    let input = |nth: i64| graphs::steps(graphs::SECONDS_OF_STEPS as i64 / 4 + nth);
    let (run, submit) = (input(0), input(1));
    let ids = join_all((0..5).map(|_| farm.submit("slow", &submit))).await;
    let results = tokio::join!(
        join_all((0..5).map(|_| farm.ask("run.slow", &[], &run))),
        join_all(ids.iter().map(|id| farm.wait(id)))
    );
    for results in [results.0, results.1] {
        results.iter().for_each(assert_slow_answer);
        assert_eq!(results.iter().filter(|result| result["cached"] == true).count(), 4);
    }
    assert_eq!(jobs_done(&farm).await, 2);

    for cancelled in [0, 1] {
        let input = graphs::steps(graphs::SECONDS_OF_STEPS as i64 + cancelled as i64);
        let ids = [farm.submit("slow", &input).await, farm.submit("slow", &input).await];
        farm.until_running(&ids[0]).await;
        assert_eq!(farm.job("cancel", &ids[cancelled]).await["state"], "cancelled");
        assert_slow_answer(&farm.wait(&ids[1 - cancelled]).await);
    }
    let input = input(4);
    let (hasty, patient) = tokio::join!(biased; farm.ask("run.slow", &[("Ortyard-Timeout", "50ms")], &input), farm.ask("run.slow", &[], &input));
    assert_fails(&hasty, "timed_out", "50ms");
    assert_slow_answer(&patient);
}

#[tokio::test]
async fn a_job_does_not_wait_for_another_that_only_has_its_twins_id() {
    let farm = toy_farm(&["--cache", "memory"]).await;
    let (taken, body) = (("Ortyard-Id", "taken"), json!({"texts": ["b"]}));
    farm.submit_with("toy", &[taken, ("Ortyard-Pool", "nowhere")], &json!({"texts": ["a"]})).await;
    assert_fails(&farm.ask("submit.toy", &[taken], &body).await, "id_conflict", "taken");
    assert_eq!(farm.wait(&farm.submit("toy", &body).await).await["output"]["items"][0]["vector"], json!([1.0, 4.0]));
}

#[tokio::test]
async fn the_bucket_is_shared_and_losing_it_fails_no_job() {
    let farm = toy_farm(&["--cache", "nats"]).await;
    let _second = Daemon::start(ortyard().args(["coordinator", "--cache", "nats", "--server", &farm.url])).await;
    let body = json!({"texts": ["a"]});
    farm.output("toy", &body).await;
    farm.until(async || farm.stored("KV_ortyard-cache").await == 1).await;
    join_all((0..40).map(|_| farm.output("toy", &body))).await;
    let hits = async || Vec::from_iter(farm.client.cache("stats").await.unwrap().iter().map(|stats| stats.hits));
    farm.until(async || matches!(hits().await[..], [one, other] if one + other == 40)).await;
    assert_eq!(jobs_done(&farm).await, 1);

    let jetstream = &farm.client.connection().jetstream;
    let key = farm.client.connection().subjects("KV_ortyard-cache", ">").await.unwrap().remove(0);
    jetstream.publish(key, "rubbish".into()).await.unwrap().await.unwrap();
    assert_eq!(farm.output("toy", &body).await["items"][0]["vector"], json!([3.0, 1.0]));
    jetstream.delete_stream("KV_ortyard-cache").await.unwrap();
    assert_eq!(farm.ask("run.toy", &[], &body).await["cached"], false);
    farm.until(async || farm.ask("run.toy", &[], &body).await["cached"] == true).await;
}

#[tokio::test]
async fn the_cache_is_on_by_default_and_stays_within_its_size() {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), ortyard());
    command
        .env_remove("ORTYARD_CACHE")
        .args(["up", "--port", "0", "--cache-size", "100KB", "--data-dir"])
        .arg(folder.path().join("data"));
    let farm = Farm::of(Daemon::start(&mut command).await, folder).await;
    farm.add("double", &graphs::double()).await;
    for value in 0..100 {
        twice(&farm, "double", &[], &row(&[value.into(); 500])).await;
    }
    let stats = farm.client.cache("stats").await.unwrap().remove(0);
    assert!((50_000..=100_000).contains(&stats.bytes), "{stats:?}");
}

#[tokio::test]
async fn an_answer_is_in_the_bucket_by_the_time_that_its_caller_has_it() {
    let farm = Farm::with(&["--cache", "nats"]).await;
    farm.add("double", &graphs::double()).await;
    join_all((0..100).map(async |value| twice(&farm, "double", &[], &row(&[value.into()])).await)).await;
}
