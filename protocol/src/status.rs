//! The status of a seller's task.

use serde::{Deserialize, Serialize};

/// Where a seller says its task stands. A2A Task states use the same words.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TaskStatus {
    /// Queued.
    Submitted,
    /// Running.
    Working,
    /// Waiting for the buyer's input.
    InputRequired,
    /// Waiting for the buyer to authenticate.
    AuthRequired,
    /// Over, successfully.
    Completed,
    /// Over, with an error.
    Failed,
    /// Refused before it started.
    Rejected,
    /// Called off.
    Canceled,
    /// The seller does not know. This settles nothing.
    Unknown,
}

impl TaskStatus {
    /// Reads an AdCP status. A wait for the seller's own approval asks nothing of the buyer, so it is `Submitted`.
    pub fn parse(text: &str) -> Option<Self> {
        Some(match text {
            "submitted" | "requires_approval" | "pending_approval" => Self::Submitted,
            "working" => Self::Working,
            "input-required" => Self::InputRequired,
            "auth-required" => Self::AuthRequired,
            "completed" => Self::Completed,
            "failed" => Self::Failed,
            "rejected" => Self::Rejected,
            "canceled" => Self::Canceled,
            "unknown" => Self::Unknown,
            _ => return None,
        })
    }

    /// The name on the wire.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Submitted => "submitted",
            Self::Working => "working",
            Self::InputRequired => "input-required",
            Self::AuthRequired => "auth-required",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Rejected => "rejected",
            Self::Canceled => "canceled",
            Self::Unknown => "unknown",
        }
    }

    /// Whether the task is over.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Rejected | Self::Canceled)
    }

    /// Whether the task waits for the buyer.
    pub fn is_pause(self) -> bool {
        matches!(self, Self::InputRequired | Self::AuthRequired)
    }
}
