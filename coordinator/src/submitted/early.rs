//! Listens for a new job's result before its `job.wait` comes, which then need not read the store.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_nats::Subscriber;
use ortyard_shared::job_store::{JobStore, RESULT_TOKEN};
use ortyard_shared::{JobId, QuickMap};

/// With fewer waiting, their reads cost little, and a `job.wait` may well not follow.
const MANY_WAITERS: usize = 16;
const KEPT_FOR: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct EarlyWatches {
    waiters: AtomicUsize,
    watches: Arc<Mutex<QuickMap<JobId, Subscriber>>>,
}

pub struct Waiter<'a>(&'a AtomicUsize);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl EarlyWatches {
    pub fn count_waiter(&self) -> Waiter<'_> {
        self.waiters.fetch_add(1, Relaxed);
        Waiter(&self.waiters)
    }

    /// Call it before the job is stored.
    pub async fn begin(&self, jobs: &JobStore, id: &JobId) -> Option<Subscriber> {
        if self.waiters.load(Relaxed) < MANY_WAITERS { None } else { jobs.watch(id, RESULT_TOKEN).await.ok() }
    }

    /// For a job that was not stored before its `watch` began.
    pub fn keep(&self, id: JobId, watch: Subscriber) {
        let watches = self.watches.clone();
        watches.lock().unwrap().insert(id.clone(), watch);
        tokio::spawn(async move {
            tokio::time::sleep(KEPT_FOR).await;
            watches.lock().unwrap().remove(&id);
        });
    }

    pub fn take(&self, id: &JobId) -> Option<Subscriber> {
        self.watches.lock().unwrap().remove(id)
    }
}
