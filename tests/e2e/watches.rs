//! The delivery watch: a bought media buy is followed until its totals are final.

use std::time::Duration;

use adcp_ledger_core::{Caller, MediaBuy, Role, Tenants, protocol::net::http_client};
use axum::{Json, Router, http::HeaderMap, response::IntoResponse};
use serde_json::{Value, json};

use crate::{
    events::quiet_world,
    support::{SELLER, Setup, TENANT, World, eventually, world::principals},
};

pub async fn bought(world: &World, order: &str) -> String {
    world.buy(order).await.media_buy_id.unwrap()
}

pub async fn media_buy(world: &World, id: &str) -> MediaBuy {
    world.ledger.media_buy(&world.buyer, SELLER, id).await.unwrap()
}

pub async fn shows(world: &World, id: &str, holds: impl Fn(&MediaBuy) -> bool) -> MediaBuy {
    eventually("the watch", async || Some(media_buy(world, id).await).filter(&holds)).await
}

/// Each change as `[previous, new]`, in the order of `sequence`.
async fn changes(world: &World, id: &str) -> Value {
    let mut events = world.events(id, "adcp.media_buy.changed").await;
    events.sort_by_key(|event| event["sequence"].to_string());
    events.iter().map(|event| json!([event["data"]["previous_status"], event["data"]["status"]])).collect()
}

/// One round for every watch, as a worker would make it. Returns the sizes of the batches.
pub async fn round(world: &World) -> Vec<usize> {
    world.sql("update @.media_buys set due_at = now() where due_at is not null").await;
    let mut sizes = Vec::new();
    for batch in world.ledger.work().due_watches(TENANT, SELLER).await.unwrap() {
        world.ledger.work().check_watches(&batch).await.unwrap();
        sizes.push(batch.size());
    }
    sizes.sort_unstable();
    sizes
}

fn reads(world: &World) -> (usize, usize) {
    (world.sandbox.totals().readback_pages, world.sandbox.totals().delivery_reads)
}

#[tokio::test]
async fn a_buy_is_followed_to_its_final_totals_with_one_event_for_each_change() {
    for setup in [Setup::default(), Setup::default().a2a()] {
        let world = setup.start().await;
        world.start_worker();
        let id = bought(&world, "sync-1").await;
        world.sandbox.set_status(&id, "active").unwrap();
        world.sandbox.set_delivery(&id, 12.5, 1000).unwrap();
        let live =
            shows(&world, &id, |buy| buy.spend == Some(12.5) && buy.status.as_deref() == Some("active"))
                .await;
        assert_eq!(
            (live.impressions, live.currency.as_deref(), live.ended),
            (Some(1000), Some("USD"), false)
        );

        world.sandbox.set_delivery(&id, 40.0, 3200).unwrap();
        shows(&world, &id, |buy| buy.spend == Some(40.0)).await;
        world.sandbox.set_status(&id, "completed").unwrap();
        let last = shows(&world, &id, |buy| buy.ended).await;
        assert_eq!((&*last.operation_id, last.impressions, last.next_due_at), ("sync-1", Some(3200), None));
        assert_eq!(
            changes(&world, &id).await,
            json!([["pending_creatives", "active"], ["active", "completed"]])
        );
        assert!(round(&world).await.is_empty());
    }
}

#[tokio::test]
async fn one_call_of_each_tool_serves_a_hundred_buys_of_one_account() {
    let world = quiet_world().await;
    let buy = async |n: usize| {
        let (order, account) = (format!("sync-{n}"), if n < 103 { "acct-1" } else { "acct-2" });
        let mut new = world.order(&order);
        new.request["account"]["account_id"] = account.into();
        world.send(&order, new).await
    };
    futures_util::future::join_all((0..105).map(buy)).await;
    assert_eq!((round(&world).await, reads(&world)), (vec![2, 3, 100], (3, 3)));
    assert_eq!(world.sql("select count(checked_at) from @.media_buys").await, "105");
}

#[tokio::test]
async fn a_seller_with_small_pages_is_read_to_the_end() {
    let world = Setup::default().slow_polls().without_worker().sandbox(|it| it.page_size = 2).start().await;
    for n in 0..5 {
        world.sandbox.set_status(&bought(&world, &format!("sync-{n}")).await, "paused").unwrap();
    }
    round(&world).await;
    assert_eq!(
        (reads(&world), &*world.sql("select distinct status from @.media_buys").await),
        ((3, 1), "paused")
    );
}

#[tokio::test]
async fn a_seller_that_lacks_a_tool_is_followed_with_the_other() {
    let both = ["get_media_buys", "get_media_buy_delivery"];
    for (lacks, ended, spend) in
        [(&both[..1], true, Some(7.0)), (&both[1..], true, None), (&both[..], false, None)]
    {
        let setup = Setup::default().slow_polls().without_worker();
        let world = setup
            .sandbox(|it| it.disabled_tools = lacks.iter().map(|&tool| tool.into()).collect())
            .start()
            .await;
        let id = bought(&world, "sync-1").await;
        world.sandbox.set_delivery(&id, 7.0, 70).unwrap();
        world.sandbox.set_status(&id, "canceled").unwrap();
        round(&world).await;
        let buy = media_buy(&world, &id).await;
        assert_eq!((buy.ended, buy.spend, buy.last_error), (ended, spend, None), "{lacks:?}");
        assert_eq!(buy.status.as_deref() == Some("canceled"), ended);
    }
}

#[tokio::test]
async fn a_seller_is_not_asked_without_authorization_or_while_its_account_is_held_back() {
    let world = quiet_world().await;
    let id = bought(&world, "sync-1").await;
    world.reconfigure(|seller| seller.accounts = Some(vec!["acct-2".into()]));
    round(&world).await;
    assert!(media_buy(&world, &id).await.last_error.unwrap().starts_with("not authorized"));

    world.reconfigure(|seller| seller.poll_interval = Duration::from_secs(1));
    world.buy("rate_limit-1").await;
    assert_eq!(
        world.sql("with h as (update @.backoffs set until = now() + '1h' returning 1) select * from h").await,
        "1"
    );
    round(&world).await;
    assert_eq!(world.sql("select due_at = until from @.media_buys, @.backoffs").await, "t");
    assert_eq!(reads(&world), (0, 0));

    world.sql("delete from @.backoffs").await;
    round(&world).await;
    assert_eq!((reads(&world), media_buy(&world, &id).await.last_error), ((1, 1), None));
}

#[tokio::test]
async fn a_seller_that_is_down_changes_nothing_and_is_asked_again() {
    let world = quiet_world().await;
    let id = bought(&world, "sync-1").await;
    world.sandbox.set_status(&id, "active").unwrap();
    world.sandbox.go_down().await;
    round(&world).await;
    let buy = media_buy(&world, &id).await;
    assert!(
        buy.checked_at.is_none()
            && buy.next_due_at.is_some()
            && buy.last_error.unwrap().contains("did not answer")
    );

    world.sandbox.come_back().await.unwrap();
    eventually("the seller", async || (round(&world).await, media_buy(&world, &id).await.checked_at).1).await;
    assert_eq!(changes(&world, &id).await, json!([["pending_creatives", "active"]]));
}

#[tokio::test]
async fn at_a_new_address_only_a_buy_with_its_marker_is_believed() {
    for has_marker in [true, false] {
        let world = Setup::default()
            .slow_polls()
            .without_worker()
            .sandbox(|it| it.readback_context = has_marker)
            .start()
            .await;
        let id = bought(&world, "sync-1").await;
        world.sandbox.set_status(&id, "canceled").unwrap();
        world.reconfigure(|seller| seller.endpoint.url.set_query(Some("moved")));
        round(&world).await;
        let buy = media_buy(&world, &id).await;
        assert_eq!((buy.ended, buy.last_error.is_none()), (has_marker, has_marker));
    }
}

#[tokio::test]
async fn a_worker_that_lost_its_claim_commits_nothing() {
    let world = quiet_world().await;
    let id = bought(&world, "sync-1").await;
    world.sandbox.set_status(&id, "active").unwrap();
    let proxy = adcp_ledger_sandbox::Proxy::start(world.sandbox.address()).await.unwrap();
    proxy.stall();
    world.reconfigure(|seller| seller.endpoint.url.set_port(Some(proxy.address().port())).unwrap());
    let overtake = async {
        let is_claimed = async || (world.sql("select version from @.media_buys").await == "1").then_some(());
        eventually("the first claim", is_claimed).await;
        // The holder renews its lease, so the second worker may need more than one try.
        let is_overtaken = async || {
            world.reconfigure(|_| {});
            (round(&world).await, media_buy(&world, &id).await.checked_at).1
        };
        eventually("the second round", is_overtaken).await;
        world.sandbox.set_status(&id, "paused").unwrap();
        proxy.resume().await.unwrap();
    };
    tokio::join!(round(&world), overtake);
    assert_eq!(reads(&world), (2, 2));
    assert_eq!(changes(&world, &id).await, json!([["pending_creatives", "active"]]));
}

/// Moves the seller behind a front that answers `get_media_buys` with whatever error `fault` finds in the request.
async fn fail_listings(
    world: &World,
    fault: impl Fn(&Value) -> Option<Value> + Clone + Send + Sync + 'static,
) {
    let url = world.sandbox.mcp_url();
    let front = move |headers: HeaderMap, Json(call): Json<Value>| async move {
        let is_listing = call["params"]["name"] == "get_media_buys";
        if let Some(error) = fault(&call["params"]["arguments"]).filter(|_| is_listing) {
            let result = json!({"isError": true, "content": [], "structuredContent": {"adcp_error": error}});
            return Json(json!({"jsonrpc": "2.0", "id": call["id"], "result": result})).into_response();
        }
        let mut request = http_client().post(url).json(&call);
        for (name, value) in headers.iter().filter(|(name, _)| !name.as_str().starts_with("content-")) {
            request = request.header(name, value);
        }
        let reply = request.send().await.unwrap();
        (reply.status(), reply.headers().clone(), reply.bytes().await.unwrap()).into_response()
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, Router::new().fallback(front)).into_future());
    world.reconfigure(|seller| seller.endpoint.url.set_port(Some(port)).unwrap());
}

#[tokio::test]
async fn a_buy_that_fails_its_whole_batch_hides_no_other() {
    let world = quiet_world().await;
    let forgotten = json!(bought(&world, "sync-0").await);
    for n in 1..6 {
        bought(&world, &format!("sync-{n}")).await;
    }
    let error = json!({"code": "MEDIA_BUY_NOT_FOUND", "message": "No such buy"});
    fail_listings(&world, move |query| {
        query["media_buy_ids"].as_array()?.contains(&forgotten).then(|| error.clone())
    })
    .await;
    round(&world).await;
    assert_eq!(world.sql("select count(checked_at) from @.media_buys").await, "5");
}

#[tokio::test]
async fn a_rate_limit_on_a_watch_holds_back_the_account() {
    let world = quiet_world().await;
    let id = bought(&world, "sync-1").await;
    fail_listings(&world, |_| {
        Some(json!({"code": "RATE_LIMITED", "message": "Slow down", "retry_after": 3000}))
    })
    .await;
    round(&world).await;
    assert!(media_buy(&world, &id).await.last_error.unwrap().contains("RATE_LIMITED"));
    assert_eq!(
        world.sql("select due_at >= until, until > now() + '45 minutes' from @.media_buys, @.backoffs").await,
        "t|t"
    );
    assert_eq!(reads(&world), (0, 0));
}

#[tokio::test]
async fn a_seller_that_hangs_delays_no_other_sellers_watches() {
    let world = Setup::default().without_worker().start().await;
    let proxy = adcp_ledger_sandbox::Proxy::start(world.sandbox.address()).await.unwrap();
    let mut slow = world.seller.clone();
    (slow.id, slow.endpoint.timeout) = ("a-slow-one".into(), Duration::from_secs(3600));
    slow.endpoint.url.set_port(Some(proxy.address().port())).unwrap();
    world
        .directory
        .replace(principals(), vec![(Tenants::All, slow), (Tenants::All, world.seller.clone())])
        .unwrap();
    for order in (0..8).map(|n| format!("sync-{n}")) {
        let mut new = world.order(&order);
        (new.seller, new.request["account"]["account_id"]) = ("a-slow-one".into(), order.clone().into());
        assert!(world.send(&order, new).await.settled);
    }
    proxy.stall();
    world.sql("update @.media_buys set due_at = now()").await;
    world.start_worker();
    let is_stuck = async || {
        (world.sql("select count(*) from @.media_buys where version > 0").await == "4").then_some(())
    };
    eventually("the slow seller's calls", is_stuck).await;
    let id = bought(&world, "sync-quick").await;
    shows(&world, &id, |buy| buy.checked_at.is_some()).await;
    assert_eq!(world.sql("select count(checked_at) from @.media_buys").await, "1");
}

#[tokio::test]
async fn media_buys_are_listed_newest_first_by_tenant_seller_and_status() {
    let world = quiet_world().await;
    let mut ids = Vec::new();
    for n in 0..5 {
        ids.push(bought(&world, &format!("sync-{n}")).await);
    }
    ids[1..3].iter().for_each(|id| world.sandbox.set_status(id, "active").unwrap());
    round(&world).await;
    world.sql(&format!("update @.media_buys set status = null where media_buy_id = '{}'", ids[3])).await;
    let list = async |tenants: Tenants, seller, status| {
        let (mut orders, mut cursor) = (String::new(), None);
        loop {
            let page = world.ledger.media_buys(&tenants, seller, status, cursor.as_deref(), 2).await.unwrap();
            orders.extend(page.items.iter().map(|buy| &buy.operation_id[5..]));
            cursor = page.next_cursor;
            if cursor.is_none() {
                return orders;
            }
        }
    };
    assert_eq!(list(Tenants::All, None, None).await, "43210");
    assert_eq!(list(Tenants::one(TENANT), Some(SELLER), Some("active")).await, "21");
    assert_eq!(list(Tenants::Named(vec!["aardvark".into(), "globex".into()]), None, None).await, "");
    assert_eq!(list(Tenants::All, Some("other"), None).await, "");
    assert_eq!(list(Tenants::All, None, Some("\0")).await, "");
    let bad_cursor = world.ledger.media_buys(&Tenants::All, None, None, Some("x"), 2).await;
    assert_eq!(bad_cursor.unwrap_err().code(), "invalid");
    let rival = Caller::new("rival", "globex", Role::Operator);
    assert_eq!(world.ledger.media_buy(&rival, SELLER, &ids[0]).await.unwrap_err().code(), "not_found");
}
