//! Sends news of `run` jobs to their coordinators, together where it arose together, and settles
//! deliveries after their news.

use std::collections::HashMap;
use std::sync::Arc;

use async_nats::Subject;
use async_nats::jetstream::AckKind;
use ortyard_shared::Name;
use ortyard_shared::bundle::{self, BUNDLE_BYTES, Report};
use ortyard_shared::limits::MAX_ID_BYTES;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;

use crate::State;

/// More than a report takes besides its reply.
const REPORT_BYTES: usize = 2 * MAX_ID_BYTES;

pub enum Outgoing {
    Report(Name, Report),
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

    pub fn report(&self, coordinator: &Name, report: Report) {
        let _ = self.0.send(Outgoing::Report(coordinator.clone(), report));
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

pub async fn send(state: Arc<State>, mut outgoing: UnboundedReceiver<Outgoing>) {
    let (farm, mut arrived) = (&state.farm, Vec::new());
    while outgoing.recv_many(&mut arrived, 1024).await > 0 {
        let (mut reports, mut acknowledgements, mut markers) =
            (HashMap::<Name, Vec<Report>>::new(), Vec::new(), Vec::new());
        for item in arrived.drain(..) {
            match item {
                Outgoing::Report(coordinator, report) => reports.entry(coordinator).or_default().push(report),
                Outgoing::Acknowledgement(delivery, kind) => acknowledgements.push((delivery, kind)),
                Outgoing::Marker(marker) => markers.push(marker),
            }
        }
        let max_bytes = BUNDLE_BYTES.min(farm.inline_limit());
        for (coordinator, reports) in reports {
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
