//! What a call to a seller comes back with, in one shape for every transport.

use std::{fmt, time::Duration};

use bytes::Bytes;
use serde_json::Value;

use crate::{
    AdcpError, TaskStatus,
    dialect::{self, Blemish},
};

/// A seller's answer to a call.
#[derive(Debug, Clone, Default)]
pub struct Reply {
    /// The JSON-RPC message exactly as it arrived.
    pub raw: Bytes,
    /// The AdCP response object, if there is one. An MCP result under `isError` has none.
    pub payload: Option<Value>,
    /// Whether the transport marked the call as failed: `isError`, or a JSON-RPC error that carries an `adcp_error`.
    pub is_error: bool,
    /// The errors that the transport carried, in the protocol's order of precedence: each
    /// `adcp_error`, then under `is_error` every member of `errors[]`. Over A2A, those of the artifacts'
    /// parts come before those of the status message.
    pub errors: Vec<AdcpError>,
    /// The A2A Task around the payload.
    pub native: Option<NativeTask>,
    /// The plain text of an MCP result that has no payload. It is outside text, and may echo the request.
    pub text: Option<String>,
    /// What was mended in the payload.
    pub blemishes: Vec<Blemish>,
}

impl Reply {
    /// The first error that the transport carried, else the first that the payload lists.
    pub fn first_error(&self) -> Option<AdcpError> {
        self.errors.first().cloned().or_else(|| AdcpError::parse(&self.payload.as_ref()?["errors"][0]))
    }

    /// What the seller said in plain text, over either transport.
    pub fn words(&self) -> Option<&str> {
        self.text.as_deref().or(self.native.as_ref().and_then(|task| task.text.as_deref()))
    }

    /// This answer to a call of `tool`, with the seller's dialect taken off its payload.
    pub fn mended(mut self, tool: &str) -> Self {
        if let Some(payload) = &mut self.payload {
            self.blemishes.extend(dialect::mend(tool, payload));
            if self.errors.is_empty() {
                self.errors.extend(AdcpError::parse(&payload["adcp_error"]));
            }
        }
        self
    }
}

/// An A2A Task, which names one invocation. It is not the seller's AdCP task.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct NativeTask {
    /// `Task.id`.
    pub id: Option<String>,
    /// `contextId`.
    pub context_id: Option<String>,
    /// The Task's own state.
    pub state: TaskStatus,
    /// `metadata.revision`, where the seller keeps one.
    pub revision: Option<u64>,
    /// A digest of the whole `status` object. A new pause changes it.
    pub status_digest: [u8; 32],
    /// The text parts of the status message.
    pub text: Option<String>,
    /// The Task's `artifacts`, or null.
    pub artifacts: Value,
}

/// A call that brought no AdCP answer. The variants differ in what they prove; no text holds a secret.
#[derive(Clone, thiserror::Error)]
pub enum Failure {
    /// The request's body never left: no connection, no credential, or the deadline had passed.
    #[error("not sent: {0}")]
    NotSent(String),
    /// Turned away before any handler: HTTP 401, JSON-RPC -32028, or a refused signature.
    #[error("the seller did not accept our credential: {0}")]
    Unauthenticated(String),
    /// Turned away before any handler: HTTP 429, JSON-RPC -32027 or -32029, or a forgotten MCP session.
    #[error("the seller turned the call away: {detail}")]
    TurnedAway {
        /// What it answered.
        detail: String,
        /// How long it asked us to wait.
        retry_after: Option<Duration>,
    },
    /// The seller has no such tool, so nothing ran.
    #[error("the seller has no tool {tool}{}", instead.map(|it| format!("; it has {it}")).unwrap_or_default())]
    NoSuchTool {
        /// The tool that was called.
        tool: String,
        /// The tool that it lists for the same job.
        instead: Option<&'static str>,
    },
    /// The seller said no to a read. A write never fails in this way: its refusal is a [`Reply`].
    #[error("{detail}")]
    Refused {
        /// The tool, and the seller's own words.
        detail: String,
        /// Its error, if it gave one. That may echo the request, so it is not text to show.
        error: Option<AdcpError>,
    },
    /// The request may have arrived and no answer did: a timeout, a reset, a stream that ended early, or a redirect.
    #[error("no reply: {0}")]
    Lost(String),
    /// HTTP 502, 503 or 504. Usually a gateway answered for the seller, whose handler may have run.
    #[error("no reply: {detail}")]
    Gateway {
        /// What it answered.
        detail: String,
        /// How long it asked us to wait.
        retry_after: Option<Duration>,
    },
    /// The seller answered with something that is not AdCP: another HTTP status, another JSON-RPC
    /// error, or an unreadable body. Its handler may have run.
    #[error("unusable reply: {detail}")]
    Broken {
        /// What was wrong with it.
        detail: String,
        /// The JSON-RPC error code, if that is what it was.
        rpc_code: Option<i64>,
        /// The start of the body. It may echo the request, so it is evidence to seal and not text to show.
        raw: Bytes,
    },
}

/// Shows the message alone, because a kept body may echo a secret.
impl fmt::Debug for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
