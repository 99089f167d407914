//! The last instruction wins.

use adcp_ledger_sandbox::Outcome;
use futures_util::{StreamExt, future::join_all, stream};

use super::*;

#[tokio::test]
async fn a_retry_never_undoes_a_later_budget() {
    let desk = Desk::open(Setup::default().sandbox(careless)).await;
    let replica = Api::start(&desk.world).await;
    let troubles = ["http_503", "http_429", "rate_limit", "drop", "lost_reply", "unavailable", "lost_async"];
    let runs = troubles.map(async |trouble| {
        let buy = desk.live_buy(&format!("sync-{trouble}")).await;
        let (earlier, later) = (format!("{trouble}-earlier"), format!("sync-{trouble}-later"));
        desk.stage(&earlier, &budget(&buy, &earlier, 50_000)).await;
        replica.put("buyer", &later, &budget(&buy, &later, 500)).await.expect(201);
        desk.reaches(&later, "completed").await;
        desk.until(&earlier, |it| it["settled"] == true).await;
        assert_eq!(desk.at_seller(&buy).budget, 500.0, "{trouble}\n{}", desk.world.story(&earlier).await);
    });
    join_all(runs).await;
}

#[tokio::test]
async fn a_write_in_review_blocks_nothing_and_is_never_sent_after_a_later_one() {
    let setup = Setup::default().sandbox(careless).sandbox(unlisted).quick_review();
    let desk = Desk::open(setup).await;
    let buy = desk.live_buy("sync-1").await;
    desk.stage("garble-1", &budget(&buy, "garble-1", 9000)).await;
    desk.stage("sync-2", &budget(&buy, "sync-2", 2000)).await;
    desk.reaches("sync-2", "completed").await;
    desk.act("buyer", "garble-1", "dispatch", Value::Null).await;
    desk.act("buyer", "garble-1", "check", Value::Null).await;
    desk.reaches("garble-1", "needs-review").await;
    assert_eq!((desk.at_seller(&buy).budget, desk.at_seller(&buy).changes.len()), (2000.0, 2));
}

#[tokio::test]
async fn writes_to_one_buy_keep_their_order_across_replicas_and_hold_up_no_other_buy() {
    let desk = Desk::open(Setup::default()).await;
    desk.world.start_worker();
    let replicas = join_all((0..3).map(|_| Api::start(&desk.world))).await;
    let (buy, other) = (desk.live_buy("sync-a").await, desk.live_buy("sync-b").await);
    let behaviours = ["manual"].into_iter().chain(["sync", "slow", "async"].into_iter().cycle());
    let names: Vec<_> =
        behaviours.zip(0..10).map(|(behaviour, number)| format!("{behaviour}-{number}")).collect();
    for (number, name) in names.iter().enumerate() {
        replicas[number % 3].put("buyer", name, &budget(&buy, name, 100 + number as u32)).await.expect(201);
    }
    let waiting = desk.until(&names[1], |it| !is_starting(it)).await;
    assert_eq!((&waiting["state"], &waiting["reason_code"]), (&json!("staged"), &json!("waiting-its-turn")));
    assert!(text(&waiting["reason"]).contains(&names[0]), "{waiting:#}");

    desk.stage("elsewhere", &budget(&other, "sync-elsewhere", 5)).await;
    desk.reaches("elsewhere", "completed").await;
    assert_eq!(desk.at_seller(&buy).changes.len(), 0);

    desk.world.sandbox.finish(&names[0], Outcome::Completed).unwrap();
    desk.reaches(&names[9], "completed").await;
    let keys: Vec<_> =
        names.iter().map(|name| desk.world.sandbox.order(name).unwrap().idempotency_key).collect();
    assert_eq!((desk.at_seller(&buy).changes, desk.at_seller(&buy).budget), (keys, 109.0));
}

#[tokio::test]
async fn a_held_write_joins_the_line_when_it_is_released() {
    let desk = Desk::open(Setup::default()).await;
    let buy = desk.live_buy("sync-1").await;
    desk.stage("held", &with(budget(&buy, "sync-held", 300), json!({"hold": true}))).await;
    desk.stage("manual-1", &budget(&buy, "manual-1", 200)).await;
    desk.reaches("manual-1", "submitted").await;
    desk.act("buyer", "held", "dispatch", Value::Null).await.expect(200);
    let released = desk.until("held", |it| !is_starting(it) && it["reason_code"] != "held").await;
    assert_eq!(released["reason_code"], "waiting-its-turn");
    desk.world.sandbox.finish("manual-1", Outcome::Completed).unwrap();
    desk.reaches("held", "completed").await;
    assert_eq!(desk.at_seller(&buy).budget, 300.0);
}

#[tokio::test]
async fn a_resume_and_then_a_pause_during_an_outage_leave_every_buy_paused() {
    let desk = Desk::open(Setup::default()).await;
    let buys = stream::iter(0..40).map(async |number| desk.live_buy(&format!("sync-{number}")).await);
    let buys: Vec<_> = buys.buffered(8).collect().await;
    buys.iter().for_each(|buy| desk.world.sandbox.set_status(buy, "paused").unwrap());

    desk.world.sandbox.start_outage(503, None).unwrap();
    let names = |buy: &str| ["resume", "pause"].map(|action| format!("sync-{action}-{buy}"));
    let instructions = buys.iter().map(async |buy| {
        for (name, paused) in names(buy).iter().zip([false, true]) {
            desk.put(name, &change(buy, name, json!({"paused": paused}))).await.expect(201);
        }
    });
    join_all(instructions).await;
    until("calls to be turned away", || desk.world.sandbox.totals().turned_away >= buys.len()).await;
    desk.world.sandbox.end_outage();

    for name in buys.iter().flat_map(|buy| names(buy)) {
        desk.until(&name, |it| it["settled"] == true).await;
    }
    let active: Vec<_> = desk.world.sandbox.buys().into_iter().filter(|buy| buy.status != "paused").collect();
    assert_eq!(active, []);
}

#[tokio::test]
async fn an_earlier_creative_is_not_resent_over_a_later_one() {
    let desk = Desk::open(Setup::default().quick_review()).await;
    let creative = |name: &str, version: &str| {
        let mut request = samples::request(Release::V3_2.tool("sync_creatives").unwrap());
        (request["context"], request["creatives"][0]["name"]) = (json!({"sandbox": name}), version.into());
        write("sync_creatives", name, request)
    };
    desk.stage("http_429-1", &creative("http_429-1", "earlier")).await;
    desk.stage("sync-2", &creative("sync-2", "later")).await;
    desk.reaches("sync-2", "completed").await;
    desk.until("http_429-1", |it| it["settled"] == true).await;

    desk.stage("sync-3", &creative("sync-3", "later")).await;
    assert_eq!(desk.reaches("sync-3", "completed").await["result"]["creatives"][0]["action"], "unchanged");
}

#[tokio::test]
async fn a_tenant_cannot_write_to_anothers_buy_at_a_seller_that_they_share() {
    let desk = Desk::open(Setup::default()).await;
    let buy = desk.live_buy("sync-1").await;
    let cancel = change(&buy, "sync-2", json!({"canceled": true, "revision": 2}));
    for body in
        [with(cancel.clone(), json!({"tool": "control_media_buy"})), cancel, budget(&buy, "sync-2", 1)]
    {
        desk.api.put("rival", "theirs", &body).await.problem(404, "not_found");
    }
    let stop = format!("/v1/media-buys/{SELLER}/{buy}/stop");
    desk.api.post("rival", &stop, json!({"cancel": true})).await.problem(404, "not_found");

    // Adopting the buy would be another way to own it.
    let adoption = with(order("sync-1"), json!({"adopt": {"media_buy_id": buy}}));
    assert_ne!(desk.api.put("rival", "adopted?wait=1", &adoption).await.json["state"], "completed");
    assert_eq!((desk.at_seller(&buy).status.as_str(), desk.world.sandbox.totals().writes), ("active", 1));
}
