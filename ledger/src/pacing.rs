//! Keeping a repeated scan to a small share of the database's time.
//!
//! While another session holds a snapshot open, as a backup does, finished work stays in the
//! queues' indexes, and each scan from the head of a queue takes longer than the last.

use std::time::Duration;

use tokio::time::Instant;

/// When one kind of scan may run again.
pub struct Pacing {
    /// A scan that takes no longer than this earns no rest.
    free: Duration,
    rest_per_work: u32,
    longest_rest: Duration,
    previous: Duration,
    until: Instant,
}

impl Pacing {
    /// `longest_rest` is how late the scan may be at worst.
    pub fn new(longest_rest: Duration) -> Self {
        let free = Duration::from_millis(100);
        Self { free, rest_per_work: 20, longest_rest, previous: Duration::ZERO, until: Instant::now() }
    }

    /// For a scan from the head of a queue that only finds what a quicker one has passed over. It rests sooner.
    pub(crate) fn of_sweeps() -> Self {
        Self { free: Duration::from_millis(20), rest_per_work: 80, ..Self::new(Duration::from_secs(30)) }
    }

    /// Notes a scan that began at `started` and has just ended. One slow scan is taken for bad luck.
    pub fn note(&mut self, started: Instant) {
        let now = Instant::now();
        let took = (now - started).min(std::mem::replace(&mut self.previous, now - started));
        self.until = now + (took.saturating_sub(self.free) * self.rest_per_work).min(self.longest_rest);
    }

    /// What is left of the rest.
    pub fn left(&self) -> Duration {
        self.until.saturating_duration_since(Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_slow_scans_in_a_row_earn_a_rest_and_it_is_capped() {
        let mut pacing = Pacing::new(Duration::from_secs(600));
        let rests = [10, 10_100, 10_100, 100_000, 100_000, 0].map(|millis| {
            pacing.note(Instant::now() - Duration::from_millis(millis));
            (pacing.left().as_secs_f64() / 100.0).round()
        });
        assert_eq!(rests, [0.0, 0.0, 2.0, 2.0, 6.0, 0.0]);
    }
}
