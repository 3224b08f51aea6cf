//! The one queue in which a worker's runs and management steps wait for their turn.
//!
//! A semaphore has no ranks, and a lock for each model no order among models, so the order is kept
//! by [`Line`] and each waiter sleeps on a channel of its own.

mod line;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use line::{Line, Place};
pub use line::{Step, Tenant};
use ortyard_shared::advert::Slots;
use tokio::sync::{Notify, oneshot};

/// Hears how many slots a model may use, whenever that may have changed.
pub trait Resizable: Tenant {
    fn set_width(&self, slots: usize);
}

pub struct Gate<M> {
    inner: Mutex<Inner<M>>,
    /// A barrier has gone, so there may be more to pull.
    pub opened: Notify,
}

struct Inner<M> {
    line: Line<M>,
    waiters: HashMap<Place, oneshot::Sender<()>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Refused {
    /// All that it would wait for has overrun.
    Stuck,
    Expired,
}

/// A place in the line, and then a turn. However it is dropped, the next moves up.
pub struct Pass<M: Resizable> {
    gate: Arc<Gate<M>>,
    model: M,
    place: Place,
    step: Step,
}

impl<M: Resizable> Inner<M> {
    /// Wakes those that are admitted, and says whether `newcomer` is among them.
    fn act(&mut self, newcomer: Option<Place>) -> bool {
        self.line.widths().for_each(|(model, width)| model.set_width(width));
        let mut is_admitted = false;
        for place in self.line.take_admitted() {
            is_admitted |= Some(place) == newcomer;
            // Dropping the sender is the signal.
            self.waiters.remove(&place);
        }
        is_admitted
    }
}

impl<M: Resizable> Gate<M> {
    pub fn new(slots: usize) -> Arc<Self> {
        let inner = Inner { line: Line::new(slots), waiters: HashMap::new() };
        Arc::new(Self { inner: Mutex::new(inner), opened: Notify::new() })
    }

    /// A lower `rank` goes first.
    pub async fn enter(
        self: &Arc<Self>,
        model: &M,
        step: Step,
        rank: u8,
        patience: Duration,
    ) -> Result<Pass<M>, Refused> {
        let (place, turn) = {
            let mut inner = self.inner.lock().unwrap();
            if inner.line.is_stuck(model, step, Instant::now()) {
                return Err(Refused::Stuck);
            }
            let place = inner.line.enter(model, step, rank);
            let turn = (!inner.act(Some(place))).then(|| {
                let (waiter, turn) = oneshot::channel();
                inner.waiters.insert(place, waiter);
                turn
            });
            (place, turn)
        };
        let pass = Pass { gate: self.clone(), model: model.clone(), place, step };
        if let Some(turn) = turn {
            let _ = Box::pin(tokio::time::timeout(patience, turn)).await.map_err(|_| Refused::Expired)?;
        }
        Ok(pass)
    }

    pub fn is_closed(&self, model: &M) -> bool {
        self.inner.lock().unwrap().line.is_closed(model)
    }

    pub fn is_stuck(&self, model: &M) -> bool {
        self.inner.lock().unwrap().line.is_stuck(model, Step::Run, Instant::now())
    }

    pub fn slots(&self) -> Slots {
        self.inner.lock().unwrap().line.slots()
    }
}

impl<M: Resizable> Pass<M> {
    /// After this long the step counts as overrun.
    pub fn due_in(&self, time: Duration) {
        self.gate.inner.lock().unwrap().line.set_due(self.place, Instant::now() + time);
    }
}

impl<M: Resizable> Drop for Pass<M> {
    fn drop(&mut self) {
        let mut inner = self.gate.inner.lock().unwrap();
        inner.waiters.remove(&self.place);
        inner.line.leave(&self.model, self.place);
        inner.act(None);
        if self.step != Step::Run {
            self.gate.opened.notify_one();
        }
    }
}
