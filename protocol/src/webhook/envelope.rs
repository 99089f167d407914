//! The body of a callback registered through `push_notification_config`.

use jiff::Timestamp;
use serde_json::{Map, Value};

use crate::TaskStatus;

/// The longest delivery key or operation id that the protocol allows.
const MAX_KEY_BYTES: usize = 255;

/// The longest task id or type. The protocol sets no limit, but they are stored and indexed.
const MAX_TASK_BYTES: usize = 1024;

/// What a callback says. Members that older sellers omit are optional, and `null` counts as omitted.
#[derive(Debug, Clone, PartialEq)]
pub struct Envelope {
    /// The seller's `idempotency_key` for this delivery, which is unrelated to the request's.
    pub delivery_key: String,
    /// The id that we registered.
    pub operation_id: Option<String>,
    /// The seller's task.
    pub task_id: Option<String>,
    /// The tool that started the task.
    pub task_type: Option<String>,
    /// Where the task stands.
    pub status: TaskStatus,
    /// When the seller says this happened, if it says so with a time zone.
    pub timestamp: Option<Timestamp>,
    /// Text for a person.
    pub message: Option<String>,
    /// The request's `context`, echoed.
    pub context: Option<Value>,
    /// The task's response.
    pub result: Option<Value>,
    /// An error given beside the result.
    pub error: Option<Value>,
}

/// Why an authentic body is not an envelope. The text never quotes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum EnvelopeError {
    /// Something else, such as a bare result.
    #[error("the body is not a task callback: it needs a status, and a task_id or an operation_id")]
    MissingFields,
    /// No delivery key.
    #[error("the callback has no idempotency_key")]
    MissingDeliveryKey,
    /// A status that tasks do not have.
    #[error("the callback's status is not a task status")]
    InvalidStatus,
    /// An identifier that cannot be stored.
    #[error("the callback's {0} is not a short string without control characters")]
    InvalidField(&'static str),
}

impl EnvelopeError {
    /// A stable name for the error.
    pub fn code(self) -> &'static str {
        match self {
            Self::MissingFields => "missing_envelope_fields",
            Self::MissingDeliveryKey => "missing_idempotency_key",
            Self::InvalidStatus => "invalid_envelope_status",
            Self::InvalidField(_) => "invalid_envelope_field",
        }
    }
}

impl Envelope {
    /// Takes a body apart, ignoring members that it does not know.
    pub fn read(body: Value) -> Result<Self, EnvelopeError> {
        let Value::Object(members) = body else { return Err(EnvelopeError::MissingFields) };
        let mut members = Members(members);
        let operation_id = members.identifier("operation_id", MAX_KEY_BYTES)?;
        let task_id = members.identifier("task_id", MAX_TASK_BYTES)?;
        let status = members.take("status").filter(|_| operation_id.is_some() || task_id.is_some());
        let status = status.ok_or(EnvelopeError::MissingFields)?;
        Ok(Self {
            delivery_key: members
                .identifier("idempotency_key", MAX_KEY_BYTES)?
                .ok_or(EnvelopeError::MissingDeliveryKey)?,
            operation_id,
            task_id,
            task_type: members.identifier("task_type", MAX_TASK_BYTES)?,
            status: status.as_str().and_then(TaskStatus::parse).ok_or(EnvelopeError::InvalidStatus)?,
            timestamp: members.text("timestamp").and_then(|text| text.parse().ok()),
            message: members.text("message"),
            context: members.take("context"),
            result: members.take("result"),
            error: members.take("error").or_else(|| members.take("adcp_error")),
        })
    }
}

struct Members(Map<String, Value>);

impl Members {
    fn take(&mut self, name: &str) -> Option<Value> {
        self.0.remove(name).filter(|value| !value.is_null())
    }

    fn text(&mut self, name: &str) -> Option<String> {
        if let Value::String(text) = self.take(name)? { Some(text) } else { None }
    }

    /// A malformed identifier is an error, since reading it as absent would excuse it from matching.
    fn identifier(&mut self, name: &'static str, max_bytes: usize) -> Result<Option<String>, EnvelopeError> {
        match self.take(name) {
            None => Ok(None),
            Some(Value::String(text)) if text.len() <= max_bytes && !text.contains(char::is_control) => {
                Ok(Some(text).filter(|text| !text.is_empty()))
            }
            Some(_) => Err(EnvelopeError::InvalidField(name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read_with(name: &str, value: Value) -> Result<Envelope, EnvelopeError> {
        let mut body = json!({"idempotency_key": "delivery-00000001", "task_id": "t1", "status": "failed"});
        body[name] = value;
        Envelope::read(body)
    }

    #[test]
    fn an_older_sellers_envelope_is_read() {
        let envelope = read_with("timestamp", json!("2027-01-02T03:04:05")).unwrap();
        assert_eq!((envelope.operation_id, envelope.task_type, envelope.timestamp), (None, None, None));
        assert_eq!((envelope.task_id.as_deref(), envelope.status), (Some("t1"), TaskStatus::Failed));
        assert_eq!(read_with("result", Value::Null).unwrap().result, None);
    }

    #[test]
    fn an_identifier_that_cannot_be_stored_or_matched_is_refused() {
        for (name, value) in [
            ("operation_id", json!(7)),
            ("task_id", json!("a\0b")),
            ("idempotency_key", json!("k".repeat(256))),
        ] {
            assert_eq!(read_with(name, value), Err(EnvelopeError::InvalidField(name)));
        }
    }
}
