//! `completed` means that the seller has committed, and `failed` that the write did not happen.

use adcp_ledger_sandbox::Outcome;
use futures_util::future::join_all;

use super::*;
use crate::support::python;

fn proposal(name: &str, proposal_id: &str) -> Value {
    let request = json!({
        "account": {"account_id": samples::ACCOUNT},
        "proposal_id": proposal_id,
        "proposal_terms_digest": format!("sha256:{}", "A".repeat(43)),
        "total_budget": {"amount": 2500, "currency": "USD"},
        "purchase_order_ref": name,
    });
    write("accept_proposal", name, request)
}

#[tokio::test]
async fn a_buy_that_awaits_approval_stays_open_until_the_seller_decides() {
    let desk = Desk::open(Setup::default()).await;
    let proxy = desk.through_proxy().await;
    let mut orders = Vec::new();
    for (outcome, state) in [(Outcome::Completed, "completed"), (Outcome::Rejected, "rejected")] {
        for behaviour in ["unconfirmed", "provisional"] {
            for heard in ["by_callback", "by_listing", "with_no_reply"] {
                let name = format!("{behaviour}-{state}-{heard}");
                if heard == "with_no_reply" {
                    proxy.drop_reply_to(&name);
                }
                desk.stage(&name, &legacy_order(&name)).await;
                orders.push((name, outcome, state));
            }
        }
    }
    let endings = orders.iter().map(async |(name, outcome, state)| {
        let waiting = desk.looks_again(name).await;
        assert_eq!(waiting["settled"], false, "{name}\n{}", desk.world.story(name).await);
        if name.ends_with("by_callback") {
            desk.world.sandbox.finish(name, *outcome).unwrap();
            assert_eq!(desk.world.callback_statuses(name, 1).await, [200], "{name}");
        } else {
            desk.world.sandbox.finish_silently(name, *outcome).unwrap();
        }
        assert_eq!(desk.reaches(name, state).await["disputed"], false, "{name}");
        assert_eq!(desk.world.sandbox.purchases(name), 1, "{name}");
    });
    join_all(endings).await;
}

#[tokio::test]
async fn advice_beside_a_success_is_kept_and_fails_nothing() {
    let desk = Desk::open(Setup::default()).await;
    let buy = desk.live_buy("sync-1").await;
    let control = change(&buy, "advisory-control", json!({"revision": 3, "name": "Renamed"}));
    for (name, body) in [
        ("advisory-update", budget(&buy, "advisory-update", 700)),
        ("advisory-control", with(control, json!({"tool": "control_media_buy"}))),
        ("advisory-new", order("advisory-new")),
        ("advisory-legacy", legacy_order("advisory-legacy")),
    ] {
        desk.stage(name, &body).await;
        let operation = desk.reaches(name, "completed").await;
        assert!(operation.to_string().contains("UNSUPPORTED_FEATURE"), "{operation:#}");
    }
}

#[tokio::test]
async fn a_change_that_the_reply_itself_denies_goes_to_review() {
    let desk = Desk::open(Setup::default().quick_review()).await;
    let runs = ["canceled", "paused"].map(async |member| {
        let (buy, name) = (desk.live_buy(&format!("sync-{member}")).await, format!("ignored-{member}"));
        desk.stage(&name, &change(&buy, &name, json!({member: true}))).await;
        desk.reaches(&name, "needs-review").await;
        assert_eq!(desk.at_seller(&buy).status, "active");

        desk.world.sandbox.set_status(&buy, member).unwrap();
        desk.reaches(&name, "completed").await;
    });
    join_all(runs).await;
}

#[tokio::test]
async fn a_deferred_change_is_open_until_the_buy_shows_it() {
    let desk = Desk::open(Setup::default()).await;
    let buy = desk.live_buy("sync-1").await;
    for (name, body) in [
        ("deferred-budget", budget(&buy, "deferred-budget", 700)),
        ("deferred-pause", change(&buy, "deferred-pause", json!({"paused": true}))),
    ] {
        desk.stage(name, &body).await;
        assert_eq!(desk.looks_again(name).await["settled"], false, "{name}");
        desk.world.sandbox.finish_silently(name, Outcome::Completed).unwrap();
        desk.reaches(name, "completed").await;
    }
    assert_eq!(desk.at_seller(&buy).changes.len(), 2);
}

#[tokio::test]
async fn planning_again_after_a_refusal_looks_for_the_refused_buy_first() {
    let runs = [true, false].map(async |marked| {
        let setup =
            Setup::default().sandbox(|seller| (seller.readback_context, seller.list_lag_ms) = (marked, 1000));
        let desk =
            Desk::open(setup.seller(|seller| seller.poll_interval = Duration::from_millis(1500))).await;
        let replan = |of: &str| with(legacy_order(&format!("sync-{of}")), json!({"natural_key": of}));

        desk.stage("reject-1", &legacy_order("reject-1")).await;
        desk.reaches("reject-1", "failed").await;
        desk.stage("sync-reject-1", &replan("reject-1")).await;
        desk.bought_once("sync-reject-1").await;

        let refused = "book_then_refuse-1";
        desk.stage(refused, &legacy_order(refused)).await;
        desk.rests(refused).await;
        desk.put("again", &replan(refused)).await;
        let twice = || desk.world.sandbox.total_purchases() > 2;
        let first =
            desk.until(refused, |it| it["disputed"] == true || it["state"] == "completed" || twice()).await;
        desk.act("buyer", "again", "dispatch", Value::Null).await;
        assert!(!twice(), "{first:#}");
        let booked = &desk.world.sandbox.order(refused).unwrap().media_buy_ids[0];
        assert!(first.to_string().contains(booked), "{first:#}");
    });
    join_all(runs).await;
}

#[tokio::test]
async fn a_buy_behind_a_refusal_is_found_and_counted_though_nobody_plans_it_again() {
    let desk = Desk::open(Setup::default()).await;
    let name = "book_then_refuse-1";
    desk.stage(name, &order(name)).await;
    let operation = desk.until(name, |it| it["disputed"] == true).await;
    assert_eq!(
        operation["other_media_buy_ids"],
        json!(desk.world.sandbox.order(name).unwrap().media_buy_ids)
    );
    assert_eq!(operation["counted"]["amount"], 1000);
}

#[tokio::test]
async fn a_proposal_that_amends_or_cancels_a_buy_is_a_change_to_it() {
    let desk = Desk::open(Setup::default()).await;
    let buy = desk.live_buy("sync-1").await;
    for (name, kind, status) in [("sync-amend", "amend", "active"), ("forget-cancel", "cancel", "canceled")] {
        let body = with(
            proposal(name, &format!("{kind}:{buy}")),
            json!({"natural_key": "sync-1", "media_buy_id": buy}),
        );
        desk.stage(name, &body).await;
        let operation = desk.reaches(name, "completed").await;
        assert_eq!((&operation["media_buy_id"], &operation["disputed"]), (&json!(buy), &json!(false)));
        assert_eq!((desk.at_seller(&buy).status.as_str(), desk.at_seller(&buy).budget), (status, 2500.0));
    }
    assert_eq!((desk.world.sandbox.total_purchases(), desk.at_seller(&buy).changes.len()), (1, 2));
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_PYTHON"]
async fn the_official_sdk_parses_a_result_that_came_from_a_readback() {
    const PARSE: &str = "
import json, sys
from adcp import types
from pydantic import TypeAdapter
for kind, result in json.loads(sys.argv[1]):
    print(TypeAdapter(getattr(types, kind)).validate_python(result).media_buy_id)
";
    let desk = Desk::open(Setup::default().sandbox(careless)).await;
    let buy = desk.live_buy("sync-1").await;
    let control = change(&buy, "garble-control", json!({"revision": 3, "paused": true}));
    let mut results = Vec::new();
    for (kind, body) in [
        ("BuyProductsResponse", order("garble-new")),
        ("AcceptProposalResponse", proposal("garble-proposal", "proposal-1")),
        ("CreateMediaBuyResponse", legacy_order("garble-legacy")),
        ("UpdateMediaBuyResponse", budget(&buy, "garble-update", 700)),
        ("ControlMediaBuyResponse", with(control, json!({"tool": "control_media_buy"}))),
    ] {
        desk.stage(kind, &body).await;
        let mut operation = desk.reaches(kind, "completed").await;
        assert_eq!(operation["source"], "readback");
        let tool = Release::V3_2.tool(body["tool"].as_str().unwrap_or("buy_products")).unwrap();
        assert_eq!(tool.check_response(&operation["result"]), Ok(()), "{kind}");
        results.push((kind, operation["result"].take()));
    }
    let parsed = python(&["-W", "ignore", "-c", PARSE, &json!(results).to_string()]).await;
    let ids: Vec<_> = results.iter().map(|(_, result)| text(&result["media_buy_id"])).collect();
    assert_eq!(parsed.lines().collect::<Vec<_>>(), ids);
}
