//! The database goes away: in the middle of a commit, for a while, or for good.

use std::time::Duration;

use adcp_ledger_core::{Error, Source, State};
use adcp_ledger_sandbox::{Outcome, Postgres, Proxy, Seller, SellerOptions};
use serde_json::json;

use crate::support::{
    SELLER, Setup, TENANT, World, door, eventually,
    pooler::Door,
    postgres,
    process::{Api, Deployment, seller_entry},
    until,
};

/// The text by which a proxy knows a decision's commit.
const WRITE: &str = ".write(";

/// A world in which nothing commits unless the test asks.
fn quiet(database_url: String) -> Setup {
    let setup = Setup::default().without_worker().slow_polls();
    setup.options(|options| (options.database_url, options.lease) = (database_url, Duration::from_secs(600)))
}

async fn behind_proxy(edit: fn(Setup) -> Setup) -> (World, Proxy) {
    let proxy = Proxy::start(door().address).await.unwrap();
    (edit(quiet(postgres().url_via(&proxy.address().to_string()))).start().await, proxy)
}

/// Repeats a call for as long as the database is said to be unavailable.
async fn patiently<T>(call: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    eventually("the database", async || {
        Some(call().await).filter(|it| !matches!(it, Err(Error::Unavailable(_))))
    })
    .await
}

#[tokio::test]
async fn a_staging_whose_acknowledgement_is_lost_is_stored_once() {
    let (world, proxy) = behind_proxy(|it| it).await;
    proxy.drop_reply_to(WRITE);
    assert!(world.ledger.stage(&world.buyer, "sync-1", world.order("sync-1")).await.unwrap().created);
    assert_eq!(
        (proxy.dropped_replies(), &*world.sql("select sum(cardinality(history)) from @.states").await),
        (1, "1")
    );
    world.buy("sync-1").await;
    world.ends("sync-1", State::Completed, 1).await;

    // The seller is known by now, so this staging also records the attempt.
    proxy.drop_reply_to(WRITE);
    world.ledger.submit(&world.buyer, "sync-2", world.order("sync-2"), Duration::ZERO).await.unwrap();
    assert_eq!((world.ends("sync-2", State::Completed, 1).await.attempts, proxy.dropped_replies()), (1, 2));
}

#[tokio::test]
async fn an_attempt_whose_acknowledgement_is_lost_is_sent_once() {
    let (world, proxy) = behind_proxy(|it| it).await;
    world.ledger.stage(&world.buyer, "sync-1", world.order("sync-1")).await.unwrap();
    proxy.drop_reply_to(WRITE);
    world.ledger.dispatch(&world.buyer, "sync-1", None).await.unwrap();
    assert_eq!(world.ends("sync-1", State::Completed, 1).await.attempts, 1);
    assert_eq!((proxy.dropped_replies(), world.sandbox.totals().writes), (1, 1));
}

#[tokio::test]
async fn a_reply_whose_acknowledgement_is_lost_settles_once() {
    let (world, proxy) = behind_proxy(|it| it).await;
    world.sandbox.hold_replies();
    let (settled, ()) = tokio::join!(world.buy("sync-1"), async {
        until("the purchase", || world.sandbox.purchases("sync-1") == 1).await;
        proxy.drop_reply_to(WRITE);
        world.sandbox.release_replies();
    });
    assert_eq!((settled.source, proxy.dropped_replies()), (Some(Source::Direct), 1));
    assert!(!world.ends("sync-1", State::Completed, 1).await.disputed);
}

#[tokio::test]
async fn a_callback_whose_acknowledgement_is_lost_gets_503_and_its_retry_200() {
    let (world, proxy) = behind_proxy(|it| it).await;
    world.buy("manual-1").await;
    proxy.drop_reply_to(WRITE);
    world.sandbox.finish("manual-1", Outcome::Completed).unwrap();
    assert_eq!(world.callback_statuses("manual-1", 2).await, [503, 200]);
    assert!(!world.ends("manual-1", State::Completed, 1).await.disputed);
}

#[tokio::test]
async fn a_resume_whose_acknowledgement_is_lost_is_sent_once() {
    let (world, proxy) = behind_proxy(Setup::a2a).await;
    world.buy("pause-1").await;
    let token = world.ledger.pause(&world.buyer, "pause-1", None).await.unwrap().token;
    let resume = async || world.ledger.resume(&world.buyer, "pause-1", &token, json!({"name": "Yes"})).await;
    proxy.drop_reply_to(WRITE);
    assert!(matches!(resume().await, Err(Error::Unavailable(_))));
    assert!(matches!(resume().await, Err(Error::Conflict { .. })));

    // The commit that begins the resume loses its acknowledgement too.
    proxy.drop_reply_to(WRITE);
    world.start_worker();
    world.ends("pause-1", State::Completed, 1).await;
    assert_eq!((proxy.dropped_replies(), world.sandbox.totals().resumes), (2, 1));
}

#[tokio::test]
async fn an_ack_whose_acknowledgement_is_lost_can_be_repeated() {
    let (world, proxy) = behind_proxy(|it| it).await;
    world.buy("sync-1").await;
    let claim = world.ledger.claim_events(TENANT, 10, Duration::ZERO).await.unwrap();
    world.buy("sync-2").await;
    proxy.drop_reply_to(".ack_events(");
    assert!(matches!(world.ledger.ack_events(TENANT, claim.lease).await, Err(Error::Unavailable(_))));
    assert_eq!(world.ledger.ack_events(TENANT, claim.lease).await.unwrap(), 0);
    assert_eq!(world.sql("select subject from @.outbox").await, "sync-2");
}

#[tokio::test]
async fn the_api_and_the_receiver_answer_503_while_the_database_is_down_and_recover_by_themselves() {
    let server = Postgres::builder().tcp().start().await.unwrap();
    let (door, seller) = (Door::to(&server), Seller::start(SellerOptions::default()).await.unwrap());
    let mut deployment = Deployment::blank();
    deployment.database_url.clone_from(&door.url);
    deployment.rest =
        seller_entry(SELLER, &seller.mcp_url(), "mcp", &seller.token()) + "poll_interval = \"1h\"\n";
    deployment.save();
    deployment.run(&["migrate"]).await.succeeds();
    let process = deployment.serve("api,receiver,worker").await;
    let (api, receiver) = (process.api().await, Api::new(process.url("receiver").await));
    let shows = async |order: &str, state: &str| {
        let path = format!("/v1/operations/{order}");
        eventually(state, async || (api.get(&path).await.1["state"] == state).then_some(())).await;
    };
    api.buy("manual-1", 0).await;
    shows("manual-1", "submitted").await;
    seller.finish_silently("manual-1", Outcome::Completed).unwrap();
    let callback = seller.callback("manual-1").unwrap();

    server.crash().await.unwrap();
    let (put, get, ready, receiving, delivered) = tokio::join!(
        api.buy("sync-1", 0),
        api.get("/v1/operations/manual-1"),
        api.get("/readyz"),
        receiver.get("/readyz"),
        seller.send(&callback)
    );
    assert_eq!([put.0, get.0, ready.0, receiving.0, delivered.unwrap()], [503; 5]);
    assert_eq!((api.get("/healthz").await.0, receiver.get("/healthz").await.0), (200, 200));
    assert_eq!((&put.1["code"], seller.purchases("sync-1")), (&json!("unavailable"), 0));

    server.restart().await.unwrap();
    eventually("the receiver", async || (seller.send(&callback).await.unwrap() == 200).then_some(())).await;
    // Only a worker resends, so this one shows that it has recovered too.
    eventually("the API", async || (api.buy("lost_reply-1", 0).await.0 < 300).then_some(())).await;
    for order in ["manual-1", "lost_reply-1"] {
        shows(order, "completed").await;
        assert_eq!(seller.purchases(order), 1);
    }
}

#[tokio::test]
async fn what_is_acknowledged_survives_a_crash_of_a_server_that_commits_asynchronously() {
    let lax =
        Postgres::builder().tcp().setting("synchronous_commit", "off").setting("wal_writer_delay", "10s");
    let server = lax.start().await.unwrap();
    let door = Door::to(&server);
    let world = quiet(door.url.clone()).a2a().start().await;
    let World { ledger, buyer, .. } = &world;
    let after_crash = async |id: &str| {
        server.crash().await.unwrap();
        server.restart().await.unwrap();
        patiently(async || ledger.get(buyer, id).await).await.unwrap()
    };
    ledger.stage(buyer, "manual-1", world.order("manual-1")).await.unwrap();
    assert!(after_crash("manual-1").await.is(State::Staged));

    for order in ["manual-1", "pause-1"] {
        world.buy(order).await;
    }
    world.sandbox.finish("manual-1", Outcome::Completed).unwrap();
    until("the callback", || {
        world.sandbox.order("manual-1").unwrap().webhooks.iter().any(|it| it.status == Some(200))
    })
    .await;
    assert!(after_crash("manual-1").await.is(State::Completed));

    let token = ledger.pause(buyer, "pause-1", None).await.unwrap().token;
    ledger.resume(buyer, "pause-1", &token, json!({})).await.unwrap();
    assert!(!after_crash("pause-1").await.pause.unwrap().resumable);

    assert_eq!(world.all_events().await.len(), 2);
    after_crash("pause-1").await;
    assert_eq!(
        server.sql(&format!("select count(*) from {}.outbox", world.options.schema)).await.unwrap(),
        "0"
    );
}

#[tokio::test]
async fn a_repeated_staging_is_not_acknowledged_before_the_standby_has_it() {
    let primary = Postgres::builder().tcp().start().await.unwrap();
    let standby = primary.standby().await.unwrap();
    let world = quiet(primary.url()).start().await;
    let stage = async || world.fresh().stage(&world.buyer, "sync-1", world.order("sync-1")).await;
    let waits_for_the_standby = async || {
        let waiting =
            "select 1 from pg_stat_activity where wait_event = 'SyncRep' and query like '%.write(%'";
        eventually("the wait", async || (!primary.sql(waiting).await.unwrap().is_empty()).then_some(()))
            .await;
    };
    // The first write records the ledger key, in a commit of its own.
    world.buy("sync-0").await;
    standby.stop().await.unwrap();
    // A restart shows everyone the commits that were still waiting for the standby.
    for _ in 0..2 {
        tokio::select! {
            staged = stage() => assert!(staged.is_err(), "it was acknowledged, and a failover would lose it"),
            () = waits_for_the_standby() => {}
        }
        primary.crash().await.unwrap();
        primary.restart().await.unwrap();
    }
    primary.sql("alter system reset synchronous_standby_names").await.unwrap();
    primary.restart().await.unwrap();
    assert!(!patiently(stage).await.unwrap().created);
}

#[tokio::test]
async fn a_host_that_accepts_connections_and_says_nothing_is_passed_over_for_the_next() {
    let frozen = Proxy::start(door().address).await.unwrap();
    frozen.stall();
    let url = postgres().url_via(&format!("{},{}", frozen.address(), door().address)) + "?connect_timeout=1";
    let world = quiet(url).start().await;
    world.buy("sync-1").await;
    world.ends("sync-1", State::Completed, 1).await;
}

#[tokio::test]
async fn a_resume_that_is_begun_just_as_the_database_goes_away_is_sent_when_it_is_back() {
    let (world, proxy) = behind_proxy(|it| it.a2a().options(|options| options.pool_size = 1)).await;
    let World { ledger, buyer, .. } = &world;
    world.buy("pause-1").await;
    let token = ledger.pause(buyer, "pause-1", None).await.unwrap().token;
    ledger.resume(buyer, "pause-1", &token, json!({})).await.unwrap();
    let due = ledger.work().claim_due(1, 1, &[]).await.unwrap();
    proxy.remove_target(door().address);
    proxy.drop_reply_to(WRITE);
    let work = ledger.work();
    let (advanced, ()) = tokio::join!(work.advance(&due[0], ()), async {
        until("the commit", || proxy.dropped_replies() == 1).await;
        assert!(ledger.ready().await.is_err());
        proxy.add_target(door().address);
    });
    advanced.unwrap();
    world.ends("pause-1", State::Completed, 1).await;
    assert_eq!(world.sandbox.totals().resumes, 1);
}

#[tokio::test]
async fn a_statement_that_its_caller_gave_up_on_stops_at_the_server() {
    let world = quiet(postgres().url()).start().await;
    world.buy("sync-1").await;
    world.sql("alter table @.history rename to kept; create view @.history as select kept.* from pg_sleep(600) left join @.kept on true").await;
    let running =
        "select count(*) from pg_stat_activity where wait_event = 'PgSleep' and query like '%SCHEMA%'";
    let running = running.replace("SCHEMA", &world.options.schema);
    let reaches = async |count| {
        eventually("the statement", async || (world.sql(&running).await == count).then_some(())).await
    };
    tokio::select! {
        history = world.ledger.queries().history(&world.buyer, "sync-1") => panic!("it ended: {history:?}"),
        () = reaches("1") => {}
    }
    reaches("0").await;
}
