//! Staging, following and acting on one operation.

use adcp_ledger_core::State;
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    Setup, World,
    api::{Api, column, order, send},
};

#[tokio::test]
async fn a_put_repeated_at_two_replicas_buys_once() {
    let world = World::start().await;
    let (replicas, body) = ([Api::start(&world).await, Api::start(&world).await], order("async-1"));
    let answers = join_all((0..10).map(|n| replicas[n % 2].put("buyer", "async-1?wait=50", &body))).await;
    let mut statuses: Vec<_> = answers.iter().map(|answer| answer.status).collect();
    statuses.sort();
    assert_eq!(statuses, [200, 200, 200, 200, 200, 200, 200, 200, 200, 201]);
    let bought = world.ends("async-1", State::Completed, 1).await.media_buy_id.unwrap();
    assert!(answers.iter().all(|answer| answer.json["result"]["media_buy_id"] == bought));

    let fetched = replicas[0].get("viewer", "/v1/operations/async-1").await.expect(200);
    assert_eq!(fetched["request"]["purchase_order_ref"], "async-1");
    let history = replicas[0].get("viewer", "/v1/operations/async-1/history").await.expect(200);
    assert!(column(&history, "kind").contains(&"settlement"));
}

#[tokio::test]
async fn the_example_in_the_served_document_buys() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    let document = send(api.anonymous(Method::GET, "/openapi.json")).await.expect(200);
    let put = &document["paths"]["/v1/operations/{id}"]["put"];
    let mut example = put["requestBody"]["content"]["application/json"]["example"].clone();
    example["seller"] = json!(crate::support::SELLER);
    assert_eq!(api.put("buyer", "op-1?wait=50", &example).await.expect(201)["state"], "completed");
}

#[tokio::test]
async fn drift_and_a_held_natural_key_are_conflicts() {
    let world = World::start().await;
    let (api, mut body) = (Api::start(&world).await, order("sync-1"));
    api.put("buyer", "first?wait=50", &body).await.expect(201);
    assert_eq!(api.put("buyer", "second", &body).await.problem(409, "natural_key_held")["holder"], "first");
    body["after"] = json!("first");
    api.put("buyer", "first", &body).await.problem(409, "drift");
    assert_eq!(world.sandbox.total_purchases(), 1);
    assert_eq!(api.put("buyer", "second?wait=50", &body).await.expect(201)["state"], "completed");
}

#[tokio::test]
async fn a_body_as_an_editor_saves_it_is_the_same_operation() {
    let world = World::start().await;
    let (api, body) = (Api::start(&world).await, order("sync-1"));
    let saved = format!("\u{feff}{body:#}\n\n").replace('\n', "\r\n");
    send(api.request("buyer", Method::PUT, "/v1/operations/sync-1").body(saved)).await.expect(201);
    api.put("buyer", "sync-1", &body).await.expect(200);
    world.ends("sync-1", State::Completed, 1).await;
}

#[tokio::test]
async fn trace_context_goes_from_the_put_to_the_event() {
    let world = World::start().await;
    let (api, trace) = (Api::start(&world).await, "0af7651916cd43dd8448eb211c80319c");
    let put = api.request("buyer", Method::PUT, "/v1/operations/sync-1?wait=50").json(&order("sync-1"));
    send(put.header("traceparent", format!("00-{trace}-b7ad6b7169203331-01"))).await.expect(201);
    assert!(world.events("sync-1", "settled").await[0]["traceparent"].as_str().unwrap().contains(trace));
}

#[tokio::test]
async fn a_held_operation_is_sent_by_dispatch_or_never() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    for id in ["sync-1", "sync-2"] {
        let mut body = order(id);
        body["hold"] = json!(true);
        let held = api.put("buyer", &format!("{id}?wait=300"), &body).await;
        assert_eq!(held.headers["cache-control"], "no-store");
        assert!(held.expect(201)["frozen_request"]["idempotency_key"].is_string());
    }
    let post = async |path: &str, body| api.post("buyer", &format!("/v1/operations/{path}"), body).await;
    assert_eq!(
        post("sync-1/dispatch", json!({"governance_context": "token"})).await.expect(200)["state"],
        "completed"
    );
    post("sync-1/cancel", Value::Null).await.problem(409, "conflict");
    assert_eq!(post("sync-2/cancel", Value::Null).await.expect(200)["state"], "canceled");
    assert_eq!(post("sync-2/dispatch", Value::Null).await.expect(200)["state"], "canceled");
    assert_eq!((world.sandbox.purchases("sync-1"), world.sandbox.purchases("sync-2")), (1, 0));
}

#[tokio::test]
async fn a_check_asks_the_seller_now_and_an_operator_resolves_what_it_cannot() {
    let world = Setup::default().slow_polls().start().await;
    let api = Api::start(&world).await;
    world.buy("manual-1").await;
    world.buy("manual-2").await;
    world.sandbox.finish_silently("manual-1", adcp_ledger_sandbox::Outcome::Completed).unwrap();
    let checked = api.post("buyer", "/v1/operations/manual-1/check", Value::Null).await.expect(200);
    assert_eq!((&checked["state"], &checked["source"]), (&json!("completed"), &json!("poll")));

    let path = "/v1/operations/manual-2/resolve";
    let mut resolution = json!({"outcome": "completed", "note": "The seller confirmed by phone."});
    api.post("buyer", path, resolution.clone()).await.problem(403, "forbidden");
    let refusal = api.post("operator", path, resolution.clone()).await.problem(422, "invalid");
    assert_eq!(refusal["errors"][0]["pointer"], "/media_buy_id");
    api.post("operator", path, json!({"note": "No outcome."})).await.problem(422, "invalid");
    resolution["media_buy_id"] = json!("mb/by hand");
    assert_eq!(api.post("operator", path, resolution.clone()).await.expect(200)["source"], "operator");
    api.post("operator", path, resolution).await.problem(409, "conflict");

    let watched = "/v1/media-buys/news/mb%2Fby%20hand";
    assert_eq!(api.get("viewer", watched).await.expect(200)["operation_id"], "manual-2");
    api.get("rival", watched).await.problem(404, "not_found");
    let first = api.get("viewer", "/v1/media-buys?seller=news&limit=1").await.expect(200);
    let rest = format!("/v1/media-buys?cursor={}", first["next_cursor"].as_str().unwrap());
    assert_eq!(column(&first, "operation_id"), ["manual-2"]);
    assert_eq!(column(&api.get("viewer", &rest).await.expect(200), "operation_id"), ["manual-1"]);
}

#[tokio::test]
async fn only_the_owner_with_the_recovery_key_answers_a_pause() {
    let world = Setup::default().a2a().start().await;
    let (api, mut body) = (Api::start(&world).await, order("pause-1"));
    body["recovery_key"] = json!("open sesame");
    assert_eq!(api.put("buyer", "pause-1?wait=50", &body).await.expect(201)["pause"]["resumable"], true);
    let (pause, key) = ("/v1/operations/pause-1/pause", json!({"recovery_key": "open sesame"}));
    api.post("buyer", pause, Value::Null).await.problem(404, "not_found");
    api.post("colleague", pause, key.clone()).await.problem(404, "not_found");
    let answer = json!({"token": api.post("buyer", pause, key).await.expect(200)["token"], "input": {"ext": {"ok": true}}});

    let resume = "/v1/operations/pause-1/resume?wait=50";
    api.post("buyer", resume, json!({"token": "stale", "input": {}})).await.problem(409, "conflict");
    assert_eq!(api.post("buyer", resume, answer.clone()).await.expect(202)["state"], "completed");
    api.post("buyer", resume, answer).await.problem(409, "conflict");
    world.ends("pause-1", State::Completed, 1).await;
}

#[tokio::test]
async fn a_wait_ends_with_what_is_known_at_its_time_or_at_shutdown() {
    let world = World::start().await;
    let (api, body) = (Api::start(&world).await, order("manual-1"));
    let shut_down = async {
        // Each wait began before this one, which is answered only after it has run its course.
        crate::support::until("the write", || world.sandbox.order("manual-1").is_some()).await;
        world.reaches("manual-1", State::Submitted).await;
        let last = async {
            assert_eq!(
                api.get("buyer", "/v1/operations/manual-1?wait=1.5").await.expect(200)["settled"],
                false
            );
            api.shutdown.cancel();
        };
        tokio::join!(api.get("buyer", "/v1/operations/manual-1?wait=300"), last).0
    };
    let claim = api.post("buyer", "/v1/events/claim", json!({"wait": 300}));
    let (put, claimed, fetched) =
        tokio::join!(api.put("buyer", "manual-1?wait=300", &body), claim, shut_down);
    assert_eq!(put.expect(201)["state"], "submitted");
    assert_eq!(fetched.expect(200)["state"], "submitted");
    assert_eq!(claimed.expect(200), json!({"items": [], "lease": null}));
}
