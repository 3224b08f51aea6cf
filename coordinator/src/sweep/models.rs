//! Removes the versions of models that no name and no job refers to, with their lanes and files.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use ortyard_shared::lane::Way;
use ortyard_shared::model_store::ModelStore;
use ortyard_shared::{Digest, Failure};

use super::objects::remove_half_written;
use crate::State;
use crate::scan::stored_at;

/// Since when each version has been seen unused.
#[derive(Default)]
pub struct Unused(HashMap<Digest, Instant>);

impl Unused {
    pub async fn remove(&mut self, state: &State) -> Result<(), Failure> {
        let (store, grace, names) = (ModelStore::new(&state.farm), state.sweeper.grace(), &state.farm.names);
        let revision = store.revision().await?;
        let mut used: HashSet<Digest> = store.records().await?.into_iter().map(|record| record.digest).collect();
        used.extend(state.runs.table.handed_over().iter().map(|lane| lane.digest.clone()));
        let mut lanes = state.lanes.all(Way::Run).await?;
        lanes.extend(state.lanes.all(Way::Submit).await?);
        for (lane, info) in &lanes {
            let is_active = info.delivered.last_active.is_some_and(|time| stored_at(time).elapsed() < grace);
            used.extend((is_active || info.num_pending > 0 || info.num_ack_pending > 0).then(|| lane.digest.clone()));
        }
        let (mut kept, mut unused) = (Vec::new(), HashMap::new());
        for version in store.versions().await? {
            let has_jobs =
                async || state.farm.last_message(&names.queue_stream(Way::Submit), &names.jobs_of(&version)).await;
            if !used.contains(&version) && has_jobs().await?.is_none() {
                unused.insert(version.clone(), self.0.get(&version).copied().unwrap_or_else(Instant::now));
            }
            if unused.get(&version).is_none_or(|since| since.elapsed() < grace) {
                kept.push(version);
                continue;
            }
            // A `model add` since the names were read may have named it again.
            if store.revision().await? != revision {
                return Ok(());
            }
            for (_, info) in lanes.iter().filter(|(lane, _)| lane.digest == version) {
                state.lanes.close(info).await?;
            }
            store.forget(&version, revision).await?;
            tracing::info!(digest = version.short(), "removed a version of a model that nothing refers to");
        }
        self.0 = unused;
        remove_files(state, &store, &kept, revision).await
    }
}

async fn remove_files(state: &State, store: &ModelStore, kept: &[Digest], revision: u64) -> Result<(), Failure> {
    let (files, mut needed) = (store.files(), HashSet::new());
    for version in kept {
        needed.extend(store.manifest(version).await?.files.into_values().map(|file| file.digest.hex().to_owned()));
    }
    for file in files.list().await? {
        if !needed.contains(&file.name) && store.revision().await? == revision {
            files.delete_if_older(&file.name, state.sweeper.grace()).await?;
        }
    }
    remove_half_written(state, &files).await
}
