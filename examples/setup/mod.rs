//! What the example programs share: one ledger, one principal and one seller, from the environment.

use std::{env, sync::Arc};

use adcp_ledger_core::{
    Directory, Ledger, LedgerKey, Options, Principal, Role, Seller, Tenants,
    protocol::{Secret, client::Transport},
};
use anyhow::Context;

pub const TENANT: &str = "acme";
pub const PRINCIPAL: &str = "buying-agent";
pub const SELLER: &str = "daily-news";

pub fn var(name: &str) -> anyhow::Result<String> {
    env::var(name).with_context(|| format!("set {name}"))
}

pub async fn ledger() -> anyhow::Result<Ledger> {
    let mut seller = Seller::new(SELLER, var("SELLER_URL")?.parse()?).with_token(Secret::env("SELLER_TOKEN"));
    if var("SELLER_PROTOCOL").is_ok_and(|protocol| protocol == "a2a") {
        seller.endpoint.transport = Transport::A2a;
    }
    // A host with its own accounts database implements `Authorizer` in place of this directory.
    let principal = Principal::new(PRINCIPAL, Tenants::one(TENANT), Role::Buyer);
    let directory = Directory::new(vec![principal], vec![(Tenants::one(TENANT), seller)])?;

    let mut options = Options::new(var("DATABASE_URL")?, LedgerKey::parse(&var("ADCP_LEDGER_KEY")?)?);
    options.public_url = var("PUBLIC_URL").ok().map(|url| url.parse()).transpose()?;
    let ledger = Ledger::new(options, Arc::new(directory))?;
    ledger.migrate().await?;
    Ok(ledger)
}
