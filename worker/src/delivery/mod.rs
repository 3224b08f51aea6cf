//! One message from a lane, from its arrival to its acknowledgement.

pub mod bundled;
mod stored;

use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use async_nats::jetstream::AckKind;
use ortyard_shared::backoff::Backoff;
use ortyard_shared::lane::{Lane, Way};
use ortyard_shared::limits::LEASE_RENEWAL;

use crate::State;

const AFTER_FAULTS: Backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(8) };

pub struct Delivery {
    pub lane: Arc<Lane>,
    pub sequence: u64,
    /// How often the server has delivered this message.
    pub count: u32,
    pub message: Message,
}

/// What the server is told, and the slot time spent if everything ran to its end.
type Settlement = (AckKind, Option<Duration>);

impl Delivery {
    /// Returns the slot time that it took, unless some of it was put back.
    pub async fn work(mut self, state: &Arc<State>) -> Option<Duration> {
        let ack_subject = self.message.reply.take().expect("a delivery's details are read from its reply subject");
        let keep_lease = async {
            loop {
                tokio::time::sleep(LEASE_RENEWAL).await;
                state.reports.acknowledge(ack_subject.clone(), AckKind::Progress);
            }
        };
        let settle = async {
            let settled = match self.lane.way {
                Way::Run => bundled::run(state, &self).await,
                Way::Submit => Box::pin(stored::run(state, &self)).await,
            };
            // Another worker, or this one later, may do better.
            settled.unwrap_or_else(|error| {
                tracing::error!(model = %self.lane.model, "putting a job back: {error:#}");
                (AckKind::Nak(Some(AFTER_FAULTS.after(self.count))), None)
            })
        };
        let (kind, slot_time) = tokio::select! {
            biased;
            settled = settle => settled,
            () = state.giving_up.cancelled() => (AckKind::Nak(None), None),
            never = keep_lease => never,
        };
        state.reports.acknowledge(ack_subject, kind);
        slot_time
    }
}
