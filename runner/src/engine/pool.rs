//! Waiting pieces of work, and the choice of the next batch among them.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

/// What decides which pieces may share a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    /// Only pieces of one group run together.
    pub group: u64,
    /// A batch costs its longest piece's length for every piece.
    pub length: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The cost past which a batch takes no further piece.
    pub cost: usize,
    /// How much of a batch's cost may be padding.
    pub padding: usize,
}

/// A piece's place in the queue. A job's pieces take one turn each, starting from the turn
/// being served, so a small job does not wait behind all of a large one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    turn: u64,
    arrival: u64,
}

type Key = (u8, Size, Place);

pub struct Pool<T> {
    by_size: BTreeMap<Key, T>,
    by_place: BTreeMap<(u8, Place), Size>,
    serving: u64,
    arrivals: u64,
    total_length: usize,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self { by_size: BTreeMap::new(), by_place: BTreeMap::new(), serving: 0, arrivals: 0, total_length: 0 }
    }
}

impl<T> Pool<T> {
    pub fn is_empty(&self) -> bool {
        self.by_place.is_empty()
    }

    pub fn best_rank(&self) -> Option<u8> {
        self.by_place.first_key_value().map(|((rank, _), _)| *rank)
    }

    /// Adds the pieces of one job. A lower `rank` goes first.
    pub fn add(&mut self, rank: u8, pieces: impl IntoIterator<Item = (Size, T)>) {
        self.arrivals += 1;
        for ((size, piece), turn) in pieces.into_iter().zip(self.serving + 1..) {
            let place = Place { turn, arrival: self.arrivals };
            self.total_length += size.length;
            self.by_place.insert((rank, place), size);
            self.by_size.insert((rank, size, place), piece);
        }
    }

    /// Takes the piece that is first in line, whatever its length, and fills the batch with those
    /// nearest to it in length. Leaves a share for each of `idle_slots` others.
    pub fn take_batch(&mut self, budget: Budget, idle_slots: usize) -> Vec<T> {
        let Some((&(rank, place), &first)) = self.by_place.first_key_value() else { return Vec::new() };
        let max_cost = budget.cost.min(self.total_length.div_ceil(idle_slots + 1));
        self.serving = self.serving.max(place.turn);
        let mut batch = vec![self.remove((rank, first, place))];
        let (mut longest, mut filled) = (first.length, first.length);
        let middle = (rank, first, Place::default());
        loop {
            let shorter = self.by_size.range(..middle).next_back();
            let longer = self.by_size.range((Excluded(middle), Unbounded)).next();
            let padded = |&(key, _): &(&Key, &T)| {
                let cost = longest.max(key.1.length) * (batch.len() + 1);
                let padding = cost - filled - key.1.length;
                let fits = (key.0, key.1.group) == (rank, first.group) && cost <= max_cost && padding <= budget.padding;
                fits.then_some((padding, *key))
            };
            let Some((_, (_, size, _))) = shorter.iter().chain(&longer).filter_map(padded).min() else { return batch };
            let (&key, _) = self.by_size.range((rank, size, Place::default())..).next().expect("just seen");
            batch.push(self.remove(key));
            longest = longest.max(size.length);
            filled += size.length;
        }
    }

    fn remove(&mut self, key @ (rank, size, place): Key) -> T {
        self.total_length -= size.length;
        self.by_place.remove(&(rank, place));
        self.by_size.remove(&key).expect("both maps hold every piece")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BUDGET: Budget = Budget { cost: 256, padding: 16 };

    fn add(pool: &mut Pool<usize>, rank: u8, lengths: &[usize]) {
        pool.add(rank, lengths.iter().map(|&length| (Size { group: 0, length }, length)));
    }

    #[test]
    fn a_long_piece_is_not_starved_by_short_ones_nor_a_small_job_by_a_large_one() {
        let mut pool = Pool::default();
        add(&mut pool, 1, &[200; 1000]);
        assert_eq!(pool.take_batch(BUDGET, 0), [200]);
        for _ in 0..10 {
            add(&mut pool, 1, &[10]);
            let mut next_two = [pool.take_batch(BUDGET, 0), pool.take_batch(BUDGET, 0)];
            next_two.sort();
            assert_eq!(next_two, [[10], [200]]);
        }
        add(&mut pool, 0, &[7]);
        assert_eq!(pool.take_batch(BUDGET, 0), [7]);
    }

    #[test]
    fn idle_slots_get_a_share() {
        let mut pool = Pool::default();
        add(&mut pool, 0, &[10; 8]);
        assert_eq!(pool.take_batch(BUDGET, 1).len(), 4);
        assert_eq!(pool.take_batch(BUDGET, 0).len(), 4);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn every_piece_runs_once_within_the_budget(
            jobs in prop::collection::vec((0..2u8, prop::collection::vec((0..2u64, 0..300usize), 1..20)), 1..20),
            idle_slots in 0..3usize,
        ) {
            let (mut pool, mut added, mut taken) = (Pool::default(), Vec::new(), Vec::new());
            for (rank, pieces) in jobs {
                let pieces: Vec<_> = pieces.into_iter().map(|(group, length)| (rank, Size { group, length })).collect();
                pool.add(rank, pieces.iter().map(|piece| (piece.1, *piece)));
                added.extend(pieces);
            }
            while !pool.is_empty() {
                let batch = pool.take_batch(BUDGET, idle_slots);
                let cost = batch.len() * batch.iter().map(|piece| piece.1.length).max().unwrap();
                prop_assert!(batch.len() == 1 || cost <= BUDGET.cost);
                prop_assert!(cost - batch.iter().map(|piece| piece.1.length).sum::<usize>() <= BUDGET.padding);
                prop_assert!(batch.iter().all(|piece| (piece.0, piece.1.group) == (batch[0].0, batch[0].1.group)));
                taken.extend(batch);
            }
            prop_assert!(taken.is_sorted_by_key(|piece| piece.0));
            added.sort();
            taken.sort();
            prop_assert_eq!(taken, added);
        }
    }
}
