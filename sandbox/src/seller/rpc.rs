//! The JSON-RPC framing that MCP and A2A share.

use axum::{
    http::{HeaderMap, StatusCode, header},
    response::{AppendHeaders, IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Shared, identity::unauthorized};

pub(super) const METHOD_NOT_FOUND: i64 = -32601;
pub(super) const INVALID_PARAMS: i64 = -32602;
const PARSE_ERROR: i64 = -32700;

#[derive(Deserialize)]
pub(super) struct Request<P> {
    #[serde(default)]
    pub(super) id: Value,
    pub(super) method: String,
    pub(super) params: Option<P>,
}

impl Shared {
    /// The request, if its sender is authenticated and it parses.
    pub(super) fn admit<'a, P: Deserialize<'a>>(
        &self,
        headers: &HeaderMap,
        body: &'a [u8],
    ) -> Result<Request<P>, Box<Response>> {
        let outage = self.book().outage;
        if let Some((status, retry_after)) = outage {
            self.book().totals.turned_away += 1;
            return Err(turn_away(status, retry_after).into());
        }
        if !self.authenticates(headers) {
            self.book().totals.unauthenticated += 1;
            return Err(unauthorized().into());
        }
        serde_json::from_slice(body).map_err(|cause| {
            let message = format!("Not a JSON-RPC request: line {}, column {}", cause.line(), cause.column());
            reply(error(&Value::Null, PARSE_ERROR, &message)).into()
        })
    }
}

/// What a balancer says in the seller's place.
pub(super) fn turn_away(status: StatusCode, retry_after: Option<u32>) -> Response {
    let wait = AppendHeaders(retry_after.map(|seconds| (header::RETRY_AFTER, seconds)));
    (status, wait, status.canonical_reason().unwrap_or_default()).into_response()
}

pub(super) fn result(id: &Value, result: &Value) -> String {
    #[derive(Serialize)]
    struct Message<'a> {
        jsonrpc: &'a str,
        id: &'a Value,
        result: &'a Value,
    }
    serde_json::to_string(&Message { jsonrpc: "2.0", id, result }).expect("a JSON value serializes")
}

pub(super) fn error(id: &Value, code: i64, message: &str) -> String {
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}}).to_string()
}

pub(super) fn reply(message: String) -> Response {
    ([(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"))], message).into_response()
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The origin that the caller used, so that the URLs we hand out also lead through any proxy.
pub(super) fn origin(headers: &HeaderMap) -> String {
    let scheme = header(headers, "x-forwarded-proto").unwrap_or("http");
    format!("{scheme}://{}", header(headers, "host").unwrap_or("localhost"))
}
