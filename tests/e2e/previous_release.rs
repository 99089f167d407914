//! Upgrading what the binary of release 0.1.0 wrote. `scripts/build-previous-release.sh` builds it.

use std::path::PathBuf;

use adcp_ledger_sandbox::{Outcome, Seller};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    first_format::assert_contains,
    support::{
        SELLER, eventually,
        process::{Api, Deployment, Signal, operation, seller_entry},
    },
};

const IBAN: &str = "DE89370400440532013000";

/// Makes the deployment run release 0.1.0, and returns this release's binary.
fn go_back(deployment: &mut Deployment) -> PathBuf {
    let previous =
        std::env::var_os("ADCP_TEST_PREVIOUS_RELEASE").expect("ADCP_TEST_PREVIOUS_RELEASE is not set");
    std::mem::replace(&mut deployment.program, previous.into())
}

async fn put(api: &Api, id: &str, body: &Value) -> (u16, Value) {
    api.call(Method::PUT, &format!("/v1/operations/{id}?wait=0"), Some(body)).await.unwrap()
}

async fn reaches(api: &Api, id: &str, state: &str) {
    let path = format!("/v1/operations/{id}");
    eventually(&format!("{id} to be {state}"), async || {
        (api.get(&path).await.1["state"] == state).then_some(())
    })
    .await
}

async fn read_all(api: &Api, ids: impl Iterator<Item = &str>) -> Value {
    let mut all = json!({});
    for id in ids {
        let path = format!("/v1/operations/{id}");
        all[id] = json!([api.get(&path).await.1, api.get(&format!("{path}/history")).await.1]);
    }
    all
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_PREVIOUS_RELEASE"]
async fn a_deployment_is_stopped_migrated_and_started_and_the_old_release_then_refuses() {
    let seller = Seller::start(Default::default()).await.unwrap();
    let mut deployment = Deployment::blank();
    deployment.rest = seller_entry(SELLER, &seller.mcp_url(), "mcp", &seller.token())
        + "callbacks = \"hmac\"\npoll_interval = \"1h\"\n";
    deployment.save();
    let current = go_back(&mut deployment);
    deployment.run(&["migrate"]).await.succeeds();

    let with = |order: &str, member: &str, value: Value| {
        let mut body = operation(order);
        body[member] = value;
        body
    };
    let mut banked = operation("sync-bank");
    banked["request"]["ext"] = json!({"bank": {"iban": IBAN}});
    let mut successor = with("sync-after", "natural_key", "sync-1".into());
    successor["after"] = "sync-1".into();
    let orders = [
        ("sync-1", operation("sync-1"), "completed"),
        ("sync-after", successor, "completed"),
        // This release would call the two keys one.
        ("sync-upper", with("sync-upper", "natural_key", "SYNC-1".into()), "completed"),
        ("sync-bank", banked, "completed"),
        ("reject-1", operation("reject-1"), "failed"),
        ("manual-1", operation("manual-1"), "submitted"),
        ("sync-held", with("sync-held", "hold", true.into()), "staged"),
    ];
    let ids = || orders.iter().map(|(id, ..)| *id);
    let mut old = deployment.serve("api,receiver,worker").await;
    let api = old.api().await;
    for (id, body, state) in &orders {
        assert_eq!(put(&api, id, body).await.0, 201, "{id}");
        reaches(&api, id, state).await;
    }
    let (before, events) =
        (read_all(&api, ids()).await, deployment.sql("select id from @.outbox order by 1").await);
    old.stop(Signal::SIGTERM).await;

    let previous = std::mem::replace(&mut deployment.program, current.clone());
    deployment.run(&["list"]).await.says("adcp-ledger migrate");
    deployment.run(&["migrate"]).await.succeeds().says("Upgraded 7 of 7 operations.");
    deployment.run(&["migrate"]).await.succeeds().says("up to date");

    deployment.program = previous;
    deployment.run(&["migrate"]).await.exits(2).says("too new");
    deployment.run(&["serve"]).await.exits(1).says("too new");
    assert_ne!(deployment.submit("sync-old", &[]).await.code, Some(0));
    assert_ne!(deployment.run(&["dispatch", "sync-held"]).await.code, Some(0));

    deployment.program = current;
    let new = deployment.serve("api,receiver,worker").await;
    let api = new.api().await;
    assert_contains(&read_all(&api, ids()).await, &before, "");
    assert_eq!(deployment.sql("select id from @.outbox order by 1").await, events);
    assert_eq!(
        deployment.sql("select id from @.operations where request_secrets is not null").await,
        "sync-bank"
    );
    for (id, body, _) in &orders {
        assert_eq!(put(&api, id, body).await.0, 200, "{id}");
    }
    for key in ["sync-1", "SYNC-1", "manual-1", "sync-held"] {
        assert_eq!(put(&api, "again", &with("sync-again", "natural_key", key.into())).await.0, 409, "{key}");
    }

    // The seller calls the URL that it was given, and signs with the secret that it was given.
    seller.finish("manual-1", Outcome::Completed).unwrap();
    reaches(&api, "manual-1", "completed").await;
    assert_eq!(deployment.show("manual-1").await["source"], "callback");
    deployment.run(&["dispatch", "sync-held"]).await.succeeds();
    assert_eq!(api.get("/v1/media-buys").await.1["items"].as_array().unwrap().len(), 6);
    assert_eq!((seller.total_purchases(), seller.totals().writes), (6, 7));
    deployment.run(&["doctor"]).await.says("operations checked: 7");
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_PREVIOUS_RELEASE"]
async fn a_private_database_upgrades_itself() {
    let seller = Seller::start(Default::default()).await.unwrap();
    let mut deployment = Deployment::blank();
    let principal = "[[principals]]\nid = \"agent\"\ntenant = \"acme\"\nrole = \"operator\"\n";
    let entry = seller_entry(SELLER, &seller.mcp_url(), "mcp", &seller.token());
    deployment.write("adcp-ledger.toml", format!("data_dir = \"data\"\n{principal}{entry}"));
    let current = go_back(&mut deployment);
    let before = deployment.submit("sync-1", &["--json"]).await.succeeds().json();

    deployment.program = current;
    let after = deployment.submit("sync-1", &["--json"]).await.succeeds().says("Upgraded 1 of 1").json();
    assert_contains(&after, &before, "");
    assert_eq!(seller.totals().writes, 1);
}
