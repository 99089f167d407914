//! The worker: resends, polls, reads back and publishes. Its sink here prints each event.
//!
//!     cargo run --example worker

mod setup;

use adcp_ledger_core::{Tenants, async_trait};
use adcp_ledger_worker::{Batch, CancellationToken, Sink, SinkError, Worker};

struct Print;

#[async_trait]
impl Sink for Print {
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
        // An event can come twice, so a real sink deduplicates on its id.
        for event in batch.events() {
            println!("{} {}", event.kind, event.id);
        }
        vec![Ok(()); batch.events().len()]
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let shutdown = CancellationToken::new();
    let worker =
        tokio::spawn(Worker::new(setup::ledger().await?).sink(Tenants::All, Print).run(shutdown.clone()));
    tokio::signal::ctrl_c().await?;
    shutdown.cancel();
    Ok(worker.await?)
}
