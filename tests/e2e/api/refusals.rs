//! Every way in which a request is turned down, and that nothing is stored then.

use adcp_ledger_api::MAX_BODY_BYTES;
use adcp_ledger_core::Tenants;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{
    World,
    api::{Api, column, order, send},
};

/// Every documented route under `/v1`, with `step` for each variable step of its path.
fn routes(step: &str) -> Vec<(Method, String)> {
    let document = json!(adcp_ledger_api::openapi());
    let paths = document["paths"].as_object().unwrap().iter().filter(|(path, _)| path.starts_with("/v1/"));
    let routes = paths.flat_map(|(path, item)| {
        let path = path.replace("{id}", step).replace("{seller}", step);
        item.as_object()
            .unwrap()
            .keys()
            .map(move |method| (method.to_uppercase().parse().unwrap(), path.clone()))
    });
    let routes: Vec<_> = routes.collect();
    assert!(routes.len() >= 16);
    routes
}

#[tokio::test]
async fn every_route_needs_a_current_token_and_refuses_an_unknown_parameter() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    for (method, path) in routes("op-1") {
        let anonymous = send(api.anonymous(method.clone(), &path)).await;
        assert_eq!(anonymous.headers["www-authenticate"], "Bearer");
        anonymous.problem(401, "unauthenticated");
        send(api.request("nobody", method.clone(), &path)).await.problem(401, "unauthenticated");
        send(api.request("operator", method, &format!("{path}?natural-key=1")))
            .await
            .problem(400, "bad_query");
    }
    world.directory.replace(Vec::new(), vec![(Tenants::All, world.seller.clone())]).unwrap();
    api.get("operator", "/v1/operations").await.problem(401, "unauthenticated");
}

#[tokio::test]
async fn a_role_reaches_no_further_than_it_should() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    world.buy("manual-1").await;
    api.put("viewer", "sync-1", &order("sync-1")).await.problem(403, "forbidden");
    for path in [
        "operations/manual-1/dispatch",
        "operations/manual-1/check",
        "operations/manual-1/cancel",
        "events/claim",
        "events/ack",
    ] {
        api.post("viewer", &format!("/v1/{path}"), Value::Null).await.problem(403, "forbidden");
    }
    api.post("buyer", "/v1/events/retry", Value::Null).await.problem(403, "forbidden");
}

#[tokio::test]
async fn tenants_are_kept_apart_and_a_principal_with_several_names_one() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    world.buy("sync-1").await;
    for path in ["", "/history"] {
        api.get("rival", &format!("/v1/operations/sync-1{path}")).await.problem(404, "not_found");
    }
    for action in ["dispatch", "check", "pause", "cancel"] {
        api.post("rival", &format!("/v1/operations/sync-1/{action}"), Value::Null)
            .await
            .problem(404, "not_found");
    }
    for list in ["operations", "operations?natural_key=sync-1", "events", "media-buys"] {
        assert_eq!(api.get("rival", &format!("/v1/{list}")).await.expect(200)["items"], json!([]));
    }
    api.put("rival", "sync-2", &order("sync-2")).await.expect(201);

    let get = |who, tenant, path: &str| api.request(who, Method::GET, path).header("X-Tenant", tenant);
    api.get("admin", "/v1/operations/sync-1").await.problem(400, "tenant_required");
    send(get("admin", "acme", "/v1/operations/sync-1")).await.expect(200);
    send(get("admin", "acme", "/v1/operations/sync-1").header("X-Tenant", "globex"))
        .await
        .problem(400, "tenant_required");
    send(get("rival", "acme", "/v1/operations/sync-1")).await.problem(403, "forbidden");
    send(get("rival", "acme", "/v1/operations")).await.problem(403, "forbidden");
    assert_eq!(column(&api.get("admin", "/v1/operations").await.expect(200), "tenant"), ["globex", "acme"]);
    assert_eq!(column(&send(get("admin", "acme", "/v1/operations")).await.expect(200), "tenant"), ["acme"]);
}

#[tokio::test]
async fn a_bad_body_is_refused_with_its_cause_and_stores_nothing() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    let put =
        async |body: String| send(api.request("buyer", Method::PUT, "/v1/operations/op-1").body(body)).await;
    for malformed in ["{", r#"{"seller": "a", "seller": "b"}"#, "{} {}", &"[".repeat(10_000)] {
        put(malformed.into()).await.problem(400, "malformed_json");
    }
    let edited = |pointer: &str, value: Value| {
        let mut body = order("sync-1");
        let (parent, name) = pointer.rsplit_once('/').unwrap();
        body.pointer_mut(parent).unwrap()[name] = value;
        body.to_string()
    };
    let cases = [
        ("/seller", json!("unknown")),
        ("/natural_key", json!("a\0b")),
        ("/hodl", json!(true)),
        ("/send_before", json!("tomorrow")),
        ("/tool", json!("get_products\0")),
        ("/request/purchases", json!("none")),
    ];
    for (pointer, value) in cases {
        assert_eq!(
            put(edited(pointer, value)).await.problem(422, "invalid")["errors"][0]["pointer"],
            pointer
        );
    }
    assert_eq!(world.sql("select count(*) from @.operations").await, "0");
}

#[tokio::test]
async fn a_body_is_not_read_from_a_stranger_or_past_the_limit() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    for (token, status) in [("nobody", "401"), ("buyer-token", "413")] {
        let mut stream = tokio::net::TcpStream::connect(&api.origin["http://".len()..]).await.unwrap();
        let length = MAX_BODY_BYTES + 1;
        let head = format!(
            "PUT /v1/operations/op-1 HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {token}\r\ncontent-length: {length}\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains("problem+json"),
            "{answer}"
        );
    }
}

#[tokio::test]
async fn the_frameworks_own_errors_are_problems_too() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    api.get("buyer", "/v2/operations").await.problem(404, "no_such_route");
    let deleted = send(api.request("buyer", Method::DELETE, "/v1/operations/op-1")).await;
    assert!(deleted.headers["allow"].to_str().unwrap().contains("PUT"));
    deleted.problem(405, "method_not_allowed");
    api.post("buyer", "/metrics", Value::Null).await.problem(405, "method_not_allowed");
    for query in ["state=done", "state=failed&state=staged", "limit=0", "disputed=maybe", "settled_to=soon"] {
        api.get("buyer", &format!("/v1/operations?{query}")).await.problem(400, "bad_query");
    }
    api.get("buyer", "/v1/operations/op-1?wait=-1").await.problem(400, "bad_query");
}

#[tokio::test]
async fn odd_text_anywhere_is_never_a_server_error() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    world.buy("manual-1").await;
    for odd in ["%00", "a%00b", "%FF", "%27%3B--", "%25", "%0A", &"x".repeat(5000)] {
        for (method, path) in routes(odd).into_iter().filter(|(_, path)| path.contains(odd)) {
            let answer = send(api.request("operator", method, &path)).await;
            assert!([404, 422].contains(&answer.status), "{path}: {answer:?}");
        }
        let filters = ["seller", "tool", "natural_key", "media_buy_id", "purchase_order_ref"]
            .map(|it| format!("operations?{it}"));
        for filter in filters.iter().map(String::as_str).chain(["media-buys?seller", "media-buys?status"]) {
            assert_eq!(
                api.get("viewer", &format!("/v1/{filter}={odd}")).await.expect(200)["items"],
                json!([])
            );
        }
        for list in ["operations", "media-buys", "events"] {
            api.get("viewer", &format!("/v1/{list}?cursor={odd}")).await.problem(422, "invalid");
        }
    }
    let extremes = "settled_from=-009000-01-01T00:00:00Z&settled_to=9999-12-30T22:00:00.999999999Z";
    api.get("viewer", &format!("/v1/operations?{extremes}")).await.expect(200);
    assert_eq!(api.post("operator", "/v1/events/retry", json!({"id": "\0"})).await.expect(200)["retried"], 0);
    api.post("operator", "/v1/operations/manual-1/resolve", json!({"outcome": "failed", "note": "a\0b"}))
        .await
        .expect(200);
}
