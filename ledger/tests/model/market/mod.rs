//! Several operations at one seller that keeps the protocol badly, under the real rules for natural keys,
//! for whose buy a listing shows, for a buy's line of writes and for limits.
//!
//! The agent hands in a scenario's writes in order, each at any moment. Each run has a budget of
//! [faults](world::Fault): crashes, stalls, lost messages, gateways' errors, the seller's [mishaps](Mishap), a
//! person's mistakes and a freeze.
//!
//! # What the promises assume
//!
//! - A write has arrived, if it ever does, and the seller's list shows it, one `poll_interval` after its attempt ended.
//! - A seller replays a write that it has queued, and any purchase that it answered without an error.
//! - A seller that turns down an order's terms has not booked it.
//! - A change does not land after the ledger has put it in review, or has found its values in place already. A
//!   resume that is still on the wire may.
//! - A change that the seller has queued, and whose reply was lost, lands before the next write is staged.
//! - Where there is no listing, refusals and people tell the truth.
//!
//! # What is left out
//!
//! The store, sellers' bytes, the replay window, A2A, revisions, restores and approvals.

mod ledger;
mod promises;
mod seller;
mod world;

use adcp_ledger_core::rules::{
    ids::OperationKey,
    machine::{Policy, Reason, Silence, Source, State},
};
use serde_json::{Value, json};
use uuid::Uuid;

use self::{
    Write::{AddPackage, Budget, Pause, Resume},
    promises::{Check, check},
    seller::{Mishap, Mishap::*},
    world::World,
};
use crate::clock::{REVIEW_TICKS, TICK};

const POLICY: Policy = Policy {
    credential: adcp_ledger_core::rules::machine::CredentialMark::NONE,
    lease: TICK,
    timeout: TICK,
    poll_interval: TICK,
    resend_window: None,
    review_after: TICK.saturating_mul(REVIEW_TICKS),
    pause_ttl: TICK,
    serializes_terminal_writes: false,
    trust_replay: false,
};

/// What the agent asks for. All but a purchase are about one buy that is live already.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Write {
    /// `order` is its natural key. Every purchase has the same terms.
    Purchase {
        order: u8,
    },
    Budget(u8),
    AddPackage,
    Pause,
    Resume,
}

impl Write {
    fn order(self) -> Option<u8> {
        if let Self::Purchase { order } = self { Some(order) } else { None }
    }

    fn request(self) -> Value {
        match self {
            Self::Purchase { .. } => json!({"packages": [{"product_id": "product", "budget": 10}]}),
            Self::Budget(budget) => json!({"packages": [{"package_id": "first", "budget": budget}]}),
            Self::AddPackage => json!({"new_packages": [{"product_id": "added", "budget": 1}]}),
            Self::Pause => json!({"paused": true}),
            Self::Resume => json!({"paused": false}),
        }
    }
}

fn marker(write: usize) -> OperationKey {
    OperationKey(Uuid::from_u128(write as u128 + 1))
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Listing {
    Marked,
    Unmarked,
    None,
}

/// A state that a scenario must reach, to show that its promises are not kept by doing nothing.
type Landmark = (&'static str, fn(&Check, &World) -> bool);

#[derive(Clone, Copy)]
pub struct Scenario {
    writes: &'static [Write],
    /// The write that is staged with `hold`, and released at any moment.
    held: Option<usize>,
    /// Whether the live buy runs at first.
    is_running: bool,
    listing: Listing,
    replays_changes: bool,
    calls_back: bool,
    mishaps: &'static [Mishap],
    /// How a call can be cut off.
    silences: &'static [Silence],
    has_reviewer: bool,
    freezes: bool,
    limit: Option<u8>,
    faults: u8,
    reaches: &'static [Landmark],
}

const ORDER: Write = Write::Purchase { order: 1 };
const OTHER_ORDER: Write = Write::Purchase { order: 2 };

const PLAIN: Scenario = Scenario {
    writes: &[ORDER],
    held: None,
    is_running: true,
    listing: Listing::Marked,
    replays_changes: false,
    calls_back: false,
    mishaps: &[Refuses, Queues, ActsThenErrs],
    silences: &[Silence::Lost],
    has_reviewer: false,
    freezes: false,
    limit: None,
    faults: 2,
    reaches: &[],
};

fn ended(world: &World, write: usize, state: State, source: Source) -> bool {
    let winner = world.ledger.rows.get(&write).and_then(|row| row.op.settlement());
    winner.is_some_and(|winner| winner.state == state && winner.source == source)
}

fn waits(world: &World, write: usize, reason: Reason) -> bool {
    world.ledger.rows.get(&write).is_some_and(|row| row.op.reason() == Some(reason))
}

const FOUND: Landmark = ("a readback completes", |_, it| ended(it, 0, State::Completed, Source::Readback));
const RESENT: Landmark = ("a resend completes", |_, it| {
    ended(it, 0, State::Completed, Source::Direct) && it.ledger.op(0).attempts > 1
});
const PLANNED_AGAIN: Landmark =
    ("the second write completes", |_, it| ended(it, 1, State::Completed, Source::Direct));
const IN_REVIEW: Landmark = ("a person is asked", |_, it| it.ledger.ops().any(|(_, op)| op.is_in_review()));
const STOPPED_BY_A_DISPUTE: Landmark =
    ("a dispute stops a successor", |_, it| waits(it, 1, Reason::NaturalKeyHeld));
const IN_LINE: Landmark = ("a write waits its turn", |_, it| waits(it, 1, Reason::WaitingItsTurn));
const STOPPED_AGAIN: Landmark = ("the ledger stops the buy again", |_, it| {
    it.ledger.rows.len() > it.record.handed_in && !it.seller.is_running
});

#[test]
fn seller_that_books_and_errs_and_lists_late() {
    let (mishaps, silences) =
        (&[Refuses, Queues, AsksForApproval, ActsThenErrs], &[Silence::Lost, Silence::Gateway]);
    for listing in [Listing::Marked, Listing::Unmarked] {
        check(Scenario {
            listing,
            mishaps,
            silences,
            calls_back: true,
            faults: 3,
            reaches: &[FOUND, RESENT],
            ..PLAIN
        });
    }
}

#[test]
fn two_plans_of_one_order() {
    let mishaps = &[Refuses, AsksForApproval, ActsThenErrs, ActsThenRefuses];
    for listing in [Listing::Marked, Listing::Unmarked] {
        let reaches = &[FOUND, PLANNED_AGAIN, STOPPED_BY_A_DISPUTE];
        check(Scenario { writes: &[ORDER, ORDER], listing, mishaps, reaches, ..PLAIN });
    }
}

#[test]
fn two_plans_of_one_order_with_a_reviewer_and_no_listing() {
    check(Scenario {
        writes: &[ORDER, ORDER],
        held: Some(1),
        listing: Listing::None,
        calls_back: true,
        has_reviewer: true,
        reaches: &[IN_REVIEW, PLANNED_AGAIN, STOPPED_BY_A_DISPUTE],
        ..PLAIN
    });
}

#[test]
fn two_orders_with_the_same_terms_and_no_markers() {
    let (writes, mishaps) = (&[ORDER, OTHER_ORDER], &[Refuses, ActsThenErrs]);
    let reaches = &[FOUND, RESENT, IN_REVIEW];
    check(Scenario { writes, mishaps, listing: Listing::Unmarked, has_reviewer: true, reaches, ..PLAIN });
}

#[test]
fn two_budgets_at_a_seller_that_replays_no_change() {
    for listing in [Listing::Marked, Listing::None] {
        check(Scenario { writes: &[Budget(50), Budget(5)], listing, reaches: &[RESENT, IN_LINE], ..PLAIN });
    }
}

#[test]
fn a_new_package_and_a_budget_during_a_freeze() {
    const FROZEN: Landmark = ("a write is frozen", |_, it| waits(it, 0, Reason::Frozen));
    let reaches = &[FOUND, RESENT, FROZEN];
    check(Scenario {
        writes: &[AddPackage, Budget(5), Pause],
        freezes: true,
        faults: 1,
        reaches: &reaches[2..],
        ..PLAIN
    });
    check(Scenario { writes: &[AddPackage, Budget(5)], freezes: true, reaches, ..PLAIN });
}

#[test]
fn a_resume_and_then_a_stop() {
    const SUPERSEDED: Landmark =
        ("the resume is superseded", |_, it| ended(it, 0, State::Canceled, Source::Readback));
    let writes = &[Resume, Pause];
    check(Scenario { writes, is_running: false, faults: 1, reaches: &[SUPERSEDED, STOPPED_AGAIN], ..PLAIN });
    check(Scenario { writes, faults: 1, reaches: &[STOPPED_AGAIN], ..PLAIN });
}

#[test]
fn a_stop_between_two_resumes() {
    check(Scenario {
        writes: &[Resume, Pause, Resume],
        is_running: false,
        faults: 1,
        reaches: &[STOPPED_AGAIN],
        ..PLAIN
    });
}

#[test]
fn writes_that_race_for_the_last_of_a_limit() {
    const REFUSED: Landmark =
        ("the second write is refused", |_, it| it.record.handed_in == 2 && it.ledger.rows.len() == 1);
    for writes in [&[ORDER, OTHER_ORDER], &[Budget(20), ORDER]] {
        check(Scenario { writes, limit: Some(15), reaches: &[REFUSED, PLANNED_AGAIN], ..PLAIN });
    }
}
