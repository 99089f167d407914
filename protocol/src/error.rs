//! AdCP errors, and what each one proves about the attempt that drew it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Release;

const MAX_CODE_CHARS: usize = 64;
const MAX_ERROR_BYTES: usize = 4096;

/// An error object from a seller, as it was sent.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AdcpError(Map<String, Value>);

/// What the protocol tells a caller to do about an error. It says nothing about whether the write happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Recovery {
    /// Try again later.
    Transient,
    /// Change the request.
    Correctable,
    /// Fetch a person.
    Terminal,
}

/// What an error proves about its attempt, ordered from the most proof to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ErrorClass {
    /// The seller said no to this request. The attempt had no effect.
    Refused,
    /// A rate limit or a passing obstacle. The attempt had no effect, and another may succeed.
    NotNow,
    /// Our credential was not accepted. The attempt had no effect.
    Unauthenticated,
    /// The seller holds the key for a call that is still running.
    InFlight,
    /// A code that the protocol does not define, so it proves nothing about an attempt.
    Unknown,
    /// The seller broke, perhaps after booking.
    Outage,
    /// The handler ran, or the key is spent. Sellers do not replay errors, so a resend could run it again.
    HandlerRan,
}

impl AdcpError {
    /// The code that we give to a failure told in plain words, which may follow a booking.
    pub const IN_PLAIN_WORDS: &str = "SELLER_ERROR";

    /// Reads an error object. One without a usable code, or over 4096 bytes, is discarded.
    pub fn parse(value: &Value) -> Option<Self> {
        let object = value.as_object()?;
        let code = object.get("code")?.as_str()?;
        let usable = (1..=MAX_CODE_CHARS).contains(&code.chars().count());
        (usable && value.to_string().len() <= MAX_ERROR_BYTES).then(|| Self(object.clone()))
    }

    /// An error of our own, in the sellers' shape.
    pub fn new(code: &str, message: &str) -> Self {
        Self(Map::from_iter([("code".into(), code.into()), ("message".into(), message.into())]))
    }

    /// The code, from an open set.
    pub fn code(&self) -> &str {
        self.0.get("code").and_then(Value::as_str).unwrap_or_default()
    }

    /// The seller's words. They are outside text: escape them wherever they are shown.
    pub fn message(&self) -> &str {
        self.0.get("message").and_then(Value::as_str).unwrap_or_default()
    }

    /// The object as it was sent.
    pub fn to_value(&self) -> Value {
        Value::Object(self.0.clone())
    }

    /// The least time to wait, rounded up and clamped to between a second and an hour.
    pub fn retry_after(&self) -> Option<Duration> {
        let seconds = self.0.get("retry_after")?.as_f64()?;
        Some(Duration::from_secs(seconds.ceil().clamp(1.0, 3600.0) as u64))
    }

    /// The class on the wire, else the manifest's, else transient.
    pub fn recovery(&self) -> Recovery {
        match self.0.get("recovery") {
            Some(wire) => Recovery::deserialize(wire).unwrap_or(Recovery::Terminal),
            None => Release::V3_2.recovery_of(self.code()).unwrap_or(Recovery::Transient),
        }
    }

    /// Whether it turns down the order's own terms, which a seller weighs before it books. Others, such as a
    /// creative's rejection, can come from a later step.
    pub fn turns_down_the_terms(&self) -> bool {
        let kinds = ["ACCOUNT_", "BUDGET_", "POLICY_", "PRODUCT_", "PROPOSAL_", "TERMS_", "UNSUPPORTED_"];
        self.code() == "INVALID_REQUEST" || kinds.iter().any(|kind| self.code().starts_with(kind))
    }

    /// What this error proves.
    pub fn class(&self) -> ErrorClass {
        let about_the_response = self.0.get("details").is_some_and(|details| details["side"] == "response");
        match self.code() {
            "VALIDATION_ERROR" if about_the_response => ErrorClass::HandlerRan,
            "IDEMPOTENCY_IN_FLIGHT" => ErrorClass::InFlight,
            "INTERNAL_ERROR" | "COMMITTED_RESOURCE_PURGED" => ErrorClass::HandlerRan,
            code if code.starts_with("IDEMPOTENCY_") => ErrorClass::HandlerRan,
            "SERVICE_UNAVAILABLE" | "CONFIGURATION_ERROR" | "STALE_RESPONSE" => ErrorClass::Outage,
            Self::IN_PLAIN_WORDS => ErrorClass::Outage,
            code if code.starts_with("SIGNED_RESPONSE_") => ErrorClass::Outage,
            code if code.starts_with("AUTH_") || code == "AUTHORIZATION_REQUIRED" => {
                ErrorClass::Unauthenticated
            }
            // Transient by its label, but the frozen request's revision will never be current again.
            "CONFLICT" => ErrorClass::Refused,
            code => match Release::V3_2.recovery_of(code) {
                None => ErrorClass::Unknown,
                Some(Recovery::Transient) => ErrorClass::NotNow,
                Some(_) if self.recovery() == Recovery::Transient => ErrorClass::NotNow,
                Some(_) => ErrorClass::Refused,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_code_decides_the_class_whatever_recovery_the_seller_claims() {
        let class = |code: &str, details: Value| {
            AdcpError::parse(&json!({"code": code, "recovery": "correctable", "details": details}))
                .unwrap()
                .class()
        };
        assert_eq!(class("VALIDATION_ERROR", json!({"side": "request"})), ErrorClass::Refused);
        assert_eq!(class("VALIDATION_ERROR", json!({"side": "response"})), ErrorClass::HandlerRan);
        assert_eq!(class("IDEMPOTENCY_EXPIRED", json!(null)), ErrorClass::HandlerRan);
        assert_eq!(class("RATE_LIMITED", json!(null)), ErrorClass::NotNow);
        assert_eq!(class("AUTH_MISSING", json!(null)), ErrorClass::Unauthenticated);
        assert_eq!(class("CONFLICT", json!(null)), ErrorClass::Refused);
        assert_eq!(class("X_VENDOR", json!(null)), ErrorClass::Unknown);
    }

    #[test]
    fn retry_after_is_rounded_up_and_clamped() {
        let wait =
            |seconds: f64| AdcpError::parse(&json!({"code": "X", "retry_after": seconds}))?.retry_after();
        assert_eq!([wait(-4.0), wait(1.2), wait(9e9)].map(|wait| wait.unwrap().as_secs()), [1, 2, 3600]);
    }
}
