//! A stop waits for nothing, and a freeze holds back everything else.

use adcp_ledger_core::{Role, Tenants};
use adcp_ledger_sandbox::{Behaviour, Outcome};
use futures_util::{StreamExt, future::join_all, stream};

use super::*;
use crate::support::{eventually, world::principals};

impl Desk {
    /// Asks for a stop of a buy or an open purchase, and returns the id of its operation.
    async fn stop(&self, id: &str, body: Value) -> String {
        let answer = self.api.post("buyer", &format!("/v1/media-buys/{SELLER}/{id}/stop"), body).await;
        assert!((200..300).contains(&answer.status), "{}", answer.text);
        text(&answer.json["id"])
    }
}

/// `ADCP_TEST_QUEUE` sets the number of queued writes.
#[tokio::test(flavor = "multi_thread")]
async fn a_stop_passes_a_queue_that_has_taken_every_call_slot() {
    let queued = std::env::var("ADCP_TEST_QUEUE").map_or(300, |count| count.parse().unwrap());
    let desk = Desk::open(Setup::default().sandbox(|seller| seller.delay_ms = 600_000).seller(|seller| {
        (seller.concurrency, seller.endpoint.timeout) = (2, Duration::from_secs(600));
    }))
    .await;
    let buys = [desk.live_buy("sync-1").await, desk.live_buy("sync-2").await];
    // Two calls of this API replica never return, and neither do two of the worker's.
    for name in ["slow-a", "slow-b"] {
        let api = desk.api.clone();
        tokio::spawn(
            api.request("buyer", reqwest::Method::PUT, &format!("/v1/operations/{name}"))
                .json(&order(name))
                .send(),
        );
    }
    until("the API's slots to fill", || desk.world.sandbox.total_purchases() == 4).await;
    let stagings = stream::iter(0..queued).map(async |number| {
        let (name, world) = (format!("slow-{number}"), &desk.world);
        world.ledger.stage(&world.buyer, &name, world.order(&name)).await.unwrap();
    });
    stagings.buffer_unordered(64).count().await;
    until("the worker's slots to fill", || desk.world.sandbox.total_purchases() == 6).await;

    let started = Instant::now();
    desk.stage("pause", &change(&buys[0], "sync-pause", json!({"paused": true}))).await;
    desk.becomes(&buys[0], "paused").await;
    let paused = started.elapsed();
    desk.stop(&buys[1], json!({"cancel": true})).await;
    desk.becomes(&buys[1], "canceled").await;
    println!("behind {queued} writes: a pause in {paused:.0?}, a stop in {:.0?}", started.elapsed() - paused);
    assert_eq!(desk.world.sandbox.total_purchases(), 6);
}

#[tokio::test]
async fn a_stop_does_not_serve_the_wait_that_another_write_earned() {
    let runs = ["http_429-1", "rate_limit-1"].map(async |name| {
        let desk = Desk::open(Setup::default().sandbox(|seller| seller.retry_after_seconds = 3600)).await;
        let buy = desk.live_buy("sync-1").await;
        desk.stage(name, &change(&buy, name, json!({"paused": false}))).await;
        desk.stage("more", &change(&buy, "sync-more", json!({"paused": true, "name": "More than a stop"})))
            .await;
        desk.stage("pause", &change(&buy, "sync-pause", json!({"paused": true}))).await;
        desk.reaches("pause", "completed").await;
        assert_eq!(desk.get("more").await["state"], "staged");

        let undone = desk.reaches(name, "canceled").await;
        assert_eq!(undone["error"]["code"], "SUPERSEDED");
        desk.stop(&buy, json!({"cancel": true})).await;
        desk.becomes(&buy, "canceled").await;
    });
    join_all(runs).await;
}

#[tokio::test]
async fn a_stop_uses_the_sellers_own_tool_and_gets_past_a_revision_that_has_moved() {
    let sellers = [
        (Setup::default(), order("sync-1"), "control_media_buy"),
        (adcp_3_0(), legacy_order("sync-1"), "update_media_buy"),
    ];
    let runs = sellers.map(async |(setup, purchase, tool)| {
        let desk = Desk::open(setup.slow_polls()).await;
        desk.stage("sync-1", &purchase).await;
        let buy = text(&desk.bought_once("sync-1").await["media_buy_id"]);
        for (body, status) in [(Value::Null, "paused"), (json!({"cancel": true}), "canceled")] {
            desk.world.sandbox.set_status(&buy, "active").unwrap();
            let stop = desk.stop(&buy, body).await;
            assert_eq!(desk.reaches(&stop, "completed").await["tool"], tool);
            assert_eq!(desk.at_seller(&buy).status, status);
        }
    });
    join_all(runs).await;
}

#[tokio::test]
async fn a_stop_that_meets_a_conflict_goes_again() {
    let desk = Desk::open(Setup::default()).await;
    let buy = desk.live_buy("sync-1").await;
    // The first call is turned away, and the revision moves before the second.
    desk.world.sandbox.set_behaviour(Behaviour::Http429);
    desk.stop(&buy, Value::Null).await;
    until("the first call", || desk.world.sandbox.totals().writes == 2).await;
    desk.world.sandbox.set_behaviour(Behaviour::Sync);
    desk.world.sandbox.set_status(&buy, "active").unwrap();
    desk.becomes(&buy, "paused").await;
}

#[tokio::test]
async fn a_stop_of_an_open_purchase_takes_effect_when_the_buy_exists() {
    let desk = Desk::open(Setup::default()).await;
    for (name, body, status) in
        [("manual-1", Value::Null, "paused"), ("manual-2", json!({"cancel": true}), "canceled")]
    {
        desk.stage(name, &order(name)).await;
        desk.reaches(name, "submitted").await;
        desk.stop(name, body).await;
        assert!(desk.get(name).await["pending_stop"].is_string());
        desk.world.sandbox.finish(name, Outcome::Completed).unwrap();
        desk.becomes(&text(&desk.bought_once(name).await["media_buy_id"]), status).await;
    }
}

#[tokio::test]
async fn a_stop_of_an_open_purchase_reaches_every_buy_that_it_turns_out_to_have() {
    let desk = Desk::open(Setup::default()).await;
    for (name, count) in [("book_then_refuse-1", 1), ("double_book-1", 2)] {
        desk.stage(name, &with(order(name), json!({"hold": true}))).await;
        desk.stop(name, Value::Null).await;
        desk.act("buyer", name, "dispatch", Value::Null).await.expect(200);
        desk.until(name, |it| it["disputed"] == true).await;
        let buys = desk.world.sandbox.order(name).unwrap().media_buy_ids;
        assert_eq!(buys.len(), count);
        for buy in &buys {
            desk.becomes(buy, "paused").await;
        }
    }
}

#[tokio::test]
async fn a_resume_that_lands_after_a_stop_is_stopped_again() {
    let desk = Desk::open(Setup::default().sandbox(careless)).await;
    let runs =
        [("manual-1", true), ("manual-2", false), ("lost_manual-1", true)].map(async |(name, tells)| {
            let (buy, sandbox) = (desk.live_buy(&format!("sync-{name}")).await, &desk.world.sandbox);
            desk.stage(name, &change(&buy, name, json!({"paused": false}))).await;
            let stop = desk.stop(&buy, Value::Null).await;
            desk.reaches(&stop, "completed").await;

            match tells {
                true => sandbox.finish(name, Outcome::Completed).unwrap(),
                false => sandbox.finish_silently(name, Outcome::Completed).unwrap(),
            }
            desk.becomes(&buy, "paused").await;
            assert_eq!(desk.at_seller(&buy).changes.len(), 3, "{name}");
        });
    join_all(runs).await;
}

#[tokio::test]
async fn a_freeze_holds_back_all_but_stops_on_every_replica_until_the_thaw() {
    let desk = Desk::open(Setup::default().sandbox(|seller| seller.retry_after_seconds = 2)).await;
    let (replica, sandbox) = (Api::start(&desk.world).await, &desk.world.sandbox);
    let buy = desk.live_buy("sync-1").await;
    desk.stage("manual-1", &order("manual-1")).await;
    desk.stage("http_429-1", &order("http_429-1")).await;

    replica.post("buyer", "/v1/freeze", Value::Null).await.problem(403, "forbidden");
    replica.post("operator", "/v1/freeze", json!({"note": "The agent is looping"})).await.expect(200);
    let calls = sandbox.order("http_429-1").unwrap().calls;
    for (name, body) in [("sync-2", order("sync-2")), ("sync-3", budget(&buy, "sync-3", 5000))] {
        let operation = desk.stage(name, &body).await;
        assert_eq!((&operation["state"], &operation["reason_code"]), (&json!("staged"), &json!("frozen")));
    }
    let stop = desk.stop(&buy, Value::Null).await;
    desk.reaches(&stop, "completed").await;
    sandbox.finish_silently("manual-1", Outcome::Completed).unwrap();
    desk.bought_once("manual-1").await;
    desk.until("http_429-1", |it| it["reason_code"] == "frozen" || it["settled"] == true).await;
    assert_eq!(sandbox.order("http_429-1").unwrap().calls, calls);
    assert!(sandbox.order("sync-2").is_none() && sandbox.order("sync-3").is_none());
    assert_eq!(
        desk.api.put("rival", "sync-4?wait=30", &order("sync-4")).await.expect(201)["state"],
        "completed"
    );

    replica.post("buyer", "/v1/thaw", Value::Null).await.problem(403, "forbidden");
    replica.post("operator", "/v1/thaw", Value::Null).await.expect(200);
    for name in ["sync-2", "http_429-1"] {
        desk.bought_once(name).await;
    }
    desk.reaches("sync-3", "completed").await;
    assert_eq!((desk.at_seller(&buy).status.as_str(), desk.at_seller(&buy).budget), ("paused", 5000.0));
}

#[tokio::test]
async fn a_demoted_principal_still_learns_what_became_of_its_buys() {
    let desk = Desk::open(Setup::default()).await;
    let (buy, sandbox) = (desk.live_buy("sync-1").await, &desk.world.sandbox);
    for name in ["manual-called_back", "manual-polled", "lost_manual-listed"] {
        desk.stage(name, &order(name)).await;
    }
    let mut demoted = principals();
    demoted.iter_mut().filter(|it| it.id == "buyer").for_each(|it| it.role = Role::Viewer);
    desk.world.directory.replace(demoted, vec![(Tenants::All, desk.world.seller.clone())]).unwrap();
    desk.put("sync-2", &order("sync-2")).await.problem(403, "forbidden");

    sandbox.finish("manual-called_back", Outcome::Completed).unwrap();
    assert_eq!(desk.world.callback_statuses("manual-called_back", 1).await, [200]);
    for name in ["manual-polled", "lost_manual-listed"] {
        sandbox.finish_silently(name, Outcome::Completed).unwrap();
        desk.bought_once(name).await;
    }
    sandbox.set_delivery(&buy, 40.0, 3200).unwrap();
    let path = format!("/v1/media-buys/{SELLER}/{buy}");
    eventually("the watch", async || {
        (desk.api.get("buyer", &path).await.json["spend"] == 40.0).then_some(())
    })
    .await;
}
