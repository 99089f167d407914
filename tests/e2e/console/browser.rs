//! Each person's job, done in Chromium by `jobs.py`. What it led to is then checked at the seller.

use std::time::Duration;

use adcp_ledger_core::{Caller, Limit, NewOperation, Role, Source, State, Tenants};
use adcp_ledger_sandbox::{Outcome, samples};
use serde_json::json;

use super::hold;
use crate::support::{
    SELLER, Setup, TENANT, World, api::Api, certificates::Certificates, eventually, python,
};

const MARKUP: &str = "<img src=x onerror=alert(1)><script>document.title='taken'</script>";

async fn job(name: &str, origin: &str, arguments: &[&str]) {
    python(&[&["-c", include_str!("jobs.py"), name, origin], arguments].concat()).await;
}

async fn job_in(world: &World, name: &str, arguments: &[&str]) {
    job(name, &Api::start(world).await.origin, arguments).await;
}

fn priced() -> Setup {
    Setup::default().seller(|seller| seller.currency = "USD".parse().ok())
}

fn large(order: &str) -> NewOperation {
    NewOperation::new(SELLER, order, samples::large_buy(order))
}

fn limit(world: &World, edit: impl FnOnce(&mut Limit)) {
    let mut limit = Limit::new("USD".parse().unwrap());
    edit(&mut limit);
    world.directory.set_limits(vec![(Tenants::one(TENANT), limit)]);
}

async fn overspend(world: &World, order: &str) -> String {
    let buy = world.buy(order).await.media_buy_id.unwrap();
    world.sandbox.set_delivery(&buy, 1500.0, 412_000).unwrap();
    let spend = async || world.ledger.media_buy(&world.buyer, SELLER, &buy).await.unwrap().spend;
    eventually("the watch", async || spend().await.filter(|spend| *spend > 1000.0)).await;
    buy
}

#[tokio::test]
#[ignore = "needs Chromium and ADCP_TEST_PYTHON"]
async fn an_operator_resolves_a_stuck_buy() {
    let world = Setup::default().quick_review().slow_polls().start().await;
    let mut new = world.order("manual-1");
    new.natural_key = MARKUP.into();
    world.send("op-stuck", new).await;
    assert_eq!(world.sandbox.send(&world.sandbox.callback("manual-1").unwrap()).await.unwrap(), 200);
    // The seller books, says so without a result, and then refuses to be asked.
    world.sandbox.finish_silently("manual-1", Outcome::Completed).unwrap();
    let mut callback = world.sandbox.callback("manual-1").unwrap();
    callback.body["result"] = json!({});
    callback.body["message"] = json!(MARKUP);
    world.sandbox.set_token("no longer ours");
    assert_eq!(world.sandbox.send(&callback).await.unwrap(), 503);
    world.reaches("op-stuck", State::NeedsReview).await;

    job_in(&world, "resolve_a_stuck_buy", &[MARKUP]).await;
    let resolved = world.get("op-stuck").await;
    assert_eq!(
        (resolved.source, resolved.media_buy_id.as_deref()),
        (Some(Source::Operator), Some("mb-by-phone"))
    );
    assert_eq!((world.sandbox.total_purchases(), world.events("op-stuck", "settled").await.len()), (1, 1));
}

#[tokio::test]
#[ignore = "needs Chromium and ADCP_TEST_PYTHON"]
async fn a_viewer_finds_an_order_by_whatever_they_remember() {
    let world = Setup::default().slow_polls().start().await;
    let mut new = world.order("sync-PO-7781");
    new.natural_key = "Spring Launch".into();
    world.send("op-spring", new).await;
    let task = world.buy("manual-1").await.seller_task_id.unwrap();
    world.buy("double_book-1").await;
    let disputed = world.until("double_book-1", |it| it.disputed).await;
    let second = disputed.other_media_buy_ids.iter().find(|id| Some(*id) != disputed.media_buy_id.as_ref());
    job_in(&world, "find_an_order", &[&task, second.unwrap()]).await;
}

#[tokio::test]
#[ignore = "needs Chromium and ADCP_TEST_PYTHON"]
async fn a_buyer_sees_what_an_order_buys_before_sending_it() {
    let world = priced().start().await;
    hold(&world, "async-1", large("async-1")).await;
    hold(&world, "sync-2", world.order("sync-2")).await;
    job_in(&world, "see_what_it_is_and_send_it", &[]).await;
    world.ends("async-1", State::Completed, 1).await;
    world.ends("sync-2", State::Canceled, 0).await;
}

#[tokio::test]
#[ignore = "needs Chromium and ADCP_TEST_PYTHON"]
async fn an_approver_says_yes_and_no_to_the_ledger_and_to_a_seller() {
    let world = priced().a2a().start().await;
    limit(&world, |limit| limit.approve_above = Some(25_000.into()));
    for order in ["sync-large", "sync-unwanted"] {
        world.ledger.stage(&world.buyer, order, large(order)).await.unwrap();
    }
    world.buy("pause2-1").await;
    world.buy("pause-3").await;
    job_in(&world, "approve", &[]).await;
    for (order, state, purchases) in [
        ("sync-large", State::Completed, 1),
        ("sync-unwanted", State::Canceled, 0),
        ("pause2-1", State::Completed, 1),
        ("pause-3", State::Canceled, 0),
    ] {
        world.ends(order, state, purchases).await;
    }
    assert_eq!(world.sandbox.totals().resumes, 2);
}

#[tokio::test]
#[ignore = "needs Chromium and ADCP_TEST_PYTHON"]
async fn finance_closes_a_month_in_two_currencies() {
    let world = priced().slow_polls().start().await;
    let mut euros = world.order("sync-euro");
    euros.request["purchases"][0]["budget"] = json!(500.5);
    euros.request["total_budget"] = json!({"amount": 500.5, "currency": "EUR"});
    world.send("sync-euro", euros).await;
    limit(&world, |limit| limit.per_month = Some(10_000.into()));
    let mut formula = world.order("sync-2");
    formula.natural_key = "=1+1".into();
    world.send("formula", formula).await;
    world.buy("reject-1").await;
    let buy = world.buy("sync-1").await.media_buy_id.unwrap();
    world
        .ledger
        .stop(&world.buyer, SELLER, &buy, adcp_ledger_core::Stop::Pause, Duration::ZERO)
        .await
        .unwrap();
    job_in(&world, "close_the_month", &[]).await;
}

#[tokio::test]
#[ignore = "needs Chromium and ADCP_TEST_PYTHON"]
async fn a_trader_sees_an_overspend_and_stops_the_buy_during_a_freeze() {
    let world = priced().start().await;
    let buy = overspend(&world, "sync-1").await;
    job_in(&world, "watch_delivery", &[]).await;
    assert_eq!(world.sandbox.buy(&buy).unwrap().status, "canceled");
}

#[tokio::test]
#[ignore = "needs Chromium and ADCP_TEST_PYTHON"]
async fn nothing_is_cut_off_on_a_phone_or_a_laptop() {
    let world = priced().a2a().quick_review().start().await;
    limit(&world, |limit| {
        (limit.per_day, limit.per_month) = (Some(90_000.into()), Some(1_000_000.into()));
        limit.approve_above = Some(25_000.into());
    });
    let buy = overspend(&world, "sync-autumn-sale").await;
    for order in ["pause-holiday-video", "reject-low-budget", "double_book-podcasts", "sync-search"] {
        world.buy(order).await;
    }
    world.ledger.stage(&world.buyer, "spring-launch", large("sync-spring-launch")).await.unwrap();
    world.until("double_book-podcasts", |it| it.disputed).await;
    // The pictures in the docs are of the same pages, before this makes them ugly.
    if std::env::var_os("ADCP_TEST_SHORT_NAMES").is_none() {
        let (long, admin) = ("x".repeat(200), Caller::new("admin", "t".repeat(100), Role::Operator));
        let mut new = world.order(&format!("pause-{long}"));
        new.natural_key.clone_from(&long);
        world.ledger.submit(&admin, &long, new, Duration::from_secs(30)).await.unwrap();
        world.ledger.freeze(&admin, None, Some(&long)).await.unwrap();
        world
            .sql("update @.outbox set due_at = null, last_error = repeat('e', 500) where type like '%paused'")
            .await;
    }
    let buy = format!("/media-buys/acme/news/{buy}");
    let pages = ["", "/approvals", "/operations", "/media-buys", &buy, "/money", "/events", "/freeze"];
    let operations = ["spring-launch", "pause-holiday-video?do=resume", "double_book-podcasts"];
    let operations = operations.map(|id| format!("/operations/acme/{id}"));
    let paths: Vec<_> = pages.into_iter().chain(operations.iter().map(String::as_str)).collect();
    job_in(&world, "use_a_phone", &paths).await;
}

#[tokio::test]
#[ignore = "needs Chromium and ADCP_TEST_PYTHON"]
async fn behind_a_tls_proxy_a_session_is_secure_and_ends_when_it_should() {
    let world = World::start().await;
    hold(&world, "sync-1", world.order("sync-1")).await;
    let (api, certificates) = (Api::start(&world).await, Certificates::generate());
    let port = certificates.front(api.origin.trim_start_matches("http://").parse().unwrap()).await;
    job("log_in_behind_tls", &format!("https://localhost:{port}"), &[]).await;
    assert_eq!(world.sandbox.total_purchases(), 0);
}
