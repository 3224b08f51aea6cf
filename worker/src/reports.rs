//! Sends news of `run` jobs to their coordinators, together where it arose together, and settles
//! deliveries after their news.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Subject;
use async_nats::jetstream::AckKind;
use ortyard_shared::Name;
use ortyard_shared::bundle::{self, BUNDLE_BYTES, Report};
use ortyard_shared::limits::MAX_ID_BYTES;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::State;

/// More than a report takes besides its reply.
const REPORT_BYTES: usize = 2 * MAX_ID_BYTES;

/// Every message wakes several processes on the cores that run the model. So on a saturated worker
/// a result waits for others, for a small share of the time that its job has already waited.
const LEEWAY_SHARE: u32 = 5;
const LEAST_LEEWAY: Duration = Duration::from_millis(10);
const MOST_LEEWAY: Duration = Duration::from_millis(80);
const MOST_AT_ONCE: usize = 1024;

/// News goes back the way that its job came.
#[derive(Clone, PartialEq)]
pub enum Origin {
    Coordinator(Name),
    Shortcut,
}

pub enum Outgoing {
    /// With how long it may wait for company.
    Report(Origin, Report, Duration),
    Acknowledgement(Subject, AckKind),
    Marker(oneshot::Sender<()>),
}

/// The channel is bounded by the deliveries that the worker holds.
pub struct Reports(UnboundedSender<Outgoing>);

impl Reports {
    pub fn new() -> (Self, UnboundedReceiver<Outgoing>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// `waited` is how long the job stood behind others here.
    pub fn report(&self, origin: &Origin, report: Report, waited: Duration) {
        let leeway =
            Some(waited / LEEWAY_SHARE).filter(|leeway| *leeway >= LEAST_LEEWAY).unwrap_or_default().min(MOST_LEEWAY);
        let _ = self.0.send(Outgoing::Report(origin.clone(), report, leeway));
    }

    pub fn acknowledge(&self, delivery: Subject, kind: AckKind) {
        let _ = self.0.send(Outgoing::Acknowledgement(delivery, kind));
    }

    /// Waits until all that came before is with the connection.
    pub async fn sent(&self) {
        let (marker, reached) = oneshot::channel();
        let _ = self.0.send(Outgoing::Marker(marker));
        let _ = reached.await;
    }
}

pub async fn send(
    state: Arc<State>,
    mut outgoing: UnboundedReceiver<Outgoing>,
    shortcut: UnboundedSender<Vec<Report>>,
) {
    let (farm, mut arrived) = (&state.farm, Vec::new());
    while outgoing.recv_many(&mut arrived, MOST_AT_ONCE).await > 0 {
        wait_for_company(&mut outgoing, &mut arrived).await;
        let (mut reports, mut acknowledgements, mut markers) =
            (Vec::<(Origin, Vec<Report>)>::new(), Vec::new(), Vec::new());
        for item in arrived.drain(..) {
            match item {
                Outgoing::Report(origin, report, _) => match reports.iter_mut().find(|(known, _)| *known == origin) {
                    Some((_, reports)) => reports.push(report),
                    None => reports.push((origin, vec![report])),
                },
                Outgoing::Acknowledgement(delivery, kind) => acknowledgements.push((delivery, kind)),
                Outgoing::Marker(marker) => markers.push(marker),
            }
        }
        let max_bytes = BUNDLE_BYTES.min(farm.inline_limit());
        for (origin, reports) in reports {
            let Origin::Coordinator(coordinator) = origin else {
                // A coordinator that has gone has no callers.
                let _ = shortcut.send(reports);
                continue;
            };
            for pack in bundle::pack(reports, usize::MAX, max_bytes, |report| report.reply.len() + REPORT_BYTES) {
                farm.tell(farm.names.reports(&coordinator), bundle::encode(&pack)).await;
            }
        }
        for (delivery, kind) in acknowledgements {
            farm.tell(delivery, kind).await;
        }
        // Dropping a marker wakes its waiter.
        drop(markers);
    }
}

/// Gathers more until the first report is due. Acknowledgements alone wait for nothing.
async fn wait_for_company(outgoing: &mut UnboundedReceiver<Outgoing>, arrived: &mut Vec<Outgoing>) {
    let (mut due, mut seen) = (None, 0);
    while arrived.len() < MOST_AT_ONCE {
        let now = Instant::now();
        let leeways = arrived[seen..]
            .iter()
            .filter_map(|item| if let Outgoing::Report(.., leeway) = item { Some(now + *leeway) } else { None });
        (due, seen) = (leeways.chain(due).min(), arrived.len());
        let Some(due) = due.filter(|due| *due > now) else { return };
        if !matches!(timeout_at(due, outgoing.recv_many(arrived, MOST_AT_ONCE)).await, Ok(1..)) {
            return;
        }
    }
}
