//! `blob.put`, `blob.get` and `blob.delete`: the object store, for callers that may not use it themselves.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_nats::{Message, Subject};
use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::blobs::{BlobRef, check_size, is_own};
use ortyard_shared::caller::{Caller, json};
use ortyard_shared::capability::Input;
use ortyard_shared::failure::quoted;
use ortyard_shared::limits::{MAX_TRANSFERS, MIB};
use ortyard_shared::transfer::{Object, Transfer, Upload};
use ortyard_shared::{Code, Failure};
use tokio::io::{AsyncReadExt, duplex};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use crate::State;

const SILENCE: Duration = Duration::from_secs(30);
const EMPTY: Bytes = Bytes::from_static(b"{}");

/// By their subjects.
#[derive(Default)]
pub struct Transfers(Mutex<HashMap<String, mpsc::Sender<Message>>>);

enum Work {
    Receive(u64),
    Send(BlobRef),
}

pub async fn answer(state: &Arc<State>, verb: &str, body: &[u8]) -> Result<Bytes, Failure> {
    let object = || Input::json(body).parse_json::<Object>(r#"{"name": "…"}"#);
    match verb {
        "put" => match Input::json(body).parse_json(r#"{"size": 1234}"#)? {
            Upload { size: 0 } => Err(Failure::invalid("an empty input needs no object")),
            Upload { size } => check_size("input", size).and_then(|()| begin(state, size, Work::Receive(size))),
        },
        "get" => {
            let Object { name, sha256 } = object()?;
            let blob = state.blobs().confirm(&name, sha256.as_deref()).await?;
            begin(state, blob.size, Work::Send(blob))
        }
        "delete" => match object()?.name {
            name if is_own(&name) => state.blobs().delete(&name).await.map(|()| EMPTY),
            name => Err(Failure::invalid(format!("the object {} is not one that ortyard named", quoted(&name)))),
        },
        _ => Err(Failure::invalid(format!("{} is not one of blob.put, blob.get and blob.delete", quoted(verb)))),
    }
}

fn begin(state: &Arc<State>, size: u64, work: Work) -> Result<Bytes, Failure> {
    let (subject, (sender, requests)) = (state.farm.names.new_transfer(&state.id), mpsc::channel(1));
    let mut open = state.transfers.0.lock().unwrap();
    if open.len() >= MAX_TRANSFERS {
        return Err(Failure::new(
            Code::Busy,
            format!("the coordinator has {MAX_TRANSFERS} transfers open; try again later"),
        ));
    }
    open.insert(subject.clone(), sender);
    let (receipt, owner) = (json(&Transfer { subject: subject.clone(), size }), state.clone());
    state.requests.spawn(async move {
        let mut session = Session { state: &owner, requests, unanswered: None };
        let last = match work {
            Work::Receive(size) => session.receive(size).await,
            Work::Send(blob) => session.send(blob).await,
        };
        owner.transfers.0.lock().unwrap().remove(&subject);
        match last {
            Ok(body) => session.caller().answer(body).await,
            Err(failure) => session.caller().refuse(failure).await,
        }
    });
    Ok(receipt)
}

struct Session<'a> {
    state: &'a State,
    requests: mpsc::Receiver<Message>,
    unanswered: Option<Subject>,
}

impl<'a> Session<'a> {
    async fn next(&mut self) -> Result<Bytes, Failure> {
        let request = tokio::time::timeout(SILENCE, self.requests.recv()).await.ok().flatten();
        let request = request.ok_or_else(|| Failure::unavailable("move an object", "its caller fell silent"))?;
        self.unanswered = request.reply;
        Ok(request.payload)
    }

    fn caller(&mut self) -> Caller<'a> {
        Caller::new(&self.state.farm.nats, self.unanswered.take())
    }

    /// Returns the answer to the last piece.
    async fn receive(&mut self, mut left: u64) -> Result<Bytes, Failure> {
        let ((pieces, mut queued), blobs) = (mpsc::channel(1), self.state.blobs());
        let reader = StreamReader::new(futures_util::stream::poll_fn(|context| queued.poll_recv(context)));
        let take = async move {
            loop {
                let piece = self.next().await?;
                let too_much =
                    || Failure::invalid("a piece is empty, or the pieces are more than the size that was given");
                left = left.checked_sub(piece.len() as u64).filter(|_| !piece.is_empty()).ok_or_else(too_much)?;
                // If the writer has failed, so does the whole.
                let _ = pieces.send(std::io::Result::Ok(piece)).await;
                if left == 0 {
                    return Ok(());
                }
                self.caller().answer(EMPTY).await;
            }
        };
        tokio::try_join!(blobs.put_new("input", reader), take).map(|(blob, ())| json(&blob))
    }

    /// Returns the last piece, which is held back until the object has proved whole.
    async fn send(&mut self, blob: BlobRef) -> Result<Bytes, Failure> {
        let ((mut reader, mut writer), blobs) = (duplex(MIB), self.state.blobs());
        let (most, mut left) = (MIB.min(self.state.farm.inline_limit()) as u64, blob.size);
        let give = async {
            loop {
                let mut piece = vec![0; left.min(most) as usize];
                left -= reader
                    .read_exact(&mut piece)
                    .await
                    .map_err(|error| Failure::unavailable("read an object", error))? as u64;
                self.next().await?;
                if left == 0 {
                    return Ok(Bytes::from(piece));
                }
                self.caller().answer(piece.into()).await;
            }
        };
        tokio::try_join!(blobs.copy(&blob.name, &blob.sha256, &mut writer), give).map(|((), last)| last)
    }
}

pub async fn serve(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let mut pieces = state.front_door.nats.subscribe(state.farm.names.transfers(&state.id)).await?;
    Ok(async move {
        while let Some(piece) = pieces.next().await {
            let Some(reply) = piece.reply.clone().filter(|reply| state.farm.names.is_safe_reply(reply)) else {
                continue;
            };
            let session = state.transfers.0.lock().unwrap().get(piece.subject.as_str()).cloned();
            if session.is_none_or(|session| session.try_send(piece).is_err()) {
                let failure =
                    Failure::unavailable("move a piece", "the transfer is over, or another piece is unanswered");
                Caller::new(&state.farm.nats, Some(reply)).refuse(failure).await;
            }
        }
    })
}
