//! The wire protocol, as a stock client sees it.

use std::io::{BufRead, BufReader, Read, Write};

use futures_util::StreamExt;

use crate::harness::*;

#[tokio::test]
async fn a_tcp_socket_is_enough_to_complete_a_job() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let mut socket = std::net::TcpStream::connect(farm.url.trim_start_matches("nats://")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let body = row(&[1.0, 2.5]).to_string();
    write!(
        socket,
        "CONNECT {{\"verbose\":false}}\r\nSUB answer 1\r\nPUB ortyard.run.DOUBLE answer {}\r\n{body}\r\n",
        body.len()
    )
    .unwrap();
    let mut reader = BufReader::new(socket);
    let head = reader.by_ref().lines().map(Result::unwrap).find(|line| line.starts_with("MSG answer")).unwrap();
    let size: u64 = head.rsplit(' ').next().unwrap().parse().unwrap();
    let result: Value = serde_json::from_reader(reader.take(size)).unwrap();
    assert_eq!(result["output"], json!({"outputs": [tensor("y", "FP32", &[1, 2], json!([2.0, 5.0]))]}));
}

#[tokio::test]
async fn a_result_names_what_made_it() {
    let farm = Farm::start().await;
    let added = farm.add("double", &graphs::double()).await;
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let result =
        farm.ask("run.double", &[("traceparent", &format!("00-{trace}-00f067aa0ba902b7-01"))], &row(&[1.0])).await;
    farm.until_workers(|workers| workers.first()?.models.first().map(drop)).await;
    let worker = &farm.ask("workers", &[], &json!({})).await["workers"][0];
    assert_eq!(result["model"], json!({"name": "double", "revision": added["revision"], "digest": added["digest"]}));
    assert_eq!(
        [
            &result["state"],
            &result["cached"],
            &result["attempts"],
            &result["trace_id"],
            &result["worker"],
            &result["flavour"]
        ],
        [&json!("succeeded"), &json!(false), &json!(1), &json!(trace), &worker["id"], &json!("cpu")]
    );
    assert!(["queue_ms", "load_ms", "run_ms"].iter().all(|name| result["timings"][name].is_f64()), "{result}");
    assert_eq!(
        [&worker["pid"], &worker["state"], &worker["flavour"], &worker["slots"]["total"], &worker["models"]],
        [&json!(farm.up.pid), &json!("ready"), &json!("cpu"), &json!(2), &json!(["double"])]
    );
    assert_eq!(farm.ask("models", &[], &json!({})).await, json!({"models": [added]}));
}

#[tokio::test]
async fn refusals_have_a_code_a_cause_and_no_id() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let (good, other_digest) = (row(&[1.0]).to_string(), format!("sha256:{}", "0".repeat(64)));
    for (subject, header, body, code, status, words) in [
        ("run.nope", None, &*good, "unknown_model", "404", "`nope`"),
        ("submit.org.m", None, &good, "unknown_model", "404", "`org.m`"),
        ("run.double", None, "{", "invalid_input", "400", "EOF"),
        ("submit.double", None, "", "invalid_input", "400", "not a JSON object"),
        ("submit.double", Some(("Ortyard-Id", "a.b")), &good, "invalid_input", "400", "not a job id"),
        ("run.double", Some(("Ortyard-Priority", "now")), &good, "invalid_input", "400", "high, normal, low"),
        ("run.double", Some(("Ortyard-Digest", &*other_digest)), &good, "digest_mismatch", "409", "is now sha256:"),
        ("run.double", Some(("Ortyard-Flavour", "gpu")), &good, "no_worker", "503", "`gpu`"),
        ("run.double", Some(("Ortyard-Input", "nothing")), "", "invalid_input", "400", "no object `nothing`"),
        ("job.get.nope", None, "", "unknown_job", "404", "`nope`"),
        ("job.wait.nope", None, "", "unknown_job", "404", "`nope`"),
        ("job.wait.nope", Some(("Ortyard-Wait", "0s")), "", "unknown_job", "404", "`nope`"),
        ("job.get.*", None, "", "invalid_input", "400", "not a job id"),
    ] {
        let reply = farm.raw(subject, header.as_slice(), body.to_owned()).await;
        let (refusal, headers) = (parse(&reply), reply.headers.unwrap());
        assert_fails(&refusal, code, words);
        assert_eq!((&refusal["state"], refusal.get("id")), (&json!("failed"), None));
        assert_eq!(refusal["error"]["retryable"], code == "no_worker");
        assert_eq!(headers.get("Nats-Service-Error-Code").unwrap().as_str(), status);
        assert_eq!(headers.get("Nats-Service-Error").unwrap().as_str(), refusal["error"]["message"]);
    }
}

#[tokio::test]
async fn a_submitted_job_waits_for_a_worker_on_its_capabilitys_subject() {
    let farm = Farm::with(&["--no-worker"]).await;
    let digest = farm.add("double", &graphs::double()).await["digest"].as_str().unwrap()[7..].to_owned();
    assert_fails(&farm.ask("run.double", &[], &row(&[4.0])).await, "no_worker", "ortyard worker");
    let id = farm.submit("double", &row(&[4.0])).await;
    let subject = format!("ortyard.jobs.tensor.double.{digest}.normal-any.{id}");
    let stored = farm.client.connection().last_message("ortyard-jobs", &subject).await.unwrap().unwrap();
    assert_eq!(stored.payload, row(&[4.0]).to_string());
    let queued = json!({"id": id, "state": "queued"});
    assert_eq!(farm.ask(&format!("job.get.{id}"), &[], &json!({})).await, queued);
    assert_eq!(farm.ask(&format!("job.wait.{id}"), &[("Ortyard-Wait", "50ms")], &json!({})).await, queued);
    let queue = &farm.ask("status", &[], &json!({})).await["queues"][0];
    assert!(queue["model"] == "double" && queue["queued"] == 1 && queue["oldest_age_s"].is_f64(), "{queue}");

    let waiting = farm.send(&format!("job.wait.{id}"), &[], &json!({})).await;
    let _worker = farm.worker(&[]).await;
    let result = waiting.result().await;
    assert_eq!(result["output"]["outputs"][0]["data"], json!([8.0]));
    assert_eq!(farm.ask(&format!("job.get.{id}"), &[], &json!({})).await, result);
}

#[tokio::test]
async fn an_id_names_one_job_however_often_it_is_sent() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    farm.add("triple", &graphs::times(3.0)).await;
    let submit = async |model: &str, id: String, value: f64| {
        farm.ask(&format!("submit.{model}"), &[("Ortyard-Id", &id)], &row(&[value])).await
    };
    let receipts =
        futures_util::future::join_all((0..60).map(|n| submit("double", format!("é-{}", n % 20), 1.0))).await;
    assert!(receipts.iter().zip(0..).all(|(receipt, n)| receipt["id"] == format!("é-{}", n % 20)), "{receipts:?}");
    let result = farm.wait("é-7").await;
    assert_eq!(submit("double", "é-7".into(), 1.0).await, json!({"id": "é-7", "state": "succeeded"}));
    assert_fails(&submit("double", "é-7".into(), 2.0).await, "id_conflict", "é-7");
    assert_fails(&submit("triple", "é-7".into(), 1.0).await, "id_conflict", "é-7");
    assert_eq!(farm.wait("é-7").await, result);
    assert_eq!(farm.client.status().await.unwrap().stored_jobs, 20);
}

#[tokio::test]
async fn a_caller_cannot_borrow_the_coordinators_rights() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let id = farm.submit("double", &row(&[1.0])).await;
    farm.wait(&id).await;
    let nats = farm.nats();
    let targets = [
        "$JS.API.STREAM.PURGE.ortyard-results",
        "$KV.ortyard-models.name.double",
        "ortyard.results.forged.result",
        "ortyard.submit.double",
    ];
    let mut heard = futures_util::stream::select_all(
        futures_util::future::try_join_all(targets.map(|target| nats.subscribe(target))).await.unwrap(),
    );
    let subjects = ["ortyard.run.double", "ortyard.run.nope", "ortyard.status", &format!("ortyard.job.get.{id}")];
    for (target, subject) in
        targets.iter().flat_map(|target| subjects.iter().chain(&["$SRV.PING"]).map(move |subject| (target, subject)))
    {
        nats.publish_with_reply(subject.to_string(), *target, row(&[1.0]).to_string().into()).await.unwrap();
    }
    // Newer servers stop the first target themselves.
    farm.up.logged("dropped a request", (targets.len() - 1) * subjects.len() - 1).await;
    nats.request("$SRV.PING", "".into()).await.unwrap();
    assert_eq!(farm.wait(&id).await["state"], "succeeded");
    assert_eq!(farm.output("double", &row(&[1.0])).await["outputs"][0]["data"], json!([2.0]));
    let borrowed = futures_util::FutureExt::now_or_never(heard.next());
    assert!(borrowed.is_none(), "{borrowed:?}");
}

#[tokio::test]
async fn the_coordinator_is_a_nats_service() {
    let farm = Farm::with(&["--no-worker"]).await;
    farm.ask("run.nope", &[], &json!({})).await;
    let ask = async |subject: String| parse(&farm.nats().request(subject, "".into()).await.unwrap());
    let info = ask("$SRV.INFO".into()).await;
    assert_eq!(
        [&info["type"], &info["name"], &info["endpoints"][0]["subject"]],
        ["io.nats.micro.v1.info_response", "ortyard", "ortyard.run.>"]
    );
    let names = info["endpoints"].as_array().unwrap().iter().map(|endpoint| endpoint["name"].as_str().unwrap());
    assert!(names.clone().all(|name| name.parse::<ortyard_shared::Name>().is_ok()), "{names:?}");
    let run = &ask(format!("$SRV.STATS.ortyard.{}", info["id"].as_str().unwrap())).await["endpoints"][0];
    assert_eq!([&run["num_requests"], &run["num_errors"]], [1, 1]);
}

#[tokio::test]
async fn a_malformed_header_does_not_cost_other_callers_their_replies() {
    let farm = Farm::start().await;
    let input = farm.add_slow(0.01).await;
    let runner = farm.inspected().await[0].runners[0].pid;
    signal(runner, Signal::STOP);
    let run = farm.send("run.slow", &[], &input).await;
    farm.until_workers(|workers| workers.first().filter(|worker| worker.slots.active == 1).map(drop)).await;
    let mut socket = std::net::TcpStream::connect(farm.url.trim_start_matches("nats://")).unwrap();
    let head = "NATS/1.0\r\nMy Header: 1\r\n\r\n";
    write!(socket, "CONNECT {{\"headers\":true}}\r\nHPUB ortyard.status x {0} {0}\r\n{head}\r\n", head.len()).unwrap();
    assert!(farm.up.logged("lost the connection", 0).await.contains("requests"));
    signal(runner, Signal::CONT);
    let result = run.result().await;
    assert_eq!([&result["state"], &result["attempts"]], [&json!("succeeded"), &json!(1)]);
    farm.until_workers(|workers| workers.first().map(drop)).await;
}
