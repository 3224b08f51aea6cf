use std::path::Path;

use tokio::io::AsyncBufReadExt;

use crate::harness::*;

pub fn check<'a>(report: &'a Value, id: &str) -> &'a Value {
    report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["id"] == id)
        .unwrap_or_else(|| panic!("no {id} in {report}"))
}

async fn doctor(command: &mut tokio::process::Command) -> Value {
    let ran = Ran::of(command.arg("--json")).await;
    let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
    assert_eq!(ran.code, i32::from(report["status"] == "error"));
    for check in report["checks"].as_array().unwrap() {
        assert_eq!(check["fix"].is_string(), check["status"] == "warn" || check["status"] == "fail", "{check}");
    }
    report
}

#[track_caller]
fn assert_statuses(report: &Value, expected: &[(&str, &str)]) {
    expected.iter().for_each(|(id, status)| assert_eq!(check(report, id)["status"], *status, "{}", check(report, id)));
}

#[tokio::test]
async fn a_healthy_farm_passes_under_stable_ids() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let report = doctor(ortyard().args(["doctor", "double", "--server", &farm.url])).await;
    assert_eq!([&report["schema_version"], &report["status"]], [&json!(1), &json!("ok")], "{report}");
    let ids: Vec<&str> =
        report["checks"].as_array().unwrap().iter().map(|check| check["id"].as_str().unwrap()).collect();
    let documented = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/doctor.md")).unwrap();
    assert!(ids.len() == 30 && ids.iter().all(|id| documented.contains(&format!("`{id}`"))), "{ids:?}");
    assert_statuses(
        &report,
        &["runtime.linkage", "nats.permissions", "nats.disk_sync", "farm.workers", "model.readable", "model.plan"]
            .map(|id| (id, "pass")),
    );
    farm.cli(&["doctor", "nope"]).await.fails_with("1 of 30 checks failed");
}

#[tokio::test]
async fn it_writes_and_downloads_nothing_and_skips_what_it_cannot_reach() {
    let folder = tempfile::tempdir().unwrap();
    let hub = downloads::serve(Vec::new(), &[downloads::Manner::Whole]).await;
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for server in ["127.0.0.1:1".to_owned(), silent.local_addr().unwrap().to_string()] {
        let mut command = ortyard();
        command
            .args(["doctor", MINILM, "--server", &server])
            .env("ORTYARD_HOME", folder.path().join("home"))
            .env("TMPDIR", folder.path());
        let report =
            doctor(command.env("HF_ENDPOINT", &hub.url).env("ORTYARD_MIRROR", &hub.url).env_remove("ORT_DYLIB_PATH"))
                .await;
        assert_statuses(
            &report,
            &[
                ("runtime.library", "warn"),
                ("runtime.linkage", "skip"),
                ("nats.reachable", "fail"),
                ("nats.version", "skip"),
            ],
        );
        assert_statuses(
            &report,
            &[
                ("farm.workers", "skip"),
                ("model.readable", "warn"),
                ("model.plan", "skip"),
                ("folders.writable", "pass"),
            ],
        );
    }
    assert_eq!((folder.path().read_dir().unwrap().count(), hub.requests.borrow().len()), (0, 0));
}

#[tokio::test]
async fn a_damaged_library_model_or_home_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let library = std::fs::read(tokio::task::spawn_blocking(process::onnxruntime).await.unwrap()).unwrap();
    let cut = write(folder.path(), "cut.so", &library[..library.len() / 2]);
    let report = doctor(ortyard().arg("doctor").env("ORT_DYLIB_PATH", &cut).env("ORTYARD_HOME", &cut)).await;
    assert_statuses(&report, &[("runtime.library", "fail"), ("runtime.linkage", "fail"), ("folders.writable", "fail")]);

    let of_model = async |name: &str| {
        doctor(ortyard().arg("doctor").arg(folder.path().join(name)).args(["--pooling", "mean", "--max-tokens", "9"]))
            .await
    };
    let put = |name: &str, bytes: &[u8]| drop(write(folder.path(), name, bytes));
    put("text.onnx", b"not a model");
    assert_statuses(
        &of_model("text.onnx").await,
        &[("model.readable", "pass"), ("model.onnx_header", "fail"), ("model.config", "skip")],
    );
    put("short/model.onnx", &crate::models::with_weights_in("w.data"));
    put("short/w.data", b"12");
    let report = of_model("short").await;
    assert!(check(&report, "model.external_data")["summary"].as_str().unwrap().contains("2 of 4 bytes"), "{report}");
    put("words/model.onnx", &graphs::encode(&crate::harness::toys::toy_graph(false)));
    put("words/tokenizer.json", b"{}");
    assert_statuses(
        &of_model("words").await,
        &[("model.config", "pass"), ("model.tokenizer", "fail"), ("model.plan", "skip")],
    );
    put("words/config.json", b"{");
    assert_statuses(
        &of_model("words").await,
        &[("model.external_data", "pass"), ("model.config", "fail"), ("model.tokenizer", "skip")],
    );
}

pub async fn server_with(folder: &Path, config: &str) -> (tokio::process::Child, String) {
    let mut command = tokio::process::Command::new(tokio::task::spawn_blocking(process::nats_server).await.unwrap());
    command
        .args(["-a", "127.0.0.1", "-p", "-1", "-c"])
        .arg(write(folder, "nats.conf", config))
        .stderr(std::process::Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    let mut log = tokio::io::BufReader::new(child.stderr.take().unwrap()).lines();
    loop {
        if let Some((_, address)) = log.next_line().await.unwrap().unwrap().split_once("client connections on ") {
            tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
            return (child, address.to_owned());
        }
    }
}

#[tokio::test]
async fn an_unfit_server_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let users = r#"authorization { users: [{user: u, password: p, permissions: {publish: {deny: ["$JS.ACK.>"]}}}] }"#;
    let (_server, address) = server_with(folder.path(), &format!("max_payload: 65536\n{users}")).await;
    let report = doctor(ortyard().args(["doctor", "--server", &format!("nats://u:p@{address}")])).await;
    assert_statuses(
        &report,
        &[
            ("nats.version", "pass"),
            ("nats.jetstream", "fail"),
            ("nats.max_payload", "warn"),
            ("nats.disk_sync", "skip"),
        ],
    );
    assert_statuses(&report, &[("farm.coordinators", "fail"), ("farm.workers", "skip")]);
    assert_eq!(
        check(&report, "nats.permissions")["details"],
        json!(["the role worker needs $JS.ACK.ortyard-jobs.*.1.1.1.1.0"])
    );
    assert_statuses(&doctor(ortyard().args(["doctor", "--server", &address])).await, &[("nats.reachable", "fail")]);
}
