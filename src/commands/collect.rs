//! `job get -o`: the results of submitted texts, written as `run` would have.

use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use ortyard_runner::capability::{self, FileForm};
use ortyard_shared::blobs::Bucket;
use ortyard_shared::client::{Client, Finished};
use ortyard_shared::group::Parts;
use ortyard_shared::job_store::{JobStore, StoredJob};
use ortyard_shared::{Failure, JobId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::files::Record;
use crate::files::progress::Progress;
use crate::files::write::{Output, OutputFlags};

/// An output may be as large as a message.
const IN_FLIGHT: usize = 8;

/// What tells the outputs of jobs apart, and their inputs.
#[derive(Default, Deserialize)]
struct Shape<'a> {
    parts: Option<IgnoredAny>,
    distance: Option<IgnoredAny>,
    #[serde(alias = "texts")]
    items: Option<Vec<IgnoredAny>>,
    #[serde(borrow)]
    echo: Option<&'a RawValue>,
}

fn shape(output: &[u8]) -> Shape<'_> {
    serde_json::from_slice(output).unwrap_or_default()
}

/// Waits for jobs that have not finished.
pub async fn collect(client: &Client, ids: &[JobId], flags: &OutputFlags) -> anyhow::Result<()> {
    let (mut destination, mut jobs, store) = (Some(flags.open()?), Vec::new(), JobStore::start(client.connection()));
    for id in ids {
        let now = client.job(id).await?;
        if !now.state.is_final() {
            eprintln!("waiting for {id}, which is {}", now.state);
        }
        let parts = match outcome(client, &store, id).await? {
            Ok(output) => Some(output).filter(|output| shape(output).parts.is_some()),
            Err((_, job, body)) => job.lane.is_of_groups().then_some(body),
        };
        jobs.extend(parts.map_or(Ok(vec![id.clone()]), |parts| Parts::decode(&parts)?.ids())?);
    }
    let (mut progress, mut written) = (Progress::new(Some(jobs.len() as u64), flags.path().is_some()), None::<Output>);
    let fetch = async |id| outcome(client, &store, id).await.map(|outcome| (id, outcome));
    let (mut outputs, mut done) = (stream::iter(&jobs).map(fetch).buffered(IN_FLIGHT), 0);
    while let Some((id, outcome)) = outputs.try_next().await? {
        // A job that failed has its records only in its input.
        let Shape { distance, items, echo, .. } = shape(outcome.as_ref().unwrap_or_else(|(.., input)| input));
        let form = match (&outcome, distance, &items) {
            (Err((_, job, _)), ..) => capability::find(&job.lane.capability)?.file_form(),
            (_, Some(_), _) => FileForm::Vectors,
            (_, None, Some(_)) => FileForm::Labels,
            (_, None, None) => FileForm::Bodies,
        };
        let written = match destination.take() {
            Some(destination) => written.insert(destination.of(form)?),
            None => written
                .as_mut()
                .filter(|written| written.form == form)
                .context("those jobs are of different kinds of model")?,
        };
        if let Ok(output) = &outcome {
            let is_json = form != FileForm::Bodies || serde_json::from_slice::<IgnoredAny>(output).is_ok();
            let mismatch = if is_json { "JSON; name the file .jsonl" } else { "binary; name the file .safetensors" };
            anyhow::ensure!(is_json != flags.wants_safetensors(), "the output of {id} is {mismatch}");
        }
        // A job that did not come from `submit` is known only by its id.
        let file: Arc<str> = id.as_str().into();
        let bare = |line| Record { id: None, file: file.clone(), line, text: None, problem: None };
        let echoed = echo.and_then(|echo| serde_json::from_str::<Vec<Record>>(echo.get()).ok());
        let sent = |records: &[Record]| records.iter().filter(|record| record.problem.is_none()).count();
        let records = match (echoed, items) {
            // Another caller's `echo` may look like records, and not be one for each text.
            (Some(records), Some(items)) if !records.is_empty() && sent(&records).max(1) == items.len() => records,
            (_, Some(items)) => (1..=items.len()).map(Some).map(bare).collect(),
            (_, None) => vec![bare(None)],
        };
        written.write(&records, outcome.as_deref().map_err(|(failure, ..)| failure))?;
        done += 1;
        progress.set(done, written.tally.rows, 0);
    }
    drop(progress);
    written.context("there is no job")?.finish()?.verdict()
}

/// A job's output, or else why it has none, with the job and its input.
async fn outcome(
    client: &Client,
    store: &JobStore,
    id: &JobId,
) -> anyhow::Result<Result<Bytes, (Failure, StoredJob, Bytes)>> {
    let Finished { result, output } = client.fetch_output(client.wait(id).await?).await?;
    let Some(failure) = result.error else { return Ok(Ok(output)) };
    let (job, mut input) = store.job(id).await?.with_context(|| format!("the job {id} has been removed"))?;
    if let Some(blob) = &job.spec.blob {
        input = Bucket::blobs(client.connection()).read(blob).await?;
    }
    Ok(Err((failure, job, input)))
}
