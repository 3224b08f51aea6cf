//! `blob.put`, `blob.get` and `blob.delete`: the object store, for callers that may not use it themselves.

pub mod large_run;
mod session;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_nats::Message;
use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::blobs::{check_size, is_own};
use ortyard_shared::caller::{Caller, json};
use ortyard_shared::capability::Input;
use ortyard_shared::failure::quoted;
use ortyard_shared::limits::MAX_TRANSFERS;
use ortyard_shared::transfer::{Object, Transfer, Upload};
use ortyard_shared::{Code, Failure};
use session::Session;
use tokio::sync::mpsc;

use crate::State;

const EMPTY: Bytes = Bytes::from_static(b"{}");

/// By their subjects.
#[derive(Default)]
pub struct Transfers(Mutex<HashMap<String, mpsc::Sender<Message>>>);

impl Transfers {
    /// It stays open until a [`Session`] that is made of it ends.
    fn open(&self, state: &State, size: u64) -> Result<(Transfer, mpsc::Receiver<Message>), Failure> {
        let (subject, (sender, requests)) = (state.farm.names.new_transfer(&state.id), mpsc::channel(1));
        let mut open = self.0.lock().unwrap();
        if open.len() >= MAX_TRANSFERS {
            let message = format!("the coordinator has {MAX_TRANSFERS} transfers open; try again later");
            return Err(Failure::new(Code::Busy, message));
        }
        open.insert(subject.clone(), sender);
        Ok((Transfer { subject, size }, requests))
    }

    fn close(&self, subject: &str) {
        self.0.lock().unwrap().remove(subject);
    }
}

pub async fn answer(state: &Arc<State>, verb: &str, body: &[u8]) -> Result<Bytes, Failure> {
    let object = || Input::json(body).parse_json::<Object>(r#"{"name": "…"}"#);
    let (size, to_give) = match verb {
        "put" => match Input::json(body).parse_json(r#"{"size": 1234}"#)? {
            Upload { size: 0 } => return Err(Failure::invalid("an empty input needs no object")),
            Upload { size } => check_size("input", size).map(|()| (size, None))?,
        },
        "get" => {
            let Object { name, sha256 } = object()?;
            state.blobs().confirm(&name, sha256.as_deref()).await.map(|blob| (blob.size, Some(blob)))?
        }
        "delete" => {
            return match object()?.name {
                name if is_own(&name) => state.blobs().delete(&name).await.map(|()| EMPTY),
                name => Err(Failure::invalid(format!("the object {} is not one that ortyard named", quoted(&name)))),
            };
        }
        _ => {
            return Err(Failure::invalid(format!("{} is not one of blob.put, blob.get and blob.delete", quoted(verb))));
        }
    };
    let (opened, owner) = (state.transfers.open(state, size)?, state.clone());
    let receipt = json(&opened.0);
    state.requests.spawn(async move {
        let mut session = Session::new(&owner, opened);
        let last = match to_give {
            Some(blob) => session.give_object(blob).await,
            None => session.take_into_object().await.map(|blob| json(&blob)),
        };
        session.end(last).await;
    });
    Ok(receipt)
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
