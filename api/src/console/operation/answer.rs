//! "Did we buy it?", in plain words. It never says no unless the ledger has proof, of every try at the order.

use adcp_ledger_core::{OperationView, Reason, Source, State};

use super::Story;
use crate::console::words::{is_purchase, tone};

pub(super) struct Answer<'a> {
    pub(super) tone: &'static str,
    pub(super) headline: &'static str,
    /// How we know, or what is going on.
    pub(super) because: &'static str,
    /// Another try at the order that changes the answer.
    pub(super) see: Option<&'a OperationView>,
}

pub(super) fn answer(Story { operation, related, buy, .. }: &Story) -> Answer<'_> {
    let (headline, because) = of_its_own(operation);
    let own = Answer { tone: tone(&operation.state), headline, because, see: None };
    if operation.disputed {
        return Answer { tone: "bad", ..own };
    }
    if !is_purchase(operation) {
        return own;
    }
    if operation.is(State::Completed) {
        let (tone, headline) = match buy.as_ref().and_then(|buy| buy.status.as_deref()) {
            Some("canceled") => ("plain", "We bought it, and it has since been canceled."),
            Some("rejected") => ("warn", "We bought it, and the seller has since rejected it."),
            Some("paused") => ("busy", "We bought it, and it is paused."),
            _ => return own,
        };
        return Answer { tone, headline, ..own };
    }
    if operation.settled && operation.media_buy_id.is_some() {
        let because = "It was first settled as having bought nothing. The seller has since shown its media buy, which stands.";
        return Answer { tone: "warn", headline: "Yes, it was bought after all.", because, see: None };
    }
    let other = |holds: fn(&OperationView) -> bool| related.iter().find(|it| holds(it));
    let (tone, headline, see) =
        match (other(|it| it.settled && it.media_buy_id.is_some()), other(|it| !it.settled || it.disputed)) {
            (bought, _) if !operation.settled => return Answer { see: bought, ..own },
            (Some(bought), _) => ("busy", "This try bought nothing, but another did.", bought),
            (_, Some(open)) if open.unsent => {
                ("busy", "This try bought nothing, and another is waiting to go.", open)
            }
            (_, Some(open)) => ("warn", "This try bought nothing, but another may have.", open),
            (None, None) => return own,
        };
    Answer { tone, headline, because, see: Some(see) }
}

fn of_its_own(operation: &OperationView) -> (&'static str, &'static str) {
    let words = |purchase, other| if is_purchase(operation) { purchase } else { other };
    match State::parse(&operation.state) {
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
        Some(State::NeedsReview) if operation.unsent => (
            words("Nothing has been bought. It cannot be sent.", "Nothing has changed. It cannot be sent."),
            "The seller has not carried it out, and will not until someone helps.",
        ),
        Some(State::Staged) => (
            words("Not yet. Nothing has been bought.", "Not yet. Nothing has changed."),
            "It is stored, and the seller has not carried it out.",
        ),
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
            "The seller has stopped to ask a question.",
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
    }
}

fn how_we_know(operation: &OperationView) -> &'static str {
    let is_declined = operation.error.as_ref().is_some_and(|error| error.code() == "DECLINED");
    match operation.source {
        Some(Source::Direct) => "The seller said so in its reply.",
        Some(Source::Callback) => "The seller said so in an authenticated callback.",
        Some(Source::Poll) => "The seller said so when it was asked.",
        Some(Source::Resume) => "The seller said so in its reply to our answer.",
        Some(Source::Readback) => "The ledger found it among the seller's media buys.",
        Some(Source::Operator) if is_declined => "A person declined it.",
        Some(Source::Operator) if operation.is(State::Canceled) => "It was canceled before it ran.",
        Some(Source::Operator) => "A person recorded this outcome. Their note is in the timeline.",
        Some(Source::Ledger) | None => "The ledger settled it. The timeline says why.",
    }
}
