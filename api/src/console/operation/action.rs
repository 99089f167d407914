//! What a person can do to an operation, and when. The ledger checks roles; pages only hide what would be refused.

use adcp_ledger_core::{OperationView, Reason, Role, State};
use maud::{Markup, html};

use crate::console::{
    parts::{link, operation_link},
    session::Visit,
};

#[derive(Clone, Copy, PartialEq)]
pub(in crate::console) enum Action {
    Send,
    Approve,
    /// Says yes to the seller's question.
    Answer,
    Resolve,
    Check,
    Decline,
    /// Says no to the seller's question.
    Refuse,
    Cancel,
}

impl Action {
    /// In the order in which they are offered.
    const ALL: [Self; 8] = [
        Self::Send,
        Self::Approve,
        Self::Answer,
        Self::Check,
        Self::Resolve,
        Self::Decline,
        Self::Refuse,
        Self::Cancel,
    ];

    pub(super) fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|action| action.name() == name)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Send => "dispatch",
            Self::Approve => "approve",
            Self::Answer => "resume",
            Self::Resolve => "resolve",
            Self::Check => "check",
            Self::Decline => "decline",
            Self::Refuse => "refuse",
            Self::Cancel => "cancel",
        }
    }

    pub(super) fn label(self, operation: &OperationView) -> &'static str {
        match self {
            Self::Send => "Send it to the seller",
            Self::Approve => "Approve",
            Self::Answer => "Yes, go ahead",
            Self::Resolve if operation.disputed => "Close the dispute",
            Self::Resolve => "Record the outcome",
            Self::Check => "Ask the seller now",
            Self::Decline => "Decline",
            Self::Refuse => "No, decline",
            Self::Cancel => "Cancel it for good",
        }
    }

    /// The class of its button.
    pub(super) fn style(self, operation: &OperationView) -> &'static str {
        match self {
            Self::Send | Self::Approve | Self::Answer => "primary",
            Self::Resolve if needs_review(operation) => "primary",
            Self::Resolve | Self::Check => "",
            Self::Decline | Self::Refuse | Self::Cancel => "danger",
        }
    }

    pub(super) fn is_offered(self, visit: &Visit, operation: &OperationView) -> bool {
        let (is_operator, is_own) =
            (visit.is(Role::Operator), operation.principal == visit.auth.principal.id);
        let waits = |reason| operation.reason_code == Some(reason);
        let may_approve = waits(Reason::AwaitingApproval) && is_operator && !is_own;
        let is_restored = waits(Reason::Restored) && is_operator;
        let is_unchecked = waits(Reason::CheckingRefusal) && operation.is(State::NeedsReview) && is_operator;
        let is_in_question = (!operation.settled && !operation.unsent) || operation.disputed;
        visit.is(Role::Buyer)
            && match self {
                Self::Send => waits(Reason::Held) || is_restored || is_unchecked,
                Self::Approve | Self::Decline => may_approve,
                Self::Answer | Self::Refuse => {
                    operation.pause.as_ref().is_some_and(|pause| pause.resumable) && (is_own || is_operator)
                }
                Self::Resolve => is_in_question && is_operator,
                Self::Check => is_in_question,
                Self::Cancel => (operation.unsent && !may_approve) || is_restored,
            }
    }

    /// The link to the page that asks first, if this visitor may go on from there.
    pub(in crate::console) fn offer(self, visit: &Visit, operation: &OperationView) -> Markup {
        let address = operation_link(&operation.tenant, &operation.id);
        html! {
            @if !self.is_offered(visit, operation) {
            } @else if self == Self::Check {
                form method="post" action=(address) {
                    (visit.csrf_field())
                    input type="hidden" name="action" value=(self.name());
                    button { (self.label(operation)) }
                }
            } @else {
                a.button.(self.style(operation)) href=(link(&address, [("do", self.name())])) { (self.label(operation)) "…" }
            }
        }
    }
}

fn needs_review(operation: &OperationView) -> bool {
    operation.disputed || (operation.is(State::NeedsReview) && !operation.unsent)
}

/// All that this visitor can do, and who can do what they cannot.
pub(super) fn offers(visit: &Visit, operation: &OperationView) -> Markup {
    let is_resumable = operation.pause.as_ref().is_some_and(|pause| pause.resumable);
    let cannot = |action: Action| !action.is_offered(visit, operation);
    html! {
        .buttons { @for action in Action::ALL { (action.offer(visit, operation)) } }
        @if needs_review(operation) && cannot(Action::Resolve) { p.hint { "Only an operator can record the outcome." } }
        @if is_resumable && cannot(Action::Answer) { p.hint { "Only an operator or " (operation.principal) ", who ordered it, can answer." } }
    }
}
