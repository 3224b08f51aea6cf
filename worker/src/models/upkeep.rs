//! Keeps the preloaded models loaded, and unloads those that are idle or have been replaced.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use ortyard_shared::clock::heartbeats;
use ortyard_shared::model_store::unknown_model;
use ortyard_shared::{Digest, Failure, Name};

use super::{Model, Models, is_in_use};
use crate::State;

/// How often a name is read again, in case its change was not heard of.
const NAMES_TRUSTED: Duration = Duration::from_secs(30);
/// A replaced version may still have a backlog, with gaps between its jobs.
const REPLACED_IDLE: Duration = Duration::from_secs(2);

/// A model that is not loaded is remembered for longer than it can rest, or wait for its turn.
const REMEMBERED_FOR: Duration = Duration::from_secs(300);

pub async fn keep_up(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let mut changes = state.farm.nats.subscribe(state.farm.names.model_changes()).await?;
    let (mut preloaded, mut read) = (state.models.read_preloaded(&[]).await, Instant::now());
    state.models.preload(&preloaded).await;
    let mut tick = heartbeats();
    Ok(async move {
        loop {
            let has_changed = tokio::select! { Some(_) = changes.next() => true, _ = tick.tick() => false };
            if has_changed || read.elapsed() > NAMES_TRUSTED {
                (preloaded, read) = (state.models.read_preloaded(&preloaded).await, Instant::now());
            }
            if !state.mode.is_draining() {
                state.mode.unless_draining(state.models.preload(&preloaded)).await;
            }
            for (model, why) in state.models.unwanted() {
                // It fails only if jobs have come meanwhile.
                let _ = state.models.unload(&model, why).await;
            }
        }
    })
}

impl Models {
    /// What each name of `--preload` points at. One that cannot be read keeps what it had `before`.
    async fn read_preloaded(&self, before: &[(Name, Digest)]) -> Vec<(Name, Digest)> {
        let (names, mut versions) = (self.settings.lock().unwrap().preload.clone(), Vec::new());
        for name in names {
            match self.version_of(&name).await {
                Ok(digest) => versions.push((name, digest)),
                Err(failure) => {
                    tracing::warn!(%failure, "cannot preload a model yet");
                    versions.extend(before.iter().find(|(known, _)| *known == name && failure.retryable).cloned());
                }
            }
        }
        *self.pinned.lock().unwrap() = versions.iter().map(|(_, digest)| digest.clone()).collect();
        versions
    }

    pub async fn version_of(&self, name: &Name) -> Result<Digest, Failure> {
        Ok(self.store.record(name).await?.ok_or_else(|| unknown_model(name.as_str()))?.digest)
    }

    async fn preload(&self, versions: &[(Name, Digest)]) {
        for (name, digest) in versions {
            let model = self.model(name, digest);
            if model.live_runner().is_none() && model.health().may_preload(Instant::now()) {
                // A failure is logged where it happens.
                let _ = self.ensure_loaded(&model).await;
            }
        }
    }

    fn unwanted(&self) -> Vec<(Arc<Model>, &'static str)> {
        let (unload_after, now) = (self.settings.lock().unwrap().unload_after, Instant::now());
        let (mut known, pinned) = (self.known.lock().unwrap(), self.pinned.lock().unwrap());
        known.values().filter(|model| is_in_use(model)).for_each(|model| model.presence().last_used = now);
        let idle = |model: &Model| now - model.presence().last_used;

        known.retain(|_, model| model.live_runner().is_some() || idle(model) < REMEMBERED_FOR);
        let loaded: Vec<&Arc<Model>> = known.values().filter(|model| model.live_runner().is_some()).collect();
        let in_use: HashSet<&Name> =
            loaded.iter().filter(|model| idle(model) < REPLACED_IDLE).map(|model| &model.name).collect();
        let why = |model: &Model| match idle(model) {
            _ if pinned.contains(&model.digest) => None,
            idle if idle > unload_after => Some("idle"),
            idle if idle >= REPLACED_IDLE && in_use.contains(&model.name) => Some("replaced"),
            _ => None,
        };
        loaded.iter().filter_map(|model| Some(((*model).clone(), why(model)?))).collect()
    }
}
