//! The gateway's own refusals, as AdCP errors. Language models read them, so none hints at a way to buy again.

use std::fmt::{Display, Write};

use adcp_ledger_core::Error;
use adcp_ledger_protocol::{Failure, Violation};
use bytes::Bytes;
use serde_json::{Value, json, value::RawValue};

use crate::{answer::tool_result, tasks::task_id};

/// An AdCP error object.
pub(crate) struct Refusal(pub(crate) Value);

impl Refusal {
    fn new(code: &str, recovery: &str, message: impl Display) -> Self {
        Self(json!({"code": code, "message": message.to_string(), "recovery": recovery}))
    }

    /// The agent can mend its request.
    pub(crate) fn correctable(code: &str, message: impl Display) -> Self {
        Self::new(code, "correctable", message)
    }

    /// Only a person can change the answer.
    pub(crate) fn terminal(code: &str, message: impl Display) -> Self {
        Self::new(code, "terminal", message)
    }

    fn transient(code: &str, message: impl Display, seconds: u64) -> Self {
        Self::new(code, "transient", message).with("retry_after", seconds.clamp(1, 3600))
    }

    /// One bad argument, named by its JSON pointer.
    pub(crate) fn invalid(pointer: &str, rule: impl Into<String>) -> Self {
        Self::violations(vec![Violation::new(pointer, rule)])
    }

    pub(crate) fn with(mut self, member: &str, value: impl Into<Value>) -> Self {
        self.0[member] = value.into();
        self
    }

    pub(crate) fn message(&self) -> &str {
        self.0["message"].as_str().unwrap_or_default()
    }

    /// The AdCP response. Clients look for the error in either of its two places.
    pub(crate) fn payload(&self, context: Option<&RawValue>) -> Value {
        let mut payload = json!({"status": "failed", "adcp_error": self.0, "errors": [self.0]});
        if let Some(context) = context {
            payload["context"] = json!(context);
        }
        payload
    }

    pub(crate) fn result(&self, context: Option<&RawValue>) -> Bytes {
        tool_result(&self.payload(context).to_string(), true)
    }

    /// Clients discard an error of over 4096 bytes, so only the first few are listed, and cut short.
    fn violations(violations: Vec<Violation>) -> Self {
        let short = |text: &str| text[..text.floor_char_boundary(200)].to_owned();
        let issues: Vec<_> =
            violations.iter().take(3).map(|it| (short(&it.pointer), short(&it.message))).collect();
        let sentences: Vec<_> = issues.iter().map(|(at, rule)| format!("{} {rule}", field(at))).collect();
        let listed =
            issues.iter().map(|(at, rule)| json!({"pointer": at, "message": rule, "keyword": "schema"}));
        Self::correctable("INVALID_REQUEST", format_args!("Nothing was sent: {}.", sentences.join("; ")))
            .with("field", issues.first().map(|(at, _)| field(at)).unwrap_or_default())
            .with("issues", listed.collect::<Value>())
    }
}

/// A JSON pointer as AdCP names a field: `purchases[0].budget`.
fn field(pointer: &str) -> String {
    let mut path = String::new();
    for step in pointer.split('/').skip(1) {
        let _ = match step.parse::<usize>() {
            Ok(index) => write!(path, "[{index}]"),
            Err(_) => write!(path, ".{}", step.replace("~1", "/").replace("~0", "~")),
        };
    }
    if path.is_empty() { "arguments".into() } else { path.trim_start_matches('.').into() }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(mut violations) => {
                for Violation { pointer, .. } in &mut violations {
                    *pointer = match pointer.strip_prefix("/request") {
                        Some(inner) => inner.into(),
                        None if pointer == "/tool" => "/adcp_version".into(),
                        None => format!("/context/adcp_ledger{pointer}"),
                    };
                }
                Self::violations(violations)
            }
            Error::Drift { .. } | Error::IdempotencyKeyTaken => Self::correctable(
                "IDEMPOTENCY_CONFLICT",
                "This idempotency_key belongs to an earlier request with other content, which stands. To learn \
                 its outcome, send that request again, unchanged.",
            ),
            Error::NaturalKeyHeld { holder, media_buy_id, .. } => {
                already_ordered(&holder, media_buy_id.as_deref())
            }
            Error::LimitExceeded(exceeded) => {
                Self::terminal("BUDGET_EXCEEDED", format_args!("Refused: {exceeded}."))
                    .with("details", json!(exceeded))
            }
            Error::NotFound => Self::correctable("REFERENCE_NOT_FOUND", "There is no such task."),
            Error::Forbidden(why) => Self::terminal("PERMISSION_DENIED", format_args!("Not allowed: {why}.")),
            error => {
                tracing::warn!(%error, "an agent was told to try again");
                let message = "The ledger is unavailable. Send the same request again, with the same \
                               idempotency_key if it has one: it will not be executed twice.";
                Self::transient("SERVICE_UNAVAILABLE", message, 2)
            }
        }
    }
}

/// The official SDKs hand this code to a person. Most other codes make them change the request and try again.
fn already_ordered(holder: &str, media_buy_id: Option<&str>) -> Refusal {
    let task = task_id(holder);
    let mut details = json!({"reason": "already_ordered", "task_id": task});
    let message = match media_buy_id {
        Some(buy) => {
            details["media_buy_id"] = buy.into();
            format!("This order has already been bought, as media buy {buy}. Carry on with that buy.")
        }
        None => format!(
            "This order has already been placed, as task {task}. Poll get_task_status for its outcome."
        ),
    };
    Refusal::terminal("POLICY_VIOLATION", message).with("details", details)
}

/// Why a read brought no answer. The failure's own text can name the seller's address, so it is only logged.
impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        tracing::info!(%failure, "a read for an agent failed");
        let seconds = |wait: Option<std::time::Duration>| wait.map_or(2, |wait| wait.as_secs());
        match failure {
            Failure::Unauthenticated(_) => Self::terminal(
                "CONFIGURATION_ERROR",
                "The seller refuses the ledger's credential. The ledger's operator must renew it.",
            ),
            Failure::TurnedAway { retry_after, .. } => {
                Self::transient("RATE_LIMITED", "The seller asks for a wait.", seconds(retry_after))
            }
            Failure::Broken { rpc_code: Some(-32602 | -32601), detail, .. } => {
                Self::correctable("INVALID_REQUEST", format_args!("The seller refused the call: {detail}"))
            }
            Failure::Gateway { retry_after, .. } => {
                Self::transient("SERVICE_UNAVAILABLE", "The seller is unavailable.", seconds(retry_after))
            }
            _ => Self::transient("SERVICE_UNAVAILABLE", "The seller gave no usable answer.", seconds(None)),
        }
    }
}
