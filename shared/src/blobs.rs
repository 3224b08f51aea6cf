//! Bytes too large for one message, in a NATS object store.

use std::time::Duration;

use async_nats::jetstream::object_store::{InfoErrorKind, ObjectInfo, ObjectMetadata, ObjectStore};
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

    pub async fn find(&self, name: &str) -> Result<Option<BlobRef>, Failure> {
        match self.open().await?.info(name).await {
            Ok(info) => Ok((!info.deleted).then(|| info.into())),
            Err(error) if matches!(error.kind(), InfoErrorKind::NotFound | InfoErrorKind::InvalidName) => Ok(None),
            Err(error) => Err(self.fault(error)),
        }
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
    pub async fn put_new(&self, stem: &str, bytes: &[u8]) -> Result<BlobRef, Failure> {
        self.put(&format!("{stem}-{}", uuid::Uuid::now_v7().simple()), bytes).await
    }

    pub async fn delete(&self, name: &str) -> Result<(), Failure> {
        self.open().await?.delete(name).await.map_err(|error| self.fault(error))
    }

    /// Copies an object to `writer` in constant memory. It must have the hash `sha256`.
    pub async fn copy(&self, name: &str, sha256: &str, writer: &mut (impl AsyncWrite + Unpin)) -> Result<(), Failure> {
        let gone = || {
            Failure::invalid(format!("the object {} in the bucket {} was removed or changed", quoted(name), self.name))
        };
        let found = self.find(name).await?.filter(|found| found.sha256 == sha256).ok_or_else(gone)?;
        if found.size == 0 {
            return Ok(());
        }
        let mut object = self.open().await?.get(name).await.map_err(|error| self.fault(error))?;
        if BlobRef::from(object.info().clone()) != found {
            return Err(gone());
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
