//! The `run` jobs that are waiting: where each is, and who hears of it.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, Weak};

use futures_channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures_util::StreamExt;
use ortyard_shared::bundle::{self, Report};
use ortyard_shared::history::History;
use ortyard_shared::job::Job;
use ortyard_shared::lane::Lane;
use ortyard_shared::{Failure, JobId, QuickMap};

use crate::State;
use crate::lanes::Receipt;

/// A report, or why the job could not be queued.
pub type Event = Result<Report, Failure>;

#[derive(Clone)]
pub enum Place {
    Queued(Receipt),
    /// With the worker of this process, for as long as that holds the lane.
    HandedOver(Weak<Lane>),
}

/// It is bounded by the limit on open requests, and so are its channels.
#[derive(Default)]
pub struct Table(Mutex<QuickMap<JobId, Waiting>>);

struct Waiting {
    /// Not tokio's channel, which would allocate room for 32 of them.
    events: UnboundedSender<Event>,
    place: Option<Place>,
}

impl Table {
    pub fn enter(&self, id: &JobId) -> UnboundedReceiver<Event> {
        let (events, receiver) = mpsc::unbounded();
        self.0.lock().unwrap().insert(id.clone(), Waiting { events, place: None });
        receiver
    }

    pub fn leave(&self, id: &JobId) {
        self.0.lock().unwrap().remove(id);
    }

    pub fn place(&self, id: &JobId) -> Option<Place> {
        self.0.lock().unwrap().get(id)?.place.clone()
    }

    pub fn forget_place(&self, id: &JobId) {
        self.0.lock().unwrap().get_mut(id).into_iter().for_each(|run| run.place = None);
    }

    pub fn placed(&self, jobs: &[(Job, History)], outcome: &Result<Place, Failure>) {
        let mut waiting = self.0.lock().unwrap();
        for (job, _) in jobs {
            match (waiting.get_mut(&job.spec.id), outcome) {
                (Some(run), Ok(place)) => run.place = Some(place.clone()),
                (Some(run), Err(failure)) => drop(run.events.unbounded_send(Err(failure.clone()))),
                (None, _) => {}
            }
        }
    }

    /// The lane of each bundle that a worker has without its queue knowing.
    pub fn handed_over(&self) -> Vec<Arc<Lane>> {
        let (waiting, mut seen) = (self.0.lock().unwrap(), HashSet::new());
        let lanes = waiting.values().filter_map(|run| match &run.place {
            Some(Place::HandedOver(lane)) if seen.insert(lane.as_ptr()) => lane.upgrade(),
            _ => None,
        });
        lanes.collect()
    }

    fn pass_on(&self, reports: Vec<Report>) {
        let waiting = self.0.lock().unwrap();
        for report in reports {
            if let Some(run) = waiting.get(&report.id) {
                drop(run.events.unbounded_send(Ok(report)));
            }
        }
    }
}

pub async fn follow_reports(
    state: Arc<State>,
    mut by_shortcut: tokio::sync::mpsc::UnboundedReceiver<Vec<Report>>,
) -> anyhow::Result<impl Future<Output = ()>> {
    let mut messages = state.farm.nats.subscribe(state.farm.names.reports(&state.id)).await?;
    Ok(async move {
        loop {
            state.runs.table.pass_on(tokio::select! {
                Some(reports) = by_shortcut.recv() => reports,
                Some(message) = messages.next() => {
                    bundle::decode(&message.payload).inspect_err(|error| tracing::error!("{error:#}")).unwrap_or_default()
                }
                else => return,
            });
        }
    })
}
