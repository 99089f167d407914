//! Polls. The ledger answers for its operations, and the seller for the tasks that reads have started.

use adcp_ledger_core::{Error, MARKER, OperationView};
use adcp_ledger_protocol::Release;
use bytes::Bytes;
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};

use crate::{
    answer::tool_result,
    gateway::Agent,
    marker,
    outcome::{self, Outcome},
    refusal::Refusal,
};

/// What tells the ledger's task ids from the seller's.
const PREFIX: &str = "ledger:";

pub(crate) fn task_id(operation: &str) -> String {
    format!("{PREFIX}{operation}")
}

#[derive(Serialize)]
struct Task<'a> {
    #[serde(flatten)]
    summary: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<&'a Value>,
}

impl Agent<'_> {
    pub(crate) async fn poll(&self, request: &Value, context: Option<&Value>) -> Result<Bytes, Refusal> {
        let id = request["task_id"].as_str().ok_or_else(|| Refusal::invalid("/task_id", "is required"))?;
        let Some(id) = id.strip_prefix(PREFIX) else { return self.poll_seller(id, request, context).await };
        if !id.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::NotFound.into());
        }
        let operation = self.gateway.ledger.get(self.caller, id).await?;
        if operation.seller != self.relay.seller().id {
            return Err(Error::NotFound.into());
        }
        let outcome = Outcome::of(&operation);
        // AdCP leaves the result out unless it is asked for. A model that forgot to ask would be left with no buy.
        let result = final_response(&outcome).filter(|_| request["include_result"] != false);
        let task = Task { summary: summary(&operation, &outcome), result, context };
        Ok(tool_result(&serde_json::to_string(&task).expect("JSON always serializes"), false))
    }

    async fn poll_seller(
        &self,
        id: &str,
        request: &Value,
        context: Option<&Value>,
    ) -> Result<Bytes, Refusal> {
        let reply = self.relay.poll(id, request).await??;
        let mut task = match (reply.payload, reply.errors.first()) {
            (Some(task @ Value::Object(_)), _) if task["task_id"] == id => task,
            (_, Some(error)) => return Err(Refusal(error.to_value())),
            _ => return Err(Error::NotFound.into()),
        };
        // The seller's word on a write can be wrong, and can echo the ledger's callback secret.
        let is_write = task["task_type"].as_str().is_some_and(|tool| Release::default().tool(tool).is_some());
        if is_write || task["result"]["context"][MARKER]["operation"].is_string() {
            return Err(Error::NotFound.into());
        }
        if let Some(context) = context {
            task["context"] = context.clone();
        }
        Ok(tool_result(&marker::strip(&task.to_string()), false))
    }
}

/// What a poll says of a task, apart from its result.
pub(crate) fn summary(operation: &OperationView, outcome: &Outcome<'_>) -> Value {
    let mut task = json!({
        "task_id": task_id(&operation.id),
        "task_type": operation.tool,
        "protocol": protocol(&operation.tool),
        "status": outcome.status(operation),
        "created_at": operation.created_at,
        "updated_at": operation.settled_at.unwrap_or(operation.created_at),
    });
    match outcome {
        Outcome::Open(message) => task["message"] = message.as_str().into(),
        Outcome::Completed(_) => task["completed_at"] = json!(operation.settled_at),
        Outcome::Refused(refusal) => {
            (task["completed_at"], task["error"]) = (json!(operation.settled_at), refusal.0.clone())
        }
    }
    task
}

/// The response that the write would have given, had it waited.
pub(crate) fn final_response(outcome: &Outcome<'_>) -> Option<Box<RawValue>> {
    let response = match outcome {
        Outcome::Open(_) => return None,
        Outcome::Completed(result) => outcome::response(result, None, false),
        Outcome::Refused(refusal) => json!({"status": "failed", "errors": [refusal.0]}).to_string(),
    };
    RawValue::from_string(response).ok()
}

/// The part of AdCP that a write belongs to, among those that a task may name.
fn protocol(tool: &str) -> &'static str {
    const BY_WORD: [(&str, &str); 7] = [
        ("creative", "creative"),
        ("signal", "signals"),
        ("rights", "brand"),
        ("plan", "governance"),
        ("content", "governance"),
        ("_list", "governance"),
        ("si_", "sponsored-intelligence"),
    ];
    BY_WORD.iter().find(|(word, _)| tool.contains(word)).map_or("media-buy", |(_, protocol)| protocol)
}
