//! MCP over streamable HTTP.

use std::sync::Arc;

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{AppendHeaders, IntoResponse, Response},
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Map, Value, json, value::RawValue};

use super::{
    PollTool, Shared,
    identity::unauthorized,
    rpc::{self, header},
    tools::{Call, Said},
};
use crate::goods::object;

const SESSION: &str = "mcp-session-id";
const REVISIONS: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Params<'a> {
    protocol_version: String,
    name: String,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

impl Params<'_> {
    /// Prebid's `get_task` refuses any argument that it does not list.
    fn overfeeds_get_task(&self) -> bool {
        let arguments = self.arguments.filter(|_| self.name == PollTool::GetTask.name());
        let arguments = arguments.and_then(|raw| serde_json::from_str::<Map<String, Value>>(raw.get()).ok());
        arguments.is_some_and(|members| members.keys().any(|name| name != "task_id" && name != "context"))
    }
}

fn describe(tool: &str) -> Value {
    let mut schema = json!({"type": "object"});
    if tool == PollTool::GetTask.name() {
        schema["properties"] = json!({"task_id": {"type": "string"}, "context": {"type": "object"}});
    }
    json!({"name": tool, "inputSchema": schema})
}

pub(super) async fn post(State(seller): State<Arc<Shared>>, headers: HeaderMap, body: Bytes) -> Response {
    let request = match seller.admit::<Params>(&headers, &body) {
        Ok(request) => request,
        Err(refusal) => return *refusal,
    };
    let (id, params) = (&request.id, request.params.unwrap_or_default());
    if request.method == "initialize" {
        return initialize(&seller, id, &params.protocol_version);
    }
    if seller.options.sessions {
        match header(&headers, SESSION) {
            None => return refuse(StatusCode::BAD_REQUEST, "Missing session id"),
            Some(session) if !seller.book().sessions.contains(session) => return session_not_found(),
            Some(_) => {}
        }
    }
    let message = match request.method.as_str() {
        _ if id.is_null() => return StatusCode::ACCEPTED.into_response(),
        "ping" => rpc::result(id, &json!({})),
        "tools/list" => rpc::result(id, &object([("tools", seller.tool_names().map(describe).collect())])),
        "tools/call" if seller.options.poll_tool == PollTool::GetTask && params.overfeeds_get_task() => {
            let content = json!([{"type": "text", "text": "Unexpected keyword argument"}]);
            rpc::result(id, &json!({"isError": true, "content": content}))
        }
        "tools/call" => {
            let bytes = params.arguments.map_or("{}", RawValue::get).as_bytes();
            let call = Call { tool: &params.name, bytes, origin: &rpc::origin(&headers), native: None };
            match seller.call(call).await {
                Said::Response(response, is_error) => rpc::result(id, &tool_result(response, is_error)),
                Said::Task(_) => rpc::error(id, rpc::INVALID_PARAMS, "That key belongs to an A2A Task"),
                Said::NoSuchTool => {
                    rpc::error(id, rpc::INVALID_PARAMS, &format!("Unknown tool: {}", params.name))
                }
                Said::Http(response) => return response,
            }
        }
        _ => rpc::error(id, rpc::METHOD_NOT_FOUND, "Method not found"),
    };
    frame(&seller, message)
}

pub(super) async fn end_session(State(seller): State<Arc<Shared>>, headers: HeaderMap) -> Response {
    if !seller.authenticates(&headers) {
        return unauthorized();
    }
    header(&headers, SESSION).map(|session| seller.book().sessions.remove(session));
    StatusCode::OK.into_response()
}

pub(super) fn session_not_found() -> Response {
    refuse(StatusCode::NOT_FOUND, "Session not found")
}

fn refuse(status: StatusCode, message: &str) -> Response {
    (status, rpc::reply(rpc::error(&Value::Null, -32600, message))).into_response()
}

fn initialize(seller: &Shared, id: &Value, wanted: &str) -> Response {
    let session = seller.options.sessions.then(|| uuid::Uuid::new_v4().simple().to_string());
    let mut book = seller.book();
    book.totals.handshakes += 1;
    book.sessions.extend(session.clone());
    let result = json!({
        "protocolVersion": if REVISIONS.contains(&wanted) { wanted } else { REVISIONS[0] },
        "capabilities": {"tools": {}},
        "serverInfo": {"name": super::NAME, "version": env!("CARGO_PKG_VERSION")},
    });
    (AppendHeaders(session.map(|session| (SESSION, session))), frame(seller, rpc::result(id, &result)))
        .into_response()
}

fn tool_result(response: Value, is_error: bool) -> Value {
    let text = response["adcp_error"]["message"].as_str().unwrap_or("See structuredContent");
    let content = json!([{"type": "text", "text": text}]);
    object([("content", content), ("isError", is_error.into()), ("structuredContent", response)])
}

/// A stream opens with a notification, which a client must skip.
fn frame(seller: &Shared, message: String) -> Response {
    const LOG: &str =
        r#"{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"debug","data":"working"}}"#;
    if !seller.options.event_stream {
        return rpc::reply(message);
    }
    let events = format!("event: message\r\ndata: {LOG}\r\n\r\nevent: message\r\ndata: {message}\r\n\r\n");
    ([(CONTENT_TYPE, "text/event-stream")], events).into_response()
}
