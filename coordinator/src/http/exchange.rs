//! Turns an HTTP request into one of the wire protocol, and its answer back.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::blobs::check_size;
use ortyard_shared::caller::Caller;
use ortyard_shared::options::Options;
use ortyard_shared::result::JobResult;
use ortyard_shared::{Code, Failure, Name};

use crate::State;
use crate::requests::{self, Place};
use crate::runs::stopping;

const UPLOAD_SILENCE: Duration = Duration::from_secs(30);

/// In the shape of the wire protocol, which OpenAI's clients read too.
pub struct Refusal(pub Failure);

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let again = self.0.retryable.then_some([(header::RETRY_AFTER, "1")]);
        (status_of(&self.0), again, json(JobResult::refusal(self.0).encode())).into_response()
    }
}

pub fn status_of(failure: &Failure) -> StatusCode {
    StatusCode::from_u16(failure.code.status()).expect("each code's number is a status")
}

pub fn json(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}

/// A request that has been read, within the coordinator's room for open ones.
pub struct Asked {
    pub state: Arc<State>,
    pub headers: HeaderMap,
    pub options: Options,
    pub body: Bytes,
    place: Place,
}

impl FromRequest<Arc<State>> for Asked {
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &Arc<State>) -> Result<Self, Refusal> {
        let (parts, body) = request.into_parts();
        let headers = parts.headers;
        if state.draining.is_cancelled() {
            return Err(stopping().into());
        }
        if headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(Failure::invalid("send the body without a Content-Encoding").into());
        }
        let pairs =
            headers.iter().map(|(name, value)| (name.as_str(), str::from_utf8(value.as_bytes()).unwrap_or_default()));
        // What clients send by habit would keep identical jobs apart in the cache.
        let is_habit = |(name, value): &(&str, &str)| {
            matches!(*name, "accept" | "content-type")
                && ["json", "*/*", "urlencoded", "text/"].iter().any(|word| value.contains(word))
        };
        let options = Options::from_pairs(pairs.filter(|pair| !is_habit(pair)))?;
        let stated = headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        check_size("body", stated.unwrap_or(0))?;
        let (mut place, mut pieces, mut bytes) = (state.open.enter(0)?, body.into_data_stream(), Vec::new());
        let cut_off = |why: &dyn std::fmt::Display| Failure::invalid(format!("the body did not arrive whole: {why}"));
        while let Some(piece) =
            tokio::time::timeout(UPLOAD_SILENCE, pieces.next()).await.map_err(|late| cut_off(&late))?
        {
            let piece = piece.map_err(|error| cut_off(&error))?;
            check_size("body", (bytes.len() + piece.len()) as u64)?;
            place.grow(&state.open, piece.len())?;
            bytes.extend_from_slice(&piece);
        }
        Ok(Self { state: state.clone(), headers, options, body: bytes.into(), place })
    }
}

impl Asked {
    /// `request` is a subject without the prefix. It goes on if the caller leaves, as one over NATS does.
    pub async fn send(self, request: String) -> Result<Bytes, Failure> {
        let Self { state, options, body, place, .. } = self;
        let answer = state.clone().requests.spawn(async move {
            let _place = place;
            requests::answer(&state, &Caller::new(&state.farm.nats, None), &request, options, body).await
        });
        answer.await.map_err(|panic| Failure::unavailable("answer the request", panic))?
    }

    /// Runs a job with this body, and returns its result with its output, or why it has none.
    pub async fn run(mut self, model: &str, body: Bytes) -> Result<(JobResult, Bytes), Failure> {
        let state = self.state.clone();
        self.body = body;
        let mut result = JobResult::decode(&self.send(format!("run.{model}")).await?)?;
        if let Some(failure) = result.error {
            return Err(failure);
        }
        let output = take_output(&state, &mut result).await?;
        Ok((result, output))
    }
}

/// Of a `run`, so nobody else will read its object.
pub async fn take_output(state: &State, result: &mut JobResult) -> Result<Bytes, Failure> {
    let Some(blob) = result.output_ref.take() else {
        return Ok(result.output.take().map_or_else(Bytes::new, |json| String::from(Box::<str>::from(json)).into()));
    };
    let (blobs, output) = (state.blobs(), Box::pin(state.blobs().read(&blob)).await);
    Box::pin(blobs.delete(&blob.name)).await.and(output)
}

/// Other servers' clients name a model by its repository.
pub async fn model_for(state: &State, given: &str, capability: &str) -> Result<Arc<crate::models::Model>, Failure> {
    let nearest = given.rsplit('/').next().and_then(Name::nearest);
    let model = state
        .models
        .named(nearest.as_ref().filter(|_| given.parse::<Name>().is_err()).map_or(given, Name::as_str))
        .await?;
    if model.capability.as_str() != capability {
        let message = format!(
            "`{}` is a model for `{}`, and this path is for `{capability}`",
            model.record.name, model.capability
        );
        return Err(Failure::new(Code::InvalidInput, message));
    }
    Ok(model)
}
