use std::cell::RefCell;
use std::pin::pin;
use std::time::Instant;

use anyhow::ensure;
use bytes::Bytes;
use clap::Args;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use ortyard_runner::capability::{self, FileForm};
use ortyard_shared::capability::embed::VectorEncoding;
use ortyard_shared::capability::tensor::SAFETENSORS;
use ortyard_shared::client::Client;
use ortyard_shared::limits::DEFAULT_GRACE;
use ortyard_shared::manifest::ModelInfo;
use ortyard_shared::options::Options;
use ortyard_shared::{Code, Failure};

use super::model::Described;
use crate::farm::{FarmSettings, with_farm};
use crate::files::inputs::InputFiles;
use crate::files::jobs::FileJob;
use crate::files::journal::{self, Journal, Replay};
use crate::files::progress::Progress;
use crate::files::write::{Destination, Output, OutputFlags};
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
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    local_model: ModelFlags,
}

impl Run {
    pub async fn execute(mut self, global: &Global) -> anyhow::Result<()> {
        ensure!(
            self.local || self.local_model == ModelFlags::default(),
            "model options are for --local; give them to `model add`"
        );
        self.inputs.resolve()?;
        ensure!(
            !self.output.files().iter().any(|out| self.inputs.contains(out)),
            "the output would replace an input; name another file"
        );
        let signals = Signals::listen(DEFAULT_GRACE)?;
        let journal = self.output.file().map(Journal::open).transpose()?;
        let destination = self.output.open()?;
        if !self.local {
            let run = async {
                let client = global.client().await?;
                let name = self.model.parse().map_err(|failure| {
                    anyhow::anyhow!("{failure}; for a model that is not in the farm, add --local")
                })?;
                let model = client.model(&name).await?;
                self.run_all(&client, &model, self.prepare(&model, destination)?, journal).await
            };
            return signals.unless_stopped(run).await;
        }
        let model = signals
            .unless_stopped(Described::read(&self.model, Some("local".parse()?), self.local_model.wishes()))
            .await?;
        let (output, scratch) =
            (self.prepare(&model.info(), destination)?, tempfile::Builder::new().prefix("ortyard-").tempdir()?);
        let settings = FarmSettings {
            prefix: global.prefix.clone(),
            sources: global.sources(),
            port: 0,
            http_port: None,
            data: scratch.path().join("data"),
            worker: Some(self.job.own_worker()),
            store: StoreFlags::plain(),
            private: true,
        };
        with_farm(settings, &signals, async |client, _| {
            signals
                .unless_stopped(async {
                    self.run_all(client, &model.store(client, false).await?, output, journal).await
                })
                .await
        })
        .await
    }

    fn prepare(&self, model: &ModelInfo, destination: Destination) -> anyhow::Result<Output> {
        let form = capability::find(&model.capability)?.file_form();
        self.inputs.check_for(form).and_then(|()| destination.of(form))
    }

    async fn run_all(
        &self,
        client: &Client,
        model: &ModelInfo,
        mut output: Output,
        journal: Option<Journal>,
    ) -> anyhow::Result<()> {
        let (form, journal, began) = (output.form, journal.map(RefCell::new), Instant::now());
        let accept = self.output.wants_safetensors().then(|| SAFETENSORS.to_owned());
        let options = Options { accept, ..self.job.options_pinned_to(model) };
        let slots: usize = client.workers().await?.iter().map(|worker| worker.slots.total).sum();
        let in_flight = (slots * if form == FileForm::Bodies { BODY_JOBS_A_SLOT } else { TEXT_JOBS_A_SLOT })
            .clamp(1, MAX_IN_FLIGHT);
        let start = |job: anyhow::Result<FileJob>| {
            let FileJob { records, input, position, room, .. } = job?;
            let (body, content_type) =
                self.inputs.body(input, (form == FileForm::Vectors).then_some(VectorEncoding::Base64), None)?;
            let options = Options { content_type, ..options.clone() };
            let (key, replay) = match &journal {
                Some(journal) => {
                    let key = journal::key(&body, &options);
                    (key, journal.borrow_mut().replay(&key)?)
                }
                None => (Default::default(), Replay::New),
            };
            anyhow::Ok(async move {
                let answer = match &replay {
                    Replay::Done(output) => Ok(output.clone()),
                    _ if records.iter().all(|record| record.problem.is_some()) => {
                        Err(Failure::invalid("it could not be read"))
                    }
                    _ => run_one(client, model, body, options).await?,
                };
                anyhow::Ok((records, answer, position, (key, replay), room))
            })
        };
        let mut results = pin!(self.inputs.jobs(form)?.map(start).try_buffered(in_flight));
        let (mut progress, mut earlier) = (Progress::new(self.inputs.bytes(), self.output.path().is_some()), 0);
        loop {
            let next = match results.try_next().now_or_never() {
                Some(next) => next,
                None => {
                    journal.iter().try_for_each(|journal| journal.borrow_mut().flush())?;
                    results.try_next().await
                }
            };
            let Some((records, answer, position, (key, replay), _room)) = next? else { break };
            match (&journal, replay) {
                (Some(journal), Replay::New) => {
                    journal.borrow_mut().record(&key, answer.as_deref().unwrap_or_default())?
                }
                (_, Replay::Done(_)) => earlier += records.len(),
                _ => {}
            }
            output.write(&records, answer.as_deref())?;
            progress.set(position, output.tally.rows, earlier);
        }
        drop(progress);
        let tally = output.finish()?;
        journal.iter().try_for_each(|journal| journal.borrow_mut().discard())?;
        if let Some(out) = self.output.path() {
            let resumed = if earlier > 0 { format!(", {earlier} of them from an earlier run") } else { String::new() };
            eprintln!(
                "wrote {} results to {} in {:.1} s{resumed}",
                tally.rows,
                out.display(),
                began.elapsed().as_secs_f64()
            );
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
