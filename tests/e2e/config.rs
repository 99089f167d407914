//! The configuration file, and `init`.

use std::{fs, os::unix::fs::PermissionsExt};

use adcp_ledger_core::protocol::signing::SigningKey;
use futures_util::future::join_all;

use crate::{
    cli::start,
    support::process::{Deployment, Signal, TOKEN, reserve_port, seller_entry},
};

const SECRET: &str = "8675309";

#[tokio::test]
async fn a_fault_names_its_line_and_key_and_never_its_value() {
    let mut deployment = Deployment::blank();
    let seller = "[[sellers]]\nid = \"s\"\ntenant = \"acme\"\nurl = \"http://127.0.0.1:1\"\n";
    let sink = "[[sinks]]\ntenant = \"acme\"\n";
    for (before, fault, says) in [
        (seller, "tokn = \"§\"", "unknown key `tokn`"),
        (seller, "token = \"§", ""),
        (seller, "token = §x", ""),
        (seller, "token = §", "sellers.token: expected a string"),
        (seller, "token = [\"§\"]", "sellers.token: expected a string"),
        (seller, "token = { envv = \"§\" }", "unknown key `envv`"),
        (seller, "oauth = \"§\"", "sellers.oauth: expected a table"),
        (seller, "protocol = \"§\"", "sellers.protocol: expected `mcp` or `a2a`"),
        (seller, "adcp_version = \"§\"", "sellers.adcp_version"),
        (seller, "accounts = \"x, expected §\"", "sellers.accounts"),
        (seller, "timeout = \"§\"", "sellers.timeout: expected a duration"),
        (seller, "timeout = \"§d\"", "sellers.timeout: must be from 10ms to 1h"),
        (seller, "rate = 0", "sellers.rate: expected a number of calls a second"),
        (seller, "concurrency = 0", "sellers.concurrency: expected a whole number"),
        (seller, "jwks_url = \"§\"", "sellers.jwks_url: expected a URL"),
        (seller, "jwks_url = \"http://keys.example/§\"", "allow_http"),
        (seller, "url = \"§\"", "duplicate key"),
        (sink, "kind = \"http\"", "needs `url`"),
        (&format!("{sink}kind = \"postgres\"\n"), "secret = \"§\"", "sinks.secret"),
        ("[[principals]]\ntenant = \"acme\"\nrole = \"buyer\"\n", "id = \"agent\"", "two principals"),
        (
            "[[principals]]\nid = \"b\"\nrole = \"buyer\"\n",
            "tenant = \"a b\"",
            "principals.tenant: the tenant",
        ),
        ("", "[[sinks]]", "missing key `tenant`"),
        ("", "[retension]", "unknown key `retension`"),
        ("", "[signing]", "missing key `key`"),
    ] {
        deployment.rest = format!("{before}{}", fault.replace('§', SECRET));
        deployment.save();
        let line = deployment.config().trim_end().lines().count();
        let ran = deployment.run(&["migrate"]).await.exits(2).says(&format!("line {line}: ")).says(says);
        assert!(!ran.stderr.contains(SECRET), "{}", ran.stderr);
    }
}

#[tokio::test]
async fn every_documented_setting_is_accepted() {
    let page = include_str!("../../docs/configuration.md");
    let example = page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let deployment = Deployment::blank();
    deployment.write("adcp-ledger.toml", example);
    deployment.write("signing-key.pem", SigningKey::generate_pem());
    deployment.write("old-key.pem", SigningKey::generate_pem());
    let jwks = deployment.run(&["keys", "jwks"]).await.succeeds().json();
    assert_eq!((jwks["keys"].as_array().unwrap().len(), &jwks["keys"][0]["kid"]), (2, &"buyer-2".into()));
    assert!(jwks["keys"][0].get("d").is_none());
}

#[tokio::test]
async fn a_file_saved_on_windows_works_from_another_folder() {
    let (seller, deployment) = start("").await;
    fs::remove_file(deployment.dir.path().join("adcp-ledger.toml")).unwrap();
    fs::create_dir(deployment.dir.path().join("etc")).unwrap();
    let config = deployment.config().replace(&format!("{:?}", seller.token()), r#"{ file = "token" }"#);
    deployment.write("etc/ledger.toml", format!("\u{feff}{}", config.replace('\n', "\r\n\r\n")));
    deployment.write("etc/token", format!("\u{feff}{}\r\n", seller.token()));
    deployment.run(&["list"]).await.exits(2).says("adcp-ledger init");
    deployment.submit("sync-1", &["--config", "etc/ledger.toml"]).await.succeeds().says("completed");
    deployment.run(&["--config", "etc/ledger.toml", "show", "sync-1"]).await.succeeds();
}

#[tokio::test]
async fn a_command_needs_only_its_own_secrets() {
    let unset = |name: &str| format!("{{ env = \"UNSET_{name}\" }}");
    let other = seller_entry("other", "http://127.0.0.1:1", "mcp", "x").replace("\"x\"", &unset("SELLER"));
    let sink = format!(
        "[[sinks]]\ntenant = \"*\"\nkind = \"http\"\nurl = \"http://127.0.0.1:1\"\nsecret = {}",
        unset("SINK")
    );
    let (_seller, mut deployment) = start(&format!("{other}callbacks = \"hmac\"\n{sink}")).await;
    let config = deployment.config().replace(&format!("{TOKEN:?}"), &unset("TOKEN"));
    deployment.write("adcp-ledger.toml", &config);

    deployment.submit("sync-1", &[]).await.succeeds();
    let to_other = ["submit", "-", "--seller", "other", "--natural-key", "k"];
    deployment.feed(&to_other, b"{}").await.exits(2).says("UNSET_SELLER is not set");
    drop(deployment.serve("receiver").await);
    deployment.run(&["serve", "--role", "api"]).await.exits(2).says("UNSET_TOKEN is not set");
    deployment.run(&["serve", "--role", "worker"]).await.exits(2).says("UNSET_SELLER is not set");
    deployment.env.push(("UNSET_SELLER".into(), "token".into()));
    deployment.run(&["serve", "--role", "worker"]).await.exits(2).says("UNSET_SINK is not set");

    deployment.write(
        "adcp-ledger.toml",
        config.replace(&format!("{:?}", deployment.keys[0].reveal()), &unset("KEY")),
    );
    deployment.run(&["migrate"]).await.succeeds();
    deployment.run(&["list"]).await.exits(2).says("UNSET_KEY is not set");
}

#[tokio::test]
async fn what_init_writes_makes_a_buy_and_concurrent_commands_share_its_database() {
    let deployment = Deployment::blank();
    let path = |name: &str| deployment.dir.path().join(name);
    let steps = deployment.run(&["init"]).await.succeeds().stdout;
    let token = fs::read_to_string(path("secrets/api-token")).unwrap();
    deployment.run(&["init"]).await.exits(2).says("overwrites nothing");

    // Only the ports change, so that the test cannot meet a developer's own processes.
    let (seller, _port) = reserve_port();
    let config = fs::read_to_string(path("adcp-ledger.toml")).unwrap();
    let config =
        config.replace("127.0.0.1:8420", "127.0.0.1:0").replace("127.0.0.1:8422", &seller.to_string());
    deployment.write("adcp-ledger.toml", config.replace("127.0.0.1:8421", &deployment.receiver.to_string()));
    for ran in join_all([(); 4].map(|()| deployment.run(&["list"]))).await {
        ran.succeeds();
    }
    let sandbox = deployment.spawn(&["sandbox", "--listen", &seller.to_string()]);
    let mut serve = deployment.spawn(&["serve"]);
    let submit = steps.lines().find_map(|line| line.trim().strip_prefix("adcp-ledger submit")).unwrap();
    let submit: Vec<_> = ["submit"].into_iter().chain(submit.split_whitespace()).collect();
    deployment.run(&submit).await.succeeds().says("completed");
    sandbox.logged("lost_reply").await;
    let mut api = serve.api().await;
    api.token = token.trim().into();
    assert_eq!(api.get("/v1/operations").await.1["items"][0]["natural_key"], "order-1");
    // The agent cannot overrule the ledger, and a command that needs an operator acts as the person.
    let id = api.get("/v1/operations").await.1["items"][0]["id"].as_str().unwrap().to_owned();
    let resolve = ["resolve", &id, "--outcome", "failed", "--note", "No"];
    deployment.run(&[&resolve[..], &["--principal", "buying-agent"]].concat()).await.exits(5);
    deployment.run(&resolve).await.exits(4);
    deployment
        .run(&["doctor"])
        .await
        .succeeds()
        .says("no daily or monthly limit")
        .says("0 failures, 1 warning");
    assert!(serve.stop(Signal::SIGTERM).await.success());

    for secret in [
        "secrets/api-token",
        "secrets/operator-token",
        "secrets/sink-secret",
        "secrets/signing-key.pem",
        ".adcp-ledger/ledger.key",
    ] {
        assert_eq!(fs::metadata(path(secret)).unwrap().permissions().mode() & 0o777, 0o600, "{secret}");
    }
    fs::remove_file(path(".adcp-ledger/ledger.key")).unwrap();
    deployment.run(&["list"]).await.exits(2).says("ledger.key is gone");
}
