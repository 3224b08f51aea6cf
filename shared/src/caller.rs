//! Replies to one request.

use async_nats::{HeaderMap, Subject};
use bytes::Bytes;
use tokio::sync::mpsc;

use crate::limits::HEARTBEAT;
use crate::live::Opened;
use crate::options::{HEARTBEAT_HEADER, LIVE_HEADER, PIECES_HEADER, SEQ_HEADER};
use crate::result::JobResult;
use crate::transfer::Transfer;
use crate::{Code, Failure};

pub struct Caller<'a> {
    pub nats: &'a async_nats::Client,
    /// Known to be safe. `None` for a `submit` that wants no receipt.
    pub reply: Option<Subject>,
    /// Takes the chunks of a caller who is not on NATS.
    channel: Option<mpsc::Sender<(u32, Bytes)>>,
}

impl<'a> Caller<'a> {
    pub fn new(nats: &'a async_nats::Client, reply: Option<Subject>) -> Self {
        Self { nats, reply, channel: None }
    }

    pub fn to_channel(nats: &'a async_nats::Client, chunks: mpsc::Sender<(u32, Bytes)>) -> Self {
        Self { nats, reply: None, channel: Some(chunks) }
    }

    pub async fn answer(&self, body: Bytes) {
        let (size, limit) = (body.len(), self.nats.max_payload());
        if size > limit {
            let message =
                format!("the reply is {size} bytes and this NATS server's limit is {limit}; raise its max_payload");
            return self.refuse(Failure::new(Code::TooLarge, message)).await;
        }
        self.send(None, body).await;
    }

    pub async fn refuse(&self, failure: Failure) {
        let mut headers = HeaderMap::new();
        headers.insert("Nats-Service-Error", failure.message.replace(char::is_control, " "));
        headers.insert("Nats-Service-Error-Code", failure.code.status().to_string());
        self.send(Some(headers), JobResult::refusal(failure).encode()).await;
    }

    pub async fn chunk(&self, seq: u32, body: Bytes) {
        match &self.channel {
            Some(channel) => drop(channel.send((seq, body)).await),
            None => self.send(Some(header(SEQ_HEADER, seq.to_string())), body).await,
        }
    }

    /// Sends the chunks after number `after` that a job would have made, had it not been given its `output`.
    pub async fn chunks_of(&self, output: &[u8], after: u32) {
        for (chunk, seq) in crate::capability::chunks_of(output).into_iter().zip(1..).skip(after as usize) {
            self.chunk(seq, chunk.into()).await;
        }
    }

    pub async fn opened(&self, subject: String) {
        self.send(Some(header(LIVE_HEADER, "true".to_owned())), json(&Opened { subject })).await;
    }

    pub async fn pieces(&self, verb: &str, transfer: &Transfer) {
        self.send(Some(header(PIECES_HEADER, verb.to_owned())), json(transfer)).await;
    }

    /// Sends heartbeats during `work`, if they are `wanted`.
    pub async fn with_heartbeats<T>(&self, wanted: bool, work: impl Future<Output = T>) -> T {
        let heartbeats = async {
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                self.heartbeat().await;
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            never = heartbeats, if wanted => never,
        }
    }

    pub async fn heartbeat(&self) {
        self.send(Some(header(HEARTBEAT_HEADER, "true".to_owned())), Bytes::new()).await;
    }

    async fn send(&self, headers: Option<HeaderMap>, body: Bytes) {
        let Some(reply) = self.reply.clone() else { return };
        let sent = match headers {
            Some(headers) => self.nats.publish_with_headers(reply, headers, body).await,
            None => self.nats.publish(reply, body).await,
        };
        if let Err(error) = sent {
            tracing::warn!(%error, "could not reply");
        }
    }
}

pub fn json(value: &impl serde::Serialize) -> Bytes {
    serde_json::to_vec(value).expect("replies are plain data").into()
}

fn header(name: &'static str, value: String) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(name, value);
    headers
}
