//! Runs the jobs of any model on a fixed number of slots. A free slot takes what is waiting at
//! that moment, so batches form under load and no timer delays a job when there is none.

mod batches;
mod link;
mod model;
mod pool;
mod progress;
mod queue;
mod source;
mod split;
mod streams;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::frames::{Batch, FromRunner, JobEvent, Ticket, ToRunner};

pub use batches::Batches;
pub use link::Link;
use link::Outbox;
pub use model::{AddPart, Model, Outcome, Part};
pub use source::Source;

pub use pool::{Budget, Size};
use progress::Progress;
use queue::{Queue, Waiting, is_large};

use crate::interrupt::Interrupt;
use crate::memory;

/// A runner that has had no job for this long gives back the memory of its last ones.
const IDLE_AFTER: Duration = Duration::from_secs(2);

struct Engine<M: Model> {
    model: M,
    batches: Batches,
    outbox: Outbox,
    queue: Mutex<Queue<M>>,
    reported_busy: AtomicUsize,
    work_arrived: Condvar,
    /// Wakes the readers of streams.
    piece_taken: Condvar,
}

/// Ends the process without running ONNX Runtime's destructors under the slots that still use it.
pub fn exit_now(code: i32) -> ! {
    unsafe extern "C" {
        safe fn _exit(code: i32) -> !;
    }
    _exit(code)
}

/// Serves orders until the worker is gone, and then ends the process.
pub fn serve<M: Model>(
    model: M,
    batches: Batches,
    slots: usize,
    spare_thread: bool,
    Link { mut orders, outbox }: Link,
) -> anyhow::Result<()> {
    crate::panics::end_the_process();
    let interrupts: Vec<Interrupt> =
        (0..slots + usize::from(spare_thread)).map(|_| Interrupt::new()).collect::<Result<_, _>>()?;
    let (queue, reported_busy) = (Mutex::new(Queue::new(&interrupts, slots)), AtomicUsize::new(0));
    let engine = Arc::new(Engine {
        model,
        batches,
        outbox,
        queue,
        reported_busy,
        work_arrived: Condvar::new(),
        piece_taken: Condvar::new(),
    });
    for (slot, interrupt) in interrupts.into_iter().enumerate() {
        let engine = engine.clone();
        std::thread::Builder::new().name(format!("slot-{slot}")).stack_size(8 << 20).spawn(move || {
            interrupt.govern_this_thread();
            engine.work(slot)
        })?;
    }
    while let Some(first) = orders.next()? {
        let mut arrived = vec![first];
        while let Some(order) = orders.buffered()? {
            arrived.push(order);
        }
        engine.accept(arrived);
    }
    exit_now(0)
}

impl<M: Model> Engine<M> {
    fn queue(&self) -> MutexGuard<'_, Queue<M>> {
        self.queue.lock().expect("a panic ends the runner")
    }

    fn accept(&self, orders: Vec<(ToRunner, Bytes)>) {
        let (mut queue, mut answers) = (self.queue(), Vec::new());
        let dropped = |ticket| FromRunner::Job(ticket, JobEvent::Dropped);
        for (order, input) in orders {
            match order {
                ToRunner::Job(job) => queue.add(job, input),
                ToRunner::Feed(ticket) => queue.feed(ticket, input),
                ToRunner::Withdraw(ticket) => answers.extend(queue.withdraw(ticket).then(|| dropped(ticket))),
                ToRunner::Cancel(ticket) => answers.extend(queue.cancel(ticket).then(|| dropped(ticket))),
                ToRunner::Width(slots) => queue.width = slots,
                ToRunner::Ping => answers.push(FromRunner::Pong),
                ToRunner::Load(_) | ToRunner::Inspect(_) | ToRunner::Trial(_) => {
                    unreachable!("a runner loads one model")
                }
            }
        }
        self.leave(queue);
        self.wake_readers();
        if !answers.is_empty() {
            answers.iter().for_each(|answer| self.outbox.send(answer, &[]));
            self.outbox.flush();
        }
    }

    /// The life of a slot.
    fn work(self: &Arc<Self>, slot: usize) {
        let mut queue = self.queue();
        loop {
            queue = self.wait_for_work(queue);
            let (rank, jobs) = (queue.occupy(), queue.take_unread());
            match jobs.first() {
                None => {
                    let batch = self.start_batch(&mut queue);
                    queue.begin_batch(slot, &batch);
                    self.leave(queue);
                    self.wake_readers();
                    self.outbox.flush();
                    self.run(batch);
                }
                // Reading a large input takes long enough to be the start of its job, which could
                // otherwise be withdrawn each time it had been read.
                Some((job, input)) if is_large::<M>(job, input.len()) => {
                    self.start(&mut queue, job.ticket);
                    self.leave(queue);
                    self.outbox.flush();
                    self.split(jobs, Some(Instant::now()));
                }
                Some(_) => {
                    self.leave(queue);
                    self.split(jobs, None);
                }
            }
            queue = self.queue();
            queue.vacate(rank);
            if let Some(ticket) = queue.end_batch(slot) {
                self.outbox.send(&FromRunner::Job(ticket, JobEvent::Dropped), &[]);
            }
        }
    }

    fn wait_for_work<'a>(&'a self, mut queue: MutexGuard<'a, Queue<M>>) -> MutexGuard<'a, Queue<M>> {
        let must_wait = |queue: &mut Queue<M>| queue.spare_slots() == 0;
        if !must_wait(&mut queue) {
            return queue;
        }
        if queue.is_empty() && queue.busy_slots() == 0 {
            queue.cancelled.clear();
        }
        self.report_busy_slots(&queue);
        drop(queue);
        self.outbox.flush();
        let waited = self.work_arrived.wait_timeout_while(self.queue(), IDLE_AFTER, must_wait);
        let (mut queue, waited) = waited.expect("a panic ends the runner");
        if waited.timed_out() && queue.busy_slots() == 0 {
            drop(queue);
            memory::give_back();
            queue = self.queue();
        }
        self.work_arrived.wait_while(queue, must_wait).expect("a panic ends the runner")
    }

    /// Unlocks the queue, and wakes a slot for what is in it.
    fn leave(&self, queue: MutexGuard<'_, Queue<M>>) {
        self.report_busy_slots(&queue);
        let wake = queue.spare_slots() > 0;
        drop(queue);
        if wake {
            self.work_arrived.notify_one();
        }
    }

    fn report_busy_slots(&self, queue: &Queue<M>) {
        let busy = queue.busy_slots();
        if self.reported_busy.swap(busy, Relaxed) != busy {
            self.outbox.send(&FromRunner::BusySlots(busy), &[]);
        }
    }

    /// False if the job was started before, or withdrawn.
    fn start(&self, queue: &mut Queue<M>, ticket: Ticket) -> bool {
        let starts = queue.unstarted.remove(&ticket);
        if starts {
            self.outbox.send(&FromRunner::Job(ticket, JobEvent::Started), &[]);
        }
        starts
    }

    fn advance(&self, job: &Progress<M>, answer: Option<(usize, Outcome<M>, [Timestamp; 2])>, slot_time: Duration) {
        if job.advance(&self.model, &self.outbox, answer, slot_time) {
            self.end_stream(job.ticket);
        }
    }

    /// Stops its reader, and makes room for another.
    fn end_stream(&self, ticket: Ticket) {
        if M::STREAMS {
            let mut queue = self.queue();
            queue.streams.remove(&ticket);
            self.leave(queue);
            self.wake_readers();
        }
    }

    fn wake_readers(&self) {
        if M::STREAMS {
            self.piece_taken.notify_all();
        }
    }

    fn start_batch(&self, queue: &mut Queue<M>) -> Vec<Waiting<M>> {
        let mut batch = queue.pieces.take_batch(self.batches.budget(), queue.spare_slots());
        let now = Instant::now();
        batch.retain(|Waiting { job, .. }| {
            if self.start(queue, job.ticket) {
                job.started.get_or_init(|| now);
            }
            let is_wanted =
                !M::STREAMS || queue.streams.get_mut(&job.ticket).map(|stream| stream.waiting -= 1).is_some();
            is_wanted && job.started.get().is_some() && !queue.cancelled.contains(&job.ticket)
        });
        batch
    }

    fn run(&self, batch: Vec<Waiting<M>>) {
        let Some(longest) = batch.iter().map(|waiting| waiting.size).max() else { return };
        let _span = tracing::debug_span!("batch", pieces = batch.len()).entered();
        let began = Timestamp::now();
        let pieces: Vec<&M::Piece> = batch.iter().map(|waiting| &waiting.piece).collect();
        let answers = self.batches.run(&self.model, &pieces, longest);
        assert_eq!(answers.len(), batch.len());
        let (run, cost) = ([began, Timestamp::now()], (longest.length * batch.len()) as u64);
        let (share, filled) = (
            run[1].since(began) / batch.len() as u32,
            batch.iter().map(|waiting| waiting.size.length as u64).sum::<u64>(),
        );
        let traced =
            BTreeSet::from_iter(batch.iter().filter(|waiting| waiting.job.is_traced).map(|waiting| waiting.job.ticket));
        let report =
            Batch { run, pieces: batch.len(), cost, padding: cost - filled, traced_jobs: traced.into_iter().collect() };
        self.outbox.send(&FromRunner::Batch(report), &[]);
        for (Waiting { job, index, .. }, answer) in batch.into_iter().zip(answers) {
            self.advance(&job, Some((index, answer, run)), share);
        }
    }
}
