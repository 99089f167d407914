//! The callback process: verifies sellers' webhooks and settles their operations.
//!
//!     LISTEN=127.0.0.1:8421 cargo run --example callback

mod setup;

use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // The router can be merged into a host's own axum application too.
    let router = adcp_ledger_receiver::router(setup::ledger().await?);
    let listener = TcpListener::bind(setup::var("LISTEN")?).await?;
    println!("listening on {}", listener.local_addr()?);
    adcp_ledger_receiver::serve(listener, router, Default::default()).await;
    Ok(())
}
