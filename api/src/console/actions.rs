//! The forms that change something, and their handlers. The ledger checks roles; pages only hide what would be refused.

use adcp_ledger_core::{Caller, Error, OperationView, Outcome, PauseView, Role, State};
use axum::{
    body::Body,
    response::{IntoResponse, Redirect},
};
use maud::{Markup, html};

use super::{
    answer::is_purchase,
    layout::Page,
    operation,
    parts::{banner, card, link, operation_link, sentence},
    session::Visit,
};
use crate::{
    body::parse_json,
    problem::Problem,
    query::{Params, Steps},
};

/// What was typed into a form, so that a refusal does not lose it.
#[derive(Default)]
pub(super) struct Draft {
    outcome: Option<String>,
    media_buy_id: Option<String>,
    note: Option<String>,
    input: Option<String>,
}

pub(super) fn confirmation(action: &str) -> Option<&'static str> {
    match action {
        "check" => Some("Checked. The timeline has anything new that the seller said."),
        "dispatch" => Some("Released."),
        "cancel" => Some("Canceled."),
        "resolve" => Some("Resolved."),
        "resume" => Some("The answer is stored, and a worker sends it once."),
        _ => None,
    }
}

pub(super) async fn act(visit: Visit, Steps((tenant, id)): Steps<(String, String)>, body: Body) -> Page {
    let (caller, mut form) = (operation::caller(&visit, &tenant)?, visit.form(body).await?);
    let action = form.text("action").unwrap_or_default();
    let draft = Draft {
        outcome: form.text("outcome"),
        media_buy_id: form.text("media_buy_id"),
        note: form.text("note").map(|note| note.replace("\r\n", "\n")),
        input: form.text("input"),
    };
    let ledger = &visit.app.ledger;
    let outcome = match action.as_str() {
        "check" => ledger.check(&caller, &id).await,
        "dispatch" => ledger.dispatch(&caller, &id, None).await,
        "cancel" => ledger.cancel(&caller, &id).await,
        "resolve" => resolve(&visit, &caller, &id, &draft).await,
        "resume" => resume(&visit, &caller, &id, &draft, form).await,
        _ => Err(Error::invalid("/action", "is not known")),
    };
    let Err(error) = outcome else {
        return Ok(Redirect::to(&link(&operation_link(&tenant, &id), [("done", &*action)])).into_response());
    };
    let problem = Problem::from(error).for_client();
    let faults = problem.errors.iter().map(|it| {
        sentence(&format!(
            "{} {}",
            it.pointer.trim_start_matches('/').replace("media_buy_id", "the media buy id"),
            it.message
        ))
    });
    let words = if problem.errors.is_empty() {
        sentence(&problem.detail)
    } else {
        faults.collect::<Vec<_>>().join(" ")
    };
    let page = operation::render(&visit, &caller, &id, banner("bad", html! { (words) }), &draft).await?;
    Ok((problem.status_code(), page).into_response())
}

async fn resolve(visit: &Visit, caller: &Caller, id: &str, draft: &Draft) -> Result<OperationView, Error> {
    let outcome: Outcome = serde_json::from_value(draft.outcome.clone().into())
        .map_err(|_| Error::invalid("/outcome", "must be chosen"))?;
    let (buy, note) =
        (draft.media_buy_id.as_deref().map(str::trim), draft.note.as_deref().unwrap_or_default());
    let mut review = adcp_ledger_core::Review::new(outcome, note);
    review.media_buy_id = buy.map(Into::into);
    visit.app.ledger.resolve(caller, id, review).await
}

/// The resume token stays on the server. The form names the pause that it answers, so it cannot answer a later one.
async fn resume(
    visit: &Visit,
    caller: &Caller,
    id: &str,
    draft: &Draft,
    mut form: Params,
) -> Result<OperationView, Error> {
    let ledger = &visit.app.ledger;
    let current =
        ledger.pause(caller, id, form.text("recovery_key").as_deref()).await.map_err(
            |error| match error {
                Error::NotFound => {
                    Error::Forbidden("only its owner may answer, with the recovery key if it has one".into())
                }
                error => error,
            },
        )?;
    if form.text("generation") != Some(current.pause.generation.to_string()) {
        return Err(Error::Conflict {
            action: "resume",
            id: id.into(),
            why: "the seller has asked a new question",
        });
    }
    let input = draft.input.as_deref().ok_or_else(|| Error::invalid("/input", "is required"))?;
    let input = parse_json(input.as_bytes()).map_err(|_| Error::invalid("/input", "is not valid JSON"))?;
    ledger.resume(caller, id, &current.token, input).await
}

pub(super) async fn retry(visit: Visit, body: Body) -> Page {
    let mut form = visit.form(body).await?;
    let caller = visit.auth.principal.caller(form.text("tenant").as_deref())?;
    let retried =
        visit.app.ledger.events().retry(&caller, None, form.text("id").as_deref()).await?.to_string();
    Ok(Redirect::to(&visit.link("/console/events", &[("dead", "true"), ("retried", &retried)]))
        .into_response())
}

fn form(visit: &Visit, operation: &OperationView, action: &str, fields: Markup) -> Markup {
    html! {
        form method="post" action=(operation_link(&operation.tenant, &operation.id)) {
            (visit.csrf_field())
            input type="hidden" name="action" value=(action);
            (fields)
        }
    }
}

fn is_urgent(operation: &OperationView) -> bool {
    operation.disputed || operation.is(State::NeedsReview)
}

/// The actions that need no more than a click.
pub(super) fn buttons(visit: &Visit, operation: &OperationView) -> Markup {
    let is_staged = operation.is(State::Staged);
    let is_held = operation.reason_code == Some(adcp_ledger_core::Reason::Held);
    let may_be_unsent = is_staged || (operation.is(State::NeedsReview) && operation.attempts == 0);
    let buttons = [
        (!is_staged && (!operation.settled || operation.disputed), "check", "Ask the seller now"),
        (is_held, "dispatch", "Send it to the seller"),
        (may_be_unsent, "cancel", "Cancel it for good"),
    ];
    html! {
        @if visit.is(Role::Buyer) {
            .buttons {
                @for (applies, action, label) in buttons {
                    @if applies { (form(visit, operation, action, html! { button { (label) } })) }
                }
                @if is_urgent(operation) && visit.is(Role::Operator) { a href="#resolve" { "Record what you found out ↓" } }
            }
        }
    }
}

/// The actions that need something typed.
pub(super) fn forms(visit: &Visit, operation: &OperationView, draft: &Draft) -> Markup {
    html! {
        @if let Some(pause) = &operation.pause { (card("Answer the seller", html! {}, html! { .body { (resume_form(visit, operation, pause, draft)) } })) }
        @if !visit.is(Role::Operator) {
            @if is_urgent(operation) { p.scope { "Resolving it needs a principal with the operator role." } }
        } @else if !operation.settled || operation.disputed {
            details.card #resolve open[is_urgent(operation) || draft.note.is_some()] {
                summary { h2 { @if operation.disputed { "Close the dispute" } @else { "Resolve by hand" } } }
                .body { (form(visit, operation, "resolve", resolve_fields(operation, draft))) }
            }
        }
    }
}

fn resume_form(visit: &Visit, operation: &OperationView, pause: &PauseView, draft: &Draft) -> Markup {
    if let Some(reason) = &pause.reason {
        return html! { p { (reason) } };
    }
    if operation.principal != visit.auth.principal.id {
        return html! { p { "Only " strong { (operation.principal) } ", who staged it, can answer." } };
    }
    let fields = html! {
        input type="hidden" name="generation" value=(pause.generation);
        label {
            "Input " small { "A JSON object. Its members take their place in the frozen request." }
            textarea.code name="input" rows="4" required spellcheck="false" { (draft.input.as_deref().unwrap_or_default()) }
        }
        label { "Recovery key " small { "Only if it was staged with one." } input type="password" name="recovery_key" autocomplete="off"; }
        button.primary { "Send the answer" }
    };
    form(visit, operation, "resume", fields)
}

fn resolve_fields(operation: &OperationView, draft: &Draft) -> Markup {
    let choices = match is_purchase(operation) {
        true => [
            ("completed", "It was bought", "The seller booked it."),
            ("failed", "It was not bought", "The order can then be bought again."),
        ],
        false => [
            ("completed", "It was done", "The seller made the change."),
            ("failed", "It was not done", "The seller changed nothing."),
        ],
    };
    html! {
        @if operation.disputed {
            input type="hidden" name="outcome" value="reviewed";
        } @else {
            fieldset.choices aria-label="Outcome" {
                @for (value, name, meaning) in choices {
                    label {
                        input type="radio" name="outcome" value=(value) required checked[draft.outcome.as_deref() == Some(value)];
                        span { (name) small { (meaning) } }
                    }
                }
            }
            @if is_purchase(operation) {
                label { "Media buy id " small { "If it was bought." } input name="media_buy_id" value=[&draft.media_buy_id] autocomplete="off"; }
            }
        }
        label {
            "Note " small { "How you know. The timeline keeps it." }
            textarea name="note" rows="2" required { (draft.note.as_deref().unwrap_or_default()) }
        }
        .buttons {
            button.primary { @if operation.disputed { "Close the dispute" } @else { "Resolve" } }
            span.hint { @if operation.disputed { "The settled outcome stays as it is." } @else { "This is final, and is published to your systems." } }
        }
    }
}
