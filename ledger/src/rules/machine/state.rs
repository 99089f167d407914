//! The names by which users know an operation's state, and who supplied it.

use std::fmt;

use serde::{Deserialize, Serialize};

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
