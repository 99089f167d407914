//! The line of writes to one media buy, or to one creative or other named thing.
//!
//! Each write takes a place when it is ready to go. A place is a number that only rises, and a write
//! that names several things has the same place in each of their lines.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    ids::OperationId,
    machine::{Intent, Stop},
};

/// Only stops that keep failing to settle can fill this.
const MAX_STOPS: usize = 16;

/// A write's place in its lines.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    /// Later writes have higher numbers.
    pub number: i64,
    /// Whether later writes must wait for it.
    pub blocks: bool,
}

/// What the writes in one line must know of one another.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    /// The last place given out.
    pub last: i64,
    /// The last place from which a write other than a stop has gone out.
    pub last_sent: i64,
    /// The last place from which a write that resumes the buy has gone out.
    pub last_resumed: i64,
    /// The last stop that completed, and those that are open, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stops: Vec<LineStop>,
    /// The nearest write that blocks, ahead of the one for which this line was read.
    #[serde(skip)]
    pub ahead: Option<OperationId>,
}

/// A stop in a line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LineStop {
    /// Its place.
    pub place: i64,
    /// What it does.
    pub stop: Stop,
    /// Whether it has gone out.
    pub is_sent: bool,
}

/// The place behind every write in these lines.
pub fn next_place(lines: &[Line], now: Timestamp) -> i64 {
    lines.iter().map(|line| line.last + 1).fold(now.as_microsecond(), i64::max)
}

impl Line {
    pub(super) fn join(&mut self, place: i64, intent: Intent) {
        self.last = self.last.max(place);
        if let Intent::Stop { stop, .. } = intent {
            if self.stops.len() == MAX_STOPS {
                self.stops.remove(1);
            }
            self.stops.push(LineStop { place, stop, is_sent: false });
        }
    }

    pub(super) fn send(&mut self, place: i64, intent: Intent) {
        if intent.is_stop() {
            return self.stops.iter_mut().filter(|it| it.place == place).for_each(|it| it.is_sent = true);
        }
        self.last_sent = self.last_sent.max(place);
        if intent.resumes() {
            self.last_resumed = self.last_resumed.max(place);
        }
    }

    /// A stop that completed stands for those before it, and one that had no effect stands for nothing.
    pub(super) fn settle_stop(&mut self, place: i64, had_effect: bool) {
        self.stops.retain(|it| if had_effect { it.place >= place } else { it.place != place });
    }

    /// Whether a later write has gone out that this one would undo. Only a resume contradicts a stop.
    pub(super) fn has_overtaken(&self, place: i64, intent: Intent) -> bool {
        place < if intent.is_stop() { self.last_resumed } else { self.last_sent }
    }

    /// Whether a later stop has been asked for that this write would undo.
    pub(super) fn has_stopped(&self, place: i64, intent: Intent) -> bool {
        intent.resumes() && self.stops.iter().any(|stop| stop.place > place)
    }

    /// The stop that this write may have undone by landing after it, unless the buy has been resumed since.
    pub(super) fn stop_at_risk(&self, place: i64, intent: Intent) -> Option<LineStop> {
        let is_at_risk = |stop: &&LineStop| stop.is_sent && stop.place > place.max(self.last_resumed);
        self.stops.iter().rfind(is_at_risk).copied().filter(|_| intent.resumes())
    }
}
