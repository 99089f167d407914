//! Virtual time. The clock always reads [`NOW`], and a tick moves every stored time towards the past.
//! States that differ only in their absolute time are then one state, so runs of any length are covered.

use std::time::Duration;

use adcp_ledger_core::rules::machine::{Doubt, Operation, Phase, Progress};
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
    let mut deadlines = vec![Some(&mut op.send_before), op.agenda.next_try.as_mut()];
    if let Phase::Settled(winner) = &mut op.phase {
        shift(&mut winner.at, -1);
    } else if let Phase::Open(open) = &mut op.phase {
        deadlines.push(open.refusals_listed_by.as_mut());
        deadlines.push(open.lease.as_mut().map(|lease| &mut lease.until));
        if let Some(Doubt::Recent { since, review_at }) = &mut open.doubt {
            shift(since, -i64::from(REVIEW_TICKS));
            deadlines.push(Some(review_at));
        }
        match &mut open.progress {
            // The window's end is fixed by the first attempt and can only move closer, so its start is not needed again.
            Progress::Uncertain(it) => deadlines
                .extend([&mut it.first_sent_at, &mut it.resend_until, &mut it.listed_by].map(Option::as_mut)),
            Progress::Paused(pause) => deadlines.push(Some(&mut pause.expires_at)),
            _ => {}
        }
    }
    deadlines.into_iter().flatten().for_each(|time| shift(time, 0));
}
