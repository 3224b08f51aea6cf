//! The `run` jobs of this coordinator that identical ones may wait for.

use std::collections::hash_map::Entry;
use std::sync::Mutex;

use ortyard_shared::QuickMap;
use ortyard_shared::cache::{CacheKey, Reusable};
use ortyard_shared::lane::Priority;
use tokio::sync::oneshot;

/// With the priority, so that no job waits behind a worse one.
type Route = (CacheKey, Priority);

#[derive(Default)]
pub struct Flights(Mutex<QuickMap<Route, Vec<oneshot::Sender<Reusable>>>>);

pub enum Flight<'a> {
    First(Lead<'a>),
    /// It ends with nothing if the first has no output to share, and the job must then run itself.
    Later(oneshot::Receiver<Reusable>),
}

pub struct Lead<'a> {
    flights: &'a Flights,
    route: Route,
    /// What the later ones get when this is dropped.
    pub output: Option<Reusable>,
}

impl Flights {
    pub fn join(&self, key: CacheKey, priority: Priority) -> Flight<'_> {
        match self.0.lock().unwrap().entry((key, priority)) {
            Entry::Occupied(mut later) => {
                let (sender, receiver) = oneshot::channel();
                later.get_mut().push(sender);
                Flight::Later(receiver)
            }
            Entry::Vacant(first) => {
                first.insert(Vec::new());
                Flight::First(Lead { flights: self, route: (key, priority), output: None })
            }
        }
    }
}

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        let later = self.flights.0.lock().unwrap().remove(&self.route).unwrap_or_default();
        if let Some(output) = &self.output {
            later.into_iter().for_each(|waiter| drop(waiter.send(output.clone())));
        }
    }
}
