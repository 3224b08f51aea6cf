//! `job get -o`: the results of submitted texts, written as `run` would have.

use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use ortyard_runner::capability::{self, FileForm};
use ortyard_runner::picture;
use ortyard_shared::capability::speak::wav_parts;
use ortyard_shared::capability::tensor::SAFETENSORS;
use ortyard_shared::client::{Client, Finished};
use ortyard_shared::group::{GROUP_TOKEN, Parts};
use ortyard_shared::result::StoredInput;
use ortyard_shared::{Failure, JobId, Name};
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
    segments: Option<IgnoredAny>,
    #[serde(alias = "texts")]
    items: Option<Vec<IgnoredAny>>,
    #[serde(borrow)]
    echo: Option<&'a RawValue>,
}

fn shape(output: &[u8]) -> Shape<'_> {
    serde_json::from_slice(output).unwrap_or_default()
}

/// Waits for jobs that have not finished.
pub async fn collect(client: &Client, ids: &[JobId], flags: &OutputFlags, wants_rows: bool) -> anyhow::Result<()> {
    let (mut destination, mut jobs) = (Some(flags.open(wants_rows)?), Vec::new());
    for id in ids {
        let now = client.job(id).await?;
        if !now.state.is_final() {
            eprintln!("waiting for {id}, which is {}", now.state);
        }
        let parts = match outcome(client, id).await? {
            Ok(output) => Some(output).filter(|output| shape(output).parts.is_some()),
            Err((_, capability, body)) => (capability.as_str() == GROUP_TOKEN).then_some(body),
        };
        jobs.extend(parts.map_or(Ok(vec![id.clone()]), |parts| Parts::decode(&parts)?.ids())?);
    }
    let (mut progress, mut written) = (Progress::new(Some(jobs.len() as u64), flags.path().is_some()), None::<Output>);
    let fetch = async |id| outcome(client, id).await.map(|outcome| (id, outcome));
    let (mut outputs, mut done) = (stream::iter(&jobs).map(fetch).buffered(IN_FLIGHT), 0);
    while let Some((id, outcome)) = outputs.try_next().await? {
        // A job that failed has its records only in its input.
        let Shape { distance, segments, items, echo, .. } = shape(outcome.as_ref().unwrap_or_else(|(.., input)| input));
        let form = match (&outcome, distance, &items) {
            (Err((_, capability, _)), ..) => capability::find(capability, &Default::default())?.file_form(),
            (Ok(output), ..) if picture::Format::of_bytes(output).is_some() => FileForm::Pictures,
            (Ok(output), ..) if wav_parts(output).is_some() => FileForm::Speech,
            _ if segments.is_some() => FileForm::Transcripts,
            (_, Some(_), _) => FileForm::Vectors,
            (_, None, Some(_)) => FileForm::Labels,
            (_, None, None) => FileForm::Bodies,
        };
        let written = match destination.take() {
            Some(destination) => {
                let output = written.insert(destination.of(form)?);
                output.expect(jobs.len())?;
                output
            }
            None => written
                .as_mut()
                .filter(|written| written.form == form)
                .context("those jobs are of different kinds of model")?,
        };
        if let Some(output) = outcome.as_ref().ok().filter(|_| form != FileForm::Speech) {
            let is_json = form.is_text() || serde_json::from_slice::<IgnoredAny>(output).is_ok();
            let binary = picture::Format::of_bytes(output).map_or(SAFETENSORS, picture::Format::media_type);
            let found = (!is_json).then_some(binary);
            anyhow::ensure!(
                found == flags.binary_type(),
                "the output of {id} is {}",
                match found {
                    None => "JSON; name the file .jsonl".to_owned(),
                    Some(SAFETENSORS) => "binary; name the file .safetensors".to_owned(),
                    Some(picture) => format!("{picture}; give the file a name to match"),
                }
            );
        }
        // A job that did not come from `submit` is known only by its id.
        let file: Arc<str> = id.as_str().into();
        let bare = |line| Record { line, ..Record::of_file(file.clone()) };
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

/// A job's output, or else why it has none, with its capability and its input.
async fn outcome(client: &Client, id: &JobId) -> anyhow::Result<Result<Bytes, (Failure, Name, Bytes)>> {
    let Finished { result, output } = client.fetch_output(client.wait(id).await?).await?;
    let Some(failure) = result.error else { return Ok(Ok(output)) };
    let StoredInput { capability, input, input_ref } = client.input(id).await?;
    Ok(Err((failure, capability, client.inline_or_object(input, input_ref.as_ref()).await?)))
}
