//! What passes through: reads, tools and capabilities.

use adcp_ledger_core::{Tenants, protocol::net::http_client};
use axum::{Json, Router, http::HeaderMap, routing::post};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::{Agent, configure, message, plan, start};
use crate::support::{Setup, World, api::send, world::principals};

#[tokio::test]
async fn a_read_comes_back_without_the_marker_over_either_transport() {
    for setup in
        [Setup::default(), Setup::default().a2a(), Setup::default().sandbox(|it| it.event_stream = true)]
    {
        let (world, agent) = start(setup).await;
        let mut request = plan("sync-1");
        request["context"] = json!({"campaign": "spring"});
        let id = agent.write("buy_products", &request).await["media_buy_id"].take();
        let listed =
            agent.call("get_media_buys", &json!({"media_buy_ids": [id], "context": {"read": 1}})).await;
        assert_eq!(listed["media_buys"][0]["context"], json!({"campaign": "spring"}));
        assert_eq!(listed["context"], json!({"read": 1}));
        agent.refused("get_media_buys", &json!({"pagination": {"cursor": "?"}}), "INVALID_REQUEST").await;
        assert_eq!(world.sql("select count(*) from @.operations").await, "1");
    }
}

#[tokio::test]
async fn tools_and_capabilities_are_the_sellers_amended() {
    let setup = Setup::default().sandbox(|options| {
        options.replay = adcp_ledger_sandbox::Replay::Unsupported;
        options.disabled_tools = vec!["sync_audiences".into()];
        options.capabilities.insert("request_signing".into(), json!({"supported": true}));
    });
    let (world, agent) = start(setup).await;
    configure(&world, principals(), |seller| seller.endpoint.release = "3.1".parse().unwrap());
    let listed = agent.rpc("tools/list", json!({})).await;
    let has = |name: &str| listed["tools"].as_array().unwrap().iter().any(|tool| tool["name"] == name);
    let offered =
        ["get_media_buys", "create_media_buy", "get_task_status", "sync_audiences", "buy_products"].map(has);
    assert_eq!(offered, [true, true, true, false, false]);

    let capabilities = agent.call("get_adcp_capabilities", &json!({})).await;
    assert_eq!(
        capabilities["adcp"]["idempotency"],
        json!({"supported": true, "replay_ttl_seconds": 604_800})
    );
    assert_eq!(capabilities["adcp"]["supported_versions"], json!(["3.0", "3.1"]));
    assert_eq!(
        (&capabilities["request_signing"], &capabilities["supported_protocols"][0]),
        (&json!(null), &json!("media_buy"))
    );
}

#[tokio::test]
async fn a_read_is_authorized_as_a_write_is() {
    let (world, agent) = start(Setup::default().without_worker()).await;
    configure(&world, principals(), |seller| seller.accounts = Some(vec!["acct-1".into()]));
    agent.call("get_media_buys", &json!({"account": {"account_id": "acct-1"}})).await;
    agent.call("get_adcp_capabilities", &json!({})).await;
    agent.refused("get_media_buys", &json!({"account": {"account_id": "acct-2"}}), "PERMISSION_DENIED").await;
    agent.refused("get_media_buys", &json!({}), "PERMISSION_DENIED").await;
    assert_eq!(world.sandbox.totals().readback_pages, 1);
}

#[tokio::test]
async fn a_seller_that_is_down_or_refuses_the_credential_is_an_adcp_error() {
    let (world, agent) = start(Setup::default().without_worker()).await;
    world.sandbox.set_token("another-token");
    assert_eq!(
        agent.refused("list_products", &json!({}), "CONFIGURATION_ERROR").await["recovery"],
        "terminal"
    );
    world.sandbox.go_down().await;
    configure(&world, principals(), |seller| seller.concurrency = 1);
    let error = agent.refused("list_products", &json!({}), "SERVICE_UNAVAILABLE").await;
    assert!(error["recovery"] == "transient" && !error.to_string().contains("127.0.0.1"), "{error}");
}

/// A seller whose reads echo their arguments and our credential, in bytes that parsing would change.
async fn echoing_seller(world: &World, pass_through: &[&str]) {
    let reply = async |headers: HeaderMap, Json(message): Json<Value>| {
        let (tool, arguments) = (&message["params"]["name"], &message["params"]["arguments"]);
        let response = match (tool.as_str(), arguments["task_id"].as_str()) {
            (Some("get_task_status"), Some(id)) => {
                json!({"task_id": id, "task_type": id, "status": "completed", "result": {"products": []}})
                    .to_string()
            }
            _ => format!(r#"{{{ODD_MEMBERS},"echo":{arguments},"saw":{:?}}}"#, headers["authorization"]),
        };
        format!(
            r#"{{"jsonrpc":"2.0","id":{},"result":{{"structuredContent":{response},"_meta":{{"x":1}}}}}}"#,
            message["id"]
        )
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/mcp", listener.local_addr().unwrap()).parse().unwrap();
    tokio::spawn(adcp_ledger_http::serve(
        listener,
        Router::new().route("/mcp", post(reply)),
        world.shutdown.clone(),
    ));
    configure(world, principals(), |seller| {
        seller.endpoint.url = url;
        seller.pass_through = pass_through.iter().map(|tool| tool.to_string()).collect();
    });
}

const ODD_MEMBERS: &str = r#""z":1.50,"big":123456789012345678901234567890,"nothing":null"#;

#[tokio::test]
async fn a_read_loses_nothing_but_the_sellers_credential() {
    let (world, agent) = start(Setup::default().without_worker()).await;
    echoing_seller(&world, &[]).await;
    let arguments =
        json!({"brief": "shoes", "push_notification_config": {"url": "https://agent.example/hook"}});
    let call = message("tools/call", json!({"name": "get_products", "arguments": arguments}));
    let answer = send(agent.post().json(&call)).await;
    assert!(
        answer.text.contains(ODD_MEMBERS) && !answer.text.contains(&world.sandbox.token()),
        "{}",
        answer.text
    );
    let result = &answer.json["result"];
    assert_eq!(
        (&result["structuredContent"]["echo"], &result["_meta"]["x"]),
        (&json!({"brief": "shoes"}), &json!(1))
    );
}

#[tokio::test]
async fn a_reads_task_is_polled_at_the_seller_and_a_writes_is_not() {
    let (world, agent) = start(Setup::default().without_worker()).await;
    echoing_seller(&world, &[]).await;
    let task = agent.call("tasks_get", &json!({"task_id": "get_products"})).await;
    assert_eq!(task["result"], json!({"products": []}));
    agent.refused("tasks_get", &json!({"task_id": "buy_products"}), "REFERENCE_NOT_FOUND").await;
}

#[tokio::test]
async fn another_tool_is_relayed_only_if_configured_and_a_write_never() {
    let (world, agent) = start(Setup::default().without_worker()).await;
    echoing_seller(&world, &["vendor_forecast", "buy_products"]).await;
    assert_eq!(agent.call("vendor_forecast", &json!({"days": 3})).await["echo"], json!({"days": 3}));
    agent.refused("vendor_book", &json!({}), "UNSUPPORTED_FEATURE").await;
    let relay = world.ledger.relay(&world.buyer, &world.seller.id).await.unwrap();
    assert!(relay.read("buy_products", plan("sync-1")).await.is_err());
}

#[tokio::test]
async fn an_entry_that_tenants_share_is_not_served() {
    let (world, Agent { url, token }) = start(Setup::default().without_worker()).await;
    for tenants in [Tenants::All, Tenants::Named(vec!["acme".into(), "globex".into()])] {
        world.directory.replace(principals(), vec![(tenants, world.seller.clone())]).unwrap();
        let answer =
            send(http_client().post(&url).bearer_auth(&token).json(&message("tools/list", json!({})))).await;
        assert!(answer.expect(403)["error"]["message"].as_str().unwrap().contains("share"));
    }
}
