//! Sessions, streams and capabilities over MCP.

use std::{collections::HashSet, sync::Arc, time::Duration};

use adcp_ledger_protocol::{
    Failure::*,
    Replay,
    client::{Continuation, Write},
};
use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{
    failures::{Endless, outcome},
    mock::*,
};

fn stream(body: impl IntoResponse) -> Response {
    ([("content-type", "text/event-stream; charset=utf-8")], body).into_response()
}

#[tokio::test]
async fn concurrent_writes_share_one_handshake_and_send_the_frozen_bytes_under_their_own_ids() {
    let seller = Seller::start(|_| None).await;
    let client = Arc::new(seller.client());
    assert!(client.prepared().is_none());
    let mut writes = JoinSet::new();
    for client in std::iter::repeat_n(client.clone(), 20) {
        writes.spawn(async move { client.write(Write { traceparent: Some("00-ab-cd-01"), ..buy() }).await });
    }
    for reply in writes.join_all().await {
        assert_eq!(reply.unwrap().payload, Some(json!({"media_buy_id": "mb-1"})));
    }
    assert_eq!(client.prepared().unwrap().replay, Replay::Window(Duration::from_secs(3600)));
    assert_eq!(
        ["initialize", "notifications/initialized", CAPABILITIES].map(|name| seller.calls(name).len()),
        [1; 3]
    );
    assert!(seller.calls("tools/list").is_empty());
    let calls = seller.calls(BUY);
    assert_eq!(calls.iter().map(|call| &call.body["id"]).collect::<HashSet<_>>().len(), 20);
    assert!(calls[0].raw.contains(FROZEN));
    let headers = ["mcp-session-id", "mcp-protocol-version", "traceparent", "authorization"];
    assert_eq!(
        headers.map(|name| calls[0].header(name).unwrap()),
        ["session-0", "2025-06-18", "00-ab-cd-01", "Bearer open sesame"]
    );
    assert_eq!(calls[0].header("content-length"), Some(calls[0].raw.len().to_string().as_str()));
}

#[tokio::test]
async fn concurrent_callers_share_a_failure_that_is_soon_forgotten() {
    let seller =
        Seller::start(|call| (call.name == "initialize" && call.nth == 0).then(|| status(500))).await;
    let client = seller.client();
    let (a, b, c) = tokio::join!(client.prepare(), client.prepare(), client.prepare());
    assert!(a.is_err() && b.is_err() && c.is_err());
    assert_eq!(seller.calls("initialize").len(), 1);
    while client.prepare().await.is_err() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert_eq!(seller.calls("initialize").len(), 2);
}

#[tokio::test]
async fn without_a_session_none_is_named_and_404_proves_nothing() {
    let seller = Seller::start(|call| match call.name.as_str() {
        "initialize" => Some(call.result(json!({"protocolVersion": "2025-03-26"}))),
        BUY => Some(status(404)),
        _ => None,
    })
    .await;
    assert_fails!(seller.client().write(buy()).await, Broken { .. });
    assert_eq!(seller.calls(BUY)[0].header("mcp-session-id"), None);
}

#[tokio::test]
async fn a_forgotten_session_turns_a_write_away_and_the_next_attempt_shakes_hands() {
    for (code, message) in [(404, "Session not found"), (400, "Bad Request: No valid session ID provided")] {
        let body = json!({"id": "server-error", "error": {"code": -32600, "message": message}});
        let seller = Seller::start(move |call| {
            (call.name == BUY && call.nth == 0).then(|| respond(code, body.clone()))
        })
        .await;
        let client = seller.client();
        assert_fails!(client.write(buy()).await, TurnedAway { .. });
        assert_eq!(seller.calls(BUY).len(), 1);
        assert!(client.prepared().is_none());
        client.write(buy()).await.unwrap();
        assert_eq!(seller.calls(BUY)[1].header("mcp-session-id"), Some("session-1"));
    }
}

#[tokio::test]
async fn a_session_refused_in_unfamiliar_words_is_replaced_without_claiming_proof() {
    let seller = Seller::start(|call| (call.name == BUY && call.nth == 0).then(|| status(400))).await;
    let client = seller.client();
    assert_fails!(client.write(buy()).await, Broken { .. });
    client.write(buy()).await.unwrap();
    assert_eq!(seller.calls(BUY)[1].header("mcp-session-id"), Some("session-1"));
}

#[tokio::test]
async fn a_read_is_pinned_and_shakes_hands_again_only_once() {
    let seller =
        Seller::start(|call| (call.name == "get_media_buys" && call.nth < 3).then(|| status(404))).await;
    let client = seller.client();
    assert_fails!(client.read("get_media_buys", json!({})).await, TurnedAway { .. });
    assert_eq!(seller.calls("get_media_buys").len(), 2);
    client.read("get_media_buys", json!({"a": 1})).await.unwrap();
    let sent = &seller.calls("get_media_buys")[3].body["params"]["arguments"];
    assert_eq!(*sent, json!({"a": 1, "adcp_version": "3.2", "adcp_major_version": 3}));
}

#[tokio::test]
async fn a_stream_is_read_up_to_our_message_and_no_further() {
    let reply = outcome(|call| {
        let others = [
            json!({"method": "notifications/progress"}),
            json!({"id": call.body["id"], "method": "ping"}),
            json!({"id": "other", "result": {"structuredContent": {"media_buy_id": "mb-2"}}}),
        ];
        let ours = call.message(json!({"structuredContent": {"media_buy_id": "mb-1"}}));
        let events: Vec<_> = others.iter().chain([&ours]).map(|it| format!("data: {it}\r\n\r\n")).collect();
        stream(Body::new(Endless(Some(format!("id: 1\ndata:\n\n{}", events.concat()).into()))))
    });
    let reply = reply.await.unwrap();
    assert_eq!(reply.payload.unwrap()["media_buy_id"], "mb-1");
    assert!(serde_json::from_slice::<Value>(&reply.raw).unwrap()["result"].is_object());
}

#[tokio::test]
async fn a_stream_that_ends_early_is_lost() {
    assert_fails!(outcome(|_| stream("data: {\"method\":\"ping\"}\n\ndata: {\"id\"")).await, Lost { .. });
}

#[tokio::test]
async fn only_an_unknown_capabilities_tool_means_undeclared() {
    let missing: [fn(&Call) -> Response; 2] = [Call::unknown_tool, |call| call.error(-32601, Value::Null)];
    for answer in missing {
        let seller = Seller::answering(CAPABILITIES, answer).await;
        assert_eq!(seller.client().prepare().await.unwrap().replay, Replay::Undeclared);
    }
    let failing: [fn(&Call) -> Response; 3] = [
        |call| call.result(json!({"isError": true, "content": [{"type": "text", "text": "database down"}]})),
        |call| call.payload(json!({"errors": [{"code": "VERSION_UNSUPPORTED"}]})),
        |call| call.error(-32603, Value::Null),
    ];
    for answer in failing {
        assert_fails!(Seller::answering(CAPABILITIES, answer).await.client().prepare().await, NotSent(_));
    }
}

#[tokio::test]
async fn a_continuation_is_never_sent_as_a_new_write() {
    let seller = Seller::start(|_| None).await;
    let continues = Some(Continuation { task_id: "t1", context_id: "c1" });
    assert_fails!(seller.client().write(Write { continues, ..buy() }).await, NotSent(_));
    assert!(seller.calls(BUY).is_empty());
}
