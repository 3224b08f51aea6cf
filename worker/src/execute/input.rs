//! A job's input, as its runner is given it. A large one goes by the disk, so that neither process need hold it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use ortyard_shared::Failure;
use ortyard_shared::blobs::{BlobRef, Bucket, check_size};
use ortyard_shared::connection::Connection;
use ortyard_shared::limits::MIB;
use tempfile::NamedTempFile;

const MOST_IN_MEMORY: u64 = 8 * MIB as u64;

#[derive(Default)]
pub struct Input {
    pub body: Bytes,
    /// Locked while it is needed.
    file: Option<NamedTempFile>,
}

impl From<Bytes> for Input {
    fn from(body: Bytes) -> Self {
        Self { body, file: None }
    }
}

impl Input {
    pub async fn fetch(farm: &Connection, blob: &BlobRef, spool: &Path) -> Result<Self, Failure> {
        if blob.size <= MOST_IN_MEMORY {
            return Bucket::blobs(farm).read(blob).await.map(Self::from);
        }
        check_size("object", blob.size)?;
        let create = || {
            fs::create_dir_all(spool)?;
            let file = NamedTempFile::new_in(spool)?;
            file.as_file().lock_shared()?;
            std::io::Result::Ok((tokio::fs::File::from_std(file.reopen()?), file))
        };
        let (mut writer, file) =
            create().map_err(|error| Failure::unavailable("keep the input on the worker's disk", error))?;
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
