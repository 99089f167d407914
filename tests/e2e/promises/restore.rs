//! A ledger that is restored from a real dump buys nothing twice.

use adcp_ledger_sandbox::Seller;
use tokio::process::Command;

use super::*;
use crate::support::{
    eventually, postgres,
    process::{self, Deployment},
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
