//! Reads and removals in any stream, all answered by its leader.

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{LastRawMessageErrorKind, State, Stream};
use futures_util::TryStreamExt;
use serde::de::IgnoredAny;

use crate::Failure;
use crate::connection::Connection;

fn fault<E: std::fmt::Display>(stream: &str) -> impl Fn(E) -> Failure {
    move |error| Failure::unavailable(&format!("use the stream {stream}"), error)
}

impl Connection {
    async fn handle(&self, stream: &str) -> Result<Stream<()>, Failure> {
        self.jetstream.get_stream_no_info(stream).await.map_err(fault(stream))
    }

    pub async fn stream_state(&self, stream: &str) -> Result<State, Failure> {
        Ok(self.handle(stream).await?.get_info().await.map_err(fault(stream))?.state)
    }

    /// The newest message on `subject`.
    pub async fn last_message(&self, stream: &str, subject: &str) -> Result<Option<StreamMessage>, Failure> {
        match self.handle(stream).await?.get_last_raw_message_by_subject(subject).await {
            Ok(message) => Ok(Some(message)),
            Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(fault(stream)(error)),
        }
    }

    /// The subjects that match `filter` and hold a message.
    pub async fn subjects(&self, stream: &str, filter: &str) -> Result<Vec<String>, Failure> {
        let pages = self.handle(stream).await?.info_with_subjects(filter).await.map_err(fault(stream))?;
        pages.map_ok(|(subject, _)| subject).try_collect().await.map_err(fault(stream))
    }

    /// Removes the messages that match `filter`, up to and with the sequence `last`.
    pub async fn purge(&self, stream: &str, filter: &str, last: u64) -> Result<(), Failure> {
        self.handle(stream).await?.purge().filter(filter).sequence(last + 1).await.map(drop).map_err(fault(stream))
    }

    /// Succeeds also if the message is gone already.
    pub async fn delete_message(&self, stream: &str, sequence: u64) -> Result<(), Failure> {
        // The client's own call has the server overwrite the message, and so rewrite its whole block.
        let request = serde_json::json!({"seq": sequence, "no_erase": true});
        let answer = self.jetstream.request(format!("STREAM.MSG.DELETE.{stream}"), &request).await;
        match answer.map_err(fault(stream))? {
            Response::<IgnoredAny>::Err { error } if !is_gone(&error) => Err(fault(stream)(error)),
            _ => Ok(()),
        }
    }
}

fn is_gone(error: &async_nats::jetstream::Error) -> bool {
    error.error_code() == ErrorCode::SEQUENCE_NOT_FOUND || error.to_string().contains("no message found")
}
