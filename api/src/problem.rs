//! Replies: JSON, and errors as RFC 9457 problem documents.

use adcp_ledger_core::{Error, Exceeded};
use adcp_ledger_http::{Rejection, answer_body};
use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;

use crate::limits::MAX_BODY_BYTES;

/// An RFC 9457 problem document. Branch on `code`; the wording may change.
#[derive(Debug, Clone, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Problem {
    /// Always `about:blank`: `code` tells problems apart.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// The name of the HTTP status.
    pub title: &'static str,
    /// The HTTP status.
    pub status: u16,
    /// A stable name for the problem.
    pub code: &'static str,
    /// What happened and what to do, for a person.
    pub detail: String,
    /// For `invalid`: each thing that is wrong.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schema(value_type = Vec<Fault>, required = false)]
    pub errors: Box<[Fault]>,
    /// For `natural_key_held`: the id of the operation that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Box<str>>,
    /// For `limit_exceeded`: which limit, what is used and when it resets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exceeded: Option<Box<Exceeded>>,
}

/// One thing that is wrong with a body.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Fault {
    /// Where, as a JSON pointer into the body.
    pub pointer: String,
    /// What is wrong there.
    pub message: String,
}

/// What a handler gives back.
pub(crate) type Reply = Result<Response, Problem>;

impl Problem {
    pub(crate) fn new(status: StatusCode, code: &'static str, detail: impl Into<String>) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        let (status, detail) = (status.as_u16(), detail.into());
        Self {
            kind: "about:blank",
            title,
            status,
            code,
            detail,
            errors: Box::default(),
            holder: None,
            exceeded: None,
        }
    }

    pub(crate) fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    /// Logs a fault of ours, and keeps the database's own words, which name hosts and roles, from the client.
    pub(crate) fn for_client(mut self) -> Self {
        if self.status >= 500 && self.code != "busy" {
            tracing::warn!(code = self.code, error = self.detail, "cannot answer a request");
        }
        if self.code == "unavailable" {
            self.detail = "the ledger's database is unavailable: repeat the request, which is safe".into();
        }
        self
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Invalid(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::NotFound => StatusCode::NOT_FOUND,
            Error::Forbidden(_) => StatusCode::FORBIDDEN,
            Error::Drift(_)
            | Error::NaturalKeyHeld { .. }
            | Error::IdempotencyKeyTaken
            | Error::StillFrozen(_)
            | Error::LimitExceeded(_)
            | Error::Conflict { .. } => StatusCode::CONFLICT,
            Error::Unavailable(_)
            | Error::Contended(_)
            | Error::Database(_)
            | Error::NotMigrated
            | Error::MissingKey(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let mut problem = Self::new(status, error.code(), error.to_string());
        match error {
            Error::Invalid(violations) => {
                problem.errors = violations
                    .into_iter()
                    .map(|it| Fault { pointer: it.pointer, message: it.message })
                    .collect();
            }
            Error::NaturalKeyHeld { holder, .. } => problem.holder = Some(holder.into()),
            Error::LimitExceeded(exceeded) => problem.exceeded = Some(exceeded),
            _ => {}
        }
        problem
    }
}

impl From<Rejection> for Problem {
    fn from(rejection: Rejection) -> Self {
        let (code, detail) = match rejection {
            Rejection::TooLarge => (
                "body_too_large",
                format!("the body is over the limit, which for the API is {} MiB", MAX_BODY_BYTES >> 20),
            ),
            Rejection::TooHeavy => (
                "body_too_large",
                "the body holds too many objects and values to work on at once: the limit is about 280,000 small objects".into(),
            ),
            Rejection::TooSlow => ("body_too_slow", "the body did not arrive in time".into()),
            Rejection::Broken => ("body_broken", "the body broke off".into()),
            Rejection::Busy => ("busy", "this process has no room now: repeat the request".into()),
        };
        Self::new(rejection.status(), code, detail)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = self.status_code();
        let mut response = json(status, &self.for_client());
        let mut set = |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
        set(header::CONTENT_TYPE, "application/problem+json");
        match status {
            StatusCode::UNAUTHORIZED => set(header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::SERVICE_UNAVAILABLE => set(header::RETRY_AFTER, "1"),
            _ => None,
        };
        response
    }
}

/// A JSON reply. None may be cached, since some hold a resume token or a frozen request.
pub(crate) fn json(status: StatusCode, value: &impl Serialize) -> Response {
    let mut body = Vec::with_capacity(2048);
    serde_json::to_writer(&mut body, value).expect("our own types have only string keys");
    let headers = [
        (header::CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ];
    match answer_body(body) {
        Ok(body) => (status, headers, body).into_response(),
        Err(busy) => Problem::from(busy).into_response(),
    }
}

pub(crate) fn ok(value: &impl Serialize) -> Reply {
    Ok(json(StatusCode::OK, value))
}
