//! A human approval, from event to resume: shows each pause of an A2A seller, and sends the answer typed.
//!
//!     SELLER_PROTOCOL=a2a cargo run --example caller -- pause-1
//!     SELLER_PROTOCOL=a2a cargo run --example approval

mod setup;

use std::time::Duration;

use adcp_ledger_core::{Caller, Error, OperationView, Role};
use adcp_ledger_worker::Worker;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let ledger = setup::ledger().await?;
    let owner = Caller::new(setup::PRINCIPAL, setup::TENANT, Role::Buyer);
    // A worker sends the answers. It has no sink, so the events wait to be claimed below.
    tokio::spawn(Worker::new(ledger.clone()).run(Default::default()));
    let mut typed = BufReader::new(tokio::io::stdin()).lines();
    loop {
        let claim = ledger.claim_events(setup::TENANT, 1, Duration::from_secs(30)).await?;
        for event in &claim.events {
            let operation: OperationView =
                serde_json::from_value(serde_json::from_slice::<Value>(&event.body)?["data"].take())?;
            if event.kind != "adcp.operation.paused" {
                println!("{} is {}", operation.id, operation.state);
                continue;
            }
            // An event holds no token and may come twice, so the pause is fetched as it stands now.
            let current = match ledger.pause(&owner, &operation.id, None).await {
                Err(Error::Conflict { .. }) => continue,
                current => current?,
            };
            println!(
                "{} asks {:?}. Type your name to approve:",
                operation.id,
                current.pause.question.unwrap_or_default()
            );
            let Some(name) = typed.next_line().await? else { return Ok(()) };
            ledger
                .resume(&owner, &operation.id, &current.token, json!({"ext": {"approved_by": name}}))
                .await?;
        }
        ledger.ack_events(setup::TENANT, claim.lease).await?;
    }
}
