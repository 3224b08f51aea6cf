//! `run`, `submit` and `job.*`, with the same bodies, headers and results as over NATS.

use std::convert::Infallible;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State as Shared};
use axum::http::{StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use ortyard_shared::caller::{self, Caller};
use ortyard_shared::limits::MIB;
use ortyard_shared::listing::JobQuery;
use ortyard_shared::options::Switch;
use ortyard_shared::result::JobResult;
use ortyard_shared::{Code, Failure, JobId};
use serde::de::IgnoredAny;
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;

use super::Farm;
use super::exchange::{Asked, Refusal, json, status_of};
use crate::{State, requests, submitted};

const KEEP_ALIVE: Duration = Duration::from_secs(10);
const CHUNKS_AHEAD: usize = 16;

type Answer = Result<Response, Refusal>;

pub fn routes() -> Router<Arc<State>> {
    let plain = |verb: &'static str| {
        async move |Path(id): Path<String>, asked: Asked| {
            Answer::Ok(json(asked.send(format!("job.{verb}.{id}")).await?))
        }
    };
    Router::new()
        .route("/v1/models/{model}/run", post(run))
        .route("/v1/models/{model}/jobs", post(submit))
        .route("/v1/jobs", get(list))
        .route("/v1/jobs/{id}", get(look).delete(plain("delete")))
        .route("/v1/jobs/{id}/input", get(plain("input")))
        .route("/v1/jobs/{id}/cancel", post(plain("cancel")))
        .route("/v1/jobs/{id}/retry", post(plain("retry")))
        .route("/v1/jobs/{id}/events", get(events))
        .route("/v1/jobs/{id}/output", get(output))
}

/// No browser may take an output for a page.
fn bytes(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")], body.into())
        .into_response()
}

/// An output that is not JSON is the whole reply.
async fn run(Path(model): Path<String>, asked: Asked) -> Answer {
    Ok(match asked.run_whole(&model).await? {
        (result, None) => {
            (result.error.as_ref().map_or(StatusCode::OK, status_of), json(result.encode())).into_response()
        }
        (result, Some(output)) if serde_json::from_slice::<IgnoredAny>(&output).is_ok() => {
            json(result.encode_with_output(&output))
        }
        (_, Some(output)) => bytes(output),
    })
}

async fn submit(Path(model): Path<String>, asked: Asked) -> Answer {
    Ok((StatusCode::ACCEPTED, json(asked.send(format!("submit.{model}")).await?)).into_response())
}

async fn list(query: Result<Query<JobQuery>, QueryRejection>, mut asked: Asked) -> Answer {
    let why = |wrong: QueryRejection| wrong.source().map(ToString::to_string).unwrap_or_default();
    asked.body =
        caller::json(&query.map_err(|wrong| Failure::invalid(format!("a filter is wrong: {}", why(wrong))))?.0);
    Ok(json(asked.send("job.list".to_owned()).await?))
}

async fn look(Path(id): Path<String>, asked: Asked) -> Answer {
    let verb = if asked.options.wait.is_some() { "wait" } else { "get" };
    Ok(json(asked.send(format!("job.{verb}.{id}")).await?))
}

async fn events(Path(id): Path<String>, mut asked: Asked) -> Answer {
    let id: JobId = id.parse()?;
    if !asked.state.jobs.is_stored(&id).await? {
        return Err(submitted::unknown(&id).into());
    }
    let seen = asked.headers.get("last-event-id").and_then(|seq| seq.to_str().ok()?.parse().ok());
    (asked.options.stream, asked.options.after) = (Some(Switch::On), seen.or(asked.options.after));
    // JSON has line ends only between its tokens.
    let event = |name: &str, json: &[u8]| {
        Event::default().event(name).data(String::from_utf8_lossy(json).replace(['\r', '\n'], " "))
    };
    let (sender, mut chunks) = mpsc::channel(CHUNKS_AHEAD);
    let wait = asked.state.clone().requests.spawn(async move {
        let caller = Caller::to_channel(&asked.state.farm.nats, sender.clone());
        let request = format!("job.wait.{id}");
        let answer = tokio::select! {
            answer = requests::answer(&asked.state, &caller, &request, Box::new(asked.options.clone()), Bytes::new()) => answer,
            () = sender.closed() => Ok(Bytes::new()),
        };
        // Its place is held for as long as it waits.
        drop(caller);
        drop(asked);
        answer
    });
    let chunks = stream::poll_fn(move |context| chunks.poll_recv(context))
        .map(move |(seq, chunk): (u32, Bytes)| event("chunk", &chunk).id(seq.to_string()));
    let last = stream::once(async move {
        match wait.await.unwrap_or_else(|panic| Err(Failure::unavailable("follow the job", panic))) {
            Ok(result) => event("result", &result),
            Err(failure) => event("refusal", &JobResult::refusal(failure).encode()),
        }
    });
    Ok(Sse::new(chunks.chain(last).map(Ok::<_, Infallible>))
        .keep_alive(KeepAlive::new().interval(KEEP_ALIVE))
        .into_response())
}

async fn output(Shared(state): Farm, Path(id): Path<String>) -> Answer {
    let JobResult { state: stands, error, output, output_ref, .. } =
        JobResult::decode(&submitted::get(&state, &id.parse()?).await?)?;
    let blob = match (output, output_ref) {
        (Some(output), _) => return Ok(json(output.get().to_owned())),
        (_, Some(blob)) => blob,
        _ => {
            return Err(error
                .unwrap_or_else(|| Failure::new(Code::NotFinished, format!("the job is {stands}; wait for it")))
                .into());
        }
    };
    let (reader, mut writer) = tokio::io::duplex(MIB);
    let copy = tokio::spawn(async move { state.blobs().copy(&blob.name, &blob.sha256, &mut writer).await });
    // An error breaks the connection, so that half an output never passes for a whole one.
    let verdict = stream::once(async move { copy.await?.map(|()| Bytes::new()).map_err(std::io::Error::other) });
    Ok(bytes(Body::from_stream(ReaderStream::with_capacity(reader, MIB).chain(verdict))))
}
