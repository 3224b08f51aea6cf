use std::io::Write;
use std::path::PathBuf;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use clap::Args;
use futures_util::{Stream, TryStreamExt};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ortyard_runner::capability::FileForm;
use ortyard_shared::capability::tensor::SAFETENSORS;
use ortyard_shared::client::Client;
use ortyard_shared::limits::DEFAULT_GRACE;
use ortyard_shared::manifest::ModelInfo;
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::{Code, Failure};

use super::model::Described;
use crate::farm::{FarmSettings, with_farm};
use crate::files::jobs::{FileJob, InputFiles, has_extension};
use crate::files::output::Output;
use crate::files::rows::Tally;
use crate::flags::{Global, JobFlags, ModelFlags, StoreFlags};
use crate::signals::Signals;

/// Enough that no slot waits for the next job.
const TEXT_JOBS_A_SLOT: usize = 3;
const BODY_JOBS_A_SLOT: usize = 128;
const MAX_IN_FLIGHT: usize = 4096;

#[derive(Args)]
pub struct Run {
    /// Start a private farm for this run. MODEL is then a Hugging Face name, a folder or an .onnx file
    #[arg(long)]
    local: bool,
    /// A model's name in the farm
    model: String,
    #[command(flatten)]
    inputs: InputFiles,
    /// JSON Lines, or .safetensors for one tensor job [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Replace the output file if it exists
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    local_model: ModelFlags,
}

impl Run {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        ensure!(
            self.local || self.local_model == ModelFlags::default(),
            "model options are for --local; give them to `model add`"
        );
        ensure!(
            !self.out.as_ref().is_some_and(|out| self.inputs.contains(out)),
            "the output would replace an input; name another file"
        );
        self.inputs.check()?;
        let (signals, output) = (Signals::listen(DEFAULT_GRACE)?, Output::create(self.out.as_deref(), self.overwrite)?);
        if !self.local {
            let run = async {
                let client = global.client().await?;
                let name = self.model.parse().map_err(|failure| {
                    anyhow::anyhow!("{failure}; for a model that is not in the farm, add --local")
                })?;
                let model = client.model(&name).await?;
                self.run_all(&client, &model, self.inputs.jobs(&model)?, output).await
            };
            return signals.unless_stopped(run).await;
        }
        let model = signals
            .unless_stopped(Described::read(&self.model, Some("local".parse()?), self.local_model.wishes()))
            .await?;
        let (jobs, scratch) =
            (self.inputs.jobs(&model.info())?, tempfile::Builder::new().prefix("ortyard-").tempdir()?);
        let (prefix, data, worker) = (global.prefix.clone(), scratch.path().join("data"), Some(self.job.own_worker()));
        let settings = FarmSettings {
            prefix,
            sources: global.sources(),
            port: 0,
            http_port: None,
            data,
            worker,
            store: StoreFlags::plain(),
            private: true,
        };
        with_farm(settings, &signals, async |client, _| {
            signals
                .unless_stopped(async { self.run_all(client, &model.store(client, false).await?, jobs, output).await })
                .await
        })
        .await
    }

    async fn run_all(
        &self,
        client: &Client,
        model: &ModelInfo,
        (form, jobs): (FileForm, impl Stream<Item = anyhow::Result<FileJob>>),
        mut output: Output,
    ) -> anyhow::Result<()> {
        let binary = self.out.as_ref().is_some_and(|out| has_extension(out, &["safetensors"]));
        ensure!(
            !binary || form == FileForm::Bodies,
            "this model's results are written as JSON Lines; name the output .jsonl"
        );
        let mut options = Options { accept: binary.then(|| SAFETENSORS.to_owned()), ..self.job.options() };
        if options.digest.is_none() {
            // One output must not mix two versions of a model, nor fail because the model is replaced.
            (options.digest, options.superseded) = (Some(model.digest.clone()), Some(Switch::On));
        }
        let slots: usize = client.workers().await?.iter().map(|worker| worker.slots.total).sum();
        let in_flight =
            (slots * if form == FileForm::Texts { TEXT_JOBS_A_SLOT } else { BODY_JOBS_A_SLOT }).clamp(1, MAX_IN_FLIGHT);
        let run = async |FileJob { records, body, content_type, room }| {
            let output = match body {
                Some(body) => run_one(client, model, body, Options { content_type, ..options.clone() }).await?,
                None => Err(Failure::invalid("the input could not be read")),
            };
            drop(room);
            anyhow::Ok((records, output))
        };
        let (mut results, mut tally, began) =
            (pin!(jobs.map_ok(run).try_buffered(in_flight)), Tally::default(), Instant::now());
        let progress = progress_bar(self.out.is_some())?;
        while let Some((records, answer)) = results.try_next().await? {
            if binary {
                ensure!(tally.rows == 0, "a .safetensors file holds the outputs of one job; name the output .jsonl");
                output.writer.write_all(&records[0].problem.clone().map_or(answer, Err)?)?;
                tally.count(&records[0], None);
            } else {
                tally.write_rows(&mut output.writer, form, &records, answer.as_deref())?;
            }
            progress.set_position(tally.rows as u64);
        }
        drop(progress);
        output.finish()?;
        if let Some(out) = &self.out {
            eprintln!("wrote {} results to {} in {:.1} s", tally.rows, out.display(), began.elapsed().as_secs_f64());
        }
        tally.verdict()
    }
}

/// The outer error would meet every other job too; the inner one is this job's alone.
async fn run_one(
    client: &Client,
    model: &ModelInfo,
    body: Bytes,
    options: Options,
) -> Result<Result<Bytes, Failure>, Failure> {
    match client.run(&model.name, body, &options).await {
        Ok(finished) => Ok(finished.result.error.map_or(Ok(finished.output), Err)),
        Err(refusal) if matches!(refusal.code, Code::InvalidInput | Code::TooLarge) => Ok(Err(refusal)),
        Err(refusal) => Err(refusal),
    }
}

/// Hidden when the results themselves go to the terminal.
fn progress_bar(shown: bool) -> anyhow::Result<ProgressBar> {
    let bar = if shown { ProgressBar::no_length() } else { ProgressBar::hidden() };
    bar.enable_steady_tick(Duration::from_millis(200));
    Ok(bar
        .with_style(ProgressStyle::with_template("{spinner} {human_pos} done, {per_sec:0}")?)
        .with_finish(ProgressFinish::AndClear))
}
