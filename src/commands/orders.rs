//! The commands that give workers an operator's orders.

use std::time::Duration;

use clap::Args;
use futures_util::future::join_all;
use ortyard_shared::Name;
use ortyard_shared::advert::WorkerState;
use ortyard_shared::client::{Client, unknown_worker};
use ortyard_shared::operator::{Inspection, Order};

use crate::flags::Global;
use crate::print;

const DRAINED_CHECK: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Target {
    /// A worker's id, or a host's name for every worker on it
    pub worker: String,
}

#[derive(Args)]
pub struct Drain {
    #[command(flatten)]
    target: Target,
    /// Put running jobs back too, and free the device at once
    #[arg(long)]
    now: bool,
    /// Return only when the worker is empty
    #[arg(long)]
    wait: bool,
}

impl Drain {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let client = global.client().await?;
        let mut workers = give(&client, Some(&self.target.worker), &Order::Drain { now: self.now }).await?;
        for worker in workers.iter_mut().filter(|_| self.wait) {
            while worker.advert.state == WorkerState::Draining {
                tokio::time::sleep(DRAINED_CHECK).await;
                *worker = client.order(&worker.advert.id, &Order::Inspect).await?;
            }
        }
        show(global, workers)
    }
}

/// `target` is `None` for every worker that takes jobs.
pub async fn execute(global: &Global, client: &Client, target: Option<&str>, order: Order) -> anyhow::Result<()> {
    show(global, give(client, target, &order).await?)
}

/// Every worker gets the order, even if one refuses it.
pub async fn give(client: &Client, target: Option<&str>, order: &Order) -> anyhow::Result<Vec<Inspection>> {
    let workers = find(client, target).await?;
    let answers = join_all(workers.iter().map(|worker| client.order(worker, order))).await;
    let named = |(answer, worker): (Result<_, _>, _)| {
        answer.map_err(|failure| anyhow::Error::from(failure).context(format!("the worker {worker}")))
    };
    answers.into_iter().zip(&workers).map(named).collect()
}

async fn find(client: &Client, target: Option<&str>) -> anyhow::Result<Vec<Name>> {
    let workers = match (client.workers().await, target.map(str::parse)) {
        (Ok(workers), _) => workers,
        // A worker answers for itself, so its id needs no coordinator.
        (Err(_), Some(Ok(id))) => return Ok(vec![id]),
        (Err(failure), _) => return Err(failure.into()),
    };
    let meant = workers.into_iter().filter(|worker| match target {
        Some(name) => [worker.id.as_str(), &worker.host].iter().any(|known| known.eq_ignore_ascii_case(name)),
        None => worker.state == WorkerState::Ready,
    });
    let meant: Vec<Name> = meant.map(|worker| worker.id).collect();
    match target {
        _ if !meant.is_empty() => Ok(meant),
        Some(name) => Err(unknown_worker(name).into()),
        None => anyhow::bail!("no worker is ready; start `ortyard worker`, or resume one"),
    }
}

fn show(global: &Global, workers: Vec<Inspection>) -> anyhow::Result<()> {
    match global.json {
        true => workers.iter().try_for_each(|worker| print::json(&worker.advert)),
        false => super::status::print_workers(&Vec::from_iter(workers.into_iter().map(|worker| worker.advert))),
    }
}
