//! Who has a device's slots and who is next. It only decides; waiting is done outside.
//!
//! A job either holds a slot or waits for one, best rank first and then in order of arrival. A
//! runner batches, so the waiting jobs of a model that yields may ride along in its runner while
//! that model has a slot. They keep their place in the line, and add no slot.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ortyard_shared::advert::Slots;

/// A model, as the line sees it.
pub trait Tenant: Clone + PartialEq {
    fn most_slots(&self) -> usize;
    /// Whether it finishes a batch so often that a slot can be taken from it between two.
    fn yields(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Run,
    /// A run that is a barrier for its model: it waits for older steps, and holds back newer ones.
    RunAlone,
    /// A load, an unload or a resize: a barrier that needs no slot.
    Manage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    rank: u8,
    arrival: u64,
}

pub struct Line<M> {
    total: usize,
    arrivals: u64,
    /// Only those that have a step here.
    models: Vec<Queue<M>>,
    /// Steps that have passed the time they should have ended by, or will at that time.
    due: BTreeMap<Place, Instant>,
    admitted: Vec<Place>,
}

struct Queue<M> {
    model: M,
    holding: BTreeSet<Place>,
    /// Past any barrier, and without a slot.
    wanting: BTreeSet<Place>,
    /// Those of `wanting` that do not ride.
    outside: BTreeSet<Place>,
    /// The barrier whose turn has come.
    barrier: Option<(Place, Step)>,
    /// A barrier that waits, and all that came after the first, by arrival.
    held_back: BTreeMap<u64, (Place, Step)>,
}

impl<M: Tenant> Line<M> {
    pub fn new(total: usize) -> Self {
        Self { total, arrivals: 0, models: Vec::new(), due: BTreeMap::new(), admitted: Vec::new() }
    }

    fn queue(&self, model: &M) -> Option<&Queue<M>> {
        self.models.iter().find(|queue| queue.model == *model)
    }

    fn free(&self) -> usize {
        self.total - self.models.iter().map(|queue| queue.holding.len()).sum::<usize>()
    }

    /// Whether a newcomer would wait for nothing but steps that have overrun.
    pub fn is_stuck(&self, model: &M, step: Step, now: Instant) -> bool {
        let overran = |place: &Place| self.due.get(place).is_some_and(|due| *due <= now);
        let all_slots = || self.free() == 0 && self.models.iter().flat_map(|queue| &queue.holding).all(overran);
        let barrier = || self.queue(model).and_then(|queue| queue.barrier).is_some_and(|(place, _)| overran(&place));
        !self.due.is_empty() && (barrier() || (step != Step::Manage && all_slots()))
    }

    pub fn set_due(&mut self, place: Place, due: Instant) {
        self.due.insert(place, due);
    }

    pub fn enter(&mut self, model: &M, step: Step, rank: u8) -> Place {
        self.arrivals += 1;
        let place = Place { rank, arrival: self.arrivals };
        let index = self.models.iter().position(|queue| queue.model == *model).unwrap_or_else(|| {
            self.models.push(Queue::new(model.clone()));
            self.models.len() - 1
        });
        self.models[index].held_back.insert(place.arrival, (place, step));
        self.settle(index);
        place
    }

    /// For a step that has ended, and for one that has given up waiting.
    pub fn leave(&mut self, model: &M, place: Place) {
        let index = self.models.iter().position(|queue| queue.model == *model).expect("a step leaves once");
        let queue = &mut self.models[index];
        for places in [&mut queue.holding, &mut queue.wanting, &mut queue.outside] {
            places.remove(&place);
        }
        queue.held_back.remove(&place.arrival);
        queue.barrier.take_if(|(barrier, _)| *barrier == place);
        self.due.remove(&place);
        self.settle(index);
        if self.models[index].is_empty() {
            self.models.swap_remove(index);
        }
    }

    /// The steps that may go on, each told once.
    pub fn take_admitted(&mut self) -> impl Iterator<Item = Place> {
        self.admitted.drain(..)
    }

    fn settle(&mut self, changed: usize) {
        self.admitted.extend(self.models[changed].pass_barriers());
        while let Some((place, taker)) = self.next_in_line() {
            if self.free() == 0 && !self.take_slot_from_worse_than(place) {
                break;
            }
            let queue = &mut self.models[taker];
            queue.wanting.remove(&place);
            queue.holding.insert(place);
            self.admitted.extend(queue.outside.take(&place));
        }
        for queue in &mut self.models {
            if !queue.outside.is_empty() && !queue.holding.is_empty() && queue.model.yields() {
                self.admitted.extend(std::mem::take(&mut queue.outside));
            }
        }
    }

    fn next_in_line(&self) -> Option<(Place, usize)> {
        let may_grow = |(_, queue): &(usize, &Queue<M>)| queue.holding.len() < queue.model.most_slots();
        self.models
            .iter()
            .enumerate()
            .filter(may_grow)
            .filter_map(|(index, queue)| Some((*queue.wanting.first()?, index)))
            .min()
    }

    /// The holder then rides on, and waits for a slot again.
    fn take_slot_from_worse_than(&mut self, place: Place) -> bool {
        let worse = self.models.iter_mut().filter_map(|queue| Some((*queue.holding.last()?, queue)));
        let worse = worse.filter(|(holder, queue)| holder.rank > place.rank && queue.model.yields());
        let Some((holder, queue)) = worse.max_by_key(|(holder, _)| *holder) else { return false };
        queue.holding.remove(&holder);
        queue.wanting.insert(holder)
    }

    /// How many slots each model's runner may use. Those that no job holds are lent to the model
    /// with the best job, because one large job can fill them all.
    pub fn widths(&self) -> impl Iterator<Item = (&M, usize)> {
        let (free, best) = (self.free(), self.models.iter().filter_map(|queue| queue.holding.first()).min());
        self.models.iter().map(move |queue| {
            let lent = if best.is_some() && queue.holding.first() == best { free } else { 0 };
            (&queue.model, (queue.holding.len() + lent).min(queue.model.most_slots()))
        })
    }

    /// Whether a new run of this model would be held back.
    pub fn is_closed(&self, model: &M) -> bool {
        self.queue(model).is_some_and(|queue| queue.barrier.is_some() || !queue.held_back.is_empty())
    }

    pub fn slots(&self) -> Slots {
        let held_back = || self.models.iter().flat_map(|queue| queue.held_back.values());
        let waiting_management = held_back().filter(|(_, step)| *step == Step::Manage).count();
        let wanting: usize = self.models.iter().map(|queue| queue.wanting.len()).sum();
        let (total, free) = (self.total, self.free());
        let waiting_runs = wanting + held_back().count() - waiting_management;
        Slots { total, free, active: total - free, waiting_runs, waiting_management }
    }
}

impl<M> Queue<M> {
    fn new(model: M) -> Self {
        let [holding, wanting, outside] = Default::default();
        Self { model, holding, wanting, outside, barrier: None, held_back: BTreeMap::new() }
    }

    fn has_runs(&self) -> bool {
        !self.holding.is_empty() || !self.wanting.is_empty()
    }

    fn is_empty(&self) -> bool {
        !self.has_runs() && self.barrier.is_none() && self.held_back.is_empty()
    }

    /// Moves up whatever no barrier holds back any more. Returns a management step whose turn has come.
    fn pass_barriers(&mut self) -> Option<Place> {
        while self.barrier.is_none() {
            let (_, &(place, step)) = self.held_back.first_key_value()?;
            if step != Step::Run {
                if self.has_runs() {
                    return None;
                }
                self.barrier = Some((place, step));
            }
            self.held_back.pop_first();
            if step == Step::Manage {
                return Some(place);
            }
            self.wanting.insert(place);
            self.outside.insert(place);
        }
        None
    }
}
