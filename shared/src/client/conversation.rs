//! Requests that have several replies.

use std::time::Duration;

use async_nats::{HeaderMap, Message, StatusCode, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;

use super::{Client, SILENCE, accepted, no_coordinator, parsed};
use crate::Failure;
use crate::cache::CacheStats;
use crate::live::Opened;
use crate::options::{HEARTBEAT_HEADER, LIVE_HEADER, Options, PIECES_HEADER, SEQ_HEADER};
use crate::result::JobResult;
use crate::transfer::SEND;

const STRAGGLERS: Duration = Duration::from_millis(250);

/// What comes before a result.
pub enum Reply {
    /// A live session takes its pieces on this subject.
    Opened(String),
    Chunk(Bytes),
}

pub fn only_chunks(mut on_chunk: impl FnMut(Bytes)) -> impl FnMut(Reply) {
    move |reply| {
        if let Reply::Chunk(chunk) = reply {
            on_chunk(chunk)
        }
    }
}

struct Replies(Subscriber);

impl Replies {
    async fn next(&mut self, patience: Duration) -> Result<Message, Failure> {
        let reply = tokio::time::timeout(patience, self.0.next()).await.ok().flatten();
        reply.filter(|reply| reply.status != Some(StatusCode::NO_RESPONDERS)).ok_or_else(no_coordinator)
    }
}

impl Client {
    async fn send(&self, subject: &str, headers: HeaderMap, body: Bytes) -> Result<Replies, Failure> {
        let (nats, inbox) = (&self.farm.nats, self.farm.nats.new_inbox());
        let replies = nats.subscribe(inbox.clone()).await.map_err(|error| Failure::unavailable("subscribe", error))?;
        let sent = nats.publish_with_reply_and_headers(subject.to_owned(), inbox, headers, body).await;
        sent.map(|()| Replies(replies)).map_err(|error| Failure::unavailable("send the request", error))
    }

    /// Returns the last reply. `options` keeps count of the chunks.
    pub(super) async fn converse(
        &self,
        rest: String,
        body: Bytes,
        options: &mut Options,
        on_reply: &mut impl FnMut(Reply),
    ) -> Result<JobResult, Failure> {
        let (is_stored, subject) = (rest.starts_with("job."), self.farm.names.request(rest));
        let converse = async {
            let at_once = if options.pieces.unwrap_or(0) == 0 { body.clone() } else { Bytes::new() };
            let mut replies = self.send(&subject, options.to_headers(), at_once).await?;
            loop {
                let reply = replies.next(SILENCE).await?;
                let header = |name: &str| reply.headers.as_ref().and_then(|headers| headers.get(name));
                if let Some(seq) = header(SEQ_HEADER) {
                    let seq = seq.as_str().parse().ok();
                    if seq != options.after.unwrap_or(0).checked_add(1) {
                        return Err(Failure::unavailable("follow the job", "a chunk was lost on the way"));
                    }
                    on_reply(Reply::Chunk(self.whole_chunk(reply.payload, is_stored).await?));
                    options.after = seq;
                } else if let Some(verb) = header(PIECES_HEADER) {
                    let transfer = parsed(&reply.payload)?;
                    if verb.as_str() != SEND {
                        return accepted(&Box::pin(self.fetch_pieces(&transfer)).await?);
                    }
                    Box::pin(self.send_all(&transfer, &body[..])).await?;
                } else if header(LIVE_HEADER).is_some() {
                    on_reply(Reply::Opened(parsed::<Opened>(&reply.payload)?.subject));
                } else if header(HEARTBEAT_HEADER).is_none() {
                    return accepted(&reply.payload);
                }
            }
        };
        self.farm.unless_denied(|denied| denied == subject, converse).await
    }

    /// Sends `cache.<verb>`, and gathers the answers of all coordinators.
    pub async fn cache(&self, verb: &str) -> Result<Vec<CacheStats>, Failure> {
        let subject = self.farm.names.request(format!("cache.{verb}"));
        let gather = async {
            let mut replies = self.send(&subject, HeaderMap::new(), Bytes::new()).await?;
            let mut answers = vec![parsed(&replies.next(SILENCE).await?.payload)?];
            while let Ok(reply) = replies.next(STRAGGLERS).await {
                answers.push(parsed(&reply.payload)?);
            }
            Ok(answers)
        };
        self.farm.unless_denied(|denied| denied == subject, gather).await
    }
}
