//! The Rust client. It speaks the same wire protocol as any other, and adds what a careful
//! caller would: large bodies go in pieces, and lost requests are sent again.

mod conversation;
mod live;
mod objects;
mod retries;

use std::time::Duration;

use async_nats::{Message, Request, RequestErrorKind, Subject};
use bytes::Bytes;
use conversation::{Reply, only_chunks};
pub use objects::Body;
use retries::{Retries, patiently};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::advert::{Advert, WorkerList};
use crate::blobs::BlobRef;

use crate::caller::json;
use crate::connection::{ConnectSettings, Connection};
use crate::failure::quoted;
use crate::limits::{MAX_LOAD_TIME, MAX_MANAGEMENT_WAIT};
use crate::listing::{JobPage, JobQuery};

use crate::manifest::{ModelInfo, ModelList};
use crate::model_store::unknown_model;
use crate::operator::{Inspection, Order};
use crate::options::{Options, Span, Switch};
use crate::result::{JobResult, State, StoredInput};
use crate::status::Status;
use crate::{Code, Failure, JobId, Name};

/// A coordinator that says nothing for this long is taken to be gone.
const SILENCE: Duration = Duration::from_secs(15);
/// A group is deleted a part at a time.
const DELETE_WAIT: Duration = Duration::from_secs(600);

const WAIT_STEP: Duration = Duration::from_secs(5);
/// Each step has a coordinator look at all the frames of a range again.
const FOLLOW_STEP: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Client {
    farm: Connection,
}

/// A job's result, with its output fetched from wherever it was.
pub struct Finished {
    pub result: JobResult,
    /// JSON, unless the request's `accept` asked for another format. Empty if the job failed.
    pub output: Bytes,
}

fn no_coordinator() -> Failure {
    Failure::new(
        Code::Unavailable,
        "no coordinator answers on this NATS server; start `ortyard up` or `ortyard coordinator`",
    )
}

pub fn unknown_worker(name: &str) -> Failure {
    Failure::new(Code::UnknownWorker, format!("no worker that is up is called {}; see `ortyard status`", quoted(name)))
}

impl From<Connection> for Client {
    fn from(farm: Connection) -> Self {
        Self { farm }
    }
}

impl Client {
    pub async fn connect(settings: &ConnectSettings) -> anyhow::Result<Self> {
        Ok(Self { farm: Connection::open(settings, "client").await? })
    }

    pub fn connection(&self) -> &Connection {
        &self.farm
    }

    /// Runs a job and waits for it, however long it takes. `Err` is a refusal; a job that ran
    /// and failed is `Ok`, with the failure in its result.
    pub async fn run(&self, model: &Name, input: Bytes, options: &Options) -> Result<Finished, Failure> {
        self.run_streaming(model, input, options, |_| {}).await
    }

    /// As [`Self::run`]. If `options` asks for a stream, `on_chunk` gets each chunk once, in order.
    pub async fn run_streaming(
        &self,
        model: &Name,
        input: impl Into<Body>,
        options: &Options,
        on_chunk: impl FnMut(Bytes),
    ) -> Result<Finished, Failure> {
        let mut options = Options { heartbeat: Some(Switch::On), attach: Some(Switch::On), ..traced(options) };
        let (mut body, mut uploaded) = match input.into() {
            Body::Bytes(bytes) => (bytes, None),
            file => self.place_input(file, &mut options).await?,
        };
        options.pieces = Some(if body.len() > self.farm.inline_limit() { body.len() as u64 } else { 0 });
        let (mut retries, mut on_reply) = (Retries::default(), only_chunks(on_chunk));
        let outcome = loop {
            let result = self.converse(format!("run.{model}"), body.clone(), &mut options, &mut on_reply).await;
            match result
                .and_then(|result| result.error.clone().filter(|failure| failure.retryable).map_or(Ok(result), Err))
            {
                Err(failure) if retries.pause_after(&failure).await => {}
                outcome => break outcome,
            }
            // An object lasts through further tries.
            if options.pieces.replace(0) != Some(0) {
                (body, uploaded) = self.place_input(body.into(), &mut options).await?;
            }
        };
        if let Some(name) = uploaded {
            self.remove_object(&name).await;
        }
        self.take_output(outcome?).await
    }

    /// Nobody else will read the objects of a `run`.
    async fn take_output(&self, result: JobResult) -> Result<Finished, Failure> {
        let finished = self.fetch_output(result).await?;
        if let Some(blob) = &finished.result.output_ref {
            self.remove_object(&blob.name).await;
        }
        Ok(finished)
    }

    /// Gives `on_chunk` each chunk of a submitted job once, in order. Unless it `waits` for the result, it
    /// returns after the chunks that there are.
    pub async fn follow(&self, id: &JobId, waits: bool, on_chunk: impl FnMut(Bytes)) -> Result<JobResult, Failure> {
        let mut on_reply = only_chunks(on_chunk);
        let (on, wait) = (Some(Switch::On), Some(Span(if waits { FOLLOW_STEP } else { Duration::ZERO })));
        let (mut options, mut retries) =
            (Options { stream: on, heartbeat: on, wait, ..Options::default() }, Retries::default());
        loop {
            let before = options.after;
            let reply = self.converse(format!("job.wait.{id}"), Bytes::new(), &mut options, &mut on_reply).await;
            if reply.is_ok() || options.after != before {
                retries = Retries::default();
            }
            match reply {
                Ok(result) if waits && !result.state.is_final() => {}
                Err(failure) if retries.pause_after(&failure).await => {}
                outcome => return outcome,
            }
        }
    }

    /// What a submitted job was given.
    pub async fn input(&self, id: &JobId) -> Result<StoredInput, Failure> {
        self.query(&format!("job.input.{id}")).await
    }

    pub async fn inline_or_object(
        &self,
        json: Option<Box<RawValue>>,
        object: Option<&BlobRef>,
    ) -> Result<Bytes, Failure> {
        match (json, object) {
            (Some(json), _) => Ok(String::from(Box::<str>::from(json)).into()),
            (None, Some(blob)) => self.download(blob).await,
            (None, None) => Ok(Bytes::new()),
        }
    }

    /// Stores a job and returns its receipt. Sending it again after a fault is safe, because the
    /// job always has an id by then.
    pub async fn submit(&self, model: &Name, input: Bytes, options: &Options) -> Result<JobResult, Failure> {
        let mut options = traced(options);
        let id = options.id.get_or_insert_with(JobId::generate).clone();
        let (body, uploaded) = self.place_input(input.into(), &mut options).await?;
        let receipt = self.request_patiently(&format!("submit.{model}"), body, &options).await;
        // An earlier try may have been stored, although the last was refused.
        if let Some(name) = uploaded.filter(|_| receipt.is_err())
            && self.job(&id).await.is_err_and(|failure| failure.code == Code::UnknownJob)
        {
            self.remove_object(&name).await;
        }
        receipt
    }

    /// Returns the job's result, which is another if it had finished already.
    pub async fn cancel(&self, id: &JobId) -> Result<JobResult, Failure> {
        self.request_patiently(&format!("job.cancel.{id}"), Bytes::new(), &Options::default()).await
    }

    /// Submits a finished job again, and returns the new job's receipt. `options` replace the old job's.
    pub async fn retry(&self, id: &JobId, options: &Options) -> Result<JobResult, Failure> {
        let mut options = traced(options);
        options.id.get_or_insert_with(JobId::generate);
        self.request_patiently(&format!("job.retry.{id}"), Bytes::new(), &options).await
    }

    /// Removes a finished job with all that is stored for it, and returns the state that it had.
    pub async fn delete(&self, id: &JobId) -> Result<JobResult, Failure> {
        accepted(&self.request(&format!("job.delete.{id}"), Bytes::new(), &Options::default(), DELETE_WAIT).await?)
    }

    pub async fn list(&self, query: &JobQuery) -> Result<JobPage, Failure> {
        parsed(&self.request("job.list", json(query), &Options::default(), SILENCE).await?)
    }

    /// Returns when the worker has carried the order out. A drain that is not `now` has then only begun.
    pub async fn order(&self, worker: &Name, order: &Order) -> Result<Inspection, Failure> {
        let patience = match order {
            Order::Load { .. } | Order::Unload { .. } => MAX_LOAD_TIME + 2 * MAX_MANAGEMENT_WAIT,
            _ => SILENCE,
        };
        let asked = self.ask(self.farm.names.operator(worker), json(order), &Options::default(), patience).await;
        parsed(
            &asked
                .map_err(|failure| if failure == no_coordinator() { unknown_worker(worker.as_str()) } else { failure })?
                .payload,
        )
    }

    /// The job's result, or its state if it has none yet.
    pub async fn job(&self, id: &JobId) -> Result<JobResult, Failure> {
        accepted(&self.request(&format!("job.get.{id}"), Bytes::new(), &Options::default(), SILENCE).await?)
    }

    pub async fn wait(&self, id: &JobId) -> Result<JobResult, Failure> {
        self.watch(id, WAIT_STEP, |_| {}).await
    }

    /// As [`Self::wait`]. `on_state` hears each `step` how a job that is not finished stands.
    pub async fn watch(
        &self,
        id: &JobId,
        step: Duration,
        mut on_state: impl FnMut(State),
    ) -> Result<JobResult, Failure> {
        let options = Options { wait: Some(Span(step)), ..Options::default() };
        loop {
            let result = self.request_patiently(&format!("job.wait.{id}"), Bytes::new(), &options).await?;
            if result.state.is_final() {
                return Ok(result);
            }
            on_state(result.state);
        }
    }

    pub async fn fetch_output(&self, mut result: JobResult) -> Result<Finished, Failure> {
        let output = match result.attached.take() {
            Some(attached) => attached,
            None => self.inline_or_object(result.output.take(), result.output_ref.as_ref()).await?,
        };
        Ok(Finished { result, output })
    }

    pub async fn workers(&self) -> Result<Vec<Advert>, Failure> {
        Ok(self.query::<WorkerList>("workers").await?.workers)
    }

    pub async fn models(&self) -> Result<Vec<ModelInfo>, Failure> {
        Ok(self.query::<ModelList>("models").await?.models)
    }

    pub async fn model(&self, name: &Name) -> Result<ModelInfo, Failure> {
        self.models().await?.into_iter().find(|model| model.name == *name).ok_or_else(|| unknown_model(name.as_str()))
    }

    pub async fn status(&self) -> Result<Status, Failure> {
        self.query("status").await
    }

    /// One plain request to `<prefix>.<rest>`, with no retry.
    pub async fn request(
        &self,
        rest: &str,
        body: Bytes,
        options: &Options,
        timeout: Duration,
    ) -> Result<Bytes, Failure> {
        self.ask(self.farm.names.request(rest), body, options, timeout).await.map(|reply| reply.payload)
    }

    async fn ask(
        &self,
        subject: String,
        body: Bytes,
        options: &Options,
        timeout: Duration,
    ) -> Result<Message, Failure> {
        let (request, subject) =
            (Request::new().payload(body).headers(options.to_headers()).timeout(Some(timeout)), Subject::from(subject));
        let ask = async {
            self.farm.nats.send_request(subject.clone(), request).await.map_err(|error| match error.kind() {
                RequestErrorKind::NoResponders => no_coordinator(),
                _ => Failure::unavailable(&format!("get an answer on {subject}"), error),
            })
        };
        self.farm.unless_denied(|denied| denied == subject.as_str(), ask).await
    }

    async fn request_patiently(&self, rest: &str, body: Bytes, options: &Options) -> Result<JobResult, Failure> {
        patiently(|| async { accepted(&self.request(rest, body.clone(), options, SILENCE).await?) }).await
    }

    async fn query<T: DeserializeOwned>(&self, rest: &str) -> Result<T, Failure> {
        parsed(&self.request(rest, Bytes::new(), &Options::default(), SILENCE).await?)
    }
}

fn traced(options: &Options) -> Options {
    Options { traceparent: options.traceparent.clone().or_else(crate::trace::parent_for_next_job), ..options.clone() }
}

fn parsed<T: DeserializeOwned>(reply: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(reply).map_err(|error| {
        let refusal = JobResult::decode(reply).ok().and_then(|result| result.error);
        refusal.unwrap_or_else(|| Failure::unavailable("read the reply", error))
    })
}

/// Reads a reply; a refusal, which has no id, becomes `Err`.
fn accepted(reply: &Bytes) -> Result<JobResult, Failure> {
    match JobResult::decode_with_attached(reply)? {
        JobResult { id: None, error: Some(failure), .. } => Err(failure),
        result => Ok(result),
    }
}
