//! `job get -o`: the results of submitted texts, written as `run` would have.

use std::sync::Arc;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use ortyard_runner::capability::FileForm;
use ortyard_shared::client::{Client, Finished};
use ortyard_shared::group::Parts;
use ortyard_shared::result::JobResult;
use ortyard_shared::{Failure, JobId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::files::Record;
use crate::files::progress::Progress;
use crate::files::write::{Output, OutputFlags};

/// An output may be as large as a message.
const IN_FLIGHT: usize = 8;

/// What tells the outputs of jobs apart.
#[derive(Default, Deserialize)]
struct Shape<'a> {
    parts: Option<IgnoredAny>,
    distance: Option<IgnoredAny>,
    items: Option<Vec<IgnoredAny>>,
    #[serde(borrow)]
    echo: Option<&'a RawValue>,
}

fn shape(output: &[u8]) -> Shape<'_> {
    serde_json::from_slice(output).unwrap_or_default()
}

/// Waits for jobs that have not finished.
pub async fn collect(client: &Client, ids: &[JobId], flags: &OutputFlags) -> anyhow::Result<()> {
    let (mut destination, mut jobs) = (Some(flags.open()?), Vec::new());
    for id in ids {
        let now = client.job(id).await?;
        if !now.state.is_final() {
            eprintln!("waiting for {id}, which is {}", now.state);
        }
        let output = output_of(client, id).await?;
        jobs.extend(if shape(&output).parts.is_some() { Parts::decode(&output)?.ids()? } else { vec![id.clone()] });
    }
    let (mut progress, mut written) = (Progress::new(Some(jobs.len() as u64), flags.path().is_some()), None::<Output>);
    let fetch = async |id| output_of(client, id).await.map(|output| (id, output));
    let (mut outputs, mut done) = (stream::iter(&jobs).map(fetch).buffered(IN_FLIGHT), 0);
    while let Some((id, output)) = outputs.try_next().await? {
        let Shape { distance, items, echo, .. } = shape(&output);
        let form = match (distance, &items) {
            (Some(_), _) => FileForm::Vectors,
            (None, Some(_)) => FileForm::Labels,
            (None, None) => FileForm::Bodies,
        };
        let written = match destination.take() {
            Some(destination) => written.insert(destination.of(form)?),
            None => written
                .as_mut()
                .filter(|written| written.form == form)
                .context("those jobs are of different kinds of model")?,
        };
        let is_json = serde_json::from_slice::<IgnoredAny>(&output).is_ok();
        anyhow::ensure!(
            is_json != flags.wants_safetensors(),
            "the output of {id} is {}",
            if is_json { "JSON; name the file .jsonl" } else { "binary; name the file .safetensors" }
        );
        // A job that did not come from `submit` is known only by its id.
        let file: Arc<str> = id.as_str().into();
        let bare = |line| Record { id: None, file: file.clone(), line, text: None, problem: None };
        let records =
            echo.and_then(|echo| serde_json::from_str::<Vec<Record>>(echo.get()).ok()).unwrap_or_else(|| match items {
                Some(items) => (1..=items.len()).map(Some).map(bare).collect(),
                None => vec![bare(None)],
            });
        written.write(&records, Ok(&output))?;
        done += 1;
        progress.set(done, written.tally.rows, 0);
    }
    drop(progress);
    written.context("there is no job")?.finish()?.verdict()
}

async fn output_of(client: &Client, id: &JobId) -> anyhow::Result<bytes::Bytes> {
    let fetch = async {
        let Finished { result: JobResult { error, .. }, output } = client.fetch_output(client.wait(id).await?).await?;
        error.map_or(Ok::<_, Failure>(output), Err)
    };
    fetch.await.with_context(|| format!("the job {id} has no output"))
}
