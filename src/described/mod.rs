//! A model on its way from a source into a farm.

mod precision;

use anyhow::Context;
use ortyard_provision::progress::bytes_bar;
use ortyard_provision::{Home, source};
use ortyard_runner::describe::{Paths, Wishes, describe};
use ortyard_shared::Name;
use ortyard_shared::client::Client;
use ortyard_shared::manifest::{Manifest, ModelInfo, ModelRecord, STORED_FORMAT};
use ortyard_shared::model_store::ModelStore;
use precision::to_int8;
use tempfile::TempDir;

use crate::flags::{Global, ModelFlags};

/// A model whose files are on this machine, hashed and understood.
pub struct Described {
    record: ModelRecord,
    manifest: Manifest,
    paths: Paths,
    /// It holds the files that were made for it.
    _scratch: Option<TempDir>,
}

impl Described {
    pub async fn read(given: &str, name: Option<Name>, wishes: Wishes) -> anyhow::Result<Self> {
        let given = given.to_owned();
        let read = move || {
            let source = source::open(&Home::from_environment()?, &given)?;
            let name = name
                .or(source.default_name)
                .with_context(|| format!("no name can be made of `{given}`; give --name"))?;
            let (manifest, paths) = describe(&*source.files, &wishes)?;
            let digest = manifest.digest();
            let revision = source.commit.clone().unwrap_or_else(|| digest.short().to_owned());
            let record = ModelRecord {
                format: STORED_FORMAT,
                name,
                digest,
                revision,
                source: source.commit.map(|_| given),
                superseded: Vec::new(),
            };
            Ok(Self { record, manifest, paths, _scratch: None })
        };
        tokio::task::spawn_blocking(read).await?
    }

    pub async fn in_precision(self, flags: &ModelFlags, global: &Global) -> anyhow::Result<Self> {
        if flags.precision.is_none() {
            return Ok(self);
        }
        let scratch = tempfile::Builder::new().prefix("ortyard-").tempdir()?;
        let (manifest, paths) = to_int8((self.manifest, self.paths), scratch.path(), global.sources()).await?;
        let digest = manifest.digest();
        let revision = if self.record.source.is_some() { self.record.revision } else { digest.short().to_owned() };
        Ok(Self { record: ModelRecord { digest, revision, ..self.record }, manifest, paths, _scratch: Some(scratch) })
    }

    pub fn info(&self) -> ModelInfo {
        ModelInfo::new(&self.record, &self.manifest)
    }

    pub async fn store(&self, client: &Client, replace: bool) -> anyhow::Result<ModelInfo> {
        let bar = bytes_bar(format!("storing {}", self.record.name), self.manifest.size());
        ModelStore::new(client.connection())
            .add(&self.record, &self.manifest, &self.paths, replace, |bytes| bar.inc(bytes))
            .await?;
        Ok(self.info())
    }
}
