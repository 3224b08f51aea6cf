//! The workers that have advertised lately. No job is lost or stuck for this being wrong.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use ortyard_shared::advert::{Advert, Rest, WorkerState};
use ortyard_shared::connection::Connection;
use ortyard_shared::lane::{Lane, Placement};
use ortyard_shared::limits::ADVERT_LIFE;
use ortyard_shared::{Code, Failure, Name};
use tokio::sync::watch;

use crate::State;

const ROLL_CALL_WAIT: Duration = Duration::from_millis(250);
/// Requests this close together share a roll call.
const ROLL_CALL_GAP: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Heard(BTreeMap<Name, (Instant, Advert)>);

impl Heard {
    fn live(&self) -> impl Iterator<Item = &(Instant, Advert)> {
        self.0.values().filter(|(heard, _)| heard.elapsed() < ADVERT_LIFE)
    }

    fn serving(&self, placement: &Placement) -> impl Iterator<Item = &Advert> {
        self.live()
            .map(|(_, advert)| advert)
            .filter(|advert| advert.state != WorkerState::Drained && advert.fits(placement))
    }

    fn any_ready(&self, placement: &Placement) -> bool {
        self.serving(placement).any(|advert| advert.state == WorkerState::Ready)
    }
}

pub struct Workers {
    farm: Connection,
    heard: watch::Sender<Heard>,
    last_roll_call: Mutex<Option<Instant>>,
}

pub fn no_worker(Placement { flavour, pool }: &Placement) -> Failure {
    let pool = pool.as_ref().map(|pool| format!(" in the pool `{pool}`")).unwrap_or_default();
    let message = format!(
        "no worker of the flavour `{flavour}`{pool} is up; start `ortyard worker`, or use `submit`, which waits for one"
    );
    Failure::new(Code::NoWorker, message)
}

impl Workers {
    pub fn new(farm: &Connection) -> Self {
        Self { farm: farm.clone(), heard: watch::Sender::default(), last_roll_call: Mutex::default() }
    }

    /// Asks every worker for an advert, and waits a moment for `enough` of them.
    async fn roll_call(&self, enough: impl Fn(&Heard, Instant) -> bool) {
        let (called, is_new) = {
            let mut last = self.last_roll_call.lock().unwrap();
            let recent = last.filter(|called| called.elapsed() < ROLL_CALL_GAP);
            (*last.insert(recent.unwrap_or_else(Instant::now)), recent.is_none())
        };
        if is_new {
            self.farm.tell(self.farm.names.roll_call(), "").await;
        }
        let mut heard = self.heard.subscribe();
        let _ = tokio::time::timeout(ROLL_CALL_WAIT, heard.wait_for(|heard| enough(heard, called))).await;
    }

    pub async fn list(&self) -> Vec<Advert> {
        self.roll_call(|heard, called| heard.live().map(|(at, _)| *at).min().is_some_and(|oldest| oldest >= called))
            .await;
        self.last_heard()
    }

    pub fn last_heard(&self) -> Vec<Advert> {
        self.heard.borrow().live().map(|(_, advert)| advert.clone()).collect()
    }

    pub async fn require(&self, placement: &Placement) -> Result<(), Failure> {
        if !self.heard.borrow().any_ready(placement) {
            Box::pin(self.roll_call(|heard, _| heard.any_ready(placement))).await;
            if !self.heard.borrow().any_ready(placement) {
                return Err(no_worker(placement));
            }
        }
        Ok(())
    }

    /// Counts draining workers, which may still be running a job of this placement.
    pub fn any_serving(&self, placement: &Placement) -> bool {
        self.heard.borrow().serving(placement).next().is_some()
    }

    pub fn serves_alone(&self, worker: &Name, placement: &Placement) -> bool {
        self.heard.borrow().serving(placement).map(|advert| &advert.id).eq([worker])
    }

    pub fn any_ready(&self, placement: &Placement) -> bool {
        self.heard.borrow().any_ready(placement)
    }

    /// Why no worker pulls from this lane, if all that could have stopped.
    pub fn why_all_rest(&self, lane: &Lane) -> Option<Failure> {
        let heard = self.heard.borrow();
        let rests: Option<Vec<_>> =
            heard.serving(&lane.placement).map(|advert| advert.rest_from(&lane.digest)).collect();
        let Rest { code, reason, .. } = rests?.into_iter().next()?;
        Some(Failure::new(*code, format!("every worker has stopped pulling this model for now: {reason}")))
    }

    pub fn is_alive(&self, worker: &Name) -> bool {
        self.heard.borrow().live().any(|(_, advert)| advert.id == *worker)
    }
}

pub async fn follow_adverts(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let mut adverts = state.farm.nats.subscribe(state.farm.names.adverts()).await?;
    state.farm.tell(state.farm.names.roll_call(), "").await;
    Ok(async move {
        while let Some(message) = adverts.next().await {
            let Ok(advert) = serde_json::from_slice::<Advert>(&message.payload) else {
                tracing::warn!("ignored an advert that cannot be read");
                continue;
            };
            state.workers.heard.send_modify(|Heard(heard)| {
                let (id, now_is) = (advert.id.clone(), advert.state);
                if now_is == WorkerState::Stopped {
                    heard.remove(&id);
                } else if heard.insert(id, (Instant::now(), advert)).is_none_or(|(_, before)| before.state != now_is) {
                    heard.retain(|_, (at, _)| at.elapsed() < ADVERT_LIFE);
                    state.lanes.survey_soon();
                }
            });
        }
    })
}
