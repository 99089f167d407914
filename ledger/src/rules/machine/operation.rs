//! Everything about an operation that changes.

use std::fmt;

use adcp_ledger_protocol::{AdcpError, TaskStatus};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Digest, Reason};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Where an operation stands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// Stored, and provably not executed.
    #[default]
    Staged,
    /// An attempt is recorded and leased.
    Dispatching,
    /// It may have been executed.
    DispatchUncertain,
    /// The seller has queued it.
    Submitted,
    /// The seller is working on it.
    Working,
    /// Paused at the seller, for input.
    InputRequired,
    /// Paused at the seller, for authentication.
    AuthRequired,
    /// Said to be over, with no usable result.
    TerminalResultPending,
    /// The ledger has not been able to find out. `reason` says what to do.
    NeedsReview,
    /// The write happened.
    Completed,
    /// The write provably did not happen.
    Failed,
    /// The seller declined the task.
    Rejected,
    /// Called off, without effect.
    Canceled,
}

impl State {
    /// Every state, the settled ones last.
    pub const ALL: [Self; 13] = [
        Self::Staged,
        Self::Dispatching,
        Self::DispatchUncertain,
        Self::Submitted,
        Self::Working,
        Self::InputRequired,
        Self::AuthRequired,
        Self::TerminalResultPending,
        Self::NeedsReview,
        Self::Completed,
        Self::Failed,
        Self::Rejected,
        Self::Canceled,
    ];

    /// The name that users see.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Staged => "staged",
            Self::Dispatching => "dispatching",
            Self::DispatchUncertain => "dispatch-uncertain",
            Self::Submitted => "submitted",
            Self::Working => "working",
            Self::InputRequired => "input-required",
            Self::AuthRequired => "auth-required",
            Self::TerminalResultPending => "terminal-result-pending",
            Self::NeedsReview => "needs-review",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Rejected => "rejected",
            Self::Canceled => "canceled",
        }
    }

    /// The state of this name.
    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.as_str() == name)
    }

    /// Whether it is final.
    pub fn is_settled(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Rejected | Self::Canceled)
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

/// Who supplied a piece of knowledge.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// The reply to the write.
    Direct,
    /// A webhook or an A2A push.
    Callback,
    /// A poll or an A2A `GetTask`.
    Poll,
    /// The reply to a resume.
    Resume,
    /// The seller's list of media buys.
    Readback,
    /// A person.
    Operator,
    /// The ledger's own timers.
    Ledger,
}

impl Source {
    /// The name that users see.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Callback => "callback",
            Self::Poll => "poll",
            Self::Resume => "resume",
            Self::Readback => "readback",
            Self::Operator => "operator",
            Self::Ledger => "ledger",
        }
    }
}

/// What kind of write it is, which decides how it can be read back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// It creates a media buy, which a readback can find.
    #[default]
    Purchase,
    /// It changes a media buy. A readback gives only a lead.
    Change,
    /// It cannot be read back.
    Other,
}

/// The right of one process to be on the wire for this operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lease {
    /// The holder's random token.
    pub id: u64,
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

/// Whether the frozen request may go out again, ordered from least to most strict.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resend {
    /// Inside the replay window.
    #[default]
    Allowed,
    /// Only after a whole readback has found no trace of it.
    AfterReadback,
    /// Never.
    Never,
}

/// Questions to put to the seller at once, in this order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Errands {
    /// Ask for the A2A Task.
    pub get_task: bool,
    /// Poll the seller's task.
    pub poll: bool,
    /// Read back.
    pub read_back: bool,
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

/// The seller's current question.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pause {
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
    /// Fields of a newer release, carried along untouched.
    #[serde(flatten)]
    pub newer: Map<String, Value>,
}

/// The A2A Task behind an operation. It is a capability, so it is stored sealed.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Continuation {
    /// `Task.id`.
    pub task_id: String,
    /// `contextId`.
    pub context_id: Option<String>,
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
    /// The owner's answer to the current pause.
    pub input: Option<Value>,
    /// Fields of a newer release, carried along untouched.
    #[serde(flatten)]
    pub newer: Map<String, Value>,
}

/// The winner.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Settlement {
    /// When it was committed.
    pub at: Timestamp,
    /// Who said it first.
    pub source: Source,
    /// What identifies the outcome across channels.
    pub fingerprint: Digest,
    /// The media buy that it created or changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub media_buy_id: Option<String>,
    /// The latest content published for it, where content can be revised.
    #[serde(default, skip_serializing_if = "is_default")]
    pub content: Option<Digest>,
    /// Fields of a newer release, carried along untouched.
    #[serde(flatten)]
    pub newer: Map<String, Value>,
}

/// The changing part of an operation: all that [`decide`](super::decide) reads and writes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Operation {
    /// What is known. It is never `NeedsReview`: see [`Operation::shown_state`].
    pub state: State,
    /// What kind of write it is.
    pub kind: Kind,
    /// When it was staged.
    pub created_at: Timestamp,
    /// Nothing is sent after this.
    pub send_before: Timestamp,
    /// Whether it waits for an explicit dispatch.
    #[serde(skip_serializing_if = "is_default")]
    pub held: bool,
    /// How many attempts have been recorded.
    pub attempts: u32,
    /// The attempts not shown to have had no effect. Attempt 0 stands for any that this ledger did not record.
    #[serde(skip_serializing_if = "is_default")]
    pub unaccounted: Vec<u32>,
    /// Who is on the wire.
    #[serde(skip_serializing_if = "is_default")]
    pub lease: Option<Lease>,
    /// When the first attempt that may have arrived began.
    #[serde(skip_serializing_if = "is_default")]
    pub first_sent_at: Option<Timestamp>,
    /// The end of the replay window, less its margin.
    #[serde(skip_serializing_if = "is_default")]
    pub resend_until: Option<Timestamp>,
    /// What the seller's answers allow.
    #[serde(skip_serializing_if = "is_default")]
    pub resend: Resend,
    /// The state to settle in once every attempt is accounted for, after a refusal.
    #[serde(skip_serializing_if = "is_default")]
    pub refused_as: Option<State>,
    /// The seller's last error.
    #[serde(skip_serializing_if = "is_default")]
    pub error: Option<AdcpError>,
    /// Why the last call brought no answer. It is for people: no decision reads it.
    #[serde(skip_serializing_if = "is_default")]
    pub trouble: Option<String>,
    /// The seller's polling handle. Once bound it never changes.
    #[serde(skip_serializing_if = "is_default")]
    pub seller_task_id: Option<String>,
    /// The seller's own timestamp on the newest open status.
    #[serde(skip_serializing_if = "is_default")]
    pub observed_at: Option<Timestamp>,
    /// Rises with each piece of news, so that the answer to an older question is known to be old.
    pub epoch: u32,
    /// What stood in the way of the last contact.
    #[serde(skip_serializing_if = "is_default")]
    pub obstacle: Option<Reason>,
    /// Since when the outcome has been in doubt.
    #[serde(skip_serializing_if = "is_default")]
    pub doubt_since: Option<Timestamp>,
    /// When that doubt goes to a person, unless it already has.
    #[serde(skip_serializing_if = "is_default")]
    pub review_at: Option<Timestamp>,
    /// Whether a person has been asked.
    #[serde(skip_serializing_if = "is_default")]
    pub in_review: bool,
    /// The buy that the seller's own completed reply named, for a readback to confirm.
    #[serde(skip_serializing_if = "is_default")]
    pub named_buy: Option<String>,
    /// Whether a hint has said that the write took effect.
    #[serde(skip_serializing_if = "is_default")]
    pub claimed_effect: bool,
    /// Every buy that a hint or a rival outcome has named.
    #[serde(skip_serializing_if = "is_default")]
    pub claimed_buys: Vec<String>,
    /// Something for the reviewer that proves nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub lead: Option<String>,
    /// How many pauses there have been.
    #[serde(skip_serializing_if = "is_default")]
    pub pauses: u32,
    /// The current pause.
    #[serde(skip_serializing_if = "is_default")]
    pub pause: Option<Pause>,
    /// The A2A Task. It is stored apart, sealed.
    #[serde(skip)]
    pub continuation: Option<Continuation>,
    /// The winner.
    #[serde(skip_serializing_if = "is_default")]
    pub settlement: Option<Settlement>,
    /// Whether a dispute is open.
    #[serde(skip_serializing_if = "is_default")]
    pub disputed: bool,
    /// The rival outcomes already published, so that each is published once.
    #[serde(skip_serializing_if = "is_default")]
    pub rivals: Vec<Digest>,
    /// What to ask the seller at once.
    #[serde(skip_serializing_if = "is_default")]
    pub errands: Errands,
    /// When to contact the seller next.
    #[serde(skip_serializing_if = "is_default")]
    pub next_try: Option<Timestamp>,
    /// Contacts in a row that led nowhere.
    #[serde(skip_serializing_if = "is_default")]
    pub tries: u32,
    /// History entries that changed nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub idle_entries: u32,
    /// Fields of a newer release, carried along untouched.
    #[serde(flatten)]
    pub newer: Map<String, Value>,
}

impl Operation {
    /// The state that users see. Review lies over what is known, because the ledger keeps trying there.
    pub fn shown_state(&self) -> State {
        if self.in_review { State::NeedsReview } else { self.state }
    }

    /// Whether it has a winner.
    pub fn is_settled(&self) -> bool {
        self.settlement.is_some()
    }

    /// Whether it is settled as a write that did not happen.
    pub fn had_no_effect(&self) -> bool {
        self.is_settled() && self.state != State::Completed
    }

    /// Whether a waiting caller should hear now: it is settled, in review, or paused with no answer under way.
    pub fn needs_attention(&self) -> bool {
        let unanswered = |pause: &Pause| !matches!(pause.resume, Resume::Stored | Resume::Sent);
        self.is_settled() || self.in_review || self.pause.as_ref().is_some_and(unanswered)
    }

    /// Whether it may have been sent, and the seller has not said that it has it.
    pub(super) fn is_undecided(&self) -> bool {
        matches!(self.state, State::Dispatching | State::DispatchUncertain)
    }

    /// Whether there is a seller task or an open A2A Task to ask about.
    pub(super) fn has_handle(&self) -> bool {
        self.seller_task_id.is_some() || self.has_open_task()
    }

    pub(super) fn has_open_task(&self) -> bool {
        self.continuation.as_ref().is_some_and(|task| task.open)
    }

    pub(super) fn resume(&self) -> Option<Resume> {
        self.pause.as_ref().map(|pause| pause.resume)
    }
}
