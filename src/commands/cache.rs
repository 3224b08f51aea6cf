use clap::Subcommand;
use indicatif::HumanBytes;
use ortyard_shared::cache::CacheStats;

use crate::flags::Global;
use crate::print;

#[derive(Subcommand)]
pub enum Cache {
    /// Show each coordinator's hits and misses, and the size of its cache
    Stats,
    /// Forget every cached answer
    Clear,
}

impl Cache {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let all = global.client().await?.cache(if matches!(self, Self::Clear) { "clear" } else { "stats" }).await?;
        if global.json {
            return all.iter().try_for_each(print::json);
        }
        let row = |CacheStats { coordinator, backend, entries, bytes, max_bytes, hits, misses, joined }| {
            let size = format!("{} of {}", HumanBytes(bytes), HumanBytes(max_bytes));
            let [entries, hits, misses, joined] = [entries, hits, misses, joined].map(|count| count.to_string());
            [coordinator.to_string(), backend.to_string(), entries, size, hits, misses, joined]
        };
        print::table(
            Some(["COORDINATOR", "CACHE", "ENTRIES", "SIZE", "HITS", "MISSES", "JOINED"]),
            all.into_iter().map(row),
        )
    }
}
