//! Search, and pages that hold large or unreadable operations.

use adcp_ledger_core::{Caller, Chore, Error, Filter, Role, State, Tenants};
use serde_json::json;

use crate::support::{Setup, TENANT, World};

async fn found(world: &World, tenants: &Tenants, text: &str) -> Vec<String> {
    world.ledger.queries().search(tenants, text).await.unwrap().into_iter().map(|it| it.id).collect()
}

#[tokio::test]
async fn any_part_of_any_name_is_found_in_any_spelling_before_and_after_packing() {
    let world = Setup::default().without_worker().start().await;
    let named = |order: &str, key: &str| {
        let mut new = world.order(order);
        new.natural_key = key.into();
        new
    };
    world.send("first", named("sync-PO-4711", "Spring")).await;
    world.send("second", named("reject-1", "Fr\u{fc}hling/Spring Stra\u{df}e 100%")).await;
    let task = world.send("third", named("manual-1", "autumn")).await.seller_task_id.unwrap();
    world.send("fourth", named("double_book-1", "winter")).await;
    let second_buy = world.until("fourth", |it| it.disputed).await.other_media_buy_ids.remove(0);
    let rival = Caller::new("rival", "globex", Role::Operator);
    world.ledger.stage(&rival, "theirs", named("sync-2", "spring")).await.unwrap();

    let ours = Tenants::one(TENANT);
    for is_packed in [false, true] {
        for (text, ids) in [
            ("Spring", &["first", "second"][..]),
            ("sPRIN", &["second", "first"]),
            ("\u{feff}FRU\u{308}H\u{200b}LING", &["second"]),
            ("strasse 100%", &["second"]),
            ("po-47", &["first"]),
            ("0%", &["second"]),
            ("THIRD", &["third"]),
            (&task.to_uppercase(), &["third"]),
            (&second_buy, &["fourth"]),
            ("spr_ng", &[]),
            ("first spring", &[]),
            ("\u{200b}", &[]),
        ] {
            assert_eq!(found(&world, &ours, text).await, ids, "{text:?}, packed: {is_packed}");
        }
        assert_eq!(found(&world, &Tenants::All, "PRIN").await, ["theirs", "second", "first"]);

        let others = "insert into @.search_queue (batch)
                      select array[row(gen_random_uuid(), 'tenant-' || n % 7, md5(n::text))::@.search_names]
                      from generate_series(1, 5000) n";
        world.sql(others).await;
        tokio::try_join!(
            world.ledger.admin().prune(Chore::Search),
            world.ledger.admin().prune(Chore::Search)
        )
        .unwrap();
        assert_eq!(world.sql("select count(*) from @.search_queue").await, "0");
    }
    assert_eq!(world.sql("select sum(cardinality(keys)) from @.search_blocks").await, "10005");
}

#[tokio::test]
async fn a_page_of_large_results_ends_early_and_the_next_goes_on() {
    let world = Setup::default().without_worker().start().await;
    let ids = ["manual-1", "manual-2", "manual-3", "manual-4", "manual-5"];
    for id in ids {
        world.buy(id).await;
        world.sandbox.finish_silently(id, adcp_ledger_sandbox::Outcome::Completed).unwrap();
        let mut callback = world.sandbox.callback(id).unwrap();
        // It is small while it is compressed.
        callback.body["result"]["ext"] = json!({"filler": "and so on ".repeat(90_000)});
        assert_eq!(world.sandbox.send(&callback).await.unwrap(), 200);
    }
    let (mut filter, mut pages) = (Filter::default(), Vec::new());
    while pages.is_empty() || filter.cursor.is_some() {
        let page = world.ledger.queries().list(&Tenants::All, &filter).await.unwrap();
        pages.push(page.items.into_iter().map(|it| it.id).collect::<Vec<_>>());
        filter.cursor = page.next_cursor;
    }
    assert_eq!(pages, [&["manual-5", "manual-4", "manual-3"][..], &["manual-2", "manual-1"]]);
}

#[tokio::test]
async fn an_unreadable_operation_is_reported_and_stops_no_other() {
    let world = Setup::default().without_worker().start().await;
    for id in ["manual-1", "sync-1"] {
        world.buy(id).await;
    }
    world.sql("update @.operations set secrets = secrets || '\\x00'::bytea where id = 'manual-1'").await;
    assert!(matches!(world.ledger.get(&world.buyer, "manual-1").await, Err(Error::Unreadable(_))));
    let listed = world.ledger.queries().list(&Tenants::All, &Filter::default()).await.unwrap().items;
    let shown: Vec<_> = listed.iter().map(|it| (&*it.id, &*it.state, it.unreadable.is_some())).collect();
    assert_eq!(shown, [("sync-1", "completed", false), ("manual-1", "submitted", true)]);
    assert_eq!(found(&world, &Tenants::All, "manual").await, ["manual-1"]);
    let findings = world.ledger.admin().check_invariants().await.unwrap();
    assert!(
        findings.iter().any(|it| it.check == "sealed data" && it.detail.contains("acme/manual-1")),
        "{findings:?}"
    );

    world.start_worker();
    world.buy("silent-1").await;
    world.ends("silent-1", State::Completed, 1).await;
    world.ledger.admin().restored().await.unwrap();
}
