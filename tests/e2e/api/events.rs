//! Pulling events.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{
    Setup, World,
    api::{Api, column},
};

#[tokio::test]
async fn a_claim_waits_for_an_event_and_an_acknowledgement_removes_it() {
    let world = Setup::default().options(|it| it.lease = Duration::from_secs(60)).start().await;
    let api = Api::start(&world).await;
    let (claim, _) =
        tokio::join!(api.post("buyer", "/v1/events/claim", json!({"wait": 50})), world.buy("sync-1"));
    let claim = claim.expect(200);
    assert_eq!(column(&claim, "id"), ["acme/sync-1"]);
    let lease = json!({"lease": claim["lease"]});
    api.post("rival", "/v1/events/ack", lease.clone()).await.problem(409, "lease_lapsed");
    assert_eq!(api.post("buyer", "/v1/events/ack", lease).await.expect(200)["acknowledged"], 1);

    let empty = api.post("buyer", "/v1/events/claim", Value::Null).await.expect(200);
    assert_eq!(
        api.post("buyer", "/v1/events/ack", json!({"lease": empty["lease"]})).await.expect(200)["acknowledged"],
        0
    );
    api.post("buyer", "/v1/events/ack", json!({})).await.problem(422, "invalid");
    assert_eq!(api.get("viewer", "/v1/events").await.expect(200)["items"], json!([]));
}

#[tokio::test]
async fn a_lapsed_lease_cannot_acknowledge_what_another_has_claimed() {
    let world = World::start().await;
    let api = Api::start(&world).await;
    world.buy("sync-1").await;
    let claim =
        async || api.post("buyer", "/v1/events/claim", json!({"wait": 50, "limit": 1})).await.expect(200);
    let (first, second) = (claim().await, claim().await);
    assert_eq!(first["items"], second["items"]);
    api.post("buyer", "/v1/events/ack", json!({"lease": first["lease"]})).await.problem(409, "lease_lapsed");
}

#[tokio::test]
async fn dead_letters_are_listed_and_retried() {
    let world = Setup::default().without_worker().start().await;
    let api = Api::start(&world).await;
    for id in ["reject-1", "reject-2", "reject-3", "reject-4"] {
        world.buy(id).await;
    }
    world.sql("update @.outbox set due_at = null where subject <> 'reject-2'").await;
    let first = api.get("viewer", "/v1/events?dead=true&limit=2").await.expect(200);
    let rest = format!("/v1/events?dead=true&cursor={}", first["next_cursor"].as_str().unwrap());
    let rest = api.get("viewer", &rest).await.expect(200);
    let mut dead = [column(&first, "subject"), column(&rest, "subject")].concat();
    dead.sort();
    assert_eq!((dead, &rest["next_cursor"]), (vec!["reject-1", "reject-3", "reject-4"], &Value::Null));

    let retry =
        async |body| api.post("operator", "/v1/events/retry", body).await.expect(200)["retried"].clone();
    assert_eq!(retry(json!({"id": "acme/reject-3"})).await, 1);
    assert_eq!(retry(Value::Null).await, 2);
    assert_eq!(world.all_events().await.len(), 4);
}
