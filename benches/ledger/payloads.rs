//! What buyers and sellers say. Results are cut from one real sample, so that making them costs almost nothing.

use std::sync::LazyLock;

use adcp_ledger_core::{
    NewOperation,
    protocol::{Reply, json},
};
use adcp_ledger_sandbox::samples;
use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::deployment::SELLER;

const ID: &str = "@id";

static REQUEST: LazyLock<Value> = LazyLock::new(|| samples::large_buy(ID));

/// The result's text, split at each place for an id, and with its `context` still to come.
static RESULT: LazyLock<Vec<String>> = LazyLock::new(|| {
    let result = samples::commitment(&REQUEST, &format!("mb-{ID}")).to_string();
    result[..result.len() - 1].split(ID).map(Into::into).collect()
});

/// A purchase whose natural key and purchase order are `id`.
pub fn order(id: &str) -> NewOperation {
    let mut request = REQUEST.clone();
    request["purchase_order_ref"] = id.into();
    NewOperation::new(SELLER, id, request)
}

/// About this many kilobytes of small objects, which cost a parser far more than one long string.
pub fn small_objects(kilobytes: usize) -> Vec<Value> {
    let line = |n: usize| json!({"placement": format!("placement-{n:07}"), "bid": 1.25, "formats": ["display", "video"]});
    (0..kilobytes * 1000 / (line(0).to_string().len() + 1)).map(line).collect()
}

/// What a seller keeps of a frozen request in order to answer it.
#[derive(Deserialize)]
pub struct Task {
    #[serde(skip)]
    id: String,
    context: Box<RawValue>,
    pub push_notification_config: Route,
}

#[derive(Deserialize)]
pub struct Route {
    pub url: String,
    operation_id: String,
}

impl Task {
    pub fn read(id: &str, frozen: &[u8]) -> Result<Self> {
        Ok(Self { id: id.into(), ..serde_json::from_slice(frozen)? })
    }

    /// One like the ledger's, for a peer that stages nothing.
    pub fn invent(id: &str, origin: &str) -> Result<Self> {
        let key = uuid::Uuid::new_v4();
        let operation_id = format!("cb_{}", key.simple());
        let url = format!("{origin}/adcp/webhook/buy_products/{SELLER}/{operation_id}");
        let frozen = json!({
            "context": {adcp_ledger_core::MARKER: {"natural_key": id, "operation": key}},
            "push_notification_config": {"url": url, "operation_id": operation_id},
        });
        Self::read(id, frozen.to_string().as_bytes())
    }

    fn result(&self) -> String {
        format!(r#"{},"context":{}}}"#, RESULT.join(&self.id), self.context)
    }

    pub fn submitted(&self) -> Result<Reply> {
        reply(&format!(r#"{{"status":"submitted","task_id":"task-{}","context":{}}}"#, self.id, self.context))
    }

    /// The answer to a poll, once the task has completed.
    pub fn completed(&self) -> Result<Reply> {
        reply(&format!("{{{}}}", self.outcome()))
    }

    /// The body of the callback that says the same.
    pub fn callback(&self) -> String {
        format!(
            r#"{{"idempotency_key":"whk_{}","operation_id":"{}","timestamp":"{}",{}}}"#,
            uuid::Uuid::new_v4().simple(),
            self.push_notification_config.operation_id,
            jiff::Timestamp::now(),
            self.outcome()
        )
    }

    fn outcome(&self) -> String {
        let (id, result) = (&self.id, self.result());
        format!(r#""task_id":"task-{id}","task_type":"buy_products","status":"completed","result":{result}"#)
    }
}

/// An MCP reply, parsed from its bytes as a transport would.
fn reply(content: &str) -> Result<Reply> {
    let raw =
        format!(r#"{{"jsonrpc":"2.0","id":1,"result":{{"content":[],"structuredContent":{content}}}}}"#);
    let payload = json::parse(raw.as_bytes())?["result"]["structuredContent"].take();
    Ok(Reply { raw: raw.into(), payload: Some(payload), ..Reply::default() })
}

/// The JSON of one request and its result.
pub fn sample() -> Result<(String, String)> {
    let id = "async-1-1000";
    Ok((order(id).request.to_string(), Task::invent(id, "")?.result()))
}
