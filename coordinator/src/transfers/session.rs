//! One transfer: a request from its caller for each piece.

use std::time::Duration;

use async_nats::{Message, Subject};
use bytes::Bytes;
use ortyard_shared::Failure;
use ortyard_shared::blobs::BlobRef;
use ortyard_shared::caller::Caller;
use ortyard_shared::limits::MIB;
use ortyard_shared::transfer::Transfer;
use tokio::io::{AsyncReadExt, duplex};
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

use super::EMPTY;
use crate::State;

const SILENCE: Duration = Duration::from_secs(30);

pub struct Session<'a> {
    state: &'a State,
    subject: String,
    /// Bytes that have yet to move.
    left: u64,
    requests: mpsc::Receiver<Message>,
    unanswered: Option<Subject>,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.state.transfers.close(&self.subject);
    }
}

impl<'a> Session<'a> {
    pub fn new(state: &'a State, (Transfer { subject, size }, requests): (Transfer, mpsc::Receiver<Message>)) -> Self {
        Self { state, subject, left: size, requests, unanswered: None }
    }

    async fn next(&mut self) -> Result<Bytes, Failure> {
        let request = tokio::time::timeout(SILENCE, self.requests.recv()).await.ok().flatten();
        let request = request.ok_or_else(|| Failure::unavailable("move an object", "its caller fell silent"))?;
        self.unanswered = request.reply;
        Ok(request.payload)
    }

    fn caller(&mut self) -> Caller<'a> {
        Caller::new(&self.state.farm.nats, self.unanswered.take())
    }

    /// Answers the request for the last piece.
    pub async fn end(mut self, last: Result<Bytes, Failure>) {
        let caller = self.caller();
        drop(self);
        match last {
            Ok(body) => caller.answer(body).await,
            Err(failure) => caller.refuse(failure).await,
        }
    }

    /// `None` after the last, which is left unanswered.
    async fn take(&mut self) -> Result<Option<Bytes>, Failure> {
        if self.left == 0 {
            return Ok(None);
        }
        self.caller().answer(EMPTY).await;
        let piece = self.next().await?;
        let too_much = || Failure::invalid("a piece is empty, or the pieces are more than the size that was given");
        self.left = self.left.checked_sub(piece.len() as u64).filter(|_| !piece.is_empty()).ok_or_else(too_much)?;
        Ok(Some(piece))
    }

    pub async fn take_into_memory(&mut self) -> Result<Bytes, Failure> {
        let mut bytes = Vec::with_capacity(self.left as usize);
        while let Some(piece) = self.take().await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes.into())
    }

    pub async fn take_into_object(&mut self) -> Result<BlobRef, Failure> {
        let ((pieces, mut queued), blobs) = (mpsc::channel(1), self.state.blobs());
        let reader = StreamReader::new(futures_util::stream::poll_fn(|context| queued.poll_recv(context)));
        let take = async move {
            while let Some(piece) = self.take().await? {
                // If the writer has failed, so does the whole.
                let _ = pieces.send(std::io::Result::Ok(piece)).await;
            }
            Ok(())
        };
        tokio::try_join!(blobs.put_new("input", reader), take).map(|(blob, ())| blob)
    }

    fn next_size(&self) -> usize {
        self.left.min(MIB.min(self.state.farm.inline_limit()) as u64) as usize
    }

    /// Returns the last piece in place of sending it.
    async fn give(&mut self, piece: Bytes) -> Result<Option<Bytes>, Failure> {
        self.left -= piece.len() as u64;
        self.next().await?;
        if self.left == 0 {
            return Ok(Some(piece));
        }
        self.caller().answer(piece).await;
        Ok(None)
    }

    pub async fn give_bytes(&mut self, mut bytes: Bytes) -> Result<Bytes, Failure> {
        loop {
            if let Some(last) = self.give(bytes.split_to(self.next_size())).await? {
                return Ok(last);
            }
        }
    }

    /// The last piece is held back until the object has proved whole.
    pub async fn give_object(&mut self, blob: BlobRef) -> Result<Bytes, Failure> {
        let ((mut reader, mut writer), blobs) = (duplex(MIB), self.state.blobs());
        let give = async {
            loop {
                let mut piece = vec![0; self.next_size()];
                reader.read_exact(&mut piece).await.map_err(|error| Failure::unavailable("read an object", error))?;
                if let Some(last) = self.give(piece.into()).await? {
                    return Ok(last);
                }
            }
        };
        tokio::try_join!(blobs.copy(&blob.name, &blob.sha256, &mut writer), give).map(|((), last)| last)
    }
}
