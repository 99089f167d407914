//! Pulling events under leases.

use std::time::Duration;

use adcp_ledger_core::{Claim, DEFAULT_MAX_EVENT_ATTEMPTS, Tenants};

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

    assert_eq!(world.ledger.retry_events(&world.operator, None).await.unwrap(), 0);
    assert_eq!(world.ledger.retry_events(&world.operator, Some("acme/sync-1")).await.unwrap(), 1);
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
    let first = world.ledger.outbox(&two, false, None, 2).await.unwrap();
    let rest = world.ledger.outbox(&two, false, Some(first[1].seq), 2).await.unwrap();
    let mut subjects: Vec<_> = first.iter().chain(&rest).map(|item| &*item.subject).collect();
    subjects.sort_unstable();
    assert_eq!((subjects, outbox(&world).await.len()), (vec!["sync-1", "sync-2", "sync-3"], 4));
    assert!(world.ledger.outbox(&Tenants::All, true, None, 10).await.unwrap().is_empty());
}
