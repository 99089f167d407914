//! Named streams: who feeds them, who delivers them, and that each fails alone.

use std::sync::Arc;

use adcp_ledger_core::{Directory, Ledger, Principal, Role, Seller, Tenants};
use adcp_ledger_sandbox::{self as sandbox, Sink as Endpoint};
use adcp_ledger_worker::{PostgresSink, Stream, Worker};
use jiff::Timestamp;

use super::{Tally, buy_for, http, outbox, outbox_until, quiet_world, work};
use crate::support::{
    SELLER, TENANT, World, eventually,
    process::{Deployment, Signal, sink_entry},
};

const SETTLED: &str = "adcp.operation.settled";

async fn subscribed(world: &World, rows: usize) {
    let stored = async || world.ledger.events().subscriptions().await.unwrap().len();
    eventually("the streams", async || (stored().await == rows).then_some(())).await;
}

#[tokio::test]
async fn each_stream_gets_its_own_types_and_has_its_own_dead_letters() {
    let world = quiet_world().await;
    let (broken, sound) = (Endpoint::start().await.unwrap(), Endpoint::start().await.unwrap());
    let (pauses, overridden) = (Tally::default(), Tally::default());
    broken.refuse_all();
    work(&world, |worker| {
        worker
            .stream(Stream::new("billing", Tenants::All, http(&broken)))
            .stream(Stream::new("audit", Tenants::All, overridden.clone()).types(["adcp.operation.paused"]))
            .stream(Stream::new("audit", Tenants::one(TENANT), http(&sound)).types([SETTLED]))
            .stream(Stream::new("default", Tenants::All, pauses.clone()).types(["adcp.operation.paused"]))
            .max_event_attempts(1)
    });
    subscribed(&world, 3).await;
    // The handle that commits these has never heard of a stream.
    world.buy("sync-1").await;
    buy_for(&world, "globex", "sync-2").await;

    let dead = outbox_until(&world, |items| items.iter().all(|item| item.dead)).await;
    let dead: Vec<_> = dead.iter().map(|item| (&*item.stream, &*item.id)).collect();
    assert_eq!(dead, [("billing", "acme/sync-1"), ("billing", "globex/sync-2")]);
    assert!(pauses.0.lock().unwrap().is_empty() && overridden.0.lock().unwrap().is_empty());

    broken.resume();
    assert_eq!(world.ledger.events().retry(&world.operator, Some("audit"), None).await.unwrap(), 0);
    assert_eq!(world.ledger.events().retry(&world.operator, Some("billing"), None).await.unwrap(), 1);
    let retried = broken.wait_for(|_| true).await;
    assert_eq!(sound.events().iter().map(|it| &it.body).collect::<Vec<_>>(), [&retried.body]);
}

#[tokio::test]
async fn a_sink_for_all_tenants_gets_nothing_of_a_tenant_that_its_process_does_not_serve() {
    let (world, sink) = (quiet_world().await, Tally::default());
    let seller = Seller::new(SELLER, world.sandbox.mcp_url().parse().unwrap());
    let principal = Principal::new("agent", Tenants::one(TENANT), Role::Buyer);
    let directory = Directory::new(vec![principal], vec![(Tenants::All, seller)]).unwrap();
    let other_deployment = Ledger::new(world.options.clone(), Arc::new(directory)).unwrap();
    buy_for(&world, "aardvark", "sync-1").await;
    world.buy("sync-2").await;
    tokio::spawn(Worker::new(other_deployment).sink(Tenants::All, sink.clone()).run(world.shutdown.clone()));
    let left = outbox_until(&world, |items| items.len() < 2).await;
    assert_eq!((&*left[0].tenant, left[0].attempts, sink.0.lock().unwrap().len()), ("aardvark", 0, 1));
}

#[tokio::test]
async fn a_replay_fills_the_gaps_in_a_table_and_repeats_no_row() {
    let world = quiet_world().await;
    work(&world, |worker| worker.sink(Tenants::All, PostgresSink::new(None).unwrap()));
    world.buy("sync-0").await;
    let from = world.buy("sync-1").await.settled_at.unwrap();
    world.buy("reject-2").await;
    buy_for(&world, "globex", "sync-3").await;
    outbox_until(&world, <[_]>::is_empty).await;
    let rows =
        "select string_agg(event::text, '' order by id) from @.published_events where id like 'acme/%-_'";
    world.sql("delete from @.published_events where subject in ('sync-0', 'sync-3')").await;
    let first = world.sql(rows).await;
    world.sql("delete from @.published_events where subject = 'reject-2'").await;

    let events = world.ledger.events();
    assert_eq!(events.replay(&world.buyer, from, None).await.unwrap_err().code(), "forbidden");
    let unknown = events.replay(&world.operator, Timestamp::UNIX_EPOCH, Some("nowhere")).await.unwrap_err();
    assert!(unknown.to_string().contains("no stream named") && outbox(&world).await.is_empty());
    assert_eq!(events.replay(&world.operator, from, None).await.unwrap(), 2);
    outbox_until(&world, <[_]>::is_empty).await;
    assert_eq!(world.sql(rows).await, first);
    assert_eq!(world.sql("select count(*) from @.published_events").await, "2");
}

#[tokio::test]
async fn a_stream_is_added_by_a_reload_replayed_into_and_dropped() {
    let seller = sandbox::Seller::start(Default::default()).await.unwrap();
    let (first, second) = (Endpoint::start().await.unwrap(), Endpoint::start().await.unwrap());
    let mut deployment = Deployment::with_sandbox(&seller, &sink_entry(&first.url())).await;
    let worker = deployment.serve("worker").await;
    deployment.submit("sync-1", &[]).await.succeeds();
    first.wait_for_count(1).await;

    let without = deployment.rest.clone();
    deployment.rest += &format!("{}name = 'audit'\ntypes = ['{SETTLED}']\n", sink_entry(&second.url()));
    deployment.save();
    worker.signal(Signal::SIGHUP);
    worker.logged("reloaded").await;
    deployment.run(&["outbox", "drop", "audit"]).await.exits(2).says("remove the [[sinks]]");
    let replay = ["outbox", "replay", "--settled-from", "2020-01-01", "--sink", "audit"];
    deployment.run(&replay).await.succeeds().says("1 settlement ");
    assert_eq!(second.wait_for(|_| true).await.body, first.events()[0].body);

    // A process that lacks the stream feeds it all the same.
    deployment.rest = without;
    deployment.save();
    deployment.submit("sync-2", &[]).await.succeeds();
    second.wait_for(|it| it.json["id"] == "acme/sync-2").await;

    worker.signal(Signal::SIGHUP);
    eventually("the second reload", async || (worker.logs().matches("reloaded").count() == 2).then_some(()))
        .await;
    deployment.submit("sync-3", &[]).await.succeeds();
    worker.logged("outbox drop").await;
    deployment.run(&["outbox", "list", "--sink", "audit"]).await.succeeds().says("acme/sync-3");
    deployment.run(&["outbox", "drop", "audit"]).await.succeeds().says("1 event.");
    deployment.submit("sync-4", &[]).await.succeeds();
    assert_eq!(deployment.sql("select count(*) from @.outbox where stream = 'audit'").await, "0");

    deployment.rest += "types = ['adcp.operation.setled']\n";
    deployment.save();
    deployment.run(&["outbox", "list"]).await.exits(2).says(SETTLED);
}
