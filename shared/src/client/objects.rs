//! Inputs and outputs that do not fit a message.

use std::path::PathBuf;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{Client, SILENCE, parsed, patiently};
use crate::Failure;
use crate::blobs::{BlobRef, check_size};
use crate::caller::json;
use crate::limits::{MAX_BLOB_BYTES, MIB};
use crate::options::Options;
use crate::result::LargeChunk;
use crate::transfer::{Object, Transfer, Upload};

/// A job's input.
pub enum Body {
    Bytes(Bytes),
    /// It is never in memory whole, unless it fits a message.
    File(PathBuf),
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self::Bytes(bytes)
    }
}

fn unreadable(error: std::io::Error) -> Failure {
    Failure::invalid(format!("cannot read the input: {error}"))
}

impl Client {
    /// Returns the body to send, and the name of the object that holds the input if it needed one.
    pub(super) async fn place_input(
        &self,
        input: Body,
        options: &mut Options,
    ) -> Result<(Bytes, Option<String>), Failure> {
        let most = self.farm.inline_limit() as u64;
        let blob = match input {
            Body::Bytes(bytes) if bytes.len() as u64 <= most => return Ok((bytes, None)),
            Body::Bytes(bytes) => Box::pin(patiently(|| self.upload(&bytes[..], bytes.len() as u64))).await?,
            Body::File(path) => {
                let size = tokio::fs::metadata(&path).await.map_err(unreadable)?.len();
                if size <= most {
                    return Ok((tokio::fs::read(path).await.map_err(unreadable)?.into(), None));
                }
                let upload =
                    || async { self.upload(tokio::fs::File::open(&path).await.map_err(unreadable)?, size).await };
                Box::pin(patiently(upload)).await?
            }
        };
        options.input = Some(blob.name);
        Ok((Bytes::new(), options.input.clone()))
    }

    async fn upload(&self, input: impl AsyncRead + Unpin, size: u64) -> Result<BlobRef, Failure> {
        check_size("input", size)?;
        parsed(&self.send_all(&self.begin("blob.put", json(&Upload { size })).await?, input).await?)
    }

    /// Returns the reply to the last piece.
    pub(super) async fn send_all(
        &self,
        transfer: &Transfer,
        mut input: impl AsyncRead + Unpin,
    ) -> Result<Bytes, Failure> {
        let (size, most, mut reply) = (transfer.size as usize, MIB.min(self.farm.inline_limit()), Bytes::new());
        for sent in (0..size).step_by(most) {
            let mut piece = vec![0; most.min(size - sent)];
            input.read_exact(&mut piece).await.map_err(unreadable)?;
            reply = self.exchange(transfer, piece.into()).await?;
        }
        Ok(reply)
    }

    pub(super) async fn fetch_pieces(&self, transfer: &Transfer) -> Result<Bytes, Failure> {
        let mut bytes = Vec::with_capacity(transfer.size.min(MAX_BLOB_BYTES as u64) as usize);
        while (bytes.len() as u64) < transfer.size {
            bytes.extend_from_slice(&self.exchange(transfer, Bytes::new()).await?);
        }
        Ok(bytes.into())
    }

    /// Fetches a chunk that was too large for a message. Only a stored job's is read again.
    pub(super) async fn whole_chunk(&self, chunk: Bytes, is_stored: bool) -> Result<Bytes, Failure> {
        let Some(blob) = LargeChunk::object_in(&chunk) else { return Ok(chunk) };
        let whole = self.download(&blob).await?;
        if !is_stored {
            self.remove_object(&blob.name).await;
        }
        Ok(whole)
    }

    pub async fn download(&self, blob: &BlobRef) -> Result<Bytes, Failure> {
        check_size("object", blob.size)?;
        let object = json(&Object { name: blob.name.clone(), sha256: Some(blob.sha256.clone()) });
        let download = || async { self.fetch_pieces(&self.begin("blob.get", object.clone()).await?).await };
        Box::pin(patiently(download)).await
    }

    pub(super) async fn remove_object(&self, name: &str) {
        let object = json(&Object { name: name.to_owned(), sha256: None });
        if let Err(error) = self.request("blob.delete", object, &Options::default(), SILENCE).await {
            tracing::warn!(%error, name, "could not remove an object");
        }
    }

    async fn begin(&self, request: &str, body: Bytes) -> Result<Transfer, Failure> {
        parsed(&self.request(request, body, &Options::default(), SILENCE).await?)
    }

    async fn exchange(&self, transfer: &Transfer, piece: Bytes) -> Result<Bytes, Failure> {
        let reply = self.ask(transfer.subject.clone(), piece, &Options::default(), SILENCE).await?;
        // A piece may look like anything, so only the header tells a refusal.
        match reply.headers.is_some_and(|headers| headers.get("Nats-Service-Error").is_some()) {
            true => parsed::<Transfer>(&reply.payload).map(|_| Bytes::new()),
            false => Ok(reply.payload),
        }
    }
}
