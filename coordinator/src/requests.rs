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
use ortyard_shared::result::JobResult;
use ortyard_shared::trace::{self, Context, Service, Span, SpanKind};
use ortyard_shared::{Code, Failure, Name};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::transfers::large_run;
use crate::{State, runs, status, submitted, transfers};

pub const QUEUE_GROUP: &str = "coordinators";
/// The subjects served, after the prefix.
pub const ENDPOINTS: [&str; 7] = ["run.>", "submit.>", "job.>", "blob.*", "workers", "models", "status"];

pub async fn serve(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let mut endpoints = Vec::new();
    for (endpoint, subject) in ENDPOINTS.into_iter().enumerate() {
        let mut requests =
            state.front_door.nats.queue_subscribe(state.farm.names.request(subject), QUEUE_GROUP.into()).await?;
        let state = state.clone();
        endpoints.push(state.requests.clone().track_future(async move {
            let take = |message| {
                // Spawning copies its future several times.
                state.requests.spawn(Box::pin(handle(state.clone(), endpoint, message)));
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
pub struct Open {
    requests: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

/// One request's share of it.
pub struct Place {
    _request: OwnedSemaphorePermit,
    bytes: OwnedSemaphorePermit,
}

impl Default for Open {
    fn default() -> Self {
        Self {
            requests: Semaphore::new(MAX_OPEN_REQUESTS).into(),
            bytes: Semaphore::new(MAX_OPEN_REQUEST_BYTES).into(),
        }
    }
}

fn take(room: &Arc<Semaphore>, amount: usize) -> Result<OwnedSemaphorePermit, Failure> {
    let full = |_| {
        let room = format!("{MAX_OPEN_REQUESTS} requests or {MAX_OPEN_REQUEST_BYTES} bytes");
        Failure::new(Code::Busy, format!("the coordinator has {room} open; try again later"))
    };
    room.clone().try_acquire_many_owned(amount as u32).map_err(full)
}

impl Open {
    pub fn enter(&self, bytes: usize) -> Result<Place, Failure> {
        Ok(Place { _request: take(&self.requests, 1)?, bytes: take(&self.bytes, bytes)? })
    }
}

impl Place {
    pub fn grow(&mut self, open: &Open, bytes: usize) -> Result<(), Failure> {
        take(&open.bytes, bytes).map(|more| self.bytes.merge(more))
    }

    /// For what need not be in memory, and so leaves half the room to what must.
    pub fn grow_if_roomy(&mut self, open: &Open, bytes: u64) -> bool {
        open.bytes.available_permits() as u64 >= bytes + MAX_OPEN_REQUEST_BYTES as u64 / 2
            && self.grow(open, bytes as usize).is_ok()
    }
}

async fn handle(state: Arc<State>, endpoint: usize, mut message: Message) {
    let names = &state.farm.names;
    let allowed = match &message.reply {
        Some(reply) => names.is_safe_reply(reply),
        None => ENDPOINTS[endpoint].starts_with("submit"),
    };
    if !allowed {
        return tracing::warn!(subject = %quoted(&message.subject), "dropped a request without a usable reply subject");
    }
    let (began, caller) = (Instant::now(), Caller::new(&state.farm.nats, message.reply.take()));
    let request = names.strip(&message.subject).unwrap_or_default();
    let read = |place| Ok((place, Box::new(Options::from_headers(message.headers.take().as_ref())?)));
    let answer = match state.open.enter(message.length).and_then(read) {
        Ok((mut place, options)) if options.pieces.is_some() => {
            Box::pin(large_run::answer(&state, &caller, &mut place, request, options, message.payload)).await
        }
        Ok((_place, options)) => answer(&state, &caller, request, options, message.payload).await.map(Some),
        Err(failure) => Err(failure),
    };
    let answer = answer.inspect_err(|failure| state.counts.refused(failure.code));
    state.service.count(endpoint, began.elapsed(), answer.as_ref().err());
    match answer {
        Ok(Some(body)) => caller.answer(body).await,
        Ok(None) => {}
        Err(failure) if caller.reply.is_none() => tracing::warn!(%failure, "refused a job whose sender wants no reply"),
        Err(failure) => {
            tracing::debug!(code = %failure.code, %failure, "refused");
            caller.refuse(failure).await;
        }
    }
}

/// Whichever way it came. `request` is its subject without the prefix.
pub async fn answer(
    state: &Arc<State>,
    caller: &Caller<'_>,
    request: &str,
    mut options: Box<Options>,
    body: Bytes,
) -> Result<Bytes, Failure> {
    let verb = ["run", "submit", "job.retry"].into_iter().find(|verb| trace::is_on() && request.starts_with(verb));
    let span = verb.map(|verb| {
        // A name that is no model's may be any text of the caller's.
        let model =
            request.split_once('.').filter(|_| verb != "job.retry").and_then(|(_, model)| model.parse::<Name>().ok());
        let name = model.as_ref().map_or(verb.to_owned(), |model| format!("{verb} {model}"));
        let span = Context::enter(options.traceparent.as_deref().and_then(Context::parse), Service::Coordinator, name)
            .kind(SpanKind::Server);
        options.traceparent = Some(span.own.traceparent());
        Box::new(model.iter().fold(span, Span::of_model))
    });
    let answer = route(state, caller, request, options, body).await;
    if let Some(span) = span.filter(|span| span.own.is_sampled) {
        let result = answer.clone().and_then(|reply| JobResult::decode(&reply)).unwrap_or_else(JobResult::refusal);
        result.id.iter().fold(*span, Span::of_job).failed_if(result.error.map(|failure| failure.code)).send();
    }
    answer
}

/// All but `run` are boxed, to keep the task of the commonest request small.
async fn route(
    state: &Arc<State>,
    caller: &Caller<'_>,
    request: &str,
    options: Box<Options>,
    body: Bytes,
) -> Result<Bytes, Failure> {
    let (verb, rest) = request.split_once('.').unwrap_or((request, ""));
    match (verb, rest.split_once('.')) {
        ("run", _) => runs::run(state, caller, rest, options, body).await,
        ("submit", _) => Box::pin(submitted::submit(state, rest, *options, body)).await,
        ("job", Some(("get", id))) => Box::pin(submitted::get(state, &id.parse()?)).await,
        ("job", Some(("wait", id))) => Box::pin(submitted::wait(state, caller, &id.parse()?, &options)).await,
        ("job", Some(("cancel", id))) => Box::pin(submitted::cancel(state, &id.parse()?)).await,
        ("job", Some(("retry", id))) => Box::pin(submitted::retry(state, &id.parse()?, *options)).await,
        ("job", Some(("delete", id))) => Box::pin(submitted::delete(state, &id.parse()?)).await,
        ("job", Some(("input", id))) => Box::pin(submitted::input(state, &id.parse()?)).await,
        ("blob", _) => Box::pin(transfers::answer(state, rest, &body)).await,
        ("job", None) if rest == "list" => Ok(json(&Box::pin(submitted::list(state, &body)).await?)),
        ("workers", _) => Ok(json(&WorkerList { workers: Box::pin(state.workers.list()).await })),
        ("models", _) => Ok(json(&Box::pin(state.models.list()).await?)),
        ("status", _) => Ok(json(&Box::pin(status::status(state)).await?)),
        _ => Err(Failure::invalid(format!(
            "{} is not a request: use job.get.<id>, job.wait.<id>, job.cancel.<id>, job.retry.<id>, job.delete.<id>, job.input.<id> or job.list",
            quoted(request)
        ))),
    }
}
