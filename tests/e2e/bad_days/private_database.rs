//! The PostgreSQL of `data_dir`, killed and copied.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use adcp_ledger_sandbox::{Seller, SellerOptions};
use nix::{
    sys::signal::kill,
    unistd::{Pid, Uid},
};

use crate::support::{
    SELLER, eventually,
    process::{Deployment, Signal, seller_entry},
};

fn with_data_dir(rest: &str) -> Deployment {
    let deployment = Deployment::blank();
    let config = deployment.config();
    let after_database = &config[config.find("[api]").unwrap()..];
    deployment.write("adcp-ledger.toml", format!("data_dir = \"data\"\n{after_database}{rest}"));
    deployment
}

fn shell(deployment: &Deployment, script: &str) {
    assert!(Command::new("sh").args(["-c", script]).current_dir(&deployment.dir).status().unwrap().success());
}

#[tokio::test]
async fn serve_restarts_a_server_that_was_killed_and_nothing_is_lost() {
    let seller = Seller::start(SellerOptions::default()).await.unwrap();
    let deployment = with_data_dir(&seller_entry(SELLER, &seller.mcp_url(), "mcp", &seller.token()));
    let mut serve = deployment.serve("api,worker").await;
    let api = serve.api().await;
    assert_eq!(api.buy("sync-1", 30).await.1["state"], "completed");

    let pid_file = deployment.dir.path().join("data/postgres/server/pid");
    kill(Pid::from_raw(fs::read_to_string(&pid_file).unwrap().trim().parse().unwrap()), Signal::SIGKILL)
        .unwrap();
    serve.logged("had died, and runs again").await;
    eventually("a buy", async || (api.buy("sync-2", 30).await.1["state"] == "completed").then_some(())).await;
    assert_eq!((api.buy("sync-1", 0).await.0, seller.purchases("sync-1")), (200, 1));
    assert!(serve.stop(Signal::SIGTERM).await.success());
    assert!(!pid_file.exists());
}

#[tokio::test]
async fn a_copy_of_the_folder_that_is_put_back_buys_nothing_twice() {
    let seller = Seller::start(SellerOptions::default()).await.unwrap();
    let deployment = with_data_dir(&seller_entry(SELLER, &seller.mcp_url(), "mcp", &seller.token()));
    deployment.submit("sync-1", &[]).await.succeeds();
    shell(&deployment, "cp -a data backup && mv data moved && mv moved data");
    deployment.submit("sync-2", &[]).await.succeeds().says("completed");
    shell(&deployment, "rm -r data && mv backup data");
    deployment.submit("sync-2", &[]).await.succeeds().says("frozen");
    deployment.run(&["restored"]).await.succeeds();
    deployment.run(&["thaw"]).await.succeeds();
    for order in ["sync-2", "sync-3"] {
        deployment.submit(order, &[]).await.succeeds().says("completed");
    }
    assert_eq!(seller.total_purchases(), 3);
}

#[tokio::test]
async fn data_copied_with_the_wrong_owner_names_the_command_that_mends_it() {
    // Only root can give a file away.
    if !Uid::effective().is_root() {
        return;
    }
    let deployment = with_data_dir("");
    deployment.run(&["migrate"]).await.succeeds();
    shell(&deployment, "chown -R 0 data");
    let refusal = deployment.run(&["list"]).await.exits(1).says("belongs to another user");
    shell(&deployment, refusal.stderr.split('`').nth(1).unwrap().strip_prefix("sudo ").unwrap());
    deployment.run(&["list"]).await.succeeds();

    // The same folder, met by a user who is not root.
    fs::set_permissions(&deployment.dir, PermissionsExt::from_mode(0o755)).unwrap();
    let binary = deployment.dir.path().join("adcp-ledger");
    fs::copy(env!("CARGO_BIN_EXE_adcp-ledger"), &binary).unwrap();
    let list = async || {
        let mut command = tokio::process::Command::new(&binary);
        command.arg("list").current_dir(&deployment.dir).uid(65534).output().await.ok()
    };
    // A fork in another test may still hold the copy open for writing.
    let said = String::from_utf8(eventually("the copy to run", list).await.stderr).unwrap();
    assert!(said.contains("sudo chown -R nobody"), "{said}");
}
