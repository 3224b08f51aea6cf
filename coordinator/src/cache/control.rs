//! `cache.stats` and `cache.clear`. Every coordinator answers them, because each has its own counts.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::StreamExt;
use ortyard_shared::Failure;
use ortyard_shared::cache::CacheStats;
use ortyard_shared::caller::{Caller, json};

use crate::State;

pub async fn serve(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let mut requests = state.front_door.nats.subscribe(state.farm.names.request("cache.*")).await?;
    Ok(async move {
        while let Some(request) = requests.next().await {
            let Some(reply) = request.reply.filter(|reply| state.farm.names.is_safe_reply(reply)) else { continue };
            let caller = Caller::new(&state.farm.nats, Some(reply));
            match answer(&state, request.subject.rsplit('.').next()).await {
                Ok(stats) => caller.answer(json(&stats)).await,
                Err(failure) => caller.refuse(failure).await,
            }
        }
    })
}

async fn answer(state @ State { cache, .. }: &State, verb: Option<&str>) -> Result<CacheStats, Failure> {
    match (verb, &cache.backend) {
        (Some("clear"), Some(backend)) => {
            cache.claims.clear();
            if !backend.clear().await {
                return Err(Failure::unavailable("clear the cache", "its bucket does not answer"));
            }
        }
        (Some("clear" | "stats"), _) => {}
        _ => return Err(Failure::invalid("that is not a request: use cache.stats or cache.clear")),
    }
    Ok(stats(state).await)
}

pub async fn stats(State { cache, id, .. }: &State) -> CacheStats {
    let (entries, bytes) = match &cache.backend {
        Some(backend) => backend.usage().await,
        None => (0, 0),
    };
    let [hits, misses, joined] = [&cache.hits, &cache.misses, &cache.joined].map(|count| count.load(Relaxed));
    let (backend, max_bytes) = (cache.settings.backend, cache.settings.max_bytes);
    CacheStats { coordinator: id.clone(), backend, entries, bytes, max_bytes, hits, misses, joined }
}
