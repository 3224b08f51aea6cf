//! Models in NATS: names and manifests in a key-value bucket, files in an object store by hash.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, bail};
use async_nats::jetstream::kv::{self, CreateErrorKind};
use futures_util::TryStreamExt;
use tokio_util::io::InspectReader;

use crate::blobs::Bucket;
use crate::connection::Connection;
use crate::failure::quoted;
use crate::manifest::{Manifest, ModelRecord, check_format, is_contained};
use crate::{Code, Digest, Failure, Name};

#[derive(Clone)]
pub struct ModelStore {
    farm: Connection,
}

pub fn unknown_model(name: &str) -> Failure {
    let message =
        format!("no model is named {}; see `ortyard model list`, or add it with `ortyard model add`", quoted(name));
    Failure::new(Code::UnknownModel, message)
}

fn name_key(name: impl std::fmt::Display) -> String {
    format!("name.{name}")
}

fn manifest_key(digest: &Digest) -> String {
    format!("manifest.{}", digest.hex())
}

fn damaged(what: impl std::fmt::Display) -> Failure {
    Failure::new(Code::ModelFailed, format!("the stored model is damaged: {what}; add it again with --replace"))
}

impl ModelStore {
    pub fn new(farm: &Connection) -> Self {
        Self { farm: farm.clone() }
    }

    pub fn files(&self) -> Bucket {
        Bucket::new(&self.farm, self.farm.names.model_files_bucket())
    }

    fn stream(&self) -> String {
        format!("KV_{}", self.farm.names.models_bucket())
    }

    fn subject(&self, key: &str) -> String {
        format!("$KV.{}.{key}", self.farm.names.models_bucket())
    }

    /// Asks the stream's leader: a key-value `get` may be answered by a replica that is behind.
    async fn value(&self, key: &str) -> Result<Option<bytes::Bytes>, Failure> {
        let message = self.farm.last_message(&self.stream(), &self.subject(key)).await?;
        // A removed key leaves an empty marker.
        Ok(message.map(|message| message.payload).filter(|value| !value.is_empty()))
    }

    pub async fn record(&self, name: &Name) -> Result<Option<ModelRecord>, Failure> {
        let Some(json) = self.value(&name_key(name)).await? else { return Ok(None) };
        let record: ModelRecord = serde_json::from_slice(&json).map_err(damaged)?;
        check_format("the model", record.format)?;
        Ok(Some(record))
    }

    /// The manifest with this digest, verified against it.
    pub async fn manifest(&self, digest: &Digest) -> Result<Manifest, Failure> {
        let json = self.value(&manifest_key(digest)).await?.ok_or_else(|| damaged("its manifest is missing"))?;
        if Digest::of(&json) != *digest {
            return Err(damaged("its manifest does not match its digest"));
        }
        let manifest: Manifest = serde_json::from_slice(&json).map_err(damaged)?;
        check_format("the model", manifest.format)?;
        match manifest.files.keys().find(|path| !is_contained(path)) {
            Some(path) => Err(damaged(format_args!("its file {} is outside its folder", quoted(path)))),
            None => Ok(manifest),
        }
    }

    /// Every name that was ever used, in order. A removed one has no record.
    pub async fn names(&self) -> Result<Vec<Name>, Failure> {
        let list = async {
            let stream = self.farm.jetstream.get_stream_no_info(self.stream()).await?;
            let subjects: Vec<(String, usize)> =
                stream.info_with_subjects(self.subject(&name_key("*"))).await?.try_collect().await?;
            anyhow::Ok(subjects)
        };
        let subjects = list.await.map_err(|error| Failure::unavailable("list the models", error))?;
        let mut names: Vec<Name> =
            subjects.iter().filter_map(|(subject, _)| subject.rsplit('.').next()?.parse().ok()).collect();
        names.sort();
        Ok(names)
    }

    /// Stores a model's files, then its manifest, then its name, so that a name never points at
    /// a model that is not whole. `paths` says where each file is; `on_bytes` hears of progress.
    pub async fn add(
        &self,
        record: &ModelRecord,
        manifest: &Manifest,
        paths: &BTreeMap<String, PathBuf>,
        replace: bool,
        on_bytes: impl Fn(u64),
    ) -> anyhow::Result<()> {
        let bucket = self.bucket().await?;
        if !replace {
            self.check_name_is_free_for(record).await?;
        }
        let files = self.files();
        for (name, entry) in &manifest.files {
            if files.find(entry.digest.hex()).await?.is_some_and(|stored| stored.sha256 == entry.digest.hex()) {
                on_bytes(entry.size);
                continue;
            }
            let path = &paths[name];
            let file = tokio::fs::File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?;
            let reader = InspectReader::new(file, |read: &[u8]| on_bytes(read.len() as u64));
            if files.put(entry.digest.hex(), reader).await?.sha256 != entry.digest.hex() {
                bail!("{} changed while it was being stored; add the model again", path.display());
            }
        }
        bucket
            .put(manifest_key(&record.digest), manifest.encode().into())
            .await
            .context("cannot store the manifest")?;
        let (key, json) = (name_key(&record.name), serde_json::to_vec(record)?.into());
        if replace {
            bucket.put(key, json).await.context("cannot store the model's name")?;
        } else if let Err(error) = bucket.create(key, json).await {
            anyhow::ensure!(error.kind() == CreateErrorKind::AlreadyExists, "cannot store the model's name: {error}");
            self.check_name_is_free_for(record).await?;
        }
        self.tell_coordinators().await
    }

    /// Frees a name. The manifest and files stay, so jobs already admitted still run.
    pub async fn remove(&self, name: &Name) -> anyhow::Result<()> {
        let bucket = self.bucket().await?;
        self.record(name).await?.ok_or_else(|| unknown_model(name.as_str()))?;
        bucket.delete(name_key(name)).await.context("cannot remove the model's name")?;
        self.tell_coordinators().await
    }

    async fn check_name_is_free_for(&self, record: &ModelRecord) -> anyhow::Result<()> {
        match self.record(&record.name).await? {
            Some(taken) if taken.digest != record.digest => bail!(
                "the name `{}` is taken by another model (digest {}); use `model add` with --replace or --name",
                record.name,
                taken.digest.short()
            ),
            _ => Ok(()),
        }
    }

    async fn bucket(&self) -> anyhow::Result<kv::Store> {
        let bucket = self.farm.jetstream.get_key_value(self.farm.names.models_bucket()).await;
        bucket.context("this NATS server has no model store; start `ortyard up` or `ortyard coordinator` on it first")
    }

    async fn tell_coordinators(&self) -> anyhow::Result<()> {
        self.farm.tell(self.farm.names.model_changes(), "").await;
        self.farm.round_trip().await
    }
}
