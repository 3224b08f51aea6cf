//! Gathers the answers of one job from whichever slots make them, and sends its chunks and output.

use std::sync::{Mutex, MutexGuard, OnceLock};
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
    /// How many chunks are not to be sent, because they are stored already or nobody wants them.
    unsent_chunks: usize,
    gathered: Mutex<Gathered<M>>,
}

struct Gathered<M: Model> {
    request: M::Request,
    /// The answers from the first part on, without a gap.
    leading: Vec<Outcome<M>>,
    /// A place for each part, filled until its answer can join `leading`.
    early: Vec<Option<Outcome<M>>>,
    has_all_parts: bool,
    is_over: bool,
    chunked: usize,
    slot_time: Duration,
    read: [Timestamp; 2],
    run: Option<[Timestamp; 2]>,
}

impl<M: Model> Progress<M> {
    pub fn new(
        order: &JobOrder,
        request: M::Request,
        answers: Vec<Option<Outcome<M>>>,
        has_all_parts: bool,
        read: [Timestamp; 2],
    ) -> Self {
        let leading = Vec::with_capacity(answers.len());
        Self {
            ticket: order.ticket,
            is_traced: order.is_traced,
            started: OnceLock::new(),
            unsent_chunks: if order.chunks { order.earlier.len() } else { usize::MAX },
            gathered: Mutex::new(Gathered {
                request,
                leading,
                early: answers,
                has_all_parts,
                is_over: false,
                chunked: 0,
                slot_time: read[1].since(read[0]),
                read,
                run: None,
            }),
        }
    }

    fn gathered(&self) -> MutexGuard<'_, Gathered<M>> {
        self.gathered.lock().expect("a panic ends the runner")
    }

    /// Returns the part's index.
    pub fn add_part(&self, answer: Option<Outcome<M>>) -> usize {
        let early = &mut self.gathered().early;
        early.push(answer);
        early.len() - 1
    }

    /// A `failure` to read on ends the job, after the chunks of the parts before it.
    pub fn end_of_parts(&self, failure: Option<Failure>) {
        let mut job = self.gathered();
        job.early.extend(failure.map(|failure| Some(Err(failure))));
        job.has_all_parts = true;
    }

    /// Takes the answer for one part, if any, sends whatever is now whole, and says whether that ended the
    /// job. Sending under the job's lock keeps its chunks in order.
    pub fn advance(
        &self,
        model: &M,
        outbox: &Outbox,
        answer: Option<(usize, Outcome<M>, [Timestamp; 2])>,
        slot_time: Duration,
    ) -> bool {
        let job = &mut *self.gathered();
        if job.is_over {
            return false;
        }
        job.slot_time += slot_time;
        if let Some((index, answer, [from, to])) = answer {
            job.run = Some(job.run.map_or([from, to], |[first, last]| [first.min(from), last.max(to)]));
            job.early[index] = Some(answer);
        }
        let mut failure = None;
        while let Some(answer) = job.early.get_mut(job.leading.len()).and_then(Option::take) {
            if let Some(fault) = answer.as_ref().err().filter(|_| M::STREAMS) {
                failure = Some(fault.clone());
                break;
            }
            job.leading.push(answer);
            if self.unsent_chunks == usize::MAX {
                continue;
            }
            for chunk in model.chunks(&job.request, job.chunked, &mut job.leading) {
                job.chunked += 1;
                if job.chunked > self.unsent_chunks {
                    outbox.send(&FromRunner::Job(self.ticket, JobEvent::Chunk(job.chunked as u32)), &chunk);
                }
            }
        }
        job.is_over = failure.is_some() || (job.has_all_parts && job.leading.len() == job.early.len());
        if job.is_over {
            let may_be_cached = M::may_be_cached(&job.request)
                && job.leading.iter().all(|answer| answer.as_ref().is_ok_and(|answer| !M::is_failure(answer)));
            let answers = std::mem::take(&mut job.leading);
            let output = failure.map_or_else(|| model.output(&job.request, answers), Err);
            let run_time = self.started.get().map(Instant::elapsed).unwrap_or_default();
            finish(outbox, self.ticket, output, may_be_cached, [run_time, job.slot_time], (job.read, job.run));
        }
        job.is_over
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
