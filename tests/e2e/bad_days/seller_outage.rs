//! A seller that is down, overloaded or hanging.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use adcp_ledger_core::{Caller, NewOperation, Role, State, Tenants};
use adcp_ledger_sandbox as sandbox;
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;

use crate::{
    cli::start,
    support::{PATIENCE, SELLER, Setup, World, eventually, until, world::principals},
};

async fn submit(world: &World, caller: &Caller, order: &str) {
    world.ledger.submit(caller, order, world.order(order), Duration::ZERO).await.unwrap();
}

#[tokio::test]
async fn an_outage_puts_in_doubt_only_the_calls_in_flight() {
    const CONCURRENCY: usize = 4;
    let send_once = Setup::default().without_worker().seller(|seller| {
        (seller.resend_window, seller.concurrency) = (Some(Duration::ZERO), CONCURRENCY);
    });
    let world = send_once.start().await;
    world.buy("sync-0").await;
    world.sandbox.start_outage(503, None).unwrap();
    let orders: Vec<_> = (1..=60).map(|n| format!("sync-{n}")).collect();
    join_all(orders.iter().map(|order| world.buy(order))).await;
    let operations = join_all(orders.iter().map(|order| world.get(order))).await;
    let (unsent, in_doubt): (Vec<_>, Vec<_>) = operations.iter().partition(|it| it.is(State::Staged));
    assert!((1..=CONCURRENCY).contains(&in_doubt.len()), "{} are in doubt", in_doubt.len());
    assert!(unsent.iter().all(|it| it.attempts == 0));

    let elsewhere = world.fresh();
    let outages = async |tenants| elsewhere.queries().overview(&tenants).await.unwrap().outages;
    let outage = eventually("the outage to show", async || outages(Tenants::one("acme")).await.pop()).await;
    assert!(outage.is_down && outage.seller == SELLER && outage.last_error.unwrap().contains("503"));
    world.directory.replace(principals(), vec![(Tenants::one("acme"), world.seller.clone())]).unwrap();
    assert!(outages(Tenants::one("globex")).await.is_empty());

    world.sandbox.end_outage();
    tokio::spawn(adcp_ledger_worker::Worker::new(world.ledger.clone()).run(world.shutdown.clone()));
    for operation in unsent {
        world.ends(&operation.id, State::Completed, 1).await;
    }
    eventually("the outage to end", async || outages(Tenants::All).await.is_empty().then_some(())).await;
}

#[tokio::test]
async fn a_seller_that_is_down_or_refusing_shows_in_doctor_and_the_metrics() {
    for (status, state, words) in [(503, "down", "is down"), (429, "slowed", "is slowed")] {
        let (seller, deployment) = start("").await;
        let serve = deployment.serve("api,worker").await;
        let api = serve.api().await;
        assert_eq!(api.buy("sync-0", 30).await.1["state"], "completed");
        seller.start_outage(status, None).unwrap();
        api.buy("sync-1", 0).await;
        api.buy("sync-2", 0).await;
        let gauge = format!("adcp_ledger_seller_outage{{seller=\"{SELLER}\",state=\"{state}\"}} 1");
        eventually(&gauge, async || {
            let (_, metrics) = api.call(Method::GET, "/metrics", None).await.unwrap();
            metrics.as_str().unwrap().contains(&gauge).then_some(())
        })
        .await;
        deployment.run(&["doctor", "--quick"]).await.says(&format!("{SELLER} {words}"));
    }
}

#[tokio::test]
async fn tenants_that_share_a_seller_share_its_rate() {
    let world = Setup::default().without_worker().seller(|seller| seller.rate = Some(20.0)).start().await;
    let started = Instant::now();
    for n in 0..21 {
        submit(&world, &Caller::new("admin", format!("tenant-{}", n % 3), Role::Buyer), &format!("sync-{n}"))
            .await;
    }
    until("every purchase", || world.sandbox.total_purchases() == 21).await;
    assert!(started.elapsed() >= Duration::from_millis(950), "{:?}", started.elapsed());
}

#[tokio::test]
async fn a_stop_waits_for_neither_an_outage_nor_the_rate() {
    let world = Setup::default().without_worker().start().await;
    let stop = async |id: &str, buy: &str| {
        let account = &sandbox::samples::buy("")["account"];
        let request = json!({"account": account, "media_buy_id": buy, "revision": 1, "paused": true});
        let mut stop = NewOperation::new(SELLER, id, request);
        stop.tool = Some("control_media_buy".into());
        tokio::time::timeout(PATIENCE, world.send(id, stop)).await.unwrap()
    };
    let first = world.buy("sync-0").await.media_buy_id.unwrap();
    world.sandbox.start_outage(503, None).unwrap();
    world.buy("sync-1").await;
    assert_eq!([world.buy("sync-2").await.attempts, stop("in-an-outage", &first).await.attempts], [0, 1]);

    world.sandbox.end_outage();
    let bought = async || world.ledger.dispatch(&world.buyer, "sync-2", None).await.unwrap().media_buy_id;
    let second = eventually("the seller's return", bought).await;
    world.reconfigure(|seller| seller.rate = Some(0.001));
    // This takes the only turn in a thousand seconds.
    world.buy("sync-3").await;
    assert!(stop("over-the-rate", &second).await.is(State::Completed));
}

#[tokio::test]
async fn a_hanging_seller_of_many_tenants_takes_half_of_the_calls_and_others_still_buy() {
    const CALLS: usize = 16;
    let world = Setup::default().without_worker().options(|options| options.max_calls = CALLS).start().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut hanging = world.seller.clone();
    hanging.endpoint.url = format!("http://{}/mcp", listener.local_addr().unwrap()).parse().unwrap();
    let sockets = Arc::new(AtomicUsize::new(0));
    let (count, shutdown) = (sockets.clone(), world.shutdown.clone());
    tokio::spawn(async move {
        let mut open = Vec::new();
        while let Some(socket) = shutdown.run_until_cancelled(listener.accept()).await {
            open.push(socket);
            count.fetch_add(1, SeqCst);
        }
    });
    let sellers = vec![(Tenants::All, hanging), (Tenants::one("acme"), world.seller.clone())];
    world.directory.replace(principals(), sellers).unwrap();
    for n in 0..2 * CALLS {
        submit(&world, &Caller::new("admin", format!("tenant-{n}"), Role::Buyer), "sync-0").await;
    }
    until("the hanging calls", || sockets.load(SeqCst) >= CALLS / 2).await;
    for order in ["sync-1", "sync-2"] {
        assert!(world.buy(order).await.is(State::Completed));
    }
    assert_eq!(sockets.load(SeqCst), CALLS / 2);
}
