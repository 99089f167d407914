//! Virtual time. The clock always reads [`NOW`], and a tick moves every stored time towards the past.
//! States that differ only in their absolute time are then one state, so runs of any length are covered.

use std::time::Duration;

use adcp_ledger_core::rules::machine::Operation;
use jiff::Timestamp;

pub const TICK: Duration = Duration::from_secs(100);
pub const NOW: Timestamp = Timestamp::constant(1_000_000, 0);
/// A time this many ticks away never comes.
pub const NEVER: i64 = 1000;
pub const REVIEW_TICKS: u32 = 2;

pub fn in_ticks(ticks: i64) -> Timestamp {
    Timestamp::constant(NOW.as_second() + ticks * TICK.as_secs() as i64, 0)
}

/// Rounds each time up to the grid, lets `elapsed` ticks pass, and forgets how long ago a deadline went by.
pub fn shift(op: &mut Operation, elapsed: i64) {
    let shift = |time: &mut Timestamp, earliest: i64| {
        let ticks = -(NOW.as_second() - time.as_second()).div_euclid(TICK.as_secs() as i64);
        *time = in_ticks(if ticks >= NEVER { NEVER } else { (ticks - elapsed).max(earliest) });
    };
    let deadlines = [
        Some(&mut op.send_before),
        op.next_try.as_mut(),
        op.review_at.as_mut(),
        op.resend_until.as_mut(),
        // The window's end is fixed by the first attempt and can only move closer, so its start is not needed again.
        op.first_sent_at.as_mut(),
        op.lease.as_mut().map(|lease| &mut lease.until),
        op.pause.as_mut().map(|pause| &mut pause.expires_at),
    ];
    deadlines.into_iter().flatten().for_each(|time| shift(time, 0));
    op.doubt_since.iter_mut().for_each(|time| shift(time, -i64::from(REVIEW_TICKS)));
}
