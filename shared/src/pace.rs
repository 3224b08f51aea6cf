//! How much quick work has just been finished, which is how much is safe to take on at once.
//!
//! A job's run time cannot be told from its input. So workers prefetch, and coordinators bundle,
//! only as much as they have just seen finish: both start from one, and grow as work proves quick.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How far back finished work counts, and so about how long prefetched work waits.
pub const HORIZON: Duration = Duration::from_millis(500);
const BUCKET: Duration = Duration::from_millis(25);

#[derive(Debug, Default)]
pub struct Pace {
    buckets: VecDeque<Bucket>,
}

#[derive(Debug)]
struct Bucket {
    opened: Instant,
    count: usize,
    slot_time: Duration,
}

impl Pace {
    pub fn record(&mut self, now: Instant, slot_time: Duration) {
        if slot_time >= HORIZON {
            return;
        }
        match self.buckets.back_mut() {
            Some(bucket) if now - bucket.opened < BUCKET => {
                bucket.count += 1;
                bucket.slot_time += slot_time;
            }
            _ => {
                self.buckets.retain(|bucket| now - bucket.opened < HORIZON);
                self.buckets.push_back(Bucket { opened: now, count: 1, slot_time });
            }
        }
    }

    fn recent(&self, now: Instant) -> impl Iterator<Item = &Bucket> {
        self.buckets.iter().filter(move |bucket| now - bucket.opened < HORIZON)
    }

    pub fn finished_lately(&self, now: Instant) -> usize {
        self.recent(now).map(|bucket| bucket.count).sum()
    }

    /// How many more like the recent ones would fill a slot for `time`; never more than were seen.
    pub fn fitting_in(&self, now: Instant, time: Duration) -> usize {
        let spent: Duration = self.recent(now).map(|bucket| bucket.slot_time).sum();
        (self.finished_lately(now) as f64 * time.div_duration_f64(spent.max(time))) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_quick_work_counts() {
        let (start, mut pace) = (Instant::now(), Pace::default());
        pace.record(start, Duration::from_secs(3));
        assert_eq!(pace.finished_lately(start), 0);
        for _ in 0..100 {
            pace.record(start, Duration::from_millis(4));
        }
        assert_eq!(pace.finished_lately(start), 100);
        assert_eq!(pace.fitting_in(start, Duration::from_millis(50)), 12);
        assert_eq!(pace.fitting_in(start, Duration::from_secs(9)), 100);
        assert_eq!(pace.finished_lately(start + HORIZON), 0);
    }
}
