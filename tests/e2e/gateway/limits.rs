//! Money and memory: what an agent is told at a limit, and large calls.

use adcp_ledger_core::{Limit, Tenants};
use adcp_ledger_sandbox::samples;
use serde_json::{Value, json};

use super::{keyed, operation_id, plan, start};
use crate::support::{Setup, TENANT, api::Api};

#[tokio::test]
async fn a_large_buy_waits_for_approval_and_one_past_the_limit_is_refused() {
    let (world, agent) = start(Setup::default()).await;
    let mut limit = Limit::new("USD".parse().unwrap());
    (limit.per_day, limit.approve_above) = (Some(3500.into()), Some(1500.into()));
    world.directory.set_limits(vec![(Tenants::one(TENANT), limit)]);
    let costing = |order: &str, amount: u32| {
        let mut request = plan(order);
        request["purchases"][0]["budget"] = amount.into();
        request["total_budget"] = json!({"amount": amount, "currency": "USD"});
        request
    };
    let waiting = agent.call("buy_products", &costing("sync-1", 2000)).await;
    assert!(waiting["message"].as_str().unwrap().contains("a person's approval"), "{waiting}");
    agent.write("buy_products", &costing("sync-2", 1000)).await;
    let error = agent.refused("buy_products", &costing("sync-3", 1000), "BUDGET_EXCEEDED").await;
    assert_eq!(
        (&error["recovery"], error["details"]["used"]["amount"].as_f64()),
        (&json!("terminal"), Some(3000.0))
    );
    assert_eq!(world.sandbox.total_purchases(), 1);

    let (api, path) =
        (Api::start(&world).await, format!("/v1/operations/{}/approve", operation_id(&waiting)));
    assert_eq!(api.post("buyer", &path, json!({"note": "Mine."})).await.status, 403);
    api.post("operator", &path, json!({"note": "Agreed."})).await.expect(200);
    agent.poll_until(&waiting, |task| task["status"] == "completed").await;
    assert_eq!(world.sandbox.total_purchases(), 2);
}

#[tokio::test]
async fn a_large_upload_and_a_large_read_both_go_through() {
    let (_world, agent) = start(Setup::default()).await;
    let mut upload = samples::buy("sync-1");
    upload["ext"] = json!({"padding": "x".repeat(3 << 20)});
    assert!(agent.write("buy_products", &keyed(upload)).await["media_buy_id"].is_string());
    let context: Value = json!({"padding": "y".repeat(3 << 20)});
    assert!(agent.call("list_products", &json!({"context": context})).await["context"] == context);
}
