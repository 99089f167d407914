//! The JetStream sink, against a real server.

use adcp_ledger_core::Tenants;
use adcp_ledger_sandbox::Proxy;
use adcp_ledger_worker::NatsSink;
use async_nats::jetstream::{self, stream::Config};
use futures_util::StreamExt;

use super::{buy_for, kills::kill_before_acknowledgement, outbox_until, quiet_world, work};
use crate::support::{
    PATIENCE, TENANT,
    nats::{Nats, url},
};

#[tokio::test]
#[ignore = "needs nats-server"]
async fn a_killed_worker_publishes_twice_and_the_stream_stores_once() {
    let (world, nats) = (quiet_world().await, Nats::start().await);
    let mut wire = nats.client.subscribe("adcp.operation.settled").await.unwrap();
    let mut stream = nats.stream("adcp.>").await;
    world.buy("sync-1").await;
    kill_before_acknowledgement(&world, &format!("kind = 'nats'\nurl = '{}'", url(&nats.address)), false)
        .await;
    work(&world, |worker| worker.sink(Tenants::All, NatsSink::new(url(&nats.address).into(), None)));
    outbox_until(&world, <[_]>::is_empty).await;

    for _ in 0..2 {
        let message = tokio::time::timeout(PATIENCE, wire.next()).await.unwrap().unwrap();
        assert_eq!(message.headers.unwrap().get("Nats-Msg-Id").unwrap().as_str(), "acme/sync-1");
    }
    assert_eq!(stream.info().await.unwrap().state.messages, 1);
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn events_wait_with_a_reason_until_the_server_and_the_stream_are_there() {
    let (world, nats) = (quiet_world().await, Nats::start().await);
    let proxy = Proxy::start(nats.address.parse().unwrap()).await.unwrap();
    let waits_for = async |tenant: &str, why: &str| {
        let says =
            |error: &String| error.contains(why) && !error.contains("hunter2") && !error.contains("p%40");
        outbox_until(&world, |items| {
            items.iter().any(|it| it.tenant == tenant && it.last_error.iter().any(says))
        })
        .await
    };
    proxy.cut().await;
    let sink = NatsSink::new(url(proxy.address()).into(), Some("buyer.events".into()));
    let wrong = NatsSink::new(format!("nats://ledger:hunter2@{}", nats.address).into(), None);
    work(&world, |worker| worker.sink(Tenants::one(TENANT), sink).sink(Tenants::All, wrong));
    world.buy("sync-1").await;
    waits_for(TENANT, "cannot connect to NATS").await;
    proxy.resume().await.unwrap();
    waits_for(TENANT, "no JetStream stream takes the subject buyer.events").await;

    let mut stream = nats.stream("buyer.*").await;
    outbox_until(&world, <[_]>::is_empty).await;
    proxy.cut().await;
    proxy.resume().await.unwrap();
    world.buy("sync-2").await;
    outbox_until(&world, <[_]>::is_empty).await;
    assert_eq!(stream.info().await.unwrap().state.messages, 2);

    buy_for(&world, "globex", "sync-3").await;
    waits_for("globex", "authorization").await;
}

#[tokio::test]
#[ignore = "needs nats-server"]
async fn an_event_too_large_for_the_server_or_the_stream_is_dead_at_once_and_says_why() {
    let (world, nats) = (quiet_world().await, Nats::start().await);
    let mut stream = nats.stream("adcp.>").await;
    let small = Config { max_message_size: 100_000, ..stream.cached_info().config.clone() };
    jetstream::new(nats.client.clone()).update_stream(small).await.unwrap();
    for (id, padding) in [("sync-1", 1_200_000), ("sync-2", 200_000), ("sync-3", 10)] {
        let mut order = world.order(id);
        order.request["context"] = serde_json::json!({"padding": "x".repeat(padding)});
        world.send(id, order).await;
    }
    work(&world, |worker| worker.sink(Tenants::All, NatsSink::new(url(&nats.address).into(), None)));
    let dead = outbox_until(&world, |items| items.iter().all(|item| item.dead)).await;
    assert_eq!((dead.len(), stream.info().await.unwrap().state.messages), (2, 1));
    for item in dead {
        assert!(item.attempts == 1 && item.last_error.unwrap().contains("too large for NATS"));
    }
}
