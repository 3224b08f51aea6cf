//! A run, a submitted job and a stream, on the stock NATS client: `cargo run --example embed`.

use std::env;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, bail};
use async_nats::{ConnectOptions, HeaderMap, Message};
use futures_util::StreamExt;
use serde_json::{Value, json};

const MODEL: &str = "all-minilm-l6-v2";
const TIMEOUT: Duration = Duration::from_secs(60);

fn encode(texts: &[impl AsRef<str>]) -> Vec<u8> {
    json!({"texts": Value::from_iter(texts.iter().map(AsRef::as_ref))}).to_string().into_bytes()
}

fn decode(reply: &Message) -> anyhow::Result<Value> {
    let body: Value = serde_json::from_slice(&reply.payload).context("the reply is not JSON")?;
    if let Some(error) = body.get("error") {
        bail!("{}: {}", error["code"], error["message"]);
    }
    Ok(body)
}

fn header(name: &'static str, value: &str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(name, value);
    headers
}

fn items(output: &Value) -> anyhow::Result<&Vec<Value>> {
    output["items"].as_array().context("the reply has no items")
}

fn show(label: &str, result: &Value) -> anyhow::Result<()> {
    let vector: Vec<f32> = serde_json::from_value(items(&result["output"])?[0]["vector"].clone())?;
    println!("{label}: {} dimensions, first {:.4}", vector.len(), vector[0]);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = env::var("NATS_URL").unwrap_or_else(|_| "nats://127.0.0.1:4222".to_owned());
    let options = env::var("NATS_TOKEN").map(ConnectOptions::with_token).unwrap_or_default();
    let client = options.request_timeout(Some(TIMEOUT)).connect(url).await?;
    let (run, submit) = (format!("ortyard.run.{MODEL}"), format!("ortyard.submit.{MODEL}"));

    show("run", &decode(&client.request(run.clone(), encode(&["hello"]).into()).await?)?)?;

    // With an id of your own, it is safe to submit again after a timeout.
    let id = format!("example-{}", SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos());
    decode(&client.request_with_headers(submit, header("Ortyard-Id", &id), encode(&["goodbye"]).into()).await?)?;
    show("submit", &decode(&client.request(format!("ortyard.job.wait.{id}"), "".into()).await?)?)?;

    // Chunks are numbered replies. The reply without a number is the result.
    let texts: Vec<String> = (0..80).map(|number| format!("text {number}")).collect();
    let inbox = client.new_inbox();
    let mut replies = client.subscribe(inbox.clone()).await?;
    client.publish_with_reply_and_headers(run, inbox, header("Ortyard-Stream", "true"), encode(&texts).into()).await?;
    loop {
        let reply = tokio::time::timeout(TIMEOUT, replies.next()).await?.context("the connection closed")?;
        let body = decode(&reply)?;
        if reply.headers.is_none_or(|headers| headers.get("Ortyard-Seq").is_none()) {
            println!("stream: {} vectors", items(&body["output"])?.len());
            return Ok(());
        }
        println!("chunk: {} vectors from {}", items(&body)?.len(), body["offset"]);
    }
}
