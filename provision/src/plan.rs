//! What a model needs against what is free. `doctor` prints this, and a worker places models by it.

use indicatif::HumanBytes;
use ortyard_shared::advert::Card;
use ortyard_shared::manifest::{GRAPH_FILE, GRAPH_FOLDER};
use serde::Serialize;

use crate::Home;
use crate::host::{cards, memory};

const MIB: u64 = 1 << 20;
/// A runner with ONNX Runtime and no model.
const RUNNER_RAM: u64 = 48 * MIB;
const TOKENIZER_RAM: u64 = 20 * MIB;
const LEAST_SLOT_RAM: u64 = 4 * MIB;
/// Allowances, not measurements: CUDA's context and libraries in main memory and on the card,
/// and room there for a batch.
const CUDA_RAM: u64 = 1024 * MIB;
const CUDA_VRAM: u64 = 600 * MIB;
const BATCH_VRAM: u64 = 512 * MIB;

/// The bytes of a model's files, by the way they weigh on memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    graph: u64,
    external_weights: u64,
    other: u64,
}

impl<'a> FromIterator<(&'a str, u64)> for Sizes {
    /// Takes each file's name in the manifest, and its size.
    fn from_iter<I: IntoIterator<Item = (&'a str, u64)>>(files: I) -> Self {
        let mut sizes = Self::default();
        for (name, size) in files {
            *match name {
                GRAPH_FILE => &mut sizes.graph,
                _ if name.starts_with(GRAPH_FOLDER) => &mut sizes.external_weights,
                _ => &mut sizes.other,
            } += size;
        }
        sizes
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Free {
    pub ram: u64,
    /// `None` on the CPU.
    pub vram: Option<u64>,
    pub disk: u64,
}

impl Free {
    pub fn now(home: &Home, card: Option<&Card>) -> Self {
        // A disk that cannot be measured is left to fail by itself.
        let disk = memory::free_disk(&home.models()).unwrap_or(u64::MAX);
        Self { ram: memory::free_ram(), vram: card.map(|card| cards::refreshed(card).memory_free), disk }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Need {
    pub needed_bytes: u64,
    pub free_bytes: u64,
}

impl Need {
    pub fn fits(&self) -> bool {
        self.needed_bytes <= self.free_bytes
    }
}

impl std::fmt::Display for Need {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} needed, {} free", HumanBytes(self.needed_bytes), HumanBytes(self.free_bytes))
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Plan {
    /// The runner's peak with `slots_fit` slots, or with one if none fits.
    pub ram: Need,
    pub vram: Option<Need>,
    pub disk: Need,
    pub slots_wanted: usize,
    pub slots_fit: usize,
}

impl Plan {
    /// The inputs of jobs are not counted. A model that is `cached` needs no more disk.
    pub fn new(sizes: Sizes, cached: bool, slots_wanted: usize, free: Free) -> Self {
        let weights = sizes.graph + sizes.external_weights;
        // A tokenizer unfolds into tables many times the size of its file.
        let tokenizer = if sizes.other > 0 { TOKENIZER_RAM + sizes.other * 14 } else { 0 };
        let loaded = RUNNER_RAM + sizes.graph * 115 / 100 + sizes.external_weights * 105 / 100 + tokenizer;
        let loaded = loaded + free.vram.map_or(0, |_| CUDA_RAM);
        // A slot's tensors grow with a model's width, and its weights about with the square of that.
        let slot = LEAST_SLOT_RAM.max((weights * MIB).isqrt());
        let vram = free.vram.map(|free_bytes| Need { needed_bytes: CUDA_VRAM + weights + BATCH_VRAM, free_bytes });
        let disk = Need { needed_bytes: if cached { 0 } else { weights + sizes.other }, free_bytes: free.disk };
        let rest_fits = vram.iter().chain([&disk]).all(Need::fits);
        let slots_in_ram = slots_wanted.min((free.ram.saturating_sub(loaded) / slot) as usize);
        let ram = Need { needed_bytes: loaded + slots_in_ram.max(1) as u64 * slot, free_bytes: free.ram };
        Self { ram, vram, disk, slots_wanted, slots_fit: if rest_fits { slots_in_ram } else { 0 } }
    }

    /// Each resource by name.
    pub fn needs(&self) -> impl Iterator<Item = (&'static str, Need)> {
        [("RAM", Some(self.ram)), ("VRAM", self.vram), ("disk", Some(self.disk))]
            .into_iter()
            .filter_map(|(name, need)| Some((name, need?)))
    }

    /// What there is too little of, if not even one slot fits.
    pub fn shortage(&self) -> Option<String> {
        let short = self.needs().filter(|(_, need)| !need.fits());
        short.map(|(name, need)| format!("{name}: {need}")).reduce(|all, next| format!("{all}; {next}"))
    }

    /// The most that a runner may allocate on its card: what is free, less CUDA's own share.
    pub fn arena_bytes(&self) -> Option<u64> {
        self.vram.map(|vram| vram.free_bytes.saturating_sub(CUDA_VRAM))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_plan_never_promises_more_than_is_free(
            graph in 0..2000 * MIB, ram in 0..4000 * MIB, vram in proptest::option::of(0..4000 * MIB), disk in 0..8000 * MIB,
            wanted in 1..64usize,
        ) {
            let plan = Plan::new([(GRAPH_FILE, graph)].into_iter().collect(), false, wanted, Free { ram, vram, disk });
            prop_assert!(plan.slots_fit <= wanted);
            prop_assert_eq!(plan.slots_fit == 0, plan.shortage().is_some());
        }
    }
}
