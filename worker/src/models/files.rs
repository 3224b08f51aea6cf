//! A worker's copies of models, fetched from NATS and kept by digest.

use std::path::Path;

use anyhow::Context;
use ortyard_provision::staging::Staging;
use ortyard_shared::manifest::Manifest;
use ortyard_shared::model_store::ModelStore;
use ortyard_shared::{Code, Digest, Failure};
use tokio::task::spawn_blocking;

/// A model's folder, which no other process changes meanwhile.
pub struct Locked<'a> {
    staging: Staging,
    folder: &'a Path,
    manifest: &'a Manifest,
}

fn blame(error: anyhow::Error) -> Failure {
    match error.downcast::<Failure>() {
        Ok(missing) if !missing.retryable => {
            Failure::new(Code::ModelFailed, format!("the stored model is damaged: {missing}; add it again"))
        }
        Ok(fault) => fault,
        Err(error) => Failure::unavailable("keep a copy of the model", format!("{error:#}")),
    }
}

impl<'a> Locked<'a> {
    pub async fn of(folder: &'a Path, manifest: &'a Manifest) -> Result<Self, Failure> {
        let target = folder.to_owned();
        let staging = async { spawn_blocking(move || Staging::begin(&target)).await? };
        Ok(Self { staging: staging.await.map_err(blame)?, folder, manifest })
    }

    /// Hashes the copy, so that a damaged disk cannot change a model's answers. A good one needs no lock.
    #[tracing::instrument(level = "debug", name = "fetch", skip_all)]
    pub async fn verify(self) -> Result<(), Self> {
        let (folder, manifest) = (self.folder.to_owned(), self.manifest.clone());
        if spawn_blocking(move || is_whole(&folder, &manifest)).await.unwrap_or(false) { Ok(()) } else { Err(self) }
    }

    #[tracing::instrument(level = "debug", skip_all)]
    pub async fn fetch(self, store: &ModelStore) -> Result<(), Failure> {
        let ready = self.staging.scratch().join("model");
        let fetch = async {
            for (name, entry) in &self.manifest.files {
                let path = ready.join(name);
                tokio::fs::create_dir_all(path.parent().expect("it is inside a folder")).await?;
                let mut file = tokio::fs::File::create(&path).await.with_context(|| format!("cannot write {name}"))?;
                store.files().copy(entry.digest.hex(), entry.digest.hex(), &mut file).await?;
            }
            spawn_blocking(move || self.staging.commit(&ready)).await?
        };
        fetch.await.map_err(blame)
    }
}

fn is_whole(folder: &Path, manifest: &Manifest) -> bool {
    manifest
        .files
        .iter()
        .all(|(name, entry)| Digest::of_file(&folder.join(name)).is_ok_and(|found| found == entry.digest))
}
