//! JSON-RPC messages, in every revision of MCP that agents speak.

use std::{borrow::Cow, collections::BTreeMap, fmt::Display, sync::Arc};

use adcp_ledger_core::{Error, MAX_REQUEST_BYTES};
use adcp_ledger_http::{Received, Rejection};
use axum::{
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use memchr::memmem;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json, value::RawValue};

use crate::{
    gateway::Agent,
    refusal::Refusal,
    server::{respond, text},
    tools::Call,
};

/// The revision with no handshake, in which each request names its version.
const STATELESS: &str = "2026-07-28";
/// The revisions that begin with `initialize`, newest first.
const WITH_HANDSHAKE: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

const MAX_ID_BYTES: usize = 1024;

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
struct Wire<'a> {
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
        respond(status, json.into())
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
            Rejection::TooHeavy => "the request holds too many objects and values".into(),
            Rejection::Busy => "there is no room for the request now: send it again, unchanged".into(),
            _ => "the request's body did not arrive whole".into(),
        };
        Self::http(rejection.status(), why)
    }
}

/// A request that has been read, and no longer needs the bytes that it came in.
pub(crate) struct Message {
    id: Option<Box<RawValue>>,
    is_stateless: bool,
    asks: Result<Ask, Fault>,
}

enum Ask {
    Initialize(&'static str),
    Discover,
    Ping,
    ListTools,
    CallTool(Call),
}

impl Message {
    /// A notification needs no reply, and gives `None`.
    pub(crate) fn read(headers: &HeaderMap, text: &str, room: &Arc<Received>) -> Option<Self> {
        let unread = |fault| Some(Self { id: None, is_stateless: false, asks: Err(fault) });
        let is_id = |id: &RawValue| {
            id.get().len() <= MAX_ID_BYTES && id.get().starts_with(|it| matches!(it, '"' | '-' | '0'..='9'))
        };
        let wire = match serde_json::from_str::<Wire<'_>>(text) {
            Ok(wire) if wire.jsonrpc == "2.0" && wire.id.is_none_or(is_id) => wire,
            Err(error) if !error.is_data() => return unread(Fault::not_json(error)),
            _ => {
                let why =
                    "the body is not a JSON-RPC 2.0 message of MCP: check jsonrpc, id, method and params";
                return unread(Fault::http(StatusCode::BAD_REQUEST, why));
            }
        };
        let (id, method, params) = (wire.id?, wire.method?, wire.params.unwrap_or_default());
        let revision = is_stateless(headers, &method, &params);
        let is_stateless = matches!(revision, Ok(true));
        let asks = revision.and_then(|_| match (&*method, params.name) {
            ("tools/call", Some(tool)) => {
                let traceparent = params.meta.and_then(|meta| meta.traceparent);
                let arguments = params.arguments.map_or("{}", RawValue::get);
                Ok(Ask::CallTool(Call::read(tool, arguments, traceparent, room.clone())))
            }
            ("tools/call", None) => Err(Fault::new(StatusCode::OK, INVALID_PARAMS, "name a tool")),
            ("tools/list", _) => Ok(Ask::ListTools),
            ("initialize", _) if !is_stateless => {
                let asked =
                    WITH_HANDSHAKE.into_iter().find(|it| params.protocol_version.as_deref() == Some(it));
                Ok(Ask::Initialize(asked.unwrap_or(WITH_HANDSHAKE[0])))
            }
            ("server/discover", _) => Ok(Ask::Discover),
            ("ping", _) => Ok(Ask::Ping),
            _ => {
                let status = if is_stateless { StatusCode::NOT_FOUND } else { StatusCode::OK };
                Err(Fault::new(status, METHOD_NOT_FOUND, "Method not found"))
            }
        });
        Some(Self { id: Some(id.to_owned()), is_stateless, asks })
    }

    /// The reply, unless its result is over `most` bytes.
    pub(crate) async fn answer(self, agent: &Agent<'_>, most: usize) -> (StatusCode, Vec<u8>) {
        let id = self.id.as_deref();
        let reply = async {
            let result = agent.relay.conceal(result(agent, self.asks?, self.is_stateless).await?);
            if result.len() > most {
                return Err(Fault::http(
                    StatusCode::OK,
                    "the result is too large for a batch: repeat the call alone",
                ));
            }
            Ok(envelope(id.unwrap_or(RawValue::NULL), self.is_stateless, &result))
        };
        reply.await.map_or_else(|fault| fault.reply(id), |json| (StatusCode::OK, json))
    }
}

/// `result` is a JSON object, and is copied without being parsed.
fn envelope(id: &RawValue, is_stateless: bool, result: &[u8]) -> Vec<u8> {
    let members = result.trim_ascii_start().strip_prefix(b"{").unwrap_or(b"}").trim_ascii_start();
    let says_its_type = || {
        let names = || serde_json::from_slice::<BTreeMap<String, IgnoredAny>>(result);
        memmem::find(members, b"resultType").is_some()
            && names().is_ok_and(|it| it.contains_key("resultType"))
    };
    let kind: &[u8] = match (is_stateless && !says_its_type(), members.starts_with(b"}")) {
        (false, _) => b"",
        (true, true) => br#""resultType":"complete""#,
        (true, false) => br#""resultType":"complete","#,
    };
    [br#"{"jsonrpc":"2.0","id":"#, id.get().as_bytes(), br#","result":{"#, kind, members, b"}"].concat()
}

async fn result(agent: &Agent<'_>, ask: Ask, is_stateless: bool) -> Result<Bytes, Fault> {
    let server = || json!({"name": "adcp-ledger", "version": env!("CARGO_PKG_VERSION")});
    let mut result = match ask {
        Ask::CallTool(call) => return Ok(agent.call(call).await),
        Ask::Ping => return Ok(Bytes::from_static(b"{}")),
        Ask::Initialize(revision) => json!({
            "protocolVersion": revision,
            "capabilities": {"tools": {}},
            "serverInfo": server(),
            "instructions": INSTRUCTIONS,
        }),
        Ask::Discover => json!({
            "supportedVersions": revisions(),
            "capabilities": {"tools": {}},
            "instructions": INSTRUCTIONS,
            "_meta": {"io.modelcontextprotocol/serverInfo": server()},
        }),
        Ask::ListTools => {
            let unlisted = |refusal: Refusal| {
                Fault::new(StatusCode::OK, UNAVAILABLE, refusal.message()).with(refusal.payload(None))
            };
            Value::from_iter([("tools", agent.tools().await.map_err(unlisted)?)])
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
