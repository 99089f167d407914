//! Replicas and hosts that stage at once.

use std::sync::Arc;

use adcp_ledger_core::{Chore, Directory, Ledger, tokio_postgres};
use futures_util::future::join_all;

use super::*;
use crate::support::{connect, door, world::principals};

fn replica_without_limits(world: &World) -> Ledger {
    let directory = Directory::new(principals(), vec![(Tenants::All, world.seller.clone())]).unwrap();
    Ledger::new(world.options.clone(), Arc::new(directory)).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_replicas_fill_a_limit_exactly_and_warn_once() {
    let world = limited(Setup::default(), daily(10_000)).await;
    let replicas = [world.fresh(), world.fresh(), world.fresh()];
    // Each order is sent to two replicas, as by a client that retries.
    let stage = async |n: usize| {
        let id = format!("{}-{}", ["sync", "async", "lost"][n / 2 % 3], n / 2);
        replicas[n % 3].stage(&world.buyer, &id, order(&id, 100)).await.map(|staged| (id, staged.created))
    };
    let mut created = Vec::new();
    for outcome in join_all((0..300).map(stage)).await {
        match outcome {
            Ok((id, is_new)) => created.extend(is_new.then_some(id)),
            Err(error) => {
                assert!(matches!(&error, Error::LimitExceeded(it) if it.used == usd(10_000)), "{error}")
            }
        }
    }
    assert_eq!(created.len(), 100);
    for id in &created {
        world.reaches(id, State::Completed).await;
    }
    assert_eq!((used(&world).await, at_the_seller(&world)), (usd(10_000), 10_000.0));
    assert_eq!(events(&world, "adcp.limit.nearly_reached").await.len(), 1);
}

#[tokio::test]
async fn a_limit_counts_what_was_staged_before_it_and_by_replicas_that_lack_it() {
    let narrow = limit(|it| (it.principal, it.per_day) = (Some("buyer".into()), Some(1000.into())));
    let world = limited(Setup::default().without_worker(), narrow).await;
    let unlimited = replica_without_limits(&world);
    let mut expected = 0;
    for round in 0..4 {
        for who in [&world.buyer, &world.operator] {
            let id = format!("{}-{round}", who.principal);
            unlimited.stage(who, &id, order(&id, 200)).await.unwrap();
        }
        if round % 2 == 0 {
            unlimited.admin().prune(Chore::Totals).await.unwrap();
        }
        expected += 200;
        assert_eq!(refused(&world, "more", order("more", 1001 - expected)).await.used, usd(expected));
    }
    world.ledger.stage(&world.buyer, "more", order("more", 200)).await.unwrap();
    assert_eq!(used(&world).await, usd(1000));
}

#[tokio::test]
async fn a_charge_that_commits_late_counts_however_much_has_been_folded_meanwhile() {
    let world = limited(Setup::default().without_worker(), daily(1000)).await;
    let unlimited = replica_without_limits(&world);
    let mut client = connect(&door().url).await;
    world.ledger.stage(&world.buyer, "first", order("first", 1)).await.unwrap();

    let transaction = client.transaction().await.unwrap();
    unlimited.stage_in(&transaction, &world.buyer, "late", order("late", 800)).await.unwrap();
    for id in (1..150).map(|number| format!("small-{number}")) {
        world.ledger.stage(&world.buyer, &id, order(&id, 1)).await.unwrap();
    }
    assert_eq!(world.sql("select folded > 100 from @.money_turns").await, "t");
    transaction.commit().await.unwrap();

    assert_eq!(refused(&world, "more", order("more", 51)).await.used, usd(950));
    world.ledger.stage(&world.buyer, "more", order("more", 50)).await.unwrap();
    assert_eq!(used(&world).await, usd(1000));
}

#[tokio::test]
async fn a_hosts_transaction_reserves_with_its_own_commit() {
    let world = limited(Setup::default().without_worker(), daily(1000)).await;
    let mut client = connect(&door().url).await;
    let (ledger, buyer) = (&world.ledger, &world.buyer);

    let transaction = client.transaction().await.unwrap();
    ledger.stage_in(&transaction, buyer, "a", order("a", 600)).await.unwrap();
    let second = ledger.stage_in(&transaction, buyer, "b", order("b", 600)).await;
    assert!(matches!(&second, Err(Error::LimitExceeded(it)) if it.used == usd(600)), "{second:?}");
    // It cannot know whether there is room until the host decides.
    assert!(ledger.stage(buyer, "c", order("c", 600)).await.unwrap_err().is_transient());
    transaction.rollback().await.unwrap();
    assert_eq!(used(&world).await, usd(0));

    let isolation = tokio_postgres::IsolationLevel::RepeatableRead;
    let transaction = client.build_transaction().isolation_level(isolation).start().await.unwrap();
    transaction.batch_execute("select 1").await.unwrap();
    ledger.stage(buyer, "c", order("c", 600)).await.unwrap();
    let stale = ledger.stage_in(&transaction, buyer, "a", order("a", 600)).await;
    assert!(stale.is_err(), "a snapshot from before the other reservation was trusted");
    transaction.rollback().await.unwrap();
    assert_eq!(used(&world).await, usd(600));
}
