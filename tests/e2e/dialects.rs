//! Sellers as they are: Prebid's sales agent as the sandbox speaks it, and others that bend the protocol.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use adcp_ledger_core::{Callbacks, NewOperation, Reason, Source, State, protocol::client::Credential};
use adcp_ledger_sandbox::{Outcome, SellerOptions, samples};
use axum::{Json, Router, routing::post};
use serde_json::{Value, json};

use crate::support::{SELLER, Setup, World, until, world::result};

fn prebid(is_a2a: bool, callbacks: Callbacks) -> Setup {
    let setup = Setup::default().sandbox(|seller| *seller = SellerOptions::prebid());
    if is_a2a { setup.a2a() } else { setup }.seller(move |seller| seller.callbacks = callbacks)
}

fn write(tool: &str, id: &str, request: Value) -> NewOperation {
    let mut new = NewOperation::new(SELLER, id, request);
    new.tool = Some(tool.into());
    new
}

/// Each order has its own budget, since this seller's list shows nothing else to tell them apart.
async fn buy(world: &World, order: &str, budget: u32) -> String {
    let mut request = samples::create_media_buy(order);
    request["packages"][0]["budget"] = budget.into();
    world.send(order, write("create_media_buy", order, request)).await.state
}

fn buy_of(world: &World, order: &str) -> String {
    world.sandbox.order(order).unwrap().media_buy_ids[0].clone()
}

#[tokio::test]
async fn prebid_settles_plain_writes_and_a_lost_reply() {
    for is_a2a in [false, true] {
        let world = prebid(is_a2a, Callbacks::Bearer).start().await;
        assert_eq!(buy(&world, "sync-1", 1000).await, "completed");
        assert_eq!(world.callback_statuses("sync-1", 2).await, [200, 200]);
        buy(&world, "lost_reply-2", 2000).await;
        assert_eq!(world.ends("lost_reply-2", State::Completed, 1).await.source, Some(Source::Readback));

        let id = buy_of(&world, "sync-1");
        let packages = json!([{"package_id": format!("{id}.0"), "budget": 1500}]);
        let change =
            json!({"account": {"account_id": samples::ACCOUNT}, "media_buy_id": id, "packages": packages});
        let release = adcp_ledger_core::protocol::Release::V3_1;
        let sample = |tool| (tool, samples::request(release.tool(tool).unwrap()));
        for (tool, request) in
            [("update_media_buy", change), sample("sync_creatives"), sample("sync_accounts")]
        {
            let done = world.send(tool, write(tool, tool, request)).await;
            assert_eq!(done.state, "completed", "{}", world.story(tool).await);
            assert!(!result(&done).to_string().contains("null"));
        }
        assert!(!world.get("sync-1").await.disputed);
    }
}

#[tokio::test]
async fn prebid_settles_held_buys_as_they_are_decided() {
    let run = async |is_a2a, callbacks| {
        let setup = prebid(is_a2a, callbacks);
        // Otherwise a routine readback could see the rejection before the callback gives its reason.
        let world = if callbacks == Callbacks::None { setup } else { setup.slow_polls() }.start().await;
        for (order, budget) in [("unconfirmed-yes", 1000), ("unconfirmed-no", 2000)] {
            assert_eq!(buy(&world, order, budget).await, "submitted");
        }
        // A change within a second of a buy's making is taken for part of that.
        tokio::time::sleep(Duration::from_millis(1100)).await;
        assert_eq!(world.get("unconfirmed-yes").await.state, "submitted");
        world.sandbox.finish("unconfirmed-yes", Outcome::Completed).unwrap();
        world.sandbox.finish("unconfirmed-no", Outcome::Rejected).unwrap();

        let is_told = !is_a2a || callbacks == Callbacks::Bearer;
        let rejected = world.reaches("unconfirmed-no", State::Rejected).await;
        assert!(!is_told || rejected.error.unwrap().message().contains("did not pass review"));
        let id = buy_of(&world, "unconfirmed-yes");
        if !is_told {
            assert_eq!(world.get("unconfirmed-yes").await.state, "submitted");
            world.sandbox.set_status(&id, "active").unwrap();
        }
        let bought = world.ends("unconfirmed-yes", State::Completed, 1).await;
        assert_eq!(bought.media_buy_id.as_deref(), Some(&*id));
        assert!(!world.all_events().await.iter().any(|it| it["type"] == "adcp.operation.needs_review"));
    };
    let (bearer, none) = (Callbacks::Bearer, Callbacks::None);
    tokio::join!(run(false, bearer), run(false, none), run(true, bearer), run(true, none));
}

#[tokio::test]
async fn a_push_under_another_task_that_proves_nothing_starts_the_review_clock() {
    let world = prebid(true, Callbacks::Bearer).quick_review().start().await;
    buy(&world, "unconfirmed-1", 1000).await;
    let mut push = world.sandbox.callback("unconfirmed-1").unwrap();
    (push.body["status"], push.body["result"]) = (json!("completed"), json!({}));
    assert_eq!(world.sandbox.send(&push).await.unwrap(), 200);
    world.reaches("unconfirmed-1", State::NeedsReview).await;
}

/// A world whose seller answers each tool but the capabilities with this MCP result, and its count of writes.
async fn scripted(setup: Setup, answer: fn(&str, &Value) -> Value) -> (World, Arc<AtomicUsize>) {
    let writes = Arc::new(AtomicUsize::new(0));
    let counted = writes.clone();
    let serve = async move |Json(call): Json<Value>| {
        let (tool, arguments) = (call["params"]["name"].as_str(), &call["params"]["arguments"]);
        counted.fetch_add(arguments.get("idempotency_key").is_some().into(), Ordering::SeqCst);
        let replay = json!({"adcp": {"idempotency": {"supported": true, "replay_ttl_seconds": 86_400}}});
        let result = match tool {
            None => json!({}),
            Some("get_adcp_capabilities") => says(replay),
            Some(tool) => answer(tool, arguments),
        };
        Json(json!({"jsonrpc": "2.0", "id": call["id"], "result": result}))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url: url::Url = format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap();
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(serve))).into_future());
    (setup.seller(move |seller| seller.endpoint.url = url.clone()).start().await, writes)
}

fn says(payload: Value) -> Value {
    json!({"structuredContent": payload})
}

fn in_words(text: &str) -> Value {
    json!({"isError": true, "content": [{"type": "text", "text": text}]})
}

#[tokio::test]
async fn a_wrapped_result_with_blemishes_completes_under_the_prerelease_that_was_pinned() {
    let (world, _) = scripted(Setup::default(), |_, request| {
        let mut result = samples::commitment(request, "b1");
        (result["name"], result["served_by"]) = (Value::Null, json!("east"));
        result["purchase_bindings"][0]["note"] = Value::Null;
        result["message"] = request["adcp_version"].clone();
        says(json!({"success": true, "data": result}))
    })
    .await;
    let mut order = world.order("order-1");
    order.request["adcp_version"] = json!("3.2-beta.4");
    let done = world.send("order-1", order).await;
    assert_eq!((&*done.state, done.media_buy_id.as_deref()), ("completed", Some("b1")));
    assert_eq!((&result(&done)["message"], result(&done).get("served_by")), (&json!("3.2-beta.4"), None));
    assert!(world.story("order-1").await.contains("sat under `data`"));
}

#[tokio::test]
async fn an_approval_that_the_books_do_not_bear_out_goes_to_review() {
    // The seller takes over a second to make the buy, and never writes to it again.
    let (world, _) = scripted(Setup::default().quick_review(), |tool, _| {
        let now = jiff::Timestamp::now();
        let made = now + Duration::from_millis(1200);
        says(match tool {
            "buy_products" => {
                std::thread::sleep(Duration::from_millis(1200));
                json!({"status": "submitted", "task_id": "t1"})
            }
            "get_media_buys" => {
                json!({"media_buys": [{"media_buy_id": "b1", "status": "pending_start", "created_at": now, "updated_at": made}]})
            }
            _ => json!({"task_id": "t1", "status": "approved", "associated_objects": [{"type": "media_buy", "id": "b1"}]}),
        })
    })
    .await;
    world.buy("order-1").await;
    world.reaches("order-1", State::NeedsReview).await;
    assert!(world.story("order-1").await.contains("\"b1\""));
}

#[tokio::test]
async fn a_new_plan_whose_refused_one_cannot_be_looked_for_waits_for_an_operator() {
    let (world, writes) = scripted(Setup::default().quick_review(), |tool, _| match tool {
        "buy_products" => says(json!({"errors": [{"code": "CREATIVE_REJECTED", "message": "No"}]})),
        _ => in_words("The ad server is closed for the holidays"),
    })
    .await;
    assert_eq!(world.buy("order-1").await.state, "failed");
    world.send("again", world.order("order-1")).await;
    assert_eq!(world.reaches("again", State::NeedsReview).await.reason_code, Some(Reason::CheckingRefusal));
    assert_eq!(world.ledger.dispatch(&world.buyer, "again", None).await.unwrap().attempts, 0);
    world.ledger.dispatch(&world.operator, "again", None).await.unwrap();
    world.reaches("again", State::Failed).await;
    assert_eq!(writes.load(Ordering::SeqCst), 2);
}

#[tokio::test]
async fn a_refusal_in_plain_words_reaches_the_user_and_a_missing_tool_fails_at_once() {
    let (world, writes) = scripted(Setup::default().without_worker(), |tool, _| match tool {
        "buy_products" => in_words("Unknown tool: 'buy_products'"),
        _ => in_words("The ad server is closed for the holidays"),
    })
    .await;
    assert_eq!((&*world.buy("order-1").await.state, writes.load(Ordering::SeqCst)), ("failed", 1));
    assert_eq!(buy(&world, "order-2", 1000).await, "dispatch-uncertain");
    assert_eq!(
        world.get("order-2").await.error.unwrap().message(),
        "The ad server is closed for the holidays"
    );
}

#[tokio::test]
async fn an_error_that_no_retry_mends_waits_for_a_person_or_a_changed_credential() {
    let run = async |code, reason| {
        let (world, writes) = scripted(Setup::default().quick_review(), |tool, request| match tool {
            "get_media_buys" => says(json!({"media_buys": []})),
            _ => json!({"isError": true, "structuredContent": {"adcp_error": {"code": request["purchase_order_ref"]}}}),
        })
        .await;
        let sent = || writes.load(Ordering::SeqCst);
        world.buy(code).await;
        world.until(code, |it| it.is(State::NeedsReview) && it.reason_code == Some(reason)).await;
        assert_eq!(sent(), 1);
        world.ledger.dispatch(&world.operator, code, None).await.unwrap();
        until("a person's word sends it again", || sent() == 2).await;
        world.until(code, |it| it.attempts == 2 && it.reason_code == Some(reason)).await;
        world.reconfigure(|seller| seller.endpoint.credential = Credential::Token("a-new-token".into()));
        until("a new credential sends it again", || sent() == 3).await;
    };
    tokio::join!(
        run("AUTH_INVALID", Reason::CredentialRefused),
        run("AUTHORIZATION_REQUIRED", Reason::AuthorizationRequired),
        run("CONFIGURATION_ERROR", Reason::SellerMisconfigured),
    );
}

#[tokio::test]
async fn a_callback_signed_with_a_key_that_the_publisher_does_not_pin_is_refused() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let publisher = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    let world =
        Setup::default().without_worker().seller(|seller| seller.publishers = vec![publisher]).start().await;
    let pinned = json!({"authorized_agents": [{"url": world.sandbox.mcp_url(), "signing_keys": world.sandbox.jwks()["keys"]}]});
    tokio::spawn(
        axum::serve(listener, Router::new().fallback(async move || Json(pinned.clone()))).into_future(),
    );
    world.buy("async-1").await;
    assert_eq!(world.callback_statuses("async-1", 1).await, [200]);
    world.sandbox.rotate_key();
    world.buy("async-2").await;
    assert_eq!(world.callback_statuses("async-2", 1).await, [401]);
}
