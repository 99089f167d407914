#![no_main]

use adcp_ledger_protocol::{client::extract, json, webhook::Envelope};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(message) = json::parse(bytes) else { return };
    let replies = [
        Some(extract::mcp(Default::default(), message.clone())),
        extract::rpc_error(Default::default(), &message),
        extract::a2a(Default::default(), message.clone()),
        extract::read_push(Default::default(), message.clone()),
    ];
    for reply in replies.into_iter().flatten() {
        assert!(reply.payload.as_ref().is_none_or(Value::is_object));
        assert!(!reply.is_error || reply.payload.is_none());
    }
    if let Ok(envelope) = Envelope::read(message) {
        assert!(envelope.task_id.is_some() || envelope.operation_id.is_some());
    }
});
