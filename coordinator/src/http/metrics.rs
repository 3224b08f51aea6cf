//! `/metrics`, in Prometheus's text format. No label holds a character that would need escaping.

use std::collections::BTreeMap;
use std::fmt::Display;

use axum::extract::State as Shared;
use axum::http::header;
use axum::response::IntoResponse;
use ortyard_shared::advert::{Advert, WorkerState};
use ortyard_shared::lane::{Lane, Way};
use ortyard_shared::tally::{Bounds, Histogram, PIECES, SECONDS, STAGES, Tally};
use ortyard_shared::{Failure, Name};

use super::Farm;
use super::exchange::Refusal;
use crate::{State, cache, status};

#[derive(Default)]
struct Page {
    text: String,
    name: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.name = name;
        self.text += &format!("# HELP ortyard_{name} {help}\n# TYPE ortyard_{name} {kind}\n");
    }

    fn line(&mut self, ending: &str, labels: &str, value: impl Display) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        self.text += &format!("ortyard_{}{ending}{labels} {value}\n", self.name);
    }

    fn values<V: Display>(&mut self, name: &'static str, help: &str, values: impl IntoIterator<Item = (String, V)>) {
        self.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        values.into_iter().for_each(|(labels, value)| self.line("", &labels, value));
    }

    fn histogram(&mut self, labels: &str, bounds: &Bounds, histogram: &Histogram) {
        let mut below = 0u64;
        for (bound, count) in bounds.iter().map(f64::to_string).chain(["+Inf".to_owned()]).zip(histogram.counts) {
            below = below.saturating_add(count);
            self.line("_bucket", &format!(r#"{labels},le="{bound}""#), below);
        }
        self.line("_sum", labels, histogram.sum);
        self.line("_count", labels, below);
    }
}

fn or_empty(pool: Option<&Name>) -> &str {
    pool.map_or("", Name::as_str)
}

#[derive(Default)]
struct Backlog {
    queued: u64,
    leased: u64,
    oldest: f64,
}

/// An empty queue has its zeros too, or an autoscaler could not tell it from a fault.
async fn queues(state: &State, page: &mut Page) -> Result<(), Failure> {
    let labels = |model: &Name, pool: Option<&Name>| format!(r#"model="{model}",pool="{}""#, or_empty(pool));
    let of_lane = |lane: &Lane| labels(&lane.model, lane.placement.pool.as_ref());
    let (names, lanes, queues) =
        tokio::try_join!(state.models.names(), state.lanes.all(Way::Submit), status::queues(state))?;
    let known = names.iter().map(|name| labels(name, None)).chain(lanes.iter().map(|(lane, _)| of_lane(lane)));
    let mut backlogs: BTreeMap<String, Backlog> = known.map(|labels| (labels, Backlog::default())).collect();
    for queue in queues {
        let Backlog { queued, leased, oldest } = backlogs.entry(of_lane(&queue.lane)).or_default();
        (*queued, *leased, *oldest) =
            (*queued + queue.queued, *leased + queue.leased, oldest.max(queue.oldest_age_s.unwrap_or(0.0)));
    }
    let each =
        |value: fn(&Backlog) -> f64| backlogs.iter().map(move |(labels, backlog)| (labels.clone(), value(backlog)));
    page.values(
        "queued_jobs",
        "Jobs that no worker has pulled. A bundle of runs counts as one.",
        each(|backlog| backlog.queued as f64),
    );
    page.values("leased_jobs", "Jobs that workers hold.", each(|backlog| backlog.leased as f64));
    page.values(
        "oldest_queued_seconds",
        "The age of the oldest job that no worker has pulled.",
        each(|backlog| backlog.oldest),
    );
    Ok(())
}

fn workers(page: &mut Page, workers: &[Advert]) {
    let summed = |value: &dyn Fn(&Advert) -> usize| {
        let mut sums = BTreeMap::from([(r#"pool="",flavour="cpu""#.to_owned(), 0)]);
        for worker in workers {
            *sums
                .entry(format!(r#"pool="{}",flavour="{}""#, or_empty(worker.pool.as_ref()), worker.flavour))
                .or_default() += value(worker);
        }
        sums
    };
    page.values("workers", "Workers that are up.", summed(&|_| 1));
    page.values(
        "ready_workers",
        "Workers that take jobs.",
        summed(&|worker| (worker.state == WorkerState::Ready).into()),
    );
    page.values(
        "resting_workers",
        "Workers that have stopped pulling a model.",
        summed(&|worker| (!worker.resting.is_empty()).into()),
    );
    page.values("slots", "Slots of all workers.", summed(&|worker| worker.slots.total));
    page.values("free_slots", "Slots that could start a job.", summed(&|worker| worker.slots.free));
}

fn jobs(page: &mut Page, tallies: &BTreeMap<Name, Tally>) {
    let labelled = || tallies.iter().map(|(model, tally)| (format!(r#"model="{model}""#), tally));
    let each = |value: fn(&Tally) -> u64| labelled().map(move |(labels, tally)| (labels, value(tally)));
    page.values("jobs_succeeded_total", "Jobs that succeeded, cached ones included.", each(|tally| tally.succeeded));
    let failed = labelled().flat_map(|(labels, tally)| {
        tally.failed.iter().map(move |(code, count)| (format!(r#"{labels},code="{code}""#), count))
    });
    page.values("jobs_failed_total", "Jobs that failed or were cancelled.", failed);
    page.values(
        "runner_deaths_total",
        "Runners that died or hung. Each is started again for the next job.",
        each(|tally| tally.runner_deaths),
    );
    page.values(
        "batch_elements_total",
        "Tokens or tensor elements that were run, padding included.",
        each(|tally| tally.batch_cost),
    );
    page.values("batch_padding_total", "Those of them that were padding.", each(|tally| tally.batch_padding));
    page.family("batch_pieces", "histogram", "Texts, tensor jobs or tiles in a batch.");
    labelled().for_each(|(labels, tally)| page.histogram(&labels, &PIECES, &tally.batch_pieces));
    page.family("stage_seconds", "histogram", "The time that jobs spend in each stage.");
    for (labels, tally) in labelled() {
        let stages = STAGES.iter().zip(&tally.stages).filter(|(_, times)| times.count() > 0);
        stages.for_each(|(stage, times)| page.histogram(&format!(r#"{labels},stage="{stage}""#), &SECONDS, times));
    }
}

pub async fn page(Shared(state): Farm) -> Result<impl IntoResponse, Refusal> {
    let (mut page, alone) = (Page::default(), |value: u64| [(String::new(), value)]);
    queues(&state, &mut page).await?;
    workers(&mut page, &state.workers.last_heard());
    jobs(&mut page, &state.counts.totals());
    let refusals = state.counts.refusals.lock().unwrap().clone();
    page.values(
        "refusals_total",
        "Requests that this coordinator refused.",
        refusals.iter().map(|(code, count)| (format!(r#"code="{code}""#), count)),
    );
    let cache = cache::control::stats(&state).await;
    page.values("cache_hits_total", "Jobs that this coordinator answered from the cache.", alone(cache.hits));
    page.values("cache_misses_total", "Jobs that it did not find there.", alone(cache.misses));
    page.values("cache_joined_total", "Those of them that waited for an identical job.", alone(cache.joined));
    page.values("cache_bytes", "The size of the cache.", alone(cache.bytes));
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.text))
}
