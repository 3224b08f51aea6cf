//! Takes requests off NATS and hands each to the code for its subject.

use std::sync::Arc;
use std::time::Instant;

use async_nats::Message;
use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::advert::WorkerList;
use ortyard_shared::caller::{Caller, json};
use ortyard_shared::failure::quoted;
use ortyard_shared::limits::{HEARTBEAT, MAX_OPEN_REQUEST_BYTES, MAX_OPEN_REQUESTS};
use ortyard_shared::options::Options;
use ortyard_shared::{Code, Failure};
use tokio::sync::Semaphore;

use crate::{State, runs, status, submitted, transfers};

pub const QUEUE_GROUP: &str = "coordinators";
/// The subjects served, after the prefix.
pub const ENDPOINTS: [&str; 7] = ["run.>", "submit.>", "job.>", "blob.*", "workers", "models", "status"];

pub async fn serve(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let open =
        Arc::new(Open { requests: Semaphore::new(MAX_OPEN_REQUESTS), bytes: Semaphore::new(MAX_OPEN_REQUEST_BYTES) });
    let mut endpoints = Vec::new();
    for (endpoint, subject) in ENDPOINTS.into_iter().enumerate() {
        let mut requests =
            state.front_door.nats.queue_subscribe(state.farm.names.request(subject), QUEUE_GROUP.into()).await?;
        let (state, open) = (state.clone(), open.clone());
        endpoints.push(state.requests.clone().track_future(async move {
            let take = |message| {
                state.requests.spawn(handle(state.clone(), open.clone(), endpoint, message));
                std::future::ready(())
            };
            state.draining.run_until_cancelled(requests.by_ref().for_each(take)).await;
            // The server has given these requests to no one else.
            if requests.drain().await.is_ok() {
                let _ = tokio::time::timeout(HEARTBEAT, requests.for_each(take)).await;
            }
        }));
    }
    Ok(async move { drop(futures_util::future::join_all(endpoints).await) })
}

/// Room for requests that are not yet answered.
struct Open {
    requests: Semaphore,
    bytes: Semaphore,
}

async fn handle(state: Arc<State>, open: Arc<Open>, endpoint: usize, mut message: Message) {
    let names = &state.farm.names;
    let allowed = match &message.reply {
        Some(reply) => names.is_safe_reply(reply),
        None => ENDPOINTS[endpoint].starts_with("submit"),
    };
    if !allowed {
        return tracing::warn!(subject = %quoted(&message.subject), "dropped a request without a usable reply subject");
    }
    let (began, caller) = (Instant::now(), Caller { nats: &state.farm.nats, reply: message.reply.take() });
    let room = (open.requests.try_acquire(), open.bytes.try_acquire_many(message.length as u32));
    let answer = match room {
        (Ok(_), Ok(_)) => route(&state, &caller, message).await,
        _ => Err(Failure::new(
            Code::Busy,
            format!(
                "the coordinator has {MAX_OPEN_REQUESTS} requests or {MAX_OPEN_REQUEST_BYTES} bytes open; try again later"
            ),
        )),
    };
    state.service.count(endpoint, began.elapsed(), answer.as_ref().err());
    match answer {
        Ok(body) => caller.answer(body).await,
        Err(failure) if caller.reply.is_none() => tracing::warn!(%failure, "refused a job whose sender wants no reply"),
        Err(failure) => {
            tracing::debug!(code = %failure.code, %failure, "refused");
            caller.refuse(failure).await;
        }
    }
}

/// All but `run` are boxed, to keep the task of the commonest request small.
async fn route(state: &Arc<State>, caller: &Caller<'_>, message: Message) -> Result<Bytes, Failure> {
    let options = Options::from_headers(message.headers.as_ref())?;
    let request = state.farm.names.strip(&message.subject).unwrap_or_default();
    let (verb, rest) = request.split_once('.').unwrap_or((request, ""));
    match (verb, rest.split_once('.')) {
        ("run", _) => runs::run(state, caller, rest, options, message.payload).await,
        ("submit", _) => Box::pin(submitted::submit(state, rest, options, message.payload)).await,
        ("job", Some(("get", id))) => Box::pin(submitted::get(state, &id.parse()?)).await,
        ("job", Some(("wait", id))) => Box::pin(submitted::wait(state, caller, &id.parse()?, &options)).await,
        ("job", Some(("cancel", id))) => Box::pin(submitted::cancel(state, &id.parse()?)).await,
        ("job", Some(("retry", id))) => Box::pin(submitted::retry(state, &id.parse()?, options)).await,
        ("job", Some(("delete", id))) => Box::pin(submitted::delete(state, &id.parse()?)).await,
        ("job", Some(("input", id))) => Box::pin(submitted::input(state, &id.parse()?)).await,
        ("blob", _) => Box::pin(transfers::answer(state, rest, &message.payload)).await,
        ("job", None) if rest == "list" => Ok(json(&Box::pin(submitted::list(state, &message.payload)).await?)),
        ("workers", _) => Ok(json(&WorkerList { workers: Box::pin(state.workers.list()).await })),
        ("models", _) => Ok(json(&Box::pin(state.models.list()).await?)),
        ("status", _) => Ok(json(&Box::pin(status::status(state)).await?)),
        _ => Err(Failure::invalid(format!(
            "{} is not a request: use job.get.<id>, job.wait.<id>, job.cancel.<id>, job.retry.<id>, job.delete.<id>, job.input.<id> or job.list",
            quoted(request)
        ))),
    }
}
