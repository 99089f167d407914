//! A mistyped tenant.

use adcp_ledger_sandbox::{Seller, SellerOptions};
use reqwest::Method;

use crate::support::process::{Api, Deployment, Signal, operation};

/// A deployment whose principal and seller are for any tenant, and its configuration.
async fn for_any_tenant() -> (Seller, Deployment, String) {
    let seller = Seller::start(SellerOptions::default()).await.unwrap();
    let deployment = Deployment::with_sandbox(&seller, "").await;
    let config = deployment.config().replace("tenant = \"acme\"", "tenant = \"*\"");
    deployment.write("adcp-ledger.toml", &config);
    (seller, deployment, config)
}

async fn buy_as(api: &Api, tenant: &str) -> u16 {
    let put = api.request(Method::PUT, "/v1/operations/sync-1?wait=30").header("x-tenant", tenant);
    put.json(&operation("sync-1")).send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_listed_deployment_refuses_any_other_name_and_doctor_says_when_there_is_no_list() {
    let (seller, deployment, config) = for_any_tenant().await;
    deployment.run(&["doctor"]).await.says("any name is accepted from agent");
    let serve = deployment.serve("api").await;
    deployment.write("adcp-ledger.toml", format!("tenants = [\"acme\", \"globex\"]\n{config}"));
    serve.signal(Signal::SIGHUP);
    serve.logged("reloaded").await;
    let api = serve.api().await;
    assert_eq!([buy_as(&api, "acme").await, buy_as(&api, "acmee").await], [201, 403]);
    assert_eq!(seller.purchases("sync-1"), 1);
    deployment.run(&["doctor"]).await.says("only the named ones can buy");
}

#[tokio::test]
async fn a_name_that_differs_only_by_case_from_a_stored_or_configured_one_buys_nothing() {
    let (seller, deployment, config) = for_any_tenant().await;
    let other = "[[principals]]\nid = \"other\"\ntenant = \"globex\"\nrole = \"buyer\"\n";
    deployment.write("adcp-ledger.toml", config + other);
    let serve = deployment.serve("api").await;
    let api = serve.api().await;
    for (tenant, status) in [("acme", 201), ("Acme", 403), ("acme", 200), ("GLOBEX", 403)] {
        assert_eq!(buy_as(&api, tenant).await, status, "{tenant}");
    }
    assert_eq!(seller.purchases("sync-1"), 1);
}

#[tokio::test]
async fn the_configuration_cannot_name_a_tenant_that_is_unlisted_or_differs_only_by_case() {
    let deployment = Deployment::blank();
    for (listed, says) in [("globex", "\"acme\" is not among `tenants`"), ("Acme", "only by case")] {
        deployment.write("adcp-ledger.toml", format!("tenants = [{listed:?}]\n{}", deployment.config()));
        deployment.run(&["list"]).await.exits(2).says("principals.tenant").says(says);
    }
}
