use anyhow::ensure;
use clap::Args;

use crate::flags::Global;

#[derive(Args)]
pub struct Health {
    /// A worker of this host has to be up too
    #[arg(long)]
    worker: bool,
}

impl Health {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let (workers, host) = (global.client().await?.workers().await?, ortyard_worker::host_name());
        ensure!(!self.worker || workers.iter().any(|worker| worker.host == host), "no worker of the host {host} is up");
        Ok(())
    }
}
