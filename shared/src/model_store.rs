//! Models in NATS: names and manifests in a key-value bucket, files in an object store by hash.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, bail};
use async_nats::jetstream::kv::{self, CreateErrorKind};
use futures_util::future::try_join_all;
use tokio_util::io::InspectReader;

use crate::blobs::Bucket;
use crate::connection::Connection;
use crate::failure::quoted;
use crate::manifest::{Manifest, ModelRecord, check_format, is_contained};
use crate::{Code, Digest, Failure, Name};

const MOST_SUPERSEDED: usize = 32;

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

    pub async fn has_manifest(&self, digest: &Digest) -> Result<bool, Failure> {
        Ok(self.value(&manifest_key(digest)).await?.is_some())
    }

    /// Every name in use, in order.
    pub async fn records(&self) -> Result<Vec<ModelRecord>, Failure> {
        let names: Vec<Name> = self.keys("name.*").await?;
        Ok(try_join_all(names.iter().map(|name| self.record(name))).await?.into_iter().flatten().collect())
    }

    /// The digest of every stored manifest, named or not.
    pub async fn versions(&self) -> Result<Vec<Digest>, Failure> {
        self.keys("manifest.*").await
    }

    async fn keys<K: FromStr + Ord>(&self, pattern: &str) -> Result<Vec<K>, Failure> {
        let subjects = self.farm.subjects(&self.stream(), &self.subject(pattern)).await?;
        let mut keys: Vec<K> = subjects.iter().filter_map(|subject| subject.rsplit('.').next()?.parse().ok()).collect();
        keys.sort();
        Ok(keys)
    }

    /// Changes with every write to a name or a manifest.
    pub async fn revision(&self) -> Result<u64, Failure> {
        Ok(self.farm.stream_state(&self.stream()).await?.last_sequence)
    }

    /// Removes a manifest, unless it was stored after `revision`.
    pub async fn forget(&self, digest: &Digest, revision: u64) -> Result<(), Failure> {
        self.farm.purge(&self.stream(), &self.subject(&manifest_key(digest)), revision).await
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
        self.farm.unless_denied(|_| true, self.store(record, manifest, paths, replace, on_bytes)).await
    }

    async fn store(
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
        self.put_version(manifest, paths, on_bytes).await?;
        let key = name_key(&record.name);
        if replace {
            let earlier =
                self.record(&record.name).await.or_else(|fault| if fault.retryable { Err(fault) } else { Ok(None) })?;
            let earlier =
                earlier.into_iter().flat_map(|old| [(old.digest, old.revision)].into_iter().chain(old.superseded));
            let superseded = earlier.filter(|(digest, _)| *digest != record.digest).take(MOST_SUPERSEDED).collect();
            let json = serde_json::to_vec(&ModelRecord { superseded, ..record.clone() })?;
            bucket.put(key, json.into()).await.context("cannot store the model's name")?;
        } else if let Err(error) = bucket.create(key, serde_json::to_vec(record)?.into()).await {
            anyhow::ensure!(error.kind() == CreateErrorKind::AlreadyExists, "cannot store the model's name: {error}");
            self.check_name_is_free_for(record).await?;
        }
        // Until the name was there, a sweep could take any of it for waste.
        self.put_version(manifest, paths, |_| {}).await?;
        self.announce_change().await
    }

    async fn put_version(
        &self,
        manifest: &Manifest,
        paths: &BTreeMap<String, PathBuf>,
        on_bytes: impl Fn(u64),
    ) -> anyhow::Result<()> {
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
        let (bucket, key) = (self.bucket().await?, manifest_key(&manifest.digest()));
        bucket.put(key, manifest.encode().into()).await.map(drop).context("cannot store the manifest")
    }

    /// Frees a name. The manifest and files stay for as long as a job refers to them.
    pub async fn remove(&self, name: &Name) -> anyhow::Result<()> {
        let remove = async {
            let bucket = self.bucket().await?;
            self.record(name).await?.ok_or_else(|| unknown_model(name.as_str()))?;
            bucket.delete(name_key(name)).await.context("cannot remove the model's name")?;
            self.announce_change().await
        };
        self.farm.unless_denied(|_| true, remove).await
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

    async fn announce_change(&self) -> anyhow::Result<()> {
        self.farm.tell(self.farm.names.model_changes(), "").await;
        self.farm.round_trip().await
    }
}
