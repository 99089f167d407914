//! Restoring from `pg_dump`, by the documented commands.

use std::process::Command;

use adcp_ledger_sandbox::{Seller, SellerOptions};
use serde_json::{Value, json};

use super::start;
use crate::support::{SELLER, eventually, postgres, process::Deployment};

fn run(program: &str, args: &[&str]) {
    let output = Command::new(postgres().bin_dir().join(program)).args(args).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// A ledger that has come back from a backup that was taken before these orders were bought.
async fn having_lost(orders: &[&str]) -> (Seller, Deployment) {
    having_lost_at(SellerOptions::default(), orders).await
}

async fn having_lost_at(options: SellerOptions, orders: &[&str]) -> (Seller, Deployment) {
    let seller = Seller::start(options).await.unwrap();
    let deployment = Deployment::with_sandbox(&seller, "").await;
    let (file, url, schema) =
        (deployment.dir.path().join("ledger.dump"), postgres().url(), &deployment.schema);
    let file = file.to_str().unwrap();
    run("pg_dump", &["--format=custom", "--schema", schema, "--file", file, &url]);
    for order in orders {
        deployment.submit(order, &[]).await.succeeds();
    }
    deployment.sql(&format!("drop schema {schema} cascade")).await;
    run("pg_restore", &["--dbname", &url, file]);
    deployment.run(&["thaw"]).await.exits(4).says("adcp-ledger restored");
    (seller, deployment)
}

async fn repeat(deployment: &Deployment, order: &str) -> Value {
    deployment.submit(order, &["--json"]).await.succeeds().json()
}

#[tokio::test]
async fn what_was_bought_after_the_backup_is_adopted_and_a_repeat_buys_nothing() {
    let (seller, deployment) = having_lost(&["sync-1", "sync-2", "sync-3"]).await;
    assert_eq!(repeat(&deployment, "sync-1").await["reason_code"], "frozen");
    deployment.run(&["restored"]).await.succeeds().says("adopted 3 media buys");
    deployment.run(&["thaw"]).await.succeeds();

    for order in ["sync-1", "sync-2"] {
        let operation = repeat(&deployment, order).await;
        assert_eq!(json!([operation["id"], operation["state"]]), json!([order, "completed"]));
        assert_eq!(operation["result"]["media_buy_id"], operation["media_buy_id"]);
    }
    let replanned = ["submit", "-", "--seller", SELLER, "--natural-key", "sync-3"];
    let request = adcp_ledger_sandbox::samples::buy("sync-3").to_string();
    deployment.feed(&replanned, request.as_bytes()).await.exits(4);
    assert_eq!(seller.total_purchases(), 3);
    let report = deployment.run(&["report", "--json"]).await.succeeds().json();
    assert_eq!(
        json!([report["items"][0]["committed"], report["items"][0]["open"]]),
        json!([3000, 0]),
        "{report}"
    );

    deployment.run(&["stop", "sync-3", "--seller", SELLER]).await.succeeds();
    deployment.run(&["reconcile"]).await.succeeds();
    assert!(!deployment.run(&["doctor"]).await.succeeds().stdout.contains("frozen"));
}

#[tokio::test]
async fn a_thaw_adopts_what_a_seller_that_was_down_could_not_show() {
    let (seller, deployment) = having_lost(&["sync-1"]).await;
    seller.go_down().await;
    deployment.run(&["restored"]).await.succeeds().says("Some books could not be read");
    deployment.run(&["thaw"]).await.exits(4).says("nothing was thawed");
    seller.come_back().await.unwrap();
    deployment.run(&["thaw"]).await.succeeds();
    assert_eq!(repeat(&deployment, "sync-1").await["state"], "completed");
    assert_eq!(seller.total_purchases(), 1);
}

#[tokio::test]
async fn a_seller_that_cannot_say_which_orders_were_lost_stays_frozen_until_they_are_named() {
    let unlisted = SellerOptions { disabled_tools: vec!["get_media_buys".into()], ..Default::default() };
    let (_seller, deployment) = having_lost_at(unlisted, &["sync-1"]).await;
    deployment.run(&["restored"]).await.succeeds();
    deployment.run(&["thaw"]).await.exits(4).says("no get_media_buys");
    deployment.run(&["thaw", "--unchecked"]).await.succeeds();

    let unmarked = SellerOptions { readback_context: false, ..Default::default() };
    let (seller, deployment) = having_lost_at(unmarked, &["sync-1"]).await;
    let buy = &seller.order("sync-1").unwrap().media_buy_ids[0];
    deployment.run(&["restored"]).await.succeeds();
    deployment.run(&["reconcile", "--adopt"]).await.exits(8);
    deployment.run(&["thaw"]).await.exits(4).says(buy).says("natural key");
    deployment.submit("sync-1", &["--adopt-media-buy", buy, "--wait", "30"]).await.succeeds();
    deployment.run(&["thaw"]).await.succeeds();
    deployment.submit("sync-1", &[]).await.exits(4).says(buy);
    assert_eq!(seller.total_purchases(), 1);
}

#[tokio::test]
async fn with_an_agent_and_a_person_the_commands_decide_what_was_unsent() {
    let bot = "[[principals]]\nid = \"bot\"\ntenant = \"acme\"\nrole = \"buyer\"\n";
    let (seller, deployment) = start(&format!("poll_interval = \"100ms\"\n{bot}")).await;
    for order in ["sync-wanted", "sync-unwanted"] {
        deployment.submit(order, &["--hold"]).await.succeeds();
    }
    deployment.run(&["restored"]).await.succeeds();
    deployment.run(&["thaw"]).await.succeeds();
    deployment.run(&["cancel", "sync-unwanted", "--principal", "bot"]).await.exits(4);
    let _worker = deployment.serve("worker").await;
    let cancel = async || (deployment.run(&["cancel", "sync-unwanted"]).await.code == Some(0)).then_some(());
    eventually("a readback to miss it", cancel).await;
    deployment.run(&["dispatch", "sync-wanted"]).await.succeeds();
    eventually("the buy", async || {
        (deployment.show("sync-wanted").await["state"] == "completed").then_some(())
    })
    .await;
    assert_eq!(seller.total_purchases(), 1);
}
