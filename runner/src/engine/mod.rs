//! Runs the jobs of any model on a fixed number of slots. A free slot takes what is waiting at
//! that moment, so batches form under load and no timer delays a job when there is none.

mod batches;
mod link;
mod model;
mod pool;
mod progress;

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ortyard_shared::capability::Input;
use ortyard_shared::frames::{FromRunner, JobEvent, JobOrder, Ticket, ToRunner};

pub use batches::Batches;
pub use link::Link;
use link::Outbox;
pub use model::{Model, Outcome, Part};
use pool::Pool;
pub use pool::{Budget, Size};
use progress::Progress;

/// How much input a slot reads at one go before it looks at the queue again.
const SPLIT_BYTES: usize = 64 << 10;

struct Engine<M: Model> {
    model: M,
    batches: Batches,
    outbox: Outbox,
    slots: usize,
    queue: Mutex<Queue<M>>,
    work_arrived: Condvar,
}

struct Queue<M: Model> {
    unread: VecDeque<(JobOrder, Bytes)>,
    pieces: Pool<Waiting<M>>,
    /// Jobs that may still be withdrawn. Pieces of a withdrawn job are dropped when their turn comes.
    unstarted: HashSet<Ticket>,
    idle_slots: usize,
    reported_busy: usize,
}

struct Waiting<M: Model> {
    job: Arc<Progress<M>>,
    index: usize,
    size: Size,
    piece: M::Piece,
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
    Link { mut orders, outbox }: Link,
) -> anyhow::Result<()> {
    // A runner with a dead slot would hold its jobs for ever; a dead runner's jobs are run again.
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        exit_now(101)
    }));
    let queue = Queue {
        unread: VecDeque::new(),
        pieces: Pool::default(),
        unstarted: HashSet::new(),
        idle_slots: 0,
        reported_busy: 0,
    };
    let engine =
        Arc::new(Engine { model, batches, outbox, slots, queue: Mutex::new(queue), work_arrived: Condvar::new() });
    for slot in 0..slots {
        let engine = engine.clone();
        std::thread::Builder::new().name(format!("slot-{slot}")).stack_size(8 << 20).spawn(move || engine.work())?;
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
        let (mut queue, mut withdrawn) = (self.queue(), Vec::new());
        for (order, input) in orders {
            match order {
                ToRunner::Job(job) => {
                    queue.unstarted.insert(job.ticket);
                    queue.unread.push_back((job, input));
                }
                ToRunner::Withdraw(ticket) => withdrawn.extend(queue.unstarted.take(&ticket)),
                ToRunner::Load(_) | ToRunner::Inspect(_) | ToRunner::Trial(_) => {
                    unreachable!("a runner loads one model")
                }
            }
        }
        if !withdrawn.is_empty() {
            let Queue { unread, unstarted, .. } = &mut *queue;
            unread.retain(|(job, _)| unstarted.contains(&job.ticket));
        }
        drop(queue);
        self.work_arrived.notify_one();
        for ticket in withdrawn {
            self.outbox.send(&FromRunner::Job(ticket, JobEvent::Withdrawn), &[]);
            self.outbox.flush();
        }
    }

    /// The life of a slot. It reads new jobs before it runs any, so that batches have the most to choose from.
    fn work(&self) {
        loop {
            let mut queue = self.wait_for_work();
            if queue.unread.is_empty() {
                let batch = self.start_batch(&mut queue);
                self.leave(queue);
                self.outbox.flush();
                self.run(batch);
            } else {
                let (jobs, started) = self.take_unread(&mut queue);
                self.leave(queue);
                if started.is_some() {
                    self.outbox.flush();
                }
                self.split(jobs, started);
            }
        }
    }

    fn wait_for_work(&self) -> MutexGuard<'_, Queue<M>> {
        let mut queue = self.queue();
        if queue.is_empty() {
            queue.idle_slots += 1;
            self.report_busy_slots(&mut queue);
            drop(queue);
            self.outbox.flush();
            queue =
                self.work_arrived.wait_while(self.queue(), |queue| queue.is_empty()).expect("a panic ends the runner");
            queue.idle_slots -= 1;
        }
        queue
    }

    /// Unlocks the queue, and wakes another slot for what is left in it.
    fn leave(&self, mut queue: MutexGuard<'_, Queue<M>>) {
        self.report_busy_slots(&mut queue);
        let wake = queue.idle_slots > 0 && !queue.is_empty();
        drop(queue);
        if wake {
            self.work_arrived.notify_one();
        }
    }

    fn report_busy_slots(&self, queue: &mut Queue<M>) {
        let busy = self.slots - queue.idle_slots;
        if std::mem::replace(&mut queue.reported_busy, busy) != busy {
            self.outbox.send(&FromRunner::BusySlots(busy), &[]);
        }
    }

    /// Takes several small inputs, or one large one. Reading a large one takes long enough to be
    /// the start of its job, which could otherwise be withdrawn each time it had been read.
    fn take_unread(&self, queue: &mut Queue<M>) -> (Vec<(JobOrder, Bytes)>, Option<Instant>) {
        let mut bytes = 0;
        let small = queue.unread.iter().take_while(|(_, input)| {
            bytes += input.len();
            bytes <= SPLIT_BYTES
        });
        let small = small.count();
        let jobs: Vec<_> = queue.unread.drain(..small.max(1)).collect();
        if small > 0 {
            return (jobs, None);
        }
        self.start(queue, jobs[0].0.ticket);
        (jobs, Some(Instant::now()))
    }

    /// False if the job was started before, or withdrawn.
    fn start(&self, queue: &mut Queue<M>, ticket: Ticket) -> bool {
        let starts = queue.unstarted.remove(&ticket);
        if starts {
            self.outbox.send(&FromRunner::Job(ticket, JobEvent::Started), &[]);
        }
        starts
    }

    fn split(&self, jobs: Vec<(JobOrder, Bytes)>, started: Option<Instant>) {
        let may_finish = |ticket: Ticket| started.is_some() || self.start(&mut self.queue(), ticket);
        let _span = tracing::debug_span!("split", jobs = jobs.len()).entered();
        let mut split = Vec::with_capacity(jobs.len());
        for (order, body) in jobs {
            let began = Instant::now();
            let input =
                Input { body: &body, content_type: order.content_type.as_deref(), accept: order.accept.as_deref() };
            let (request, parts) = match self.model.split(input) {
                Ok(split) => split,
                Err(failure) => {
                    if may_finish(order.ticket) {
                        progress::finish(&self.outbox, order.ticket, Err(failure), Duration::ZERO, began.elapsed());
                    }
                    continue;
                }
            };
            let (mut answers, mut pieces) = (Vec::with_capacity(parts.len()), Vec::with_capacity(parts.len()));
            for (index, part) in parts.into_iter().enumerate() {
                answers.push(match part {
                    Part::Answered(answer) => Some(answer),
                    Part::ToRun(size, piece) => {
                        pieces.push((size, index, piece));
                        None
                    }
                });
            }
            let job = Arc::new(Progress::new(&self.model, &order, request, answers, began.elapsed()));
            if let Some(started) = started {
                job.started.get_or_init(|| started);
            }
            if !pieces.is_empty() {
                split.push((order.rank, job, pieces));
            } else if may_finish(order.ticket) {
                job.advance(&self.model, &self.outbox, None, Duration::ZERO);
            }
        }
        let mut queue = self.queue();
        for (rank, job, pieces) in split {
            let waiting = |(size, index, piece)| (size, Waiting { job: job.clone(), index, size, piece });
            queue.pieces.add(rank, pieces.into_iter().map(waiting));
        }
    }

    fn start_batch(&self, queue: &mut Queue<M>) -> Vec<Waiting<M>> {
        let mut batch = queue.pieces.take_batch(self.batches.budget(), queue.idle_slots);
        let now = Instant::now();
        batch.retain(|Waiting { job, .. }| {
            if self.start(queue, job.ticket) {
                job.started.get_or_init(|| now);
            }
            job.started.get().is_some()
        });
        batch
    }

    fn run(&self, batch: Vec<Waiting<M>>) {
        let Some(longest) = batch.iter().map(|waiting| waiting.size).max() else { return };
        let _span = tracing::debug_span!("batch", pieces = batch.len()).entered();
        let began = Instant::now();
        let pieces: Vec<&M::Piece> = batch.iter().map(|waiting| &waiting.piece).collect();
        let answers = self.batches.run(&self.model, &pieces, longest);
        assert_eq!(answers.len(), batch.len());
        let share = began.elapsed() / batch.len() as u32;
        for (Waiting { job, index, .. }, answer) in batch.into_iter().zip(answers) {
            job.advance(&self.model, &self.outbox, Some((index, answer)), share);
        }
    }
}

impl<M: Model> Queue<M> {
    fn is_empty(&self) -> bool {
        self.unread.is_empty() && self.pieces.is_empty()
    }
}
