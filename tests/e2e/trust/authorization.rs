//! Authorization is asked afresh, so taking it away stops everything at once.

use std::sync::Arc;

use adcp_ledger_core::{Access, AccessError, Authorizer, Error, Reason, async_trait};
use serde_json::json;

use super::*;

/// Each way to take authorization away.
const REMOVALS: [fn(&World); 3] = [
    |world| {
        let others = principals().into_iter().filter(|principal| principal.id != "buyer").collect();
        world.directory.replace(others, vec![(Tenants::All, world.seller.clone())]).unwrap();
    },
    |world| world.directory.replace(principals(), Vec::new()).unwrap(),
    |world| world.reconfigure(|seller| seller.accounts = Some(vec!["another-account".into()])),
];

async fn is_blocked(world: &World, id: &str) {
    world.until(id, |operation| operation.reason_code == Some(Reason::NotAuthorized)).await;
}

#[tokio::test]
async fn removal_stops_dispatch_and_polls_until_it_is_undone() {
    for remove in REMOVALS {
        let world = quiet().start().await;
        finished(&world, ORDER).await;
        world.ledger.stage(&world.buyer, "sync-2", world.order("sync-2")).await.unwrap();
        let before = world.sandbox.totals();
        remove(&world);
        drop(world.ledger.dispatch(&world.buyer, "sync-2", None).await);
        assert!(world.ledger.stage(&world.buyer, "sync-3", world.order("sync-3")).await.is_err());
        drop(world.ledger.check(&world.operator, ORDER).await);
        world.start_worker();
        is_blocked(&world, "sync-2").await;
        is_blocked(&world, ORDER).await;
        assert_eq!(world.sandbox.totals(), before, "nothing reached the seller");

        world.reconfigure(|_| {});
        world.sql("update @.open_operations set due_at = now()").await;
        world.ledger.check(&world.operator, ORDER).await.unwrap();
        assert_eq!(world.ends(ORDER, State::Completed, 1).await.source, Some(Source::Poll));
        world.ledger.dispatch(&world.buyer, "sync-2", None).await.unwrap();
        world.ends("sync-2", State::Completed, 1).await;
    }
}

#[tokio::test]
async fn removal_answers_a_callback_as_if_its_route_had_never_been() {
    let world = quiet().start().await;
    let genuine = Post::of(&world.sandbox, &finished(&world, ORDER).await);
    let unknown = format!("{}{}", &genuine.url[..genuine.url.len() - 32], "0".repeat(32));
    assert_eq!(Post { url: unknown, ..genuine.clone() }.send().await, "404 not_found");
    for remove in REMOVALS {
        remove(&world);
        assert_eq!(genuine.send().await, "404 not_found");
    }
    assert_unsettled(&world, &["not_authorized"]).await;
    world.reconfigure(|_| {});
    assert_settles(&world, genuine).await;
}

#[tokio::test]
async fn an_agent_that_takes_over_a_sellers_id_cannot_settle_its_predecessors_operations() {
    let world = quiet().start().await;
    let callback = finished(&world, ORDER).await;
    let (successor, entry) = another_seller(SELLER).await;
    world.reconfigure(|seller| *seller = entry);
    assert_eq!(Post::of(&successor, &callback).send().await, "404 not_found");
    assert_unsettled(&world, &["seller_moved"]).await;
    world.reconfigure(|_| {});
    assert_settles(&world, Post::of(&world.sandbox, &callback)).await;
}

#[tokio::test]
async fn removal_stops_a_resume_even_one_that_is_already_stored() {
    for remove in REMOVALS {
        let world = quiet().a2a().start().await;
        assert!(world.buy("pause-1").await.is(State::InputRequired));
        let token = world.ledger.pause(&world.buyer, "pause-1", None).await.unwrap().token;
        let resume = || world.ledger.resume(&world.buyer, "pause-1", &token, json!({}));
        remove(&world);
        assert!(matches!(world.ledger.pause(&world.buyer, "pause-1", None).await, Err(Error::NotFound)));
        assert!(matches!(resume().await, Err(Error::NotFound)));

        world.reconfigure(|_| {});
        resume().await.unwrap();
        remove(&world);
        world.start_worker();
        is_blocked(&world, "pause-1").await;
        assert_eq!(world.sandbox.totals().resumes, 0);
    }
}

struct Down;

#[async_trait]
impl Authorizer for Down {
    async fn authorize(&self, _: Access<'_>) -> Result<Arc<Seller>, AccessError> {
        Err(AccessError::Unavailable("the policy service is down".into()))
    }
}

#[tokio::test]
async fn an_authorizer_outage_is_not_a_denial() {
    let world = quiet().start().await;
    let genuine = Post::of(&world.sandbox, &finished(&world, ORDER).await);
    let blind = Ledger::new(world.options.clone(), Arc::new(Down)).unwrap();
    assert_eq!(genuine.at(&receiver(&world, &blind).await).send().await, "503 unavailable");
    let staged = blind.stage(&world.buyer, "sync-2", world.order("sync-2")).await;
    assert!(matches!(staged, Err(Error::Unavailable(_))));
    assert_unsettled(&world, &[]).await;
    assert_settles(&world, genuine).await;
}
