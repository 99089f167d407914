//! Retention: what is pruned, what never is, and that storage levels off.

mod reseal;
mod soak;

use std::time::Duration;

use adcp_ledger_core::{Chore, Error, Outcome, Review, State};
use adcp_ledger_worker::Retention;

use crate::{
    events::{quiet_world, work},
    support::{Setup, World, eventually},
    watches::shows,
};

const DAY: Duration = Duration::from_secs(86400);

async fn finish(world: &World, chore: Chore) {
    while world.ledger.admin().prune(chore).await.unwrap() {}
}

/// Makes everything that retention looks at two days older.
async fn age(world: &World) {
    let sql = "update @.settlements set settled_at = settled_at - interval '2 days';
               update @.revisits set changed_at = changed_at - interval '2 days';
               update @.chores set at = at - interval '2 days'";
    world.sql(sql).await;
}

/// The operations that still have any payload.
async fn unpruned(world: &World) -> String {
    let sql = "select string_agg(id, ' ' order by id) from @.operations o join @.states s using (key)
               where num_nonnulls(request, request_secrets, result, latest, continuation) > 0
                  or exists (select from unnest(s.history) where evidence is not null)
                  or exists (select from @.history h where h.key = o.key and evidence is not null)";
    world.sql(sql).await
}

#[tokio::test]
async fn a_pruned_operation_keeps_its_watch_its_history_and_its_keys() {
    let world = Setup::default().without_worker().start().await;
    let before = world.buy("sync-1").await;
    let story = world.story("sync-1").await;
    age(&world).await;
    work(&world, |worker| worker.retention(Retention { operations: Some(DAY), ..Retention::default() }));
    eventually("pruning", async || unpruned(&world).await.is_empty().then_some(())).await;

    let (after, id) = (world.get("sync-1").await, before.media_buy_id.unwrap());
    assert_eq!((&after.request, &after.fingerprint), (&None, &before.fingerprint));
    assert_eq!(crate::support::world::result(&after), serde_json::json!({"media_buy_id": id}));
    assert_eq!(world.story("sync-1").await, story);

    assert!(world.buy("sync-1").await.is(State::Completed));
    let mut drifted = world.order("sync-1");
    drifted.request["purchases"][0]["budget"] = 2000.into();
    assert!(matches!(world.ledger.stage(&world.buyer, "sync-1", drifted).await, Err(Error::Drift(_))));
    let again = world.ledger.stage(&world.buyer, "another-id", world.order("sync-1")).await;
    assert!(matches!(again, Err(Error::NaturalKeyHeld { holder, .. }) if holder == "sync-1"));

    world.sandbox.set_status(&id, "completed").unwrap();
    assert_eq!(shows(&world, &id, |buy| buy.ended).await.operation_id, "sync-1");
    assert_eq!((world.sandbox.total_purchases(), world.sandbox.totals().writes), (1, 1));
}

#[tokio::test]
async fn open_recent_and_disputed_operations_keep_their_payloads_until_their_turn() {
    let world = Setup::default().slow_polls().start().await;
    for order in ["sync-old", "reject-old", "manual-open", "double_book-1"] {
        world.buy(order).await;
    }
    world.until("double_book-1", |operation| operation.disputed).await;
    age(&world).await;
    world.buy("sync-new").await;
    finish(&world, Chore::Operations(DAY)).await;
    assert_eq!(unpruned(&world).await, "double_book-1 manual-open sync-new");

    world
        .ledger
        .resolve(&world.operator, "double_book-1", Review::new(Outcome::Reviewed, "refunded"))
        .await
        .unwrap();
    let is_at_rest = async || {
        (world.sql("select count(due_at) from @.states where settled_at is not null").await == "0")
            .then_some(())
    };
    eventually("the dispute's errands", is_at_rest).await;
    finish(&world, Chore::Operations(DAY)).await;
    assert_eq!(unpruned(&world).await, "double_book-1 manual-open sync-new");
    age(&world).await;
    finish(&world, Chore::Operations(DAY)).await;
    assert_eq!(
        (&*unpruned(&world).await, &*world.sql("select count(*) from @.revisits").await),
        ("manual-open", "0")
    );
}

#[tokio::test]
async fn operations_are_pruned_in_steps_that_never_go_back() {
    let world = quiet_world().await;
    let settled = "insert into @.settlements (key, settled_at, version, disputed, tenant, seller, tool, state, document, result, facet)
                   select gen_random_uuid(), now() - interval '2 days', 1, false, 't' || n % 3, 's', 'x', 'completed', '{}', 'r',
                          @.add_facet('t' || n % 3, 'p', 's', 'x', '', 'completed')
                   from generate_series(1, 1200) n";
    world.sql(settled).await;
    for (has_more, left) in [(true, "700"), (true, "200"), (false, "0")] {
        assert_eq!(world.ledger.admin().prune(Chore::Operations(DAY)).await.unwrap(), has_more);
        assert_eq!(world.sql("select count(result) from @.states").await, left);
    }
    world.sql("update @.settlements set result = 'r'").await;
    finish(&world, Chore::Operations(DAY)).await;
    assert_eq!(world.sql("select count(result) from @.states").await, "1200");
}

#[tokio::test]
async fn only_what_has_expired_is_deleted() {
    let world = quiet_world().await;
    for order in ["sync-closed", "sync-noisy", "manual-open"] {
        world.buy(order).await;
    }
    world.sql("update @.settlements set settled_at = settled_at - interval '8 days'").await;
    world.buy("sync-recent").await;
    let rows = "insert into @.replay_keys select gen_random_uuid(), null, now() - interval '2 minutes' from generate_series(1, 6000);
                insert into @.replay_keys values (gen_random_uuid(), null, now()), (gen_random_uuid(), null, now() + '1h');
                insert into @.backoffs values (gen_random_uuid(), now() - interval '1h'), (gen_random_uuid(), now() + '1h');
                insert into @.refusals select key, id, 1, now() - interval '9 days' * (id <> 'sync-noisy')::int from @.operations";
    world.sql(rows).await;
    for chore in Chore::ROUTINE {
        tokio::join!(finish(&world, chore), finish(&world, chore));
    }
    assert_eq!(world.sql("select count(*) from @.replay_keys").await, "2");
    assert_eq!(world.sql("select until > now() from @.backoffs").await, "t");
    let refusals = world.sql("select string_agg(reason, ' ' order by reason) from @.refusals").await;
    assert_eq!(refusals, "manual-open sync-noisy sync-recent");
}

#[tokio::test]
async fn merged_tallies_keep_their_sums_and_never_expire_early() {
    let world = quiet_world().await;
    let rows = "insert into @.replay_key_tallies
                select md5((n % 2)::text)::uuid, n % 2 = 0, now() + interval '1s' * (3000 + n % 600), n % 7 from generate_series(1, 60000) n;
                create table @.before as table @.replay_key_tallies;
                insert into @.replay_key_tallies values (md5('0')::uuid, true, now(), 99);
                insert into @.settlement_tallies
                select date_trunc('hour', now()) - interval '1h' * (n % 5), 2, 't' || n % 2, 's', 'completed' from generate_series(1, 60000) n";
    world.sql(rows).await;
    for chore in [Chore::ReplayKeyTallies, Chore::SettlementTallies].repeat(2) {
        tokio::join!(finish(&world, chore), finish(&world, chore));
    }
    let compare = "select bool_and(live >= was), bool_and(live = was) filter (where s in (0, 3600))
                   from generate_series(0, 3600, 60) s, (select distinct scope from @.before) o,
                   lateral (select coalesce(sum(n), 0) as was from @.before where scope = o.scope and expires_at > now() + interval '1s' * s) b,
                   lateral (select coalesce(sum(n), 0) as live from @.replay_key_tallies where scope = o.scope and expires_at > now() + interval '1s' * s) a";
    assert_eq!(world.sql(compare).await, "t|t");
    assert_eq!(
        world.sql("select count(*) <= 6, min(expires_at) > now() from @.replay_key_tallies").await,
        "t|t"
    );
    assert_eq!(
        world.sql("select count(*), min(n), max(n) from @.settlement_tallies").await,
        "10|12000|12000"
    );
}
