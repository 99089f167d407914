//! Why an operation is waiting, and what a person can do about it.

use serde::{Deserialize, Serialize};

use super::{Operation, Resume, State};

/// Why an operation has not settled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// It waits for an explicit dispatch.
    Held,
    /// The seller cannot be reached.
    SellerUnreachable,
    /// The seller asked us to wait.
    SellerBusy,
    /// A resume input is on its way.
    ResumePending,
    /// An attempt may have been executed.
    Unconfirmed,
    /// The seller took the write and gave no task id.
    NoTaskId,
    /// The seller no longer answers for the task.
    TaskUnanswered,
    /// The task is over and its result is missing or invalid.
    ResultMissing,
    /// The pause has no continuation.
    PauseNotResumable,
    /// Nobody answered the pause in time.
    PauseExpired,
    /// A resume may have arrived.
    ResumeUnconfirmed,
    /// The seller refuses our credential.
    CredentialRefused,
    /// The principal, seller or account is no longer authorized here.
    NotAuthorized,
    /// The seller's configured URL or protocol is not the one that the operation was staged for.
    SellerMoved,
    /// The seller does not say whether it replays.
    ReplayUndeclared,
}

impl Reason {
    /// The stable code.
    pub fn code(self) -> &'static str {
        self.words().0
    }

    /// What is going on and what to do, for a person.
    pub fn advice(self) -> &'static str {
        self.words().1
    }

    /// Whether it goes to review if it lasts.
    pub fn is_doubt(self) -> bool {
        !matches!(self, Self::Held | Self::SellerUnreachable | Self::SellerBusy | Self::ResumePending)
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Held => ("held", "It is held. Dispatch it, or cancel it."),
            Self::SellerUnreachable => {
                ("seller-unreachable", "The seller cannot be reached. The ledger retries until send_before.")
            }
            Self::SellerBusy => {
                ("seller-busy", "The seller asked us to wait. The ledger retries until send_before.")
            }
            Self::ResumePending => ("resume-pending", "The answer is stored, and a worker is sending it."),
            Self::Unconfirmed => (
                "unconfirmed",
                "The request may have been executed, and the seller has not said. Ask the seller whether it \
                 was, then resolve the operation as completed or failed.",
            ),
            Self::NoTaskId => (
                "no-task-id",
                "The seller accepted the request but gave no task id to poll. Ask the seller for the outcome, \
                 then resolve the operation.",
            ),
            Self::TaskUnanswered => (
                "task-unanswered",
                "The seller does not answer for its task. Ask the seller about the task id, then resolve the \
                 operation.",
            ),
            Self::ResultMissing => (
                "result-missing",
                "The seller says that the task is over, without a result that proves the outcome. Ask the \
                 seller what was booked, then resolve the operation.",
            ),
            Self::PauseNotResumable => (
                "pause-not-resumable",
                "The seller paused without a continuation, so no answer can be sent. Settle its question with \
                 the seller directly, then resolve the operation.",
            ),
            Self::PauseExpired => (
                "pause-expired",
                "The pause outlasted pause_ttl. Have the seller finish or cancel the task, or resolve the \
                 operation.",
            ),
            Self::ResumeUnconfirmed => (
                "resume-unconfirmed",
                "The answer to the pause may have arrived, so it is not sent again. Ask the seller what became \
                 of the task, then resolve the operation.",
            ),
            Self::CredentialRefused => (
                "credential-refused",
                "The seller refuses our credential. Renew it in the configuration; the ledger then carries on.",
            ),
            Self::NotAuthorized => (
                "not-authorized",
                "The principal, seller or account is no longer authorized here. Restore it, or cancel or \
                 resolve the operation.",
            ),
            Self::SellerMoved => (
                "seller-moved",
                "The seller's URL or protocol changed after staging, and replay does not carry over. Restore \
                 the old one, or cancel or resolve the operation.",
            ),
            Self::ReplayUndeclared => (
                "replay-undeclared",
                "The seller does not declare whether it replays, so nothing was sent. Set resend_window = \
                 \"0s\" for it to send each write once, or cancel the operation.",
            ),
        }
    }
}

impl Operation {
    /// Why it has not settled, where there is more to say than its state.
    pub fn reason(&self) -> Option<Reason> {
        use Reason::{CredentialRefused, NotAuthorized, SellerMoved};
        if self.is_settled() {
            return None;
        }
        // What the operator can mend comes first, then doubt, then mere waiting.
        let mendable =
            self.obstacle.filter(|it| matches!(it, CredentialRefused | NotAuthorized | SellerMoved));
        let standing = self.standing_reason();
        mendable.or(standing.filter(|reason| reason.is_doubt())).or(self.obstacle).or(standing)
    }

    fn standing_reason(&self) -> Option<Reason> {
        let has_handle = self.has_handle();
        match (self.state, self.resume()) {
            (State::Staged, _) => self.held.then_some(Reason::Held),
            (State::Dispatching, _) => (self.unaccounted.len() > 1).then_some(Reason::Unconfirmed),
            (State::DispatchUncertain, _) => Some(Reason::Unconfirmed),
            (State::TerminalResultPending, _) => Some(Reason::ResultMissing),
            (_, Some(Resume::Impossible)) => (!has_handle).then_some(Reason::PauseNotResumable),
            (_, Some(Resume::Awaited)) => None,
            (_, Some(Resume::Expired)) => Some(Reason::PauseExpired),
            (_, Some(Resume::Sent)) if self.lease.is_none() => Some(Reason::ResumeUnconfirmed),
            (_, Some(Resume::Stored | Resume::Sent)) => Some(Reason::ResumePending),
            (_, None) => (!has_handle).then_some(Reason::NoTaskId),
        }
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.reason().is_some_and(Reason::is_doubt)
    }
}
