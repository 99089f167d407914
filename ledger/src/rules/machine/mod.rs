//! The state machine. [`decide`] reads no clock, socket or database, so every channel obeys the
//! same rules and a model checker can run the real code.

mod actions;
mod following;
mod input;
mod operation;
mod pausing;
mod reason;
mod sending;
mod settling;
#[cfg(test)]
mod tests;
mod timing;

use std::{borrow::Cow, time::Duration};

use jiff::Timestamp;

pub use self::{
    input::{Action, Channel, Commitment, Finding, Input, Native, Observation, Resolution, Silence, Word},
    operation::{
        Continuation, Errands, Kind, Lease, Operation, Pause, Purpose, Resend, Resume, Settlement, Source,
        State,
    },
    reason::Reason,
};
pub use super::ids::Digest;

/// An operation that keeps hearing the same thing stops writing it down after this many entries.
const MAX_IDLE_ENTRIES: u32 = 100;

/// The timings that apply to one seller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Policy {
    /// How long an attempt or a resume is leased between renewals.
    pub lease: Duration,
    /// The longest that one call may take.
    pub timeout: Duration,
    /// The first wait before a poll or readback.
    pub poll_interval: Duration,
    /// A limit on the replay window that the seller declares.
    pub resend_window: Option<Duration>,
    /// How long doubt lasts before a person is asked.
    pub review_after: Duration,
    /// How long a pause can be resumed.
    pub pause_ttl: Duration,
    /// Whether a terminal A2A push with a revision can be taken at its word.
    pub serializes_terminal_writes: bool,
}

/// What must be committed, all together, in answer to one input.
#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    /// The operation afterwards. Its next due time is [`Operation::due_at`].
    pub next: Operation,
    /// The answer for whoever brought the input.
    pub verdict: Verdict,
    /// Lines for the history.
    pub entries: Vec<Entry>,
    /// Events for the outbox.
    pub events: Vec<EventKind>,
    /// What to do with the input's payload.
    pub keep: Keep,
    /// A media buy whose delivery must be watched from now on.
    pub watch: Option<String>,
    /// The seller asked for quiet on this account until then.
    pub hold_account_until: Option<Timestamp>,
}

/// How an input was taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// It was applied.
    Accepted,
    /// It repeats what is known.
    Duplicate,
    /// It is older than what is known.
    Stale,
    /// It is not authoritative, and is kept as a reason to ask the seller.
    Hint,
    /// It contradicts the winner, or names another task.
    Conflict,
    /// It cannot be applied yet. The sender should bring it again.
    NotYet,
    /// Once this decision is committed, the lease holder may send.
    Permit,
    /// The timer fired and there is work to do.
    Work(Work),
    /// The operation's state does not allow it, for this reason.
    Declined(&'static str),
}

/// A call that is due.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Work {
    /// Send or resend the frozen request.
    Send,
    /// Send the stored resume input.
    Resume,
    /// Ask for the A2A Task.
    GetTask,
    /// Poll the seller's task.
    Poll,
    /// Look for the write among the seller's media buys.
    ReadBack,
}

/// What becomes of the payload that came with an input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// It is evidence only.
    Nothing,
    /// It is the winner's result.
    Result,
    /// It is later content, kept beside the winner.
    Latest,
}

/// The events of an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum EventKind {
    /// The one settlement.
    Settled,
    /// A new pause.
    Paused,
    /// Doubt has lasted too long.
    NeedsReview,
    /// Money may differ from what was settled.
    Disputed,
    /// The same commitment, with other or fuller content.
    Revised,
}

impl EventKind {
    /// The last part of the CloudEvents type.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Settled => "settled",
            Self::Paused => "paused",
            Self::NeedsReview => "needs_review",
            Self::Disputed => "disputed",
            Self::Revised => "revised",
        }
    }
}

/// One line of history.
#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    /// `staged`, `attempt`, `observation`, `timer`, `action`, `settlement` or `dispute`.
    pub kind: &'static str,
    /// What happened, for a person.
    pub note: Cow<'static, str>,
}

/// Decides what one input does to one operation. `now` is the database's clock.
pub fn decide(operation: &Operation, input: &Input, policy: &Policy, now: Timestamp) -> Decision {
    let mut step = Step {
        op: operation.clone(),
        policy,
        now,
        entries: Vec::new(),
        events: Vec::new(),
        keep: Keep::Nothing,
        watch: None,
        hold_account_until: None,
    };
    let verdict = match input {
        Input::Timer => step.timer(),
        Input::Begin { lease, replay, account_held_until } => {
            step.begin(*lease, *replay, *account_held_until)
        }
        Input::BeginResume { lease } => step.begin_resume(*lease),
        Input::Renew { lease } => step.renew(*lease),
        Input::Blocked { reason, until } => step.blocked(*reason, *until),
        Input::Observed(seen) => step.observe(seen),
        Input::Mismatched(seen) => {
            step.hint(seen, Verdict::Conflict, "A callback's identities did not match.")
        }
        Input::ReadBack { epoch, finding } => step.read_back(*epoch, finding),
        Input::Acted(action) => step.act(action),
    };
    step.weigh_doubt();
    let Step { op: next, entries, events, keep, watch, hold_account_until, .. } = step;
    Decision { next, verdict, entries, events, keep, watch, hold_account_until }
}

/// A decision in the making.
struct Step<'a> {
    op: Operation,
    policy: &'a Policy,
    now: Timestamp,
    entries: Vec<Entry>,
    events: Vec<EventKind>,
    keep: Keep,
    watch: Option<String>,
    hold_account_until: Option<Timestamp>,
}

impl Step<'_> {
    fn observe(&mut self, seen: &Observation) -> Verdict {
        if let Some(wait) = seen.word.retry_after() {
            self.hold_account_until = Some(self.after(wait));
        }
        match seen.channel {
            Channel::Reply { attempt } => self.reply(attempt, seen),
            Channel::Resume { lease } => self.resume_reply(lease, seen),
            Channel::Callback { addressed } => self.callback(addressed, seen),
            Channel::Poll { epoch } => self.answer(Work::Poll, epoch, seen),
            Channel::GetTask { epoch } => self.answer(Work::GetTask, epoch, seen),
            Channel::Push => self.push(seen),
        }
    }

    fn note(&mut self, kind: &'static str, note: impl Into<Cow<'static, str>>) {
        self.entries.push(Entry { kind, note: note.into() });
    }

    /// Records an observation that changed nothing, within a bound, so that no seller can grow a history for ever.
    fn aside(&mut self, verdict: Verdict, note: &'static str) -> Verdict {
        if self.op.idle_entries < MAX_IDLE_ENTRIES {
            self.op.idle_entries += 1;
            self.note("observation", note);
        }
        verdict
    }

    fn after(&self, wait: Duration) -> Timestamp {
        timing::add(self.now, wait)
    }
}
