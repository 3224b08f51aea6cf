//! A cache that all coordinators share: a key-value bucket in the memory of a NATS server.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use async_nats::jetstream::stream::{Config, DiscardPolicy, StorageType};
use async_nats::{Request, StatusCode};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use ortyard_shared::bundle;
use ortyard_shared::cache::CacheKey;
use ortyard_shared::connection::Connection;

use super::{Backend, Entry};

/// No job waits longer for the cache, and none waits at all for a while after that.
const ANSWER_WAIT: Duration = Duration::from_millis(250);
const REST: Duration = Duration::from_secs(2);

pub struct Bucket {
    farm: Connection,
    config: Config,
    failed: Mutex<Option<Instant>>,
}

impl Bucket {
    pub fn new(farm: &Connection, max_bytes: u64) -> Self {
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
        let cache = Self { farm: farm.clone(), config, failed: Mutex::default() };
        cache.set_up();
        cache
    }

    /// The bucket is lost with each restart of its server.
    fn set_up(&self) {
        let (jetstream, config) = (self.farm.jetstream.clone(), self.config.clone());
        tokio::spawn(async move {
            if let Err(error) = jetstream.create_or_update_stream(config).await {
                tracing::warn!(%error, "cannot set up the cache's bucket, so every job runs");
            }
        });
    }

    fn subject(&self, key: CacheKey) -> String {
        format!("$KV.{}.{key}", self.farm.names.cache_bucket())
    }

    fn is_resting(&self) -> bool {
        self.failed.lock().unwrap().is_some_and(|failed| failed.elapsed() < REST)
    }

    async fn read(&self, key: CacheKey) -> Option<Entry> {
        if self.is_resting() {
            return None;
        }
        let subject = self.farm.names.api(format_args!("DIRECT.GET.{}.{}", self.config.name, self.subject(key)));
        match self.farm.nats.send_request(subject, Request::new().timeout(Some(ANSWER_WAIT))).await {
            Ok(reply) if reply.status == Some(StatusCode::NOT_FOUND) => None,
            Ok(reply) => bundle::decode(&reply.payload).ok(),
            Err(error) => {
                if !self.is_resting() {
                    tracing::warn!(%error, "the cache's bucket does not answer");
                    *self.failed.lock().unwrap() = Some(Instant::now());
                    self.set_up();
                }
                None
            }
        }
    }
}

impl Backend for Bucket {
    fn get(&self, key: CacheKey) -> BoxFuture<'_, Option<Entry>> {
        self.read(key).boxed()
    }

    fn put(&self, key: CacheKey, entry: Entry) -> BoxFuture<'_, ()> {
        self.farm.tell(self.farm.names.key_write(self.subject(key)), bundle::encode(&entry)).boxed()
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
