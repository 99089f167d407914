//! `serve`: starting, reloading and stopping.

use std::time::Duration;

use adcp_ledger_sandbox::{Proxy, Sink};

use super::start;
use crate::support::{
    eventually, postgres,
    process::{Api, Signal, TOKEN, sink_entry},
    until,
};

#[tokio::test]
async fn three_processes_settle_a_buy_by_callback_and_publish_it() {
    let sink = Sink::start().await.unwrap();
    let (seller, deployment) = start(&format!("poll_interval = \"1h\"\n{}", sink_entry(&sink.url()))).await;
    let (_receiver, worker) = (deployment.serve("receiver").await, deployment.serve("worker").await);
    let operation = deployment.submit("async-1", &["--wait", "60", "--json"]).await.succeeds().json();
    assert_eq!((&operation["state"], &operation["source"]), (&"completed".into(), &"callback".into()));
    assert_eq!(seller.purchases("async-1"), 1);
    sink.wait_for(|event| event.json["id"] == "acme/async-1").await;
    assert_eq!(Api::new(worker.url("metrics").await).get("/metrics").await.0, 200);
}

#[tokio::test]
async fn it_starts_without_its_database_and_is_ready_once_that_answers() {
    let (_seller, mut deployment) = start("").await;
    let proxy = Proxy::start(([127, 0, 0, 1], postgres().port()).into()).await.unwrap();
    deployment.database_url = postgres().url_via(&proxy.address().to_string());
    deployment.save();
    proxy.cut().await;
    let serve = deployment.spawn(&["serve"]);
    let api = serve.api().await;
    assert_eq!((api.get("/healthz").await.0, api.get("/readyz").await.0), (200, 503));
    assert_eq!(api.buy("sync-1", 0).await.0, 503);
    deployment.run(&["list"]).await.exits(6);
    proxy.resume().await.unwrap();
    serve.logged(" ready\n").await;
    assert_eq!(api.buy("sync-1", 30).await.1["state"], "completed");
    assert!(!serve.logs().contains(postgres().password()));
}

#[tokio::test]
async fn sigterm_waits_for_a_send_in_flight_and_records_its_reply() {
    let (seller, deployment) = start("").await;
    let mut serve = deployment.serve("api").await;
    seller.hold_replies();
    serve.api().await.buy("sync-1", 0).await;
    until("the purchase", || seller.purchases("sync-1") == 1).await;
    serve.signal(Signal::SIGTERM);
    serve.logged("draining").await;
    seller.release_replies();
    assert!(serve.ended().await.success());
    let operation = deployment.show("sync-1").await;
    assert_eq!((&operation["state"], &operation["attempts"]), (&"completed".into(), &1.into()));
}

#[tokio::test]
async fn a_seller_that_never_answers_cannot_hold_up_the_drain() {
    let (seller, deployment) = start("timeout = \"1h\"").await;
    let mut serve = deployment.spawn(&["serve", "--drain-timeout", "1"]);
    serve.api().await.buy("hang-1", 0).await;
    until("the write", || seller.totals().writes == 1).await;
    assert!(serve.stop(Signal::SIGTERM).await.success());
    serve.logged("drain timeout").await;
}

#[tokio::test]
async fn sighup_reloads_principals_and_sellers_and_a_bad_file_changes_nothing() {
    let (_seller, deployment) = start("").await;
    let serve = deployment.serve("api").await;
    let mut api = serve.api().await;
    let rotated = deployment.config().replace(TOKEN, "rotated-token");

    deployment.write("adcp-ledger.toml", rotated.clone() + "acounts = []");
    serve.signal(Signal::SIGHUP);
    serve.logged("unknown key `acounts`").await;
    assert_eq!(api.buy("sync-1", 30).await.0, 201);

    deployment.write("adcp-ledger.toml", rotated + "accounts = [\"another\"]");
    serve.signal(Signal::SIGHUP);
    serve.logged("reloaded").await;
    assert_eq!(api.buy("sync-2", 0).await.0, 401);
    api.token = "rotated-token".into();
    assert_eq!(api.buy("sync-2", 0).await.0, 403);
}

#[tokio::test]
async fn secret_files_are_reread_with_no_signal() {
    let pem = adcp_ledger_core::protocol::signing::SigningKey::generate_pem;
    let (seller, deployment) = start("[signing]\nkey = { file = \"key.pem\" }").await;
    let config = deployment.config().replace(&format!("{:?}", seller.token()), r#"{ file = "seller" }"#);
    deployment
        .write("adcp-ledger.toml", config.replace(&format!("{TOKEN:?}"), r#"["spare", { file = "api" }]"#));
    deployment.write("seller", seller.token());
    deployment.write("api", TOKEN);
    deployment.write("key.pem", pem());
    let serve = deployment.serve("api,worker").await;
    let mut api = serve.api().await;
    assert_eq!(api.buy("sync-1", 30).await.1["state"], "completed");

    seller.set_token("next");
    deployment.write("seller", "next");
    deployment.write("api", "next-api");
    deployment.write("key.pem", pem());
    serve.logged("the signing key has changed").await;
    eventually("the old token to lapse", async || (api.get("/v1/operations").await.0 == 401).then_some(()))
        .await;
    api.token = "next-api".into();
    assert_eq!(api.buy("sync-2", 30).await.1["state"], "completed");
}

#[tokio::test]
async fn a_dead_event_is_listed_and_retried() {
    let sink = Sink::start().await.unwrap();
    let (_seller, deployment) = start(&sink_entry(&sink.url())).await;
    deployment.write(
        "adcp-ledger.toml",
        deployment.config().replace("[worker]", "[worker]\nmax_event_attempts = 1"),
    );
    sink.refuse_all();
    let _worker = deployment.serve("worker").await;
    deployment.submit("sync-1", &[]).await.succeeds();
    eventually("a dead event", async || {
        tokio::time::sleep(Duration::from_millis(100)).await;
        deployment.run(&["outbox", "list", "--dead"]).await.stdout.contains("acme/sync-1").then_some(())
    })
    .await;
    deployment.run(&["doctor"]).await.succeeds().says("dead events: 1");
    sink.resume();
    deployment.run(&["outbox", "retry"]).await.succeeds().says("1 event ");
    sink.wait_for(|event| event.json["id"] == "acme/sync-1").await;
}
