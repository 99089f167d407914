//! An operation as a seller would tell of it: a result, a refusal, or work in progress.

use std::collections::BTreeMap;

use adcp_ledger_core::{OperationView, Reason, Source, State};
use adcp_ledger_protocol::{ErrorClass, Recovery};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{marker, refusal::Refusal};

/// Members that describe the ledger's call to the seller, and not the agent's call.
const NOT_THE_AGENTS: [&str; 3] = ["context_id", "replayed", "task_id"];

/// AdCP's limit on the message of a `submitted` answer, less room for our own words.
const MAX_QUESTION_CHARS: usize = 1500;

pub(crate) enum Outcome<'a> {
    /// The seller's result, with the marker still in it.
    Completed(&'a RawValue),
    /// It is over, and had no effect.
    Refused(Refusal),
    /// What it waits for, in plain words.
    Open(String),
}

#[derive(Deserialize)]
struct Revised<'a> {
    #[serde(borrow)]
    result: &'a RawValue,
}

impl<'a> Outcome<'a> {
    /// Doubt is never an error, because an agent answers an error by buying again.
    pub(crate) fn of(operation: &'a OperationView) -> Self {
        let is_secondhand = matches!(operation.source, Some(Source::Readback | Source::Operator));
        let fuller = operation.latest.as_deref().filter(|_| is_secondhand);
        let fuller = fuller.and_then(|latest| serde_json::from_str::<Revised<'_>>(latest.get()).ok());
        let fuller = fuller.map(|it| it.result).filter(|result| result.get().starts_with('{'));
        match fuller.or(operation.result.as_deref()) {
            Some(result) if operation.is(State::Completed) => Self::Completed(result),
            _ if operation.settled && !operation.disputed => Self::Refused(refusal(operation)),
            _ => Self::Open(format!(
                "{} Poll get_task_status, and do not send it anew.",
                waiting_for(operation)
            )),
        }
    }

    /// The status of its task.
    pub(crate) fn status(&self, operation: &'a OperationView) -> &'a str {
        if matches!(self, Self::Open(_)) { "submitted" } else { &operation.state }
    }
}

/// The seller's result with no marker, and with the agent's `context` where that is given.
pub(crate) fn response(result: &RawValue, context: Option<&RawValue>, is_replay: bool) -> String {
    let completed: &RawValue = serde_json::from_str("\"completed\"").expect("it is JSON");
    let result = marker::strip(result.get());
    let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(&result).unwrap_or_default();
    members.retain(|name, value| {
        !NOT_THE_AGENTS.contains(&name.as_str()) && (name != "context" || value.get() != "{}")
    });
    members.entry("status".into()).or_insert(completed);
    members.extend(context.map(|context| ("context".into(), context)));
    members.extend(is_replay.then(|| ("replayed".into(), RawValue::TRUE)));
    serde_json::to_string(&members).expect("raw values always serialize")
}

fn refusal(operation: &OperationView) -> Refusal {
    let ended = match operation.is(State::Canceled) {
        true => "The request was canceled, and had no effect.",
        false => "The request was refused, and had no effect.",
    };
    match &operation.error {
        None => Refusal::terminal("INVALID_STATE", ended),
        // These are the ledger's own words for a call that failed, and can name the seller's address.
        Some(error) if error.code() == "CALL_FAILED" => Refusal::terminal("INVALID_STATE", ended),
        Some(error) => {
            let error_json = error.to_value().to_string();
            let refusal = Refusal(serde_json::from_str(&marker::strip(&error_json)).unwrap_or_default());
            // Trying again would only replay this answer. A stale revision is mended by a new request.
            match error.recovery() == Recovery::Transient && error.class() != ErrorClass::Refused {
                true => refusal.with("recovery", "terminal"),
                false => refusal,
            }
        }
    }
}

fn waiting_for(operation: &OperationView) -> String {
    if let Some(pause) = &operation.pause {
        let question = pause.question.as_deref().unwrap_or("(none given)");
        let question: String = question.chars().take(MAX_QUESTION_CHARS).collect();
        return format!("Waiting for a person to answer the seller's question: \"{question}\".");
    }
    match operation.reason_code {
        _ if operation.disputed => "Waiting for a person to find out: the seller has contradicted itself.",
        Some(Reason::AwaitingApproval) => "Waiting for a person's approval. It is sent once that is given.",
        Some(Reason::WaitingItsTurn) => "Waiting its turn behind an earlier write to the same media buy.",
        Some(Reason::Frozen) => "Waiting for a person: writes to this seller are frozen.",
        Some(Reason::SellerUnreachable) => {
            "Waiting for the seller, which cannot be reached. It is sent once it can be."
        }
        Some(Reason::SellerBusy) => "Waiting for the seller, which is busy. It is sent once there is room.",
        Some(Reason::SellerDeciding) => "Waiting for the seller, which has yet to approve it.",
        _ if operation.is(State::NeedsReview) => {
            "Waiting for a person to find out from the seller what became of it."
        }
        Some(_) if operation.is(State::Staged) => {
            "Waiting for the ledger's operator, who must clear the way."
        }
        _ if operation.is(State::DispatchUncertain) || operation.is(State::TerminalResultPending) => {
            "Finding out: the seller may have executed it, and has not said."
        }
        _ => "Waiting for the seller.",
    }
    .into()
}
