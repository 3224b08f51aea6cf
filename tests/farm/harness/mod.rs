pub mod collector;
pub mod downloads;
pub mod graphs;
pub mod nvidia;
pub mod pictures;
pub mod process;
pub mod speech;
pub mod tables;
pub mod toys;
mod waiting;
pub mod web;

use std::path::{Path, PathBuf};
use std::time::Duration;

use async_nats::{HeaderMap, Message, Request, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_runner::onnx::proto::Model;

use ortyard_shared::client::Client;
use ortyard_shared::connection::ConnectSettings;
use ortyard_shared::credentials::Credentials;
pub use process::{Daemon, Ran, ortyard, signal};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
use tempfile::TempDir;

/// Only of a farm that listens.
const ADMIN: &str = "data/access/admin.creds";
pub const MINILM: &str = "Xenova/all-MiniLM-L6-v2";
/// Only ends a test that would otherwise hang.
pub const PATIENCE: Duration = Duration::from_secs(180);

pub async fn soon<T>(event: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, event).await.expect("the awaited event never came")
}

pub struct Farm {
    pub up: Daemon,
    pub url: String,
    pub client: Client,
    pub folder: TempDir,
}

impl Farm {
    pub async fn start() -> Self {
        Self::with(&["--slots", "2"]).await
    }

    pub async fn with(flags: &[&str]) -> Self {
        Self::in_folder(tempfile::tempdir().unwrap(), flags).await
    }

    pub async fn in_folder(folder: TempDir, flags: &[&str]) -> Self {
        Self::by(ortyard(), folder, flags).await
    }

    pub async fn by(mut ortyard: tokio::process::Command, folder: TempDir, flags: &[&str]) -> Self {
        let up = Daemon::start(
            ortyard.args(["up", "--port", "0", "--data-dir"]).arg(folder.path().join("data")).args(flags),
        )
        .await;
        Self::of(up, folder).await
    }

    pub async fn of(up: Daemon, folder: TempDir) -> Self {
        let url = up.ready_line.rsplit(' ').next().unwrap().to_owned();
        let admin = std::fs::read(folder.path().join(ADMIN)).ok().map(|json| Credentials::from_json(&json).unwrap());
        Self {
            client: Client::connect(&admin.map_or(ConnectSettings::new(&url), Into::into)).await.unwrap(),
            up,
            url,
            folder,
        }
    }

    pub fn nats(&self) -> &async_nats::Client {
        &self.client.connection().nats
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        write(self.folder.path(), name, bytes)
    }

    /// Runs a command against this farm, in its folder.
    pub async fn cli(&self, arguments: &[&str]) -> Ran {
        let admin = Some(("NATS_CREDS", self.path(ADMIN))).filter(|(_, file)| file.exists());
        Ran::of(ortyard().args(arguments).envs(admin).env("NATS_URL", &self.url).current_dir(self.folder.path())).await
    }

    pub async fn worker(&self, flags: &[&str]) -> Daemon {
        Daemon::start(ortyard().args(["worker", "--server", &self.url]).args(flags)).await
    }

    pub async fn add(&self, name: &str, model: &Model) -> Value {
        let file = format!("{name}.onnx");
        self.write(&file, graphs::encode(model));
        self.cli(&["--json", "model", "add", &file]).await.json()
    }

    pub async fn replace(&self, name: &str, model: &Model) -> Value {
        self.write("replacement.onnx", graphs::encode(model));
        self.cli(&["--json", "model", "add", "replacement.onnx", "--name", name, "--replace"]).await.json()
    }

    pub async fn job(&self, verb: &str, id: &str) -> Value {
        self.ask(&format!("job.{verb}.{id}"), &[], &json!({})).await
    }

    /// How many messages a stream holds.
    pub async fn stored(&self, stream: &str) -> u64 {
        self.client.connection().stream_state(stream).await.unwrap().messages
    }

    pub async fn raw(&self, subject: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Message {
        let request = Request::new().headers(header_map(headers)).payload(body.into()).timeout(Some(PATIENCE));
        self.nats().send_request(format!("ortyard.{subject}"), request).await.unwrap()
    }

    pub async fn ask(&self, subject: &str, headers: &[(&str, &str)], body: &Value) -> Value {
        parse(&self.raw(subject, headers, body.to_string()).await)
    }

    /// The output of a `run` that must succeed.
    pub async fn output(&self, model: &str, body: &Value) -> Value {
        let mut result = self.ask(&format!("run.{model}"), &[], body).await;
        assert_eq!(result["state"], "succeeded", "{result}");
        result["output"].take()
    }

    pub async fn submit(&self, model: &str, body: &Value) -> String {
        self.submit_with(model, &[], body).await
    }

    pub async fn submit_with(&self, model: &str, headers: &[(&str, &str)], body: &Value) -> String {
        let receipt = self.ask(&format!("submit.{model}"), headers, body).await;
        assert_eq!(receipt["state"], "queued", "{receipt}");
        receipt["id"].as_str().unwrap().to_owned()
    }

    pub async fn wait(&self, id: &str) -> Value {
        serde_json::to_value(soon(self.client.wait(&id.parse().unwrap())).await.unwrap()).unwrap()
    }

    /// Sends a request, and returns all its replies as they come.
    pub async fn send(&self, subject: &str, headers: &[(&str, &str)], body: &Value) -> Replies {
        self.send_bytes(subject, headers, body.to_string()).await
    }

    pub async fn send_bytes(&self, subject: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Replies {
        let inbox = self.nats().new_inbox();
        let replies = self.nats().subscribe(inbox.clone()).await.unwrap();
        let subject = format!("ortyard.{subject}");
        self.nats().publish_with_reply_and_headers(subject, inbox, header_map(headers), body.into()).await.unwrap();
        Replies(replies)
    }

    /// Adds the model `slow`, and returns an input that keeps it busy for about `seconds`.
    pub async fn add_slow(&self, seconds: f64) -> Value {
        self.add("slow", &graphs::slow()).await;
        let mut quickest = f64::MAX;
        for _ in 0..3 {
            let result = self.ask("run.slow", &[], &graphs::steps(5000)).await;
            quickest = quickest.min(result["timings"]["run_ms"].as_f64().unwrap_or_else(|| panic!("{result}")));
        }
        graphs::steps((5000.0 * seconds * 1000.0 / quickest) as i64)
    }
}

pub struct Replies(Subscriber);

impl Replies {
    /// The next reply's `Ortyard-Seq`, if it is a chunk, and its body.
    pub async fn next(&mut self) -> (Option<u32>, Value) {
        let reply = soon(self.0.next()).await.unwrap();
        let seq = reply
            .headers
            .as_ref()
            .and_then(|headers| headers.get("Ortyard-Seq"))
            .map(|seq| seq.as_str().parse().unwrap());
        (seq, parse(&reply))
    }

    pub async fn result(mut self) -> Value {
        self.next().await.1
    }
}

pub fn write(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, bytes).unwrap();
    path
}

fn header_map(pairs: &[(&str, &str)]) -> HeaderMap {
    let mut headers = HeaderMap::new();
    pairs.iter().for_each(|(name, value)| headers.insert(*name, *value));
    headers
}

pub fn parse(message: &Message) -> Value {
    serde_json::from_slice(&message.payload).unwrap_or_else(|_| panic!("not JSON: {message:?}"))
}

pub fn tensor(name: &str, datatype: &str, shape: &[usize], data: Value) -> Value {
    json!({"name": name, "datatype": datatype, "shape": shape, "data": data})
}

/// A row for the model `double`.
pub fn row(values: &[f64]) -> Value {
    json!({"inputs": [tensor("x", "FP32", &[1, values.len()], json!(values))]})
}

pub fn floats(list: &Value) -> Vec<f64> {
    list.as_array()
        .unwrap_or_else(|| panic!("not a list: {list}"))
        .iter()
        .map(|value| value.as_f64().unwrap())
        .collect()
}

#[track_caller]
pub fn assert_fails(reply: &Value, code: &str, words: &str) {
    assert_eq!(reply["error"]["code"], code, "{reply}");
    assert!(reply["error"]["message"].as_str().unwrap().contains(words), "{reply}");
}

#[track_caller]
pub fn assert_slow_answer(result: &Value) {
    assert_eq!(result["state"], "succeeded", "{result}");
    assert_close(&floats(&result["output"]["outputs"][0]["data"]), &[graphs::SLOW_ANSWER], 1e-5);
}

#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    let worst = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    assert!(
        worst <= tolerance,
        "off by {worst}: {:?} against {:?}",
        &found[..found.len().min(8)],
        &expected[..expected.len().min(8)]
    );
}
