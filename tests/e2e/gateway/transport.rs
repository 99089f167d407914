//! MCP itself: revisions, tokens, origins and limits.

use adcp_ledger_core::{MAX_REQUEST_BYTES, protocol::net::http_client};
use serde_json::{Value, json};

use super::{Agent, message, plan, start};
use crate::support::{Setup, api::send};

fn list_products() -> Value {
    message("tools/call", json!({"name": "list_products", "arguments": {}}))
}

#[tokio::test]
async fn every_revision_with_a_handshake_is_served_without_a_session() {
    let (_world, agent) = start(Setup::default().without_worker()).await;
    for (asked, agreed) in [
        ("2025-03-26", "2025-03-26"),
        ("2025-06-18", "2025-06-18"),
        ("2025-11-25", "2025-11-25"),
        ("2024-11-05", "2025-11-25"),
    ] {
        let hello = send(agent.post().json(&message("initialize", json!({"protocolVersion": asked})))).await;
        assert!(!hello.headers.contains_key("mcp-session-id"));
        assert_eq!(hello.expect(200)["result"]["protocolVersion"], agreed);
        let post = || agent.post().header("mcp-protocol-version", agreed);
        let ready =
            send(post().json(&json!({"jsonrpc": "2.0", "method": "notifications/initialized"}))).await;
        assert_eq!((ready.status, ready.text.as_str()), (202, ""));
        let listed = send(post().json(&list_products())).await.expect(200);
        assert_eq!(
            (&listed["id"], &listed["result"]["structuredContent"]["outcome"]),
            (&json!(7), &json!("listed"))
        );
    }
    let batch =
        json!([message("ping", json!({})), {"jsonrpc": "2.0", "method": "notifications/x"}, list_products()]);
    let replies = send(agent.post().json(&batch)).await.expect(200);
    assert_eq!((replies.as_array().unwrap().len(), &replies[0]["result"]), (2, &json!({})));
    assert_eq!(send(http_client().get(&agent.url)).await.status, 405);
}

#[tokio::test]
async fn the_stateless_revision_needs_headers_that_agree_with_its_body() {
    let (_world, agent) = start(Setup::default().without_worker()).await;
    let ask = async |version: &str, mut message: Value, method: &str, name: &str| {
        message["params"]["_meta"] = json!({"io.modelcontextprotocol/protocolVersion": version});
        let post = agent.post().header("mcp-protocol-version", version).header("mcp-method", method);
        send(post.header("mcp-name", name).json(&message)).await
    };
    let found =
        ask("2026-07-28", message("server/discover", json!({})), "server/discover", "").await.expect(200);
    assert_eq!(found["result"]["supportedVersions"][0], "2026-07-28");
    let listed = ask("2026-07-28", list_products(), "tools/call", "list_products").await.expect(200);
    assert_eq!(listed["result"]["resultType"], "complete");
    for (version, method, name, code) in [
        ("2026-07-28", "tools/call", "buy_products", -32020),
        ("2026-07-28", "tools/list", "list_products", -32020),
        ("2031-01-01", "tools/call", "list_products", -32022),
    ] {
        assert_eq!(ask(version, list_products(), method, name).await.expect(400)["error"]["code"], code);
    }
}

#[tokio::test]
async fn only_a_buyer_of_the_sellers_tenant_is_served() {
    let (world, agent) = start(Setup::default().without_worker()).await;
    let status = async |headers: &[(&str, &str)]| {
        let post = headers
            .iter()
            .fold(http_client().post(&agent.url), |post, (name, value)| post.header(*name, *value));
        send(post.json(&list_products())).await.status
    };
    let sellers_own = format!("Bearer {}", world.sandbox.token());
    assert_eq!(status(&[]).await, 401);
    assert_eq!(status(&[("authorization", &sellers_own)]).await, 401);
    assert_eq!(status(&[("x-adcp-auth", "buyer-token")]).await, 200);
    assert_eq!(status(&[("x-adcp-auth", "viewer-token")]).await, 403);
    assert_eq!(status(&[("x-adcp-auth", "rival-token")]).await, 404);
    assert_eq!(status(&[("x-adcp-auth", "rival-token"), ("x-tenant", "acme")]).await, 403);
    assert_eq!(status(&[("x-adcp-auth", "admin-token")]).await, 400);
    assert_eq!(status(&[("x-adcp-auth", "admin-token"), ("x-tenant", "acme")]).await, 200);
}

#[tokio::test]
async fn a_page_of_another_origin_is_refused() {
    let (world, local) = start(Setup::default().without_worker()).await;
    let public =
        Agent::of(&world, |gateway| gateway.public_url("https://ledger.example/".parse().ok())).await;
    for (agent, origin, status) in [
        (&local, "http://localhost:6274", 200),
        (&local, "http://localhost.example", 403),
        (&local, "null", 403),
        (&public, "https://ledger.example", 200),
        (&public, "http://ledger.example", 403),
        (&public, "http://localhost:6274", 403),
    ] {
        assert_eq!(
            send(agent.post().header("origin", origin).json(&list_products())).await.status,
            status,
            "{origin}"
        );
    }
}

#[tokio::test]
async fn a_bad_or_oversized_body_is_refused_and_a_byte_order_mark_is_not() {
    let (world, agent) = start(Setup::default().without_worker()).await;
    let post = async |body: String| send(agent.post().body(body)).await;
    let many = json!(vec![list_products(); 17]).to_string();
    for (body, code) in
        [("{", -32700), ("", -32700), ("[]", -32700), (&many, -32700), ("7", -32600), ("{}", -32600)]
    {
        assert_eq!(post(body.into()).await.expect(400)["error"]["code"], code, "{body}");
    }
    assert_eq!(
        post(message("resources/list", json!({})).to_string()).await.expect(200)["error"]["code"],
        -32601
    );
    post(format!("\u{feff}\r\n{:#}\r\n", list_products())).await.expect(200);

    let buy = message("tools/call", json!({"name": "buy_products", "arguments": plan("sync-1")})).to_string();
    let twice = post(buy.replace(r#""budget":1000"#, r#""budget":1,"budget":1000"#)).await.expect(200);
    assert_eq!(twice["result"]["structuredContent"]["adcp_error"]["code"], "INVALID_REQUEST");
    assert_eq!(post(buy + &" ".repeat(MAX_REQUEST_BYTES + (1 << 20))).await.status, 413);
    assert_eq!(world.sandbox.total_purchases(), 0);
}
