use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use clap::{Args, Subcommand};
use futures_util::{StreamExt, stream};
use ortyard_shared::client::{Client, Finished};
use ortyard_shared::lane::Priority;
use ortyard_shared::limits::MAX_LISTED_JOBS;
use ortyard_shared::listing::{JobQuery, ListedJob};
use ortyard_shared::options::Span;
use ortyard_shared::result::{JobResult, State};
use ortyard_shared::{Code, Failure, JobId, Name};

use super::collect::collect;
use super::frames;
use crate::files::write::OutputFlags;
use crate::flags::{Global, JobFlags};
use crate::print;

const IN_FLIGHT: usize = 64;
const WATCH_STEP: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
pub enum Job {
    /// Print each job's result, or its state if it has none yet. With -o, wait for them and write their rows as `run` does
    Get {
        #[command(flatten)]
        ids: Ids,
        /// For a range: list the frames that have failed, each with its host and error
        #[arg(long, conflicts_with = "out")]
        failed: bool,
        #[command(flatten)]
        output: OutputFlags,
    },
    /// Wait for each job, and print its result. Fails if a job did
    Wait(Ids),
    /// As wait, and tell on stderr of each change of state, or of each frame of a range
    Watch {
        #[command(flatten)]
        ids: Ids,
        /// Print each of the job's chunks, from its first, before its result
        #[arg(long)]
        chunks: bool,
    },
    /// List jobs: those without a result first, newest first
    List(Filters),
    /// End each job that has no result yet, and print its state
    Cancel(Ids),
    /// Submit each finished job again, or the frames that failed in a range, and print the new ids
    Retry {
        #[command(flatten)]
        ids: Ids,
        #[command(flatten)]
        job: JobFlags,
    },
    /// Remove each finished job, with its input and result
    Delete(Ids),
}

#[derive(Args)]
pub struct Ids {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<JobId>,
}

#[derive(Args)]
pub struct Filters {
    /// queued, running, succeeded, failed or cancelled
    #[arg(long)]
    state: Option<State>,
    #[arg(long, value_name = "NAME")]
    model: Option<Name>,
    /// high, normal or low
    #[arg(long)]
    priority: Option<Priority>,
    #[arg(long, value_name = "NAME")]
    pool: Option<Name>,
    /// The error's code, such as runner_crashed
    #[arg(long)]
    code: Option<Code>,
    /// Submitted within this time, such as 10m
    #[arg(long, value_name = "TIME")]
    since: Option<Span>,
    /// List the parts of groups too
    #[arg(long)]
    parts: bool,
    /// The most to list; 0 is all [default: 100, or all with --ids]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print only the ids, for xargs
    #[arg(long)]
    ids: bool,
}

impl Job {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let client = &global.client().await?;
        let show_state = |result: JobResult| match (result.id, global.json) {
            (Some(id), true) => print::json(&JobResult::state(id, result.state)),
            (id, _) => print::line(format_args!("{} {}", id.as_ref().map_or("", JobId::as_str), result.state)),
        };
        match self {
            Self::Get { ids, failed: true, .. } => {
                for id in &ids.ids {
                    frames::list_failed(global, client, id).await?;
                }
                Ok(())
            }
            Self::Get { ids, output, .. } if output.is_given() => match &ids.ids[..] {
                [id] if frames::range_of(client, id).await?.is_some() => frames::collect(client, id, &output).await,
                ids => collect(client, ids, &output, global.json).await,
            },
            Self::Get { ids, .. } => ids.print_results(client, false, async |id| client.job(id).await).await,
            Self::Wait(ids) => ids.print_results(client, true, async |id| client.wait(id).await).await,
            Self::Watch { ids, chunks: true } => {
                anyhow::ensure!(ids.ids.len() == 1, "--chunks is for one job");
                // If nobody reads them, printing the result says so.
                let print = |chunk: Bytes| drop(print::line(String::from_utf8_lossy(&chunk)));
                ids.print_results(client, true, async |id| client.follow(id, true, print).await).await
            }
            Self::Watch { ids, .. } => ids.print_results(client, true, async |id| watch(client, id).await).await,
            Self::List(filters) => filters.list(global, client).await,
            Self::Cancel(ids) => ids.change(async |id| client.cancel(id).await, show_state).await,
            Self::Delete(ids) => ids.change(async |id| client.delete(id).await, |_| Ok(())).await,
            Self::Retry { ids, job } => {
                let show = |receipt: JobResult| print::receipt(global, &receipt);
                ids.change(async |id| client.retry(id, &job.options()).await, show).await
            }
        }
    }
}

async fn watch(client: &Client, id: &JobId) -> Result<JobResult, Failure> {
    let mut last = None;
    let mut tell = |state| {
        if last.replace(state) != Some(state) {
            eprintln!("{id} {state}");
        }
    };
    let result = match frames::range_of(client, id).await? {
        Some(range) => frames::watch(client, id, &range).await,
        None => client.watch(id, WATCH_STEP, &mut tell).await,
    };
    result.inspect(|result| tell(result.state))
}

impl Ids {
    async fn print_results(
        &self,
        client: &Client,
        fails_with_a_job: bool,
        find: impl AsyncFn(&JobId) -> Result<JobResult, Failure>,
    ) -> anyhow::Result<()> {
        let (mut found, mut first_failure) = (stream::iter(&self.ids).map(|id| find(id)).buffered(IN_FLIGHT), None);
        while let Some(result) = found.next().await {
            let Finished { mut result, output } = client.fetch_output(result?).await?;
            // An output that is not JSON stays behind its reference.
            if let Ok(json) = serde_json::from_slice(&output) {
                (result.output, result.output_ref) = (Some(json), None);
            }
            print::json(&result)?;
            first_failure = first_failure.or(result.error.filter(|_| fails_with_a_job));
        }
        first_failure.map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// One job that is refused does not keep the others from their change.
    async fn change(
        &self,
        request: impl AsyncFn(&JobId) -> Result<JobResult, Failure>,
        show: impl Fn(JobResult) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (mut replies, mut refused) = (stream::iter(&self.ids).map(|id| request(id)).buffered(IN_FLIGHT), 0);
        while let Some(reply) = replies.next().await {
            match reply {
                Ok(result) => show(result)?,
                Err(failure) if failure.retryable || self.ids.len() == 1 => return Err(failure.into()),
                Err(failure) => {
                    eprintln!("{failure} ({})", failure.code);
                    refused += 1;
                }
            }
        }
        anyhow::ensure!(refused == 0, "{refused} of {} jobs were refused", self.ids.len());
        Ok(())
    }
}

impl Filters {
    async fn list(self, global: &Global, client: &Client) -> anyhow::Result<()> {
        let Self { state, model, priority, pool, code, since, parts, limit, ids } = self;
        let limit = Some(limit.unwrap_or(if ids { 0 } else { 100 })).filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        let mut query = JobQuery { state, model, priority, pool, code, since, parts, limit: None, after: None };
        let (mut rows, mut listed) = (Vec::new(), HashSet::new());
        loop {
            query.limit = Some((limit - listed.len()).min(MAX_LISTED_JOBS));
            let page = client.list(&query).await?;
            query.after = page.next;
            // A job that finishes between two pages is on both.
            for job in page.jobs.into_iter().filter(|job| listed.insert(job.id.clone())) {
                match (ids, global.json) {
                    (true, _) => print::line(&job.id)?,
                    (_, true) => print::json(&job)?,
                    _ => rows.push(row(job)),
                }
            }
            if query.after.is_none() || listed.len() == limit {
                break;
            }
        }
        if !ids && !global.json {
            print::table(Some(["ID", "STATE", "MODEL", "PRIORITY", "SUBMITTED", "FINISHED", "ERROR"]), rows)?;
        }
        if query.after.is_some() {
            eprintln!("listed the first {limit}; --limit 0 lists all");
        }
        Ok(())
    }
}

fn row(job: ListedJob) -> [String; 7] {
    [
        job.id.to_string(),
        job.state.to_string(),
        job.model.to_string(),
        job.priority.to_string(),
        job.admitted_us.to_string(),
        job.finished_us.map(|time| time.to_string()).unwrap_or_default(),
        job.code.filter(|code| *code != Code::Cancelled).map(|code| code.to_string()).unwrap_or_default(),
    ]
}
