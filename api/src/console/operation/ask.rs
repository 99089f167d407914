//! The pages that ask before something is done which cannot be undone. Each shows the order beside its button.

use adcp_ledger_core::{OperationView, State};
use axum::response::Response;
use maud::{Markup, html};

use super::{Action, Story, order, question};
use crate::console::{
    form::Form,
    parts::json_block,
    session::Visit,
    words::{is_purchase, standing},
};

pub(super) fn page(visit: &Visit, story: &Story, action: Action, form: &Form) -> Response {
    let operation = &story.operation;
    let (title, consequence) = words(action, operation);
    let seen = story.history.last().map_or(0, |last| last.version);
    let content = html! {
        section.verdict.plain.asking {
            form.answer method="post" action=(story.address()) {
                p.about { strong.id { (operation.natural_key) } " " (standing(operation)) }
                h1 { (title) }
                p.lead { (consequence) }
                (visit.csrf_field())
                input type="hidden" name="action" value=(action.name());
                input type="hidden" name="seen" value=(seen);
                @match action {
                    Action::Approve | Action::Decline => (form.note("Optional. The timeline keeps it.", false)),
                    Action::Answer | Action::Refuse => (pause_fields(visit, operation, action, form)),
                    Action::Resolve if operation.disputed => (dispute_fields(operation, form)),
                    Action::Resolve => (outcome_fields(operation, form)),
                    Action::Send | Action::Cancel | Action::Check => {}
                }
                .buttons {
                    @let style = action.style(operation);
                    button.(if style == "danger" { "danger solid" } else { "primary" }) { (action.label(operation)) }
                    a.button href=(story.address()) { "Go back" }
                }
            }
            (order::summary(operation))
        }
    };
    visit.page(title, content)
}

fn words(action: Action, operation: &OperationView) -> (&'static str, &'static str) {
    match action {
        Action::Send => ("Send this to the seller?", "Once the seller has it, it cannot be taken back."),
        Action::Approve => {
            ("Approve this?", "It goes to the seller exactly as shown, and cannot be taken back.")
        }
        Action::Decline => ("Decline this?", "It is canceled for good, and the seller never sees it."),
        Action::Cancel => ("Cancel this for good?", "It will never be sent, and cannot be brought back."),
        Action::Answer => (
            "Tell the seller to go ahead?",
            "The seller gets the order again as our yes, and may book it at once.",
        ),
        Action::Refuse => (
            "Decline the seller's question?",
            "The order is canceled here for good, and nobody can answer it afterwards. The seller is sent nothing, \
             because it could take any answer for a yes. Its question stays open, so tell your contact there.",
        ),
        Action::Resolve if operation.disputed => (
            "Close the dispute?",
            "Do this once you and the seller agree on what was booked. The outcome stays as it is.",
        ),
        Action::Resolve => ("What did you find out?", "This is final, and your systems are told of it."),
        Action::Check => ("Ask the seller now?", "This only asks. Nothing is sent again."),
    }
}

/// The form names the question that it answers, so that it cannot answer a later one.
fn pause_fields(visit: &Visit, operation: &OperationView, action: Action, form: &Form) -> Markup {
    let input = html! {
        textarea.code name="input" rows="4" spellcheck="false" placeholder=r#"{"ext": {"approved_by": "finance"}}"# {
            (form.get("input").unwrap_or_default())
        }
    };
    let key = html! { input type="password" name="recovery_key" autocomplete="off"; };
    let is_own = operation.principal == visit.auth.principal.id;
    html! {
        (question(operation))
        @if let Some(prompt) = operation.pause.as_ref().and_then(|pause| pause.details.as_ref()) {
            (json_block("The seller's prompt", prompt, "?show=operation", None))
        }
        input type="hidden" name="generation" value=[operation.pause.as_ref().map(|pause| pause.generation)];
        @if action == Action::Refuse { (form.note("Optional. The timeline keeps it, and the seller does not see it.", false)) }
        @if action == Action::Answer || is_own {
            details open[form.has_errors()] {
                summary { "For experts" }
                @if action == Action::Answer {
                    (form.field("input", "Changes to the request", "A JSON object. Each member replaces the request's member of that name. It is still a yes.", input))
                }
                @if is_own { (form.field("recovery_key", "Recovery key", "Only if the order was placed with one.", key)) }
            }
        }
    }
}

fn outcome_fields(operation: &OperationView, form: &Form) -> Markup {
    let choices = match is_purchase(operation) {
        true => [
            ("completed", "It was bought", "The seller booked it."),
            ("failed", "It was not bought", "The seller booked nothing."),
        ],
        false => [
            ("completed", "It was done", "The seller made the change."),
            ("failed", "It was not done", "The seller changed nothing."),
        ],
    };
    html! {
        fieldset.choices aria-label="Outcome" {
            @for (value, name, meaning) in choices {
                label {
                    input type="radio" name="outcome" value=(value) required checked[form.get("outcome") == Some(value)];
                    span { (name) small { (meaning) } }
                }
            }
        }
        (form.errors("outcome"))
        @if is_purchase(operation) { (form.input("media_buy_id", "Media buy id", "The seller's id for it, if it was bought.")) }
        (free_key(operation, form))
        (form.note("How you know. The timeline keeps it.", true))
    }
}

/// The form names the evidence that it was shown, so that it cannot close a dispute that has grown since.
fn dispute_fields(operation: &OperationView, form: &Form) -> Markup {
    let named = operation.other_media_buy_ids.iter().map(|id| (id.as_str(), id.as_str()));
    let may_stand = is_purchase(operation) && !operation.is(State::Completed) && named.len() > 0;
    html! {
        input type="hidden" name="outcome" value="reviewed";
        input type="hidden" name="evidence" value=[&operation.dispute_evidence];
        @if named.len() > 0 { p { "The seller has also named:" @for (id, _) in named.clone() { " " code { (id) } } } }
        @if may_stand {
            (form.select("media_buy_id", "The media buy that stands", "None of them", named))
            (free_key(operation, form))
        }
        (form.note("What was agreed. The timeline keeps it.", true))
    }
}

fn free_key(operation: &OperationView, form: &Form) -> Markup {
    html! {
        @if is_purchase(operation) && !operation.other_media_buy_ids.is_empty() {
            label.check {
                input type="checkbox" name="free_natural_key" checked[form.get("free_natural_key").is_some()];
                "The seller has named a buy, but I have confirmed that none stands. Let this order be bought again."
            }
            (form.errors("free_natural_key"))
        }
    }
}
