mod load;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use clap::{Args, ValueEnum};
use load::{Load, Sample};
use ortyard_runner::capability;
use ortyard_shared::Name;
use ortyard_shared::capability::embed::EmbedInput;
use ortyard_shared::capability::text::LongTexts;
use ortyard_shared::clock::millis;
use ortyard_shared::limits::{MAX_OPEN_REQUESTS, MAX_TEXT_BYTES};
use ortyard_shared::manifest::ModelInfo;
use ortyard_shared::options::{Options, Switch};
use serde::Serialize;

use crate::files::read::{self, lines};
use crate::flags::{Global, JobFlags};
use crate::print;

/// Not measured: queues fill, and workers learn how quick the model is.
const WARM_UP: Duration = Duration::from_secs(1);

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

impl Bench {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let client = global.client().await?;
        let bodies = self.bodies(&client.model(&self.model).await?)?;
        let options = Options { cache: self.cache.is_none().then_some(Switch::Off), ..self.job.options() };
        // Loads the model, and fails at once if nothing could succeed.
        client.run(&self.model, bodies[0].clone(), &options).await?.result.error.map_or(Ok(()), Err)?;
        let farm = client.connection();
        let mut load = Load {
            farm,
            subject: farm
                .names
                .request(format!("{}.{}", if self.submit { "submit" } else { "run" }, self.model))
                .into(),
            submit: self.submit,
            headers: options.to_headers(),
            first_outputs: vec![None; if self.check { bodies.len() } else { 0 }],
            bodies,
            salt: (self.cache == Some(CacheLoad::Misses)).then(|| uuid::Uuid::new_v4().as_u128() as usize),
        };
        let start = Instant::now() + WARM_UP;
        let mut all =
            farm.unless_denied(|_| true, load.keep_open(self.in_flight as usize, start..start + self.seconds)).await?;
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
