//! The models that jobs are admitted for.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use moka::future::Cache;
use ortyard_shared::capability::tensor::Signature;
use ortyard_shared::capability::{InputCheck, InputCheckFactory};
use ortyard_shared::connection::Connection;
use ortyard_shared::manifest::{ModelInfo, ModelList, ModelRecord};
use ortyard_shared::model_store::{ModelStore, unknown_model};
use ortyard_shared::{Digest, Failure, Name};

use crate::State;

/// Changes are announced; this bounds the harm of a lost announcement.
const REMEMBER: Duration = Duration::from_secs(2);

pub struct Model {
    pub record: ModelRecord,
    pub capability: Name,
    pub input: InputCheck,
    /// Of a `tensor` model.
    pub signature: Option<Signature>,
}

pub struct Models {
    store: ModelStore,
    input_check: InputCheckFactory,
    /// By the number of changes so far, so that a read which a change overtakes serves no later job.
    recent: Cache<(u64, Name), Arc<Model>>,
    changes: AtomicU64,
    former: Cache<(Name, Digest), Option<Arc<Model>>>,
}

impl Models {
    pub fn new(farm: &Connection, input_check: InputCheckFactory) -> Self {
        let (recent, former) = (Cache::builder().time_to_live(REMEMBER), Cache::builder().time_to_live(REMEMBER));
        Self {
            store: ModelStore::new(farm),
            input_check,
            recent: recent.build(),
            changes: 0.into(),
            former: former.build(),
        }
    }

    pub async fn named(&self, name: &str) -> Result<Arc<Model>, Failure> {
        let key = (self.changes.load(Relaxed), name.parse().map_err(|_| unknown_model(name))?);
        if let Some(model) = self.recent.get(&key).await {
            return Ok(model);
        }
        Box::pin(self.recent.try_get_with_by_ref(&key, self.read(&key.1))).await.map_err(Arc::unwrap_or_clone)
    }

    async fn read(&self, name: &Name) -> Result<Arc<Model>, Failure> {
        self.open(self.store.record(name).await?.ok_or_else(|| unknown_model(name.as_str()))?).await
    }

    /// A version that the name of `model` had before, if it is still stored.
    pub async fn superseded(&self, model: &Model, wanted: &Digest) -> Result<Option<Arc<Model>>, Failure> {
        let Some((digest, revision)) = model.record.superseded.iter().find(|(digest, _)| digest == wanted) else {
            return Ok(None);
        };
        let read = async {
            let record = ModelRecord { digest: digest.clone(), revision: revision.clone(), ..model.record.clone() };
            if self.store.has_manifest(digest).await? { self.open(record).await.map(Some) } else { Ok(None) }
        };
        self.former.try_get_with((model.record.name.clone(), digest.clone()), read).await.map_err(Arc::unwrap_or_clone)
    }

    async fn open(&self, record: ModelRecord) -> Result<Arc<Model>, Failure> {
        let manifest = self.store.manifest(&record.digest).await?;
        Ok(Arc::new(Model {
            input: (self.input_check)(&manifest)?,
            signature: manifest.options().ok(),
            capability: manifest.capability,
            record,
        }))
    }

    pub async fn names(&self) -> Result<Vec<Name>, Failure> {
        Ok(self.store.records().await?.into_iter().map(|record| record.name).collect())
    }

    pub async fn list(&self) -> Result<ModelList, Failure> {
        let info = async |record: ModelRecord| {
            self.store.manifest(&record.digest).await.map(|manifest| ModelInfo::new(&record, &manifest))
        };
        Ok(ModelList { models: try_join_all(self.store.records().await?.into_iter().map(info)).await? })
    }
}

pub async fn follow_changes(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    // On the connection of requests, so that none that was sent after a change is read before it.
    let mut changes = state.front_door.nats.subscribe(state.farm.names.model_changes()).await?;
    Ok(async move {
        while changes.next().await.is_some() {
            state.models.changes.fetch_add(1, Relaxed);
            // A version that comes back may have had its lanes removed by another coordinator.
            state.lanes.forget_open();
        }
    })
}
