use std::pin::pin;

use clap::Args;
use futures_util::{StreamExt, TryStreamExt};
use ortyard_shared::options::Options;
use ortyard_shared::result::State;
use ortyard_shared::{Code, JobId, Name};
use serde::Serialize;

use crate::files::jobs::{FileJob, InputFiles};
use crate::files::rows::Tally;
use crate::flags::{Global, JobFlags};
use crate::print;

/// Jobs that arrive together share one sync of the server's disk.
const IN_FLIGHT: usize = 256;

#[derive(Args)]
pub struct Submit {
    /// A model's name in the farm
    model: Name,
    #[command(flatten)]
    inputs: InputFiles,
    /// The first job's id; later jobs get ID-2, ID-3 and so on. Submitting again then adds nothing
    #[arg(long)]
    id: Option<JobId>,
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
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        self.inputs.check()?;
        let client = global.client().await?;
        let (_, jobs) = self.inputs.jobs(&client.model(&self.model).await?)?;
        let submit = async |(index, job): (usize, anyhow::Result<FileJob>)| {
            let FileJob { records, body, content_type, room: _room } = job?;
            let id = match (&self.id, index) {
                (None, _) => JobId::generate(),
                (Some(id), 0) => id.clone(),
                (Some(id), _) => format!("{id}-{}", index + 1).parse()?,
            };
            let options = Options { id: Some(id.clone()), content_type, ..self.job.options() };
            let receipt = match body {
                Some(body) => Some(client.submit(&self.model, body, &options).await),
                None => None,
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
            for record in &records {
                let failure = record.problem.as_ref().or(refusal.as_ref());
                if let Some(failure) = failure {
                    tracing::warn!(file = &*record.file, line = record.line, %failure, "not submitted");
                }
                tally.count(record, failure.cloned());
            }
        }
        tally.verdict()
    }
}
