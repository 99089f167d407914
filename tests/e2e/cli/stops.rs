//! `stop`, `freeze` and `thaw`, by command and by API.

use serde_json::{Value, json};

use super::start;
use crate::support::{SELLER, eventually, process::Deployment};

async fn bought(deployment: &Deployment, order: &str) -> String {
    deployment.submit(order, &["--json"]).await.succeeds().json()["media_buy_id"].as_str().unwrap().into()
}

#[tokio::test]
async fn the_command_stops_a_buy_through_a_freeze_and_a_newer_revision_with_no_worker() {
    let (seller, deployment) = start("").await;
    let id = bought(&deployment, "sync-1").await;
    seller.set_status(&id, "active").unwrap();
    deployment.run(&["freeze", "--seller", "mistyped"]).await.exits(3);
    deployment.run(&["freeze", "--note", "Runaway agent"]).await.succeeds().says("frozen, by agent");
    deployment.run(&["doctor", "--quick"]).await.succeeds().says("Runaway agent");
    assert_eq!(deployment.submit("sync-2", &["--json"]).await.succeeds().json()["reason_code"], "frozen");

    deployment.run(&["stop", &id, "--seller", SELLER]).await.succeeds().says("completed");
    assert_eq!(seller.buy(&id).unwrap().status, "paused");
    deployment.run(&["stop", "sync-1", "--seller", SELLER, "--cancel"]).await.succeeds();
    assert_eq!(seller.buy(&id).unwrap().status, "canceled");
    deployment.run(&["stop", "nothing", "--seller", SELLER]).await.exits(5);
    assert_eq!(seller.purchases("sync-2"), 0);

    deployment.run(&["thaw"]).await.succeeds().says("Nothing is frozen");
    deployment.run(&["dispatch", "sync-2", "--wait", "30"]).await.succeeds();
    assert_eq!(seller.purchases("sync-2"), 1);
}

#[tokio::test]
async fn the_api_stops_for_a_buyer_and_freezes_only_for_an_operator() {
    let bot = "[[principals]]\nid = \"bot\"\ntenant = \"acme\"\ntoken = \"bot-token\"\nrole = \"buyer\"\n";
    let (seller, deployment) = start(bot).await;
    let id = bought(&deployment, "sync-1").await;
    let serve = deployment.serve("api,worker").await;
    let (operator, mut buyer) = (serve.api().await, serve.api().await);
    buyer.token = "bot-token".into();
    assert_eq!(buyer.post("/v1/freeze", &json!({})).await.0, 403);
    let (status, frozen) = operator.post("/v1/freeze", &json!({"seller": SELLER, "note": "Audit"})).await;
    assert_eq!((status, &frozen["items"][0]["seller"]), (200, &json!(SELLER)));
    assert_eq!(buyer.get("/v1/freezes").await.1, frozen);
    let metrics = format!("{}/metrics", serve.url("api").await);
    let scrape = async || {
        adcp_ledger_core::protocol::net::http_client()
            .get(&metrics)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
    };
    eventually("the gauge", async || scrape().await.contains("adcp_ledger_freezes 1").then_some(())).await;

    let stop = format!("/v1/media-buys/{SELLER}/{id}/stop?wait=30");
    let (status, operation) = buyer.post(&stop, &json!({"cancel": true})).await;
    assert_eq!((status, &operation["state"]), (200, &json!("completed")));
    assert_eq!(seller.buy(&id).unwrap().status, "canceled");
    assert_eq!(buyer.post(&stop, &json!({"pause": true})).await.0, 422);

    assert_eq!(buyer.post("/v1/thaw", &json!({})).await.0, 403);
    assert_eq!(operator.post("/v1/thaw", &json!({})).await.1["items"], Value::Array(Vec::new()));
}
