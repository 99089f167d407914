//! A steady load with short horizons.

use std::{collections::BTreeMap, time::Duration};

use adcp_ledger_core::{Callbacks, State, Tenants};
use adcp_ledger_sandbox::Postgres;
use adcp_ledger_worker::Retention;
use futures_util::future::join_all;

use crate::{
    events::{Tally, work},
    support::{Setup, eventually},
};

const ROUNDS: usize = 18;
const TABLES: &str =
    "replay_keys, replay_key_tallies, settlement_tallies, backoffs, refusals, outbox, event_leases";

/// Each round buys through real callbacks, and adds what a few thousand more operations would leave
/// behind. The vacuum stands in for autovacuum, whose minute between visits outlasts the test. The
/// server is private because another test's transaction would keep dead rows alive.
#[tokio::test]
async fn with_short_horizons_the_pruned_tables_and_their_indexes_level_off() {
    let postgres = Postgres::builder().setting("autovacuum", "off").start().await.unwrap();
    let url = postgres.url();
    let setup = Setup::default().slow_polls().without_worker().seller(|it| it.callbacks = Callbacks::Hmac);
    let horizon = Duration::from_millis(200);
    let world =
        setup.options(move |it| (it.database_url, it.callbacks.horizon) = (url, horizon)).start().await;
    let sql = async |sql: &str| {
        postgres.sql(&format!("set search_path = {}; {sql}", world.options.schema)).await.unwrap()
    };
    world.buy("sync-0").await;
    sql("create table sample as table outbox").await;
    let (sink, retention) =
        (Tally::default(), Retention { operations: None, interval: Duration::from_millis(200) });
    work(&world, |worker| worker.sink(Tenants::All, sink.clone()).retention(retention));

    let load = "insert into replay_keys select gen_random_uuid(), null, clock_timestamp() from generate_series(1, 4000);
                insert into replay_key_tallies select md5('')::uuid, true, clock_timestamp(), 4 from generate_series(1, 1000);
                insert into settlement_tallies select date_trunc('hour', now()), 2, 't', 's', 'failed' from generate_series(1, 1000);
                insert into backoffs select gen_random_uuid(), now() from generate_series(1, 500);
                insert into refusals select key, gen_random_uuid(), 1, now() from states, generate_series(1, 25) order by key desc limit 500;
                insert into outbox (created_at, due_at, tenant, id, type, subject, body)
                select now(), now(), tenant, id, type, subject, body from sample, generate_series(1, 1500)";
    let is_drained = "select not exists (select from replay_keys union all select from replay_key_tallies union all select from backoffs
                                         union all select from refusals union all select from outbox
                                         union all (select from settlement_tallies offset 6))";
    let measure = format!(
        "select oid::regclass, pg_relation_size(oid) / 1024 from (
             select unnest('{{{TABLES}}}'::regclass[])::oid union
             select indexrelid from pg_index where indrelid = any ('{{{TABLES}}}'::regclass[])) r (oid)"
    );
    let vacuum = format!(
        "vacuum (truncate off) {0}.{1}",
        world.options.schema,
        TABLES.replace(", ", &format!(", {}.", world.options.schema))
    );
    let mut sizes = BTreeMap::<String, Vec<u64>>::new();
    for round in 0..ROUNDS {
        let buy = async |n| {
            let order = format!("async-{round}-{n}");
            world.buy(&order).await;
            world.reaches(&order, State::Completed).await
        };
        join_all((0..20).map(buy)).await;
        sql(load).await;
        eventually("pruning", async || sql(is_drained).await.trim().ends_with('t').then_some(())).await;
        for (name, kib) in sql(&measure).await.lines().filter_map(|line| line.split_once('|')) {
            sizes.entry(name.into()).or_default().push(kib.parse().unwrap());
        }
        postgres.sql(&vacuum).await.unwrap();
    }

    assert!(sink.0.lock().unwrap().len() > ROUNDS * 1520 && sizes.len() >= 15, "{sizes:?}");
    for (name, kib) in &sizes {
        let (half, end) = (kib[ROUNDS / 2 - 1], kib[ROUNDS - 1]);
        println!("{name:28} KiB after round 1: {:5}, {}: {half:5}, {ROUNDS}: {end:5}", kib[0], ROUNDS / 2);
        // Steady growth would add nine rounds' worth. A vacuum that misses one round adds one.
        assert!(end <= half + 2 * kib[0], "{name} keeps growing: {kib:?}");
    }
}
