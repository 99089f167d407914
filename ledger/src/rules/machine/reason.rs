//! Why an operation is waiting, and what a person can do about it.

use serde::{Deserialize, Serialize};

use super::{Intent, Open, Operation, Progress, Resume};

/// Why an operation has not settled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// It waits for an explicit dispatch.
    Held,
    /// It waits for an operator's approval.
    AwaitingApproval,
    /// Sending is frozen.
    Frozen,
    /// An earlier write to the same thing must go first.
    WaitingItsTurn,
    /// Its governance token has expired.
    GovernanceExpired,
    /// Another purchase under its natural key may have bought after all.
    NaturalKeyHeld,
    /// It replaces a refused purchase, which the seller may have booked all the same.
    CheckingRefusal,
    /// It was open in the backup that the ledger was restored from.
    Restored,
    /// The seller lists the buy, and has not committed to it yet.
    SellerDeciding,
    /// The seller has taken the write, and its books do not show it.
    NotInForce,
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
    /// The seller wants something granted that our credential does not cover.
    AuthorizationRequired,
    /// The seller says that it is set up wrongly.
    SellerMisconfigured,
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
        use Reason::*;
        let is_a_wait = matches!(self, Held | AwaitingApproval | Frozen | WaitingItsTurn | ResumePending);
        !is_a_wait && !matches!(self, SellerUnreachable | SellerBusy | SellerDeciding)
    }

    /// Whether whatever ends the wait wakes the operation, which then tries at once.
    pub(super) fn ends_with_a_wake_up(self) -> bool {
        matches!(self, Self::Frozen | Self::WaitingItsTurn)
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Held => ("held", "It is held. Dispatch it, or cancel it."),
            Self::AwaitingApproval => (
                "awaiting-approval",
                "It waits for an operator other than its sender to approve or decline it.",
            ),
            Self::Frozen => ("frozen", "Sending is frozen. It goes out when an operator thaws the ledger."),
            Self::WaitingItsTurn => (
                "waiting-its-turn",
                "It waits for an earlier write to the same thing, and then goes out by itself.",
            ),
            Self::GovernanceExpired => (
                "governance-expired",
                "Its governance token has expired, so it is not sent. Dispatch this operation with a new token.",
            ),
            Self::NaturalKeyHeld => (
                "natural-key-held",
                "Another purchase under its natural key may have bought the order, so it is not sent. An \
                 operator must review that purchase.",
            ),
            Self::CheckingRefusal => (
                "checking-refusal",
                "An earlier purchase of this order was refused, and some sellers refuse after booking. It goes out \
                 by itself once the seller's list shows that nothing was booked. If the list cannot show that, an \
                 operator must ask the seller.",
            ),
            Self::Restored => (
                "restored",
                "The ledger was restored from a backup, and this write may have been sent or canceled since. \
                 An operator must dispatch it if it is still wanted, or else cancel or resolve it.",
            ),
            Self::SellerDeciding => (
                "seller-deciding",
                "The seller lists the media buy and has not confirmed it yet. The ledger keeps checking.",
            ),
            Self::NotInForce => (
                "not-in-force",
                "The seller has taken the write, and the media buy does not show it yet. If that lasts, ask the \
                 seller, then resolve the operation.",
            ),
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
            Self::AuthorizationRequired => (
                "authorization-required",
                "The seller knows our credential, and wants an authorization that it does not cover. Grant what \
                 its error asks for, then dispatch this operation.",
            ),
            Self::SellerMisconfigured => (
                "seller-misconfigured",
                "The seller says that it is set up wrongly, which only it can mend. Show it its error, and when \
                 it has mended that, dispatch this operation.",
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

impl Open {
    /// Why it has not settled, where there is more to say than its state.
    pub(super) fn reason<P>(&self, op: &Operation<P>) -> Option<Reason> {
        use Reason::{CredentialRefused, GovernanceExpired, NaturalKeyHeld, NotAuthorized, SellerMoved};
        // What a person can mend comes first, then doubt, then mere waiting.
        let mendable = self.obstacle.filter(|it| {
            matches!(it, CredentialRefused | NotAuthorized | SellerMoved | GovernanceExpired | NaturalKeyHeld)
                || matches!(it, Reason::AuthorizationRequired | Reason::SellerMisconfigured)
        });
        let standing = self.standing_reason(op);
        mendable.or(standing.filter(|reason| reason.is_doubt())).or(self.obstacle).or(standing)
    }

    fn standing_reason<P>(&self, op: &Operation<P>) -> Option<Reason> {
        let unless_followed = |reason| (!op.has_handle()).then_some(reason);
        match &self.progress {
            Progress::Unsent if self.holds.approval => Some(Reason::AwaitingApproval),
            Progress::Unsent => self.holds.dispatch.then_some(Reason::Held),
            Progress::Uncertain(_) if self.holds.restored => Some(Reason::Restored),
            Progress::Uncertain(_) if self.holds.approval => Some(Reason::AwaitingApproval),
            Progress::Uncertain(_) => {
                (self.lease.is_none() || self.unaccounted.len() > 1).then_some(Reason::Unconfirmed)
            }
            Progress::Submitted | Progress::Working | Progress::Unconfirmed { .. }
                if self.is_said_to_be_over =>
            {
                Some(Reason::ResultMissing)
            }
            Progress::Unconfirmed { .. } if self.approved_at.is_some() => Some(Reason::NotInForce),
            Progress::Submitted | Progress::Working => unless_followed(Reason::NoTaskId),
            Progress::Unconfirmed { is_listed: true } if op.intent == Intent::Purchase => {
                Some(Reason::SellerDeciding)
            }
            Progress::Unconfirmed { .. } => Some(Reason::NotInForce),
            Progress::Over => Some(Reason::ResultMissing),
            Progress::Paused(pause) => match pause.resume {
                Resume::Impossible => unless_followed(Reason::PauseNotResumable),
                Resume::Awaited => None,
                Resume::Expired => Some(Reason::PauseExpired),
                Resume::Sent if self.lease.is_none() => Some(Reason::ResumeUnconfirmed),
                Resume::Stored | Resume::Sent => Some(Reason::ResumePending),
            },
        }
    }
}
