//! The ledger's background chores, one per file. Any number of workers share them through leases.
//!
//! ```no_run
//! # async fn run(ledger: adcp_ledger_core::Ledger) {
//! let shutdown = adcp_ledger_worker::CancellationToken::new();
//! adcp_ledger_worker::Worker::new(ledger).run(shutdown).await;
//! # }
//! ```

mod due;

use adcp_ledger_core::Ledger;
pub use tokio_util::sync::CancellationToken;

/// One worker.
pub struct Worker {
    ledger: Ledger,
}

impl Worker {
    /// A worker with no sinks: events wait to be claimed.
    pub fn new(ledger: Ledger) -> Self {
        Self { ledger }
    }

    /// Works until `shutdown`, then finishes the calls in flight. It rides out database outages.
    pub async fn run(self, shutdown: CancellationToken) {
        due::run(&self.ledger, &shutdown).await;
    }
}
