//! A burst of work while PostgreSQL's statistics say that the tables are empty, as they do of a queue at rest.

use adcp_ledger_core::{NewOperation, State};
use adcp_ledger_sandbox::samples;
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::support::{SELLER, Setup, World, eventually};

const ROWS: usize = 20_000;

/// Tables, with the columns and values of rows that the burst has no cause to read. The first column is a random uuid.
const BYSTANDERS: [(&str, &str, &str); 6] = [
    (
        "open_operations",
        "key, version, disputed, tenant, principal, seller, tool, account, state, document",
        "1, false, '', '', '', '', '', '', ''",
    ),
    (
        "operations",
        "key, id, created_at, tenant, principal, seller, tool, account, natural_key, folded_key, binding, secrets",
        "n, now(), '', '', '', '', '', '', '', '', ''",
    ),
    (
        "media_buys",
        "owner, media_buy_id, endpoint, created_at, seller, tenant, document",
        "n, gen_random_uuid(), now(), '', '', ''",
    ),
    ("lines", "id, version, document", "1, ''"),
    ("line_blockers", "line, place, key", "n, gen_random_uuid()"),
    ("replay_keys", "id, expires_at", "now()"),
];

/// A purchase that settles by callback, and a change to its buy.
async fn buy_and_change(world: &World, number: usize) {
    let (order, change) = (format!("async-{number}"), format!("change-{number}"));
    world.buy(&order).await;
    let buy = world.reaches(&order, State::Completed).await.media_buy_id.unwrap();
    let total = json!({"amount": 9000, "currency": "USD"});
    let request =
        json!({"account": {"account_id": samples::ACCOUNT}, "media_buy_id": buy, "total_budget": total});
    let mut new = NewOperation::new(SELLER, &buy, request);
    new.tool = Some("update_media_buy".into());
    world.send(&change, new).await;
    world.reaches(&change, State::Completed).await;
}

#[tokio::test]
async fn no_commit_claim_or_read_walks_a_table_that_has_grown_since_it_was_analyzed() {
    let world = Setup::default().without_worker().start().await;
    let ours = format!("schemaname = '{}'", world.options.schema);
    for (table, columns, values) in BYSTANDERS {
        let fill = format!(
            "alter table @.{table} set (autovacuum_enabled = false);
             insert into @.{table} ({columns}) select gen_random_uuid(), {values} from generate_series(1, {ROWS}) n;
             update pg_class set reltuples = 0, relpages = 1 where oid = '@.{table}'::regclass"
        );
        world.sql(&fill).await;
    }
    world.ledger.stage(&world.buyer, "left", world.order("left")).await.unwrap();
    eventually("a claim", async || world.ledger.work().claim_due(1, 1, &[]).await.unwrap().pop()).await;
    stream::iter(0..10).for_each(|number| buy_and_change(&world, number)).await;

    // A connection reports what it has read together with what it has written, and some seconds late.
    let settled =
        format!("select n_tup_ins from pg_stat_user_tables where {ours} and relname = 'settlements'");
    eventually("the statistics", async || (world.sql(&settled).await == "20").then_some(())).await;
    let walked = format!(
        "select relname from pg_stat_user_tables where {ours} and seq_tup_read >= {ROWS}
         union all select indexrelname from pg_stat_user_indexes where {ours} and idx_tup_read >= {ROWS}"
    );
    assert_eq!(world.sql(&walked).await, "");
}

#[tokio::test]
async fn due_work_is_found_behind_a_backlog_that_no_worker_has_seen() {
    let world = Setup::default().without_worker().start().await;
    let (table, columns, values) = BYSTANDERS[0];
    let backlog = format!(
        "insert into @.{table} ({columns}, young_until)
         select gen_random_uuid(), {values}, now() - interval '1 hour' from generate_series(1, {ROWS})"
    );
    world.sql(&backlog).await;
    world.ledger.stage(&world.buyer, "sync-1", world.order("sync-1")).await.unwrap();
    world.start_worker();
    world.ends("sync-1", State::Completed, 1).await;
    assert_eq!(world.sql("select count(young_until) from @.open_operations").await, "0");
}
