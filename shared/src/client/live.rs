//! A job whose input is sent while it runs.

use std::pin::pin;
use std::time::Duration;

use async_nats::{Request, RequestErrorKind};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::oneshot;

use super::{Client, Finished, Reply, traced};
use crate::limits::MIB;
use crate::live::{TAKEN, numbered};
use crate::options::{Options, Switch};
use crate::{Failure, Name};

/// A piece or its answer may have been lost, and one that comes twice does no harm.
const SEND_AGAIN: Duration = Duration::from_secs(5);

impl Client {
    /// Opens a session, sends `input` as fast as it is taken, and closes the session when that ends.
    /// It is never tried again, because its input is gone.
    pub async fn run_live(
        &self,
        model: &Name,
        input: impl Stream<Item = Bytes>,
        options: &Options,
        mut on_chunk: impl FnMut(Bytes),
    ) -> Result<Finished, Failure> {
        let mut options = Options { live: Some(Switch::On), heartbeat: Some(Switch::On), ..traced(options) };
        let (opened, mut subject) = oneshot::channel();
        let mut opened = Some(opened);
        let mut on_reply = |reply| match reply {
            Reply::Opened(subject) => drop(opened.take().map(|opened| opened.send(subject))),
            Reply::Chunk(chunk) => on_chunk(chunk),
        };
        let send = async {
            let subject = match tokio::time::timeout(SEND_AGAIN, &mut subject).await {
                Ok(subject) => subject,
                Err(_) => {
                    tracing::warn!("waiting for a worker with a free slot");
                    subject.await
                }
            };
            if let Ok(subject) = subject {
                self.send_pieces(subject, input).await;
            }
            std::future::pending().await
        };
        let result = tokio::select! {
            result = self.converse(format!("run.{model}"), Bytes::new(), &mut options, &mut on_reply) => result?,
            never = send => never,
        };
        self.take_output(result).await
    }

    /// It only stops if a piece is not taken: the session's result says why.
    async fn send_pieces(&self, subject: String, input: impl Stream<Item = Bytes>) {
        let most = MIB.min(self.farm.inline_limit());
        let cut = |bytes: Bytes| stream::iter(Vec::from_iter(bytes.chunks(most).map(|piece| bytes.slice_ref(piece))));
        let mut pieces = pin!(input.flat_map(cut).chain(stream::iter([Bytes::new()])).zip(stream::iter(1..)));
        while let Some((piece, seq)) = pieces.next().await {
            let request = || Request::new().payload(piece.clone()).headers(numbered(seq)).timeout(Some(SEND_AGAIN));
            loop {
                match self.farm.nats.send_request(subject.clone(), request()).await {
                    Ok(reply) if reply.payload == TAKEN => break,
                    Err(error) if error.kind() == RequestErrorKind::TimedOut => {}
                    _ => return,
                }
            }
        }
    }
}
