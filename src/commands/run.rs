use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Instant;

use anyhow::ensure;
use bytes::Bytes;
use clap::Args;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use ortyard_runner::capability::{self, FileForm};
use ortyard_runner::picture;
use ortyard_shared::capability::embed::VectorEncoding;
use ortyard_shared::capability::image::PathInput;
use ortyard_shared::client::Client;
use ortyard_shared::limits::DEFAULT_GRACE;
use ortyard_shared::manifest::ModelInfo;
use ortyard_shared::options::Options;
use ortyard_shared::{Code, Failure};

use super::frames;

use super::streaming::Streaming;
use crate::described::Described;
use crate::farm::{FarmSettings, Reach, with_farm};
use crate::files::frames::{FrameFlags, is_folder};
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
    frames: FrameFlags,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    local_model: ModelFlags,
}

/// Each has where its rows go.
enum Work<To> {
    Bytes(Option<Journal>, To),
    /// Workers open the files. There are no rows if they write pictures.
    Paths(Vec<PathInput>, Option<To>),
}

impl Run {
    pub async fn execute(mut self, global: &Global) -> anyhow::Result<()> {
        ensure!(
            self.local || self.local_model == ModelFlags::default(),
            "model options are for --local; give them to `model add`"
        );
        let (work, signals) = (self.plan(global)?, Signals::listen(DEFAULT_GRACE)?);
        if !self.local {
            let find = async {
                let client = global.client().await?;
                let name = self.model.parse().map_err(|failure| {
                    anyhow::anyhow!("{failure}; for a model that is not in the farm, add --local")
                })?;
                Ok((client.model(&name).await?, client))
            };
            let (model, client) = signals.unless_stopped(find).await?;
            return self.carry_out(self.prepare(&model, work)?, &client, &model, &signals).await;
        }
        let (mut wishes, mut worker) = (self.local_model.wishes(), self.job.own_worker());
        if self.makes_pictures() {
            wishes.capability.get_or_insert("image".parse()?);
        }
        if let Work::Paths(jobs, _) = &work {
            // Its worker has this user's rights, and takes only this user's jobs.
            let named = jobs.iter().flat_map(|job| job.inputs().chain(&job.out));
            worker.allow_path = Vec::from_iter(BTreeSet::from_iter(
                named.filter_map(|path| Path::new(path).ancestors().last().map(PathBuf::from)),
            ));
        }
        let model = signals.unless_stopped(Described::read(&self.model, Some("local".parse()?), wishes)).await?;
        let model = signals.unless_stopped(model.in_precision(&self.local_model, global)).await?;
        let (work, scratch) =
            (self.prepare(&model.info(), work)?, tempfile::Builder::new().prefix("ortyard-").tempdir()?);
        let settings = FarmSettings {
            prefix: global.connect.plain().prefix,
            sources: global.sources(),
            port: 0,
            http: None,
            data: scratch.path().join("data"),
            worker: Some(worker),
            store: StoreFlags::plain(),
            reach: Reach::Private,
        };
        with_farm(settings, &signals, async |farm| {
            let model = signals.unless_stopped(model.store(farm.client, false)).await?;
            self.carry_out(work, farm.client, &model, &signals).await
        })
        .await
    }

    fn makes_pictures(&self) -> bool {
        self.output.path().is_some_and(|out| picture::Format::of_path(out).is_some() || is_folder(out))
    }

    /// Fails before anything slow if a file cannot be read or written.
    fn plan(&mut self, global: &Global) -> anyhow::Result<Work<Destination>> {
        if self.frames.apply_to(&self.inputs, self.output.path()) {
            let out = self.output.path().filter(|_| self.makes_pictures());
            let jobs = self.frames.jobs(
                &mut self.inputs,
                out,
                self.output.overwrite && out.is_some(),
                self.job.options().after_job.is_some(),
            )?;
            return Ok(Work::Paths(jobs, out.is_none().then(|| self.output.open(global.json)).transpose()?));
        }
        self.inputs.resolve()?;
        ensure!(
            !self.output.files().iter().any(|out| self.inputs.contains(out)),
            "the output would replace an input; name another file"
        );
        let journal =
            self.output.file().filter(|_| self.output.binary_type().is_none()).map(Journal::open).transpose()?;
        Ok(Work::Bytes(journal, self.output.open(global.json)?))
    }

    async fn carry_out(
        &self,
        work: Work<Output>,
        client: &Client,
        model: &ModelInfo,
        signals: &Signals,
    ) -> anyhow::Result<()> {
        match work {
            Work::Bytes(journal, mut output) => {
                let (inputs, options) = (&self.inputs, self.job.options_pinned_to(model));
                if output.expect(inputs.count().unwrap_or(usize::MAX))? && inputs.are_whole() {
                    return Streaming { client, model: &model.name, inputs, options, signals }.run(output).await;
                }
                signals.unless_stopped(self.run_all(client, model, output, journal)).await
            }
            Work::Paths(jobs, rows) => {
                frames::run((client, model, signals), &jobs, self.job.options_pinned_to(model), rows).await
            }
        }
    }

    fn prepare(&self, model: &ModelInfo, work: Work<Destination>) -> anyhow::Result<Work<Output>> {
        let form = capability::find(&model.capability, &model.options)?.file_form();
        Ok(match work {
            Work::Bytes(journal, to) => Work::Bytes(journal, self.inputs.check_for(form).and_then(|()| to.of(form))?),
            Work::Paths(jobs, to) => {
                frames::check_takes_paths(model)?;
                Work::Paths(jobs, to.map(|to| to.of(form)).transpose()?)
            }
        })
    }

    async fn run_all(
        &self,
        client: &Client,
        model: &ModelInfo,
        mut output: Output,
        journal: Option<Journal>,
    ) -> anyhow::Result<()> {
        let (form, journal, began) = (output.form, journal.map(RefCell::new), Instant::now());
        let accept = self.output.binary_type().map(String::from);
        let options = Options { accept, ..self.job.options_pinned_to(model) };
        let slots: usize = client.workers().await?.iter().map(|worker| worker.slots.total).sum();
        let in_flight =
            (slots * if form.is_text() { TEXT_JOBS_A_SLOT } else { BODY_JOBS_A_SLOT }).clamp(1, MAX_IN_FLIGHT);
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
