//! How large a batch should be on this device, and what becomes of one that fails.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ortyard_shared::{Code, Failure};

use super::model::{Model, Outcome};
use super::pool::{Budget, Size};
use crate::device::is_out_of_memory;

/// On a card, a batch stops growing when twice the size gains less than this, or takes too long.
const WORTHWHILE_GAIN: f64 = 1.1;
const LONGEST_BATCH: Duration = Duration::from_millis(100);
const MOST_DOUBLINGS: u32 = 8;

pub struct Batches {
    /// What the model asks for, which suits a CPU.
    base: Budget,
    cost: AtomicUsize,
}

impl Batches {
    /// Runs the model's sample, so that no job pays for the first run or finds the device broken.
    /// On a card, then times ever larger batches.
    pub fn warm_up<M: Model>(model: &M, on_card: bool) -> Result<Self, Failure> {
        let (base, (size, sample)) = (model.budget(), model.sample_piece()?);
        let time = |cost: usize| {
            let (batch, began) = (vec![&sample; (cost / size.length.max(1)).max(1)], Instant::now());
            model.run(&batch).map(|_| (batch.len(), began.elapsed()))
        };
        let cost = match time(0) {
            Err(failure) if failure.retryable || is_out_of_memory(&failure) => {
                return Err(Failure::new(Code::Unavailable, failure.message));
            }
            // The first run of a shape also chooses its kernels, so only the second is timed.
            Ok(_) if on_card && base.cost > 0 => best_cost(base.cost, |cost| time(cost).and_then(|_| time(cost)).ok()),
            Ok(_) => base.cost,
            Err(failure) => {
                // A made-up input need not suit every model.
                tracing::warn!(%failure, "the model loaded, but refused the made-up input of its warm-up");
                base.cost
            }
        };
        tracing::debug!(batch_cost = cost, "warmed up");
        Ok(Self { base, cost: AtomicUsize::new(cost) })
    }

    pub fn budget(&self) -> Budget {
        let cost = self.cost.load(Relaxed);
        // A batch has grown only as far as a run of its own costs about a tenth of it.
        let grown = if self.base.padding > 0 { cost.saturating_sub(self.base.cost) / 10 } else { 0 };
        Budget { cost, padding: self.base.padding + grown }
    }

    /// Halves a batch that fails until the bad piece is alone, so that it fails no other. A lack of
    /// memory also makes later batches smaller.
    pub fn run<M: Model>(&self, model: &M, pieces: &[&M::Piece], longest: Size) -> Vec<Outcome<M>> {
        match model.run(pieces) {
            Ok(answers) => answers.into_iter().map(Ok).collect(),
            // CUDA's errors outlast the run that caused them. Another process gets these jobs.
            Err(failure) if failure.retryable => panic!("{failure}"),
            Err(failure) if pieces.len() == 1 => vec![Err(failure)],
            Err(failure) => {
                if is_out_of_memory(&failure) {
                    self.cost.fetch_min(pieces.len() * longest.length / 2, Relaxed);
                }
                pieces.chunks(pieces.len().div_ceil(2)).flat_map(|half| self.run(model, half, longest)).collect()
            }
        }
    }
}

/// `time` runs a batch of a given cost, and returns its pieces and duration, or `None` if it failed.
fn best_cost(base: usize, time: impl Fn(usize) -> Option<(usize, Duration)>) -> usize {
    let (mut best, mut best_rate) = (base, 0.0);
    for cost in (0..=MOST_DOUBLINGS).map(|doublings| base << doublings) {
        let rate = time(cost)
            .filter(|(_, took)| *took <= LONGEST_BATCH)
            .map(|(pieces, took)| pieces as f64 / took.as_secs_f64());
        let Some(rate) = rate.filter(|rate| *rate > best_rate * WORTHWHILE_GAIN) else { break };
        (best, best_rate) = (cost, rate);
    }
    best
}

#[cfg(test)]
mod tests {
    use ortyard_shared::capability::Input;
    use ortyard_shared::frames::OutputKind;

    use super::super::Part;
    use super::*;

    #[test]
    fn the_budget_grows_while_that_pays() {
        let device = |fixed_us: u64, most: usize| {
            move |cost: usize| (cost <= most).then(|| (cost, Duration::from_micros(fixed_us + cost as u64)))
        };
        assert_eq!(best_cost(256, device(0, usize::MAX)), 256);
        assert_eq!(best_cost(256, device(2000, usize::MAX)), 16_384);
        assert_eq!(best_cost(256, device(2000, 3000)), 2048);
        assert_eq!(best_cost(256, device(90_000, usize::MAX)), 8192);
        assert_eq!(best_cost(256, device(0, 0)), 256);
    }

    /// A piece is the memory that it needs, and there is room for 10.
    struct Cramped;

    impl Model for Cramped {
        type Request = ();
        type Piece = u32;
        type Answer = u32;

        fn budget(&self) -> Budget {
            Budget { cost: 64, padding: 0 }
        }

        fn sample_piece(&self) -> Result<(Size, u32), Failure> {
            Ok((Size { group: 0, length: 1 }, 1))
        }

        fn split(&self, _: Input<'_>) -> Result<((), Vec<Part<Self>>), Failure> {
            unreachable!()
        }

        fn run(&self, pieces: &[&u32]) -> Result<Vec<u32>, Failure> {
            let full = "BFCArena::AllocateRawInternal Available memory of 1 is smaller than requested bytes of 2";
            let answers: Vec<u32> = pieces.iter().copied().copied().collect();
            if answers.iter().sum::<u32>() <= 10 {
                Ok(answers)
            } else {
                Err(crate::device::blame(ort::ErrorCode::RuntimeException, full, true))
            }
        }

        fn output(&self, _: &(), _: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure> {
            unreachable!()
        }
    }

    #[test]
    fn a_batch_is_split_before_lack_of_memory_fails_a_job() {
        let batches = Batches::warm_up(&Cramped, false).unwrap();
        let outcomes = batches.run(&Cramped, &[&1, &2, &3, &4, &5, &11, &7, &8], Size { group: 0, length: 8 });
        assert!(outcomes[5].as_ref().unwrap_err().message.starts_with("out of memory"));
        assert_eq!(outcomes.into_iter().flatten().collect::<Vec<_>>(), [1, 2, 3, 4, 5, 7, 8]);
        assert_eq!(batches.budget().cost, 8);
    }
}
