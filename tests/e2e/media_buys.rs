//! A media buy's record: its terms, its lifetime totals, its events and its writes.

use std::time::Duration;

use adcp_ledger_core::{Decimal, NewOperation, State, Tenants, Totals};
use adcp_ledger_sandbox::{DeliveryDefault, SellerOptions, samples};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{
    support::{SELLER, Setup, World, world::principals},
    watches::{bought, media_buy, round},
};

pub async fn quiet(edit: impl FnOnce(&mut SellerOptions)) -> World {
    Setup::default().slow_polls().without_worker().sandbox(edit).start().await
}

/// A `control_media_buy` with these members.
pub fn control(buy: &str, revision: u64, mut members: Value) -> NewOperation {
    (members["account"], members["media_buy_id"]) = (json!({"account_id": samples::ACCOUNT}), buy.into());
    members["revision"] = revision.into();
    let mut new = NewOperation::new(SELLER, buy, members);
    new.tool = Some("control_media_buy".into());
    new
}

/// The types of a buy's events so far, in order.
async fn published(world: &World, id: &str) -> Vec<String> {
    let mut events = world.events(id, "").await;
    events.sort_by_key(|event| [event["sequence"].to_string(), event["type"].to_string()]);
    events.iter().map(|event| event["type"].as_str().unwrap().replace("adcp.media_buy.", "")).collect()
}

#[tokio::test]
async fn a_completed_change_is_in_the_record_before_the_seller_is_asked() {
    let world = quiet(|_| {}).await;
    let id = bought(&world, "sync-1").await;
    let buy = media_buy(&world, &id).await;
    assert_eq!(
        (buy.budget, buy.revision, buy.currency.as_deref()),
        (Some(1000.into()), Some(1), Some("USD"))
    );
    assert!(buy.start_time < buy.end_time && buy.start_time.is_some());

    let lower = json!({"packages": [{"package_id": format!("{id}.0"), "budget": 250.5}]});
    assert!(world.send("lower", control(&id, 1, lower)).await.is(State::Completed));
    assert!(world.send("pause", control(&id, 2, json!({"paused": true}))).await.is(State::Completed));
    assert!(world.send("stale", control(&id, 1, json!({"name": "Late"}))).await.is(State::Failed));
    for has_asked in [false, true] {
        let buy = media_buy(&world, &id).await;
        let lowered = Decimal::new(2505, 1);
        assert_eq!((buy.budget, buy.packages[0].budget, buy.revision), (Some(lowered), lowered, Some(3)));
        assert_eq!((buy.status.as_deref(), buy.checked_at.is_some()), (Some("paused"), has_asked));
        let writes: Vec<_> = buy.writes.iter().map(|it| json!([it.id, it.state, it.summary])).collect();
        let expected = json!([
            ["sync-1", "completed", null],
            ["lower", "completed", "packages"],
            ["pause", "completed", "pause"],
            ["stale", "failed", "name"]
        ]);
        assert_eq!(json!(writes), expected);
        round(&world).await;
    }
    assert_eq!(published(&world, &id).await, ["budget_changed", "changed"]);
    let data = &world.events(&id, "budget_changed").await[0]["data"];
    assert_eq!((&data["previous_budget"], &data["budget"]), (&json!(1000), &json!(250.5)));
}

#[tokio::test]
async fn final_totals_are_had_from_a_seller_that_reports_only_active_buys_unasked() {
    let world = quiet(|seller| seller.delivery_default = DeliveryDefault::ActiveBuys).await;
    let id = bought(&world, "sync-1").await;
    for (status, spend) in [("active", 400.0), ("completed", 1000.0)] {
        world.sandbox.set_status(&id, status).unwrap();
        world.sandbox.set_delivery(&id, spend, 10).unwrap();
        round(&world).await;
    }
    let last = &world.events(&id, "ended").await[0]["data"];
    assert_eq!(json!([last["spend"], last["totals"], last["ended"]]), json!([1000.0, "final", true]));
}

#[tokio::test]
async fn lifetime_totals_are_had_from_a_seller_that_reports_only_thirty_days_unasked() {
    let world = quiet(|seller| seller.delivery_default = DeliveryDefault::Last30Days).await;
    let mut old = world.order("sync-old");
    old.request["start_time"] = json!(Timestamp::now() - SignedDuration::from_hours(60 * 24));
    old.request["purchases"][0]["budget"] = 6000.into();
    let id = world.send("sync-old", old).await.media_buy_id.unwrap();
    world.sandbox.set_delivery(&id, 3000.0, 30).unwrap();
    world.sandbox.age_delivery(&id).unwrap();
    world.sandbox.set_delivery(&id, 6000.0, 60).unwrap();
    round(&world).await;
    let buy = media_buy(&world, &id).await;
    assert_eq!((buy.spend, buy.impressions, buy.totals), (Some(6000.0), Some(60), Some(Totals::Provisional)));
}

#[tokio::test]
async fn a_watch_waits_for_totals_that_only_a_package_says_are_open() {
    let world = quiet(|seller| seller.package_finality = true).await;
    let id = bought(&world, "sync-1").await;
    world.sandbox.set_delivery(&id, 900.0, 9).unwrap();
    world.sandbox.set_status(&id, "completed").unwrap();
    for _ in 0..3 {
        assert_eq!(round(&world).await, [1]);
    }
    world.sandbox.set_delivery(&id, 1000.25, 10).unwrap();
    world.sandbox.finalize_delivery(&id).unwrap();
    round(&world).await;
    let buy = media_buy(&world, &id).await;
    assert_eq!((buy.spend, buy.totals, buy.ended), (Some(1000.25), Some(Totals::Final), true));
    assert_eq!(published(&world, &id).await, ["changed", "ended", "overspent"]);
}

#[tokio::test]
async fn the_command_shows_a_buy_with_its_writes() {
    let (_seller, deployment) = crate::cli::start("").await;
    let bought = deployment.submit("sync-1", &["--json"]).await.succeeds().json();
    let id = bought["media_buy_id"].as_str().unwrap();
    let show = ["media-buys", id, "--seller", SELLER];
    deployment.run(&show).await.succeeds().says("1,000.00 USD").says("buy_products");
    let buy = deployment.run(&[&show[..], &["--json"]].concat()).await.succeeds().json();
    assert_eq!(json!([buy["budget"], buy["revision"], buy["writes"][0]["id"]]), json!([1000, 1, "sync-1"]));
}

#[tokio::test]
async fn an_impairment_notice_is_published_once_however_late_it_comes() {
    let setup = Setup::default().slow_polls().without_worker();
    let world = setup.options(|options| options.callbacks.horizon = Duration::ZERO).start().await;
    let id = bought(&world, "sync-1").await;
    let notice = world.sandbox.impair(&id).unwrap();
    for _ in 0..2 {
        assert_eq!(world.sandbox.send(&notice).await.unwrap(), 200);
    }
    assert_eq!(media_buy(&world, &id).await.health.as_deref(), Some("impaired"));
    round(&world).await;
    assert_eq!(published(&world, &id).await, ["impairment", "health_changed"]);
    assert!(world.events(&id, "impairment").await[0]["data"]["impairment"]["impairment_id"].is_string());
    assert!(!world.get("sync-1").await.disputed);
}

#[tokio::test]
async fn a_buy_is_still_watched_when_the_principal_that_bought_it_is_gone() {
    let world = quiet(|_| {}).await;
    let id = bought(&world, "sync-1").await;
    let others = principals().into_iter().filter(|principal| principal.id != "buyer").collect();
    world.directory.replace(others, vec![(Tenants::All, world.seller.clone())]).unwrap();
    world.sandbox.set_delivery(&id, 12.0, 100).unwrap();
    round(&world).await;
    assert_eq!(media_buy(&world, &id).await.spend, Some(12.0));
}

#[tokio::test]
async fn a_disputes_second_buy_has_a_record_and_a_page_of_its_own() {
    let world = Setup::default().start().await;
    world.buy("double_book-1").await;
    let operation = world.until("double_book-1", |operation| operation.disputed).await;
    let (mut listed, mut cursor) = (Vec::new(), None);
    for _ in 0..2 {
        let page = world.ledger.media_buys(&Tenants::All, None, None, cursor.as_deref(), 1).await.unwrap();
        listed.push(page.items[0].media_buy_id.clone());
        cursor = page.next_cursor;
    }
    let second = &operation.other_media_buy_ids[0];
    assert!(cursor.is_none() && listed.contains(second) && listed.contains(&operation.media_buy_id.unwrap()));
    assert_eq!(media_buy(&world, second).await.writes[0].id, "double_book-1");
}
