//! JSON-RPC requests, written straight to bytes so that a frozen request is never parsed again.

use bytes::Bytes;
use serde::Serialize;
use uuid::Uuid;

/// A JSON-RPC request or notification.
pub(super) struct Request<'a> {
    pub id: Option<String>,
    pub method: &'static str,
    /// The AdCP tool that it calls.
    pub tool: Option<&'a str>,
    pub body: Bytes,
    /// Whether a successful result is only passed on, and so need not be parsed.
    pub is_relayed: bool,
}

impl<'a> Request<'a> {
    /// A request with a random id, so that no two share one, even across processes.
    pub fn new(method: &'static str, tool: Option<&'a str>, params: impl FnOnce(&mut Writer)) -> Self {
        let id = Uuid::new_v4().to_string();
        let mut out = Writer(Vec::with_capacity(2048));
        out.raw(r#"{"jsonrpc":"2.0","id":"#).value(&id).raw(r#","method":"#).value(method);
        params(out.raw(r#","params":"#));
        out.raw("}");
        Self { id: Some(id), method, tool, body: out.0.into(), is_relayed: false }
    }

    /// A request that calls no tool.
    pub fn plain(method: &'static str, params: impl Serialize) -> Self {
        Self::new(method, None, |out| {
            out.value(params);
        })
    }

    pub fn notification(method: &'static str) -> Self {
        let body = format!(r#"{{"jsonrpc":"2.0","method":"{method}"}}"#).into();
        Self { id: None, method, tool: None, body, is_relayed: false }
    }
}

pub(super) struct Writer(Vec<u8>);

impl Writer {
    /// Appends bytes that are JSON already.
    pub fn raw(&mut self, json: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(json.as_ref());
        self
    }

    pub fn value(&mut self, value: impl Serialize) -> &mut Self {
        serde_json::to_writer(&mut self.0, &value).expect("strings and JSON values always serialize");
        self
    }
}
