//! Doing what a form asks, and saying what really came of it.

use adcp_ledger_core::{Caller, Error, OperationView, Outcome, Review, Source, State};
use axum::{body::Body, response::IntoResponse};
use serde_json::{Value, json};

use super::{Action, Story, ask, render};
use crate::{
    body,
    console::{
        form::Form,
        layout::{Failure, Page},
        parts::{Notice, operation_link, sentence},
        session::Visit,
        words,
    },
    problem::Problem,
    query::Steps,
};

pub(in crate::console) async fn act(
    mut visit: Visit,
    Steps((tenant, id)): Steps<(String, String)>,
    body: Body,
) -> Page {
    let (caller, mut form) = (visit.caller(&tenant)?, visit.form(body).await?);
    let action = form.get("action").and_then(Action::parse).ok_or_else(Failure::no_such_page)?;
    let error = match perform(&visit, &caller, &id, action, &form).await {
        Ok(notice) => return Ok(visit.redirect(&operation_link(&tenant, &id), &notice)),
        Err(error) => error,
    };
    let story = Story::read(&visit, &caller, &id).await?;
    if matches!(error, Error::Conflict { .. }) && is_repeat(&story, &caller, action, &form) {
        return Ok(visit.redirect(
            &story.address(),
            &Notice::new("plain", "You have done this already. This is where it stands."),
        ));
    }
    let is_offered = action.is_offered(&visit, &story.operation) && action != Action::Check;
    let is_beside_a_field = is_offered && form.take_objections(&error);
    let why = match &error {
        Error::Conflict { why, .. } => Some(format!("Nothing was done: {why}.")),
        _ => None,
    };
    let problem = Problem::from(error).for_client();
    visit.notice =
        (!is_beside_a_field).then(|| Notice::new("bad", why.unwrap_or_else(|| sentence(&problem.detail))));
    let page = if is_offered { ask::page(&visit, &story, action, &form) } else { render(&visit, &story) };
    Ok((problem.status_code(), page).into_response())
}

async fn perform(
    visit: &Visit,
    caller: &Caller,
    id: &str,
    action: Action,
    form: &Form,
) -> Result<Notice, Error> {
    let (ledger, note) = (&visit.app.ledger, form.get("note"));
    Ok(match action {
        Action::Send => sent(&ledger.dispatch(caller, id, None).await?, ""),
        Action::Approve => sent(&ledger.approve(caller, id, note).await?, "Approved. "),
        Action::Check => {
            let before = ledger.get(caller, id).await?;
            checked(&before, &ledger.check(caller, id).await?)
        }
        Action::Cancel => {
            ledger.cancel(caller, id).await?;
            Notice::new("plain", "Canceled. It will never be sent.")
        }
        Action::Decline => {
            ledger.decline(caller, id, note).await?;
            Notice::new("plain", "Declined. It will never be sent.")
        }
        Action::Resolve => {
            ledger.resolve(caller, id, review(form)?).await?;
            Notice::new("plain", "Your finding is recorded.")
        }
        Action::Answer => {
            let token = resume_token(visit, caller, id, form).await?;
            ledger.resume(caller, id, &token, answer(form)?).await?;
            Notice::new("busy", "Your yes is stored, and will be sent to the seller once.")
        }
        Action::Refuse => {
            let token = resume_token(visit, caller, id, form).await?;
            ledger.decline_pause(caller, id, &token, note).await?;
            Notice::new("plain", "Declined. The seller was sent nothing, so tell your contact there.")
        }
    })
}

/// Whether the refusal is only because this very form has been sent twice, as by a double click.
fn is_repeat(Story { operation, history, .. }: &Story, caller: &Caller, action: Action, form: &Form) -> bool {
    let Some(seen) = form.get("seen").and_then(|version| version.parse::<i32>().ok()) else { return false };
    let own =
        || history.iter().filter(|it| it.version > seen && it.actor.as_deref() == Some(&caller.principal));
    let is_called_off = operation.is(State::Canceled) && operation.source == Some(Source::Operator);
    own().next().is_some()
        && match action {
            Action::Cancel | Action::Decline | Action::Refuse => is_called_off,
            Action::Send | Action::Approve => !is_called_off,
            Action::Answer => {
                !is_called_off && own().any(|it| it.kind == "action" && !it.note.contains("check"))
            }
            Action::Resolve if form.get("outcome") == Some("reviewed") => !operation.disputed,
            Action::Resolve => {
                form.get("outcome") == Some(&operation.state)
                    && form.get("media_buy_id").is_none_or(|id| operation.media_buy_id.as_deref() == Some(id))
            }
            Action::Check => false,
        }
}

fn sent(operation: &OperationView, opening: &str) -> Notice {
    let why = operation.reason_code.map_or("", |reason| words::reason(reason).1);
    let (tone, outcome) = match State::parse(&operation.state) {
        Some(State::Completed) => ("good", "It has been sent, and the seller has confirmed it."),
        Some(State::Canceled) => ("warn", "Nothing was sent just now: it has been canceled."),
        Some(State::Failed | State::Rejected) => ("warn", "It did not go through."),
        _ if operation.unsent => ("warn", "It has not gone to the seller yet."),
        Some(State::DispatchUncertain | State::NeedsReview) => {
            ("warn", "We do not know whether the seller got it.")
        }
        _ => ("busy", "It has been sent. The seller has not confirmed it yet."),
    };
    Notice::new(tone, format!("{opening}{outcome} {why}"))
}

fn checked(before: &OperationView, after: &OperationView) -> Notice {
    if (&before.state, &before.dispute_evidence) != (&after.state, &after.dispute_evidence) {
        return Notice::new("busy", format!("There is news: it is now {}.", after.state));
    }
    match after.error.as_ref().filter(|_| !after.settled) {
        Some(error) => {
            Notice::new("warn", format!("Nothing new was learned. The last error: {}", error.message()))
        }
        None if after.reason_code.is_some() || after.disputed => {
            Notice::new("warn", "Nothing new was learned. Ask your contact at the seller.")
        }
        None => Notice::new("plain", "Nothing new was learned."),
    }
}

fn review(form: &Form) -> Result<Review, Error> {
    let outcome: Outcome = serde_json::from_value(json!(form.get("outcome")))
        .map_err(|_| Error::invalid("/outcome", "must be chosen"))?;
    let mut review = Review::new(outcome, form.get("note").unwrap_or_default());
    review.media_buy_id = form.get("media_buy_id").map(Into::into);
    review.evidence = form.get("evidence").map(Into::into);
    review.free_natural_key = form.get("free_natural_key").map(|_| true);
    Ok(review)
}

/// The token of the question that the form showed. It never leaves the server.
async fn resume_token(visit: &Visit, caller: &Caller, id: &str, form: &Form) -> Result<String, Error> {
    let current = match visit.app.ledger.pause(caller, id, form.get("recovery_key")).await {
        Err(Error::NotFound) if visit.app.ledger.get(caller, id).await?.principal == caller.principal => {
            return Err(Error::invalid("/recovery_key", "must be the key that the order was placed with"));
        }
        Err(Error::NotFound) => {
            return Err(Error::Forbidden("only an operator, or whoever ordered it, may answer".into()));
        }
        Err(Error::Conflict { action, id, .. }) => {
            return Err(Error::Conflict { action, id, why: "the question is no longer open" });
        }
        current => current?,
    };
    if form.get("generation") != Some(&current.pause.generation.to_string()) {
        return Err(Error::Conflict {
            action: "answer",
            id: id.into(),
            why: "the seller has asked a new question",
        });
    }
    Ok(current.token)
}

fn answer(form: &Form) -> Result<Value, Error> {
    let input = body::strict(form.get("input").unwrap_or("{}").as_bytes());
    match input.map_err(|_| Error::invalid("/input", "is not valid JSON"))? {
        input if says_no(&input) => Err(Error::invalid(
            "/input",
            "reads like a no, and the seller could take any answer for a yes. To say no, go back and decline",
        )),
        input => Ok(input),
    }
}

/// Whether an expert's answer has a member like `"approved": false` or `"decision": "reject"`.
fn says_no(input: &Value) -> bool {
    const YES: [&str; 5] = ["approv", "accept", "confirm", "proceed", "agree"];
    const NO: [&str; 6] = ["declin", "reject", "deny", "denied", "refus", "cancel"];
    let starts = |text: &str, stems: &[&str]| {
        let is_stem = |word: &str| stems.iter().any(|stem| word.starts_with(stem));
        text.to_lowercase().split(['_', '-']).any(is_stem)
    };
    match input {
        Value::Object(members) => members.iter().any(|(name, value)| match value {
            Value::Bool(is) => starts(name, if *is { &NO } else { &YES }),
            value => says_no(value),
        }),
        Value::String(text) => text.eq_ignore_ascii_case("no") || starts(text, &NO),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_reads_like_a_no_is_told_from_a_yes() {
        let answers =
            |members: &[Value]| members.iter().map(|it| says_no(&json!({"ext": it}))).collect::<Vec<_>>();
        let noes = [
            json!({"is_approved": false}),
            json!({"Declined": true}),
            json!({"decision": "REJECT"}),
            json!({"ok": "no"}),
        ];
        assert_eq!(answers(&noes), [true; 4]);
        let yeses = [
            json!({"approved": true}),
            json!({"declined": false}),
            json!({"approved_by": "Noah"}),
            json!({}),
        ];
        assert_eq!(answers(&yeses), [false; 4]);
    }
}
