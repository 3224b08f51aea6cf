//! Pauses that double with each failure in a row.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// No pause for no failure.
    pub fn after(self, failures: u32) -> Duration {
        let doubled = |times| self.first.saturating_mul(2u32.saturating_pow(times)).min(self.longest);
        failures.checked_sub(1).map_or(Duration::ZERO, doubled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest() {
        let backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(30) };
        assert_eq!([0, 1, 2, 4, 5, u32::MAX].map(|failures| backoff.after(failures).as_secs()), [0, 2, 4, 16, 30, 30]);
    }
}
