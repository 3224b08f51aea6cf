//! Gathers the answers of one job from whichever slots make them, and sends its chunks and output.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use ortyard_shared::Failure;
use ortyard_shared::blobs::check_size;
use ortyard_shared::frames::{FromRunner, JobEvent, JobOrder, OutputKind, Ticket};

use super::link::Outbox;
use super::model::{Model, Outcome};

pub struct Progress<M: Model> {
    pub ticket: Ticket,
    pub started: OnceLock<Instant>,
    chunk_ends: Vec<usize>,
    gathered: Mutex<Gathered<M>>,
}

struct Gathered<M: Model> {
    request: M::Request,
    /// The answers from the first part on, without a gap.
    leading: Vec<Outcome<M>>,
    /// A place for each part, filled until its answer can join `leading`.
    early: Vec<Option<Outcome<M>>>,
    chunked: usize,
    slot_time: Duration,
}

impl<M: Model> Progress<M> {
    pub fn new(
        model: &M,
        order: &JobOrder,
        request: M::Request,
        answers: Vec<Option<Outcome<M>>>,
        slot_time: Duration,
    ) -> Self {
        let leading = Vec::with_capacity(answers.len());
        Self {
            ticket: order.ticket,
            started: OnceLock::new(),
            chunk_ends: if order.chunks { model.chunk_ends(&request) } else { Vec::new() },
            gathered: Mutex::new(Gathered { request, leading, early: answers, chunked: 0, slot_time }),
        }
    }

    /// Takes the answer for one part, if any, and sends whatever is now whole. Sending under the
    /// job's lock keeps its chunks in order.
    pub fn advance(&self, model: &M, outbox: &Outbox, answer: Option<(usize, Outcome<M>)>, slot_time: Duration) {
        let job = &mut *self.gathered.lock().expect("a panic ends the runner");
        job.slot_time += slot_time;
        if let Some((index, answer)) = answer {
            job.early[index] = Some(answer);
        }
        while let Some(answer) = job.early.get_mut(job.leading.len()).and_then(Option::take) {
            job.leading.push(answer);
        }
        let (done, parts) = (job.leading.len(), job.early.len());
        while self.chunk_ends.get(job.chunked).is_some_and(|end| *end <= done) {
            let chunk = model.chunk(&job.request, job.chunked, &job.leading);
            job.chunked += 1;
            outbox.send(&FromRunner::Job(self.ticket, JobEvent::Chunk(job.chunked as u32)), &chunk);
        }
        if done == parts {
            let may_be_cached = M::may_be_cached(&job.request)
                && job.leading.iter().all(|answer| answer.as_ref().is_ok_and(|answer| !M::is_failure(answer)));
            let output = model.output(&job.request, std::mem::take(&mut job.leading));
            let run_time = self.started.get().map(Instant::elapsed).unwrap_or_default();
            finish(outbox, self.ticket, output, may_be_cached, run_time, job.slot_time);
        }
    }
}

pub fn finish(
    outbox: &Outbox,
    ticket: Ticket,
    output: Result<(OutputKind, Vec<u8>), Failure>,
    may_be_cached: bool,
    run_time: Duration,
    slot_time: Duration,
) {
    let output = output.and_then(|output| check_size("output", output.1.len() as u64).map(|()| output));
    let (outcome, payload) = match output {
        Ok((kind, payload)) => (Ok(kind), payload),
        Err(failure) => (Err(failure), Vec::new()),
    };
    outbox.send(&FromRunner::Job(ticket, JobEvent::Finished { outcome, may_be_cached, run_time, slot_time }), &payload);
}
