//! Sellers that keep MCP and AdCP in their own ways.

use adcp_ledger_protocol::{
    ErrorClass,
    Failure::*,
    client::{BuyQuery, Client},
};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::{failures::outcome, mock::*};

fn plain_error(call: &Call, text: &str) -> Response {
    call.result(json!({"isError": true, "content": [{"type": "text", "text": text}]}))
}

fn stream(body: String) -> Response {
    ([("content-type", "text/event-stream")], body).into_response()
}

#[tokio::test]
async fn plain_words_become_an_error_that_proves_nothing_unless_a_framework_spoke_first() {
    for (text, class) in [
        ("The ad server is sulking", ErrorClass::Outage),
        ("Error executing tool buy_products: 1 validation error for Response\nid", ErrorClass::Outage),
        ("MCP error -32602: Output validation error: Invalid structured content", ErrorClass::Outage),
        ("Booked, then: Unknown tool: notify", ErrorClass::Outage),
        ("2 validation errors for call[buy_products]\nadcp_version", ErrorClass::Refused),
        (
            "Error executing tool buy_products: 1 validation error for buy_productsArguments",
            ErrorClass::Refused,
        ),
        ("MCP error -32602: Input validation error: Invalid arguments", ErrorClass::Refused),
    ] {
        let reply = outcome(move |call| plain_error(call, text)).await.unwrap();
        assert_eq!((reply.errors[0].message(), reply.errors[0].class()), (text, class));
    }
    let refused = |call: &Call| plain_error(call, "Authentication token is invalid for tenant 'news'.");
    assert_fails!(outcome(refused).await, Unauthenticated(_));
}

#[tokio::test]
async fn invalid_params_prove_a_tool_missing_only_where_it_is_not_listed() {
    for listed in ["create_media_buy", BUY] {
        let seller = Seller::start(move |call| match call.name.as_str() {
            "tools/list" => Some(call.result(json!({"tools": [{"name": listed}]}))),
            BUY => Some(call.error(-32602, Value::Null)),
            _ => None,
        })
        .await;
        let outcome = seller.client().write(buy()).await;
        match listed {
            BUY => assert_fails!(outcome, Broken { .. }),
            _ => assert_fails!(outcome, NoSuchTool { instead: Some("create_media_buy"), .. }),
        }
    }
}

#[tokio::test]
async fn a_lost_session_is_known_in_any_wording() {
    let wordings: [fn(&Call) -> Response; 3] = [
        |_| (status(400).status(), "Invalid or missing session ID").into_response(),
        |_| (status(400).status(), "Sitzung abgelaufen").into_response(),
        |call| call.error(-32000, Value::Null),
    ];
    for refuse in wordings {
        let seller = Seller::start(move |call| {
            let is_lost = call.header("mcp-session-id") == Some("session-0");
            (is_lost && [BUY, "ping"].contains(&call.name.as_str())).then(|| refuse(call))
        })
        .await;
        let client = seller.client();
        assert_fails!(client.write(buy()).await, TurnedAway { .. });
        client.write(buy()).await.unwrap();
    }
}

#[tokio::test]
async fn a_seller_that_speaks_only_the_stateless_revision_is_written_to() {
    let seller = Seller::start(|call| {
        let version = &call.body["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"];
        let is_whole = version == "2026-07-28"
            && call.header("mcp-protocol-version") == version.as_str()
            && call.header("mcp-method") == call.body["method"].as_str()
            && call.header("mcp-name") == call.body["params"]["name"].as_str();
        match call.name.as_str() {
            _ if !is_whole => Some((status(400).status(), call.error(-32020, Value::Null)).into_response()),
            "server/discover" => Some(call.result(json!({"supportedVersions": [version]}))),
            "tools/list" => Some(call.result(json!({"tools": [{"name": BUY}]}))),
            _ => None,
        }
    })
    .await;
    let client = seller.client();
    assert_eq!(client.write(buy()).await.unwrap().payload, Some(json!({"media_buy_id": "mb-1"})));
    assert_eq!(client.offers(BUY).await.unwrap(), Some(true));
    assert!(seller.calls(BUY)[0].raw.contains(FROZEN));
}

#[tokio::test]
async fn a_broken_stream_is_resumed_after_its_last_whole_event_and_the_write_is_not_repeated() {
    let reply = std::sync::Mutex::new(Value::Null);
    let seller = Seller::start(move |call| match (call.name.as_str(), call.header("last-event-id")) {
        (BUY, _) => {
            *reply.lock().unwrap() = call.message(json!({"structuredContent": {"media_buy_id": "mb-1"}}));
            Some(stream("id: 1\nretry: 10\ndata:\n\nid: 2\ndata: {\"cut".into()))
        }
        ("/", Some("1")) => Some(stream("id: 2\ndata: {\"method\":\"ping\"}\n\n".into())),
        ("/", Some("2")) => Some(stream(format!("id: 3\ndata: {}\n\n", reply.lock().unwrap()))),
        _ => None,
    })
    .await;
    assert_eq!(seller.client().write(buy()).await.unwrap().payload.unwrap()["media_buy_id"], "mb-1");
    assert_eq!(seller.calls(BUY).len(), 1);
    assert_eq!(seller.calls("/")[0].header("mcp-session-id"), Some("session-0"));
}

#[tokio::test]
async fn a_stream_that_cannot_be_resumed_is_lost_whatever_the_refusal() {
    for code in [401, 404, 429, 503] {
        let seller = Seller::start(move |call| match call.name.as_str() {
            BUY => Some(stream("id: 1\ndata:\n\n".into())),
            name => (name == "/").then(|| status(code)),
        })
        .await;
        assert_fails!(seller.client().write(buy()).await, Lost(_));
    }
}

#[tokio::test]
async fn a_missing_trailing_slash_is_named() {
    let seller = Seller::start(|call| (call.path == "/mcp").then(|| status(404))).await;
    let client = Client::new(endpoint(seller.url.join("mcp").unwrap()));
    assert_fails!(client.prepare().await, NotSent(why) if why.contains("/mcp/ is"));
}

#[tokio::test]
async fn reads_follow_an_account_that_has_moved_and_a_version_that_the_seller_lists() {
    let seller = Seller::start(|call| {
        let arguments = &call.body["params"]["arguments"];
        let error = match (arguments["account"]["account_id"].as_str()?, arguments["adcp_version"].as_str()?)
        {
            (_, "3.2") => {
                json!({"code": "VERSION_UNSUPPORTED", "details": {"supported_versions": ["3.2-beta.4"]}})
            }
            ("old", _) => {
                json!({"code": "ACCOUNT_MOVED", "details": {"current_account": {"account_id": "new"}}})
            }
            _ => {
                let buys = json!([{"media_buy_id": "b1", "account": {"account_id": "new"}}]);
                return Some(call.payload(json!({"task_id": "t", "media_buys": buys})));
            }
        };
        Some(call.result(json!({"isError": true, "structuredContent": {"adcp_error": error}})))
    })
    .await;
    let (client, old) = (seller.client(), json!({"account_id": "old"}));
    assert_eq!(client.poll("t", Some(&old)).await.unwrap().payload.unwrap()["task_id"], "t");
    let page = client.media_buys(BuyQuery { account: Some(&old), ..BuyQuery::default() }).await.unwrap();
    assert_eq!(page.buys.len(), 1);
    assert!(seller.calls("get_media_buys").iter().all(|call| !call.raw.contains("\"old\"")));
}
