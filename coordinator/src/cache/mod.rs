//! Answers a job with the output of an identical one, finished or still on its way.

mod bucket;
pub mod control;
mod flights;
mod memory;

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use ortyard_shared::cache::{CacheBackend, CacheKey, Reusable};
use ortyard_shared::clock::Timestamp;
use ortyard_shared::connection::Connection;
use ortyard_shared::job::JobSpec;
use ortyard_shared::job_store::Twin;
use ortyard_shared::lane::{Lane, Priority};
use ortyard_shared::{Digest, JobId};
use serde::{Deserialize, Serialize};

pub use flights::Flight;

use crate::State;

/// A job is entered before it is stored, so only after this does its absence mean that it is gone.
const STORED_WITHIN: Duration = Duration::from_secs(5);
/// More than a coordinator admits while it waits for one answer from a back end.
const RECENT_CLAIMS: usize = 16_384;

#[derive(Clone, Copy)]
pub struct CacheSettings {
    pub backend: CacheBackend,
    pub max_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Entry {
    Output(Reusable),
    /// The results of submitted jobs do not pass through a coordinator. One is read when it is wanted.
    Job(Claim),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    id: JobId,
    priority: Priority,
    admitted: Timestamp,
}

/// Nothing here can fail: a back end that is broken has no entries.
trait Backend: Send + Sync {
    fn get(&self, key: CacheKey) -> BoxFuture<'_, Option<Entry>>;
    fn put(&self, key: CacheKey, entry: Entry) -> BoxFuture<'_, ()>;
    /// False if entries may be left.
    fn clear(&self) -> BoxFuture<'_, bool>;
    /// Entries and bytes.
    fn usage(&self) -> BoxFuture<'_, (u64, u64)>;
}

pub struct Cache {
    settings: CacheSettings,
    backend: Option<Box<dyn Backend>>,
    pub flights: flights::Flights,
    /// Makes one of several submits that miss together the first, which a back end cannot.
    claims: quick_cache::sync::Cache<CacheKey, Claim>,
    random_models: Mutex<HashSet<Digest>>,
    hits: AtomicU64,
    misses: AtomicU64,
    joined: AtomicU64,
}

pub enum Found {
    Output(Reusable),
    /// An identical submitted job that has no result yet.
    Unfinished(Claim),
    /// One that has ended with nothing to reuse.
    Spoilt(JobId),
    Nothing,
}

impl Cache {
    pub async fn open(farm: &Connection, settings: CacheSettings) -> Self {
        let backend: Option<Box<dyn Backend>> = match settings.backend {
            CacheBackend::Memory => Some(Box::new(memory::Memory::new(settings.max_bytes))),
            CacheBackend::Nats => Some(Box::new(bucket::Bucket::open(farm, settings.max_bytes).await)),
            CacheBackend::Off => None,
        };
        let [hits, misses, joined] = Default::default();
        let (flights, claims) = (Default::default(), quick_cache::sync::Cache::new(RECENT_CLAIMS));
        Self { settings, backend, flights, claims, random_models: Mutex::default(), hits, misses, joined }
    }

    pub fn is_for(&self, model: &Digest) -> bool {
        self.backend.is_some() && !self.random_models.lock().unwrap().contains(model)
    }

    /// Identical jobs of this model then no longer wait for each other in vain.
    pub fn note_random(&self, model: &Digest) {
        self.random_models.lock().unwrap().insert(model.clone());
    }

    pub async fn find(&self, state: &State, key: CacheKey) -> Found {
        let Some(backend) = &self.backend else { return Found::Nothing };
        let found = match backend.get(key).await {
            Some(Entry::Output(output)) => Found::Output(output),
            Some(Entry::Job(claim)) => Box::pin(self.follow_up(state, key, claim)).await,
            None => Found::Nothing,
        };
        if matches!(found, Found::Output(_)) { &self.hits } else { &self.misses }.fetch_add(1, Relaxed);
        found
    }

    async fn follow_up(&self, state: &State, key: CacheKey, claim: Claim) -> Found {
        match state.jobs.twin(&claim.id, key).await {
            Ok(Twin::Answered(output)) => {
                self.keep(key, output.clone()).await;
                Found::Output(output)
            }
            Ok(Twin::NoResult)
                if claim.admitted.elapsed() < STORED_WITHIN || state.jobs.is_stored(&claim.id).await == Ok(true) =>
            {
                Found::Unfinished(claim)
            }
            _ => Found::Spoilt(claim.id),
        }
    }

    pub async fn keep(&self, key: CacheKey, output: Reusable) {
        if let Some(backend) = &self.backend {
            backend.put(key, Entry::Output(output)).await;
        }
    }

    /// Returns the job whose result this one should wait for, or else makes it that job for later ones.
    /// Only a job of the same lane is waited for, because that one is sure to be served first.
    pub async fn first_of(&self, key: CacheKey, found: &Found, lane: &Lane, job: &JobSpec) -> Option<JobId> {
        let own = Claim { id: job.id.clone(), priority: lane.priority, admitted: job.admitted_us };
        let rival = match found {
            Found::Unfinished(claim) => Some(claim.clone()),
            Found::Spoilt(id) => self.claims.get(&key).filter(|claim| claim.id != *id),
            _ => self.claims.get(&key).filter(|claim| claim.admitted.elapsed() < STORED_WITHIN),
        };
        if let Some(first) = rival.filter(|rival| rival.priority == own.priority) {
            self.count_joined();
            return Some(first.id).filter(|first| *first != own.id);
        }
        self.claims.insert(key, own.clone());
        self.backend.as_ref()?.put(key, Entry::Job(own)).await;
        None
    }

    pub fn count_joined(&self) {
        self.joined.fetch_add(1, Relaxed);
    }
}

impl Entry {
    fn output(&self) -> Option<&Bytes> {
        if let Self::Output(output) = self { Some(&output.json) } else { None }
    }
}
