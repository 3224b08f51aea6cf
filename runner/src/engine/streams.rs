//! Jobs whose parts are made while they run. Each has a thread that reads its input, and keeps only
//! a little ahead of the slots, so a long job takes no more memory than a short one.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use bytes::Bytes;
use ortyard_shared::frames::{FromRunner, JobEvent, JobOrder};
use ortyard_shared::{Code, Failure};

use super::Engine;
use super::model::{Model, Part, Reader};
use super::progress::Progress;
use super::queue::Waiting;
use super::source::{Feed, Source};

/// It is in the queue from when a slot takes the job until the job ends.
pub struct Stream {
    pub rank: u8,
    pub waiting: usize,
    pub feed: Option<Sender<Bytes>>,
}

impl<M: Model> Engine<M> {
    pub(super) fn read_on(
        self: &Arc<Self>,
        order: &JobOrder,
        job: Arc<Progress<M>>,
        reader: Reader<M>,
        mut source: Source,
    ) {
        let (engine, ticket) = (self.clone(), order.ticket);
        if order.is_live {
            let (feed, pieces) = mpsc::channel();
            self.queue().streams.entry(ticket).and_modify(|stream| stream.feed = Some(feed));
            let engine = self.clone();
            let tell = move || {
                engine.outbox.send(&FromRunner::Job(ticket, JobEvent::Fed), &[]);
                engine.outbox.flush();
            };
            // This first word tells the worker to begin.
            tell();
            source = Source::Live(Feed::new(pieces, tell));
        }
        let read = move || {
            let read = reader(&engine.model, source, &mut |part| engine.add_part(&job, part));
            job.end_of_parts(read.err());
            engine.advance(&job, None, Duration::ZERO);
            engine.outbox.flush();
        };
        std::thread::Builder::new().name("reader".into()).spawn(read).expect("a runner without threads has to end");
    }

    /// Fails once the job has ended.
    fn add_part(&self, job: &Arc<Progress<M>>, part: Part<M>) -> Result<(), Failure> {
        let is_full = |queue: &mut super::Queue<M>| {
            queue.streams.get(&job.ticket).is_some_and(|stream| stream.waiting >= M::AHEAD)
        };
        let (size, piece) = match part {
            Part::ToRun(size, piece) => (size, piece),
            Part::Answered(answer) => {
                job.add_part(Some(answer));
                self.advance(job, None, Duration::ZERO);
                self.outbox.flush();
                return self.queue().streams.get(&job.ticket).map(drop).ok_or_else(ended);
            }
            Part::Read(_) => unreachable!("a job has one reader"),
        };
        let index = job.add_part(None);
        let mut queue = self.piece_taken.wait_while(self.queue(), is_full).expect("a panic ends the runner");
        let stream = queue.streams.get_mut(&job.ticket).ok_or_else(ended)?;
        stream.waiting += 1;
        let rank = stream.rank;
        queue.pieces.add(rank, [(size, Waiting { job: job.clone(), index, size, piece })]);
        self.leave(queue);
        Ok(())
    }
}

fn ended() -> Failure {
    Failure::new(Code::Cancelled, "the job has ended")
}
