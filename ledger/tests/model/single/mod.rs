//! Two processes drive one purchase. Their steps, the seller's and the clock's interleave in every order.
//! Any callback or push that the seller has ever sent may arrive at any moment, any number of times, or never.
//! Each run also has a budget of [faults](world::Fault): crashes, stalls past a lease or the replay window,
//! lost requests, replies and commit acknowledgements, and the seller's errors.
//!
//! # What the promises assume
//!
//! - A request arrives, if at all, within the permit and the timeout.
//! - A seller that declares a replay window keeps it. Of one that lies, only a dispute is promised.
//! - A seller books and then answers with an error only when no other request is on the wire. With `trust_replay`,
//!   that error is also recorded before the next attempt.
//! - A refusal means that its request bought nothing, and a whole readback shows every buy made before it.
//! - The store commits each decision atomically, in series, and loses none.
//!
//! # When review is allowed
//!
//! With a seller that replays and can be read back, a run may rest in review only if nothing was bought, and:
//! a resume was cut off or turned down, or its pause expired; or there was a refusal, and some attempt stays
//! unaccounted for because its reply was lost or proved nothing; or faults used up the replay window or the
//! time until `send_before`.
//!
//! # What is left out
//!
//! The store and the reading of sellers' bytes, times finer than a lease (and so renewals and the size of
//! backoffs), clock skew, writes other than purchases, holds, adoption, restores, a reviewer's actions,
//! `retry_after`, authorization and revised artifacts. `tests/hostile.rs` throws those inputs at `decide`.

mod promises;
mod seller;
mod world;

use adcp_ledger_core::{
    protocol::Replay,
    rules::machine::{Policy, Reason, Source, State},
};

use self::{
    promises::{Check, check},
    seller::{Memory, Mishap, Mishap::*, Style, WINDOW},
    world::World,
};
use crate::clock::{NEVER, REVIEW_TICKS, TICK};

/// A state that a scenario must reach, to show that its promises are not kept by doing nothing.
type Landmark = (&'static str, fn(&Check, &World) -> bool);

#[derive(Clone, Copy)]
pub struct Scenario {
    style: Style,
    memory: Memory,
    /// If not, its replay is trusted.
    can_be_read_back: bool,
    /// Whether its terminal pushes are taken at their word.
    serializes: bool,
    mishaps: &'static [Mishap],
    /// Whether the host may try to cancel, at any moment.
    cancels: bool,
    /// In ticks.
    send_before: i64,
    /// In ticks.
    pause_ttl: i64,
    faults: u8,
    reaches: &'static [Landmark],
}

impl Scenario {
    fn declares(&self) -> Replay {
        if self.memory == Memory::None { Replay::Unsupported } else { Replay::Window(TICK * WINDOW.into()) }
    }

    fn policy(&self) -> Policy {
        Policy {
            credential: adcp_ledger_core::rules::machine::CredentialMark::NONE,
            lease: TICK,
            timeout: TICK,
            poll_interval: TICK / 2,
            resend_window: None,
            review_after: TICK * REVIEW_TICKS,
            pause_ttl: TICK * self.pause_ttl as u32,
            serializes_terminal_writes: self.serializes,
            trust_replay: !self.can_be_read_back,
        }
    }
}

const PLAIN: Scenario = Scenario {
    style: Style::Direct,
    memory: Memory::Replays,
    can_be_read_back: true,
    serializes: false,
    mishaps: &[Refuses, RateLimits, IsUnavailable, BooksThenIsUnavailable, BooksThenBreaks],
    cancels: false,
    send_before: NEVER,
    pause_ttl: NEVER,
    faults: 2,
    reaches: &[],
};

fn completed_by(world: &World, source: Source) -> bool {
    world.op.state() == State::Completed && world.op.settlement().is_some_and(|it| it.source == source)
}

fn in_review_for(world: &World, reason: Reason) -> bool {
    world.op.is_in_review() && world.op.reason() == Some(reason)
}

const RESENT: Landmark =
    ("a resend completes", |_, it| it.op.attempts > 1 && completed_by(it, Source::Direct));
const OVERLAP: Landmark = ("two requests are in flight", |_, it| it.requests_in_flight() > 1);
const FORGOTTEN: Landmark = ("in doubt, with the key forgotten", |_, it| {
    it.op.state() == State::DispatchUncertain && it.seller.would_buy_again()
});
const READ_BACK: Landmark = ("a readback completes", |_, it| completed_by(it, Source::Readback));
const CALLED_BACK: Landmark = ("a callback or push completes", |_, it| completed_by(it, Source::Callback));
const POLLED: Landmark = ("a poll completes", |_, it| completed_by(it, Source::Poll));
const FAILED: Landmark = ("it fails", |_, it| it.op.state() == State::Failed);
const UNCONFIRMED: Landmark = ("an attempt goes to review", |_, it| in_review_for(it, Reason::Unconfirmed));
const NO_RESULT: Landmark =
    ("a task ends without proof", |_, it| it.op.state() == State::TerminalResultPending);

#[test]
fn direct_seller_that_replays() {
    check(Scenario {
        faults: 3,
        reaches: &[RESENT, OVERLAP, FORGOTTEN, READ_BACK, FAILED, UNCONFIRMED],
        ..PLAIN
    });
}

#[test]
fn seller_that_cannot_be_read_back() {
    const BOUGHT: Landmark =
        ("a real buy goes to review", |_, it| it.op.is_in_review() && it.seller.buys == 1);
    check(Scenario { can_be_read_back: false, reaches: &[RESENT, FORGOTTEN, BOUGHT], ..PLAIN });
}

#[test]
fn seller_that_does_not_replay() {
    let reaches = &[CALLED_BACK, READ_BACK, UNCONFIRMED];
    check(Scenario { style: Style::Task, memory: Memory::None, reaches, ..PLAIN });
}

#[test]
fn seller_with_tasks_and_callbacks() {
    let reaches = &[CALLED_BACK, POLLED, READ_BACK, FAILED, NO_RESULT, OVERLAP, FORGOTTEN];
    check(Scenario {
        style: Style::Task,
        mishaps: &[Refuses, RateLimits, BooksThenBreaks],
        reaches,
        ..PLAIN
    });
}

#[test]
fn seller_that_claims_to_replay_and_books_twice() {
    const SECOND: Landmark =
        ("a second buy is disputed", |_, it| it.op.is_disputed() && it.op.state() == State::Completed);
    const HIDDEN: Landmark =
        ("a buy behind a failure is disputed", |_, it| it.op.is_disputed() && it.op.had_no_effect());
    let reaches = &[SECOND, HIDDEN];
    check(Scenario {
        style: Style::Task,
        memory: Memory::Lies,
        mishaps: &[Refuses],
        faults: 1,
        reaches,
        ..PLAIN
    });
}

#[test]
fn cancel_and_send_before() {
    const ASKED: Landmark = ("it is canceled after an attempt", |_, it| {
        it.op.attempts > 0 && it.op.settlement().is_some_and(|winner| winner.source == Source::Operator)
    });
    const LAPSED: Landmark =
        ("it lapses", |_, it| it.op.settlement().is_some_and(|winner| winner.source == Source::Ledger));
    let reaches = &[ASKED, LAPSED, RESENT];
    check(Scenario { cancels: true, send_before: 2, mishaps: &[RateLimits], faults: 3, reaches, ..PLAIN });
}

#[test]
fn open_a2a_task_with_stale_pushes() {
    let (mishaps, reaches) =
        (&[Refuses, RateLimits, BooksThenBreaks], &[POLLED, READ_BACK, FAILED, NO_RESULT]);
    check(Scenario { style: Style::Native { pauses: 0 }, mishaps, faults: 1, reaches, ..PLAIN });
}

#[test]
fn a2a_task_that_pauses_twice() {
    const BOTH: Landmark = ("both answers lead to a buy", |_, it| {
        it.seller.answers == [1, 1] && it.op.state() == State::Completed
    });
    const CUT_OFF: Landmark =
        ("a resume goes to review", |_, it| in_review_for(it, Reason::ResumeUnconfirmed));
    let (mishaps, reaches) = (&[Refuses, RateLimits], &[BOTH, CUT_OFF, FAILED]);
    check(Scenario { style: Style::Native { pauses: 2 }, mishaps, faults: 1, reaches, ..PLAIN });
}

#[test]
fn a2a_pause_that_expires_at_a_seller_whose_pushes_are_trusted() {
    const EXPIRED: Landmark = ("the pause expires", |_, it| in_review_for(it, Reason::PauseExpired));
    let (style, mishaps, reaches) = (Style::Native { pauses: 1 }, &[RateLimits], &[EXPIRED, CALLED_BACK]);
    check(Scenario { style, serializes: true, pause_ttl: 2, mishaps, faults: 1, reaches, ..PLAIN });
}
