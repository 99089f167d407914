//! Everything that can happen to an operation, and what else a decision may rely on.

use std::time::Duration;

use adcp_ledger_protocol::{AdcpError, Replay};
use jiff::Timestamp;
use serde_json::Value;

use super::{Observation, Reason, Stop};
use crate::rules::{
    ids::{LeaseId, MediaBuyId, OperationId},
    line::Line,
    natural_key::{Grounds, Holder},
};

/// One thing that happened.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Input {
    /// A caller hands in a new operation.
    Stage(Staging),
    /// The operation's due time came.
    Timer,
    /// A process is ready to send the frozen request.
    Begin(Begin),
    /// A process is ready to send the stored resume input.
    BeginResume {
        /// Its token for the lease.
        lease: LeaseId,
    },
    /// A lease holder is still waiting for its reply.
    Renew {
        /// Its token.
        lease: LeaseId,
    },
    /// A change was about to be sent, and its buy has moved so that the limits no longer allow that.
    Limited(Limited),
    /// Due work could not start.
    Blocked {
        /// Why not.
        reason: Reason,
        /// The earliest time to try again.
        until: Option<Timestamp>,
    },
    /// The seller said something, or failed to.
    Observed(Observation),
    /// The seller sent a callback that cannot count, because an identity in it is wrong or reused.
    Mismatched(Observation),
    /// A readback ended.
    ReadBack(Readback),
    /// The stop that it wanted has been staged.
    StopStaged {
        /// Which.
        stop: Stop,
        /// As these operations, one for each buy.
        ids: Vec<OperationId>,
        /// How many other buys had been named for it by then.
        others: usize,
    },
    /// A person or the host did something.
    Acted(Action),
}

/// How a new operation begins.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Staging {
    /// On what grounds a purchase asks for its natural key.
    pub grounds: Grounds,
    /// Whether a second person must approve it.
    pub needs_approval: bool,
    /// The first attempt, if it can share the staging commit.
    pub begin: Option<Begin>,
}

/// How the limits hold back a write that they had admitted.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Limited {
    /// A second person must approve it.
    NeedsApproval,
    /// It would pass a limit, as this error says.
    Refused(AdcpError),
}

/// A process's offer to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Begin {
    /// Its token for the lease.
    pub lease: LeaseId,
    /// What the seller declares now.
    pub replay: Replay,
}

/// What lies outside an operation and bears on it. The commit checks whatever a decision relied on, so
/// the default can be assumed, and the truth read only when that is refused.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Around {
    /// The other purchases under its natural key.
    pub holders: Vec<Holder>,
    /// The line of each thing that it writes to.
    pub lines: Vec<Line>,
    /// The buys in question that belong to another operation. Another tenant's operation is not named.
    pub owned: Vec<(MediaBuyId, Option<OperationId>)>,
    /// Whether sending to its seller is frozen.
    pub is_frozen: bool,
    /// Until when the seller has asked for quiet on its account.
    pub backoff_until: Option<Timestamp>,
}

/// One look at the seller's books.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Readback {
    /// The operation's epoch before it began.
    pub epoch: u32,
    /// When it began.
    pub began_at: Timestamp,
    /// What it found.
    pub finding: Finding,
}

/// The end of a readback.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Finding {
    /// These buys are the purchase's.
    Found(Vec<(MediaBuyId, Standing)>),
    /// The whole list was read where the purchase was sent, and nothing in it could be the purchase's.
    Nothing,
    /// This could be the purchase's, and is not provably so.
    Lead(String),
    /// How the buy that the write changes stands now.
    Shown(Shown),
    /// The books could not be read to their end this time.
    Failed,
    /// The seller has no way to show its books.
    Impossible,
}

/// What a listing says of a buy's commitment. Being listed is not being bought.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Standing {
    /// The seller has committed to it.
    Bought,
    /// It has yet to start, and the listing does not say whether it has been approved.
    MayAwaitApproval,
    /// The same, and the seller has written to it again, as booking it would.
    Changed {
        /// How long after it began to make it.
        after: Duration,
    },
    /// The seller has yet to commit.
    Unconfirmed,
    /// The seller turned it down before committing.
    Rejected,
    /// It was called off before the seller committed.
    Canceled,
}

/// A media buy, compared with a change to it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shown {
    /// Its id.
    pub media_buy_id: MediaBuyId,
    /// Whether it has the values asked for. Lifting a pause is judged by `is_running` instead.
    pub values: Values,
    /// Whether it can spend.
    pub is_running: bool,
    /// Its revision.
    pub revision: Option<u64>,
}

/// Whether a buy has the values that a change asked for, ordered so that the least favourable is the greatest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Values {
    /// None were asked for.
    NoneAsked,
    /// It has them all.
    Shown,
    /// Some cannot be compared, or only some of its additions are there.
    Unknown,
    /// It lacks some.
    Differ,
}

/// Something that a person or the host does.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Action {
    /// Releases a held operation.
    Release {
        /// Whether an operator asks. Nobody else can release what a restore has held.
        by_operator: bool,
        /// The governance token that comes with it.
        token: Option<Token>,
    },
    /// Lets a write go that needed a second person.
    Approve,
    /// Calls off such a write.
    Decline,
    /// Asks the seller now.
    Check,
    /// Calls off an operation that never ran.
    Cancel {
        /// Whether an operator asks. Nobody else can call off what a restore has held.
        by_operator: bool,
    },
    /// Asks for a purchase's buy to be stopped as soon as it exists.
    Stop(Stop),
    /// Answers the pause of this generation.
    Resume {
        /// The pause that the token belongs to.
        generation: u32,
        /// The members to put in place in the frozen request.
        input: Value,
    },
    /// Says no to the pause of this generation, by never answering it.
    DeclinePause {
        /// The pause that the token belongs to.
        generation: u32,
    },
    /// Settles by hand, or closes a dispute.
    Resolve(Resolution),
    /// The database came back from a backup, so sends may have been forgotten.
    Restored,
}

/// A governance token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Token {
    /// When it expires, if it says.
    pub expires_at: Option<Timestamp>,
}

/// A reviewer's conclusion.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Resolution {
    /// The write happened. Said of a purchase that a reviewer has completed, it corrects the buy's id.
    Completed {
        /// The buy, which a purchase must name.
        media_buy_id: Option<MediaBuyId>,
    },
    /// The write did not happen.
    Failed {
        /// Whether its natural key is free even though the seller has named a buy.
        frees_key: bool,
    },
    /// The dispute has been dealt with.
    Reviewed {
        /// The evidence that the reviewer saw.
        evidence: Option<String>,
        /// A buy that stands.
        stands: Option<MediaBuyId>,
        /// Whether no buy stands, so that the natural key is free.
        frees_key: bool,
    },
}
