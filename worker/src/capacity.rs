//! How many more deliveries a worker should take.
//!
//! It holds one for each slot, plus, for each model, as many as that model has just finished.
//! So slow jobs stay in the queue for other workers, and quick ones arrive in time to be batched.
//! Jobs that would give way to a lane's do not count against that lane.

use std::time::{Duration, Instant};

use ortyard_shared::lane::{Lane, RANKS};
use ortyard_shared::limits::MIB;
use ortyard_shared::pace::Pace;
use ortyard_shared::{Digest, QuickMap};

use crate::models::Standing;

const MAX_LOOKAHEAD: usize = 1024;
/// A server drops a client that is 64 MiB behind.
const MAX_PULL_BYTES: usize = 32 * MIB;
/// Past this, only free slots are filled.
const MAX_LOOKAHEAD_BYTES: usize = 128 * MIB;

pub struct Capacity {
    slots: usize,
    models: QuickMap<Digest, Load>,
    held_bytes: usize,
}

#[derive(Default)]
struct Load {
    /// By rank.
    held: [usize; RANKS],
    pace: Pace,
}

/// What is free at one moment. Pulls are counted against it as they are made.
pub struct Room {
    slots: usize,
    models: QuickMap<Digest, Share>,
}

#[derive(Default)]
struct Share {
    held: [usize; RANKS],
    lookahead: usize,
    standing: Standing,
}

impl Capacity {
    pub fn new(slots: usize) -> Self {
        Self { slots, models: QuickMap::default(), held_bytes: 0 }
    }

    pub fn hold(&mut self, lane: &Lane, bytes: usize) {
        self.models.entry(lane.digest.clone()).or_default().held[lane.rank() as usize] += 1;
        self.held_bytes += bytes;
    }

    /// `slot_time` is `None` for a delivery that was not run to its end.
    pub fn release(&mut self, lane: &Lane, bytes: usize, slot_time: Option<Duration>, now: Instant) {
        let load = self.models.get_mut(&lane.digest).expect("a model stays while it has deliveries");
        load.held[lane.rank() as usize] -= 1;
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

    pub fn room(&mut self, now: Instant, standing: impl Fn(&Digest) -> Standing) -> Room {
        self.models.retain(|_, load| load.held != [0; RANKS] || load.pace.finished_lately(now) > 0);
        let most = if self.held_bytes < MAX_LOOKAHEAD_BYTES { MAX_LOOKAHEAD } else { 0 };
        let share = |(model, load): (&Digest, &Load)| {
            let lookahead = load.pace.finished_lately(now).min(most);
            (model.clone(), Share { held: load.held, lookahead, standing: standing(model) })
        };
        Room { slots: self.slots, models: self.models.iter().map(share).collect() }
    }

    /// The byte limit of a pull, which must let the largest message through.
    pub fn pull_bytes(max_payload: usize) -> usize {
        MAX_PULL_BYTES.max(max_payload + MIB)
    }
}

impl Share {
    fn held(&self) -> usize {
        self.held.iter().sum()
    }
}

impl Room {
    pub fn for_lane(&self, lane: &Lane, standing: Standing) -> usize {
        let beyond_lookahead = self.models.values().map(|share| share.held().saturating_sub(share.lookahead));
        let lookahead = self.models.get(&lane.digest).map_or(0, |share| share.lookahead.saturating_sub(share.held()));
        let in_its_way = self.models.values().map(|share| {
            let is_loading = share.standing.is_closed && !share.standing.is_loaded;
            match (is_loading, share.standing.yields && share.standing.is_loaded) {
                // They need no slot yet, and will get one soon enough when they do.
                (true, _) if standing.yields => 0,
                (true, _) | (_, true) => share.held[..=lane.rank() as usize].iter().sum(),
                _ => share.held(),
            }
        });
        let free = self.slots.saturating_sub(beyond_lookahead.sum());
        (free + lookahead).max(self.slots.saturating_sub(in_its_way.sum()))
    }

    pub fn take(&mut self, lane: &Lane, deliveries: usize) {
        self.models.entry(lane.digest.clone()).or_default().held[lane.rank() as usize] += deliveries;
    }
}

#[cfg(test)]
mod tests {
    use ortyard_shared::lane::{Priority, Way};
    use ortyard_shared::pace::HORIZON;

    use super::*;

    fn lane(model: &str, priority: Priority) -> Lane {
        let (name, digest) = (model.parse::<ortyard_shared::Name>().unwrap(), Digest::of(model.as_bytes()));
        Lane {
            turn: 0,
            way: Way::Submit,
            capability: name.clone(),
            model: name,
            digest,
            priority,
            placement: Default::default(),
        }
    }

    #[test]
    fn only_a_model_that_has_proved_quick_is_prefetched() {
        let (quick, slow, now) = (lane("quick", Priority::Normal), lane("slow", Priority::Normal), Instant::now());
        let mut capacity = Capacity::new(2);
        for (lane, slot_time) in [(&quick, Duration::from_millis(1)), (&slow, Duration::from_secs(3))].repeat(10) {
            capacity.hold(lane, 100);
            capacity.release(lane, 100, Some(slot_time), now);
        }
        let room = |capacity: &mut Capacity, now| {
            [&quick, &slow].map(|lane| capacity.room(now, |_| Standing::default()).for_lane(lane, Standing::default()))
        };
        assert_eq!(room(&mut capacity, now), [12, 2]);
        capacity.hold(&slow, 100);
        (0..4).for_each(|_| capacity.hold(&quick, 100));
        assert_eq!(room(&mut capacity, now), [7, 1]);
        assert_eq!(room(&mut capacity, now + HORIZON), [0, 0]);
    }

    #[test]
    fn jobs_that_would_give_way_leave_room() {
        let mut capacity = Capacity::new(2);
        (0..2).for_each(|_| capacity.hold(&lane("held", Priority::Low), 100));
        let mut room = |held: Standing, asking: Standing| {
            [Priority::High, Priority::Low]
                .map(|priority| capacity.room(Instant::now(), |_| held).for_lane(&lane("other", priority), asking))
        };
        let running = Standing { is_loaded: true, ..Standing::default() };
        let (yielding, loading) =
            (Standing { yields: true, ..running }, Standing { is_closed: true, ..Standing::default() });
        assert_eq!(room(running, yielding), [0, 0]);
        assert_eq!(room(yielding, running), [2, 0]);
        assert_eq!(room(loading, running), [2, 0]);
        assert_eq!(room(loading, yielding), [2, 2]);
    }
}
