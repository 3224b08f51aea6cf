//! A worker's copies of models, fetched from NATS and kept by digest.

use std::path::{Path, PathBuf};

use anyhow::Context;
use ortyard_provision::staging::Staging;
use ortyard_shared::manifest::Manifest;
use ortyard_shared::model_store::ModelStore;
use ortyard_shared::{Code, Digest, Failure};
use tokio::task::spawn_blocking;

/// Returns `folder` once it holds exactly the manifest's files. A copy that is already there is
/// hashed again, so that a damaged disk cannot change a model's answers.
#[tracing::instrument(level = "debug", name = "fetch", skip_all)]
pub async fn fetch(store: &ModelStore, folder: PathBuf, manifest: &Manifest) -> Result<PathBuf, Failure> {
    match fetch_unless_whole(store, &folder, manifest).await.map_err(anyhow::Error::downcast::<Failure>) {
        Ok(()) => Ok(folder),
        Err(Ok(missing)) if !missing.retryable => {
            Err(Failure::new(Code::ModelFailed, format!("the stored model is damaged: {missing}; add it again")))
        }
        Err(Ok(fault)) => Err(fault),
        Err(Err(error)) => Err(Failure::unavailable("keep a copy of the model", format!("{error:#}"))),
    }
}

async fn fetch_unless_whole(store: &ModelStore, folder: &Path, manifest: &Manifest) -> anyhow::Result<()> {
    let (target, expected) = (folder.to_owned(), manifest.clone());
    let stage_unless_whole =
        move || anyhow::Ok(Some(Staging::begin(&target)?).filter(|_| !is_whole(&target, &expected)));
    let Some(staging) = spawn_blocking(stage_unless_whole).await?? else { return Ok(()) };
    let ready = staging.scratch().join("model");
    for (name, entry) in &manifest.files {
        let path = ready.join(name);
        tokio::fs::create_dir_all(path.parent().expect("it is inside a folder")).await?;
        let mut file = tokio::fs::File::create(&path).await.with_context(|| format!("cannot write {name}"))?;
        store.files().copy(entry.digest.hex(), entry.digest.hex(), &mut file).await?;
    }
    spawn_blocking(move || staging.commit(&ready)).await?
}

fn is_whole(folder: &Path, manifest: &Manifest) -> bool {
    manifest
        .files
        .iter()
        .all(|(name, entry)| Digest::of_file(&folder.join(name)).is_ok_and(|found| found == entry.digest))
}
