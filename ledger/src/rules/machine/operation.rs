//! Everything about an operation that changes. Each state carries only its own data.

use adcp_ledger_protocol::{AdcpError, TaskStatus};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Reason, Source, State};
use crate::rules::{
    ids::{A2aContextId, A2aTaskId, Digest, LeaseId, MediaBuyId, OperationId, SellerTaskId},
    line::Place,
    money::Commitment,
    natural_key::KeyPlace,
};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// All that [`decide`](super::decide) reads and writes of one operation. While it decides, the phase is held apart.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Operation<P = Phase> {
    /// What the write does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub intent: Intent,
    /// What it adds to what its tenant owes. No decision of the machine reads it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub commitment: Commitment,
    /// When it was staged.
    pub created_at: Timestamp,
    /// Nothing is sent after this.
    pub send_before: Timestamp,
    /// How many attempts have been recorded.
    pub attempts: u32,
    /// How many pauses there have been.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pauses: u32,
    /// How often the clock had been put back when its times were set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub setbacks: u32,
    /// A purchase's place under its natural key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key_place: KeyPlace,
    /// Its place among the writes to the same thing, once it has one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub place: Option<Place>,
    /// The seller's polling handle. Once bound it never changes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub seller_task_id: Option<SellerTaskId>,
    /// The A2A Task. It is stored apart, sealed.
    #[serde(skip)]
    pub continuation: Option<Continuation>,
    /// The seller's last error, or the one that settled it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub error: Option<AdcpError>,
    /// Every buy other than the winner's that the seller has named for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub claimed_buys: Vec<MediaBuyId>,
    /// A stop to stage for its buy once it has settled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wanted_stop: Option<WantedStop>,
    /// What to do next, and when.
    #[serde(default, skip_serializing_if = "is_default")]
    pub agenda: Agenda,
    /// Whether it is open or settled, with what belongs to that.
    pub phase: P,
}

/// What a write does, as far as the rules care.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Intent {
    /// It creates a media buy.
    #[default]
    Purchase,
    /// It changes a media buy.
    Change {
        /// Whether it lifts a pause.
        resumes: bool,
        /// Whether doing it twice could add a package twice.
        adds: bool,
    },
    /// It pauses or cancels a media buy, and does nothing else.
    Stop {
        /// Which.
        stop: Stop,
        /// Whether the ledger wrote the request, and so may write it again for a newer revision.
        is_ledgers: bool,
    },
    /// Anything else. It cannot be read back.
    Other,
}

/// The two ways to stop a media buy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stop {
    /// Until it is resumed.
    Pause,
    /// For good.
    Cancel,
}

/// A stop that the ledger must stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WantedStop {
    /// Which.
    pub stop: Stop,
    /// The place of the stop that it repeats, so that it does not overtake what was asked for since.
    pub place: Option<i64>,
}

/// An operation is open until it has a winner, and then settled for good.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(clippy::large_enum_variant, reason = "a box would cost every decision an allocation")]
pub enum Phase {
    /// It has no winner.
    Open(Open),
    /// It has.
    Settled(Settlement),
}

/// What is known of an operation that has no winner.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Open {
    /// How far it has got.
    pub progress: Progress,
    /// Whose word it needs before it is sent.
    #[serde(skip_serializing_if = "is_default")]
    pub holds: Holds,
    /// When its governance token expires.
    #[serde(skip_serializing_if = "is_default")]
    pub governed_until: Option<Timestamp>,
    /// The attempts not shown to have had no effect. Attempt 0 stands for any that this ledger did not record.
    #[serde(skip_serializing_if = "is_default")]
    pub unaccounted: Vec<u32>,
    /// Who is on the wire.
    #[serde(skip_serializing_if = "is_default")]
    pub lease: Option<Lease>,
    /// The seller's own timestamp on the newest open status.
    #[serde(skip_serializing_if = "is_default")]
    pub observed_at: Option<Timestamp>,
    /// The buy that the seller has named as this write's, for a readback to confirm.
    #[serde(skip_serializing_if = "is_default")]
    pub named_buy: Option<MediaBuyId>,
    /// Whether the seller has spoken of success, in a message that could not settle.
    #[serde(skip_serializing_if = "is_default")]
    pub claimed_effect: bool,
    /// When the seller's books will have caught up with the doubtful refusals of the purchases that it replaces.
    #[serde(skip_serializing_if = "is_default")]
    pub refusals_listed_by: Option<Timestamp>,
    /// Within how many seconds of the first attempt the seller said that it had the write.
    #[serde(skip_serializing_if = "is_default")]
    pub taken_within: Option<u32>,
    /// When the seller was first heard to have approved it.
    #[serde(skip_serializing_if = "is_default")]
    pub approved_at: Option<Timestamp>,
    /// Whether the seller has said that its task is over, while its other words keep it open.
    #[serde(skip_serializing_if = "is_default")]
    pub is_said_to_be_over: bool,
    /// An error that sending again cannot mend, and the fingerprint of the credential that drew it.
    #[serde(skip_serializing_if = "is_default")]
    pub barred: Option<(Reason, u32)>,
    /// What stood in the way of the last contact.
    #[serde(skip_serializing_if = "is_default")]
    pub obstacle: Option<Reason>,
    /// The operation that is that obstacle, if one is.
    #[serde(skip_serializing_if = "is_default")]
    pub waits_for: Option<OperationId>,
    /// How long its outcome has been in doubt.
    #[serde(skip_serializing_if = "is_default")]
    pub doubt: Option<Doubt>,
    /// Something for the reviewer that proves nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub lead: Option<String>,
    /// Why the last call brought no answer. It is for people: no decision reads it.
    #[serde(skip_serializing_if = "is_default")]
    pub last_error: Option<String>,
}

/// How far an open operation has got.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Progress {
    /// It has provably not been executed.
    #[default]
    Unsent,
    /// It may have arrived, and the seller has not said that it has it. Only from here is it ever resent.
    Uncertain(Uncertain),
    /// The seller has queued it.
    Submitted,
    /// The seller is working on it.
    Working,
    /// The seller has named the buy, and has yet to commit.
    Unconfirmed {
        /// Whether the last readback showed the buy.
        is_listed: bool,
    },
    /// The seller has a question.
    Paused(Pause),
    /// It is said to be over, with no usable result.
    Over,
}

/// What decides whether a write that may have arrived goes out again.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Uncertain {
    /// What the answers so far allow.
    #[serde(skip_serializing_if = "is_default")]
    pub resend: Resend,
    /// When the first attempt that may have arrived began.
    #[serde(skip_serializing_if = "is_default")]
    pub first_sent_at: Option<Timestamp>,
    /// The end of the replay window, less its margin.
    #[serde(skip_serializing_if = "is_default")]
    pub resend_until: Option<Timestamp>,
    /// When the seller's books will have caught up with the last attempt. An earlier miss means nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub listed_by: Option<Timestamp>,
    /// The state to settle in once every attempt is accounted for, after a refusal.
    #[serde(skip_serializing_if = "is_default")]
    pub refused_as: Option<State>,
    /// An attempt whose refusal counts once a readback agrees.
    #[serde(skip_serializing_if = "is_default")]
    pub half_refused: Option<u32>,
}

/// Whether the frozen request may go out again, ordered from least to most strict.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resend {
    /// Inside the replay window.
    #[default]
    Allowed,
    /// After a readback has found nothing, or where there can be none and the seller's replay is trusted.
    AfterReadbackOrOnTrust,
    /// Only after a readback has found nothing. The seller answered with an error, and errors are not replayed.
    AfterReadback,
    /// Never.
    Never,
}

/// Whose word a write needs before it is sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Holds {
    /// Its caller's, who staged it with `hold`.
    pub dispatch: bool,
    /// An approver's.
    pub approval: bool,
    /// An operator's, since the ledger was restored from a backup.
    pub restored: bool,
}

/// Doubt about an outcome.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Doubt {
    /// The ledger may still find out by itself.
    Recent {
        /// When it began.
        since: Timestamp,
        /// When it goes to a person.
        review_at: Timestamp,
    },
    /// A person has been asked. The ledger keeps trying.
    InReview,
}

/// The right of one process to be on the wire for this operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lease {
    /// The holder's random token.
    pub id: LeaseId,
    /// When others may assume that the holder is dead.
    pub until: Timestamp,
    /// What is being sent.
    pub purpose: Purpose,
}

/// What a lease covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    /// The attempt of this number.
    Attempt(u32),
    /// The current pause's resume.
    Resume,
}

/// What to ask the seller, and when.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Agenda {
    /// Rises with each piece of news, so that the answer to an older question is known to be old.
    pub epoch: u32,
    /// What to ask before anything else is done.
    #[serde(skip_serializing_if = "is_default")]
    pub ask: Questions,
    /// When to contact the seller next.
    #[serde(skip_serializing_if = "is_default")]
    pub next_try: Option<Timestamp>,
    /// Contacts in a row that led nowhere.
    #[serde(skip_serializing_if = "is_default")]
    pub tries: u32,
    /// History entries that changed nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub idle_entries: u32,
}

/// Questions for the seller, in the order in which they are put.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Questions {
    /// Ask for the A2A Task.
    pub get_task: bool,
    /// Poll the seller's task.
    pub poll: bool,
    /// Read back.
    pub read_back: bool,
}

/// The seller's current question.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pause {
    /// `InputRequired` or `AuthRequired`.
    pub state: State,
    /// Counts the operation's pauses from 1.
    pub generation: u32,
    /// The seller's words.
    pub question: Option<String>,
    /// The seller's structured prompt, without secrets.
    pub details: Option<Value>,
    /// When it stops being resumable.
    pub expires_at: Timestamp,
    /// How far the answer has got.
    pub resume: Resume,
}

/// How far the answer to a pause has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Resume {
    /// The pause came without a native continuation.
    Impossible,
    /// The owner has not answered.
    Awaited,
    /// Nobody answered in time.
    Expired,
    /// The input is stored, and provably unsent.
    Stored,
    /// The input may have arrived, so it is never sent again.
    Sent,
}

/// The A2A Task behind an operation. It is a capability, so it is stored sealed.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Continuation {
    /// `Task.id`.
    pub task_id: A2aTaskId,
    /// `contextId`.
    pub context_id: Option<A2aContextId>,
    /// The attempt that opened it, if that is known.
    pub attempt: Option<u32>,
    /// Whether it may still have something to say.
    pub open: bool,
    /// Whether it has shown that it is the invocation that holds the key, by pausing or by being replayed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub holds_key: bool,
    /// Its state when last asked.
    pub state: TaskStatus,
    /// Its highest revision seen.
    pub revision: Option<u64>,
    /// Its status when last asked.
    pub status: Digest,
    /// The answer to the current pause.
    pub input: Option<Value>,
}

/// The winner.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Settlement {
    /// `Completed`, `Failed`, `Rejected` or `Canceled`.
    pub state: State,
    /// When it was committed.
    pub at: Timestamp,
    /// Who said it first.
    pub source: Source,
    /// What identifies the outcome across channels.
    pub fingerprint: Digest,
    /// The media buy that it created or changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub media_buy_id: Option<MediaBuyId>,
    /// The latest content published for it, where content can be revised.
    #[serde(default, skip_serializing_if = "is_default")]
    pub content: Option<Digest>,
    /// The stop that was asked of a purchase, for any other buy that it turns out to have made.
    #[serde(default, skip_serializing_if = "is_default")]
    pub standing_stop: Option<Stop>,
    /// What has been said against it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dispute: Dispute,
}

/// What has been said against a winner.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Dispute {
    /// Whether a person has yet to review it.
    pub is_open: bool,
    /// The rival outcomes already published, so that each is published once.
    pub rivals: Vec<Digest>,
    /// Whether a reviewer has said that none of the buys named stands.
    pub frees_key: bool,
}
