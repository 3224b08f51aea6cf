//! `Ortyard-Pieces`: a `run` whose input or reply is larger than a message.

use std::sync::Arc;

use bytes::Bytes;
use ortyard_shared::Failure;
use ortyard_shared::blobs::check_size;
use ortyard_shared::caller::Caller;
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::result::JobResult;
use ortyard_shared::transfer::{FETCH, SEND};

use super::EMPTY;
use super::session::Session;
use crate::State;
use crate::requests::{self, Place};

/// Returns `None` if the reply has gone in pieces.
pub async fn answer(
    state: &Arc<State>,
    caller: &Caller<'_>,
    place: &mut Place,
    request: &str,
    mut options: Box<Options>,
    mut body: Bytes,
) -> Result<Option<Bytes>, Failure> {
    if !request.starts_with("run.") {
        return Err(Failure::invalid("Ortyard-Pieces is for run; use blob.put and Ortyard-Input"));
    }
    let (mut object, heartbeats) = (None, options.heartbeat == Some(Switch::On));
    if let Some(size @ 1..) = options.pieces {
        check_size("input", size)?;
        if !body.is_empty() || options.input.is_some() {
            return Err(Failure::invalid("an input that follows in pieces leaves no room for a body or Ortyard-Input"));
        }
        // A job that goes through the queue needs an object, which is best written as the pieces come.
        let stays_here =
            state.runs.may_hand_over(state, &options.placement()) && place.grow_if_roomy(&state.open, size);
        let mut session = open(state, caller, SEND, size).await?;
        let taken = match stays_here {
            true => session.take_into_memory().await.map(|bytes| body = bytes),
            false => session.take_into_object().await.map(|blob| object = Some(blob.name)),
        };
        session.end(taken.clone().map(|()| EMPTY)).await;
        taken?;
        options.input.clone_from(&object);
    }
    let reply = requests::answer(state, caller, request, options, body).await;
    if let Some(name) = object
        && let Err(error) = state.blobs().delete(&name).await
    {
        tracing::warn!(%error, "could not remove an input");
    }
    let reply = reply?;
    if reply.len() <= state.farm.nats.max_payload() {
        return Ok(Some(reply));
    }
    let (size, mut result) = (reply.len() as u64, JobResult::decode_with_attached(&reply)?);
    if place.grow_if_roomy(&state.open, size)
        && let Ok(mut session) = open(state, caller, FETCH, size).await
    {
        let last = session.give_bytes(reply).await;
        session.end(last).await;
        return Ok(None);
    }
    let Some(output) = result.attached.take() else { return Ok(Some(reply)) };
    let store = async { state.blobs().put_new("output", &output[..]).await };
    result.output_ref = Some(caller.with_heartbeats(heartbeats, store).await?);
    Ok(Some(result.encode()))
}

async fn open<'a>(state: &'a State, caller: &Caller<'_>, verb: &str, size: u64) -> Result<Session<'a>, Failure> {
    let opened = state.transfers.open(state, size)?;
    caller.pieces(verb, &opened.0).await;
    Ok(Session::new(state, opened))
}
