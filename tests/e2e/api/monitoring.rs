//! Health, readiness and metrics, also while the database is away.

use std::time::Duration;

use adcp_ledger_core::{EventTable, Ledger, State, Tenants};
use adcp_ledger_sandbox::Proxy;
use reqwest::Method;

use crate::support::{
    Setup, World,
    api::{Answer, Api, order, send},
    eventually, postgres,
};

async fn fetch(api: &Api, path: &str) -> Answer {
    send(api.anonymous(Method::GET, path)).await
}

fn sample(metrics: &str, series: &str) -> Option<f64> {
    metrics.lines().find_map(|line| {
        line.strip_prefix("adcp_ledger_")?.strip_prefix(series)?.strip_prefix(' ')?.parse().ok()
    })
}

#[tokio::test]
async fn a_scrape_shows_queues_disputes_and_dead_letters_and_no_tenant_or_order() {
    let world = Setup::default().without_worker().start().await;
    let api = Api::serve(&world, world.ledger.clone()).await;
    for id in ["manual-1", "manual-2", "reject-1", "double_book-1"] {
        world.buy(id).await;
    }
    api.put("rival", "manual-3?wait=0.1", &order("manual-3")).await.expect(201);
    world.until("double_book-1", |it| it.disputed).await;
    eventually("the third task", async || {
        (world.sql("select count(*) from @.states where state = 'submitted'").await == "3").then_some(())
    })
    .await;
    let aging = "update @.outbox set due_at = null where subject = 'reject-1';
                 update @.outbox set created_at = now() - interval '1 hour';
                 update @.open_operations set due_at = now() - interval '10 minutes' where state = 'submitted';
                 update @.seller_keys set moved_from = 'https://old.example/jwks.json'";
    world.sql(aging).await;

    let metrics = fetch(&api, "/metrics").await.text;
    let expected = [
        ("database_up", 1.0..2.0),
        (r#"open_operations{seller="news",state="submitted"}"#, 3.0..4.0),
        (r#"oldest_open_operation_age_seconds{seller="news",state="submitted"}"#, 0.0..600.0),
        (r#"overdue_seconds{seller="news"}"#, 600.0..1200.0),
        (r#"open_disputes{seller="news"}"#, 1.0..2.0),
        (r#"key_location_change_age_seconds{seller="news"}"#, 0.0..600.0),
        ("dead_events", 1.0..2.0),
        ("waiting_events", 2.0..3.0),
        ("oldest_waiting_event_age_seconds", 3600.0..4200.0),
        (r#"seller_call_seconds_count{seller="news",call="write"}"#, 5.0..6.0),
    ];
    for (series, range) in expected {
        assert!(
            sample(&metrics, series).is_some_and(|value| range.contains(&value)),
            "{series} in\n{metrics}"
        );
    }
    assert!(metrics.ends_with("# EOF\n"));
    assert!(!["acme", "globex", "manual", "reject-1", "old.example"].iter().any(|it| metrics.contains(it)));

    let theirs = world.ledger.queries().overview(&Tenants::one("globex")).await.unwrap();
    assert_eq!((theirs.queues[0].count, theirs.sellers[0].disputed, theirs.outbox.dead), (1, 0, 0));
    assert!(theirs.hours.is_empty() && theirs.key_moves.is_empty() && theirs.outbox.oldest.is_none());
    let ours = world.ledger.queries().overview(&Tenants::one("acme")).await.unwrap();
    assert_eq!((ours.sellers[0].completed, ours.sellers[0].without_effect), (1, 1));
    assert_eq!(ours.hours.iter().map(|hour| hour.completed + hour.without_effect).sum::<u64>(), 2);
}

#[tokio::test]
async fn each_acknowledged_or_refused_event_is_counted_once() {
    let world = Setup::default().without_worker().start().await;
    let (api, ledger) = (Api::serve(&world, world.ledger.clone()).await, &world.ledger);
    for id in ["sync-1", "sync-2", "sync-3", "sync-4"] {
        world.buy(id).await;
    }
    let claim = ledger.claim_events("acme", 10, Duration::ZERO).await.unwrap();
    let (lease, table) = (claim.lease, EventTable::new(None).unwrap());
    ledger.refuse_events("acme", lease, &[(claim.events[0].seq, "no".into())], 1).await.unwrap();
    for _ in 0..2 {
        ledger.events().ack_into("acme", lease, &claim.events[1..3], &table).await.unwrap();
        ledger.ack_events("acme", lease).await.unwrap();
    }

    let metrics = fetch(&api, "/metrics").await.text;
    assert_eq!(sample(&metrics, "acknowledged_events_total"), Some(3.0));
    assert_eq!(sample(&metrics, "refused_events_total"), Some(1.0));
}

#[tokio::test]
async fn with_the_database_down_the_api_answers_503_and_then_recovers_by_itself() {
    let world = World::start().await;
    let proxy = Proxy::start(([127, 0, 0, 1], postgres().port()).into()).await.unwrap();
    let mut options = world.options.clone();
    options.database_url = postgres().url_via(&proxy.address().to_string());
    let api = Api::serve(&world, Ledger::new(options, world.directory.clone()).unwrap()).await;
    fetch(&api, "/readyz").await.expect(200);

    proxy.cut().await;
    let body = order("sync-1");
    for answer in [
        api.put("buyer", "sync-1", &body).await,
        api.get("buyer", "/v1/operations").await,
        fetch(&api, "/readyz").await,
    ] {
        assert_eq!(answer.headers["retry-after"], "1");
        assert!(!answer.text.contains("127.0.0.1"));
        answer.problem(503, "unavailable");
    }
    fetch(&api, "/healthz").await.expect(200);
    let metrics = fetch(&api, "/metrics").await.text;
    assert_eq!((sample(&metrics, "database_up"), sample(&metrics, "commits_total")), (Some(0.0), Some(0.0)));
    assert_eq!(sample(&metrics, "dead_events"), None);

    proxy.resume().await.unwrap();
    eventually("the put", async || (api.put("buyer", "sync-1", &body).await.status == 201).then_some(()))
        .await;
    world.ends("sync-1", State::Completed, 1).await;
    eventually("the gauges", async || sample(&fetch(&api, "/metrics").await.text, "dead_events")).await;
}

#[tokio::test]
async fn a_process_without_the_api_serves_only_monitoring_and_is_not_ready_before_a_migration() {
    let world = World::start().await;
    let mut options = world.options.clone();
    options.schema = crate::support::new_schema();
    let ledger = Ledger::new(options, world.directory.clone()).unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let api =
        Api { origin: format!("http://{}", listener.local_addr().unwrap()), ..Api::start(&world).await };
    let router = adcp_ledger_api::monitoring_router(ledger.clone());
    tokio::spawn(adcp_ledger_api::serve(listener, router, world.shutdown.clone()));
    fetch(&api, "/readyz").await.problem(503, "not_migrated");
    ledger.migrate().await.unwrap();
    fetch(&api, "/readyz").await.expect(200);
    assert_eq!(sample(&fetch(&api, "/metrics").await.text, "database_up"), Some(1.0));
    api.get("buyer", "/v1/operations").await.problem(404, "no_such_route");
}
