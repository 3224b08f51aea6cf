//! Jobs over HTTP, and who may send them.

use reqwest::Method;

use crate::harness::web::{WITH_HTTP, Web, answer};
use crate::harness::*;

const TOKEN: &str = "a secret of some length";

async fn doubling_farm() -> (Farm, Web) {
    let farm = Farm::with(&WITH_HTTP).await;
    farm.add("double", &graphs::double()).await;
    let web = Web::of(&farm).await;
    (farm, web)
}

#[tokio::test]
async fn jobs_take_the_bodies_and_headers_that_they_take_over_nats() {
    let (farm, web) = doubling_farm().await;
    let (status, result) = web.post("/v1/models/double/run", &row(&[21.0])).await;
    assert_eq!((status, &result["output"]), (200, &farm.output("double", &row(&[21.0])).await));
    let submit = web.request(Method::POST, "/v1/models/double/jobs").header("ortyard-id", "mine").json(&row(&[2.0]));
    let (status, receipt) = answer(submit).await;
    assert_eq!((status, &receipt["id"]), (202, &json!("mine")));
    let (_, result) = answer(web.request(Method::GET, "/v1/jobs/mine").header("ortyard-wait", "60s")).await;
    assert_eq!(result, farm.job("get", "mine").await);
    assert_eq!(web.get("/v1/jobs/mine/output").await.1["outputs"][0]["data"], json!([4.0]));
    assert_eq!(web.get("/v1/jobs?state=succeeded&model=double").await.1["jobs"][0]["id"], "mine");

    let parked = web.request(Method::POST, "/v1/models/double/jobs").header("Ortyard-Pool", "empty").json(&row(&[2.0]));
    let id = answer(parked).await.1["id"].take();
    let job = format!("/v1/jobs/{}", id.as_str().unwrap());
    assert_fails(&web.get(&format!("{job}/output")).await.1, "not_finished", "queued");
    assert_eq!(web.post(&format!("{job}/cancel"), &json!({})).await.1["state"], "cancelled");

    for ((status, reply), expected, code) in [
        (web.post("/v1/models/double/run", &json!({"x": 1})).await, 400, "invalid_input"),
        (web.post("/v1/models/absent/run", &row(&[1.0])).await, 404, "unknown_model"),
        (web.post("/v1/models/double.*/jobs", &row(&[1.0])).await, 404, "unknown_model"),
        (web.get("/v1/jobs/absent").await, 404, "unknown_job"),
        (web.get("/v1/jobs/absent/events").await, 404, "unknown_job"),
        (web.get("/v1/jobs/a.%3E").await, 400, "invalid_input"),
        (web.get("/v1/jobs?state=tired").await, 400, "invalid_input"),
        (web.get("/v1/jobs/%ff").await, 400, "invalid_input"),
        (web.get("/v1/embeddings").await, 405, "invalid_input"),
        (web.get("/v3").await, 404, "invalid_input"),
    ] {
        assert_eq!((status, &reply["error"]["code"]), (expected, &json!(code)), "{reply}");
    }
    assert_eq!(web.metric(r#"refusals_total{code="invalid_input"}"#).await, Some(4.0));
    let binary =
        web.request(Method::POST, "/v1/models/double/run").header("Accept", "application/x-safetensors, */*;q=0.1");
    let file = binary.json(&row(&[21.0])).send().await.unwrap().bytes().await.unwrap();
    assert_eq!(safetensors::SafeTensors::deserialize(&file).unwrap().tensor("y").unwrap().data(), 42f32.to_le_bytes());
    assert_eq!(farm.client.connection().stream_state("OBJ_ortyard-blobs").await.unwrap().bytes >> 10, 0);
}

#[tokio::test]
async fn a_reply_that_is_under_way_outlasts_sigterm() {
    let (mut farm, web) = doubling_farm().await;
    let values = Vec::from_iter((0..8_000_000).map(|number| (number % 10) as f32));
    let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    let view = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![1, values.len()], &bytes).unwrap();
    let (file, kind) = (safetensors::serialize([("x", view)], None).unwrap(), "application/x-safetensors");
    let run = web.request(Method::POST, "/v1/models/double/run").header("Content-Type", kind).header("Accept", kind);
    // No socket's buffer holds this much.
    let reply = run.body(file.clone()).send().await.unwrap();
    signal(farm.up.pid, Signal::TERM);
    soon(async { while web.request(Method::GET, "/healthz").send().await.is_ok() {} }).await;
    assert_eq!(reply.bytes().await.unwrap().len(), file.len());
    assert_eq!(farm.up.exit_code().await, Some(0));
}

#[tokio::test]
async fn each_job_counts_once_whoever_answers_it() {
    let farm = Farm::with(&["--http-port", "0", "--cache", "memory"]).await;
    let (web, input) = (Web::of(&farm).await, row(&[1.0]));
    farm.add("double", &graphs::double()).await;
    futures_util::future::join_all((0..4).map(|_| farm.output("double", &input))).await;
    for _ in 0..3 {
        farm.ask("submit.double", &[("Ortyard-Id", "once")], &input).await;
    }
    farm.until(async || web.metric(r#"stage_seconds_count{model="double",stage="queue"}"#).await == Some(1.0)).await;
    assert_eq!(web.metric(r#"jobs_succeeded_total{model="double"}"#).await, Some(5.0));
}

#[tokio::test]
async fn bodies_and_outputs_may_be_larger_than_a_nats_message() {
    let (farm, web) = doubling_farm().await;
    let values = vec![1234.5625; 1_000_000];
    let (body, doubled) = (row(&values), json!(vec![2469.125; values.len()]));
    assert!(body.to_string().len() > farm.nats().max_payload());
    assert!(web.post("/v1/models/double/run", &body).await.1["output"]["outputs"][0]["data"] == doubled);
    let id = web.post("/v1/models/double/jobs", &body).await.1["id"].as_str().unwrap().to_owned();
    assert!(farm.wait(&id).await["output_ref"].is_object());
    assert!(web.get(&format!("/v1/jobs/{id}/output")).await.1["outputs"][0]["data"] == doubled);
}

#[tokio::test]
async fn events_bring_each_frame_once_and_go_on_after_the_last_that_was_seen() {
    let farm = Farm::for_frames(&WITH_HTTP).await;
    let web = Web::of(&farm).await;
    farm.add_image("invert", &pictures::inverse(), "--scale 1 --range 0:1 --transfer none").await;
    farm.write_frames(1..=4);
    let range = json!({"path": farm.path("show/in.####.png"), "out": farm.path("show/out.####.png"), "frames": "1-4"});
    let events =
        format!("/v1/jobs/{}/events", web.post("/v1/models/invert/jobs", &range).await.1["id"].as_str().unwrap());
    let field = |text: &str, name: &str| {
        Vec::from_iter(text.lines().filter_map(|line| Some(line.strip_prefix(name)?.to_owned())))
    };
    let all = web.text(&events).await;
    assert_eq!(field(&all, "event: "), ["chunk", "chunk", "chunk", "chunk", "result"]);
    let data = process::json_lines(&field(&all, "data: ").join("\n"));
    let mut frames = Vec::from_iter(data[..4].iter().map(|chunk| chunk["frame"].as_i64().unwrap()));
    frames.sort();
    assert_eq!((frames, &data[4]["state"]), (vec![1, 2, 3, 4], &json!("succeeded")));
    let again = web.request(Method::GET, &events).header("Last-Event-ID", &field(&all, "id: ")[1]);
    assert_eq!(field(&again.send().await.unwrap().text().await.unwrap(), "data: "), field(&all, "data: ")[2..]);
}

#[tokio::test]
async fn a_page_from_another_origin_cannot_drive_it() {
    let (farm, web) = doubling_farm().await;
    let submit = |name: &str, value: &str| {
        answer(web.request(Method::POST, "/v1/models/double/jobs").header(name, value).body(row(&[1.0]).to_string()))
    };
    for (name, value) in [
        ("Origin", "https://elsewhere.example"),
        ("Origin", "http://127.0.0.1:1"),
        ("Origin", "null"),
        ("Sec-Fetch-Site", "same-site"),
        ("Host", "rebound.example"),
        ("Host", "127.0.0.1.example"),
    ] {
        assert_eq!(submit(name, value).await.0, 403, "{name}: {value}");
    }
    assert_eq!(farm.stored("ortyard-jobs").await, 0);
    assert_eq!(submit("Origin", &web.url).await.0, 202);
    let page = web.request(Method::GET, "/").send().await.unwrap();
    assert_eq!(page.headers()["content-security-policy"], "default-src 'self'; frame-ancestors 'none'");
}

#[tokio::test]
async fn a_token_is_needed_beyond_loopback_and_on_a_farm_with_credentials() {
    let beyond = ["coordinator", "--http-port", "0", "--http-listen", "0.0.0.0"];
    Ran::of(ortyard().args(beyond)).await.fails_with("ORTYARD_HTTP_TOKEN");
    Ran::of(ortyard().args(beyond).env("ORTYARD_HTTP_TOKEN", "short")).await.fails_with("16 characters");

    let mut command = ortyard();
    command.env("ORTYARD_HTTP_TOKEN", TOKEN);
    let farm = Farm::by(command, tempfile::tempdir().unwrap(), &["--no-worker", "--http-port", "0"]).await;
    let web = Web::of(&farm).await;
    for path in ["/v1/models", "/v1/jobs", "/v1/status", "/v2", "/metrics"] {
        let status =
            async |token: &str| web.request(Method::GET, path).bearer_auth(token).send().await.unwrap().status();
        assert_eq!(
            [web.get(path).await.0, status(&TOKEN[1..]).await.as_u16(), status(TOKEN).await.as_u16()],
            [401, 401, 200]
        );
    }
    assert_eq!(web.text("/readyz").await, "ready\n");
    assert_eq!(farm.up.times_logged(TOKEN), 0);

    let guarded = Farm::with(&["--no-worker", "--http-port", "0", "--listen", "127.0.0.1"]).await;
    assert_fails(&Web::of(&guarded).await.get("/v1/jobs").await.1, "permission_denied", "ORTYARD_HTTP_TOKEN");
}

#[tokio::test]
async fn metrics_show_the_backlog_with_no_worker_and_count_what_one_then_does() {
    let farm = Farm::with(&["--no-worker", "--http-port", "0"]).await;
    let web = Web::of(&farm).await;
    farm.add("lookup", &graphs::lookup()).await;
    let (queued, oldest) =
        (r#"queued_jobs{model="lookup",pool=""}"#, r#"oldest_queued_seconds{model="lookup",pool=""}"#);
    assert_eq!(web.metric(queued).await, Some(0.0));
    let at = |index: i64| json!({"inputs": [tensor("index", "INT64", &[1], json!([index]))]});
    let ids = [
        farm.submit("lookup", &at(0)).await,
        farm.submit("lookup", &at(1)).await,
        farm.submit("lookup", &at(99)).await,
    ];
    farm.submit_with("lookup", &[("Ortyard-Pool", "night")], &at(0)).await;
    assert_eq!(web.metric(queued).await, Some(3.0));
    assert_eq!(web.metric(r#"queued_jobs{model="lookup",pool="night"}"#).await, Some(1.0));
    assert_eq!(web.metric(r#"workers{pool="",flavour="cpu"}"#).await, Some(0.0));
    assert!(web.metric(oldest).await.is_some_and(|seconds| seconds > 0.0));

    let worker = farm.worker(&["--slots", "2"]).await;
    let code = farm.wait(&ids[2]).await["error"]["code"].take();
    let failed = format!(r#"jobs_failed_total{{model="lookup",code={code}}}"#);
    let counts = async || [web.metric(r#"jobs_succeeded_total{model="lookup"}"#).await, web.metric(&failed).await];
    farm.until(async || counts().await == [Some(2.0), Some(1.0)]).await;
    assert_eq!(web.metric(r#"stage_seconds_count{model="lookup",stage="queue"}"#).await, Some(3.0));
    assert_eq!(web.metric(r#"slots{pool="",flavour="cpu"}"#).await, Some(2.0));

    let id = farm.advert(&worker).await.id;
    assert_eq!(web.post(&format!("/v1/workers/{id}/drain"), &json!({})).await.0, 200);
    farm.until(async || web.metric(r#"ready_workers{pool="",flavour="cpu"}"#).await == Some(0.0)).await;
}
