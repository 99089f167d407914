//! A seller that behaves well except where a test says otherwise, and records every request.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use adcp_ledger_protocol::client::{Client, Credential, Endpoint, Transport, Write};
use axum::{
    Json, Router,
    body::Bytes,
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use url::Url;

pub const BUY: &str = "buy_products";
pub const CAPABILITIES: &str = "get_adcp_capabilities";
pub const CARD: &str = "/.well-known/agent-card.json";
pub const TOKEN: &str = "open sesame";
pub const KEY: &str = "5d1c7f0e-key-of-the-write";
/// Spaced and spelled as no serializer would, to show that it is passed on untouched.
pub const FROZEN: &str = r#"{"z": 1.50, "idempotency_key": "5d1c7f0e-key-of-the-write"}"#;

#[derive(Clone)]
pub struct Call {
    /// The tool or skill, else the JSON-RPC method, else the path.
    pub name: String,
    pub path: String,
    pub headers: HeaderMap,
    pub raw: String,
    pub body: Value,
    /// How many calls of this name came before.
    pub nth: usize,
}

impl Call {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn message(&self, result: Value) -> Value {
        json!({"jsonrpc": "2.0", "id": self.body["id"], "result": result})
    }

    pub fn result(&self, result: Value) -> Response {
        Json(self.message(result)).into_response()
    }

    pub fn error(&self, code: i64, data: Value) -> Response {
        let error = json!({"code": code, "message": "no", "data": data});
        Json(json!({"jsonrpc": "2.0", "id": self.body["id"], "error": error})).into_response()
    }

    /// An AdCP payload, wrapped for the transport that the call came by.
    pub fn payload(&self, data: Value) -> Response {
        let task = |state| json!({"id": "t1", "status": {"state": state}, "artifacts": [{"parts": [{"data": data}]}]});
        self.result(match self.body["method"].as_str().unwrap() {
            "tools/call" => json!({"structuredContent": data}),
            "SendMessage" => json!({"task": task("TASK_STATE_COMPLETED")}),
            _ => task("completed"),
        })
    }

    pub fn unknown_tool(&self) -> Response {
        let text = format!("Unknown tool: {}", self.name);
        self.result(json!({"isError": true, "content": [{"type": "text", "text": text}]}))
    }

    fn usual_answer(&self) -> Response {
        match self.name.as_str() {
            "initialize" => {
                let session = [("mcp-session-id", format!("session-{}", self.nth))];
                (session, self.result(json!({"protocolVersion": "2025-06-18"}))).into_response()
            }
            "notifications/initialized" => status(202),
            "tools/list" => self.error(-32601, Value::Null),
            CAPABILITIES => self
                .payload(json!({"adcp": {"idempotency": {"supported": true, "replay_ttl_seconds": 3600}}})),
            path if path.starts_with('/') => status(404),
            _ => self.payload(json!({"media_buy_id": "mb-1"})),
        }
    }
}

pub struct Seller {
    pub url: Url,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Seller {
    pub async fn start(script: impl Fn(&Call) -> Option<Response> + Send + Sync + 'static) -> Self {
        let (script, calls) = (Arc::new(script), Arc::new(Mutex::new(Vec::<Call>::new())));
        let log = calls.clone();
        let serve = move |uri: Uri, headers: HeaderMap, raw: Bytes| async move {
            let body: Value = serde_json::from_slice(&raw).unwrap_or_default();
            let params = &body["params"];
            let names = [&params["name"], &params["message"]["parts"][0]["data"]["skill"], &body["method"]];
            let name = names.into_iter().find_map(Value::as_str).unwrap_or(uri.path()).to_owned();
            let mut log = log.lock().unwrap();
            let nth = log.iter().filter(|call| call.name == name).count();
            let call = Call {
                name,
                path: uri.path().into(),
                headers,
                raw: String::from_utf8(raw.into()).unwrap(),
                body,
                nth,
            };
            log.push(call.clone());
            script(&call).unwrap_or_else(|| call.usual_answer())
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap();
        tokio::spawn(axum::serve(listener, Router::new().fallback(serve)).into_future());
        Self { url, calls }
    }

    /// A seller with its own answer to calls of one name.
    pub async fn answering(
        name: &'static str,
        answer: impl Fn(&Call) -> Response + Send + Sync + 'static,
    ) -> Self {
        Self::start(move |call| (call.name == name).then(|| answer(call))).await
    }

    pub fn calls(&self, name: &str) -> Vec<Call> {
        self.calls.lock().unwrap().iter().filter(|call| call.name == name).cloned().collect()
    }

    pub fn endpoint(&self) -> Endpoint {
        endpoint(self.url.clone())
    }

    pub fn client(&self) -> Client {
        Client::new(self.endpoint())
    }

    pub fn a2a_client(&self) -> Client {
        Client::new(Endpoint { transport: Transport::A2a, ..self.endpoint() })
    }
}

pub fn endpoint(url: Url) -> Endpoint {
    Endpoint { credential: Credential::Token(TOKEN.into()), ..Endpoint::new(url) }
}

pub fn buy() -> Write<'static> {
    Write {
        tool: BUY,
        arguments: FROZEN.as_bytes(),
        deadline: Instant::now() + Duration::from_secs(60),
        push: None,
        continues: None,
        legacy_callback: false,
        traceparent: None,
    }
}

pub fn status(code: u16) -> Response {
    StatusCode::from_u16(code).unwrap().into_response()
}

pub fn respond(code: u16, body: Value) -> Response {
    (StatusCode::from_u16(code).unwrap(), Json(body)).into_response()
}

/// Asserts that a call failed in the way that the pattern says.
macro_rules! assert_fails {
    ($outcome:expr, $($pattern:tt)+) => {{
        let failure = $outcome.expect_err("the call should fail");
        assert!(matches!(&failure, $($pattern)+), "{failure}");
    }};
}
pub(crate) use assert_fails;
