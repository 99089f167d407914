//! A ledger that is restored from a real dump buys nothing twice.

use adcp_ledger_sandbox::Seller;
use futures_util::{StreamExt, stream};
use reqwest::Method;
use tokio::process::Command;

use super::*;
use crate::support::{
    eventually, postgres,
    process::{self, Deployment, Signal},
};

async fn start() -> (Seller, Deployment) {
    crate::cli::start("poll_interval = \"200ms\"").await
}

async fn tool(deployment: &Deployment, name: &str, arguments: &[&str]) {
    let mut command = Command::new(postgres().bin_dir().join(name));
    command.args(["--dbname", &postgres().url()]).args(arguments).current_dir(&deployment.dir);
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

async fn back_up(deployment: &Deployment) {
    tool(deployment, "pg_dump", &["--format=custom", "--file=backup", "--schema", &deployment.schema]).await;
}

async fn load_backup(deployment: &Deployment) {
    deployment.sql(&format!("drop schema {} cascade", deployment.schema)).await;
    tool(deployment, "pg_restore", &["--exit-on-error", "backup"]).await;
}

/// Waits until no operation will move without a person, and returns them all.
async fn at_rest(api: &process::Api) -> Vec<Value> {
    eventually("every operation to rest", async || {
        let all = api.get("/v1/operations?limit=500").await.1["items"].as_array()?.clone();
        let waits = |it: &Value| {
            it["state"] == "staged" && it["reason_code"].as_str().is_some_and(|code| code != "frozen")
        };
        all.iter()
            .all(|it| it["settled"] == true || it["reason_code"] == "restored" || waits(it))
            .then_some(all)
    })
    .await
}

#[tokio::test]
async fn an_order_that_was_canceled_after_the_backup_waits_for_a_person() {
    let (seller, deployment) = start().await;
    // With the seller down, both orders are stored and provably unsent.
    seller.go_down().await;
    for name in ["sync-canceled", "sync-wanted"] {
        deployment.submit(name, &[]).await.succeeds();
    }
    back_up(&deployment).await;
    deployment.run(&["cancel", "sync-canceled"]).await.succeeds();
    seller.come_back().await.unwrap();
    let request = samples::buy("sync-canceled").to_string();
    let again = ["submit", "-", "--seller", SELLER, "--natural-key", "replanned", "--wait", "60"];
    deployment.feed(&again, request.as_bytes()).await.succeeds();

    load_backup(&deployment).await;
    deployment.run(&["restored"]).await.succeeds();
    deployment.run(&["reconcile", "--adopt"]).await;
    deployment.run(&["thaw"]).await.succeeds();
    let server = deployment.serve("api,worker").await;
    let api = server.api().await;
    api.buy("silent-later", 0).await;
    at_rest(&api).await;
    for name in ["sync-canceled", "sync-wanted"] {
        assert_eq!(deployment.show(name).await["reason_code"], "restored");
    }

    // It can be called off once a readback has missed it.
    let cancel =
        async || (api.post("/v1/operations/sync-canceled/cancel", &json!({})).await.0 == 200).then_some(());
    eventually("the cancellation", cancel).await;
    deployment.run(&["dispatch", "sync-wanted", "--wait", "60"]).await.succeeds().says("completed");
    assert_eq!(["sync-canceled", "sync-wanted"].map(|name| seller.purchases(name)), [1, 1]);
}

#[tokio::test]
async fn repeating_a_purchase_that_the_backup_lacks_buys_nothing() {
    for is_told in [true, false] {
        let (seller, deployment) = start().await;
        back_up(&deployment).await;
        deployment.submit("sync-1", &[]).await.succeeds();
        load_backup(&deployment).await;
        if is_told {
            deployment.run(&["restored"]).await.succeeds();
        }
        let server = deployment.serve("api,worker").await;
        let api = server.api().await;
        api.buy("sync-1", 0).await;
        let get = async || Some(api.get("/v1/operations/sync-1").await.1).filter(|it| !is_starting(it));
        let repeated = eventually("the repeated order", get).await;
        assert_eq!(seller.purchases("sync-1"), 1, "{repeated:#}");
        // The seller replays the key, so its count alone would hide an order that was sent again.
        assert_eq!(repeated["attempts"], 0, "{repeated:#}");

        deployment.run(&["reconcile", "--adopt"]).await;
        deployment.run(&["thaw"]).await.succeeds();
        api.buy("sync-1", 0).await;
        assert_eq!(api.buy("sync-2", 60).await.1["state"], "completed");
        let operations = at_rest(&api).await;
        let buy = seller.buys().remove(0).media_buy_id;
        let owners =
            operations.iter().filter(|it| it["media_buy_id"] == buy && it["natural_key"] == "sync-1");
        assert_eq!((owners.count(), seller.purchases("sync-1")), (1, 1), "{operations:#?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_under_load_buys_nothing_twice() {
    let (seller, mut deployment) = start().await;
    deployment.lease = "1s";
    deployment.save();
    let behaviours = ["sync", "async", "slow", "forget", "http_503", "unavailable", "drop"].iter().cycle();
    let names: Vec<_> =
        behaviours.zip(0..105).map(|(behaviour, number)| format!("{behaviour}-{number}")).collect();
    let put_all = async |api: &process::Api, names: &[String]| {
        let puts = stream::iter(names).map(async |name| {
            let path = format!("/v1/operations/{name}");
            api.call(Method::PUT, &path, Some(&process::operation(name))).await.unwrap().0
        });
        puts.buffer_unordered(8).collect::<Vec<_>>().await
    };

    let mut server = deployment.serve("api,receiver,worker").await;
    let api = server.api().await;
    put_all(&api, &names[..35]).await;
    tokio::join!(put_all(&api, &names[35..70]), back_up(&deployment));
    put_all(&api, &names[70..]).await;
    server.stop(Signal::SIGKILL).await;
    // What the seller had accepted is booked before the ledger is back.
    until("the seller's tasks", || {
        seller.audit().values().all(|order| order.task_ids.len() <= order.media_buys_created)
    })
    .await;

    load_backup(&deployment).await;
    deployment.run(&["restored"]).await.succeeds();
    let server = deployment.serve("api,receiver,worker").await;
    let api = server.api().await;
    // The agents repeat every order, some while the ledger is still frozen.
    put_all(&api, &names[90..]).await;
    deployment.run(&["reconcile", "--adopt"]).await;
    deployment.run(&["thaw"]).await.succeeds();
    let statuses = put_all(&api, &names).await;
    assert!(statuses.iter().all(|status| [200, 201, 409].contains(status)), "{statuses:?}");
    for waiting in at_rest(&api).await.iter().filter(|it| it["reason_code"] == "restored") {
        api.post(&format!("/v1/operations/{}/dispatch", text(&waiting["id"])), &json!({})).await;
    }
    let is_open =
        async |state| api.get(&format!("/v1/operations?state={state}")).await.1["items"] != json!([]);
    eventually("what waits to be sent", async || (!is_open("staged").await).then_some(())).await;
    let operations = at_rest(&api).await;
    for name in &names {
        let bought = operations.iter().filter(|it| it["natural_key"] == *name && it["state"] == "completed");
        assert_eq!((seller.purchases(name), bought.count()), (1, 1), "{name}");
    }
    deployment.run(&["reconcile"]).await.succeeds();
}

#[tokio::test]
async fn repeating_a_lost_order_that_the_seller_is_still_deciding_opens_no_second_task() {
    let (seller, deployment) = start().await;
    back_up(&deployment).await;
    deployment.submit("manual-1", &[]).await.succeeds();
    load_backup(&deployment).await;
    deployment.run(&["restored"]).await.succeeds();
    deployment.run(&["thaw"]).await.succeeds();
    deployment.submit("manual-1", &[]).await.succeeds();
    assert_eq!(seller.order("manual-1").unwrap().task_ids.len(), 1);

    seller.finish_silently("manual-1", adcp_ledger_sandbox::Outcome::Completed).unwrap();
    deployment.run(&["reconcile", "--adopt"]).await.succeeds();
    assert_eq!(
        (&deployment.show("manual-1").await["state"], seller.total_purchases()),
        (&json!("completed"), 1)
    );
}
