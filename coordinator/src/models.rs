//! The models that jobs are admitted for.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use moka::future::Cache;
use ortyard_shared::capability::{InputCheck, InputCheckFactory};
use ortyard_shared::connection::Connection;
use ortyard_shared::manifest::{ModelInfo, ModelList, ModelRecord};
use ortyard_shared::model_store::{ModelStore, unknown_model};
use ortyard_shared::{Failure, Name};

use crate::State;

/// Changes are announced; this bounds the harm of a lost announcement.
const REMEMBER: Duration = Duration::from_secs(2);

pub struct Model {
    pub record: ModelRecord,
    pub capability: Name,
    pub check: InputCheck,
}

pub struct Models {
    store: ModelStore,
    input_check: InputCheckFactory,
    recent: Cache<Name, Arc<Model>>,
}

impl Models {
    pub fn new(farm: &Connection, input_check: InputCheckFactory) -> Self {
        Self { store: ModelStore::new(farm), input_check, recent: Cache::builder().time_to_live(REMEMBER).build() }
    }

    pub async fn named(&self, name: &str) -> Result<Arc<Model>, Failure> {
        let name: Name = name.parse().map_err(|_| unknown_model(name))?;
        if let Some(model) = self.recent.get(&name).await {
            return Ok(model);
        }
        Box::pin(self.recent.try_get_with_by_ref(&name, self.read(&name))).await.map_err(Arc::unwrap_or_clone)
    }

    async fn read(&self, name: &Name) -> Result<Arc<Model>, Failure> {
        let record = self.store.record(name).await?.ok_or_else(|| unknown_model(name.as_str()))?;
        let manifest = self.store.manifest(&record.digest).await?;
        Ok(Arc::new(Model { check: (self.input_check)(&manifest)?, capability: manifest.capability, record }))
    }

    pub async fn list(&self) -> Result<ModelList, Failure> {
        let info = async |name: Name| match self.store.record(&name).await? {
            Some(record) => Ok(Some(ModelInfo::new(&record, &self.store.manifest(&record.digest).await?))),
            None => Ok::<_, Failure>(None),
        };
        Ok(ModelList {
            models: try_join_all(self.store.names().await?.into_iter().map(info))
                .await?
                .into_iter()
                .flatten()
                .collect(),
        })
    }
}

pub async fn follow_changes(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let mut changes = state.farm.nats.subscribe(state.farm.names.model_changes()).await?;
    Ok(async move {
        while changes.next().await.is_some() {
            state.models.recent.invalidate_all();
        }
    })
}
