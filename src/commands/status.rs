use std::io::IsTerminal;

use ortyard_shared::advert::{Advert, Rest, RunnerInfo};
use ortyard_shared::limits::HEARTBEAT;
use ortyard_shared::operator::{Inspection, Order, RunnerEnding};
use ortyard_shared::status::{QueueStatus, Status};
use serde::Serialize;

use super::orders;
use crate::flags::Global;
use crate::print;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

enum View {
    Farm(Farm),
    Workers(Vec<Inspection>),
}

#[derive(Serialize)]
struct Farm {
    #[serde(flatten)]
    status: Status,
    workers: Vec<Advert>,
}

pub async fn execute(global: &Global, name: Option<&str>, watches: bool) -> anyhow::Result<()> {
    let (client, redraws) = (global.client().await?, watches && !global.json && std::io::stdout().is_terminal());
    loop {
        let view = match name {
            Some(name) => orders::give(&client, Some(name), &Order::Inspect).await.map(View::Workers),
            None => tokio::try_join!(client.status(), client.workers())
                .map(|(status, workers)| View::Farm(Farm { status, workers }))
                .map_err(Into::into),
        };
        // Only now, so that the screen is never empty while the farm answers.
        if redraws {
            print::line(CLEAR_SCREEN)?;
        }
        match view {
            Ok(View::Farm(found)) => farm(global, found)?,
            Ok(View::Workers(found)) => workers(global, found)?,
            Err(error) if watches => eprintln!("error: {error:#}"),
            Err(error) => return Err(error),
        }
        if !watches {
            return Ok(());
        }
        tokio::time::sleep(HEARTBEAT).await;
    }
}

fn farm(global: &Global, Farm { status, workers }: Farm) -> anyhow::Result<()> {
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
        false => print_workers(&workers)?,
    }
    print::line("")?;
    match queues.is_empty() {
        true => print::line("no job is waiting"),
        false => {
            print::table(Some(["MODEL", "WAY", "LANE", "QUEUED", "LEASED", "OLDEST"]), queues.iter().map(queue_row))
        }
    }
}

fn workers(global: &Global, inspections: Vec<Inspection>) -> anyhow::Result<()> {
    for inspection in inspections {
        if global.json {
            print::json(&inspection)?;
            continue;
        }
        print_workers(std::slice::from_ref(&inspection.advert))?;
        for folder in &inspection.advert.allowed_paths {
            print::line(format_args!("jobs may open files in {}", print::plain(&folder.to_string_lossy())))?;
        }
        for RunnerInfo { model, digest, pid, slots, busy_slots } in &inspection.advert.runners {
            print::line(format_args!(
                "{model} ({}) runs as {pid}, busy in {busy_slots} of {slots} slots",
                digest.short()
            ))?;
        }
        for RunnerEnding { model, pid, at_us, status, stderr } in &inspection.endings {
            print::line(format_args!("\nthe runner {pid} of {model} ended at {at_us}: {}", print::plain(status)))?;
            stderr.lines().try_for_each(|line| print::line(format_args!("  {}", print::plain(line))))?;
        }
    }
    Ok(())
}

pub fn print_workers(workers: &[Advert]) -> anyhow::Result<()> {
    let header = ["WORKER", "STATE", "FLAVOUR", "POOL", "FREE", "WAITING", "JOBS/S", "MODELS"];
    print::table(Some(header), workers.iter().map(worker_row))?;
    for Advert { id, gpu_problem, resting, .. } in workers {
        if let Some(problem) = gpu_problem {
            print::line(format_args!("{id} leaves a GPU unused: {}", print::plain(problem)))?;
        }
        for Rest { model, reason, retry_in_s, .. } in resting {
            print::line(format_args!("{id} does not pull {model} for {retry_in_s} s: {}", print::plain(reason)))?;
        }
    }
    Ok(())
}

fn worker_row(worker: &Advert) -> [String; 8] {
    [
        worker.id.to_string(),
        worker.state.to_string(),
        worker.cards.iter().fold(worker.flavour.to_string(), |shown, card| format!("{shown} on {card}")),
        worker.pool.as_ref().map_or("-", |pool| pool.as_str()).to_owned(),
        format!("{}/{}", worker.slots.free, worker.slots.total),
        (worker.slots.waiting_runs + worker.slots.waiting_management).to_string(),
        format!("{:.1}", worker.jobs_per_s),
        worker.models.iter().map(|model| model.as_str()).collect::<Vec<_>>().join(", "),
    ]
}

fn queue_row(QueueStatus { lane, queued, leased, oldest_age_s }: &QueueStatus) -> [String; 6] {
    let oldest = oldest_age_s.map_or("-".to_owned(), |age| format!("{age:.1} s"));
    [lane.model.to_string(), lane.way.to_string(), lane.token(), queued.to_string(), leased.to_string(), oldest]
}
