//! "Did we buy it?", in plain words. It never says no unless the ledger has proof.

use adcp_ledger_core::{OperationView, Reason, Source, State, protocol::Release};

pub(super) struct Answer {
    pub(super) tone: &'static str,
    pub(super) headline: &'static str,
    /// How we know, or what is going on.
    pub(super) because: &'static str,
}

pub(super) fn is_purchase(operation: &OperationView) -> bool {
    Release::default().tool(&operation.tool).is_some_and(|tool| tool.is_purchase())
}

pub(super) fn answer(operation: &OperationView) -> Answer {
    let words = |purchase, other| if is_purchase(operation) { purchase } else { other };
    let not_yet = words("Not yet. Nothing has been bought.", "Not yet. Nothing has changed.");
    let (headline, because) = match State::parse(&operation.state) {
        Some(State::Completed) if operation.disputed => (
            words("Yes, but it is disputed.", "It was done, but it is disputed."),
            "The seller has also reported another outcome or a second buy, so money may differ. Compare the \
             evidence with the seller, then close the dispute.",
        ),
        _ if operation.disputed => (
            "Perhaps. The outcome is disputed.",
            "It was settled as having no effect, but the seller has also said otherwise, so money may have been \
             spent. Compare the evidence with the seller, then close the dispute.",
        ),
        Some(State::Completed) => (words("Yes, we bought it.", "Yes, it was done."), how_we_know(operation)),
        Some(State::Failed | State::Rejected | State::Canceled) => {
            (words("No, this bought nothing.", "No, this changed nothing."), how_we_know(operation))
        }
        Some(State::Staged) => (not_yet, "It is stored, and the seller has not executed it."),
        Some(State::Dispatching) => ("It is being sent now.", "The seller has not answered yet."),
        Some(State::Submitted | State::Working) => (
            "Not confirmed yet. The seller has it.",
            "The ledger follows it until the seller gives an outcome.",
        ),
        Some(State::InputRequired | State::AuthRequired) => (
            match operation.reason_code {
                Some(Reason::ResumePending | Reason::ResumeUnconfirmed) => {
                    "Not confirmed yet. We have answered."
                }
                _ => "Not yet. The seller is waiting for us.",
            },
            "The task is paused at the seller.",
        ),
        Some(State::NeedsReview) => (
            "We do not know. A person must find out.",
            words("Do not buy it again by other means until you know.", "The ledger keeps asking meanwhile."),
        ),
        Some(State::DispatchUncertain | State::TerminalResultPending) => (
            "We do not know yet.",
            words(
                "The ledger is finding out. Do not buy it again by other means.",
                "The ledger is finding out.",
            ),
        ),
        None => {
            ("This release cannot tell.", "A newer release has moved it. Open it in that release's console.")
        }
    };
    let tone = if operation.disputed { "bad" } else { super::parts::tone(&operation.state) };
    Answer { tone, headline, because }
}

fn how_we_know(operation: &OperationView) -> &'static str {
    match operation.source {
        Some(Source::Direct) => "The seller said so in its reply.",
        Some(Source::Callback) => "The seller said so in an authenticated callback.",
        Some(Source::Poll) => "The seller said so when it was polled.",
        Some(Source::Resume) => "The seller said so in its reply to our answer.",
        Some(Source::Readback) => "The ledger found it among the seller's media buys.",
        Some(Source::Operator) if operation.is(State::Canceled) => "It was canceled before it ran.",
        Some(Source::Operator) => "A person resolved it. Their note is in the timeline.",
        Some(Source::Ledger) | None => "The ledger settled it. The timeline says why.",
    }
}
