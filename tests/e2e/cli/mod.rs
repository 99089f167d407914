//! The commands, as a user runs them.

mod bulk;
mod doctor;
mod operations;
mod restore;
mod serve;
mod stops;
mod telemetry;

use adcp_ledger_sandbox::{Seller, SellerOptions};

use crate::support::process::Deployment;

/// A sandbox seller and a migrated deployment. `more` continues the seller's entry.
pub async fn start(more: &str) -> (Seller, Deployment) {
    let seller = Seller::start(SellerOptions::default()).await.unwrap();
    let deployment = Deployment::with_sandbox(&seller, more).await;
    (seller, deployment)
}
