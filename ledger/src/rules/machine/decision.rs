//! What comes of one input.

use std::borrow::Cow;

use jiff::Timestamp;

use super::Operation;
use crate::rules::{ids::MediaBuyId, line::Line, natural_key::KeyRefusal};

/// What must be committed, all together, in answer to one input.
#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    /// The operation afterwards. Its next due time is [`Operation::due_at`].
    pub next: Operation,
    /// The answer for whoever brought the input.
    pub verdict: Verdict,
    /// Its lines afterwards.
    pub lines: Vec<Line>,
    /// Everything else that it writes.
    pub effects: Effects,
}

/// What a decision writes beside the operation.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Effects {
    /// Lines for the history.
    pub entries: Vec<Entry>,
    /// Events for the outbox.
    pub events: Vec<EventKind>,
    /// What to do with the input's payload.
    pub keep: Keep,
    /// The buys that become the operation's. The commit checks that they have no other owner.
    pub owns: Vec<MediaBuyId>,
    /// A buy that was recorded as the operation's by mistake.
    pub disowns: Option<MediaBuyId>,
    /// The seller asked for quiet on this account until then.
    pub backoff_until: Option<Timestamp>,
    /// The ledger's own stop must be written again, for this revision.
    pub new_revision: Option<u64>,
}

/// How an input was taken.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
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
    /// A new purchase cannot have its natural key, and nothing is stored.
    KeyRefused(KeyRefusal),
}

/// Work that is due.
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
    /// Look for the write in the seller's books.
    ReadBack,
    /// Stage the stop that it wants.
    Stop,
}

/// What becomes of the payload that came with an input.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Keep {
    /// It is evidence only.
    #[default]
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
    /// A second person must approve it.
    ApprovalRequested,
    /// A new pause.
    Paused,
    /// Doubt has lasted too long.
    NeedsReview,
    /// Money may differ from what was settled.
    Disputed,
    /// The same commitment, with other or fuller content.
    Revised,
    /// The seller confirmed more money than was asked.
    Overcommitted,
}

impl EventKind {
    /// The last part of the CloudEvents type.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Settled => "settled",
            Self::ApprovalRequested => "approval_requested",
            Self::Paused => "paused",
            Self::NeedsReview => "needs_review",
            Self::Disputed => "disputed",
            Self::Revised => "revised",
            Self::Overcommitted => "overcommitted",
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
