//! The Rust client. It speaks the same wire protocol as any other, and adds what a careful
//! caller would: large bodies go through the object store, and lost requests are sent again.

use std::time::{Duration, Instant};

use async_nats::{Request, RequestErrorKind, StatusCode};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;

use crate::advert::{Advert, WorkerList};
use crate::blobs::{Bucket, check_size};
use crate::cache::CacheStats;
use crate::caller::json;
use crate::connection::{ConnectSettings, Connection};
use crate::failure::quoted;
use crate::limits::{MAX_LOAD_TIME, MAX_MANAGEMENT_WAIT};
use crate::listing::{JobPage, JobQuery};
use crate::manifest::{ModelInfo, ModelList};
use crate::model_store::unknown_model;
use crate::operator::{Inspection, Order};
use crate::options::{HEARTBEAT_HEADER, Options, SEQ_HEADER, Span, Switch};
use crate::result::{JobResult, State};
use crate::status::Status;
use crate::{Code, Failure, JobId, Name};

/// A coordinator that says nothing for this long is taken to be gone.
const SILENCE: Duration = Duration::from_secs(15);
/// A group is deleted a part at a time.
const DELETE_WAIT: Duration = Duration::from_secs(600);
const STRAGGLERS: Duration = Duration::from_millis(250);
const WAIT_STEP: Duration = Duration::from_secs(5);
/// How long retryable failures are retried.
const PATIENCE: Duration = Duration::from_secs(60);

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
        input: Bytes,
        options: &Options,
        mut on_chunk: impl FnMut(Bytes),
    ) -> Result<Finished, Failure> {
        let mut options = Options { heartbeat: Some(Switch::On), ..options.clone() };
        let (body, uploaded) = self.place_input(input, &mut options).await?;
        let mut retries = Retries::default();
        let outcome = loop {
            match self.run_once(model, body.clone(), &mut options, &mut on_chunk).await {
                Err(failure) if retries.pause_after(&failure).await => {}
                outcome => break outcome,
            }
        };
        let finished = match outcome {
            Ok(result) => self.fetch_output(result).await,
            Err(failure) => Err(failure),
        };
        // Nobody else will read the objects of a `run`.
        let output = finished.as_ref().ok().and_then(|finished| finished.result.output_ref.as_ref());
        for name in uploaded.iter().chain(output.map(|blob| &blob.name)) {
            self.remove_object(name).await;
        }
        finished
    }

    async fn remove_object(&self, name: &str) {
        if let Err(error) = Bucket::blobs(&self.farm).delete(name).await {
            tracing::warn!(%error, name, "could not remove an object");
        }
    }

    async fn run_once(
        &self,
        model: &Name,
        body: Bytes,
        options: &mut Options,
        on_chunk: &mut impl FnMut(Bytes),
    ) -> Result<JobResult, Failure> {
        let nats = &self.farm.nats;
        let inbox = nats.new_inbox();
        let mut replies =
            nats.subscribe(inbox.clone()).await.map_err(|error| Failure::unavailable("subscribe", error))?;
        let subject = self.farm.names.request(format_args!("run.{model}"));
        let sent = nats.publish_with_reply_and_headers(subject, inbox, options.to_headers(), body).await;
        sent.map_err(|error| Failure::unavailable("send the job", error))?;
        loop {
            let reply = tokio::time::timeout(SILENCE, replies.next()).await.ok().flatten();
            let reply =
                reply.filter(|reply| reply.status != Some(StatusCode::NO_RESPONDERS)).ok_or_else(no_coordinator)?;
            let header = |name: &str| reply.headers.as_ref().and_then(|headers| headers.get(name));
            if let Some(seq) = header(SEQ_HEADER) {
                options.after = seq.as_str().parse().ok();
                on_chunk(reply.payload);
            } else if header(HEARTBEAT_HEADER).is_none() {
                let result = accepted(&reply.payload)?;
                return result.error.clone().filter(|failure| failure.retryable).map_or(Ok(result), Err);
            }
        }
    }

    /// Stores a job and returns its receipt. Sending it again after a fault is safe, because the
    /// job always has an id by then.
    pub async fn submit(&self, model: &Name, input: Bytes, options: &Options) -> Result<JobResult, Failure> {
        let mut options = options.clone();
        let id = options.id.get_or_insert_with(JobId::generate).clone();
        let (body, uploaded) = self.place_input(input, &mut options).await?;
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
        let mut options = options.clone();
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
        let request = Request::new().payload(json(order)).timeout(Some(patience));
        match self.farm.nats.send_request(self.farm.names.operator(worker), request).await {
            Ok(reply) => parsed(&reply.payload),
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Err(unknown_worker(worker.as_str())),
            Err(error) => Err(Failure::unavailable(&format!("reach the worker {worker} as an operator"), error)),
        }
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
        let output = match (result.output.take(), &result.output_ref) {
            (Some(json), _) => String::from(Box::<str>::from(json)).into(),
            (None, Some(blob)) => Bucket::blobs(&self.farm).read(blob).await?,
            (None, None) => Bytes::new(),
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

    /// Sends `cache.<verb>`, and gathers the answers of all coordinators.
    pub async fn cache(&self, verb: &str) -> Result<Vec<CacheStats>, Failure> {
        let (nats, inbox) = (&self.farm.nats, self.farm.nats.new_inbox());
        let mut replies =
            nats.subscribe(inbox.clone()).await.map_err(|error| Failure::unavailable("subscribe", error))?;
        let sent = nats.publish_with_reply(self.farm.names.request(format!("cache.{verb}")), inbox, Bytes::new()).await;
        sent.map_err(|error| Failure::unavailable("reach a coordinator", error))?;
        let mut answers = Vec::new();
        while let Ok(Some(reply)) =
            tokio::time::timeout(if answers.is_empty() { SILENCE } else { STRAGGLERS }, replies.next()).await
            && reply.status != Some(StatusCode::NO_RESPONDERS)
        {
            answers.push(parsed(&reply.payload)?);
        }
        if answers.is_empty() { Err(no_coordinator()) } else { Ok(answers) }
    }

    /// One plain request to `<prefix>.<rest>`, with no retry.
    pub async fn request(
        &self,
        rest: &str,
        body: Bytes,
        options: &Options,
        timeout: Duration,
    ) -> Result<Bytes, Failure> {
        let request = Request::new().payload(body).headers(options.to_headers()).timeout(Some(timeout));
        match self.farm.nats.send_request(self.farm.names.request(rest), request).await {
            Ok(reply) => Ok(reply.payload),
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Err(no_coordinator()),
            Err(error) => Err(Failure::unavailable("reach a coordinator", error)),
        }
    }

    async fn request_patiently(&self, rest: &str, body: Bytes, options: &Options) -> Result<JobResult, Failure> {
        let mut retries = Retries::default();
        loop {
            match self.request(rest, body.clone(), options, SILENCE).await.and_then(|reply| accepted(&reply)) {
                Err(failure) if retries.pause_after(&failure).await => {}
                outcome => return outcome,
            }
        }
    }

    async fn query<T: DeserializeOwned>(&self, rest: &str) -> Result<T, Failure> {
        parsed(&self.request(rest, Bytes::new(), &Options::default(), SILENCE).await?)
    }

    /// Returns the body to send, and the name of the object that holds the input if it needed one.
    async fn place_input(&self, input: Bytes, options: &mut Options) -> Result<(Bytes, Option<String>), Failure> {
        if input.len() <= self.farm.inline_limit() {
            return Ok((input, None));
        }
        check_size("input", input.len() as u64)?;
        options.input = Some(Bucket::blobs(&self.farm).put_new("input", &input).await?.name);
        Ok((Bytes::new(), options.input.clone()))
    }
}

fn parsed<T: DeserializeOwned>(reply: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(reply).map_err(|error| {
        let refusal = JobResult::decode(reply).ok().and_then(|result| result.error);
        refusal.unwrap_or_else(|| Failure::unavailable("read the reply", error))
    })
}

/// Reads a reply; a refusal, which has no id, becomes `Err`.
fn accepted(reply: &[u8]) -> Result<JobResult, Failure> {
    match JobResult::decode(reply)? {
        JobResult { id: None, error: Some(failure), .. } => Err(failure),
        result => Ok(result),
    }
}

#[derive(Default)]
struct Retries {
    since: Option<Instant>,
}

impl Retries {
    /// Waits and returns true if the request is worth sending again.
    async fn pause_after(&mut self, failure: &Failure) -> bool {
        // An empty farm is the caller's to hear of at once. After another fault, the workers
        // may only be reconnecting.
        if !failure.retryable || (failure.code == Code::NoWorker && self.since.is_none()) {
            return false;
        }
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited > PATIENCE {
            return false;
        }
        tracing::warn!(error = %failure, "retrying");
        tokio::time::sleep(waited.clamp(Duration::from_millis(100), Duration::from_secs(2))).await;
        true
    }
}
