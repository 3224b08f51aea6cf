//! Lets a coordinator hand `run` jobs to a worker in its own process, which spares them two trips through NATS.

use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::Name;
use crate::bundle::Report;
use crate::history::History;
use crate::job::Job;
use crate::lane::Lane;

/// The worker puts back what it would not have pulled just then.
pub struct Offer {
    /// The worker alone holds this, so the coordinator sees by it whether the jobs are still there.
    pub lane: Arc<Lane>,
    pub jobs: Vec<(Job, History)>,
}

/// Both channels are bounded by the coordinator's open requests.
pub struct End<Out, In> {
    pub outgoing: UnboundedSender<Out>,
    pub incoming: UnboundedReceiver<In>,
    /// Its id, once it reads its offers.
    pub worker: Arc<OnceLock<Name>>,
}

pub type CoordinatorEnd = End<Offer, Vec<Report>>;
pub type WorkerEnd = End<Vec<Report>, Offer>;

pub fn open() -> (CoordinatorEnd, WorkerEnd) {
    let ((offer, offers), (report, reports)) = (unbounded_channel(), unbounded_channel());
    let worker = Arc::<OnceLock<Name>>::default();
    (
        End { outgoing: offer, incoming: reports, worker: worker.clone() },
        End { outgoing: report, incoming: offers, worker },
    )
}

/// An end that leads nowhere.
impl<Out, In> Default for End<Out, In> {
    fn default() -> Self {
        Self { outgoing: unbounded_channel().0, incoming: unbounded_channel().1, worker: Arc::default() }
    }
}
