//! What staging freezes, refuses and guards.

use std::time::Duration;

use adcp_ledger_core::{
    Adopt, Caller, Error, MARKER, NewOperation, Outcome, Reason, Review, Role, Source, State, protocol::json,
};
use adcp_ledger_sandbox::{self as sandbox, samples};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{SELLER, Setup, World, connect, door, process::Deployment};

fn under_key(natural_key: &str, order: &str) -> NewOperation {
    NewOperation::new(SELLER, natural_key, samples::buy(order))
}

fn pointers(error: Error) -> Vec<String> {
    let Error::Invalid(violations) = error else { panic!("not invalid: {error}") };
    violations.into_iter().map(|violation| violation.pointer).collect()
}

fn holder(error: Error) -> String {
    let Error::NaturalKeyHeld { holder, .. } = error else { panic!("not held: {error}") };
    holder
}

#[tokio::test]
async fn an_invalid_request_is_refused_with_pointers_and_stores_nothing() {
    let world = Setup::default().without_worker().start().await;
    let refused = async |edit: fn(&mut Value)| {
        let mut new = world.order("sync-1");
        edit(&mut new.request);
        pointers(world.ledger.stage(&world.buyer, "op", new).await.unwrap_err())
    };
    assert_eq!(
        refused(|it| it["purchases"][0]["budget"] = json!("a lot")).await,
        ["/request/purchases/0/budget"]
    );
    assert_eq!(refused(|it| it["end_time"] = json!("tomorrow")).await, ["/request/end_time"]);
    assert_eq!(refused(|it| it["ext"] = json!({"id": 1u64 << 60})).await, ["/request/ext/id"]);
    assert_eq!(refused(|it| it["context"] = json!({MARKER: 1})).await, ["/request/context/adcp_ledger"]);
    assert_eq!(
        refused(|it| it["push_notification_config"] = json!({})).await,
        ["/request/push_notification_config"]
    );
    assert_eq!(refused(|it| *it = json!([])).await, ["/request"]);
    assert_eq!(
        pointers(world.ledger.stage(&world.buyer, "a/b", under_key("a\0", "x")).await.unwrap_err()),
        ["/id", "/natural_key"]
    );
    assert_eq!(world.sql("select count(*) from @.operations").await, "0");
}

#[tokio::test]
async fn the_same_content_returns_the_stored_operation_and_any_drift_is_refused() {
    let world = Setup::default().without_worker().start().await;
    let stage = async |new| world.ledger.stage(&world.buyer, "op", new).await;
    assert!(stage(world.order("sync-1")).await.unwrap().created);
    let mut respelled = world.order("sync-1");
    respelled.request["purchases"][0]["budget"] = json!(respelled.request["purchases"][0]["budget"].as_f64());
    assert!(!stage(respelled).await.unwrap().created);

    let drifts: [fn(&mut NewOperation); 5] = [
        |new| new.request["purchases"][0]["budget"] = json!(2),
        |new| new.request["context"] = json!({"note": null}),
        |new| new.natural_key = "another".into(),
        |new| new.hold = true,
        |new| new.recovery_key = Some("late".into()),
    ];
    for drift in drifts {
        let mut new = world.order("sync-1");
        drift(&mut new);
        assert!(matches!(stage(new).await, Err(Error::Drift(_))));
    }
}

#[tokio::test]
async fn the_frozen_request_is_the_callers_plus_the_key_pin_marker_and_route() {
    let world = Setup::default().without_worker().start().await;
    let mut new = world.order("sync-1");
    new.request["context"] = json!({"trace": "t-1", "nul": "\u{0}", "nothing": null});
    let supplied = new.request.clone();
    world.send("op", new).await;

    let mut sent: Value = serde_json::from_str(&world.sandbox.order("sync-1").unwrap().bodies[0]).unwrap();
    assert_eq!(sent["context"].as_object_mut().unwrap().remove(MARKER).unwrap()["natural_key"], "sync-1");
    let mut take = |name: &str| sent.as_object_mut().unwrap().remove(name).unwrap();
    let (route, key) = (take("push_notification_config"), take("idempotency_key"));
    assert!(
        route["url"].as_str().unwrap().ends_with(&format!(
            "/adcp/webhook/buy_products/news/{}",
            route["operation_id"].as_str().unwrap()
        ))
    );
    assert_eq!((take("adcp_version"), take("adcp_major_version")), (json!("3.2"), json!(3)));
    let mut expected = supplied;
    expected.as_object_mut().unwrap().retain(|name, _| !name.starts_with("adcp_"));
    assert_eq!(json::canonical(&sent), json::canonical(&expected));
    assert!(!json!(world.get("op").await).to_string().contains(key.as_str().unwrap()));
}

#[tokio::test]
async fn a_callers_own_key_belongs_to_one_operation() {
    let world = Setup::default().without_worker().start().await;
    let keyed = |order: &str| {
        let mut new = world.order(order);
        new.request["idempotency_key"] = json!("the-callers-own-key-0001");
        new
    };
    world.send("sync-1", keyed("sync-1")).await;
    assert_eq!(world.sandbox.order("sync-1").unwrap().idempotency_key, "the-callers-own-key-0001");
    assert!(matches!(
        world.ledger.stage(&world.buyer, "sync-2", keyed("sync-2")).await,
        Err(Error::IdempotencyKeyTaken)
    ));
}

#[tokio::test]
async fn a_replanned_order_cannot_buy_twice_unless_it_names_the_completed_holder() {
    let world = Setup::default().without_worker().start().await;
    let stage = async |id: &str, order: &str, after: Option<&str>| {
        let mut new = under_key("order", order);
        new.after = after.map(Into::into);
        world.ledger.stage(&world.buyer, id, new).await?;
        world.ledger.dispatch(&world.buyer, id, None).await
    };
    assert!(stage("refused", "reject-1", None).await.unwrap().is(State::Failed));
    assert!(stage("first", "manual-1", None).await.unwrap().is(State::Submitted));
    assert_eq!(holder(stage("early", "sync-1", Some("first")).await.unwrap_err()), "first");
    world.sandbox.finish("manual-1", sandbox::Outcome::Completed).unwrap();
    world.reaches("first", State::Completed).await;
    assert_eq!(holder(stage("replanned", "sync-1", None).await.unwrap_err()), "first");

    // A successor that fails hands the key back.
    assert!(stage("more", "reject-2", Some("first")).await.unwrap().is(State::Failed));
    assert_eq!(holder(stage("replanned", "sync-1", None).await.unwrap_err()), "first");
    assert!(stage("second", "sync-2", Some("first")).await.unwrap().is(State::Completed));
    assert_eq!(holder(stage("second-again", "sync-3", Some("first")).await.unwrap_err()), "second");
    assert_eq!(world.sandbox.total_purchases(), 2);
}

#[tokio::test]
async fn spellings_that_look_the_same_are_one_natural_key() {
    let world = Setup::default().without_worker().start().await;
    world.ledger.stage(&world.buyer, "first", under_key("caf\u{e9}", "sync-1")).await.unwrap();
    for spelling in ["cafe\u{301}", " caf\u{e9} "] {
        let refused = world.ledger.stage(&world.buyer, "second", under_key(spelling, "sync-2")).await;
        assert_eq!(holder(refused.unwrap_err()), "first");
        let filter = adcp_ledger_core::Filter { natural_key: Some(spelling.into()), ..Default::default() };
        let page = world.ledger.queries().list(&adcp_ledger_core::Tenants::All, &filter).await.unwrap();
        assert_eq!(page.items[0].id, "first");
    }
}

#[tokio::test]
async fn a_disputed_failure_blocks_its_natural_key_until_it_is_reviewed() {
    let world = Setup::default().without_worker().start().await;
    world.send("op", under_key("order", "manual-1")).await;
    world
        .ledger
        .resolve(&world.operator, "op", Review::new(Outcome::Failed, "The seller says it has nothing."))
        .await
        .unwrap();
    world.sandbox.finish("manual-1", sandbox::Outcome::Completed).unwrap();
    assert!(world.until("op", |operation| operation.disputed).await.is(State::Failed));

    let again = async || world.ledger.stage(&world.buyer, "again", under_key("order", "sync-1")).await;
    assert_eq!(holder(again().await.unwrap_err()), "op");
    let mut review = Review::new(Outcome::Reviewed, "The seller canceled that buy.");
    review.free_natural_key = Some(true);
    world.ledger.resolve(&world.operator, "op", review).await.unwrap();
    assert!(again().await.unwrap().created);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_concurrent_purchases_under_one_natural_key_from_four_processes_buy_once() {
    let seller = sandbox::Seller::start(Default::default()).await.unwrap();
    let deployment = Deployment::with_sandbox(&seller, "").await;
    let processes = join_all((0..4).map(|_| deployment.serve("api"))).await;
    let apis = join_all(processes.iter().map(|process| process.api())).await;
    let body = json!(under_key("order", "sync-1"));
    let put = async |n: usize| {
        let request = apis[n % 4].request(reqwest::Method::PUT, &format!("/v1/operations/op-{n}?wait=30"));
        let reply = request.json(&body).send().await.unwrap();
        (reply.status().as_u16(), reply.json::<Value>().await.unwrap())
    };
    let (won, lost): (Vec<_>, Vec<_>) =
        join_all((0..100).map(put)).await.into_iter().partition(|(status, _)| *status == 201);
    let [(_, winner)] = &won[..] else { panic!("{} won", won.len()) };
    assert_eq!(winner["state"], "completed");
    assert!(
        lost.iter().all(|(status, problem)| *status == 409 && problem["holder"] == winner["id"]),
        "{lost:?}"
    );
    assert_eq!(seller.total_purchases(), 1);
}

#[tokio::test]
async fn staging_in_the_hosts_transaction_commits_and_rolls_back_with_it() {
    let world = World::start().await;
    let mut client = connect(&door().url).await;

    let transaction = client.transaction().await.unwrap();
    world.ledger.stage_in(&transaction, &world.buyer, "sync-1", world.order("sync-1")).await.unwrap();
    transaction.rollback().await.unwrap();
    assert!(matches!(world.ledger.get(&world.buyer, "sync-1").await, Err(Error::NotFound)));

    let transaction = client.transaction().await.unwrap();
    transaction.batch_execute("set local synchronous_commit = off").await.unwrap();
    world.ledger.stage_in(&transaction, &world.buyer, "sync-2", world.order("sync-2")).await.unwrap();
    // A refusal leaves the host's transaction usable, and the commit has become synchronous.
    assert_eq!(
        holder(
            world
                .ledger
                .stage_in(&transaction, &world.buyer, "other", world.order("sync-2"))
                .await
                .unwrap_err()
        ),
        "sync-2"
    );
    assert_eq!(transaction.query_one("show synchronous_commit", &[]).await.unwrap().get::<_, &str>(0), "on");
    // Neighbours in a shared commit do not wait on the host's locks for good.
    let (blocked, neighbour) = tokio::join!(
        world.ledger.stage(&world.buyer, "rival", world.order("sync-2")),
        world.ledger.stage(&world.buyer, "sync-3", world.order("sync-3"))
    );
    assert!(blocked.unwrap_err().is_transient() && neighbour.unwrap().created);
    transaction.commit().await.unwrap();
    world.ends("sync-2", State::Completed, 1).await;
    assert_eq!(world.sandbox.purchases("sync-1"), 0);
}

#[tokio::test]
async fn a_governed_buy_is_held_hashed_and_sent_with_its_token() {
    let world = World::start().await;
    let mut new = world.order("sync-1");
    new.hold = true;
    let held =
        world.ledger.submit(&world.buyer, "sync-1", new, Duration::from_secs(5)).await.unwrap().operation;
    assert_eq!((held.reason_code, held.attempts), (Some(Reason::Held), 0));
    let token = format!("signed:{:x?}", json::digest(&json!(held.frozen_request)));
    // A worker has been round by the time that a later operation has been left to it and settled.
    world.ledger.stage(&world.buyer, "sync-2", world.order("sync-2")).await.unwrap();
    world.ends("sync-2", State::Completed, 1).await;
    assert!(world.sandbox.order("sync-1").is_none());

    assert_eq!(
        pointers(world.ledger.dispatch(&world.buyer, "sync-1", Some("")).await.unwrap_err()),
        ["/governance_context"]
    );
    world.ledger.dispatch(&world.buyer, "sync-1", Some(&token)).await.unwrap();
    world.ends("sync-1", State::Completed, 1).await;
    let mut sent: Value = serde_json::from_str(&world.sandbox.order("sync-1").unwrap().bodies[0]).unwrap();
    let carried = sent.as_object_mut().unwrap().remove("governance_context").unwrap();
    assert_eq!(carried, format!("signed:{:x?}", json::digest(&sent)));
}

#[tokio::test]
async fn an_adopted_write_is_followed_and_never_sent() {
    // Another system, here a second ledger, has sent both.
    let (other, world) = (Setup::default().without_worker().start().await, World::start().await);
    world.reconfigure(|seller| seller.endpoint.url = other.seller.endpoint.url.clone());
    let (open, done) = (other.buy("manual-1").await, other.buy("sync-1").await);
    for (order, adopt) in [
        ("manual-1", Adopt::SellerTaskId(open.seller_task_id.unwrap())),
        ("sync-1", Adopt::MediaBuyId(done.media_buy_id.unwrap())),
    ] {
        let mut new = world.order(order);
        new.adopt = Some(adopt);
        assert_eq!(world.send(order, new).await.attempts, 0);
    }
    assert_eq!(world.reaches("sync-1", State::Completed).await.source, Some(Source::Readback));
    other.sandbox.finish_silently("manual-1", sandbox::Outcome::Completed).unwrap();
    assert_eq!(world.reaches("manual-1", State::Completed).await.source, Some(Source::Poll));
    assert_eq!(
        holder(world.ledger.stage(&world.buyer, "again", world.order("sync-1")).await.unwrap_err()),
        "sync-1"
    );
    assert_eq!(other.sandbox.totals().writes, 2);
}

#[tokio::test]
async fn only_allowed_accounts_roles_and_tenants_get_through() {
    let world = Setup::default()
        .seller(|seller| seller.accounts = Some(vec!["acct-1".into()]))
        .without_worker()
        .start()
        .await;
    let mut elsewhere = world.order("sync-1");
    elsewhere.request["account"]["account_id"] = json!("acct-2");
    assert!(matches!(world.ledger.stage(&world.buyer, "op", elsewhere).await, Err(Error::Forbidden(_))));
    let viewer = Caller::new("viewer", "acme", Role::Viewer);
    assert!(matches!(
        world.ledger.stage(&viewer, "op", world.order("sync-1")).await,
        Err(Error::Forbidden(_))
    ));

    world.buy("sync-1").await;
    let rival = Caller::new("rival", "globex", Role::Operator);
    assert!(matches!(world.ledger.get(&rival, "sync-1").await, Err(Error::NotFound)));
    assert!(world.ledger.stage(&rival, "sync-1", world.order("sync-1")).await.unwrap().created);
}
