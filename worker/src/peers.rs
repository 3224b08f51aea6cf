//! The other workers, as far as a job that has gone wrong here needs them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use ortyard_shared::advert::{Advert, WorkerState};
use ortyard_shared::client::Client;
use ortyard_shared::job::JobSpec;
use ortyard_shared::lane::Lane;
use ortyard_shared::limits::HEARTBEAT;
use ortyard_shared::{Digest, Failure, Name};

use crate::{State, adverts};

type Answer = Result<Arc<[Advert]>, Failure>;

/// Asked for only when needed: if each worker followed all adverts, their cost would grow with the square of the farm.
#[derive(Default)]
pub struct Peers(tokio::sync::Mutex<Option<(Instant, Answer)>>);

async fn list(state: &State, max_age: Duration) -> Answer {
    let (called, mut last) = (Instant::now(), state.peers.0.lock().await);
    if let Some((_, answer)) = last.as_ref().filter(|(asked, _)| {
        called.saturating_duration_since(*asked) < max_age.clamp(Duration::from_nanos(1), HEARTBEAT)
    }) {
        return answer.clone();
    }
    let answer = Client::from(state.farm.clone()).workers().await.map(Arc::from);
    last.insert((Instant::now(), answer)).1.clone()
}

/// Whether a worker other than this one, and than those in `tried`, pulls from the lane. None
/// that was up when the job was admitted is missed.
pub async fn any_other_serves(state: &State, lane: &Lane, job: &JobSpec, tried: &[&Name]) -> Result<bool, Failure> {
    let serves = |peer: &Advert| {
        peer.state == WorkerState::Ready && peer.fits(&lane.placement) && peer.rest_from(&lane.digest).is_none()
    };
    Ok(list(state, job.admitted_us.elapsed())
        .await?
        .iter()
        .any(|peer| peer.id != state.id && !tried.contains(&&peer.id) && serves(peer)))
}

pub async fn is_alive(state: &State, worker: &Name) -> Result<bool, Failure> {
    Ok(*worker == state.id || list(state, HEARTBEAT).await?.iter().any(|peer| peer.id == *worker))
}

pub async fn tell_of_success(state: &State, failed_on: &Name, model: &Digest) {
    state.farm.tell(state.farm.names.verdicts(failed_on), model.to_string()).await;
}

pub async fn follow_verdicts(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let mut verdicts = state.farm.nats.subscribe(state.farm.names.verdicts(&state.id)).await?;
    Ok(async move {
        while let Some(verdict) = verdicts.next().await {
            let digest = String::from_utf8_lossy(&verdict.payload).parse().ok();
            if let Some(model) = digest.and_then(|digest| state.models.find(&digest))
                && model.health().job_succeeded_elsewhere(Instant::now())
            {
                tracing::warn!(model = %model.name, "not pulling a model for a while: its jobs fail here and succeed elsewhere");
                adverts::advertise(&state).await;
                // A new runner may do better. If jobs keep this one, the next rest tries again.
                let state = state.clone();
                tokio::spawn(async move { state.models.unload(&model, "its jobs fail here").await });
            }
        }
    })
}
