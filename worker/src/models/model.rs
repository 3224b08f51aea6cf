//! One version of a model on one worker, loaded or not.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ortyard_shared::clock::Timestamp;
use ortyard_shared::{Digest, Name};

use super::health::Health;
use crate::gate::{Resizable, Tenant};
use crate::runner::Runner;

/// Where models take turns in memory, a turn lasts this many times its load, within these bounds.
const TURN_IN_LOADS: u32 = 10;
const LEAST_TURN: Duration = Duration::from_secs(2);
const LONGEST_TURN: Duration = Duration::from_secs(120);

pub struct Model {
    pub name: Name,
    pub digest: Digest,
    pub loading: tokio::sync::Mutex<()>,
    most_slots: AtomicUsize,
    /// Its last job took a slot only for a moment, and none since has shown itself slow.
    is_quick: AtomicBool,
    health: Mutex<Health>,
    presence: Mutex<Presence>,
}

#[derive(Clone, Copy)]
pub struct LoadTimes {
    pub fetching: Timestamp,
    pub fetched: Timestamp,
}

pub struct Presence {
    /// Of its last load.
    pub times: Option<LoadTimes>,
    /// The last that it had. It may have ended.
    pub runner: Option<Arc<Runner>>,
    pub planned_ram: u64,
    pub load_time: Duration,
    pub loaded_at: Instant,
    pub last_used: Instant,
    /// When it lost its room in memory, or found none.
    pub displaced_at: Option<Instant>,
    /// When it last looked for room in vain.
    pub no_room_at: Option<Instant>,
}

impl Presence {
    fn new(runner: Option<Arc<Runner>>, planned_ram: u64, load_time: Duration) -> Self {
        let now = Instant::now();
        Self {
            times: None,
            runner,
            planned_ram,
            load_time,
            loaded_at: now,
            last_used: now,
            displaced_at: None,
            no_room_at: None,
        }
    }

    pub fn turn(&self) -> Duration {
        (self.load_time * TURN_IN_LOADS).clamp(LEAST_TURN, LONGEST_TURN)
    }
}

impl Model {
    pub fn new(name: Name, digest: Digest, most_slots: usize) -> Self {
        Self {
            name,
            digest,
            loading: Default::default(),
            most_slots: AtomicUsize::new(most_slots),
            is_quick: AtomicBool::new(false),
            health: Mutex::default(),
            presence: Mutex::new(Presence::new(None, 0, Duration::ZERO)),
        }
    }

    pub fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock().unwrap()
    }

    pub fn presence(&self) -> MutexGuard<'_, Presence> {
        self.presence.lock().unwrap()
    }

    pub fn live_runner(&self) -> Option<Arc<Runner>> {
        self.presence().runner.clone().filter(|runner| runner.is_alive())
    }

    pub fn set_runner(&self, runner: Arc<Runner>, planned_ram: u64, load_time: Duration) {
        self.most_slots.store(runner.slots, Relaxed);
        *self.presence() = Presence::new(Some(runner), planned_ram, load_time);
    }

    pub fn set_quick(&self, is_quick: bool) {
        self.is_quick.store(is_quick, Relaxed);
    }

    /// Call it with the model's turn for management, or when its jobs are to be put back.
    pub async fn stop(&self, why: &str) {
        if let Some(runner) = self.live_runner() {
            tracing::info!(model = %self.name, why, "unloading a model");
            runner.stop().await;
        }
    }
}

impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Tenant for Arc<Model> {
    fn most_slots(&self) -> usize {
        self.most_slots.load(Relaxed)
    }

    fn yields(&self) -> bool {
        self.is_quick.load(Relaxed) || self.presence().runner.as_ref().is_some_and(|runner| runner.ready().divisible)
    }
}

impl Resizable for Arc<Model> {
    fn set_width(&self, slots: usize) {
        self.presence().runner.iter().for_each(|runner| runner.set_width(slots));
    }
}
