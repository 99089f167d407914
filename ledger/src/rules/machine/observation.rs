//! What a seller has said. Payloads stay outside: a decision needs only their digests.

use std::time::Duration;

use adcp_ledger_protocol::{AdcpError, ErrorClass, TaskStatus};
use jiff::Timestamp;
use serde_json::Value;

use super::{Source, State};
use crate::rules::ids::{A2aContextId, A2aTaskId, Digest, LeaseId, MediaBuyId, SellerTaskId};

/// One authenticated message from the seller.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Observation {
    /// How it came.
    pub channel: Channel,
    /// What it says.
    pub word: Word,
    /// The seller task that it names.
    pub task_id: Option<SellerTaskId>,
    /// The seller's own timestamp on it.
    pub at: Option<Timestamp>,
    /// Whether the seller marked it as a replay of its first response.
    pub replayed: bool,
    /// The A2A Task around it.
    pub native: Option<Native>,
}

impl Observation {
    /// A word with nothing around it.
    pub fn new(channel: Channel, word: Word) -> Self {
        Self { channel, word, task_id: None, at: None, replayed: false, native: None }
    }
}

/// How an observation came.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    /// As the reply to an attempt.
    Reply {
        /// Its number.
        attempt: u32,
    },
    /// As the reply to a resume.
    Resume {
        /// The token of the lease that it was sent under.
        lease: LeaseId,
    },
    /// As an AdCP webhook.
    Callback {
        /// Whether its body names this operation.
        addressed: bool,
    },
    /// As a native A2A push.
    Push,
    /// As the answer to a poll.
    Poll {
        /// The operation's epoch when it was asked.
        epoch: u32,
    },
    /// As the answer to `GetTask`.
    GetTask {
        /// The operation's epoch when it was asked.
        epoch: u32,
    },
}

impl Channel {
    /// The name that users know it by.
    pub fn source(self) -> Source {
        match self {
            Self::Reply { .. } => Source::Direct,
            Self::Resume { .. } => Source::Resume,
            Self::Callback { .. } | Self::Push => Source::Callback,
            Self::Poll { .. } | Self::GetTask { .. } => Source::Poll,
        }
    }
}

/// What an observation says.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Word {
    /// The task is `Submitted` or `Working`.
    Open(State),
    /// The task waits for the buyer.
    Paused {
        /// `InputRequired` or `AuthRequired`.
        state: State,
        /// The seller's words.
        question: Option<String>,
        /// The seller's structured prompt.
        details: Option<Value>,
    },
    /// A valid successful result.
    Completed(Commitment),
    /// The seller has made or changed this buy on paper, and has yet to commit.
    Unconfirmed(MediaBuyId),
    /// A person at the seller has approved this buy or its change. The booking follows, and can fail.
    Approved(MediaBuyId),
    /// A reply that refuses a change and also names its buy. It counts once a readback agrees.
    Equivocal(AdcpError),
    /// It ended without success.
    Ended {
        /// `Failed`, `Rejected` or `Canceled`.
        state: State,
        /// The most cautious of its errors.
        error: Option<AdcpError>,
    },
    /// It speaks of success, without a valid result.
    Unusable {
        /// The buy that it names all the same.
        media_buy_id: Option<MediaBuyId>,
    },
    /// It is about something else, or its status is unknown.
    Irrelevant,
    /// There was no answer.
    Silent {
        /// What that proves.
        silence: Silence,
        /// How long we were asked to wait.
        retry_after: Option<Duration>,
    },
}

impl Word {
    pub(super) fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Silent { retry_after, .. } => *retry_after,
            Self::Ended { error, .. } => error.as_ref()?.retry_after(),
            _ => None,
        }
    }

    /// Whether it is an error that a seller may give after it has booked.
    pub(super) fn may_follow_a_booking(&self) -> bool {
        matches!(self, Self::Ended { error: Some(error), .. } if error.class() >= ErrorClass::Outage)
    }

    pub(super) fn is_terminal(&self) -> bool {
        matches!(self, Self::Completed(_) | Self::Ended { .. } | Self::Unusable { .. })
    }
}

/// The ways in which a call can bring no answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Silence {
    /// Nothing left this process.
    NotSent,
    /// Our credential was refused before any handler ran.
    Unauthenticated,
    /// The call was turned away before any handler ran.
    TurnedAway,
    /// The request may have arrived, and nothing came back.
    Lost,
    /// Something on the way answered for the seller, or the seller answered like a gateway.
    Gateway,
    /// The seller answered with something that is not AdCP.
    Broken,
}

/// A successful result, by its digests.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Commitment {
    /// The digest of its commitment identity.
    pub fingerprint: Digest,
    /// The media buy that it created or changed.
    pub media_buy_id: Option<MediaBuyId>,
    /// Whether it amends a buy that already existed, although its tool can create one.
    pub is_amendment: bool,
    /// The digest of the A2A artifacts that carried it.
    pub artifacts: Option<Digest>,
    /// Whether those artifacts hold more than the result and a caption.
    pub has_extras: bool,
}

/// An A2A Task's identity and version.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Native {
    /// `Task.id`.
    pub task_id: A2aTaskId,
    /// `contextId`.
    pub context_id: Option<A2aContextId>,
    /// The Task's own state.
    pub state: TaskStatus,
    /// `metadata.revision`.
    pub revision: Option<u64>,
    /// The digest of its status.
    pub status: Digest,
}
