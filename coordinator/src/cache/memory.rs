//! A cache in one coordinator's memory. A hit shares the bytes that the cache holds.

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use ortyard_shared::cache::CacheKey;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};

use super::{Backend, Entry};

/// The key, the cache's own books, and the rest of the reply in which an output came.
const ENTRY_BYTES: u64 = 768;

#[derive(Clone)]
struct ByBytes;

impl Weighter<CacheKey, Entry> for ByBytes {
    fn weight(&self, _: &CacheKey, entry: &Entry) -> u64 {
        ENTRY_BYTES + entry.output().map_or(0, |json| json.len() as u64)
    }
}

pub struct Memory(Cache<CacheKey, Entry, ByBytes>);

impl Memory {
    pub fn new(max_bytes: u64) -> Self {
        let entries = (max_bytes / (2 * ENTRY_BYTES)) as usize;
        // One thread uses it, and each further shard would lower the size of the largest entry.
        let options =
            OptionsBuilder::new().shards(1).weight_capacity(max_bytes).estimated_items_capacity(entries).build();
        let options = options.expect("every option that is required is given");
        Self(Cache::with_options(options, ByBytes, DefaultHashBuilder::default(), DefaultLifecycle::default()))
    }
}

impl Backend for Memory {
    fn get(&self, key: CacheKey) -> BoxFuture<'_, Option<Entry>> {
        ready(self.0.get(&key)).boxed()
    }

    fn put(&self, key: CacheKey, entry: Entry) -> BoxFuture<'_, ()> {
        self.0.insert(key, entry);
        async {}.boxed()
    }

    fn clear(&self) -> BoxFuture<'_, bool> {
        self.0.clear();
        ready(true).boxed()
    }

    fn usage(&self) -> BoxFuture<'_, (u64, u64)> {
        ready((self.0.len() as u64, self.0.weight())).boxed()
    }
}
