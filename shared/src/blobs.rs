//! Bytes too large for one message, in a NATS object store.

use std::time::{Duration, SystemTime};

use async_nats::jetstream::object_store::{ObjectInfo, ObjectMetadata, ObjectStore};
use base64::Engine;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::connection::Connection;
use crate::failure::quoted;
use crate::limits::{MAX_BLOB_BYTES, MIB};
use crate::{Code, Failure};

/// Reading an object whose chunks are gone would wait for ever.
const READ_STALL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlobRef {
    pub bucket: String,
    pub name: String,
    pub size: u64,
    /// In hexadecimal.
    pub sha256: String,
}

impl From<ObjectInfo> for BlobRef {
    fn from(info: ObjectInfo) -> Self {
        let encoded = info.digest.as_deref().and_then(|digest| digest.strip_prefix("SHA-256=")).unwrap_or_default();
        let hash = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(encoded.trim_end_matches('='));
        Self {
            bucket: info.bucket,
            name: info.name,
            size: info.size as u64,
            sha256: hex::encode(hash.unwrap_or_default()),
        }
    }
}

pub fn age_of(object: &ObjectInfo) -> Duration {
    object.modified.and_then(|time| SystemTime::from(time).elapsed().ok()).unwrap_or_default()
}

const OWN_STEMS: [&str; 3] = ["input", "output", "chunk"];

/// Whether ortyard made this object for one job, where a caller's own may be meant for more.
pub fn is_own(name: &str) -> bool {
    name.split_once('-').is_some_and(|(stem, id)| {
        OWN_STEMS.contains(&stem)
            && id.len() == 32
            && uuid::Uuid::try_parse(id).is_ok_and(|id| id.get_version_num() == 7)
    })
}

/// Refuses an input or output (`what`) that is past the size limit.
pub fn check_size(what: &str, size: u64) -> Result<(), Failure> {
    if size <= MAX_BLOB_BYTES as u64 {
        return Ok(());
    }
    Err(Failure::new(
        Code::TooLarge,
        format!("the {what} is {size} bytes and the limit is {MAX_BLOB_BYTES}; split the job"),
    ))
}

pub struct Bucket {
    farm: Connection,
    name: String,
}

impl Bucket {
    pub(crate) fn new(farm: &Connection, name: String) -> Self {
        Self { farm: farm.clone(), name }
    }

    /// The bucket of large inputs and outputs.
    pub fn blobs(farm: &Connection) -> Self {
        Self::new(farm, farm.names.blobs_bucket())
    }

    fn fault(&self, error: impl std::fmt::Display) -> Failure {
        Failure::unavailable(&format!("use the bucket {}", self.name), error)
    }

    async fn open(&self) -> Result<ObjectStore, Failure> {
        self.farm.jetstream.get_object_store(&self.name).await.map_err(|error| self.fault(error))
    }

    /// Asks the stream's leader: the object store's own reads may be answered by a replica that is behind.
    async fn entry(&self, subject: &str) -> Result<Option<(u64, ObjectInfo)>, Failure> {
        let Some(entry) = self.farm.last_message(&self.stream(), subject).await? else { return Ok(None) };
        let info: ObjectInfo = serde_json::from_slice(&entry.payload).map_err(|error| self.fault(error))?;
        Ok(Some((entry.sequence, ObjectInfo { modified: Some(entry.time), ..info })))
    }

    fn entry_subject(&self, name: &str) -> String {
        format!("$O.{}.M.{}", self.name, base64::engine::general_purpose::URL_SAFE.encode(name))
    }

    pub async fn find(&self, name: &str) -> Result<Option<BlobRef>, Failure> {
        let entry = if name.is_empty() { None } else { self.entry(&self.entry_subject(name)).await? };
        Ok(entry.filter(|(_, info)| !info.deleted).map(|(_, info)| info.into()))
    }

    pub async fn put(&self, name: &str, mut reader: impl AsyncRead + Unpin) -> Result<BlobRef, Failure> {
        // Each chunk costs a round trip and an fsync, so they are as large as is safe.
        let chunk_size = Some(MIB.min(self.farm.nats.max_payload() / 2));
        let metadata = ObjectMetadata { name: name.to_owned(), chunk_size, ..ObjectMetadata::default() };
        let info = self.open().await?.put(metadata, &mut reader).await.map_err(|error| self.fault(error))?;
        Ok(info.into())
    }

    /// Stores `bytes` under a fresh name: writing a name again would remove the old object's
    /// chunks under whoever is reading them.
    pub async fn put_new(&self, stem: &str, bytes: impl AsyncRead + Unpin) -> Result<BlobRef, Failure> {
        debug_assert!(OWN_STEMS.contains(&stem));
        self.put(&format!("{stem}-{}", uuid::Uuid::now_v7().simple()), bytes).await
    }

    /// The stream that holds the bucket.
    pub fn stream(&self) -> String {
        format!("OBJ_{}", self.name)
    }

    /// Writes nothing, so it works on a full store, and leaves no marker to pile up.
    pub async fn delete(&self, name: &str) -> Result<(), Failure> {
        self.delete_if_older(name, Duration::ZERO).await
    }

    pub async fn delete_if_older(&self, name: &str, age: Duration) -> Result<(), Failure> {
        let subject = self.entry_subject(name);
        let Some((sequence, info)) = self.entry(&subject).await?.filter(|(_, info)| age_of(info) >= age) else {
            return Ok(());
        };
        self.farm.purge(&self.stream(), &subject, sequence).await?;
        self.farm.purge(&self.stream(), &self.chunks_subject(&info.nuid), sequence).await
    }

    pub fn chunks_subject(&self, nuid: &str) -> String {
        format!("$O.{}.C.{nuid}", self.name)
    }

    /// Every object, with those that other clients have marked as deleted.
    pub async fn list(&self) -> Result<Vec<ObjectInfo>, Failure> {
        let subjects = self.farm.subjects(&self.stream(), &format!("$O.{}.M.>", self.name)).await?;
        let mut objects = Vec::new();
        for subject in subjects {
            objects.extend(self.entry(&subject).await?.map(|(_, info)| info));
        }
        Ok(objects)
    }

    fn gone(&self, name: &str) -> Failure {
        Failure::invalid(format!("the object {} in the bucket {} was removed or changed", quoted(name), self.name))
    }

    /// The object, if it still has the hash `sha256`.
    pub async fn confirm(&self, name: &str, sha256: Option<&str>) -> Result<BlobRef, Failure> {
        self.find(name)
            .await?
            .filter(|found| sha256.is_none_or(|sha256| found.sha256 == sha256))
            .ok_or_else(|| self.gone(name))
    }

    /// Copies an object to `writer` in constant memory. It must have the hash `sha256`.
    pub async fn copy(&self, name: &str, sha256: &str, writer: &mut (impl AsyncWrite + Unpin)) -> Result<(), Failure> {
        let found = self.confirm(name, Some(sha256)).await?;
        if found.size == 0 {
            return Ok(());
        }
        let mut object = self.open().await?.get(name).await.map_err(|error| self.fault(error))?;
        if BlobRef::from(object.info().clone()) != found {
            return Err(self.gone(name));
        }
        let mut buffer = vec![0; MIB];
        loop {
            // The last read checks the bytes against the hash in the object's info.
            let read = tokio::time::timeout(READ_STALL, object.read(&mut buffer)).await;
            let written = match read.map_err(|error| self.fault(error))?.map_err(|error| self.fault(error))? {
                0 => return writer.flush().await.map_err(|error| Failure::unavailable("write a download", error)),
                read => writer.write_all(&buffer[..read]).await,
            };
            written.map_err(|error| Failure::unavailable("write a download", error))?;
        }
    }

    pub async fn read(&self, blob: &BlobRef) -> Result<Bytes, Failure> {
        check_size("object", blob.size)?;
        let mut bytes = Vec::with_capacity(blob.size as usize);
        self.copy(&blob.name, &blob.sha256, &mut bytes).await?;
        Ok(bytes.into())
    }
}
