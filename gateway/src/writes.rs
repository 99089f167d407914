//! A keyed write becomes an operation.

use std::time::Duration;

use adcp_ledger_core::{MARKER, NewOperation, OperationView, Reason, State, derived_key};
use adcp_ledger_protocol::Tool;
use bytes::Bytes;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::time::Instant;
use tracing::Instrument;

use crate::{
    answer::tool_result,
    gateway::Agent,
    outcome::{self, Outcome},
    refusal::Refusal,
    tasks::task_id,
};

/// How long every write waits. One that the seller has queued, or that waits for a person, waits no longer.
const FIRST_WAIT: Duration = Duration::from_secs(3);

impl Agent<'_> {
    pub(crate) async fn write(
        &self,
        tool: &Tool,
        request: Value,
        context: Option<&Value>,
        traceparent: Option<String>,
    ) -> Result<Bytes, Refusal> {
        let (gateway, seller) = (self.gateway, &self.relay.seller().id);
        let id = operation_id(seller, &request)?;
        let mut new = operation(seller, tool, request)?;
        new.traceparent = traceparent.or(self.traceparent.map(Into::into));
        let span = tracing::info_span!(
            "gateway",
            operation = id,
            tenant = self.caller.tenant,
            traceparent = new.traceparent
        );

        let (started, first_wait) = (Instant::now(), FIRST_WAIT.min(gateway.patience));
        let staged = gateway.ledger.submit(self.caller, &id, new, first_wait).instrument(span).await?;
        let mut operation = staged.operation;
        if may_settle_soon(&operation) {
            let wait =
                gateway.ledger.wait(self.caller, &id, gateway.patience.saturating_sub(started.elapsed()));
            // The write is stored, so a wait that fails is no error.
            if let Some(Ok(later)) = gateway.shutdown.run_until_cancelled(wait).await {
                operation = later;
            }
        }
        Ok(answer(&operation, context, !staged.created))
    }
}

fn may_settle_soon(operation: &OperationView) -> bool {
    let waits_for_a_person =
        matches!(operation.reason_code.map(Reason::code), Some("awaiting-approval" | "frozen"));
    !(operation.settled || operation.is(State::Submitted) || waits_for_a_person)
}

fn answer(operation: &OperationView, context: Option<&Value>, is_replay: bool) -> Bytes {
    match Outcome::of(operation) {
        Outcome::Completed(result) => tool_result(&outcome::response(result, context, is_replay), false),
        Outcome::Refused(refusal) => refusal.result(context),
        Outcome::Open(message) => {
            let mut response =
                json!({"status": "submitted", "task_id": task_id(&operation.id), "message": message});
            if let Some(context) = context {
                response["context"] = context.clone();
            }
            if is_replay {
                response["replayed"] = true.into();
            }
            tool_result(&response.to_string(), false)
        }
    }
}

/// The key is a secret and ids are shown everywhere, so the id is a digest.
fn operation_id(seller: &str, request: &Value) -> Result<String, Refusal> {
    let rule = "is required: 16 to 255 random letters, digits or any of _.:-, such as a UUID";
    let key =
        request["idempotency_key"].as_str().ok_or_else(|| Refusal::invalid("/idempotency_key", rule))?;
    let digest = Sha256::new().chain_update(seller).chain_update("/").chain_update(key).finalize();
    Ok(format!("mcp-{}", hex::encode(&digest[..16])))
}

fn operation(seller: &str, tool: &Tool, mut request: Value) -> Result<NewOperation, Refusal> {
    let mut told =
        request.get_mut("context").and_then(|it| it.as_object_mut()?.remove(MARKER)).unwrap_or_default();
    let mut text = |name: &str| match told.as_object_mut().and_then(|members| members.remove(name)) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(_) => Err(Refusal::invalid(&format!("/context/{MARKER}/{name}"), "must be a string")),
    };
    let named = text("natural_key")?;
    if !(told.is_null() || told == json!({})) {
        return Err(Refusal::invalid(
            &format!("/context/{MARKER}"),
            "must be an object with only the known members",
        ));
    }
    if request.get("push_notification_config").is_some() {
        return Err(Refusal::invalid("/push_notification_config", "is not supported: poll get_task_status"));
    }
    let natural_key = named.unwrap_or_else(|| derived_key(tool, &request));
    let mut new = NewOperation::new(seller, natural_key, request);
    new.tool = Some(tool.name().into());
    Ok(new)
}
