//! Who may do what on a farm that listens, and on a server of one's own.

use std::os::unix::fs::PermissionsExt;

use ortyard_shared::client::Client;
use ortyard_shared::credentials::Credentials;
use ortyard_shared::{Code, Failure};

use crate::harness::pictures;
use crate::harness::*;

fn credentials(farm: &Farm, role: &str) -> Credentials {
    Credentials::from_json(&std::fs::read(farm.path(&format!("data/access/{role}.creds"))).unwrap()).unwrap()
}

async fn connect(farm: &Farm, role: &str) -> Client {
    Client::connect(&credentials(farm, role).into()).await.unwrap()
}

async fn assert_denied(client: &Client, subject: &str, subscribes: bool) {
    let (farm, subject) = (client.connection(), subject.to_owned());
    let attempt = async {
        let _subscription = if subscribes { Some(farm.nats.subscribe(subject.clone()).await.unwrap()) } else { None };
        if !subscribes {
            farm.tell(subject.clone(), "{}").await;
        }
        std::future::pending::<Result<(), Failure>>().await
    };
    assert_eq!(
        soon(farm.unless_denied(|denied| denied == subject, attempt)).await.unwrap_err().code,
        Code::PermissionDenied
    );
}

#[tokio::test]
async fn a_node_joins_by_one_line_and_each_role_does_its_own_work() {
    let mut farm = Farm::with(&["--listen", "127.0.0.1", "--no-worker"]).await;
    assert!(farm.nats().server_info().tls_required);
    std::fs::create_dir(farm.path("show")).unwrap();
    farm.write_frames(1..=4);
    farm.add("same", &pictures::identity()).await;
    farm.add("double", &graphs::double()).await;

    let line = farm.line("credentials worker --data-dir data").await.succeeded();
    let (word, node) =
        (line.strip_prefix("ORTYARD_JOIN=").unwrap().strip_suffix(" ortyard worker\n").unwrap(), farm.path("node"));
    let library = tokio::task::spawn_blocking(process::onnxruntime).await.unwrap();
    let mut join = ortyard();
    join.arg("worker")
        .env_remove("NATS_URL")
        .env("ORTYARD_JOIN", word)
        .env("ORTYARD_HOME", node)
        .env("ORT_DYLIB_PATH", library);
    let worker = Daemon::start(join.env("ORTYARD_ALLOW_PATH", farm.path("show")).env("ORTYARD_LOG", "debug")).await;

    let as_client = async |line: &str| farm.line(&format!("{line} --creds data/access/client.creds")).await;
    as_client("run same show/in.####.png -o show/out/").await.succeeded();
    assert_eq!(farm.files_in("show/out").len(), 4);
    let large = row(&vec![1.5; 2_500_000]).to_string();
    farm.write("large.json", &large);
    let id = as_client("submit double large.json").await.succeeded();
    as_client(&format!("job get {id} -o large.jsonl")).await.succeeded();
    assert_eq!(std::fs::read_to_string(farm.path("large.jsonl")).unwrap().matches("3.0").count(), 2_500_000);

    let id = farm.advert(&worker).await.id;
    for refused in
        ["model add double.onnx --name other", "model remove double", &format!("drain {id}"), "cache clear", "worker"]
    {
        as_client(refused).await.fails_with("permission_denied");
    }
    for refused in ["model add double.onnx --name other", "model remove double", "coordinator"] {
        farm.line(&format!("{refused} --creds data/access/worker.creds")).await.fails_with("permission_denied");
    }
    assert_eq!(farm.client.models().await.unwrap().len(), 2);

    let runner = farm.advert(&worker).await.runners[0].pid;
    let secrets = ["client", "worker", "admin"].map(|role| credentials(&farm, role).secret);
    for secret in secrets.iter().map(String::as_str).chain([word]) {
        assert_eq!(farm.up.times_logged(secret) + worker.times_logged(secret), 0);
        #[cfg(target_os = "linux")]
        for (pid, part) in [(runner, "cmdline"), (runner, "environ"), (farm.up.nats_pid(0).await, "cmdline")] {
            assert!(!String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{part}")).unwrap()).contains(secret));
        }
    }
    farm.line(&format!("drain {id} --now --creds data/access/worker.creds")).await.succeeded();
    assert!(!process::is_running(runner));
    for file in farm.files_in("data/access") {
        assert_eq!(farm.path("data/access").join(file).metadata().unwrap().permissions().mode() & 0o077, 0);
    }

    farm.up.stop(Signal::TERM).await;
    let farm = Farm::in_folder(farm.folder, &["--listen", "127.0.0.1", "--no-worker"]).await;
    assert_eq!(credentials(&farm, "worker").secret, secrets[1]);
}

#[tokio::test]
async fn a_client_cannot_read_replies_pull_jobs_or_forge_results() {
    let farm = Farm::with(&["--listen", "127.0.0.1", "--no-worker"]).await;
    farm.add("double", &graphs::double()).await;
    let (client, other, worker) =
        (connect(&farm, "client").await, connect(&farm, "client").await, connect(&farm, "worker").await);
    let id = other
        .submit(&"double".parse().unwrap(), row(&[1.0]).to_string().into(), &Default::default())
        .await
        .unwrap()
        .id
        .unwrap();

    let inbox = other.connection().nats.new_inbox();
    for subject in [
        ">",
        "*.*.*",
        "_INBOX.>",
        "_INBOX_client.>",
        "_INBOX_client.*.*",
        "_INBOX_worker.>",
        &inbox,
        "ortyard.run.>",
        "ortyard.stored.>",
        "$SYS.REQ.USER.AUTH",
    ] {
        assert_denied(&client, subject, true).await;
    }
    let (result, name) = (format!("ortyard.results.{id}.result"), "$KV.ortyard-models.name.double");
    for subject in [
        "$JS.API.CONSUMER.MSG.NEXT.ortyard-jobs.x",
        "$JS.API.INFO",
        "$O.ortyard-blobs.C.x",
        &result,
        "ortyard.reports.x",
        "ortyard.farm.adverts",
        name,
        &inbox,
    ] {
        assert_denied(&client, subject, false).await;
    }
    for subject in [
        name,
        "$O.ortyard-model-files.M.x",
        "$JS.API.DIRECT.GET.OBJ_ortyard-blobs",
        "$JS.API.STREAM.UPDATE.ortyard-results",
    ] {
        assert_denied(&worker, subject, false).await;
    }
    // Nor does a reply go where the client may not.
    let nats = &client.connection().nats;
    for subject in ["ortyard.status", "ortyard.blob.get", "ortyard.cache.stats", "$SRV.PING"] {
        nats.publish_with_reply(subject, result.clone(), "{}".into()).await.unwrap();
    }
    client.status().await.unwrap();
    assert_eq!(farm.job("get", id.as_str()).await["state"], "queued");

    let stranger = Credentials { secret: "guess".into(), ..credentials(&farm, "client") };
    assert!(Client::connect(&stranger.into()).await.err().unwrap().to_string().contains("authorization violation"));
    let ca = farm.path("data/access/ca.pem");
    Ran::of(ortyard().args(["status", "--server", &farm.url, "--tls-ca"]).arg(ca)).await.fails_with("give credentials");
    Ran::of(ortyard().args(["status", "--server", &farm.url])).await.fails_with("certificate");
}

#[tokio::test]
async fn the_printed_permissions_run_a_farm_in_a_domain_and_a_denied_inbox_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let common = ["--prefix", "studio", "--js-domain", "Hub"];
    let (mut users, key) = (String::new(), nkeys::KeyPair::new_user());
    for (role, login) in [
        ("admin", "user: a, password: pa".to_owned()),
        ("worker", format!("nkey: {}", key.public_key())),
        ("client", "user: c, password: pc".to_owned()),
    ] {
        let granted = Ran::of(ortyard().args(["permissions", role, "--user", "c"]).args(common)).await.succeeded();
        users += &format!("{{ {login}\n{granted} }}\n");
    }
    write(folder.path(), "worker.nk", format!("{}\r\n", key.seed().unwrap()));
    let settings =
        format!("jetstream {{ domain: Hub, store_dir: {:?} }}\nauthorization {{ users: [{users}] }}", folder.path());
    let (_server, address) = crate::doctor::server_with(folder.path(), &settings).await;
    let command = |line: &str| {
        let mut command = ortyard();
        command.args(line.split(' ')).args(common).env("NATS_URL", &address).current_dir(folder.path());
        command
    };
    let (admin, client) = ("--user a --password pa --inbox-prefix _INBOX_admin", "--user c --password pc");
    let coordinator = Daemon::start(&mut command(&format!("coordinator --cache nats {admin}"))).await;
    let worker = Daemon::start(&mut command("worker --nkey worker.nk --inbox-prefix _INBOX_worker")).await;
    write(folder.path(), "double.onnx", graphs::encode(&graphs::double()));
    Ran::of(&mut command(&format!("model add double.onnx {admin}"))).await.succeeded();
    write(folder.path(), "rows.jsonl", format!("{}\n{}\n", row(&[4.0]), row(&vec![4.0; 400_000])));
    let rows = Ran::of(&mut command(&format!("run double rows.jsonl {client} --inbox-prefix _INBOX_client.c")))
        .await
        .succeeded();
    assert_eq!(rows.matches("8.0").count(), 400_001);
    assert_eq!(coordinator.times_logged("iolation") + worker.times_logged("iolation"), 0);

    Ran::of(&mut command(&format!("status {client}"))).await.fails_with("--inbox-prefix");
    Ran::of(&mut command("worker --nkey worker.nk")).await.fails_with("--inbox-prefix");
}

#[tokio::test]
async fn an_object_moves_in_pieces_and_a_broken_transfer_is_refused() {
    let farm = Farm::with(&["--no-worker"]).await;
    let begin = async |verb: &str, body: Value| {
        farm.ask(&format!("blob.{verb}"), &[], &body).await["subject"].as_str().unwrap().to_owned()
    };
    let piece = async |subject: &str, bytes: &'static str| {
        farm.raw(subject.strip_prefix("ortyard.").unwrap(), &[], bytes).await
    };
    let subject = begin("put", json!({"size": 5})).await;
    assert_eq!(parse(&piece(&subject, "abc").await), json!({}));
    let object = parse(&piece(&subject, "de").await);
    assert_eq!(object["sha256"], ortyard_shared::Digest::of(b"abcde").hex());
    assert_fails(&parse(&piece(&subject, "f").await), "unavailable", "over");
    assert_eq!(piece(&begin("get", object.clone()).await, "").await.payload, "abcde");
    farm.ask("blob.delete", &[], &object).await;
    assert_fails(&farm.ask("blob.get", &[], &object).await, "invalid_input", "removed");

    assert_fails(
        &parse(&piece(&begin("put", json!({"size": 2})).await, "abc").await),
        "invalid_input",
        "more than the size",
    );
    assert_fails(&farm.ask("blob.put", &[], &json!({"size": 1u64 << 31})).await, "too_large", "limit");
    assert!(ortyard_shared::blobs::Bucket::blobs(farm.client.connection()).list().await.unwrap().is_empty());
}
