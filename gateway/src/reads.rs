//! A read passes through, and the seller's answer comes back as it was sent.

use adcp_ledger_protocol::{Reply, TaskStatus, client::extract, json};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::{answer::tool_result, gateway::Agent, marker, refusal::Refusal};

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    result: &'a RawValue,
}

impl Agent<'_> {
    pub(crate) async fn read(&self, tool: &str, mut request: Value) -> Result<Bytes, Refusal> {
        // The seller would call whatever URL it is given. A task that a read starts is polled.
        request.as_object_mut().map(|members| members.remove("push_notification_config"));
        let result = mcp_result(self.relay.read(tool, request).await??)?;
        if tool == "get_adcp_capabilities"
            && let Ok(parsed) = json::parse(&result)
            && let Some(mut capabilities) = extract::mcp(Bytes::new(), parsed).payload
            && capabilities["adcp"].is_object()
        {
            self.amend_capabilities(&mut capabilities);
            return Ok(tool_result(&capabilities.to_string(), false));
        }
        Ok(marker::strip_result(result))
    }
}

fn mcp_result(reply: Reply) -> Result<Bytes, Refusal> {
    let raw = reply.raw.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&reply.raw);
    if reply.native.is_none()
        && let Ok(Message { result }) = serde_json::from_slice(raw)
        && result.get().starts_with('{')
    {
        return Ok(reply.raw.slice_ref(result.get().as_bytes()));
    }
    let state = reply.native.as_ref().map(|task| task.state);
    let has_failed = matches!(state, Some(TaskStatus::Failed | TaskStatus::Rejected | TaskStatus::Canceled));
    match (reply.payload, reply.errors.first()) {
        (Some(payload), error) => Ok(tool_result(&payload.to_string(), has_failed || error.is_some())),
        (None, Some(error)) => Ok(Refusal(error.to_value()).result(None)),
        (None, None) => {
            let words =
                reply.native.and_then(|task| task.text).unwrap_or("The seller gave no result.".into());
            Ok(json!({"content": [{"type": "text", "text": words}], "isError": true}).to_string().into())
        }
    }
}
