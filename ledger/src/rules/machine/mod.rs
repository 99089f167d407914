//! The state machine. [`decide`] reads no clock, socket or database, so every channel obeys the
//! same rules and a model checker can run the real code.
//!
//! An open operation is moved by `staging`, `sending`, `replies`, `following`, `pushes`, `pausing`,
//! `readback` and `actions`, until `settling` gives it a winner. From then on `settled` answers for it.

mod actions;
mod decision;
mod facts;
mod following;
mod format_1;
mod input;
mod observation;
mod operation;
mod ordering;
mod pausing;
mod pushes;
mod readback;
mod reason;
mod replies;
mod reviewing;
mod sending;
mod setback;
mod settled;
mod settling;
mod staging;
mod state;
#[cfg(test)]
mod tests;
mod timing;

use std::{borrow::Cow, time::Duration};

use jiff::Timestamp;

pub use self::{
    decision::{Decision, Effects, Entry, EventKind, Keep, Verdict, Work},
    input::{
        Action, Around, Begin, Finding, Input, Limited, Readback, Resolution, Shown, Staging, Standing,
        Token, Values,
    },
    observation::{Channel, Commitment, Native, Observation, Silence, Word},
    operation::{
        Agenda, Continuation, Dispute, Doubt, Holds, Intent, Lease, Open, Operation, Pause, Phase, Progress,
        Purpose, Questions, Resend, Resume, Settlement, Stop, Uncertain, WantedStop,
    },
    reason::Reason,
    state::{Source, State},
};
use super::line::Line;

/// An operation that keeps hearing the same thing stops writing it down after this many entries.
const MAX_IDLE_ENTRIES: u32 = 100;

/// The settings that apply to one seller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Policy {
    /// How long an attempt or a resume is leased between renewals.
    pub lease: Duration,
    /// The longest that one call may take.
    pub timeout: Duration,
    /// The first wait before a poll or readback, and how far the seller's list may lag.
    pub poll_interval: Duration,
    /// A limit on the replay window that the seller declares.
    pub resend_window: Option<Duration>,
    /// How long doubt lasts before a person is asked.
    pub review_after: Duration,
    /// How long a pause can be resumed.
    pub pause_ttl: Duration,
    /// Whether a terminal A2A push with a revision can be taken at its word.
    pub serializes_terminal_writes: bool,
    /// Whether a purchase in doubt is resent where no readback can be had.
    pub trust_replay: bool,
    /// Which credential is configured.
    pub credential: CredentialMark,
}

/// Enough about a credential to tell that it has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CredentialMark {
    /// Too few bits of its digest to recover it by.
    pub fingerprint: u32,
    /// Whether a token that the seller refuses is replaced by itself.
    pub is_renewed: bool,
}

impl CredentialMark {
    /// That of a seller with no credential.
    pub const NONE: Self = Self { fingerprint: 0, is_renewed: false };
}

/// Decides what one input does to one operation. `now` is the database's clock.
pub fn decide(
    operation: &Operation,
    around: &Around,
    input: &Input,
    policy: &Policy,
    now: Timestamp,
) -> Decision {
    let (op, phase) = operation.clone().swap_phase(());
    let (lines, effects) = (around.lines.clone(), Effects::default());
    let mut step = Step { op, phase: (), around, lines, policy, now, effects, winner: None };
    if let Input::Observed(seen) = input {
        step.effects.backoff_until = seen.word.retry_after().map(|wait| step.after(wait));
    }
    match phase {
        Phase::Open(open) => {
            let (mut step, ()) = step.enter(open);
            let verdict = step.take(input);
            let Some(winner) = step.winner.take() else {
                step.weigh_doubt();
                let blocks = step.blocks_its_line();
                return step.conclude(Phase::Open, blocks, verdict);
            };
            let (mut step, open) = step.enter(winner);
            step.weigh_what_came_before(&open);
            step.conclude(Phase::Settled, false, verdict)
        }
        Phase::Settled(winner) => {
            let (mut step, ()) = step.enter(winner);
            let verdict = step.take(input);
            step.conclude(Phase::Settled, false, verdict)
        }
    }
}

/// A decision in the making, for an operation in phase `P`.
struct Step<'a, P> {
    op: Operation<()>,
    phase: P,
    around: &'a Around,
    lines: Vec<Line>,
    policy: &'a Policy,
    now: Timestamp,
    effects: Effects,
    /// Set when this very step settles an open operation.
    winner: Option<Settlement>,
}

impl Step<'_, Open> {
    fn take(&mut self, input: &Input) -> Verdict {
        match input {
            Input::Stage(staging) => self.stage(staging),
            Input::Timer => self.timer(),
            Input::Begin(begin) => self.begin(*begin),
            Input::BeginResume { lease } => self.begin_resume(*lease),
            Input::Renew { lease } => self.renew(*lease),
            Input::Limited(limited) => self.limited(limited),
            Input::Blocked { reason, until } => self.blocked(*reason, *until),
            Input::Observed(seen) => match seen.channel {
                Channel::Reply { attempt } => self.reply(attempt, seen),
                Channel::Resume { lease } => self.resume_reply(lease, seen),
                Channel::Callback { addressed } => self.callback(addressed, seen),
                Channel::Poll { epoch } => self.answer(Work::Poll, epoch, seen),
                Channel::GetTask { epoch } => self.answer(Work::GetTask, epoch, seen),
                Channel::Push => self.push(seen),
            },
            Input::Mismatched(seen) => self.hint(seen, Verdict::Conflict, MISMATCHED),
            Input::ReadBack(readback) => self.read_back(readback),
            Input::StopStaged { .. } => Verdict::Stale,
            Input::Acted(action) => self.act(action),
        }
    }
}

impl Step<'_, Settlement> {
    fn take(&mut self, input: &Input) -> Verdict {
        match input {
            Input::Stage(_)
            | Input::Begin(_)
            | Input::Limited(_)
            | Input::BeginResume { .. }
            | Input::Renew { .. } => Verdict::Declined("it is settled"),
            Input::Timer => self.timer(),
            Input::Blocked { .. } => {
                self.ask_again_later();
                Verdict::Accepted
            }
            Input::Observed(seen) => self.observe(seen),
            Input::Mismatched(seen) => self.hint(seen, Verdict::Conflict, MISMATCHED),
            Input::ReadBack(readback) => self.read_back(readback),
            Input::StopStaged { stop, ids, others } => self.stop_staged(*stop, ids, *others),
            Input::Acted(action) => self.act(action),
        }
    }
}

const MISMATCHED: &str = "A callback's identities did not match.";

impl<'a, P> Step<'a, P> {
    /// The same step in another phase, and the phase that it leaves.
    fn enter<Q>(self, phase: Q) -> (Step<'a, Q>, P) {
        let Self { op, phase: left, around, lines, policy, now, effects, winner } = self;
        (Step { op, phase, around, lines, policy, now, effects, winner }, left)
    }

    fn conclude(mut self, wrap: fn(P) -> Phase, blocks: bool, verdict: Verdict) -> Decision {
        self.op.place.iter_mut().for_each(|place| place.blocks = blocks);
        let next = self.op.swap_phase(wrap(self.phase)).0;
        Decision { next, verdict, lines: self.lines, effects: self.effects }
    }

    fn note(&mut self, kind: &'static str, note: impl Into<Cow<'static, str>>) {
        self.effects.entries.push(Entry { kind, note: note.into() });
    }

    /// Records an observation that changed nothing, within a bound, so that no seller can grow a history for ever.
    fn aside(&mut self, verdict: Verdict, note: &'static str) -> Verdict {
        if self.op.agenda.idle_entries < MAX_IDLE_ENTRIES {
            self.op.agenda.idle_entries += 1;
            self.note("observation", note);
        }
        verdict
    }

    /// Routine answers leave no history; what the seller volunteers does.
    fn unchanged(&mut self, seen: &Observation, verdict: Verdict, note: &'static str) -> Verdict {
        if seen.channel.source() == Source::Poll { verdict } else { self.aside(verdict, note) }
    }
}
