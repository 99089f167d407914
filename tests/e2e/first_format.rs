//! A database that the first release wrote. Every later release must open it, read all of it and carry on.

use std::{fs, path::PathBuf, time::Duration};

use adcp_ledger_core::{
    Caller, Chore, Error, Filter, Ledger, LedgerKey, MediaBuy, Options, Receipt, Review, Role, Route, State,
    Tenants,
};
use adcp_ledger_sandbox::samples;
use serde_json::{Value, json};

use crate::support::{SELLER, Setup, TENANT, World, connect, new_schema, postgres};

/// The schema's name in the dump.
const SCHEMA: &str = "first_format";
const RECOVERY_KEY: &str = "the fixture's recovery key";
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

fn path(extension: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/first-format").with_extension(extension)
}

/// Nothing in the fixture may depend on when it is opened, so nothing expires and nothing is resent.
fn timeless() -> Setup {
    let setup =
        Setup::default().a2a().without_worker().slow_polls().options(|options| options.keys = vec![key()]);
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
    // A dispute's second buy had no record in the first format.
    let buys = ledger.media_buys(&Tenants::All, None, None, None, 100).await.unwrap().items;
    let is_second =
        |buy: &MediaBuy| all[&buy.operation_id]["operation"]["media_buy_id"] != buy.media_buy_id.as_str();
    let (second, first): (Vec<_>, Vec<_>) = buys.into_iter().partition(is_second);
    assert_eq!(second.len(), 1);
    all["media buys"] = json!(first);
    all["resume token"] = ledger.pause(buyer, "pause-1", Some(RECOVERY_KEY)).await.unwrap().token.into();
    // Payloads are raw JSON until they have been through text.
    serde_json::from_str(&all.to_string()).unwrap()
}

/// A later release may show more, and never less or something else.
pub fn assert_contains(now: &Value, then: &Value, at: &str) {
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

async fn event_ids(world: &World) -> Value {
    let mut ids: Vec<_> =
        world.all_events().await.iter().map(|it| it["id"].as_str().unwrap().to_owned()).collect();
    ids.sort();
    ids.into()
}

/// Restores the dump into a new schema, and returns its name.
async fn restore() -> String {
    let schema = new_schema();
    let client = connect(&postgres().url()).await;
    client.batch_execute(&fs::read_to_string(path("sql")).unwrap().replace(SCHEMA, &schema)).await.unwrap();
    schema
}

/// Migrates a restored schema.
async fn open(schema: String) -> World {
    timeless().options(|options| options.schema = schema).start().await
}

async fn assert_whole(world: &World) -> Value {
    let expected: Value = serde_json::from_slice(&fs::read(path("json")).unwrap()).unwrap();
    let mut found = read_all(world).await;
    found["events"] = event_ids(world).await;
    assert_contains(&found, &expected, "");
    let findings = world.ledger.admin().check_invariants().await.unwrap();
    assert!(findings.iter().all(|it| it.health == adcp_ledger_core::Health::Ok), "{findings:?}");
    expected
}

fn handle(schema: &str, key: LedgerKey) -> Ledger {
    let mut options = Options::new(postgres().url(), key);
    options.schema = schema.into();
    Ledger::new(
        options,
        adcp_ledger_core::Directory::new(Vec::new(), Vec::new()).map(std::sync::Arc::new).unwrap(),
    )
    .unwrap()
}

fn key() -> LedgerKey {
    LedgerKey::parse(&fs::read_to_string(path("test-key")).unwrap()).unwrap()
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
    let world = open(restore().await).await;
    let World { ledger, buyer, .. } = &world;
    let expected = assert_whole(&world).await;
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
    let reviewed = ledger.resolve(
        &operator,
        "double_book-1",
        Review::new(adcp_ledger_core::Outcome::Reviewed, "Refunded."),
    );
    assert!(!reviewed.await.unwrap().disputed);
    for chore in Chore::ROUTINE {
        ledger.admin().prune(chore).await.unwrap();
    }
}

#[tokio::test]
async fn an_upgrade_without_the_ledger_key_changes_nothing() {
    let schema = restore().await;
    let stranger = handle(&schema, LedgerKey::generate());
    assert!(matches!(stranger.migrate().await, Err(Error::MissingKey(_))));
    let untouched =
        format!("select max(version), to_regclass('{schema}.settlements') is null from {schema}.migrations");
    assert_eq!(postgres().sql(&untouched).await.unwrap(), "4|t");

    // If the key is truly lost, all that was not sealed is still carried over.
    assert!(stranger.admin().forget_missing_keys().await.unwrap() > 0);
    let expected: Value = serde_json::from_slice(&fs::read(path("json")).unwrap()).unwrap();
    let listed = stranger.queries().list(&Tenants::All, &Filter::default()).await.unwrap().items;
    assert_eq!(listed.len(), 18);
    listed.iter().for_each(|it| assert_eq!(it.state, expected[&it.id]["operation"]["state"]));
}

#[tokio::test]
async fn an_interrupted_upgrade_lets_nobody_in_and_is_finished_by_racing_reruns() {
    let schema = restore().await;
    let sql = async |sql: &str| postgres().sql(&sql.replace("@.", &format!("{schema}."))).await.unwrap();
    // Copies that sort after the fixture's own operations, so that it takes several batches.
    let copies = "create table @.copies as select ('ffffffff' || substr(md5(n::text), 9))::uuid as key, 'copy-' || n as id
                  from generate_series(1, 4100) n;
                  insert into @.operations select c.key, tenant, c.id, seller, c.id, null, false, c.key, null, created_at, binding, secrets
                  from @.copies c, @.operations o where o.id = 'reject-1';
                  insert into @.states select c.key, due_at, settled_at, version, disputed, s.tenant, s.seller, tool, state, null, document
                  from @.copies c, @.states s join @.operations o using (key) where o.id = 'reject-1'";
    sql(copies).await;

    let (ledger, (progress, mut progressed)) =
        (handle(&schema, key()), tokio::sync::mpsc::unbounded_channel());
    let first = tokio::select! {
        biased;
        first = progressed.recv() => first.unwrap(),
        ended = ledger.admin().migrate(|it| progress.send(it).unwrap()) => panic!("{ended:?}"),
    };
    assert_eq!((first.done, first.total), (2000, 4118));
    let other = handle(&schema, key());
    assert!(matches!(other.ready().await, Err(Error::NotMigrated)));
    assert!(matches!(other.queries().list(&Tenants::All, &Filter::default()).await, Err(Error::NotMigrated)));
    assert!(matches!(handle(&schema, LedgerKey::generate()).migrate().await, Err(Error::MissingKey(_))));

    tokio::try_join!(ledger.migrate(), other.migrate()).unwrap();
    assert_eq!(sql("select count(*), count(distinct key) from @.states").await, "4118|4118");
    sql("delete from @.settlements using @.copies c where settlements.key = c.key;
         delete from @.operations using @.copies c where operations.key = c.key")
    .await;
    assert_whole(&open(schema.clone()).await).await;
}

#[tokio::test]
async fn what_the_first_release_stored_gets_its_commitments() {
    let schema = restore().await;
    let setup = timeless().seller(|seller| seller.currency = "USD".parse().ok());
    let world = setup.options(|options| options.schema = schema).start().await;
    let operations = world.ledger.queries().list(&Tenants::All, &Filter::default()).await.unwrap().items;
    let (mut committed, mut open) = (0, 0);
    for operation in operations.iter().filter(|it| it.tool == "buy_products") {
        let is_pruned = world.get(&operation.id).await.request.is_none();
        let expected = if is_pruned { Value::Null } else { json!({"amount": 1000, "currency": "USD"}) };
        assert_eq!(json!(operation.commitment), expected, "{}", operation.id);
        let buys = usize::from(!operation.settled || operation.is(State::Completed))
            + operation.other_media_buy_ids.len();
        committed += if is_pruned { 0 } else { 1000 * buys };
        open += if operation.settled { 0 } else { 1000 };
    }
    let (from, to) = ("2020-01-01T00:00:00Z".parse().ok(), "2200-01-01T00:00:00Z".parse().ok());
    let report = world.ledger.money().report(&Tenants::All, from, to).await.unwrap();
    assert_eq!((report.items[0].committed, report.items[0].open), (committed.into(), open.into()));
    let buys = world.ledger.media_buys(&Tenants::All, None, None, None, 100).await.unwrap().items;
    assert!(buys.iter().any(|buy| buy.budget == Some(1000.into())), "{buys:?}");
}
