//! The ledger's states and reasons, in the words of someone who buys media.

use adcp_ledger_core::{OperationView, Reason, State, protocol::Release};
use maud::{Markup, html};

use super::parts::pill;

pub(super) fn is_purchase(operation: &OperationView) -> bool {
    Release::default().tool(&operation.tool).is_some_and(|tool| tool.is_purchase())
}

/// The colour of a state. Its name is always shown beside it.
pub(super) fn tone(state: &str) -> &'static str {
    match State::parse(state) {
        Some(State::Completed) => "good",
        Some(State::NeedsReview | State::DispatchUncertain | State::TerminalResultPending) | None => "warn",
        Some(State::InputRequired | State::AuthRequired) => "ask",
        Some(State::Failed | State::Rejected | State::Canceled) => "plain",
        Some(State::Staged | State::Dispatching | State::Submitted | State::Working) => "busy",
    }
}

pub(super) fn state_pill(state: &str) -> Markup {
    pill(tone(state), state)
}

pub(super) fn standing(operation: &OperationView) -> Markup {
    html! { (state_pill(&operation.state)) @if operation.disputed { " " (pill("bad", "disputed")) } }
}

/// A reason in a few words, and then what it means and what to do.
pub(super) fn reason(reason: Reason) -> (&'static str, &'static str) {
    match reason {
        Reason::Held => ("Held", "It is held until someone sends it or cancels it."),
        Reason::AwaitingApproval => {
            ("Needs approval", "An operator other than its sender must approve it before it is sent.")
        }
        Reason::Frozen => ("Sending is frozen", "It goes out when an operator ends the freeze."),
        Reason::WaitingItsTurn => (
            "Waiting its turn",
            "An earlier change to the same thing must finish. This one then goes out by itself.",
        ),
        Reason::GovernanceExpired => (
            "Authorization expired",
            "Its governance token has expired. The agent must send it again with a new one.",
        ),
        Reason::NaturalKeyHeld => (
            "May be bought already",
            "An earlier try at this order may have bought it, so this one is not sent. Review the earlier one.",
        ),
        Reason::CheckingRefusal => (
            "Checking an earlier try",
            "The seller refused an earlier try at this order. This one goes out once its list shows that it booked nothing.",
        ),
        Reason::Restored => (
            "Restored from a backup",
            "It may have been sent or canceled after the backup was made. Ask the seller, then send it, cancel it \
             or record what happened.",
        ),
        Reason::SellerDeciding => (
            "Seller is deciding",
            "The seller lists the buy and has not confirmed it. The ledger keeps checking.",
        ),
        Reason::NotInForce => (
            "Not in force yet",
            "The seller took the change, but the buy does not show it. If that lasts, ask the seller.",
        ),
        Reason::SellerUnreachable => (
            "Seller unreachable",
            "The seller cannot be reached. The ledger keeps trying until the order expires.",
        ),
        Reason::SellerBusy => (
            "Seller is busy",
            "The seller has asked us to wait. The ledger keeps trying until the order expires.",
        ),
        Reason::ResumePending => ("Answer on its way", "Our answer is being sent to the seller."),
        Reason::Unconfirmed => (
            "No answer from the seller",
            "The request may have reached the seller, which has not said what became of it. If that lasts, ask the \
             seller, and record what you find out.",
        ),
        Reason::NoTaskId => (
            "No way to follow it",
            "The seller took the request and gave no reference to follow it by. Ask the seller, and record what you \
             find out.",
        ),
        Reason::TaskUnanswered => (
            "Seller has gone quiet",
            "The seller no longer answers about it. Ask the seller, quoting its task id, and record what you find out.",
        ),
        Reason::ResultMissing => (
            "Result is missing",
            "The seller says that it has finished, but not with what result. Ask the seller what was booked, and \
             record it.",
        ),
        Reason::PauseNotResumable => (
            "Cannot be answered here",
            "The seller asked in a way that the ledger cannot answer. Settle it with the seller, and record the outcome.",
        ),
        Reason::PauseExpired => (
            "Question expired",
            "Nobody answered the seller in time. Have the seller finish or cancel it, and record the outcome.",
        ),
        Reason::ResumeUnconfirmed => (
            "Answer not confirmed",
            "Our answer may have reached the seller, so it is not sent again. Ask the seller, and record what you \
             find out.",
        ),
        Reason::AuthorizationRequired => (
            "Seller wants authorization",
            "The seller knows us, and wants a permission that we have not granted. Grant it, then dispatch this.",
        ),
        Reason::SellerMisconfigured => (
            "Seller is set up wrongly",
            "Only the seller can mend that. Show it the error, and dispatch this when it has.",
        ),
        Reason::CredentialRefused => (
            "Credential refused",
            "The seller refuses our credential. Whoever runs the ledger must renew it, and it then carries on.",
        ),
        Reason::NotAuthorized => (
            "No longer authorized",
            "Its sender may no longer use this seller or account. Whoever runs the ledger can restore that.",
        ),
        Reason::SellerMoved => (
            "Seller's address changed",
            "The seller's address has changed since this was ordered. Whoever runs the ledger can restore the old one.",
        ),
        Reason::ReplayUndeclared => (
            "Seller not set up",
            "The seller does not say how it treats a repeated request, so the ledger does not write to it. Whoever runs \
             the ledger can see the remedy with `adcp-ledger doctor`.",
        ),
    }
}

/// Why an open operation waits, in a few words.
pub(super) fn wait(operation: &OperationView) -> Option<&'static str> {
    let asks = || operation.pause.as_ref().map(|_| "The seller has a question");
    operation.reason_code.map(|code| reason(code).0).or_else(asks)
}
