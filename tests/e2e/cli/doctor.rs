//! `doctor`.

use adcp_ledger_core::protocol::Release;
use adcp_ledger_sandbox::{Postgres, Replay, Seller, SellerOptions};

use super::start;
use crate::support::process::{Deployment, reserve_port, seller_entry};

/// Each failure as `section: check`. Every one must come with a remedy.
async fn failures(deployment: &Deployment) -> Vec<String> {
    let ran = deployment.run(&["doctor", "--json"]).await;
    let mut failures = Vec::new();
    for section in ran.json()["sections"].as_array().unwrap() {
        for finding in section["findings"].as_array().unwrap().iter().filter(|it| it["health"] == "failure") {
            assert!(finding["remedy"].is_string(), "{finding}");
            failures.push(format!(
                "{}: {}",
                section["title"].as_str().unwrap(),
                finding["check"].as_str().unwrap()
            ));
        }
    }
    ran.exits(i32::from(!failures.is_empty()));
    failures
}

#[tokio::test]
async fn a_healthy_deployment_passes_and_its_seller_is_only_read() {
    let (seller, deployment) = start("poll_interval = \"100ms\"").await;
    let _serve = deployment.serve("receiver").await;
    for order in ["sync-1", "reject-1", "task_canceled-1", "double_book-1", "status_canceled-1", "manual-1"] {
        deployment.submit(order, &["--wait", "0.5"]).await;
    }
    let writes = seller.totals().writes;
    let ran = deployment.run(&["doctor"]).await.succeeds();
    ran.says("answers at").says("get_task_status").says("1 signing key").says("within 1d").says("checked: 6");
    assert_eq!(seller.totals().writes, writes);
}

#[tokio::test]
async fn each_sellers_fault_is_named() {
    let options =
        SellerOptions { replay: Replay::Undeclared, releases: vec![Release::V3_1], ..Default::default() };
    let (odd, fine) =
        (Seller::start(options).await.unwrap(), Seller::start(Default::default()).await.unwrap());
    let (nowhere, _port) = reserve_port();
    let entry = |id, url: &str, token: &str| seller_entry(id, url, "mcp", token);
    let sellers = [
        entry("down", &format!("http://{nowhere}/mcp"), "token"),
        entry("locked", &fine.mcp_url(), "wrong-token"),
        entry("old", &odd.mcp_url(), &odd.token()),
        entry("mute", &odd.mcp_url(), &odd.token()) + "adcp_version = \"3.1\"\n",
        entry("keyless", &fine.mcp_url(), &fine.token()) + &format!("jwks_url = \"{}/none\"\n", fine.url()),
    ];
    let found = failures(&Deployment::new(&sellers.concat()).await).await;
    for (seller, check) in [
        ("down", "reachable"),
        ("locked", "credential"),
        ("old", "version"),
        ("mute", "replay window"),
        ("keyless", "callbacks"),
    ] {
        assert!(found.contains(&format!("Seller {seller} of acme: {check}")), "{seller}: {found:?}");
    }
}

#[tokio::test]
async fn a_seller_like_prebids_is_really_read_and_its_settings_are_recommended() {
    let seller = Seller::start(SellerOptions::prebid()).await.unwrap();
    seller.add_buys("acct-1", 2);
    let entry = |id, url: &str| seller_entry(id, url, "mcp", &seller.token());
    let sellers = [
        entry("slashless", &format!("{}/mcp", seller.url())),
        entry("plain", &seller.mcp_url()) + "accounts = [\"acct-1\"]\n",
        entry("hmac", &seller.mcp_url()) + "callbacks = \"hmac\"\n",
    ];
    let deployment = Deployment::new(&sellers.concat()).await;
    deployment
        .run(&["doctor", "--seller", "slashless"])
        .await
        .exits(1)
        .says("/mcp/ is: the trailing slash counts");
    let ran = deployment.run(&["doctor", "--seller", "plain"]).await.exits(1);
    let ran = ran.says("2 media buys if asked without account").says("it reports a buy's spend");
    ran.says("tool = \"create_media_buy\"").says("needs a person").says("  callbacks = \"bearer\"");
    deployment.run(&["doctor", "--seller", "hmac"]).await.succeeds().says("  callbacks = \"bearer\"");
    assert_eq!(seller.totals().writes, 0);
}

#[tokio::test]
async fn a_database_that_is_unmigrated_undurable_or_down_fails() {
    let careless = Postgres::temporary().await.unwrap();
    let mut deployment = Deployment::blank();
    deployment.database_url = careless.url();
    deployment.save();
    assert_eq!(failures(&deployment).await, ["Database: schema"]);
    deployment.run(&["migrate"]).await.succeeds();
    careless.sql(&format!("alter table {}.outbox set unlogged", deployment.schema)).await.unwrap();
    assert_eq!(failures(&deployment).await, ["Database: durability"]);
    careless.stop().await.unwrap();
    assert_eq!(failures(&deployment).await, ["Database: connection"]);
}

#[tokio::test]
async fn rows_changed_behind_the_ledgers_back_are_found() {
    let (_seller, deployment) = start("").await;
    let mut expected = Vec::new();
    for (order, check, damage) in [
        ("sync-1", "rows", "update @.settlements set history = history[2:] where key"),
        ("sync-2", "one winner", "update @.settlements set history = history[:1] where key"),
        ("manual-3", "none stranded", "update @.open_operations set due_at = null where key"),
        ("sync-4", "natural keys", "update @.operations set key_place = null where key"),
        ("sync-5", "media buys", "delete from @.media_buys where owner"),
    ] {
        deployment.submit(order, &[]).await.succeeds();
        deployment.sql(&format!("{damage} = (select key from @.operations where id = '{order}')")).await;
        expected.push(format!("Ledger: {check}"));
        assert_eq!(failures(&deployment).await, expected);
    }
    deployment.run(&["doctor"]).await.exits(1).says("acme/manual-3");
    deployment.run(&["check", "manual-3"]).await.succeeds();
    assert!(!failures(&deployment).await.contains(&expected[2]));
}
