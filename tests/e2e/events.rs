//! Events: leases, sinks, dead letters and the isolation of tenants.

mod kills;
mod leases;
#[cfg(feature = "nats")]
mod nats;
mod notifications;
mod streams;

use std::{
    collections::HashSet,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use adcp_ledger_core::{Caller, OutboxFilter, OutboxItem, Role, Tenants};
use adcp_ledger_sandbox::Sink as Endpoint;
use adcp_ledger_worker::{Batch, CancellationToken, HttpSink, PostgresSink, Sink, SinkError, Worker};
use async_trait::async_trait;
use serde_json::{Value, json};

use crate::support::{Setup, TENANT, World, eventually, until};

const SECRET: &str = "whsec_dGhlIGZpcnN0IHNlY3JldCBvZiB0aGUgc2luaw==";

/// No worker runs, and no watch falls due, so the only events are settlements.
pub async fn quiet_world() -> World {
    Setup::default().slow_polls().without_worker().start().await
}

pub fn work(world: &World, configure: impl FnOnce(Worker) -> Worker) {
    tokio::spawn(configure(Worker::new(world.fresh())).run(world.shutdown.clone()));
}

/// Copies the outbox's events, which is quicker than buying as many.
pub fn copy_events(copies: usize) -> String {
    format!(
        "insert into @.outbox (created_at, due_at, tenant, id, type, subject, body)
         select now(), now(), tenant, id, type, subject, body from @.outbox, generate_series(1, {copies})"
    )
}

/// Accepts and counts everything.
#[derive(Clone, Default)]
pub struct Tally(pub Arc<Mutex<Vec<i64>>>);

#[async_trait]
impl Sink for Tally {
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
        self.0.lock().unwrap().extend(batch.events().iter().map(|event| event.seq));
        vec![Ok(()); batch.events().len()]
    }
}

fn http(endpoint: &Endpoint) -> HttpSink {
    HttpSink::new(endpoint.url().parse().unwrap(), vec![SECRET.into()]).unwrap()
}

async fn outbox(world: &World) -> Vec<OutboxItem> {
    world.ledger.events().list(&Tenants::All, &OutboxFilter::default(), 1000).await.unwrap()
}

async fn outbox_until(world: &World, holds: impl Fn(&[OutboxItem]) -> bool) -> Vec<OutboxItem> {
    eventually("the outbox", async || Some(outbox(world).await).filter(|items| holds(items))).await
}

async fn buy_for(world: &World, tenant: &str, order: &str) {
    let caller = Caller::new("admin", tenant, Role::Buyer);
    world.ledger.stage(&caller, order, world.order(order)).await.unwrap();
    assert!(world.ledger.dispatch(&caller, order, None).await.unwrap().settled);
}

#[tokio::test]
async fn case_23_an_event_refused_for_ever_backs_off_and_dies_while_the_others_flow() {
    let (world, endpoint) = (quiet_world().await, Endpoint::start().await.unwrap());
    let times = Arc::new(Mutex::new(Vec::new()));
    let refused_at = times.clone();
    endpoint.refuse(500, move |request| {
        let is_poison = request.json["subject"] == "sync-poison";
        refused_at.lock().unwrap().extend(is_poison.then(std::time::Instant::now));
        is_poison
    });
    for order in ["sync-1", "sync-poison", "sync-2"] {
        world.buy(order).await;
    }
    work(&world, |worker| worker.sink(Tenants::one(TENANT), http(&endpoint)).max_event_attempts(3));
    world.buy("sync-3").await;

    let dead = outbox_until(&world, |items| matches!(items, [item] if item.dead)).await.remove(0);
    assert_eq!((&*dead.id, dead.attempts, endpoint.count()), ("acme/sync-poison", 3, 3));
    assert!(dead.last_error.unwrap().contains("HTTP 500"));
    let waits: Vec<_> =
        times.lock().unwrap().windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect();
    assert!(matches!(waits[..], [(900..), (1800..)]), "{waits:?}");
    assert_eq!(
        world
            .ledger
            .events()
            .list(
                &Tenants::one(TENANT),
                &OutboxFilter { dead: Some(true), after_seq: None, stream: None },
                10
            )
            .await
            .unwrap()
            .len(),
        1
    );

    endpoint.resume();
    let rival = Caller::new("rival", "globex", Role::Operator);
    assert_eq!(world.ledger.events().retry(&world.buyer, None, None).await.unwrap_err().code(), "forbidden");
    assert_eq!(world.ledger.events().retry(&rival, None, Some(&dead.id)).await.unwrap(), 0);
    assert_eq!(world.ledger.events().retry(&world.operator, None, None).await.unwrap(), 1);
    endpoint.wait_for(|request| request.json["id"] == dead.id).await;
    outbox_until(&world, <[_]>::is_empty).await;
}

/// Never answers for the tenant `globex`, or about a subject that ends in `stuck`.
#[derive(Clone, Default)]
struct Stalling(Arc<Mutex<Vec<String>>>);

#[async_trait]
impl Sink for Stalling {
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
        self.0.lock().unwrap().extend(batch.events().iter().map(|event| event.id.clone()));
        let flowing =
            batch.events().iter().filter(|event| batch.tenant() != "globex" && !event.id.ends_with("stuck"));
        if flowing.inspect(|event| batch.accept(event)).count() < batch.events().len() {
            std::future::pending::<()>().await;
        }
        vec![Ok(()); batch.events().len()]
    }
}

#[tokio::test]
async fn one_tenants_dead_sink_delays_no_other_even_when_they_share_it() {
    let (world, sink) = (quiet_world().await, Stalling::default());
    buy_for(&world, "globex", "sync-0").await;
    world.sql(&copy_events(5000)).await;
    work(&world, |worker| worker.sink(Tenants::All, sink.clone()));
    until("the dead sink to fill its lane", || sink.0.lock().unwrap().len() > 1500).await;

    world.buy("sync-1").await;
    let ours = async || {
        world.ledger.events().list(&Tenants::one(TENANT), &OutboxFilter::default(), 1).await.unwrap()
    };
    eventually("the other tenant's event", async || ours().await.is_empty().then_some(())).await;
    let offered = sink.0.lock().unwrap();
    assert!(offered.contains(&"acme/sync-1".into()));
    assert!(offered.len() <= 2049, "a lane holds a bounded number of events, not {}", offered.len());
}

#[tokio::test]
async fn a_stalled_event_keeps_its_lease_and_holds_up_neither_its_batch_nor_later_events() {
    let setup = Setup::default().slow_polls().without_worker();
    let (world, sink) =
        (setup.options(|it| it.lease = Duration::from_secs(4)).start().await, Stalling::default());
    world.buy("sync-stuck").await;
    world.buy("sync-1").await;
    let stop = CancellationToken::new();
    let worker = tokio::spawn(Worker::new(world.fresh()).sink(Tenants::All, sink.clone()).run(stop.clone()));
    let first_lease = outbox_until(&world, |items| items.len() == 1).await[0].due_at.unwrap();
    world.buy("sync-2").await;
    let is_renewed = |item: &OutboxItem| item.due_at > Some(first_lease + world.options.lease);
    outbox_until(&world, |items| matches!(items, [item] if is_renewed(item))).await;
    assert_eq!(*sink.0.lock().unwrap(), ["acme/sync-stuck", "acme/sync-1", "acme/sync-2"]);

    stop.cancel();
    worker.await.unwrap();
    let given_back = world.ledger.claim_events(TENANT, 10, Duration::ZERO).await.unwrap();
    assert_eq!((&*given_back.events[0].id, given_back.events[0].attempts), ("acme/sync-stuck", 1));
}

#[tokio::test]
async fn each_tenant_gets_its_own_sink_and_one_with_none_is_left_for_pulling() {
    let (world, own, shared) = (quiet_world().await, Endpoint::start().await.unwrap(), Tally::default());
    let listed = Tenants::Named(vec![TENANT.into(), "globex".into()]);
    work(&world, |worker| worker.sink(listed, shared.clone()).sink(Tenants::one(TENANT), http(&own)));
    for tenant in ["aardvark", TENANT, "globex"] {
        buy_for(&world, tenant, "sync-1").await;
    }
    let left = outbox_until(&world, |items| items.len() == 1).await;
    assert_eq!((&*left[0].tenant, left[0].attempts), ("aardvark", 0));
    assert_eq!(
        (own.events()[0].json["id"].as_str(), shared.0.lock().unwrap().len()),
        (Some("acme/sync-1"), 1)
    );
}

#[tokio::test]
async fn two_workers_publish_a_backlog_once() {
    let setup = Setup::default().slow_polls().without_worker();
    let (world, sink) =
        (setup.options(|it| it.lease = Duration::from_secs(60)).start().await, Tally::default());
    world.buy("sync-1").await;
    world.sql(&copy_events(9999)).await;
    work(&world, |worker| worker.sink(Tenants::All, sink.clone()));
    work(&world, |worker| worker.sink(Tenants::All, sink.clone()));
    outbox_until(&world, <[_]>::is_empty).await;
    let seqs = sink.0.lock().unwrap();
    assert_eq!((seqs.len(), seqs.iter().collect::<HashSet<_>>().len()), (10_000, 10_000));
}

#[tokio::test]
async fn a_refusal_is_explained_without_the_sinks_url() {
    let (world, endpoint) = (quiet_world().await, Endpoint::start().await.unwrap());
    let proxy = adcp_ledger_sandbox::Proxy::start(world.sandbox.address()).await.unwrap();
    proxy.cut().await;
    let unreachable = format!("http://{}/?key=hunter2", proxy.address()).parse().unwrap();
    let unreachable = HttpSink::new(unreachable, vec![SECRET.into()]).unwrap();
    endpoint.refuse(307, |_| true);
    buy_for(&world, TENANT, "sync-1").await;
    buy_for(&world, "globex", "sync-2").await;
    work(&world, |it| {
        it.sink(Tenants::one(TENANT), unreachable).sink(Tenants::All, http(&endpoint)).max_event_attempts(1)
    });
    let dead = outbox_until(&world, |items| items.iter().all(|item| item.dead)).await;
    let error = |tenant| dead.iter().find(|item| item.tenant == tenant).unwrap().last_error.clone().unwrap();
    assert!(error(TENANT).contains("not reached") && !error(TENANT).contains("hunter2"), "{}", error(TENANT));
    assert!(error("globex").contains("HTTP 307"));
}

#[test]
fn a_sink_that_cannot_work_is_refused_when_it_is_made() {
    let http = |url: &str, secrets: &[&str]| {
        HttpSink::new(url.parse().unwrap(), secrets.iter().map(Into::into).collect())
            .err()
            .unwrap()
            .to_string()
    };
    assert!(http("ftp://app.example/", &[SECRET]).contains("http"));
    assert!(http("https://app.example/", &[]).contains("needs a secret"));
    let error = http("https://app.example/", &[SECRET, "hunter2!"]);
    assert!(error.contains("base64") && !error.contains("hunter2"));
    for table in ["", "a.b.c", "a.", "events\"; --"] {
        assert!(PostgresSink::new(Some(table)).is_err(), "{table}");
    }
}

#[tokio::test]
async fn a_table_that_refuses_one_event_takes_the_rest_and_a_missing_one_is_named() {
    let world = quiet_world().await;
    let columns =
        "id text, tenant text, type text, subject text check (subject <> 'sync-3'), created_at timestamptz";
    world.sql(&format!("create table @.\"Mine\" ({columns}, event jsonb)")).await;
    for order in 1..=5 {
        world.buy(&format!("sync-{order}")).await;
    }
    buy_for(&world, "globex", "sync-6").await;
    let table = |name: &str| PostgresSink::new(Some(name)).unwrap();
    let mine = table(&format!("{}.Mine", world.options.schema));
    work(&world, |it| {
        it.sink(Tenants::one(TENANT), mine).sink(Tenants::All, table("absent")).max_event_attempts(1)
    });

    let mut dead = outbox_until(&world, |items| items.iter().all(|item| item.dead)).await;
    dead.sort_by_key(|item| item.id.clone());
    assert_eq!(dead.iter().map(|item| &*item.id).collect::<Vec<_>>(), ["acme/sync-3", "globex/sync-6"]);
    assert_eq!(dead[1].last_error.as_deref(), Some("there is no table \"absent\""));
    let rows = world.sql("select string_agg(event->'data'->>'id', ' ' order by id) from @.\"Mine\"").await;
    assert_eq!(rows, "sync-1 sync-2 sync-4 sync-5");
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_PYTHON"]
async fn the_official_packages_verify_our_signatures_and_parse_our_events() {
    let (world, endpoint) =
        (Setup::default().without_worker().start().await, Endpoint::start().await.unwrap());
    let secrets = [SECRET, "whsec_YW5kIHRoZSBvbmUgdGhhdCByZXBsYWNlcyBpdA=="];
    let sink = HttpSink::new(endpoint.url().parse().unwrap(), secrets.map(Into::into).into()).unwrap();
    work(&world, |worker| worker.sink(Tenants::All, sink));
    let buy = world.send("op.1:a@b", world.order("sync-café")).await.media_buy_id.unwrap();
    world.sandbox.set_status(&buy, "paused").unwrap();
    world.buy("double_book-1").await;
    let mut requests = Vec::new();
    let expected = [
        ["adcp.operation.settled", "op.1:a@b"],
        ["adcp.media_buy.changed", &buy],
        ["adcp.operation.disputed", "double_book-1"],
    ];
    for [kind, subject] in expected {
        let request = endpoint.wait_for(|it| it.json["type"] == kind && it.json["subject"] == subject).await;
        let headers = request.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
        let body = str::from_utf8(&request.body).unwrap();
        requests.push(json!({"headers": headers.collect::<Value>(), "body": body}));
    }
    let input = json!({"secrets": secrets, "requests": requests}).to_string();
    let mut python = Command::new(std::env::var_os("ADCP_TEST_PYTHON").expect("ADCP_TEST_PYTHON is not set"));
    let output = python.args(["-c", include_str!("events/consumer.py"), &input]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap(), json!(expected));
}
