//! Waiting for a farm to come to some state.

use futures_util::StreamExt;
use ortyard_shared::advert::Advert;
use ortyard_shared::operator::Order;

use super::*;

impl Farm {
    /// Asks again at each advert or announcement, and each time that the sweeper looks at the results.
    pub async fn until(&self, holds: impl AsyncFn() -> bool) {
        soon(async {
            while !holds().await {
                let subjects = ["ortyard.farm.>", "$JS.API.STREAM.INFO.ortyard-results"];
                let signs = futures_util::future::try_join_all(subjects.map(|subject| self.nats().subscribe(subject)));
                futures_util::stream::select_all(signs.await.unwrap()).next().await;
            }
        })
        .await
    }

    /// Asks again and again, until `find` finds what it looks for among the workers.
    pub async fn until_workers<T>(&self, find: impl Fn(&[Advert]) -> Option<T>) -> T {
        soon(async {
            loop {
                if let Some(found) = self.client.workers().await.ok().and_then(|workers| find(&workers)) {
                    return found;
                }
                let mut adverts = self.nats().subscribe("ortyard.farm.adverts").await.unwrap();
                // The next heartbeat may come after a short job has ended.
                let _ = tokio::time::timeout(Duration::from_millis(50), adverts.next()).await;
            }
        })
        .await
    }

    /// As they say themselves just now. The coordinator's list has older adverts of those that are slow to answer it.
    pub async fn inspected(&self) -> Vec<Advert> {
        let inspect = async |worker: Advert| self.client.order(&worker.id, &Order::Inspect).await.unwrap().advert;
        futures_util::future::join_all(self.client.workers().await.unwrap().into_iter().map(inspect)).await
    }

    pub async fn advert(&self, worker: &Daemon) -> Advert {
        self.until_workers(|workers| workers.iter().find(|advert| advert.pid == worker.pid).cloned()).await
    }

    /// The pids of a worker and of its runner that is in the middle of a job.
    pub async fn busy_runner(&self, other_than: &[u32]) -> (u32, u32) {
        self.until_workers(|workers| {
            let mut runners =
                workers.iter().flat_map(|worker| worker.runners.iter().map(move |runner| (worker.pid, runner)));
            runners
                .find(|(_, runner)| runner.busy_slots > 0 && !other_than.contains(&runner.pid))
                .map(|(pid, runner)| (pid, runner.pid))
        })
        .await
    }

    /// Submits an endless job to `slow`, kills its runner until it is given up, and returns its result.
    pub async fn kill_every_try(&self) -> Value {
        let (id, mut killed) = (self.submit("slow", &graphs::endless()).await, Vec::new());
        for _ in 0..=ortyard_shared::limits::MAX_CRASHES {
            killed.push(self.busy_runner(&killed).await.1);
            signal(*killed.last().unwrap(), Signal::KILL);
        }
        self.wait(&id).await
    }

    pub async fn until_running(&self, id: &str) {
        let state =
            async || self.ask(&format!("job.wait.{id}"), &[("Ortyard-Wait", "50ms")], &json!({})).await["state"].take();
        soon(async { while state().await == "queued" {} }).await
    }

    pub async fn until_queues_are_empty(&self) {
        self.until(async || self.client.status().await.is_ok_and(|status| status.queues.is_empty())).await
    }
}
