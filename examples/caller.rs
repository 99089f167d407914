//! The caller: stages one buy, dispatches it and exits. Run it again and nothing is bought twice.
//!
//!     cargo run --example caller -- async-1

mod setup;

use adcp_ledger_core::{Caller, NewOperation, Role};
use anyhow::Context;
use serde_json::json;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let order = std::env::args().nth(1).context("give an order number")?;
    let ledger = setup::ledger().await?;
    let caller = Caller::new(setup::PRINCIPAL, setup::TENANT, Role::Buyer);
    let request = json!({
        "account": {"account_id": "acct-1"},
        "brand": {"domain": "shoes.example"},
        "feed_version": "feed-1",
        "purchases": [{"product_id": "display-1", "pricing_option_id": "cpm-usd", "budget": 2500}],
        "purchase_order_ref": order,
        "start_time": "asap",
        "end_time": "2099-01-01T00:00:00Z",
    });

    let id = format!("buy-{order}");
    ledger.stage(&caller, &id, NewOperation::new(setup::SELLER, &order, request)).await?;
    // From here on the buy survives this process: if it dies now, a worker sends it.
    let operation = ledger.dispatch(&caller, &id, None).await?;
    println!("{id} is {}", operation.state);
    Ok(())
}
