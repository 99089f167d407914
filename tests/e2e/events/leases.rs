//! Pulling events under leases.

use std::time::Duration;

use adcp_ledger_core::{Claim, DEFAULT_MAX_EVENT_ATTEMPTS, OutboxFilter, Tenants};

use super::{buy_for, copy_events, outbox, quiet_world};
use crate::support::{PATIENCE, TENANT, World};

async fn claim(world: &World) -> Claim {
    world.ledger.claim_events(TENANT, 1000, Duration::ZERO).await.unwrap()
}

#[tokio::test]
async fn a_lapsed_lease_that_another_has_claimed_does_nothing() {
    let world = quiet_world().await;
    let ledger = &world.ledger;
    let (first, _) = tokio::join!(ledger.claim_events(TENANT, 10, PATIENCE), world.buy("sync-1"));
    let (first, second) = (first.unwrap(), ledger.claim_events(TENANT, 10, PATIENCE).await.unwrap());
    assert_eq!((&second.events[0].body, second.events[0].attempts), (&first.events[0].body, 2));

    assert_eq!(ledger.renew_events(TENANT, first.lease).await.unwrap(), 0);
    ledger.refuse_events(TENANT, first.lease, &[(first.events[0].seq, "late".into())], 1).await.unwrap();
    assert_eq!(ledger.ack_events(TENANT, first.lease).await.unwrap(), 0);
    assert_eq!(ledger.ack_events("globex", second.lease).await.unwrap(), 0);
    assert_eq!(ledger.ack_events(TENANT, second.lease).await.unwrap(), 1);
}

#[tokio::test]
async fn one_claim_can_be_part_acknowledged_part_refused_and_part_renewed() {
    let world = quiet_world().await;
    for order in ["sync-1", "sync-2", "sync-3"] {
        world.buy(order).await;
    }
    let (ledger, Claim { events, lease }) = (&world.ledger, claim(&world).await);
    assert_eq!(ledger.ack_some_events(TENANT, lease, &[events[0].seq]).await.unwrap(), 1);
    ledger.refuse_events(TENANT, lease, &[(events[1].seq, "no\0\x1b[2J".into())], 5).await.unwrap();
    assert_eq!(ledger.renew_events(TENANT, lease).await.unwrap(), 1);
    assert_eq!(ledger.ack_events(TENANT, lease).await.unwrap(), 1);
    let left = outbox(&world).await;
    assert_eq!(
        (left.len(), &*left[0].subject, left[0].last_error.as_deref()),
        (1, "sync-2", Some("no  [2J"))
    );
}

#[tokio::test]
async fn by_default_an_event_outlives_many_hours_of_refusals() {
    let world = quiet_world().await;
    world.buy("sync-1").await;
    world.sql("update @.outbox set attempts = 200").await;
    let Claim { events, lease } = claim(&world).await;
    let refusal = [(events[0].seq, "down".into())];
    world.ledger.refuse_events(TENANT, lease, &refusal, DEFAULT_MAX_EVENT_ATTEMPTS).await.unwrap();
    assert_eq!(world.sql("select due_at - now() between '200s' and '300s' from @.outbox").await, "t");

    assert_eq!(world.ledger.events().retry(&world.operator, None, None).await.unwrap(), 0);
    assert_eq!(world.ledger.events().retry(&world.operator, None, Some("acme/sync-1")).await.unwrap(), 1);
    assert_eq!(claim(&world).await.events[0].attempts, 1);
}

#[tokio::test]
async fn an_event_that_cannot_be_unsealed_blocks_no_other() {
    let world = quiet_world().await;
    world.buy("sync-1").await;
    world.sql("update @.outbox set body = set_byte(body, 40, get_byte(body, 40) # 1)").await;
    world.buy("sync-2").await;
    let claim = world.ledger.claim_events(TENANT, 1, Duration::ZERO).await.unwrap();
    assert_eq!(claim.events[0].id, "acme/sync-2");
    assert_eq!(world.ledger.ack_events(TENANT, claim.lease).await.unwrap(), 1);
    assert!(outbox(&world).await[0].last_error.as_ref().unwrap().contains("damaged"));
}

#[tokio::test]
async fn a_claim_is_bounded_in_bytes_however_well_its_events_compress() {
    let world = quiet_world().await;
    let mut order = world.order("sync-1");
    order.request["context"] = serde_json::json!({"padding": "x".repeat(200_000)});
    world.send("sync-1", order).await;
    world.sql(&copy_events(59)).await;
    let mut claimed = 0;
    while claimed < 60 {
        let Claim { events, lease } = claim(&world).await;
        let bytes: usize = events.iter().map(|event| event.body.len()).sum();
        assert!((200_000..5 << 20).contains(&bytes) && events.len() < 60, "{bytes}");
        assert!(events.iter().all(|event| event.attempts == 1));
        claimed += world.ledger.ack_events(TENANT, lease).await.unwrap();
    }
}

#[tokio::test]
async fn the_outbox_is_listed_in_pages_across_tenants() {
    let world = quiet_world().await;
    for (tenant, order) in
        [("globex", "sync-1"), (TENANT, "sync-2"), ("globex", "sync-3"), ("initech", "sync-4")]
    {
        buy_for(&world, tenant, order).await;
    }
    let two = Tenants::Named(vec![TENANT.into(), "globex".into()]);
    let first = world.ledger.events().list(&two, &OutboxFilter::default(), 2).await.unwrap();
    let rest = world
        .ledger
        .events()
        .list(&two, &OutboxFilter { dead: None, after_seq: Some(first[1].seq), stream: None }, 2)
        .await
        .unwrap();
    let mut subjects: Vec<_> = first.iter().chain(&rest).map(|item| &*item.subject).collect();
    subjects.sort_unstable();
    assert_eq!((subjects, outbox(&world).await.len()), (vec!["sync-1", "sync-2", "sync-3"], 4));
    assert!(
        world
            .ledger
            .events()
            .list(&Tenants::All, &OutboxFilter { dead: Some(true), after_seq: None, stream: None }, 10)
            .await
            .unwrap()
            .is_empty()
    );
}

#[tokio::test]
async fn a_claim_writes_one_lease_and_leaves_its_events_rows_alone() {
    let world = quiet_world().await;
    world.buy("sync-1").await;
    world.sql(&copy_events(99)).await;
    let versions = "select string_agg(ctid::text || xmin || xmax, '' order by seq) from @.outbox";
    let before = world.sql(versions).await;
    let Claim { events, lease } = claim(&world).await;
    assert_eq!((events.len(), world.ledger.renew_events(TENANT, lease).await.unwrap()), (100, 100));
    assert_eq!(world.sql(versions).await, before);
    assert_eq!(world.sql("select count(*) from @.event_leases").await, "1");
    assert_eq!(world.ledger.ack_events(TENANT, lease).await.unwrap(), 100);
    assert_eq!(world.sql("select count(*) from @.event_leases").await, "0");
}

#[tokio::test]
async fn events_that_were_leased_or_refused_while_the_clock_was_ahead_are_still_published() {
    let (world, sink) = (quiet_world().await, super::Tally::default());
    world.buy("sync-1").await;
    let Claim { events, lease } = claim(&world).await;
    world.ledger.refuse_events(TENANT, lease, &[(events[0].seq, "down".into())], 5).await.unwrap();
    buy_for(&world, "globex", "sync-2").await;
    world.ledger.claim_events("globex", 1, Duration::ZERO).await.unwrap();
    buy_for(&world, "initech", "sync-3").await;
    world.sql("update @.outbox set due_at = due_at + '2 days'; update @.event_leases set until = until + '2 days'").await;
    super::work(&world, |worker| worker.sink(Tenants::All, sink.clone()));
    super::outbox_until(&world, <[_]>::is_empty).await;
    assert_eq!(sink.0.lock().unwrap().len(), 3);
}

#[tokio::test]
async fn claiming_and_acknowledging_read_no_more_of_a_long_queue_than_they_take() {
    let world = quiet_world().await;
    world.buy("sync-1").await;
    let work = format!(
        "do $$ declare token uuid; begin
             for copies in 0..1 loop
                 if copies > 0 then {}; end if;
                 token := gen_random_uuid();
                 perform @.claim_events('acme default', token, '1 min', 10, 1000000, null);
                 perform @.refuse_events('acme', token, '{{2}}', '{{no}}', '{{failed}}', '{{0}}', 5);
                 if copies > 0 then perform @.ack_events('acme', token, null); end if;
             end loop;
             assert pg_stat_get_xact_tuples_returned('@.outbox_pkey'::regclass) < 100;
         end $$",
        copy_events(3000)
    );
    world.sql(&work).await;
    assert_eq!(world.sql("select count(*) from @.outbox").await, "2992");
}
