//! At most one purchase for an order, whatever the seller does.

use adcp_ledger_sandbox::{Seller, SellerOptions};
use futures_util::future::join_all;
use reqwest::Method;

use super::*;
use crate::support::{
    eventually, postgres,
    process::{Deployment, Signal, operation},
};

/// Each books, is not replayed, and so buys again if it is sent again.
const NOT_REPLAYED: [&str; 4] = ["unavailable", "garble", "forget", "book_then_refuse"];

#[tokio::test]
async fn a_booking_whose_error_is_lost_is_found_and_not_repeated() {
    let listings = [true, false].map(async |marked| {
        let desk = Desk::open(Setup::default().sandbox(|seller| seller.readback_context = marked)).await;
        let proxy = desk.through_proxy().await;
        for behaviour in NOT_REPLAYED {
            for (name, body) in [("new", order as fn(&str) -> Value), ("legacy", legacy_order)] {
                let name = format!("{behaviour}-{name}");
                proxy.drop_reply_to(&name);
                desk.stage(&name, &body(&name)).await;
                assert_eq!(desk.bought_once(&name).await["source"], "readback", "{name}");
            }
        }
    });
    join_all(listings).await;
}

#[tokio::test]
async fn an_error_that_was_never_recorded_does_not_lead_to_a_second_buy() {
    let (seller, mut deployment) = crate::cli::start("poll_interval = \"200ms\"").await;
    let database = Proxy::start(([127, 0, 0, 1], postgres().port()).into()).await.unwrap();
    (deployment.database_url, deployment.lease) = (postgres().url_via(&database.address().to_string()), "1s");
    deployment.save();
    let _worker = deployment.serve("worker").await;

    for name in ["unavailable-database_down", "garble-killed"] {
        let mut sender = deployment.serve("api").await;
        let api = sender.api().await;
        seller.hold_replies();
        let path = format!("/v1/operations/{name}");
        let put = tokio::spawn(async move { api.call(Method::PUT, &path, Some(&operation(name))).await });
        until("the booking", || seller.purchases(name) == 1).await;
        if name.ends_with("killed") {
            sender.stop(Signal::SIGKILL).await;
            seller.release_replies();
        } else {
            database.cut().await;
            seller.release_replies();
            tokio::time::sleep(Duration::from_millis(1500)).await;
            // Frozen, the sender cannot record the error before a worker takes over.
            sender.signal(Signal::SIGSTOP);
            database.resume().await.unwrap();
        }
        eventually(name, async || (deployment.show(name).await["state"] == "completed").then_some(())).await;
        assert_eq!(seller.purchases(name), 1, "{name}");
        put.abort();
    }
}

#[tokio::test]
async fn a_seller_without_markers_that_books_and_errs_is_bought_from_once() {
    let desk = Desk::open(adcp_3_0()).await;
    for name in ["unavailable-1", "garble-1", "lost_reply-1", "forget-1"] {
        desk.stage(name, &legacy_order(name)).await;
        desk.bought_once(name).await;
    }
}

#[tokio::test]
async fn a_listing_too_bare_to_tell_by_forbids_the_resend() {
    let setup = adcp_3_0().sandbox(|seller| seller.sparse_listing = true);
    let desk = Desk::open(setup.seller(|seller| seller.review_after = Duration::from_secs(4))).await;
    desk.stage("unavailable-1", &legacy_order("unavailable-1")).await;
    let operation = desk.rests("unavailable-1").await;
    assert_ne!(operation["state"], "failed");
    assert_eq!(desk.world.sandbox.totals().writes, 1);
}

#[tokio::test]
async fn a_list_that_lags_is_given_time() {
    let setup = Setup::default().sandbox(|seller| seller.list_lag_ms = 3000);
    let desk = Desk::open(setup.seller(|seller| seller.poll_interval = Duration::from_millis(3200))).await;
    let names = ["unavailable-1", "forget-1"];
    for name in names {
        desk.stage(name, &order(name)).await;
    }
    for name in names {
        desk.bought_once(name).await;
    }
}

#[tokio::test]
async fn a_miss_at_another_address_allows_no_resend() {
    let setup = Setup::default().sandbox(|seller| seller.list_lag_ms = 600_000).without_worker();
    let desk = Desk::open(setup.seller(|seller| seller.review_after = Duration::from_secs(3))).await;
    desk.stage("unavailable-1", &order("unavailable-1")).await;
    let elsewhere = Seller::start(SellerOptions::default()).await.unwrap();
    desk.world.reconfigure(|seller| seller.endpoint.url = elsewhere.mcp_url().parse().unwrap());
    desk.world.start_worker();
    desk.reaches("unavailable-1", "needs-review").await;
    assert_eq!((desk.world.sandbox.totals().writes, elsewhere.totals().writes), (1, 0));

    // Back at its first address the ledger looks there, before anything else.
    let pages = desk.world.sandbox.totals().readback_pages;
    desk.world.reconfigure(|_| {});
    until("a call", || {
        let totals = desk.world.sandbox.totals();
        assert!(
            totals.writes == 1 || totals.readback_pages > pages,
            "it was resent on the other address's word"
        );
        totals.readback_pages > pages
    })
    .await;
}

#[tokio::test]
async fn without_a_listing_a_purchase_in_doubt_is_resent_only_on_trust() {
    let runs = [(false, "needs-review", 1), (true, "completed", 2)].map(async |(trust, state, writes)| {
        let mut options = SellerOptions::default();
        unlisted(&mut options);
        let seller = Seller::start(options).await.unwrap();
        let trust =
            if trust { "trust_replay = true\nreview_after = \"1h\"" } else { "review_after = \"3s\"" };
        let deployment =
            Deployment::with_sandbox(&seller, &format!("poll_interval = \"100ms\"\n{trust}")).await;
        let operation = deployment.submit("lost_reply-1", &["--wait", "60", "--json"]).await.json();
        assert_eq!((&operation["state"], seller.totals().writes), (&json!(state), writes));
        assert_eq!(seller.total_purchases(), 1);
    });
    join_all(runs).await;
}

#[tokio::test]
async fn a_write_that_never_arrived_is_resent_past_buys_that_cannot_be_it() {
    let desk = Desk::open(Setup::default().sandbox(|seller| seller.readback_context = false)).await;
    desk.live_buy("sync-1").await;
    desk.world.sandbox.add_buys(samples::ACCOUNT, 3);
    let names = ["drop-1", "http_503-1"];
    for (name, product) in names.into_iter().zip(["video-1", "audio-1"]) {
        let mut body = legacy_order(name);
        body["request"]["packages"][0]["product_id"] = product.into();
        desk.stage(name, &body).await;
    }
    for name in names {
        desk.bought_once(name).await;
    }
}

#[tokio::test]
async fn an_unmarked_buy_that_two_orders_could_own_is_given_to_neither_by_guess() {
    let setup = adcp_3_0().without_worker().seller(|seller| seller.review_after = Duration::from_secs(4));
    let desk = Desk::open(setup).await;
    let names = ["drop-1", "forget-1"];
    for name in names {
        desk.stage(name, &legacy_order(name)).await;
    }
    desk.world.start_worker();
    for name in names {
        if desk.rests(name).await["state"] != "needs-review" {
            desk.bought_once(name).await;
        }
        assert!(desk.world.sandbox.purchases(name) <= 1, "{name}");
    }
}

#[tokio::test]
async fn a_package_is_added_once() {
    let desk = Desk::open(Setup::default().sandbox(careless).quick_review()).await;
    let package = json!({"product_id": "video-1", "pricing_option_id": "cpm-usd", "budget": 250});
    let runs = ["lost_reply", "unavailable", "drop"].map(async |behaviour| {
        let (buy, name) = (desk.live_buy(&format!("sync-{behaviour}")).await, format!("{behaviour}-1"));
        desk.stage(&name, &change(&buy, &name, json!({"new_packages": [package]}))).await;
        desk.reaches(&name, "completed").await;
        assert_eq!(desk.at_seller(&buy).package_budgets, [1000.0, 250.0], "{name}");
    });
    join_all(runs).await;
}

#[tokio::test]
async fn keys_that_look_alike_buy_once() {
    let desk = Desk::open(Setup::default()).await;
    let keys = [
        "order-1",
        "\u{feff}order-1",
        "order-1\u{200b}",
        "order\u{200e}-1",
        "or\u{ad}der-1",
        "order-1\u{2060}",
        "order-1\u{fe0f}",
        "Order-1",
        "ORDER-1",
        " order-1\u{a0}",
    ];
    let puts = keys.iter().enumerate().map(async |(number, key)| {
        let body = with(order("sync-1"), json!({"natural_key": key}));
        desk.put(&format!("op-{number}?wait=30"), &body).await.status
    });
    let statuses = join_all(puts).await;
    assert!(statuses.iter().all(|status| [201, 409, 422].contains(status)), "{statuses:?}");
    assert_eq!(desk.world.sandbox.total_purchases(), 1, "{statuses:?}");
    desk.live_buy("order-2").await;
}

#[tokio::test]
async fn a_refusal_shows_what_exists_and_no_way_to_buy_again() {
    let desk = Desk::open(Setup::default()).await;
    let keyed = |key: char| {
        let mut body = order("sync-1");
        body["request"]["idempotency_key"] = key.to_string().repeat(32).into();
        body
    };
    desk.stage("sync-1", &keyed('a')).await;
    let buy = text(&desk.bought_once("sync-1").await["media_buy_id"]);
    let rerun = desk.put("sync-1", &keyed('b')).await.problem(409, "drift");
    assert!(rerun.to_string().contains(&buy), "{rerun}");

    let replanned = desk.put("again", &keyed('c')).await.problem(409, "natural_key_held");
    let other_order = with(keyed('a'), json!({"natural_key": "other"}));
    let same_key = desk.put("other", &other_order).await.problem(409, "idempotency_key_taken");
    for problem in [rerun, replanned, same_key] {
        let words = text(&problem["detail"]).to_lowercase();
        for advice in [
            "new id",
            "another id",
            "different id",
            "new key",
            "another key",
            "`after`",
            "--after",
            "leave it out",
        ] {
            assert!(!words.contains(advice), "{words}");
        }
    }
    assert_eq!(desk.world.sandbox.total_purchases(), 1);
}
