//! Starting and stopping, alone and on other people's servers.

use std::os::unix::fs::PermissionsExt;

use ortyard_provision::nats_process::{DataFolder, Door, NatsProcess, NatsSettings};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::harness::process::is_running;
use crate::harness::*;

#[tokio::test]
async fn up_is_safe_by_default_and_leaves_no_process() {
    let mut farm = Farm::with(&["--http-port", "0"]).await;
    farm.add("double", &graphs::double()).await;
    farm.output("double", &row(&[1.0])).await;
    assert_eq!(farm.nats().server_info().host, "127.0.0.1");
    assert!(
        std::fs::read_to_string(farm.path("data/nats-server.conf")).unwrap().contains(r#"sync_interval: "always""#)
    );
    assert_eq!(farm.path("data").metadata().unwrap().permissions().mode() & 0o077, 0);
    let mut http =
        tokio::net::TcpStream::connect(farm.up.logged_field("serving HTTP", 0, "address").await).await.unwrap();
    let mut response = String::new();
    http.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await.unwrap();
    http.read_to_string(&mut response).await.unwrap();
    assert!(response.starts_with("HTTP/1.0 200"), "{response}");

    let port = farm.url.rsplit(':').next().unwrap();
    farm.cli(&["up", "--port", "0", "--data-dir", "data"]).await.fails_with("another `ortyard up` is using");
    farm.cli(&["up", "--port", port, "--data-dir", "other"]).await.fails_with("give --port");
    let children = [farm.up.nats_pid(0).await, farm.inspected().await[0].runners[0].pid];
    assert_eq!(children.map(is_running), [true, true]);
    assert_eq!(farm.up.stop(Signal::INT).await, Some(0));
    assert_eq!(children.map(is_running), [false, false]);
}

#[tokio::test]
async fn roles_run_apart_with_credentials_and_a_prefix() {
    let folder = tempfile::tempdir().unwrap();
    let program = tokio::task::spawn_blocking(process::nats_server);
    let settings = NatsSettings {
        program: program.await.unwrap(),
        port: 0,
        data: DataFolder::claim(folder.path().join("data")).unwrap(),
        door: Door::Private("secret".into()),
    };
    let nats = NatsProcess::start(settings).await.unwrap();
    let command = |token: &str, arguments: &[&str]| {
        let mut command = ortyard();
        command
            .args(arguments)
            .env("NATS_URL", format!("nats://{token}@127.0.0.1:{}", nats.port()))
            .env("ORTYARD_PREFIX", "studio")
            .current_dir(folder.path());
        command
    };
    let refused = Ran::of(&mut command("guess", &["coordinator"])).await;
    refused.fails_with("authorization violation");
    assert!(!refused.stderr.contains("guess"));
    let _worker = Daemon::start(&mut command("secret", &["worker"])).await;
    Ran::of(&mut command("secret", &["status"])).await.fails_with("no coordinator answers");
    let mut first = Daemon::start(&mut command("secret", &["coordinator"])).await;
    let _second = Daemon::start(&mut command("secret", &["coordinator"])).await;
    write(folder.path(), "double.onnx", graphs::encode(&graphs::double()));
    write(folder.path(), "rows.jsonl", format!("{}\n", row(&[4.0])).repeat(50));
    Ran::of(&mut command("secret", &["model", "add", "double.onnx"])).await.succeeded();
    for round in 0..2 {
        let rows =
            process::json_lines(&Ran::of(&mut command("secret", &["run", "double", "rows.jsonl"])).await.succeeded());
        assert_eq!(rows.iter().filter(|row| row["outputs"][0]["data"] == json!([8.0])).count(), 50);
        if round == 0 {
            assert_eq!(first.stop(Signal::TERM).await, Some(0));
        }
    }
}

#[tokio::test]
async fn an_old_server_is_refused_by_name() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("nats://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let (reader, mut writer) = socket.split();
            let mut lines = BufReader::new(reader).lines();
            writer
                .write_all(b"INFO {\"version\":\"2.14.0\",\"max_payload\":1048576,\"headers\":true}\r\n")
                .await
                .unwrap();
            while let Ok(Some(line)) = lines.next_line().await {
                if line == "PING" {
                    let _ = writer.write_all(b"PONG\r\n").await;
                }
            }
        }
    });
    for role in ["coordinator", "worker"] {
        let refused = Ran::of(ortyard().args([role, "--server", &url])).await;
        refused.fails_with("nats-server 2.14.0 at");
        refused.fails_with("needs 2.14.1 or later");
    }
}

#[tokio::test]
async fn a_named_program_or_library_that_cannot_work_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let old = write(folder.path(), "nats-server", "#!/bin/sh\necho nats-server: v2.9.10\n");
    std::fs::set_permissions(&old, PermissionsExt::from_mode(0o755)).unwrap();
    for (variable, words) in
        [("ORTYARD_NATS_SERVER", "nats-server 2.9.10 is too old"), ("ORT_DYLIB_PATH", "cannot load ONNX Runtime")]
    {
        Ran::of(ortyard().args(["up", "--port", "0", "--data-dir"]).arg(folder.path()).env(variable, &old))
            .await
            .fails_with(words);
    }
}

#[tokio::test]
async fn each_stage_of_a_job_is_a_span_in_the_json_log() {
    let folder = tempfile::tempdir().unwrap();
    let model = write(folder.path(), "double.onnx", graphs::encode(&graphs::double()));
    let input = write(folder.path(), "row.json", row(&[1.0]).to_string());
    let ran = Ran::of(
        ortyard()
            .args(["run", "--local"])
            .args([model, input])
            .env("ORTYARD_LOG", "debug")
            .env("ORTYARD_LOG_FORMAT", "json"),
    )
    .await;
    let lines = process::json_lines(&ran.stderr);
    assert!(lines.iter().any(|line| line["fields"]["message"] == "model placed" && line["fields"]["operators"] == 1));
    for stage in ["admit", "run", "queue", "execute", "load", "fetch", "split", "batch"] {
        assert!(lines.iter().any(|line| line["span"]["name"] == stage), "no span {stage} in {}", ran.stderr);
    }
}
