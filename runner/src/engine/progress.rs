//! Gathers the answers of one job from whichever slots make them, and sends its chunks and output.

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use ortyard_shared::Failure;
use ortyard_shared::blobs::check_size;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::frames::{FromRunner, JobEvent, JobOrder, OutputKind, Stages, Ticket};

use super::link::Outbox;
use super::model::{Model, Outcome};

pub struct Progress<M: Model> {
    pub ticket: Ticket,
    pub is_traced: bool,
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
    read: [Timestamp; 2],
    run: Option<[Timestamp; 2]>,
}

impl<M: Model> Progress<M> {
    pub fn new(
        model: &M,
        order: &JobOrder,
        request: M::Request,
        answers: Vec<Option<Outcome<M>>>,
        read: [Timestamp; 2],
    ) -> Self {
        let leading = Vec::with_capacity(answers.len());
        Self {
            ticket: order.ticket,
            is_traced: order.is_traced,
            started: OnceLock::new(),
            chunk_ends: if order.chunks { model.chunk_ends(&request) } else { Vec::new() },
            gathered: Mutex::new(Gathered {
                request,
                leading,
                early: answers,
                chunked: 0,
                slot_time: read[1].since(read[0]),
                read,
                run: None,
            }),
        }
    }

    /// Takes the answer for one part, if any, and sends whatever is now whole. Sending under the
    /// job's lock keeps its chunks in order.
    pub fn advance(
        &self,
        model: &M,
        outbox: &Outbox,
        answer: Option<(usize, Outcome<M>, [Timestamp; 2])>,
        slot_time: Duration,
    ) {
        let job = &mut *self.gathered.lock().expect("a panic ends the runner");
        job.slot_time += slot_time;
        if let Some((index, answer, [from, to])) = answer {
            job.run = Some(job.run.map_or([from, to], |[first, last]| [first.min(from), last.max(to)]));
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
            finish(outbox, self.ticket, output, may_be_cached, [run_time, job.slot_time], (job.read, job.run));
        }
    }
}

pub fn finish(
    outbox: &Outbox,
    ticket: Ticket,
    output: Result<(OutputKind, Vec<u8>), Failure>,
    may_be_cached: bool,
    [run_time, slot_time]: [Duration; 2],
    (read, run): ([Timestamp; 2], Option<[Timestamp; 2]>),
) {
    let stages = Stages { read, run: run.unwrap_or([read[1]; 2]), done: Timestamp::now() };
    let output = output.and_then(|output| check_size("output", output.1.len() as u64).map(|()| output));
    let (outcome, payload) = match output {
        Ok((kind, payload)) => (Ok(kind), payload),
        Err(failure) => (Err(failure), Vec::new()),
    };
    outbox.send(
        &FromRunner::Job(ticket, JobEvent::Finished { outcome, may_be_cached, run_time, slot_time, stages }),
        &payload,
    );
}
