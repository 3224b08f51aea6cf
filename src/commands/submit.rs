use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use clap::Args;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use ortyard_runner::capability::{self, FileForm};
use ortyard_shared::caller::json;
use ortyard_shared::capability::embed::VectorEncoding;
use ortyard_shared::client::Client;
use ortyard_shared::group::part_id;
use ortyard_shared::manifest::ModelInfo;
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::result::{JobResult, State};
use ortyard_shared::{Code, Failure, JobId, Name};
use serde::Serialize;

use crate::files::Record;
use crate::files::frames::FrameFlags;
use crate::files::inputs::InputFiles;
use crate::files::jobs::FileJob;
use crate::files::progress::Progress;
use crate::files::write::Tally;
use crate::flags::{Global, JobFlags};
use crate::print;

/// Jobs that arrive together share one sync of the server's disk.
const IN_FLIGHT: usize = 256;
const BUSY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Submit {
    /// A model's name in the farm
    model: Name,
    #[command(flatten)]
    inputs: InputFiles,
    /// The id of the texts, or of the first job, with ID-2 and so on for later ones. Submitting again then adds nothing
    #[arg(long)]
    id: Option<JobId>,
    /// Where workers write pictures: a file, a folder or a name with ####
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Replace the pictures that exist
    #[arg(long, requires = "out")]
    overwrite: bool,
    #[command(flatten)]
    frames: FrameFlags,
    #[command(flatten)]
    job: JobFlags,
}

#[derive(Serialize)]
struct Receipt<'a> {
    id: &'a JobId,
    state: State,
    /// The file and line of each input in the job, in order.
    inputs: Vec<(&'a str, Option<usize>)>,
}

impl Submit {
    pub async fn execute(mut self, global: &Global) -> anyhow::Result<()> {
        if self.out.is_some() || self.frames.apply_to(&self.inputs, None) {
            return self.submit_paths(global).await;
        }
        self.inputs.resolve()?;
        let client = global.client().await?;
        let model = client.model(&self.model).await?;
        let form = capability::find(&model.capability, &model.options)?.file_form();
        let mut jobs = pin!(self.inputs.jobs(form)?);
        let first = jobs.next().await;
        let is_corpus = form.is_text() && first.as_ref().is_some_and(|job| job.as_ref().is_ok_and(|job| !job.is_last));
        let jobs = stream::iter(first).chain(jobs);
        if is_corpus {
            self.submit_group(global, &client, (&model, form), jobs).await
        } else {
            self.submit_each(global, &client, jobs).await
        }
    }

    fn id_of(&self, index: usize) -> Result<JobId, Failure> {
        match (&self.id, index) {
            (None, _) => Ok(JobId::generate()),
            (Some(id), 0) => Ok(id.clone()),
            (Some(id), _) => format!("{id}-{}", index + 1).parse(),
        }
    }

    async fn submit_paths(mut self, global: &Global) -> anyhow::Result<()> {
        let options = self.job.options();
        let jobs =
            self.frames.jobs(&mut self.inputs, self.out.as_deref(), self.overwrite, options.after_job.is_some())?;
        let client = global.client().await?;
        super::frames::check_takes_paths(&client.model(&self.model).await?)?;
        let submit = async |(index, job)| {
            client.submit(&self.model, json(job), &Options { id: Some(self.id_of(index)?), ..options.clone() }).await
        };
        let mut receipts = stream::iter(jobs.iter().enumerate()).map(submit).buffered(IN_FLIGHT);
        while let Some(receipt) = receipts.try_next().await? {
            print::receipt(global, &receipt)?;
        }
        Ok(())
    }

    async fn submit_each(
        &self,
        global: &Global,
        client: &Client,
        jobs: impl Stream<Item = anyhow::Result<FileJob>>,
    ) -> anyhow::Result<()> {
        let submit = async |(index, job): (usize, anyhow::Result<FileJob>)| {
            let FileJob { records, input, room: _room, .. } = job?;
            let id = self.id_of(index)?;
            let (body, content_type) = self.inputs.body(input, None, Some(&records))?;
            let options = Options { id: Some(id.clone()), content_type, ..self.job.options() };
            let receipt = match records.iter().any(|record| record.problem.is_none()) {
                true => Some(client.submit(&self.model, body, &options).await),
                false => None,
            };
            anyhow::Ok((id, records, receipt))
        };
        let (mut receipts, mut tally) = (pin!(jobs.enumerate().map(submit).buffered(IN_FLIGHT)), Tally::default());
        while let Some((id, records, receipt)) = receipts.try_next().await? {
            let refusal = match receipt {
                Some(Ok(receipt)) if global.json => {
                    let sent = records.iter().filter(|record| record.problem.is_none());
                    let inputs = sent.map(|record| (&*record.file, record.line)).collect();
                    print::json(&Receipt { id: &id, state: receipt.state, inputs }).map(|()| None)?
                }
                Some(Ok(_)) => print::line(&id).map(|()| None)?,
                Some(Err(refusal))
                    if matches!(refusal.code, Code::InvalidInput | Code::TooLarge | Code::IdConflict) =>
                {
                    Some(refusal)
                }
                Some(Err(refusal)) => return Err(refusal.into()),
                None => None,
            };
            count(&mut tally, &records, refusal.as_ref());
        }
        tally.verdict()
    }

    /// The group is stored last, so its receipt means that every part is.
    async fn submit_group(
        &self,
        global: &Global,
        client: &Client,
        (model, form): (&ModelInfo, FileForm),
        jobs: impl Stream<Item = anyhow::Result<FileJob>>,
    ) -> anyhow::Result<()> {
        let (id, options) = (self.id.clone().unwrap_or_else(JobId::generate), self.job.options_pinned_to(model));
        if self.id.is_none() {
            eprintln!("storing the parts of {id}; if this stops, `--id {id}` goes on");
        }
        let submit = async |(job, number): (anyhow::Result<FileJob>, u32)| {
            let FileJob { records, input, position, room: _room, .. } = job?;
            let (body, _) = self.inputs.body(
                input,
                (form == FileForm::Vectors).then_some(VectorEncoding::Base64),
                Some(&records),
            )?;
            let options = Options { id: Some(part_id(&id, number)?), stream: Some(Switch::Off), ..options.clone() };
            self.submit_when_there_is_room(client, body, &options).await?;
            anyhow::Ok((records, position))
        };
        let (mut progress, mut tally, mut parts) = (Progress::new(self.inputs.bytes(), true), Tally::default(), 0);
        let store = async {
            let mut stored = pin!(jobs.zip(stream::iter(1..)).map(submit).buffered(IN_FLIGHT));
            while let Some((records, position)) = stored.try_next().await? {
                count(&mut tally, &records, None);
                parts += 1;
                progress.set(position, tally.rows, 0);
            }
            let options = Options { id: Some(id.clone()), parts: Some(parts), ..options.clone() };
            anyhow::Ok(self.submit_when_there_is_room(client, Bytes::new(), &options).await?)
        };
        let receipt = store.await.with_context(|| format!("stopped after {parts} parts of {id}"))?;
        drop(progress);
        match global.json {
            true => {
                print::json(&serde_json::json!({"id": id, "state": receipt.state, "parts": parts, "rows": tally.rows}))?
            }
            false => print::line(&id)?,
        }
        tally.verdict()
    }

    async fn submit_when_there_is_room(
        &self,
        client: &Client,
        body: Bytes,
        options: &Options,
    ) -> Result<JobResult, Failure> {
        loop {
            match client.submit(&self.model, body.clone(), options).await {
                Err(failure) if failure.code == Code::Busy => tokio::time::sleep(BUSY_PAUSE).await,
                outcome => return outcome,
            }
        }
    }
}

fn count(tally: &mut Tally, records: &[Record], refusal: Option<&Failure>) {
    for record in records {
        let failure = record.problem.as_ref().or(refusal);
        if let Some(failure) = failure {
            tracing::warn!(file = &*record.file, line = record.line, %failure, "not submitted");
        }
        tally.count(record, failure.cloned());
    }
}
