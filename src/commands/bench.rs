use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use clap::{Args, ValueEnum};
use ortyard_runner::capability;
use ortyard_shared::capability::embed::EmbedInput;
use ortyard_shared::capability::text::LongTexts;
use ortyard_shared::client::Client;
use ortyard_shared::clock::millis;
use ortyard_shared::limits::{MAX_OPEN_REQUESTS, MAX_TEXT_BYTES};
use ortyard_shared::manifest::ModelInfo;
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::result::JobResult;
use ortyard_shared::{Failure, Name};
use serde::Serialize;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::files::read::{self, lines};
use crate::flags::{Global, JobFlags};
use crate::print;

/// Not measured: queues fill, and workers learn how quick the model is.
const WARM_UP: Duration = Duration::from_secs(1);
/// A job without a reply by now counts as an error.
const PATIENCE: Duration = Duration::from_secs(120);

const ROUNDING: f64 = 1e-4;

#[derive(Args)]
pub struct Bench {
    /// A model's name in the farm
    model: Name,
    /// One text a line, sent one a job and truncated to what the model reads [default: a small input that fits the model]
    #[arg(long, value_name = "FILE")]
    texts: Option<PathBuf>,
    /// Jobs kept open at all times
    #[arg(long, default_value_t = 256, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_OPEN_REQUESTS as i64))]
    in_flight: u32,
    /// How long to measure, after one second of warm-up
    #[arg(long, default_value = "5", value_name = "N", value_parser = seconds)]
    seconds: Duration,
    /// Use submit and job.wait instead of run. The jobs stay stored
    #[arg(long)]
    submit: bool,
    /// Count an answer as an error if it differs from the first to the same input, by more than rounding
    #[arg(long)]
    check: bool,
    /// Leave the cache on, and send inputs that it has seen, or that it has not
    #[arg(long, value_name = "WHICH")]
    cache: Option<CacheLoad>,
    #[command(flatten)]
    job: JobFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum CacheLoad {
    Hits,
    Misses,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number from 0.1 to 3600")
}

#[derive(Serialize)]
struct Figures {
    jobs_per_s: f64,
    p50_ms: Option<f64>,
    p99_ms: Option<f64>,
    errors: usize,
    jobs: usize,
    in_flight: u32,
    seconds: f64,
}

struct Load {
    client: Client,
    request: String,
    submit: bool,
    options: Options,
    bodies: Vec<Bytes>,
    /// For each body, if answers are checked.
    first_outputs: Vec<OnceLock<String>>,
    sent: AtomicUsize,
    /// With the number of a job, it makes its body unlike any other.
    salt: Option<usize>,
}

#[derive(Default)]
struct Sample {
    latencies: Vec<Duration>,
    errors: usize,
    first_error: Option<String>,
}

impl Bench {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let client = global.client().await?;
        let bodies = self.bodies(&client.model(&self.model).await?)?;
        let options = Options { cache: self.cache.is_none().then_some(Switch::Off), ..self.job.options() };
        // Loads the model, and fails at once if nothing could succeed.
        client.run(&self.model, bodies[0].clone(), &options).await?.result.error.map_or(Ok(()), Err)?;
        let request = format!("{}.{}", if self.submit { "submit" } else { "run" }, self.model);
        let salt = (self.cache == Some(CacheLoad::Misses)).then(|| uuid::Uuid::new_v4().as_u128() as usize);
        let first_outputs = vec![OnceLock::new(); if self.check { bodies.len() } else { 0 }];
        let load = Arc::new(Load {
            first_outputs,
            salt,
            client,
            request,
            submit: self.submit,
            options,
            bodies,
            sent: AtomicUsize::new(0),
        });
        let start = Instant::now() + WARM_UP;
        let callers: JoinSet<Sample> =
            (0..self.in_flight).map(|_| load.clone().keep_one_open(start, start + self.seconds)).collect();
        let mut all = Sample::default();
        for sample in callers.join_all().await {
            all.latencies.extend(sample.latencies);
            all.errors += sample.errors;
            all.first_error = all.first_error.or(sample.first_error);
        }
        self.report(global, &mut all)?;
        all.first_error.map_or(Ok(()), |reply| {
            anyhow::bail!("{} jobs failed, or gave another answer than before; one of them: {reply}", all.errors)
        })
    }

    fn bodies(&self, model: &ModelInfo) -> anyhow::Result<Vec<Bytes>> {
        let capability = capability::find(&model.capability, &model.options)?;
        let Some(path) = &self.texts else { return Ok(vec![capability.sample(&model.options)?.into()]) };
        ensure!(capability.file_form().is_text(), "--texts is for models that read text");
        let mut bodies = Vec::new();
        for line in lines::lines(read::open(path)?, MAX_TEXT_BYTES) {
            let line = line?;
            let place = format!("{} line {}", path.display(), line.number);
            let text = line.checked().context(place)?;
            let input =
                EmbedInput { texts: vec![text.into()], long: Some(LongTexts::Truncate), ..EmbedInput::default() };
            bodies.push(serde_json::to_vec(&input)?.into());
        }
        ensure!(!bodies.is_empty(), "{} has no text", path.display());
        Ok(bodies)
    }

    fn report(&self, global: &Global, Sample { latencies, errors, .. }: &mut Sample) -> anyhow::Result<()> {
        latencies.sort();
        let (jobs, seconds) = (latencies.len(), self.seconds.as_secs_f64());
        let percentile = |percent: usize| latencies.get(jobs * percent / 100).copied().map(millis);
        let jobs_per_s = (jobs as f64 / seconds * 10.0).round() / 10.0;
        let figures = Figures {
            jobs_per_s,
            p50_ms: percentile(50),
            p99_ms: percentile(99),
            errors: *errors,
            jobs,
            in_flight: self.in_flight,
            seconds,
        };
        if global.json {
            return print::json(&figures);
        }
        let figures = serde_json::to_value(figures)?;
        print::table(
            None,
            ["jobs_per_s", "p50_ms", "p99_ms", "errors"].map(|name| [name.to_owned(), figures[name].to_string()]),
        )
    }
}

fn is_near(one: &Value, other: &Value) -> bool {
    match (one, other, one.as_f64().zip(other.as_f64())) {
        (.., Some((one, other))) => (one - other).abs() <= ROUNDING * one.abs().max(1.0),
        (Value::Array(one), Value::Array(other), _) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| is_near(one, other))
        }
        (Value::Object(one), Value::Object(other), _) => {
            one.keys().eq(other.keys()) && one.iter().all(|(key, one)| is_near(one, &other[key]))
        }
        _ => one == other,
    }
}

impl Load {
    async fn keep_one_open(self: Arc<Self>, start: Instant, end: Instant) -> Sample {
        let (mut sample, mut sent) = (Sample::default(), Instant::now());
        while sent < end {
            let number = self.sent.fetch_add(1, Relaxed);
            let reply = self.call(number).await.unwrap_or_else(|failure| JobResult::refusal(failure).encode());
            let (reply, answered) = (str::from_utf8(&reply).unwrap_or_default(), Instant::now());
            // Parsing each reply would take the cores from what is measured. This also finds failed items.
            if reply.is_empty() || reply.contains(r#""error":{"#) || !self.is_as_before(number, reply) {
                sample.errors += 1;
                sample.first_error.get_or_insert_with(|| reply.to_owned());
            } else if (start..end).contains(&answered) {
                sample.latencies.push(answered - sent);
            }
            sent = answered;
        }
        sample
    }

    fn is_as_before(&self, number: usize, reply: &str) -> bool {
        let Some(first) = self.first_outputs.get(number % self.bodies.len()) else { return true };
        // The output comes last, and one in the object store has a new name each time.
        let Some(output) = reply.split_once(r#""output":"#).and_then(|(_, rest)| rest.strip_suffix('}')) else {
            return true;
        };
        let first = first.get_or_init(|| output.to_owned());
        first == output
            || serde_json::from_str(first)
                .ok()
                .zip(serde_json::from_str(output).ok())
                .is_some_and(|(one, other)| is_near(&one, &other))
    }

    async fn call(&self, number: usize) -> Result<Bytes, Failure> {
        let mut body = self.bodies[number % self.bodies.len()].clone();
        if let Some(unique) = self.salt.map(|salt| salt.wrapping_add(number)) {
            // White space after JSON changes its bytes and not its meaning.
            let spaces: [u8; 16] = std::array::from_fn(|place| b" \t\n\r"[unique >> (2 * place) & 3]);
            body = [&body[..], &spaces].concat().into();
        }
        let reply = self.client.request(&self.request, body, &self.options, PATIENCE).await?;
        match self.submit.then(|| JobResult::decode(&reply)).transpose()?.and_then(|receipt| receipt.id) {
            Some(id) => {
                self.client.request(&format!("job.wait.{id}"), Bytes::new(), &Options::default(), PATIENCE).await
            }
            None => Ok(reply),
        }
    }
}
