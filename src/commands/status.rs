use ortyard_shared::advert::Advert;
use ortyard_shared::status::{QueueStatus, Status};
use serde::Serialize;

use crate::flags::Global;
use crate::print;

#[derive(Serialize)]
struct Farm {
    #[serde(flatten)]
    status: Status,
    workers: Vec<Advert>,
}

pub async fn execute(global: &Global) -> anyhow::Result<()> {
    let client = global.client().await?;
    let (status, workers) = tokio::try_join!(client.status(), client.workers())?;
    if global.json {
        return print::json(&Farm { status, workers });
    }
    let Status { version, nats_version, slots, jobs_per_s, stored_jobs, queues, .. } = status;
    print::line(format_args!(
        "ortyard {version} on nats-server {nats_version}: {} of {} slots free, {jobs_per_s:.1} jobs/s, {stored_jobs} stored jobs\n",
        slots.free, slots.total
    ))?;
    match workers.is_empty() {
        true => print::line("no worker is up; start one with `ortyard worker`")?,
        false => print::table(
            Some(["WORKER", "STATE", "FLAVOUR", "POOL", "FREE", "JOBS/S", "MODELS"]),
            workers.iter().map(worker_row),
        )?,
    }
    for (worker, problem) in workers.iter().filter_map(|worker| Some((&worker.id, worker.gpu_problem.as_ref()?))) {
        print::line(format_args!("{worker} leaves a GPU unused: {}", print::plain(problem)))?;
    }
    print::line("")?;
    match queues.is_empty() {
        true => print::line("no job is waiting"),
        false => {
            print::table(Some(["MODEL", "WAY", "LANE", "QUEUED", "LEASED", "OLDEST"]), queues.iter().map(queue_row))
        }
    }
}

fn worker_row(worker: &Advert) -> [String; 7] {
    [
        worker.id.to_string(),
        worker.state.to_string(),
        worker.cards.iter().fold(worker.flavour.to_string(), |shown, card| format!("{shown} on {card}")),
        worker.pool.as_ref().map_or("-", |pool| pool.as_str()).to_owned(),
        format!("{}/{}", worker.slots.free, worker.slots.total),
        format!("{:.1}", worker.jobs_per_s),
        worker.models.iter().map(|model| model.as_str()).collect::<Vec<_>>().join(", "),
    ]
}

fn queue_row(QueueStatus { lane, queued, leased, oldest_age_s }: &QueueStatus) -> [String; 6] {
    let oldest = oldest_age_s.map_or("-".to_owned(), |age| format!("{age:.1} s"));
    [lane.model.to_string(), lane.way.to_string(), lane.token(), queued.to_string(), leased.to_string(), oldest]
}
