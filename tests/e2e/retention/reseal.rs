//! Changing the ledger key.

use std::time::Duration;

use adcp_ledger_core::{Ledger, LedgerKey, State};
use serde_json::json;

use crate::{
    events::{copy_events, quiet_world},
    support::{Setup, TENANT, World},
};

fn with_keys(world: &World, keys: &[&LedgerKey]) -> Ledger {
    let mut options = world.options.clone();
    options.keys = keys.iter().copied().cloned().collect();
    Ledger::new(options, world.directory.clone()).unwrap()
}

/// Each binary column that has values, with the key prefixes in it. A sealed column that `reseal` does not know would show here.
async fn prefixes(world: &World) -> Vec<(String, String)> {
    let columns = format!(
        "select table_name || ' ' || column_name from information_schema.columns
         where table_schema = '{}' and data_type = 'bytea' and table_name !~ '^states$' order by 1",
        world.options.schema
    );
    let riding =
        "select distinct substr(evidence, 1, 5) from @.states, unnest(history) where evidence is not null";
    let mut found = vec![("history on the operation's row".into(), world.sql(riding).await)];
    for place in world.sql(&columns).await.lines() {
        let (table, column) = place.split_once(' ').unwrap();
        let sql = format!("select distinct substr({column}, 1, 5) from @.{table} where {column} is not null");
        found.push((place.to_owned(), world.sql(&sql).await));
    }
    found
}

#[tokio::test]
async fn after_a_reseal_beside_live_work_the_old_key_can_be_dropped() {
    let world = Setup::default().a2a().without_worker().slow_polls().start().await;
    let (old, new) = (&world.options.keys[0], &LedgerKey::generate());
    let mut order = world.order("sync-1");
    order.request["ext"] = json!({"bank": {"iban": "DE89370400440532013000"}});
    world.send("sync-1", order).await;
    world.sql(&copy_events(1500)).await;
    // Evidence that comes after settlement has a row of its own.
    world.buy("double_book-1").await;
    world.until("double_book-1", |it| it.disputed).await;
    assert!(world.buy("pause-1").await.is(State::InputRequired));
    world.buy("late_artifact-1").await;
    let stop = world.shutdown.child_token();
    let worker = tokio::spawn(adcp_ledger_worker::Worker::new(world.fresh()).run(stop.clone()));
    crate::support::eventually("the late artifact", async || {
        world.ledger.check(&world.buyer, "late_artifact-1").await.unwrap().latest
    })
    .await;
    stop.cancel();
    worker.await.unwrap();
    let read = async |ledger: &Ledger| {
        let mut all = vec![json!(ledger.pause(&world.buyer, "pause-1", None).await.unwrap())];
        for id in ["sync-1", "pause-1", "late_artifact-1"] {
            all.push(json!([ledger.get(&world.buyer, id).await.unwrap()]));
            all.push(json!(ledger.queries().history(&world.buyer, id).await.unwrap()));
        }
        all
    };
    let (before, old_prefixes) = (read(&world.ledger).await, prefixes(&world).await);
    assert!(old_prefixes.iter().all(|(_, prefix)| !prefix.is_empty()), "{old_prefixes:?}");

    let rotated = with_keys(&world, &[new, old]);
    let live_work = async {
        for order in (2..12).map(|n| format!("sync-{n}")) {
            rotated.stage(&world.buyer, &order, world.order(&order)).await.unwrap();
            assert!(rotated.dispatch(&world.buyer, &order, None).await.unwrap().settled);
            // A claim passes over the rows that a reseal has locked, so it may have to wait, and come short.
            let claim = rotated.claim_events(TENANT, 10, Duration::from_secs(30)).await.unwrap();
            assert!(!claim.events.is_empty());
            assert_eq!(rotated.release_events(TENANT, claim.lease).await.unwrap(), claim.events.len());
        }
    };
    assert!(tokio::join!(rotated.admin().reseal(), live_work).0.unwrap() > 1500);
    assert_eq!(rotated.admin().reseal().await.unwrap(), 0);
    let new_prefixes = prefixes(&world).await;
    assert!(
        new_prefixes.iter().all(|(_, prefix)| *prefix == new_prefixes[0].1 && *prefix != old_prefixes[0].1)
    );

    let only_new = with_keys(&world, &[new]);
    assert_eq!(read(&only_new).await, before);
    let claim = only_new.claim_events(TENANT, 100, Duration::ZERO).await.unwrap();
    assert_eq!((claim.events.len(), &*world.sql("select count(last_error) from @.outbox").await), (100, "0"));
}

#[tokio::test]
async fn a_reseal_that_lacks_a_key_fails_and_damages_nothing() {
    let world = quiet_world().await;
    world.buy("sync-1").await;
    let error = with_keys(&world, &[&LedgerKey::generate()]).admin().reseal().await.unwrap_err();
    assert!(error.to_string().contains("not in database.keys"), "{error}");
    world.ends("sync-1", State::Completed, 1).await;
}
