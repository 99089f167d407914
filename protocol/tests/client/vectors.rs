//! The protocol's published vectors, from the folder that `ADCP_TEST_VECTORS` names.

use std::path::Path;

use adcp_ledger_protocol::{
    AdcpError, Recovery, Reply, TaskStatus,
    client::{Continuation, Write, extract, read_push},
};
use bytes::Bytes;
use serde_json::{Value, json};

use crate::{a2a::agent, mock::*};

fn vectors(file: &str, list: &str) -> Vec<Value> {
    let folder = std::env::var("ADCP_TEST_VECTORS").expect("ADCP_TEST_VECTORS names the vectors' folder");
    let bytes = std::fs::read(Path::new(&folder).join(format!("{file}.json"))).unwrap();
    serde_json::from_slice::<Value>(&bytes).unwrap()[list].as_array().unwrap().clone()
}

fn profile(list: &str) -> Vec<Value> {
    vectors("a2a-profile-extension-v3", list)
}

fn a2a(vector: &Value) -> Option<Reply> {
    extract::a2a(Bytes::new(), vector["response"].clone())
}

fn assert_payloads(vectors: &[Value], count: usize, read: impl Fn(&Value) -> Option<Reply>) {
    assert_eq!(vectors.len(), count);
    for vector in vectors {
        let payload = read(vector).unwrap().payload.unwrap_or_default();
        assert_eq!(payload, vector["expected_data"], "{}", vector["id"]);
    }
}

/// A seller with a vector's card, whose endpoint is moved to loopback.
async fn agent_with(vector: &Value) -> Seller {
    let mut card = vector["agent_card"].clone();
    card["supportedInterfaces"] =
        json!([{"url": "/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}]);
    agent(card).await
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn mcp_payloads_are_extracted() {
    let read = |vector: &Value| Some(extract::mcp(Bytes::new(), vector["response"].clone()));
    assert_payloads(&vectors("mcp-response-extraction", "vectors"), 16, read);
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn a2a_payloads_are_extracted() {
    assert_payloads(&vectors("a2a-response-extraction", "vectors"), 31, a2a);
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn native_push_payloads_are_extracted() {
    let mut vectors = vectors("webhook-payload-extraction", "vectors");
    vectors.retain(|vector| vector["format"] == "a2a");
    assert_payloads(&vectors, 5, |vector| read_push(Bytes::new(), vector["payload"].clone()));
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn transport_errors_are_found_and_classed() {
    let vectors = vectors("transport-error-mapping", "vectors");
    assert_eq!(vectors.len(), 32);
    for vector in &vectors {
        let reply = match (vector["transport"].as_str(), vector["path"].as_str()) {
            (Some("a2a"), _) => a2a(vector),
            (_, Some("jsonrpc_error")) => extract::rpc_error(Bytes::new(), &vector["response"]["error"]),
            _ => Some(extract::mcp(Bytes::new(), vector["response"].clone())),
        };
        let error = reply.and_then(|reply| reply.errors.into_iter().next());
        assert_eq!(json!(error), vector["expected_error"], "{}", vector["id"]);
        let action = match error.as_ref().map(AdcpError::recovery) {
            None => "generic_error",
            Some(Recovery::Transient) => "retry",
            Some(Recovery::Correctable) => "surface_to_caller",
            Some(Recovery::Terminal) => "escalate_to_human",
        };
        let expected = match vector["id"].as_str().unwrap() {
            // AdCP 3.2.7 makes an unknown code with no recovery transient.
            "mcp-missing-recovery-unknown-code" => "retry",
            _ => vector["expected_action"].as_str().unwrap(),
        };
        assert_eq!(action, expected, "{}", vector["id"]);
    }
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_VECTORS"]
async fn we_send_the_valid_invocations_and_none_of_the_invalid() {
    let vectors = profile("invocation_vectors");
    assert_eq!(vectors.len(), 9);
    for vector in &vectors {
        let mut message = vector["message"].clone();
        // A text part is optional, and we send none.
        message["parts"].as_array_mut().unwrap().retain(|part| part["text"].is_null());
        let data = &message["parts"][0]["data"];
        let (tool, arguments) =
            (data["skill"].as_str().unwrap(), data.get("input").unwrap_or(&json!({})).to_string());
        let continues = message["taskId"].as_str().zip(message["contextId"].as_str());
        let continues = continues.map(|(task_id, context_id)| Continuation { task_id, context_id });
        let seller = agent_with(&profile("advertisement_vectors")[0]).await;
        let write = Write { tool, arguments: arguments.as_bytes(), continues, ..buy() };
        seller.a2a_client().write(write).await.unwrap();

        let call = seller.calls(tool).remove(0);
        let mut sent = call.body["params"]["message"].clone();
        assert!(sent["messageId"].is_string());
        sent["messageId"] = message["messageId"].clone();
        let has = |name: &str| {
            let listed = vector["headers"][name].as_str().unwrap_or_default();
            listed.split(", ").any(|value| Some(value) == call.header(name))
        };
        let same = sent == message && has("A2A-Version") && has("A2A-Extensions");
        assert_eq!(same, vector["valid"], "{}", vector["id"]);
    }
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_VECTORS"]
async fn only_the_capabilities_of_a_card_activate_the_profile_and_only_ids_name_skills() {
    let vectors = profile("advertisement_vectors");
    assert_eq!(vectors.len(), 4);
    for vector in &vectors {
        let seller = agent_with(vector).await;
        let client = seller.a2a_client();
        client.prepare().await.unwrap();
        let activated = seller.calls(CAPABILITIES)[0].header("a2a-extensions").is_some();
        let expected = match vector["expected_error"].as_str() {
            None => (true, Some(true)),
            Some("extension_not_under_capabilities") => (false, None),
            Some("extension_params_not_empty") => (true, None),
            Some(_) => (true, Some(false)),
        };
        assert_eq!((activated, client.offers(CAPABILITIES).await.unwrap()), expected, "{}", vector["id"]);
    }
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn the_data_part_of_a_finished_task_decides_even_in_a_response_that_breaks_the_profile() {
    let vectors = profile("response_vectors");
    assert_eq!(vectors.len(), 5);
    for vector in &vectors {
        let Reply { payload, native, .. } = a2a(vector).unwrap();
        let task = vector["response"].get("task").unwrap_or(&vector["response"]);
        let data = &task["artifacts"][0]["parts"].as_array().unwrap().last().unwrap()["data"];
        let expected = match vector["expected_error"].as_str() {
            Some("submitted_handler_return_not_a2a_completed") => (TaskStatus::Submitted, None),
            _ => (TaskStatus::Completed, Some(data)),
        };
        assert_eq!((native.unwrap().state, payload.as_ref()), expected, "{}", vector["id"]);
        if vector["valid"] == true {
            assert_eq!(payload.unwrap()["task_id"], vector["expected_adcp_task_id"]);
        }
    }
}
