//! Turns an HTTP request into one of the wire protocol, and its answer back.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, TryFutureExt};
use ortyard_shared::blobs::check_size;
use ortyard_shared::caller::Caller;
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::result::JobResult;
use ortyard_shared::{Code, Failure, Name};

use super::Farm;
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
        (status_of(&self.0), Extension(self.0.code), again, json(JobResult::refusal(self.0).encode())).into_response()
    }
}

/// Counts it. axum's own refusal, which is only ever of a path, gets the shape of the others.
pub async fn note_refusal(farm: Farm, mut reply: Response) -> Response {
    let is_json = reply.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if reply.status() == StatusCode::BAD_REQUEST && !is_json {
        reply = Refusal(Failure::invalid("the path or its query is not UTF-8")).into_response();
    }
    reply.extensions().get().into_iter().for_each(|code| farm.counts.refused(*code));
    reply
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
    _place: Place,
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
        let pairs = headers.iter().map(|(name, value)| {
            let text = str::from_utf8(value.as_bytes()).unwrap_or_default();
            // Of a list, the first is what is wanted.
            (name.as_str(), text.split([',', ';']).next().filter(|_| name == header::ACCEPT).unwrap_or(text).trim())
        });
        // What clients send by habit would keep identical jobs apart in the cache.
        let is_habit = |(name, value): &(&str, &str)| {
            matches!(*name, "accept" | "content-type")
                && ["json", "*/*", "urlencoded", "text/"].iter().any(|word| value.contains(word))
                && !(*name == "accept" && matches!(*value, "text/plain" | "text/vtt"))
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
        Ok(Self { state: state.clone(), headers, options, body: bytes.into(), _place: place })
    }
}

impl Asked {
    async fn answer(&mut self, request: &str) -> Result<Bytes, Failure> {
        let (caller, options) = (Caller::new(&self.state.farm.nats, None), std::mem::take(&mut self.options));
        requests::answer(&self.state, &caller, request, Box::new(options), std::mem::take(&mut self.body)).await
    }

    /// `request` is a subject without the prefix.
    pub async fn send(mut self, request: String) -> Result<Bytes, Failure> {
        to_its_end(&self.state.clone(), async move { self.answer(&request).await }).await
    }

    /// The result of a `run`, and its output if that is not in it. Nobody else will read one in the object store.
    pub async fn run_whole(mut self, model: &str) -> Result<(JobResult, Option<Bytes>), Failure> {
        let request = format!("run.{model}");
        self.options.attach = Some(Switch::On);
        to_its_end(&self.state.clone(), async move {
            let mut result = JobResult::decode_with_attached(&self.answer(&request).await?)?;
            let (attached, object) = (result.attached.take(), result.output_ref.take());
            let Some(blob) = object else { return Ok((result, attached)) };
            let output = Box::pin(self.state.blobs().read(&blob)).await;
            Box::pin(self.state.blobs().delete(&blob.name)).await?;
            Ok((result, Some(output?)))
        })
        .await
    }

    /// Runs a job with this body, and returns its result with its output, or why it has none.
    pub async fn run(mut self, model: &str, body: Bytes) -> Result<(JobResult, Bytes), Failure> {
        self.body = body;
        let (mut result, large) = self.run_whole(model).await?;
        let inline = result.output.take().map(|json| String::from(Box::<str>::from(json)).into());
        result.error.take().map_or(Ok((result, large.or(inline).unwrap_or_default())), Err)
    }
}

/// It goes on if the caller leaves, as a request over NATS does, and a coordinator that drains waits for it.
/// Not `async`, or each caller's future would have room for all of `work`, and be copied with it.
fn to_its_end<T: Send + 'static, Work: Future<Output = Result<T, Failure>> + Send + 'static>(
    state: &State,
    work: Work,
) -> impl Future<Output = Result<T, Failure>> + use<T, Work> {
    let task = state.requests.spawn(Box::pin(work));
    task.unwrap_or_else(|panic| Err(Failure::unavailable("answer the request", panic)))
}

/// Other servers' clients name a model by its repository.
pub fn own_name(given: &str) -> String {
    let nearest = given.parse::<Name>().ok().or_else(|| given.rsplit('/').next().and_then(Name::nearest));
    nearest.as_ref().map_or(given, Name::as_str).to_owned()
}

pub async fn model_for(state: &State, given: &str, capability: &str) -> Result<Arc<crate::models::Model>, Failure> {
    let model = state.models.named(&own_name(given)).await?;
    if model.capability.as_str() != capability {
        let message = format!(
            "`{}` is a model for `{}`, and this path is for `{capability}`",
            model.record.name, model.capability
        );
        return Err(Failure::new(Code::InvalidInput, message));
    }
    Ok(model)
}
