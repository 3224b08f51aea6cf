//! `run` and `job` for jobs that name their files.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use ortyard_runner::capability::{self, FileForm};
use ortyard_shared::caller::json;
use ortyard_shared::capability::image::{PathInput, WrittenFile};
use ortyard_shared::client::Client;
use ortyard_shared::manifest::ModelInfo;
use ortyard_shared::options::Options;
use ortyard_shared::range::Range;
use ortyard_shared::result::JobResult;
use ortyard_shared::{Failure, JobId};
use serde::Deserialize;

use crate::files::Record;
use crate::files::progress::Progress;
use crate::files::write::{Output, OutputFlags, Tally};
use crate::flags::Global;
use crate::print;
use crate::signals::Signals;

const IN_FLIGHT: usize = 256;
/// Of the failed frames, at the end of a run.
const MOST_SHOWN: usize = 20;

/// One frame of a range, as it has ended.
pub struct Frame {
    pub number: i32,
    pub result: JobResult,
}

impl Frame {
    /// `None` for the chunk of another kind of job.
    pub fn read(chunk: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Numbered {
            frame: i32,
        }
        Some(Self {
            number: serde_json::from_slice::<Numbered>(chunk).ok()?.frame,
            result: JobResult::decode(chunk).ok()?,
        })
    }
}

pub fn check_takes_paths(model: &ModelInfo) -> anyhow::Result<()> {
    let ModelInfo { name, capability, options, .. } = model;
    ensure!(
        capability::find(capability, options)?.reads_files(),
        "`{name}` is a model for `{capability}` that reads no pictures; if it should, add it again with --capability image --replace"
    );
    Ok(())
}

/// `None` for a job that is no range.
pub async fn range_of(client: &Client, id: &JobId) -> Result<Option<Range>, Failure> {
    Ok(client.input(id).await?.input.and_then(|input| Range::decode(input.get().as_bytes())))
}

/// Counts what has ended, and writes a row for each if there are `rows`.
#[derive(Default)]
struct Report {
    rows: Option<Output>,
    tally: Tally,
    skipped: usize,
}

impl Report {
    fn add(&mut self, file: String, result: &JobResult) -> anyhow::Result<()> {
        let record = Record { id: None, file: file.into(), line: None, text: None, problem: None };
        let output = result.output.as_ref().map_or(&[][..], |output| output.get().as_bytes());
        self.skipped += usize::from(serde_json::from_slice::<WrittenFile>(output).is_ok_and(|file| file.skipped));
        self.tally.count(&record, result.error.clone());
        self.rows.iter_mut().try_for_each(|rows| {
            rows.write(std::slice::from_ref(&record), result.error.as_ref().map_or(Ok(output), Err))
        })
    }
}

pub async fn run(
    (client, model, signals): (&Client, &ModelInfo, &Signals),
    jobs: &[PathInput],
    options: Options,
    rows: Option<Output>,
) -> anyhow::Result<()> {
    let (mut report, began) = (Report { rows, ..Report::default() }, Instant::now());
    let (ranges, singles): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| job.is_range());
    let run_singles = async {
        let run = async |job| client.run(&model.name, json(job), &options).await.map(|finished| (job, finished));
        let (mut results, mut progress) =
            (stream::iter(&singles).map(run).buffered(IN_FLIGHT), Progress::of("files", singles.len()));
        while let Some((job, mut finished)) = results.try_next().await? {
            finished.result.output = serde_json::from_slice(&finished.output).ok();
            report.add(job.path.clone(), &finished.result)?;
            progress.set(report.tally.rows as u64, report.tally.rows, 0);
        }
        Ok(())
    };
    signals.unless_stopped(run_singles).await?;
    let mut verdict = Ok(());
    for job in ranges {
        let id = JobId::generate();
        let run = async {
            client.submit(&model.name, json(job), &Options { id: Some(id.clone()), ..options.clone() }).await?;
            report_range(client, &id, &mut report).await
        };
        let ran = signals.unless_stopped(run).await;
        if ran.is_err() && signals.stop.is_cancelled() {
            // Nobody waits for the rest. If the farm has gone too, there is nothing more to do.
            let _ = signals.out_of_time.run_until_cancelled(client.cancel(&id)).await;
        }
        verdict = verdict.and(
            ran?.error.map_or(Ok(()), |failure| Err(anyhow::Error::from(failure).context(format!("the job {id}")))),
        );
    }
    let Report { rows, tally, skipped } = report;
    rows.map(Output::finish).transpose()?;
    if jobs[0].out.is_some() {
        let (written, left) = (
            tally.rows - tally.failed - skipped,
            if skipped > 0 { format!(", and left {skipped} that exist") } else { String::new() },
        );
        eprintln!("wrote {written} files in {:.1} s{left}", began.elapsed().as_secs_f64());
    }
    verdict.and(tally.verdict())
}

/// `job get -o`: a row for each frame.
pub async fn collect(client: &Client, id: &JobId, flags: &OutputFlags) -> anyhow::Result<()> {
    let mut report = Report { rows: Some(flags.open(true)?.of(FileForm::Bodies)?), ..Report::default() };
    report_range(client, id, &mut report).await?;
    report.rows.map(Output::finish).transpose()?;
    report.tally.verdict()
}

async fn report_range(client: &Client, id: &JobId, report: &mut Report) -> anyhow::Result<JobResult> {
    let range = range_of(client, id).await?.with_context(|| format!("the job {id} is no range"))?;
    let (mut frames, mut progress) = (BTreeMap::new(), Progress::of("frames", range.frames.0.len()));
    let on_chunk = |chunk: bytes::Bytes| {
        frames.extend(Frame::read(&chunk).map(|frame| (frame.number, frame.result)));
        progress.set(frames.len() as u64, frames.len(), 0);
    };
    let result = client.follow(id, true, on_chunk).await?;
    drop(progress);
    for (frame, result) in &frames {
        let job = range.job_for(*frame);
        report.add(job.numbered(&job.path), result)?;
    }
    if result.error.is_some() {
        eprint!("{}", failure_table(frames.into_iter().filter(|(_, result)| result.error.is_some()).take(MOST_SHOWN)));
    }
    Ok(result)
}

fn failure_table(frames: impl Iterator<Item = (i32, JobResult)>) -> String {
    let row = |(frame, JobResult { host, error, .. }): (i32, JobResult)| {
        let (code, message) = error.map(|failure| (failure.code.to_string(), failure.message)).unwrap_or_default();
        [frame.to_string(), host.unwrap_or_else(|| "-".to_owned()), code, message]
    };
    print::laid_out(Some(["FRAME", "HOST", "CODE", "ERROR"]), frames.map(row)) + "\n"
}

/// `job get --failed`: the frames that have failed so far, in order.
pub async fn list_failed(global: &Global, client: &Client, id: &JobId) -> anyhow::Result<()> {
    ensure!(range_of(client, id).await?.is_some(), "the job {id} is no range of frames; leave out --failed");
    let mut failed = BTreeMap::new();
    let keep = |chunk: bytes::Bytes| {
        failed.extend(
            Frame::read(&chunk)
                .filter(|frame| frame.result.error.is_some())
                .map(|frame| (frame.number, (frame.result, chunk))),
        );
    };
    let state = client.follow(id, false, keep).await?.state;
    if !state.is_final() {
        eprintln!("{id} is {state}, so more may fail");
    }
    match global.json {
        true => failed.values().try_for_each(|(_, chunk)| print::line(String::from_utf8_lossy(chunk))),
        false => print::line(failure_table(failed.into_iter().map(|(frame, (result, _))| (frame, result))).trim_end()),
    }
}

/// `job watch`: tells of each frame as it ends.
pub async fn watch(client: &Client, id: &JobId, range: &Range) -> Result<JobResult, Failure> {
    let (mut ended, total) = (0, range.frames.0.len());
    let tell = |chunk: bytes::Bytes| {
        let Some(Frame { number, result }) = Frame::read(&chunk) else { return };
        let worker = result.worker.map(|worker| format!(" on {worker}")).unwrap_or_default();
        let why = result.error.map(|failure| format!(": {}", print::plain(&failure.message))).unwrap_or_default();
        ended += 1;
        eprintln!("{id} {ended}/{total} frame {number} {}{worker}{why}", result.state);
    };
    client.follow(id, true, tell).await
}
