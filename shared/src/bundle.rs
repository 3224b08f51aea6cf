//! `run` jobs, and the reports on them, that travel together in one message.

use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::cache::Reuse;
use crate::history::History;
use crate::job::Job;
use crate::{JobId, Name};

/// The first byte of every bundle. The encoding is not self-describing: raise this with any
/// change to the types below, to those in them, or to a cache's entries.
const FORMAT: u8 = 4;

/// Bundles stop growing at this size, far below the smallest usual message limit.
pub const BUNDLE_BYTES: usize = 256 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct JobBundle {
    /// The coordinator whose callers are waiting.
    pub coordinator: Name,
    pub jobs: Vec<(Job, History)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub id: JobId,
    pub news: News,
    /// The body of the chunk or result, ready for the caller.
    pub reply: Bytes,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    Chunk {
        seq: u32,
    },
    Finished {
        slot_time: Duration,
        reuse: Reuse,
    },
    /// A live session takes its pieces on `subject`, and wants those after `taken`. It is said again each heartbeat.
    Listening {
        subject: String,
        taken: u32,
    },
    /// Queue the job again after a pause.
    PutBack {
        history: History,
        pause: Duration,
    },
}

pub fn encode(value: &impl Serialize) -> Bytes {
    let mut encoded = vec![FORMAT];
    postcard::to_extend(value, &mut encoded).expect("bundles are plain data");
    encoded.into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    match bytes {
        [FORMAT, rest @ ..] => postcard::from_bytes(rest).context("malformed bundle"),
        _ => bail!("a bundle is not in format {FORMAT}: run one version of ortyard on coordinators and workers"),
    }
}

/// Cuts `items` into runs of at most `max_items` and `max_bytes`, in order. An item that is too
/// big for any run gets one to itself.
pub fn pack<T>(
    items: impl IntoIterator<Item = T>,
    max_items: usize,
    max_bytes: usize,
    size: impl Fn(&T) -> usize,
) -> Vec<Vec<T>> {
    let mut packs: Vec<Vec<T>> = Vec::new();
    let mut bytes = 0;
    for item in items {
        let item_bytes = size(&item);
        match packs.last_mut() {
            Some(pack) if pack.len() < max_items && bytes + item_bytes <= max_bytes => {
                bytes += item_bytes;
                pack.push(item);
            }
            _ => {
                bytes = item_bytes;
                packs.push(vec![item]);
            }
        }
    }
    packs
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn packing_keeps_order_and_limits(sizes in prop::collection::vec(0..150usize, 0..60), max_items in 1..8usize) {
            let packs = pack(sizes.clone(), max_items, 100, |size| *size);
            prop_assert_eq!(packs.concat(), sizes);
            for pack in packs {
                prop_assert!(pack.len() <= max_items);
                prop_assert!(pack.len() == 1 || pack.iter().sum::<usize>() <= 100);
            }
        }
    }
}
