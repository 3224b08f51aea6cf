//! A live session's pieces: in order, within a bounded buffer, and not too long in coming.

use std::collections::VecDeque;
use std::time::Duration;

use async_nats::Subscriber;
use bytes::Bytes;
use futures_util::StreamExt;
use ortyard_shared::bundle::News;
use ortyard_shared::limits::{HEARTBEAT, LEAST_PIECE_BYTES, MAX_LIVE_BYTES, MIB};
use ortyard_shared::{Code, Failure, JobId, live};
use tokio::time::{Instant, sleep_until};

use crate::State;

/// While more than this waits for the runner, no piece is answered. That paces a client who waits for answers.
const AMPLE_BYTES: usize = MIB;

pub struct Session {
    subject: String,
    pieces: Subscriber,
    idle: Duration,
    /// The number of the last piece that has come, of the last that has been answered, and whether the input has ended.
    received: u32,
    taken: u32,
    is_closed: bool,
    /// What each piece counts for that the runner has not read, and the sum.
    unread: VecDeque<usize>,
    unread_bytes: usize,
    last_piece: Instant,
    next_news: Instant,
}

impl Session {
    pub async fn open(state: &State, job: &JobId, idle: Duration) -> Result<Self, Failure> {
        let (subject, now) = (state.farm.names.pieces(&state.id, job), Instant::now());
        let pieces = state.farm.nats.subscribe(subject.clone()).await;
        Ok(Self {
            subject,
            pieces: pieces.map_err(|error| Failure::unavailable("open the session", error))?,
            idle,
            received: 0,
            taken: 0,
            is_closed: false,
            unread: VecDeque::new(),
            unread_bytes: 0,
            last_piece: now,
            next_news: now,
        })
    }

    /// A piece for the runner, or `None` when there may be [`Self::news`].
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        // A client that waits for the runner is not idle.
        let is_awaited = self.unread.is_empty() && !self.is_closed;
        tokio::select! {
            biased;
            Some(piece) = self.pieces.next() => self.accept(live::number_of(&piece)?, piece.payload),
            () = sleep_until(self.last_piece + self.idle), if is_awaited => Err(self.idled()),
            () = sleep_until(self.next_news) => Ok(None),
        }
    }

    fn idled(&self) -> Failure {
        let message = format!(
            "no piece came for {:?}; end a session with an empty piece, or raise Ortyard-Idle (--idle)",
            self.idle
        );
        Failure::new(Code::IdleTimeout, message)
    }

    fn accept(&mut self, seq: u32, piece: Bytes) -> Result<Option<Bytes>, Failure> {
        // It has been sent again.
        if seq <= self.received {
            return Ok(None);
        }
        if self.is_closed {
            return Err(Failure::invalid(format!("piece {seq} came after the empty one that ended the input")));
        }
        if seq - 1 != self.received {
            let message =
                format!("piece {} is missing: {seq} came in its place; open a new session", self.received + 1);
            return Err(Failure::new(Code::PieceMissing, message));
        }
        self.unread.push_back(piece.len().max(LEAST_PIECE_BYTES));
        self.unread_bytes += piece.len().max(LEAST_PIECE_BYTES);
        if self.unread_bytes > MAX_LIVE_BYTES {
            let message = format!(
                "over {MAX_LIVE_BYTES} bytes wait for the model; send each piece as a request, and wait for its reply"
            );
            return Err(Failure::new(Code::BufferFull, message));
        }
        (self.received, self.is_closed) = (seq, piece.is_empty());
        Ok(Some(piece))
    }

    pub fn runner_read_one(&mut self) {
        self.unread_bytes -= self.unread.pop_front().unwrap_or(0);
        self.last_piece = Instant::now();
    }

    pub fn news(&mut self) -> Option<News> {
        // The last piece is answered with the result.
        let taken =
            if self.unread_bytes > AMPLE_BYTES { self.taken } else { self.received - u32::from(self.is_closed) };
        (taken > self.taken || Instant::now() >= self.next_news).then(|| {
            (self.taken, self.next_news) = (taken, Instant::now() + HEARTBEAT);
            News::Listening { subject: self.subject.clone(), taken }
        })
    }
}
