//! Passes a live session's pieces on to its worker, and answers each when the worker has taken it.

use std::collections::BTreeMap;

use async_nats::{Message, Subject, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::caller::Caller;
use ortyard_shared::limits::{LEASE, LEAST_PIECE_BYTES, MAX_LIVE_BYTES};
use ortyard_shared::live::{TAKEN, number_of, numbered, worker_lost};
use ortyard_shared::{Code, Failure};
use tokio::time::Instant;

use crate::State;

/// More than a worker would buffer.
const MOST_UNANSWERED: usize = 2 * MAX_LIVE_BYTES / LEAST_PIECE_BYTES;

pub struct Relay<'a> {
    state: &'a State,
    pieces: Subscriber,
    /// Where the worker listens, and when it last said so.
    worker: String,
    heard: Instant,
    taken: u32,
    /// By the numbers of their pieces.
    unanswered: BTreeMap<u32, Subject>,
}

impl<'a> Relay<'a> {
    /// Tells the caller where to send.
    pub async fn open(state: &'a State, caller: &Caller<'_>, worker: String) -> Result<Self, Failure> {
        let (nats, subject) = (&state.front_door.nats, state.farm.names.new_session());
        let pieces =
            nats.subscribe(subject.clone()).await.map_err(|error| Failure::unavailable("open the session", error))?;
        // On the same connection, so that the server has the subscription first.
        Caller::new(nats, caller.reply.clone()).opened(subject).await;
        Ok(Self { state, pieces, worker, heard: Instant::now(), taken: 0, unanswered: BTreeMap::new() })
    }

    fn caller(&self, reply: Option<Subject>) -> Caller<'a> {
        Caller::new(&self.state.farm.nats, reply)
    }

    pub async fn next_piece(&mut self) -> Option<Message> {
        self.pieces.next().await
    }

    pub async fn pass_on(&mut self, piece: Message) -> Result<(), Failure> {
        let reply = piece.reply.clone().filter(|reply| self.state.farm.names.is_safe_reply(reply));
        match number_of(&piece) {
            Err(failure) => self.caller(reply).refuse(failure).await,
            Ok(seq) if seq <= self.taken => self.caller(reply).answer(TAKEN.into()).await,
            Ok(seq) => {
                if self.unanswered.len() < MOST_UNANSWERED {
                    self.unanswered.extend(reply.map(|reply| (seq, reply)));
                }
                let sent =
                    self.state.farm.nats.publish_with_headers(self.worker.clone(), numbered(seq), piece.payload).await;
                sent.map_err(|error| {
                    Failure::new(Code::PieceMissing, format!("piece {seq} could not be passed on: {error}"))
                })?;
            }
        }
        Ok(())
    }

    pub async fn hear(&mut self, worker: &str, taken: u32) {
        // Another has been given the job too, and will wait in vain.
        if worker != self.worker {
            return;
        }
        (self.heard, self.taken) = (Instant::now(), taken);
        while let Some(first) = self.unanswered.first_entry().filter(|first| *first.key() <= taken) {
            let reply = first.remove();
            self.caller(Some(reply)).answer(TAKEN.into()).await;
        }
    }

    pub fn check_worker(&self) -> Result<(), Failure> {
        if self.heard.elapsed() > LEASE { Err(worker_lost()) } else { Ok(()) }
    }

    /// The pieces that have no answer yet get the session's.
    pub async fn end(mut self, result: &Bytes) {
        for reply in std::mem::take(&mut self.unanswered).into_values() {
            self.caller(Some(reply)).answer(result.clone()).await;
        }
    }
}
