//! A second person's word.

use super::*;
use crate::support::api::Api;

#[tokio::test]
async fn only_an_operator_who_did_not_stage_a_write_can_let_it_go() {
    let world = limited(Setup::default(), approving_above(500)).await;
    let api = Api::start(&world).await;
    let staged = api.put("operator", "sync-1?wait=30", &json!(order("sync-1", 900))).await.expect(201);
    assert_eq!((&staged["state"], &staged["reason_code"]), (&json!("staged"), &json!("awaiting-approval")));
    let asked = &world.events("sync-1", "approval_requested").await[0]["data"];
    assert_eq!(
        (&asked["commitment"], &asked["account"]),
        (&json!(usd(900)), &json!({"account_id": "acct-1"}))
    );

    for verb in ["approve", "decline"] {
        for who in ["operator", "buyer", "viewer"] {
            api.post(who, &format!("/v1/operations/sync-1/{verb}"), json!({}))
                .await
                .problem(403, "forbidden");
        }
        api.post("rival", &format!("/v1/operations/sync-1/{verb}"), Value::Null)
            .await
            .problem(404, "not_found");
    }
    assert_eq!(
        api.post("operator", "/v1/operations/sync-1/dispatch", json!({})).await.json["state"],
        "staged"
    );
    assert_eq!(world.sandbox.totals().writes, 0);

    let admin = adcp_ledger_core::Caller::new("admin", TENANT, adcp_ledger_core::Role::Operator);
    world.ledger.approve(&admin, "sync-1", Some("The client has signed.")).await.unwrap();
    world.ends("sync-1", State::Completed, 1).await;
    let history = world.ledger.queries().history(&world.buyer, "sync-1").await.unwrap();
    let approval = history.iter().find(|item| item.actor.as_deref() == Some("admin")).unwrap();
    assert_eq!(approval.detail.as_deref(), Some("The client has signed."));
    assert!(world.story("sync-1").await.contains("approval threshold of 500.00 USD"));
}

#[tokio::test]
async fn a_write_holds_its_room_until_it_is_declined_or_nobody_has_answered_in_time() {
    let world = limited(Setup::default(), approving_above(500)).await;
    let api = Api::start(&world).await;
    awaits_approval(&world, "sync-1", order("sync-1", 600)).await;
    awaits_approval(&world, "sync-2", order("sync-2", 700)).await;
    assert_eq!(used(&world).await, usd(1300));
    let declined = api.post("operator", "/v1/operations/sync-1/decline", json!({"note": "Too much."})).await;
    assert_eq!(declined.expect(200)["state"], "canceled");
    api.post("operator", "/v1/operations/sync-1/approve", Value::Null).await.problem(409, "conflict");
    let approved = api.post("operator", "/v1/operations/sync-2/approve?wait=30", Value::Null).await;
    assert_eq!(approved.expect(200)["state"], "completed");

    let mut forgotten = order("sync-3", 800);
    forgotten.send_before = Some(jiff::Timestamp::now() + std::time::Duration::from_secs(1));
    world.ledger.stage(&world.buyer, "sync-3", forgotten).await.unwrap();
    world.ends("sync-3", State::Canceled, 0).await;
    assert_eq!((used(&world).await, at_the_seller(&world)), (usd(700), 700.0));
}
