use clap::Subcommand;
use ortyard_shared::JobId;
use ortyard_shared::client::Finished;

use crate::flags::Global;
use crate::print;

#[derive(Subcommand)]
pub enum Job {
    /// Print each job's result, or its state if it has none yet
    Get {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobId>,
    },
    /// Wait for each job, and print its result. Fails if a job did
    #[command(visible_alias = "watch")]
    Wait {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobId>,
    },
}

impl Job {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let (client, waits) = (global.client().await?, matches!(self, Self::Wait { .. }));
        let (Self::Get { ids } | Self::Wait { ids }) = self;
        let mut first_failure = None;
        for id in ids {
            let found = if waits { client.wait(&id).await } else { client.job(&id).await };
            let Finished { mut result, output } = client.fetch_output(found?).await?;
            // An output that is not JSON stays behind its reference.
            if let Ok(json) = serde_json::from_slice(&output) {
                (result.output, result.output_ref) = (Some(json), None);
            }
            print::json(&result)?;
            first_failure = first_failure.or(result.error.filter(|_| waits));
        }
        first_failure.map_or(Ok(()), |failure| Err(failure.into()))
    }
}
