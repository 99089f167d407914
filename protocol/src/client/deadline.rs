//! A deadline that also passes while the machine sleeps.

use std::time::{Duration, Instant, SystemTime};

/// A moment on both of the machine's clocks. The monotonic one stops while the machine is suspended, and the
/// calendar can be set back, so the time since is whichever of the two says more.
#[derive(Debug, Clone, Copy)]
pub struct Moment(Instant, SystemTime);

impl Moment {
    /// This moment.
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    /// The time since.
    pub fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    set: Moment,
    after: Duration,
}

impl Deadline {
    pub(super) fn at(instant: Instant) -> Self {
        let set = Moment::now();
        Self { set, after: instant.saturating_duration_since(set.0) }
    }

    pub(super) fn has_passed(self) -> bool {
        self.set.elapsed() >= self.after
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspension_counts_and_a_calendar_set_back_gains_nothing() {
        let (minute, hour) = (Duration::from_secs(60), Duration::from_secs(3600));
        let mut deadline = Deadline::at(Instant::now() + minute);
        assert!(!deadline.has_passed());
        deadline.set.1 -= hour;
        assert!(deadline.has_passed());

        let mut deadline = Deadline::at(Instant::now());
        deadline.set.1 += hour;
        assert!(deadline.has_passed());
    }
}
