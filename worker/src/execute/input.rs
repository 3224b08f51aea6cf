//! A job's input, as its runner is given it. A large one goes by the disk, so that neither process need hold it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use ortyard_shared::Failure;
use ortyard_shared::blobs::{BlobRef, Bucket, check_size};
use ortyard_shared::connection::Connection;
use ortyard_shared::limits::MIB;
use tempfile::NamedTempFile;

const MOST_IN_MEMORY: u64 = 8 * MIB as u64;

pub struct Input {
    pub body: Bytes,
    /// Locked while it is needed.
    file: Option<NamedTempFile>,
}

fn no_disk(error: impl std::fmt::Display) -> Failure {
    Failure::unavailable("keep the input on the worker's disk", error)
}

fn locked_file(spool: &Path) -> io::Result<NamedTempFile> {
    fs::create_dir_all(spool)?;
    let file = NamedTempFile::new_in(spool)?;
    file.as_file().lock_shared().map(|()| file)
}

impl Input {
    pub async fn of(body: &Bytes, spool: &Path) -> Result<Self, Failure> {
        if body.len() as u64 <= MOST_IN_MEMORY {
            return Ok(Self { body: body.clone(), file: None });
        }
        let (body, spool) = (body.clone(), spool.to_owned());
        let write = move || locked_file(&spool).and_then(|file| fs::write(file.path(), body).map(|()| file));
        let file = tokio::task::spawn_blocking(write).await.map_err(no_disk)?.map_err(no_disk)?;
        Ok(Self { body: Bytes::new(), file: Some(file) })
    }

    pub async fn fetch(farm: &Connection, blob: &BlobRef, spool: &Path) -> Result<Self, Failure> {
        if blob.size <= MOST_IN_MEMORY {
            return Ok(Self { body: Bucket::blobs(farm).read(blob).await?, file: None });
        }
        check_size("object", blob.size)?;
        let file = locked_file(spool).map_err(no_disk)?;
        let mut writer = tokio::fs::File::from_std(file.reopen().map_err(no_disk)?);
        Bucket::blobs(farm).copy(&blob.name, &blob.sha256, &mut writer).await?;
        Ok(Self { body: Bytes::new(), file: Some(file) })
    }

    pub fn file(&self) -> Option<PathBuf> {
        self.file.as_ref().map(|file| file.path().to_owned())
    }
}

/// Removes what killed workers have left.
pub fn remove_abandoned(spool: &Path) {
    for path in fs::read_dir(spool).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
            // Another worker may have been quicker.
            let _ = fs::remove_file(path);
        }
    }
}
