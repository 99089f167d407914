//! Two releases share a database: this one meets fields, states and a schema newer than its own.

use adcp_ledger_core::{Error, Filter, Outcome, Review, State, Tenants};
use adcp_ledger_sandbox::Outcome::Completed;
use serde_json::{Value, json};

use crate::support::{SELLER, Setup, World, eventually};

/// What a newer release might store, in any object.
const NEW_FIELD: &str = "from_a_newer_release";

fn quiet() -> Setup {
    Setup::default().without_worker().slow_polls()
}

/// The document of a world's only operation.
async fn document(world: &World) -> Value {
    serde_json::from_str(&world.sql("select document from @.states").await).unwrap()
}

/// Adds a field to the operation's document, and to the object in it at `within`.
async fn add_fields(world: &World, within: &str) {
    let mut document = document(world).await;
    document.pointer_mut(within).unwrap()[NEW_FIELD] = json!({"in": within});
    document[NEW_FIELD] = json!([1, {"deep": null}]);
    for table in ["open_operations", "settlements"] {
        world
            .sql(&format!("update @.{table} set version = version + 1, document = $doc${document}$doc$"))
            .await;
    }
}

/// Checks that a change is committed, and that the added fields outlive it.
async fn keeps_fields<T>(world: &World, within: &str, change: impl Future<Output = T>) {
    add_fields(world, within).await;
    let before = document(world).await;
    change.await;
    let after = document(world).await;
    assert_ne!(before, after);
    assert_eq!(
        (&after[NEW_FIELD], &after.pointer(within).unwrap()[NEW_FIELD]),
        (&before[NEW_FIELD], &json!({"in": within}))
    );
}

#[tokio::test]
async fn unknown_fields_of_an_operation_its_pause_and_its_settlement_survive_changes() {
    let world = quiet().a2a().start().await;
    let World { ledger, buyer, .. } = &world;
    world.buy("pause-1").await;
    let token = ledger.pause(buyer, "pause-1", None).await.unwrap().token;
    keeps_fields(&world, "/phase/open/progress/paused", ledger.resume(buyer, "pause-1", &token, json!({})))
        .await;
    world.start_worker();
    world.ends("pause-1", State::Completed, 1).await;
    assert!(document(&world).await[NEW_FIELD].is_array());
    keeps_fields(&world, "/phase/settled", ledger.check(buyer, "pause-1")).await;
}

#[tokio::test]
async fn unknown_fields_of_a_binding_a_history_and_a_watch_are_read_past_and_kept() {
    let world = Setup::default().without_worker().start().await;
    let buy = world.buy("sync-1").await.media_buy_id.unwrap();
    let rows = "insert into @.history (key, version, at, entries, evidence) 
                select key, 1, now(), '{\"source\": \"ledger\", \"state\": \"completed\", \"notes\": [[\"settlement\", \"Settled.\"]]}', null from @.settlements;
                update @.settlements set history = null";
    world.sql(rows).await;
    let columns = [("operations", "binding"), ("history", "entries"), ("media_buys", "document")];
    for (table, column) in columns {
        let field = json!({ NEW_FIELD: true });
        world
            .sql(&format!("update @.{table} set {column} = coalesce({column}, '{{}}')::jsonb || '{field}'"))
            .await;
    }
    world.sandbox.set_status(&buy, "paused").unwrap();
    world.start_worker();
    eventually("the watch", async || {
        let status = world.ledger.media_buy(&world.buyer, SELLER, &buy).await.unwrap().status;
        status.filter(|status| status == "paused")
    })
    .await;
    assert!(world.story("sync-1").await.contains("Settled"));
    for (table, column) in columns {
        assert_eq!(
            world.sql(&format!("select bool_and({column}::jsonb ? '{NEW_FIELD}') from @.{table}")).await,
            "t"
        );
    }
}

/// `document` is what the newer release put in the document beside its new state.
async fn leaves_alone_a_state_with(document: Value) {
    let world = quiet().start().await;
    let World { ledger, buyer, operator, .. } = &world;
    world.buy("manual-1").await;
    let upgrade = format!("state = 'escalated', due_at = now(), document = document::jsonb || '{document}'");
    world.sql(&format!("update @.open_operations set {upgrade}")).await;
    let row = async || world.sql("select s::text from @.states s where state = 'escalated'").await;
    let before = row().await;

    let shown = world.get("manual-1").await;
    assert_eq!((&*shown.state, shown.settled, shown.seller_task_id.is_some()), ("escalated", false, true));
    assert_eq!(
        ledger.queries().list(&Tenants::All, &Filter::default()).await.unwrap().items[0].state,
        "escalated"
    );
    assert_eq!(ledger.work().claim_due(10, 10, &[]).await.unwrap(), []);
    world.sandbox.finish_silently("manual-1", Completed).unwrap();
    assert_eq!(world.sandbox.send(&world.sandbox.callback("manual-1").unwrap()).await.unwrap(), 503);
    let refusals = [
        ledger.check(buyer, "manual-1").await,
        ledger.cancel(buyer, "manual-1").await,
        ledger.resolve(operator, "manual-1", Review::new(Outcome::Failed, "It looks stuck.")).await,
    ];
    assert!(refusals.iter().all(|it| matches!(it, Err(Error::Unreadable(_)))), "{refusals:?}");
    assert_eq!(world.buy("manual-1").await.state, "escalated");
    let again = ledger.stage(buyer, "another", world.order("manual-1")).await;
    assert!(matches!(again, Err(Error::NaturalKeyHeld { .. })));

    world.start_worker();
    world.buy("lost_reply-1").await;
    world.ends("lost_reply-1", State::Completed, 1).await;
    assert_eq!((row().await, world.sandbox.order("manual-1").unwrap().polls), (before, 0));
}

#[tokio::test]
async fn an_unknown_state_is_shown_and_never_claimed_or_moved() {
    leaves_alone_a_state_with(json!({"state": "escalated"})).await;
}

#[tokio::test]
async fn an_unknown_state_that_lies_over_a_known_one_as_review_does_is_left_alone_too() {
    leaves_alone_a_state_with(json!({"is_escalated": true})).await;
}

#[tokio::test]
async fn a_schema_with_more_columns_tables_and_migrations_is_used_and_kept() {
    let world = World::start().await;
    world.buy("manual-1").await;
    let tables = format!("select tablename from pg_tables where schemaname = '{}'", world.options.schema);
    for table in world.sql(&tables).await.lines() {
        world.sql(&format!("alter table @.{table} add column added text not null default 'a default'")).await;
    }
    let upgrade = "create table @.added (id integer); update @.open_operations set added = 'kept';
                   insert into @.migrations (version) select max(version) + 1 from @.migrations";
    world.sql(upgrade).await;

    world.ledger.ready().await.unwrap();
    assert_eq!(world.ledger.migrate().await.unwrap(), 0);
    world.ledger.check(&world.buyer, "manual-1").await.unwrap();
    assert_eq!(world.sql("select added from @.open_operations").await, "kept");
    world.sandbox.finish("manual-1", Completed).unwrap();
    for order in ["manual-1", "silent-1", "garble-1"] {
        world.buy(order).await;
        world.ends(order, State::Completed, 1).await;
    }
    assert_eq!(world.ledger.media_buys(&Tenants::All, None, None, None, 10).await.unwrap().items.len(), 3);
    for chore in adcp_ledger_core::Chore::ROUTINE {
        world.ledger.admin().prune(chore).await.unwrap();
    }
}

#[tokio::test]
async fn a_schema_that_needs_a_newer_release_is_not_ready_and_stops_a_worker() {
    let world = quiet().start().await;
    world.sql("insert into @.migrations select max(version) + 1, max(version) + 1 from @.migrations").await;
    let error = world.ledger.ready().await.unwrap_err().to_string();
    assert!(error.contains("upgrade adcp-ledger"), "{error}");
    let receiver = crate::support::process::Api::new(world.start_replica().await);
    assert_eq!(receiver.get("/readyz").await.0, 503);
    assert_eq!(world.ledger.migrate().await.unwrap_err().to_string(), error);
    let worker = adcp_ledger_worker::Worker::new(world.fresh()).run(world.shutdown.clone());
    tokio::time::timeout(std::time::Duration::from_secs(20), worker).await.unwrap();
    assert!(!world.shutdown.is_cancelled());
}
