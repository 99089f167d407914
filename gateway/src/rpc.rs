//! JSON-RPC messages, in every revision of MCP that agents speak.

use std::{borrow::Cow, fmt::Display};

use adcp_ledger_core::{Error, MAX_REQUEST_BYTES};
use adcp_ledger_http::Rejection;
use axum::{
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::{
    gateway::Agent,
    refusal::Refusal,
    server::{respond, text},
};

/// The revision with no handshake, in which each request names its version.
const STATELESS: &str = "2026-07-28";
/// The revisions that begin with `initialize`, newest first.
const WITH_HANDSHAKE: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

const PARSE_ERROR: i64 = -32700;
const INVALID_REQUEST: i64 = -32600;
const METHOD_NOT_FOUND: i64 = -32601;
const INVALID_PARAMS: i64 = -32602;
const HEADER_MISMATCH: i64 = -32020;
const UNSUPPORTED_VERSION: i64 = -32022;
/// AdCP's codes for a call that reached no tool.
const UNAVAILABLE: i64 = -32027;
const UNAUTHENTICATED: i64 = -32028;

const INSTRUCTIONS: &str = "This is an AdCP seller. Give each write a new random idempotency_key, and send \
    the same key if you repeat the call. A write that answers `submitted` is still in progress: poll \
    get_task_status with its task_id, and do not place it again.";

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    jsonrpc: Cow<'a, str>,
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    method: Option<Cow<'a, str>>,
    params: Option<Params<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Params<'a> {
    name: Option<String>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    protocol_version: Option<String>,
    #[serde(rename = "_meta")]
    meta: Option<Meta>,
}

#[derive(Default, Deserialize)]
struct Meta {
    #[serde(rename = "io.modelcontextprotocol/protocolVersion")]
    version: Option<String>,
    traceparent: Option<String>,
}

/// A JSON-RPC error, with the HTTP status that carries it.
pub(crate) struct Fault {
    status: StatusCode,
    error: Value,
}

impl Fault {
    fn new(status: StatusCode, code: i64, message: impl Display) -> Self {
        Self { status, error: json!({"code": code, "message": message.to_string()}) }
    }

    fn with(mut self, data: Value) -> Self {
        self.error["data"] = data;
        self
    }

    /// A refusal of the request as a whole.
    pub(crate) fn http(status: StatusCode, message: impl Display) -> Self {
        let code = match status {
            StatusCode::UNAUTHORIZED => UNAUTHENTICATED,
            StatusCode::SERVICE_UNAVAILABLE => UNAVAILABLE,
            _ => INVALID_REQUEST,
        };
        Self::new(status, code, message)
    }

    pub(crate) fn not_json(cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, PARSE_ERROR, format_args!("the body cannot be read: {cause}"))
    }

    fn reply(self, id: Option<&RawValue>) -> (StatusCode, Vec<u8>) {
        let id = id.map_or("null", RawValue::get);
        (self.status, format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{}}}"#, self.error).into())
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let (status, json) = self.reply(None);
        respond(status, json)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::NotFound => {
                Self::http(StatusCode::NOT_FOUND, "no seller of this id is configured for you")
            }
            Error::Forbidden(_) => Self::http(StatusCode::FORBIDDEN, error),
            _ => Self::http(StatusCode::SERVICE_UNAVAILABLE, "the ledger is unavailable: try again"),
        }
    }
}

impl From<Rejection> for Fault {
    fn from(rejection: Rejection) -> Self {
        let why = match rejection {
            Rejection::TooLarge => format!("the request is larger than {} MiB", MAX_REQUEST_BYTES >> 20),
            Rejection::Busy => "there is no room for the request now: send it again, unchanged".into(),
            _ => "the request's body did not arrive whole".into(),
        };
        Self::http(rejection.status(), why)
    }
}

/// The reply to one message. A notification has none.
pub(crate) async fn answer(
    agent: &Agent<'_>,
    headers: &HeaderMap,
    message: &str,
) -> Option<(StatusCode, Vec<u8>)> {
    let not_rpc = || {
        let why = "the body is not a JSON-RPC 2.0 message of MCP: check jsonrpc, id, method and params";
        Some(Fault::http(StatusCode::BAD_REQUEST, why).reply(None))
    };
    let message = match serde_json::from_str::<Message<'_>>(message) {
        Ok(message) if message.jsonrpc == "2.0" => message,
        Err(error) if !error.is_data() => return Some(Fault::not_json(error).reply(None)),
        _ => return not_rpc(),
    };
    let (id, method) = (message.id?, message.method?);
    if !id.get().starts_with(|first: char| matches!(first, '"' | '-' | '0'..='9')) {
        return not_rpc();
    }
    let params = message.params.unwrap_or_default();
    let outcome = async {
        let is_stateless = is_stateless(headers, &method, &params)?;
        Ok::<_, Fault>((is_stateless, call(agent, &method, params, is_stateless).await?))
    };
    Some(match outcome.await {
        Ok((is_stateless, result)) => {
            (StatusCode::OK, envelope(id, is_stateless, &agent.relay.conceal(result)))
        }
        Err(fault) => fault.reply(Some(id)),
    })
}

/// `result` is a JSON object, and is copied without being parsed.
fn envelope(id: &RawValue, is_stateless: bool, result: &[u8]) -> Vec<u8> {
    let members = result.trim_ascii_start().strip_prefix(b"{").unwrap_or(b"}").trim_ascii_start();
    let kind: &[u8] = match (is_stateless, members.starts_with(b"}")) {
        (false, _) => b"",
        (true, true) => br#""resultType":"complete""#,
        (true, false) => br#""resultType":"complete","#,
    };
    [br#"{"jsonrpc":"2.0","id":"#, id.get().as_bytes(), br#","result":{"#, kind, members, b"}"].concat()
}

async fn call(
    agent: &Agent<'_>,
    method: &str,
    params: Params<'_>,
    is_stateless: bool,
) -> Result<Bytes, Fault> {
    let server = || json!({"name": "adcp-ledger", "version": env!("CARGO_PKG_VERSION")});
    let mut result = match method {
        "tools/call" => {
            let name =
                params.name.ok_or_else(|| Fault::new(StatusCode::OK, INVALID_PARAMS, "name a tool"))?;
            let (arguments, trace) =
                (params.arguments.map_or("{}", RawValue::get), params.meta.unwrap_or_default());
            return Ok(agent.call(&name, arguments, trace.traceparent).await);
        }
        "initialize" if !is_stateless => {
            let asked = WITH_HANDSHAKE.into_iter().find(|it| params.protocol_version.as_deref() == Some(it));
            json!({
                "protocolVersion": asked.unwrap_or(WITH_HANDSHAKE[0]),
                "capabilities": {"tools": {}},
                "serverInfo": server(),
                "instructions": INSTRUCTIONS,
            })
        }
        "server/discover" => json!({
            "supportedVersions": revisions(),
            "capabilities": {"tools": {}},
            "instructions": INSTRUCTIONS,
            "_meta": {"io.modelcontextprotocol/serverInfo": server()},
        }),
        "tools/list" => {
            let unlisted = |refusal: Refusal| {
                Fault::new(StatusCode::OK, UNAVAILABLE, refusal.message()).with(refusal.payload(None))
            };
            Value::from_iter([("tools", agent.tools().await.map_err(unlisted)?)])
        }
        "ping" => return Ok(Bytes::from_static(b"{}")),
        _ => {
            let status = if is_stateless { StatusCode::NOT_FOUND } else { StatusCode::OK };
            return Err(Fault::new(status, METHOD_NOT_FOUND, "Method not found"));
        }
    };
    if is_stateless {
        (result["cacheScope"], result["ttlMs"]) = ("private".into(), 60_000.into());
    }
    Ok(result.to_string().into())
}

fn revisions() -> Vec<&'static str> {
    [STATELESS].into_iter().chain(WITH_HANDSHAKE).collect()
}

/// Checks the revision that a request names, and that its headers say what its body says.
fn is_stateless(headers: &HeaderMap, method: &str, params: &Params<'_>) -> Result<bool, Fault> {
    let in_header = text(headers, "mcp-protocol-version");
    let in_body = params.meta.as_ref().and_then(|meta| meta.version.as_deref());
    let mismatch = |name: &str| {
        let why = format!("the {name} header does not match the request's body");
        Err(Fault::new(StatusCode::BAD_REQUEST, HEADER_MISMATCH, why))
    };
    match in_body.or(in_header) {
        _ if in_body.is_none() && method == "initialize" => Ok(false),
        None => Ok(false),
        _ if in_body.is_some() && in_header != in_body => mismatch("MCP-Protocol-Version"),
        Some(version) if WITH_HANDSHAKE.contains(&version) => Ok(false),
        Some(STATELESS) if in_body.is_none() => mismatch("MCP-Protocol-Version"),
        Some(STATELESS) if text(headers, "mcp-method") != Some(method) => mismatch("Mcp-Method"),
        Some(STATELESS) if method == "tools/call" && named_tool(headers) != params.name => {
            mismatch("Mcp-Name")
        }
        Some(STATELESS) => Ok(true),
        Some(version) => {
            let requested: String = version.chars().take(64).collect();
            Err(Fault::new(StatusCode::BAD_REQUEST, UNSUPPORTED_VERSION, "Unsupported protocol version")
                .with(json!({"supported": revisions(), "requested": requested})))
        }
    }
}

/// A name that a header cannot carry as it is comes in base64.
fn named_tool(headers: &HeaderMap) -> Option<String> {
    let name = text(headers, "mcp-name")?;
    match name.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok(),
        None => Some(name.into()),
    }
}
