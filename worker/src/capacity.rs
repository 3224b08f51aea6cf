//! How many more deliveries a worker should take.
//!
//! It holds one for each slot, plus, for each model, as many as that model has just finished.
//! So slow jobs stay in the queue for other workers, and quick ones arrive in time to be batched.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ortyard_shared::Digest;
use ortyard_shared::limits::MIB;
use ortyard_shared::pace::Pace;

const MAX_LOOKAHEAD: usize = 1024;
/// A server drops a client that is 64 MiB behind.
const MAX_PULL_BYTES: usize = 32 * MIB;
/// Past this, only free slots are filled.
const MAX_LOOKAHEAD_BYTES: usize = 128 * MIB;

pub struct Capacity {
    slots: usize,
    models: HashMap<Digest, Load>,
    held_bytes: usize,
}

#[derive(Default)]
struct Load {
    held: usize,
    pace: Pace,
}

/// What is free at one moment. Pulls are counted against it as they are made.
pub struct Room {
    slots: usize,
    lookahead: HashMap<Digest, usize>,
}

impl Capacity {
    pub fn new(slots: usize) -> Self {
        Self { slots, models: HashMap::new(), held_bytes: 0 }
    }

    pub fn hold(&mut self, model: &Digest, bytes: usize) {
        self.models.entry(model.clone()).or_default().held += 1;
        self.held_bytes += bytes;
    }

    /// `slot_time` is `None` for a delivery that was not run to its end.
    pub fn release(&mut self, model: &Digest, bytes: usize, slot_time: Option<Duration>, now: Instant) {
        let load = self.models.get_mut(model).expect("a model stays while it has deliveries");
        load.held -= 1;
        self.held_bytes -= bytes;
        if let Some(slot_time) = slot_time {
            load.pace.record(now, slot_time);
        }
    }

    /// Whether the model has just finished something quick.
    pub fn is_warm(&self, model: &Digest, now: Instant) -> bool {
        self.models.get(model).is_some_and(|load| load.pace.finished_lately(now) > 0)
    }

    /// Whether the model is warm or has deliveries here.
    pub fn is_busy(&self, model: &Digest) -> bool {
        self.models.contains_key(model)
    }

    pub fn room(&mut self, now: Instant) -> Room {
        self.models.retain(|_, load| load.held > 0 || load.pace.finished_lately(now) > 0);
        let most = if self.held_bytes < MAX_LOOKAHEAD_BYTES { MAX_LOOKAHEAD } else { 0 };
        let lookahead =
            self.models.iter().map(|(model, load)| (model.clone(), load.pace.finished_lately(now).min(most)));
        let mut room = Room { slots: self.slots, lookahead: lookahead.collect() };
        self.models.iter().for_each(|(model, load)| room.take(model, load.held));
        room
    }

    /// The byte limit of a pull, which must let the largest message through.
    pub fn pull_bytes(max_payload: usize) -> usize {
        MAX_PULL_BYTES.max(max_payload + MIB)
    }
}

impl Room {
    pub fn for_model(&self, model: &Digest) -> usize {
        self.slots + self.lookahead.get(model).unwrap_or(&0)
    }

    pub fn take(&mut self, model: &Digest, deliveries: usize) {
        let mut left = deliveries;
        if let Some(lookahead) = self.lookahead.get_mut(model) {
            left = deliveries.saturating_sub(*lookahead);
            *lookahead = lookahead.saturating_sub(deliveries);
        }
        self.slots = self.slots.saturating_sub(left);
    }
}

#[cfg(test)]
mod tests {
    use ortyard_shared::pace::HORIZON;

    use super::*;

    #[test]
    fn only_a_model_that_has_proved_quick_is_prefetched() {
        let (quick, slow, now) = (Digest::of(b"quick"), Digest::of(b"slow"), Instant::now());
        let mut capacity = Capacity::new(2);
        for (model, slot_time) in [(&quick, Duration::from_millis(1)), (&slow, Duration::from_secs(3))].repeat(10) {
            capacity.hold(model, 100);
            capacity.release(model, 100, Some(slot_time), now);
        }
        let room = |capacity: &mut Capacity, now| [&quick, &slow].map(|model| capacity.room(now).for_model(model));
        assert_eq!(room(&mut capacity, now), [12, 2]);
        capacity.hold(&slow, 100);
        (0..4).for_each(|_| capacity.hold(&quick, 100));
        assert_eq!(room(&mut capacity, now), [7, 1]);
        assert_eq!(room(&mut capacity, now + HORIZON), [0, 0]);
    }
}
