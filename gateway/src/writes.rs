//! A keyed write becomes an operation.

use std::{sync::Arc, time::Duration};

use adcp_ledger_core::{Error, MARKER, NewOperation, OperationView, Reason, Staged, State, derived_key};
use adcp_ledger_http::Received;
use adcp_ledger_protocol::Tool;
use bytes::Bytes;
use serde_json::{Value, json, value::RawValue};
use sha2::{Digest, Sha256};
use tokio::time::Instant;
use tracing::Instrument;

use crate::{
    answer::tool_result,
    callbacks,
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
        context: Option<&RawValue>,
        traceparent: Option<String>,
        room: Arc<Received>,
    ) -> Result<Bytes, Refusal> {
        let (gateway, seller) = (self.gateway, &self.relay.seller().id);
        let rule = "is required: 16 to 255 random letters, digits or any of _.:-, such as a UUID";
        let key =
            request["idempotency_key"].as_str().ok_or_else(|| Refusal::invalid("/idempotency_key", rule))?;
        let id = operation_id(seller, key);
        let mut new = self.operation(tool, request).await?;
        new.traceparent = traceparent.or(self.traceparent.map(Into::into));
        let span = tracing::info_span!(
            "gateway",
            operation = id,
            tenant = self.caller.tenant,
            traceparent = new.traceparent
        );

        let (started, calls_back) = (Instant::now(), new.callback.is_some());
        let staged = self.submit(id.clone(), new, room).instrument(span).await?;
        let mut operation = staged.operation;
        if calls_back && (operation.is(State::Staged) || operation.is(State::Dispatching)) {
            // An agent that is told `submitted` is owed its callback, which a prompt reply would not bring.
            tokio::time::sleep_until(started + FIRST_WAIT).await;
            operation = gateway.ledger.get(self.caller, &id).await.unwrap_or(operation);
        }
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

    async fn operation(&self, tool: &Tool, mut request: Value) -> Result<NewOperation, Refusal> {
        let [natural_key, media_buy_id] = take_hints(&mut request)?;
        let callback = request.as_object_mut().and_then(|members| members.remove("push_notification_config"));
        let callback = callback.filter(|config| !config.is_null());
        if callback.is_some() && request["governance_context"].is_string() {
            let rule = "cannot go with governance_context, whose token covers it: have the request approved without it";
            return Err(Refusal::invalid("/push_notification_config", rule));
        }
        let callback = callback.map(|config| callbacks::register(self.principal, config)).transpose()?;
        let media_buy_id = match (media_buy_id, request["proposal_id"].as_str()) {
            (None, Some(proposal)) if tool.name() == "accept_proposal" => self.amended_buy(proposal).await?,
            (named, _) => named,
        };
        let is_derived = natural_key.is_none();
        let natural_key = natural_key.unwrap_or_else(|| derived_key(tool, &request));
        let mut new = NewOperation::new(&self.relay.seller().id, natural_key, request);
        (new.tool, new.media_buy_id, new.callback) = (Some(tool.name().into()), media_buy_id, callback);
        (new.key_ends_with_buy, new.replays_as_a_seller) = (is_derived, true);
        Ok(new)
    }

    /// The request's room is given back once it is stored, and no sooner: staging goes on if the agent hangs up.
    async fn submit(&self, id: String, new: NewOperation, room: Arc<Received>) -> Result<Staged, Error> {
        let (ledger, caller, is_large) = (self.gateway.ledger.clone(), self.caller.clone(), room.is_large());
        let patience = FIRST_WAIT.min(self.gateway.patience);
        let once_stored = async move {
            room.rest();
            drop(room);
            std::future::pending().await
        };
        let submit = async move { ledger.submit_until(&caller, &id, new, patience, once_stored).await };
        match is_large {
            true => tokio::spawn(submit.in_current_span())
                .await
                .map_err(|it| Error::Unavailable(it.to_string()))?,
            false => submit.await,
        }
    }
}

fn may_settle_soon(operation: &OperationView) -> bool {
    let waits_for_a_person = matches!(
        operation.reason_code,
        Some(Reason::AwaitingApproval | Reason::Frozen | Reason::SellerDeciding)
    );
    !(operation.settled || operation.is(State::Submitted) || waits_for_a_person)
}

fn answer(operation: &OperationView, context: Option<&RawValue>, is_replay: bool) -> Bytes {
    match Outcome::of(operation) {
        Outcome::Completed(result) => tool_result(&outcome::response(result, context, is_replay), false),
        Outcome::Refused(refusal) => refusal.result(context),
        Outcome::Open(message) => {
            let mut response =
                json!({"status": "submitted", "task_id": task_id(&operation.id), "message": message});
            if let Some(context) = context {
                response["context"] = json!(context);
            }
            if is_replay {
                response["replayed"] = true.into();
            }
            tool_result(&response.to_string(), false)
        }
    }
}

/// The id of the operation that an agent's idempotency key names. The key is a secret, so the id is a digest.
pub fn operation_id(seller: &str, idempotency_key: &str) -> String {
    let digest =
        Sha256::new().chain_update(seller).chain_update("/").chain_update(idempotency_key).finalize();
    format!("mcp-{}", hex::encode(&digest[..16]))
}

/// The members of `context.adcp_ledger`, by which an agent can say what the gateway would otherwise work out.
fn take_hints(request: &mut Value) -> Result<[Option<String>; 2], Refusal> {
    let hints = request.get_mut("context").and_then(|context| context.as_object_mut()?.remove(MARKER));
    let mut hints = hints.filter(|hints| !hints.is_null()).unwrap_or(json!({}));
    let mut text = |name: &str| match hints.as_object_mut().and_then(|members| members.remove(name)) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(_) => Err(Refusal::invalid(&format!("/context/{MARKER}/{name}"), "must be a string")),
    };
    let taken = [text("natural_key")?, text("media_buy_id")?];
    match hints == json!({}) {
        true => Ok(taken),
        false => Err(Refusal::invalid(
            &format!("/context/{MARKER}"),
            "must be an object with only the known members",
        )),
    }
}
