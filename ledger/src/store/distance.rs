//! How much of a commit is spent on the network, the disk and any standby, while the server could work on another.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// About as long as the server works on a batch.
const FAR_MICROS: u64 = 1600;

/// The least that commits have lately waited, in microseconds. A longer wait is more often a busy machine.
#[derive(Default)]
pub(super) struct Distance(AtomicU64);

impl Distance {
    pub(super) fn note(&self, waited: Duration) {
        let before = self.0.load(Relaxed);
        self.0.store((waited.as_micros() as u64).min(before + 4).min(2 * FAR_MICROS), Relaxed);
    }

    /// Whether two batches at a time would leave the server idle.
    pub(super) fn is_far(&self) -> bool {
        self.0.load(Relaxed) > FAR_MICROS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_far_only_while_no_commit_is_quick() {
        let distance = Distance::default();
        let after = |commits, millis| {
            (0..commits).for_each(|_| distance.note(Duration::from_millis(millis)));
            distance.is_far()
        };
        assert_eq!(
            [after(100, 50), after(1000, 2), after(1, 1), after(100, 50)],
            [false, true, false, false]
        );
    }
}
