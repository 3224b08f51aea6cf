//! Inputs and outputs that do not fit a message.

use bytes::Bytes;

use super::{Client, SILENCE, parsed, patiently};
use crate::Failure;
use crate::blobs::{BlobRef, check_size};
use crate::caller::json;
use crate::limits::MIB;
use crate::options::Options;
use crate::transfer::{Object, Transfer, Upload};

impl Client {
    /// Returns the body to send, and the name of the object that holds the input if it needed one.
    pub(super) async fn place_input(
        &self,
        input: Bytes,
        options: &mut Options,
    ) -> Result<(Bytes, Option<String>), Failure> {
        if input.len() <= self.farm.inline_limit() {
            return Ok((input, None));
        }
        check_size("input", input.len() as u64)?;
        options.input = Some(Box::pin(patiently(|| self.upload(&input))).await?.name);
        Ok((Bytes::new(), options.input.clone()))
    }

    async fn upload(&self, input: &Bytes) -> Result<BlobRef, Failure> {
        let transfer = self.begin("blob.put", json(&Upload { size: input.len() as u64 })).await?;
        let mut reply = Bytes::new();
        for piece in input.chunks(MIB.min(self.farm.inline_limit())) {
            reply = self.exchange(&transfer, input.slice_ref(piece)).await?;
        }
        parsed(&reply)
    }

    pub async fn download(&self, blob: &BlobRef) -> Result<Bytes, Failure> {
        check_size("object", blob.size)?;
        let object = json(&Object { name: blob.name.clone(), sha256: Some(blob.sha256.clone()) });
        let download = || async {
            let (transfer, mut bytes) = (self.begin("blob.get", object.clone()).await?, Vec::new());
            bytes.reserve_exact(blob.size as usize);
            while (bytes.len() as u64) < transfer.size {
                bytes.extend_from_slice(&self.exchange(&transfer, Bytes::new()).await?);
            }
            Ok(bytes.into())
        };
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
