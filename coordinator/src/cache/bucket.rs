//! A cache that all coordinators share: a key-value bucket in the memory of a NATS server.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use async_nats::jetstream::stream::{Config, DiscardPolicy, StorageType};
use async_nats::{Message, Request};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ortyard_shared::bundle;
use ortyard_shared::cache::CacheKey;
use ortyard_shared::connection::Connection;

use super::{Backend, Entry};

/// No read or write is awaited for longer, and none at all for a while after that.
const ANSWER_WAIT: Duration = Duration::from_secs(1);
const LEAST_REST: Duration = Duration::from_secs(2);
/// So a bucket that has fallen silent holds jobs up for a tenth of the time at most.
const REST_FOR_EACH_WAIT: u32 = 9;

pub struct Bucket {
    farm: Connection,
    config: Config,
    rests_until: Mutex<Instant>,
}

impl Bucket {
    pub async fn open(farm: &Connection, max_bytes: u64) -> Self {
        let bucket = farm.names.cache_bucket();
        // Not made as a bucket, which would refuse new entries when it is full.
        let config = Config {
            name: format!("KV_{bucket}"),
            subjects: vec![format!("$KV.{bucket}.>")],
            storage: StorageType::Memory,
            discard: DiscardPolicy::Old,
            max_bytes: max_bytes.try_into().unwrap_or(i64::MAX),
            max_messages_per_subject: 1,
            allow_direct: true,
            ..Config::default()
        };
        let cache = Self { farm: farm.clone(), config, rests_until: Instant::now().into() };
        cache.set_up().await;
        cache
    }

    /// The bucket is lost with each restart of its server.
    fn set_up(&self) -> impl Future<Output = ()> + use<> {
        let (jetstream, config) = (self.farm.jetstream.clone(), self.config.clone());
        async move {
            if let Err(error) = jetstream.create_or_update_stream(config).await {
                tracing::warn!(%error, "cannot set up the cache's bucket, so every job runs");
            }
        }
    }

    fn subject(&self, key: CacheKey) -> String {
        format!("$KV.{}.{key}", self.farm.names.cache_bucket())
    }

    fn is_resting(&self) -> bool {
        Instant::now() < *self.rests_until.lock().unwrap()
    }

    async fn ask(&self, subject: String, payload: Bytes) -> Option<Message> {
        if self.is_resting() {
            return None;
        }
        let (request, began) = (Request::new().payload(payload).timeout(Some(ANSWER_WAIT)), Instant::now());
        let reply = self.farm.nats.send_request(subject, request).await;
        if let Some(error) = reply.as_ref().err().filter(|_| !self.is_resting()) {
            tracing::warn!(%error, "the cache's bucket does not answer");
            *self.rests_until.lock().unwrap() = Instant::now() + LEAST_REST.max(began.elapsed() * REST_FOR_EACH_WAIT);
            tokio::spawn(self.set_up());
        }
        reply.ok()
    }
}

impl Backend for Bucket {
    fn get(&self, key: CacheKey) -> BoxFuture<'_, Option<Entry>> {
        let subject = self.farm.names.api(format_args!("DIRECT.GET.{}.{}", self.config.name, self.subject(key)));
        self.ask(subject, Bytes::new()).map(|reply| bundle::decode(&reply?.payload).ok()).boxed()
    }

    /// Waits for the receipt: the server queues writes, and the caller's next read would pass this one.
    fn put(&self, key: CacheKey, entry: Entry) -> BoxFuture<'_, ()> {
        self.ask(self.farm.names.key_write(self.subject(key)), bundle::encode(&entry)).map(drop).boxed()
    }

    fn clear(&self) -> BoxFuture<'_, bool> {
        let purge =
            async { anyhow::Ok(self.farm.jetstream.get_stream_no_info(&self.config.name).await?.purge().await?) };
        purge.map(|purged| purged.is_ok()).boxed()
    }

    fn usage(&self) -> BoxFuture<'_, (u64, u64)> {
        self.farm
            .stream_state(&self.config.name)
            .map(|state| state.map_or((0, 0), |state| (state.messages, state.bytes)))
            .boxed()
    }
}
