//! What a runner's slots share: the waiting work, and what each slot is doing.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use ortyard_shared::QuickSet;
use ortyard_shared::frames::{JobOrder, Ticket};
use ortyard_shared::lane::RANKS;

use super::model::Model;
use super::pool::{Pool, Size};
use super::progress::Progress;
use super::streams::Stream;
use crate::interrupt::Interrupt;

/// How much input a slot reads at one go before it looks at the queue again.
const SPLIT_BYTES: usize = 64 << 10;

pub fn is_large<M: Model>(job: &JobOrder, input_bytes: usize) -> bool {
    M::READS_FILES || M::STREAMS || job.file.is_some() || input_bytes > SPLIT_BYTES
}

pub struct Queue<M: Model> {
    /// By rank, and then in order of arrival.
    unread: BTreeMap<(u8, Ticket), (JobOrder, Bytes)>,
    pub pieces: Pool<Waiting<M>>,
    /// Jobs that may still be withdrawn. Pieces of a withdrawn job are dropped when their turn comes.
    pub unstarted: QuickSet<Ticket>,
    /// Started jobs that nobody waits for.
    pub cancelled: QuickSet<Ticket>,
    /// The jobs whose files are in memory.
    pub read_files: Vec<Weak<Progress<M>>>,
    pub streams: HashMap<Ticket, Stream>,
    slots: Vec<Slot>,
    /// How many slots are busy with work of each rank.
    busy: [usize; RANKS],
    /// How many slots the worker allows this model at the moment.
    pub width: usize,
}

pub struct Waiting<M: Model> {
    pub job: Arc<Progress<M>>,
    pub index: usize,
    pub size: Size,
    pub piece: M::Piece,
}

struct Slot {
    interrupt: Interrupt,
    /// The jobs in the batch that it runs.
    batch: Vec<Ticket>,
    /// The job whose cancellation stopped that batch.
    stopped_for: Option<Ticket>,
}

impl<M: Model> Queue<M> {
    pub fn new(interrupts: &[Interrupt], width: usize) -> Self {
        let slot = |interrupt: &Interrupt| Slot { interrupt: interrupt.clone(), batch: Vec::new(), stopped_for: None };
        Self {
            unread: BTreeMap::new(),
            pieces: Pool::default(),
            unstarted: QuickSet::default(),
            cancelled: QuickSet::default(),
            read_files: Vec::new(),
            streams: HashMap::new(),
            slots: interrupts.iter().map(slot).collect(),
            busy: [0; RANKS],
            width,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.unread.is_empty() && self.pieces.is_empty()
    }

    /// Of the first job that may be read. Streams are let in only as there are slots for them.
    fn unread_rank(&self) -> Option<u8> {
        let has_room =
            |rank: &u8| !M::STREAMS || self.streams.values().filter(|stream| stream.rank <= *rank).count() < self.width;
        self.unread.first_key_value().map(|((rank, _), _)| *rank).filter(has_room)
    }

    fn best_rank(&self) -> Option<u8> {
        self.unread_rank().into_iter().chain(self.pieces.best_rank()).min()
    }

    pub fn busy_slots(&self) -> usize {
        self.busy.iter().sum()
    }

    /// How many more threads may take what is waiting. Work of a worse rank does not count against
    /// the width, so where there is a thread to spare a better job need not wait for a batch to end.
    pub fn spare_slots(&self) -> usize {
        let Some(rank) = self.best_rank() else { return 0 };
        self.width.saturating_sub(self.busy[..=rank as usize].iter().sum()).min(self.slots.len() - self.busy_slots())
    }

    /// Counts a slot as busy with what is first in line, and returns its rank for [`Self::vacate`].
    pub fn occupy(&mut self) -> usize {
        let rank = self.best_rank().expect("a slot is woken only for work") as usize;
        self.busy[rank] += 1;
        rank
    }

    pub fn vacate(&mut self, rank: usize) {
        self.busy[rank] -= 1;
    }

    pub fn add(&mut self, job: JobOrder, input: Bytes) {
        self.unstarted.insert(job.ticket);
        self.unread.insert((job.rank, job.ticket), (job, input));
    }

    pub fn feed(&self, ticket: Ticket, piece: Bytes) {
        if let Some(feed) = self.streams.get(&ticket).and_then(|stream| stream.feed.as_ref()) {
            // Its reader may have come to the end of a file, and want no more.
            let _ = feed.send(piece);
        }
    }

    /// False if the job has started.
    pub fn withdraw(&mut self, ticket: Ticket) -> bool {
        for rank in 0..RANKS as u8 {
            self.unread.remove(&(rank, ticket));
        }
        self.unstarted.remove(&ticket)
    }

    /// False if a batch had to be stopped for it: [`Self::end_batch`] then says when the job is dropped.
    pub fn cancel(&mut self, ticket: Ticket) -> bool {
        if self.withdraw(ticket) {
            return true;
        }
        self.cancelled.insert(ticket);
        self.streams.remove(&ticket);
        let mut is_dropped = true;
        for slot in &mut self.slots {
            if slot.batch.contains(&ticket) && slot.batch.iter().all(|mate| self.cancelled.contains(mate)) {
                slot.interrupt.set(true);
                (slot.stopped_for, is_dropped) = (Some(ticket), false);
            }
        }
        is_dropped
    }

    pub fn begin_batch(&mut self, slot: usize, batch: &[Waiting<M>]) {
        self.slots[slot].batch.extend(batch.iter().map(|waiting| waiting.job.ticket));
    }

    /// Returns the job for which the batch was stopped, if it was.
    pub fn end_batch(&mut self, slot: usize) -> Option<Ticket> {
        let Slot { interrupt, batch, stopped_for } = &mut self.slots[slot];
        batch.clear();
        stopped_for.take().inspect(|_| interrupt.set(false))
    }

    /// Several small inputs or one large one, unless pieces of a better rank are waiting. New jobs
    /// are read before any of their rank is run, so that batches have the most to choose from.
    pub fn take_unread(&mut self) -> Vec<(JobOrder, Bytes)> {
        let (mut jobs, mut bytes, mut worst) = (Vec::new(), 0, self.pieces.best_rank().unwrap_or(u8::MAX));
        // After many quick jobs a worker may send many large frames, which must not all be in memory.
        self.read_files.retain(|job| job.strong_count() > 0);
        if self.unread_rank().is_none_or(|rank| self.read_files.len() >= self.width && rank == worst) {
            return jobs;
        }
        while let Some(next) = self.unread.first_entry() {
            let (job, input) = next.get();
            bytes += input.len();
            let is_large = is_large::<M>(job, bytes);
            if job.rank > worst || (is_large && !jobs.is_empty()) {
                break;
            }
            worst = job.rank;
            if M::STREAMS {
                self.streams.insert(job.ticket, Stream { rank: job.rank, waiting: 0, feed: None });
            }
            jobs.push(next.remove());
            if is_large {
                break;
            }
        }
        jobs
    }
}
