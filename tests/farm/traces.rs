//! Spans, as a collector gets them.

use futures_util::future::join_all;

use crate::harness::collector::{Collector, Span, traced_to};
use crate::harness::toys::{toy_folder, toy_graph};
use crate::harness::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";

async fn farm_for(endpoint: &str, flags: &[&str]) -> Farm {
    Farm::by(traced_to(endpoint), tempfile::tempdir().unwrap(), flags).await
}

/// Each span as its service and the names on the way to it, sorted. One without its parent is a panic.
fn paths(spans: &[Span], root: &str) -> Vec<String> {
    let path = |span: &Span| {
        let mut span = span;
        let (service, mut names) = (span.service.replace("ortyard-", ""), vec![span.name.clone()]);
        while span.parent != root {
            span = spans.iter().find(|other| other.id == span.parent).unwrap_or_else(|| panic!("{span:?} is alone"));
            names.insert(0, span.name.clone());
        }
        format!("{} ({service})", names.join(" > "))
    };
    let mut paths = Vec::from_iter(spans.iter().map(path));
    paths.sort();
    paths
}

#[tokio::test]
async fn one_trace_runs_from_the_command_to_the_stored_result_and_holds_no_input() {
    let collector = Collector::start().await;
    let mut farm = farm_for(&collector.url, &["--cache", "memory"]).await;
    toy_folder(&farm, "toy", &toy_graph(false), &[], Some("mean_tokens"));
    farm.cli(&["model", "add", "toy"]).await.succeeded();
    let job = farm.write("job.txt", "a private");
    let ran = Ran::of(traced_to(&collector.url).args(["submit", "--server", &farm.url, "toy"]).arg(job)).await;
    let link = ran.stderr.lines().find_map(|line| line.strip_prefix("trace: ")).unwrap().to_owned();
    let result = farm.wait(ran.succeeded().trim()).await;
    let trace = result["trace_id"].as_str().unwrap();
    assert_eq!(link, format!("http://127.0.0.1:16686/trace/{trace}"));
    let refused = farm.ask("run.toy", &[], &json!({"private": 1})).await;
    assert_fails(&refused, "invalid_input", "private");

    // What is left is sent on the way out.
    assert_eq!(farm.up.stop(Signal::TERM).await, Some(0));
    let spans = collector.trace(trace);
    let found = Vec::from_iter(paths(&spans, "").iter().map(|path| path.replace("ortyard submit > submit toy > ", "")));
    let expected = [
        "ortyard submit (client)",
        "ortyard submit > submit toy (coordinator)",
        "admit (coordinator)",
        "admit > cache (coordinator)",
        "process toy (worker)",
        "process toy > inference (runner)",
        "process toy > load model (worker)",
        "process toy > load model > fetch model (worker)",
        "process toy > load model > start runner (runner)",
        "process toy > postprocess (runner)",
        "process toy > preprocess (runner)",
        "process toy > slot wait (worker)",
        "queue wait (worker)",
        "store result (worker)",
    ];
    assert_eq!(found, expected);
    let tried = &collector.named("process toy", 1).await[0].attributes;
    assert_eq!(json!([tried["ortyard.job.id"], tried["ortyard.model"]]), json!([result["id"], "toy"]));
    assert_eq!(tried["ortyard.worker"], result["worker"]);
    let refusal = &collector.named("run toy", 1).await[0];
    assert!(refusal.is_error && refusal.attributes["error.type"] == "invalid_input", "{refusal:?}");
    assert!(!collector.has_heard("private"));
}

#[tokio::test]
async fn the_callers_traceparent_is_followed_in_any_letter_case_and_so_is_its_choice_not_to_sample() {
    let collector = Collector::start().await;
    let mut farm = farm_for(&collector.url, &[]).await;
    farm.add("double", &graphs::double()).await;
    let unsampled = "1".repeat(32);
    for (header, trace, flags) in [("traceparent", TRACE, 1), ("TraceParent", TRACE, 1), ("traceparent", &unsampled, 0)]
    {
        let result = farm.ask("run.double", &[(header, &format!("00-{trace}-{CALLER}-0{flags}"))], &row(&[1.0])).await;
        assert_eq!((&result["trace_id"], &result["state"]), (&json!(trace), &json!("succeeded")));
    }
    farm.up.stop(Signal::TERM).await;
    let found = paths(&collector.trace(TRACE), CALLER);
    assert_eq!(found.iter().filter(|path| *path == "run double > process double > inference (runner)").count(), 2);
    assert!(collector.trace(&unsampled).is_empty());
}

#[tokio::test]
async fn the_try_of_a_killed_worker_is_a_failed_sibling_of_the_next() {
    let collector = Collector::start().await;
    let mut farm = farm_for(&collector.url, &["--no-worker"]).await;
    let start_worker = async || Daemon::start(traced_to(&collector.url).args(["worker", "--server", &farm.url])).await;
    let mut first = start_worker().await;
    let (input, parent) = (farm.add_slow(2.0).await, format!("00-{TRACE}-{CALLER}-01"));
    let id = farm.submit_with("slow", &[("traceparent", &parent)], &input).await;
    signal(farm.busy_runner(&[]).await.1, Signal::STOP);
    farm.until_running(&id).await;
    first.stop(Signal::KILL).await;
    let mut second = start_worker().await;
    assert_slow_answer(&farm.wait(&id).await);
    second.stop(Signal::TERM).await;
    farm.up.stop(Signal::TERM).await;

    let spans = collector.trace(TRACE);
    assert_eq!(paths(&spans, CALLER).iter().filter(|path| *path == "submit slow > process slow (worker)").count(), 2);
    assert!(spans.iter().any(|span| span.name == "store result"));
    let tries = Vec::from_iter(spans.iter().filter(|span| span.name == "process slow"));
    let told = |key: &str| Vec::from_iter(tries.iter().map(|span| span.attributes.get(key).map(String::as_str)));
    assert_eq!(
        (told("ortyard.attempt"), told("error.type")),
        (vec![Some("1"), Some("2")], vec![Some("worker_lost"), None])
    );
    assert_ne!(told("ortyard.worker")[0], told("ortyard.worker")[1]);
}

#[tokio::test]
async fn every_try_of_a_job_that_kills_its_runner_has_one_span() {
    let collector = Collector::start().await;
    let mut farm = farm_for(&collector.url, &[]).await;
    farm.add("slow", &graphs::slow()).await;
    assert_fails(&farm.kill_every_try().await, "runner_crashed", "SIGKILL");
    farm.up.stop(Signal::TERM).await;
    let tries = collector.named("process slow", 1).await;
    let told =
        tries.iter().map(|span| format!("{} {}", span.attributes["ortyard.attempt"], span.attributes["error.type"]));
    assert_eq!(
        Vec::from_iter(told),
        Vec::from_iter((1..=ortyard_shared::limits::MAX_CRASHES + 1).map(|number| format!("{number} runner_crashed")))
    );
}

#[tokio::test]
async fn a_try_that_is_cancelled_has_its_span() {
    let collector = Collector::start().await;
    let farm = farm_for(&collector.url, &[]).await;
    farm.add("slow", &graphs::slow()).await;
    let id = farm.submit("slow", &graphs::endless()).await;
    farm.until_running(&id).await;
    farm.job("cancel", &id).await;
    assert_eq!(collector.named("process slow", 1).await[0].attributes["error.type"], "cancelled");
}

#[tokio::test]
async fn a_batch_links_to_its_jobs() {
    let collector = Collector::start().await;
    let farm = farm_for(&collector.url, &["--slots", "4", "--model-slots", "rows=1"]).await;
    farm.write("rows.onnx", graphs::encode(&graphs::slow_rows()));
    farm.cli(&["model", "add", "rows.onnx", "--batch-rows"]).await.succeeded();
    let input = row(&[1.0]);
    farm.output("rows", &input).await;
    let runner = farm.until_workers(|workers| Some(workers[0].runners.first()?.pid)).await;
    signal(runner, Signal::STOP);
    join_all((0..3).map(|_| farm.submit("rows", &input))).await;
    farm.until_workers(|workers| (workers[0].slots.waiting_runs == 2).then_some(())).await;
    signal(runner, Signal::CONT);
    let (links, tries) =
        (collector.named("batch rows", 1).await.remove(0).links, collector.named("process rows", 4).await);
    assert!(links.len() > 1 && links.iter().all(|link| tries[1..].iter().any(|span| span.id == *link)), "{links:?}");
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_no_job_and_no_exit() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = traced_to(&format!("http://{}", silent.local_addr().unwrap()));
    // Anything that waited for it would outlast the test's patience.
    command.env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000").env("OTEL_BSP_MAX_QUEUE_SIZE", "16");
    let mut farm = Farm::by(command, tempfile::tempdir().unwrap(), &[]).await;
    farm.add("double", &graphs::double()).await;
    for number in 0..200 {
        assert_eq!(farm.output("double", &row(&[number.into()])).await["outputs"][0]["data"][0], f64::from(2 * number));
    }
    assert_eq!(farm.up.stop(Signal::TERM).await, Some(0));
}
