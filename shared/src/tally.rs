//! Counts of what has happened to each model's jobs. Workers send what is new each second, and every
//! coordinator adds that up. So its counters never fall when a worker leaves, nor multiply with their number.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::frames::Batch;
use crate::{Code, Name, QuickMap};

const BOUNDS: usize = 24;
pub type Bounds = [f64; BOUNDS];

pub const SECONDS: Bounds = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0,
    120.0, 300.0, 900.0, 3600.0, 14_400.0, 43_200.0,
];
pub const PIECES: Bounds = [
    1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0, 32.0, 48.0, 64.0, 96.0, 128.0, 192.0, 256.0, 384.0, 512.0, 1024.0,
    2048.0, 4096.0, 8192.0, 16_384.0, 65_536.0,
];

#[derive(Clone, Copy)]
pub enum Stage {
    Admit,
    Queue,
    Load,
    Slot,
    Preprocess,
    Inference,
    Postprocess,
    Store,
    /// From admission to the result.
    Total,
}

pub const STAGES: [&str; 9] =
    ["admit", "queue", "load", "slot", "preprocess", "inference", "postprocess", "store", "total"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Histogram {
    /// Of the values up to each bound and above the one before, and then of the rest.
    pub counts: [u64; BOUNDS + 1],
    pub sum: f64,
    largest: f64,
}

impl Histogram {
    fn note(&mut self, bounds: &Bounds, value: f64) {
        self.counts[bounds.partition_point(|bound| *bound < value)] += 1;
        (self.sum, self.largest) = (self.sum + value, self.largest.max(value));
    }

    fn add(&mut self, more: &Self) {
        self.counts.iter_mut().zip(more.counts).for_each(|(count, more)| *count = count.saturating_add(more));
        (self.sum, self.largest) = (self.sum + more.sum, self.largest.max(more.largest));
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().fold(0, |sum, count| sum.saturating_add(*count))
    }

    /// As if the values were spread evenly within their bucket, up to the largest.
    pub fn quantile(&self, bounds: &Bounds, share: f64) -> Option<f64> {
        let (mut wanted, mut low) = (self.count() as f64 * share, 0.0);
        for (&count, &high) in self.counts.iter().zip(bounds) {
            if count > 0 && wanted <= count as f64 {
                return Some(low + (high.min(self.largest) - low) * wanted / count as f64);
            }
            (wanted, low) = (wanted - count as f64, high);
        }
        (self.count() > 0).then_some(self.largest)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub succeeded: u64,
    pub failed: HashMap<Code, u64>,
    pub stages: [Histogram; STAGES.len()],
    pub batch_pieces: Histogram,
    /// Tokens or elements that were run, and how many of those were padding.
    pub batch_cost: u64,
    pub batch_padding: u64,
    pub runner_deaths: u64,
}

impl Tally {
    pub fn ended(&mut self, failure: Option<Code>) {
        *failure.map_or(&mut self.succeeded, |code| self.failed.entry(code).or_default()) += 1;
    }

    pub fn took(&mut self, stage: Stage, time: Duration) {
        self.stages[stage as usize].note(&SECONDS, time.as_secs_f64());
    }

    pub fn ran(&mut self, batch: &Batch) {
        self.batch_pieces.note(&PIECES, batch.pieces as f64);
        (self.batch_cost, self.batch_padding) = (self.batch_cost + batch.cost, self.batch_padding + batch.padding);
    }

    pub fn add(&mut self, more: &Self) {
        let plus = |count: &mut u64, more: u64| *count = count.saturating_add(more);
        more.failed.iter().for_each(|(code, count)| plus(self.failed.entry(*code).or_default(), *count));
        self.stages.iter_mut().zip(&more.stages).for_each(|(stage, more)| stage.add(more));
        self.batch_pieces.add(&more.batch_pieces);
        plus(&mut self.succeeded, more.succeeded);
        plus(&mut self.batch_cost, more.batch_cost);
        plus(&mut self.batch_padding, more.batch_padding);
        plus(&mut self.runner_deaths, more.runner_deaths);
    }
}

/// By model.
#[derive(Default)]
pub struct Tallies(Mutex<QuickMap<Name, Tally>>);

impl Tallies {
    pub fn note(&self, model: &Name, note: impl FnOnce(&mut Tally)) {
        let mut tallies = self.0.lock().unwrap();
        match tallies.get_mut(model) {
            Some(tally) => note(tally),
            None => note(tallies.entry(model.clone()).or_default()),
        }
    }

    pub fn add(&self, more: &QuickMap<Name, Tally>) {
        more.iter().for_each(|(model, more)| self.note(model, |tally| tally.add(more)));
    }

    pub fn take(&self) -> QuickMap<Name, Tally> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub fn copy(&self) -> QuickMap<Name, Tally> {
        self.0.lock().unwrap().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_lies_in_the_bucket_of_its_value() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.quantile(&PIECES, 0.5), None);
        [1.0, 5.0, 6.0, 1e9].into_iter().for_each(|value| histogram.note(&PIECES, value));
        assert_eq!([0.25, 0.5, 0.99].map(|share| histogram.quantile(&PIECES, share).unwrap()), [1.0, 5.0, 1e9]);
        let mut frames = Histogram::default();
        frames.note(&SECONDS, 61.0);
        assert!((60.0..=61.0).contains(&frames.quantile(&SECONDS, 0.99).unwrap()));
    }
}
