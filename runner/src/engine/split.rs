//! Turns a job's input into pieces that wait for a slot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ortyard_shared::capability::Input;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::frames::{JobOrder, Ticket};

use super::model::{Model, Part};
use super::progress::{self, Progress};
use super::queue::Waiting;
use super::{Engine, source};

impl<M: Model> Engine<M> {
    pub(super) fn split(self: &Arc<Self>, jobs: Vec<(JobOrder, Bytes)>, started: Option<Instant>) {
        let may_finish = |ticket: Ticket| started.is_some() || self.start(&mut self.queue(), ticket);
        let _span = tracing::debug_span!("split", jobs = jobs.len()).entered();
        let mut split = Vec::with_capacity(jobs.len());
        for (order, body) in jobs {
            let began = Timestamp::now();
            let read = source::open(&order, body, M::STREAMS).and_then(|(body, source)| {
                let input = Input {
                    body: &body,
                    shared: Some(&body),
                    content_type: order.content_type.as_deref(),
                    accept: order.accept.as_deref(),
                    is_repeat: order.is_repeat,
                    is_live: order.is_live,
                    earlier: &order.earlier,
                };
                Ok((self.model.split(input)?, source))
            });
            let ((request, parts), source) = match read {
                Ok(read) => read,
                Err(failure) => {
                    if may_finish(order.ticket) {
                        let stages = ([began, Timestamp::now()], None);
                        progress::finish(&self.outbox, order.ticket, Err(failure), false, [began.elapsed(); 2], stages);
                    }
                    self.end_stream(order.ticket);
                    continue;
                }
            };
            let (mut answers, mut pieces, mut reader) =
                (Vec::with_capacity(parts.len()), Vec::with_capacity(parts.len()), None);
            for (index, part) in parts.into_iter().enumerate() {
                match part {
                    Part::Answered(answer) => answers.push(Some(answer)),
                    Part::ToRun(size, piece) => {
                        pieces.push((size, index, piece));
                        answers.push(None);
                    }
                    Part::Read(rest) => reader = Some(rest),
                }
            }
            let job = Arc::new(Progress::new(&order, request, answers, reader.is_none(), [began, Timestamp::now()]));
            if let Some(started) = started {
                job.started.get_or_init(|| started);
            }
            if let Some(reader) = reader {
                self.read_on(&order, job, reader, source);
            } else if !pieces.is_empty() {
                split.push((order.rank, job, pieces));
            } else if may_finish(order.ticket) {
                self.advance(&job, None, Duration::ZERO);
            }
        }
        let mut queue = self.queue();
        for (rank, job, pieces) in split {
            queue.read_files.extend(M::READS_FILES.then(|| Arc::downgrade(&job)));
            let waiting = |(size, index, piece)| (size, Waiting { job: job.clone(), index, size, piece });
            queue.pieces.add(rank, pieces.into_iter().map(waiting));
        }
    }
}
