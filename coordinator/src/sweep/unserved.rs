//! Takes cancelled and expired jobs off the front of a lane that no worker serves, where they would
//! count as queued for ever.

use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::{AckKind, Message};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use ortyard_shared::Failure;
use ortyard_shared::limits::{LEASE, MIB};

use crate::State;
use crate::scan::Scan;

/// The jobs come with their inputs.
const PULL_BYTES: usize = 32 * MIB;

pub async fn settle_ended(state: &State, stream: &str, consumer: &str) -> Result<(), Failure> {
    settle(state, stream, consumer).await.map_err(|error| Failure::unavailable("pull the ended jobs", error))
}

async fn settle(state: &State, stream: &str, consumer: &str) -> anyhow::Result<()> {
    let consumer: PullConsumer = state.farm.jetstream.get_consumer_from_stream(consumer, stream).await?;
    let info = consumer.cached_info();
    let undelivered = info.delivered.stream_sequence + 1..=u64::MAX;
    let mut scan = Scan::open(&state.farm, stream, &info.config.filter_subject, undelivered).await?;
    // Jobs whose lease has run out come first, and cannot be looked at without taking them.
    let (mut leased, mut to_put_back) = (info.num_ack_pending, Vec::new());
    loop {
        let page = scan.next_page().await?.unwrap_or_default();
        let ended = try_join_all(page.iter().map(|entry| has_result(state, &entry.subject))).await?;
        let leading = ended.iter().take_while(|ended| **ended).count();
        let mut to_take = leading + if leading > 0 || info.num_pending == 0 { std::mem::take(&mut leased) } else { 0 };
        while to_take > 0 {
            let pull = consumer.fetch().max_messages(to_take).max_bytes(PULL_BYTES + state.farm.nats.max_payload());
            // An error only says that the pull has reached its size.
            let pulled = pull.messages().await?.take_while(|message| std::future::ready(message.is_ok()));
            let pulled: Vec<Message> =
                tokio::time::timeout(LEASE, pulled.try_collect()).await?.map_err(anyhow::Error::from_boxed)?;
            to_take = if pulled.is_empty() { 0 } else { to_take - pulled.len() };
            let ended = try_join_all(pulled.iter().map(|message| has_result(state, &message.subject))).await?;
            for (message, ended) in pulled.into_iter().zip(ended) {
                match (message.message.reply, ended) {
                    (Some(ack), true) => state.farm.tell(ack, AckKind::Ack).await,
                    (ack, _) => to_put_back.extend(ack),
                }
            }
        }
        if page.is_empty() || leading < page.len() {
            break;
        }
    }
    for ack in to_put_back {
        state.farm.tell(ack, AckKind::Nak(None)).await;
    }
    Ok(())
}

async fn has_result(state: &State, job_subject: &str) -> Result<bool, Failure> {
    let id = job_subject.rsplit('.').next().unwrap_or_default().parse()?;
    state.jobs.has_result(&id).await
}
