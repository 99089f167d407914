//! A database that the first release wrote. Every later release must open it, read all of it and carry on.
//!
//! `make fixture` writes it anew. Once a release is out, that would defeat its purpose.

use std::{fs, path::PathBuf, process::Command, time::Duration};

use adcp_ledger_core::{
    Caller, Chore, EventTable, Filter, LedgerKey, NewOperation, Receipt, Role, Route, State, Tenants,
    protocol::Replay,
};
use adcp_ledger_sandbox::{Outcome, samples};
use serde_json::{Value, json};

use crate::support::{SELLER, Setup, TENANT, World, new_schema, postgres, until};

/// The schema's name in the dump.
const SCHEMA: &str = "first_format";
const RECOVERY_KEY: &str = "the fixture's recovery key";
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

fn path(extension: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/first-format").with_extension(extension)
}

/// Nothing in the fixture may depend on when it is opened, so nothing expires and nothing is resent.
fn timeless() -> Setup {
    let key = LedgerKey::parse(&fs::read_to_string(path("test-key")).unwrap()).unwrap();
    let setup =
        Setup::default().a2a().without_worker().slow_polls().options(|options| options.keys = vec![key]);
    setup.seller(|seller| (seller.pause_ttl, seller.resend_window) = (CENTURY, Some(Duration::ZERO)))
}

/// All that a user can read. Evidence is represented by its digest.
async fn read_all(world: &World) -> Value {
    let World { ledger, buyer, .. } = world;
    let mut all = json!({});
    for listed in ledger.queries().list(&Tenants::All, &Filter::default()).await.unwrap().items {
        let mut history = ledger.queries().history(buyer, &listed.id).await.unwrap();
        history.iter_mut().for_each(|item| item.evidence = None);
        all[&listed.id] = json!({"operation": world.get(&listed.id).await, "history": history});
    }
    all["media buys"] = json!(ledger.media_buys(&Tenants::All, None, None, None, 100).await.unwrap().items);
    all["resume token"] = ledger.pause(buyer, "pause-1", Some(RECOVERY_KEY)).await.unwrap().token.into();
    // Payloads are raw JSON until they have been through text.
    serde_json::from_str(&all.to_string()).unwrap()
}

/// A later release may show more, and never less or something else.
fn assert_contains(now: &Value, then: &Value, at: &str) {
    match (now, then) {
        (Value::Object(_), Value::Object(members)) => {
            members.iter().for_each(|(name, then)| assert_contains(&now[name], then, &format!("{at}/{name}")))
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_contains(now, then, at))
        }
        // Advice is prose, and may be reworded.
        _ if at.ends_with("/reason") => assert_eq!(now.is_null(), then.is_null(), "{at}"),
        _ => assert_eq!(now, then, "{at}"),
    }
}

async fn populate(world: &World) {
    let World { ledger, buyer, sandbox, .. } = world;
    let order = |id: &str| -> NewOperation {
        let mut new = world.order(id);
        (new.send_before, new.recovery_key) =
            (Some(jiff::Timestamp::now() + CENTURY), Some(RECOVERY_KEY.into()));
        new
    };
    world.send("sync-published", order("sync-published")).await;
    let claim = ledger.claim_events(TENANT, 1, Duration::ZERO).await.unwrap();
    ledger
        .ack_events_into(TENANT, claim.lease, &claim.events, &EventTable::new(None).unwrap())
        .await
        .unwrap();

    world.sql("select @.prune_operations('0s', 10)").await;
    ledger.check(buyer, "sync-published").await.unwrap();

    ledger.stage(buyer, "sync-staged", order("sync-staged")).await.unwrap();
    let mut held = order("sync-held");
    held.hold = true;
    ledger.stage(buyer, "sync-held", held).await.unwrap();
    ledger
        .stage_and_begin(buyer, "sync-leased", order("sync-leased"), Replay::Window(CENTURY))
        .await
        .unwrap();
    let sent =
        ["drop-1", "manual-1", "manual-2", "manual-3", "manual-4", "pause-1", "auth_required-1", "reject-1"];
    for id in sent.into_iter().chain(["no_result-1", "double_book-1", "bad_signature-1", "late_artifact-1"]) {
        world.send(id, order(id)).await;
    }
    for (id, outcome) in
        [("manual-2", Outcome::Working), ("manual-3", Outcome::Rejected), ("manual-4", Outcome::Canceled)]
    {
        sandbox.finish_silently(id, outcome).unwrap();
        ledger.check(buyer, id).await.unwrap();
    }
    world.callback_statuses("bad_signature-1", 1).await;
    world.until("double_book-1", |it| it.disputed).await;
    until("the tasks", || sandbox.purchases("no_result-1") + sandbox.purchases("late_artifact-1") == 2).await;
    for id in ["no_result-1", "late_artifact-1"] {
        ledger.check(buyer, id).await.unwrap();
    }
    let token = ledger.pause(buyer, "auth_required-1", Some(RECOVERY_KEY)).await.unwrap().token;
    ledger.resume(buyer, "auth_required-1", &token, json!({"name": "Approved"})).await.unwrap();
    world.reconfigure(|seller| seller.review_after = Duration::ZERO);
    world.send("drop-2", order("drop-2")).await;
    world.send("rate_limit-1", order("rate_limit-1")).await;
    ledger.cancel(buyer, "rate_limit-1").await.unwrap();
}

async fn regenerate() {
    let setup = timeless().options(|options| options.schema = SCHEMA.into());
    let world = setup.sandbox(|seller| seller.disabled_tools = vec!["get_media_buys".into()]).start().await;
    populate(&world).await;
    let states = world.sql("select distinct state from @.states").await;
    assert!(State::ALL.iter().all(|state| states.lines().any(|it| it == state.as_str())), "{states}");
    for table in
        world.sql(&format!("select tablename from pg_tables where schemaname = '{SCHEMA}'")).await.lines()
    {
        assert_ne!(world.sql(&format!("select count(*) from @.{table}")).await, "0", "{table} is empty");
    }
    let mut expected = read_all(&world).await;
    let mut pg_dump = Command::new(postgres().bin_dir().join("pg_dump"));
    let dump =
        pg_dump.args(["--inserts", "--no-owner", "--schema", SCHEMA, &postgres().url()]).output().unwrap();
    assert!(dump.status.success());
    // What only psql or a later server understands is left out.
    let is_portable =
        |line: &&str| !["\\", "--", "SET transaction_timeout"].iter().any(|it| line.starts_with(it));
    let dump = String::from_utf8(dump.stdout).unwrap();
    let lines: Vec<_> = dump.lines().filter(|line| !line.is_empty()).filter(is_portable).collect();
    fs::write(path("sql"), lines.join("\n") + "\n").unwrap();
    expected["events"] = event_ids(&world).await;
    let members = expected.as_object().unwrap().iter().map(|(name, value)| format!("{name:?}: {value}"));
    fs::write(path("json"), format!("{{\n{}\n}}\n", members.collect::<Vec<_>>().join(",\n"))).unwrap();
}

async fn event_ids(world: &World) -> Value {
    let mut ids: Vec<_> =
        world.all_events().await.iter().map(|it| it["id"].as_str().unwrap().to_owned()).collect();
    ids.sort();
    ids.into()
}

/// Restores the dump and migrates it.
async fn restore() -> World {
    let schema = new_schema();
    let (client, connection) =
        tokio_postgres::connect(&postgres().url(), tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute(&fs::read_to_string(path("sql")).unwrap().replace(SCHEMA, &schema)).await.unwrap();
    timeless().options(|options| options.schema = schema).start().await
}

/// Hands the ledger the seller's signed word that an operation completed. Its stored URL is not contacted.
async fn call_back(world: &World, id: &str) -> Receipt {
    let route =
        "select 'cb_' || replace(key::text, '-', ''), binding::json ->> 'public_url' from @.operations";
    let route = world.sql(&format!("{route} where id = '{id}'")).await;
    let (operation_id, origin) = route.split_once('|').unwrap();
    let body = json!({
        "idempotency_key": format!("a-delivery-key-for-{id}"),
        "operation_id": operation_id,
        "task_id": world.get(id).await.seller_task_id.unwrap_or(format!("task-of-{id}")),
        "task_type": "buy_products",
        "status": "completed",
        "timestamp": jiff::Timestamp::now(),
        "result": samples::commitment(&samples::buy(id), &format!("buy-of-{id}")),
    });
    let (url, body) =
        (format!("{origin}/adcp/webhook/buy_products/{SELLER}/{operation_id}"), body.to_string());
    let route = Route { task_type: Some("buy_products"), agent_id: SELLER, operation_id };
    world.ledger.receive(route, &world.sandbox.sign(&url, body.as_bytes()).unwrap(), body.into()).await
}

#[tokio::test]
async fn the_first_format_is_opened_read_in_full_and_carried_on_from() {
    if std::env::var_os("ADCP_REGENERATE_FIXTURE").is_some() {
        regenerate().await;
    }
    let world = restore().await;
    let World { ledger, buyer, .. } = &world;
    let expected: Value = serde_json::from_slice(&fs::read(path("json")).unwrap()).unwrap();
    let mut found = read_all(&world).await;
    found["events"] = event_ids(&world).await;
    assert_contains(&found, &expected, "");
    let again = ledger.stage(buyer, "another", world.order("double_book-1")).await;
    assert_eq!(again.unwrap_err().code(), "natural_key_held");

    // The seller listens on another port than it did, so the operations are given its present address.
    ledger.stage(buyer, "sync-new", world.order("sync-new")).await.unwrap();
    let address = "select jsonb_build_object('endpoint', binding::jsonb -> 'endpoint') from @.operations where id = 'sync-new'";
    world.sql(&format!("update @.operations set binding = binding::jsonb || ({address})")).await;

    let token = expected["resume token"].as_str().unwrap();
    ledger.resume(buyer, "pause-1", token, json!({"name": "Approved"})).await.unwrap();
    let open = ["sync-leased", "drop-1", "drop-2", "manual-1", "manual-2", "no_result-1", "bad_signature-1"];
    for id in open.into_iter().chain(["pause-1", "auth_required-1"]) {
        assert_eq!(call_back(&world, id).await, Receipt::Stored, "{id}");
        assert_eq!(world.ends(id, State::Completed, 0).await.media_buy_id, Some(format!("buy-of-{id}")));
    }
    world.start_worker();
    ledger.dispatch(buyer, "sync-held", None).await.unwrap();
    for id in ["sync-staged", "sync-held", "sync-new"] {
        world.ends(id, State::Completed, 1).await;
    }
    let operator = Caller::new("operator", TENANT, Role::Operator);
    let reviewed =
        ledger.resolve(&operator, "double_book-1", adcp_ledger_core::Outcome::Reviewed, None, "Refunded.");
    assert!(!reviewed.await.unwrap().disputed);
    for chore in Chore::ROUTINE {
        ledger.admin().prune(chore).await.unwrap();
    }
}
