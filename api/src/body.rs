//! Strict JSON bodies. Every fault is reported at its pointer, and none quotes a value, which may be a secret.

use adcp_ledger_core::{Error, NewOperation};
use adcp_ledger_http::Received;
use adcp_ledger_protocol::{Violation, json};
use axum::{body::Body, http::StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Problem, Shared};

/// Past this many, unknown members are not listed one by one.
const MAX_UNKNOWN_MEMBERS: usize = 20;

pub(crate) const TEXT: &str = "must be a string";

/// Parses JSON strictly, after any byte-order mark. No bytes at all are `{}`.
pub fn parse_json(bytes: &[u8]) -> Result<Value, Error> {
    strict(bytes).map_err(|why| Error::invalid("", why))
}

/// Reads the body of `PUT /v1/operations/{id}`.
///
/// ```
/// let error = adcp_ledger_api::parse_operation(br#"{"seller": "daily-news", "request": {}}"#).err().unwrap();
/// assert_eq!(adcp_ledger_api::Problem::from(error).errors[0].pointer, "/natural_key");
/// ```
pub fn parse_operation(bytes: &[u8]) -> Result<NewOperation, Error> {
    operation_from_value(parse_json(bytes)?)
}

/// The same, from JSON that has been parsed. The request is moved, not copied.
pub fn operation_from_value(value: Value) -> Result<NewOperation, Error> {
    Members::read(value, operation)
}

pub(crate) fn operation(members: &mut Members) -> NewOperation {
    let (seller, natural_key) = (members.text("seller"), members.text("natural_key"));
    let mut new = NewOperation::new(seller, natural_key, members.value("request"));
    new.tool = members.optional("tool", TEXT);
    new.after = members.optional("after", TEXT);
    new.send_before =
        members.optional("send_before", "must be an RFC 3339 time, such as 2030-01-31T12:00:00Z");
    new.recovery_key = members.optional("recovery_key", TEXT);
    new.hold = members.optional("hold", "must be true or false").unwrap_or_default();
    new.adopt = members.optional("adopt", "must have one string member: seller_task_id or media_buy_id");
    new
}

fn strict(bytes: &[u8]) -> Result<Value, String> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    match bytes.trim_ascii() {
        [] => Ok(Map::new().into()),
        _ => json::parse(bytes).map_err(|error| format!("is not valid JSON: {error}")),
    }
}

/// An object's members that have not been taken yet, and what was wrong with those that have.
pub(crate) struct Members {
    rest: Map<String, Value>,
    violations: Vec<Violation>,
}

impl Members {
    /// What `take` makes of the members, unless one is wrong, missing or left over.
    fn read<T>(value: Value, take: impl FnOnce(&mut Self) -> T) -> Result<T, Error> {
        let Value::Object(rest) = value else { return Err(Error::invalid("", "must be an object")) };
        let mut members = Self { rest, violations: Vec::new() };
        let taken = take(&mut members);
        for name in std::mem::take(&mut members.rest).keys().take(MAX_UNKNOWN_MEMBERS) {
            members.refuse(&name.chars().take(100).collect::<String>(), "is not a known member");
        }
        if members.violations.is_empty() { Ok(taken) } else { Err(Error::Invalid(members.violations)) }
    }

    pub(crate) fn refuse(&mut self, name: &str, rule: &str) {
        self.violations.push(Violation::new(format!("/{}", json::escape_pointer(name)), rule));
    }

    /// A member that must be there.
    pub(crate) fn value(&mut self, name: &str) -> Value {
        let value = self.rest.remove(name).unwrap_or_default();
        if value.is_null() {
            self.refuse(name, "is required");
        }
        value
    }

    pub(crate) fn required<T: DeserializeOwned>(&mut self, name: &str, rule: &str) -> Option<T> {
        let value = self.value(name);
        self.typed(name, value, rule)
    }

    pub(crate) fn text(&mut self, name: &str) -> String {
        self.required(name, TEXT).unwrap_or_default()
    }

    /// A member that must be there, and may be null.
    pub(crate) fn nullable<T: DeserializeOwned>(&mut self, name: &str, rule: &str) -> Option<T> {
        if self.rest.contains_key(name) { self.optional(name, rule) } else { self.required(name, rule) }
    }

    /// A member that may be left out, or null.
    pub(crate) fn optional<T: DeserializeOwned>(&mut self, name: &str, rule: &str) -> Option<T> {
        let value = self.rest.remove(name)?;
        self.typed(name, value, rule)
    }

    fn typed<T: DeserializeOwned>(&mut self, name: &str, value: Value, rule: &str) -> Option<T> {
        serde_json::from_value(value).inspect_err(|_| self.refuse(name, rule)).ok()?
    }
}

impl Shared {
    /// Reads a body. Keep the [`Received`] while the content is in use: it stands for its room in memory.
    pub(crate) async fn read<T>(
        &self,
        body: Body,
        take: impl FnOnce(&mut Members) -> T,
    ) -> Result<(T, Received), Problem> {
        let mut received = self.intake.read(body).await?;
        let value = strict(&std::mem::take(&mut received.body)).map_err(|why| {
            Problem::new(StatusCode::BAD_REQUEST, "malformed_json", format!("the body {why}"))
        })?;
        Ok((Members::read(value, take)?, received))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_member_that_the_library_serializes_is_read_back() {
        let body = json!({
            "seller": "s", "natural_key": "k", "request": {"a": null}, "tool": "t", "after": "op-0",
            "send_before": "2030-01-31T12:00:00Z", "recovery_key": "r", "hold": true, "adopt": {"media_buy_id": "m"},
        });
        let saved = format!("\u{feff}{body:#}\n\n").replace('\n', "\r\n");
        assert_eq!(json!(parse_operation(saved.as_bytes()).unwrap()), body);
    }

    #[test]
    fn every_fault_is_named_by_pointer_and_no_value_is_quoted() {
        let body =
            br#"{"seller": 1, "request": {}, "recovery_key": 271828, "hold": "yes", "a/b": 1, "tool": null}"#;
        let problem = Problem::from(parse_operation(body).err().unwrap());
        let pointers: Vec<_> = problem.errors.iter().map(|fault| &fault.pointer).collect();
        assert_eq!(pointers, ["/seller", "/natural_key", "/recovery_key", "/hold", "/a~1b"]);
        assert!(!problem.detail.contains("271828"));
    }
}
