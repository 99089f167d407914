//! The ledger's background chores, one per file. Any number of workers share them through leases.
//!
//! ```no_run
//! use adcp_ledger_core::{Ledger, Tenants, protocol::Secret};
//! use adcp_ledger_worker::{CancellationToken, HttpSink, Worker};
//!
//! # async fn run(ledger: Ledger) -> Result<(), Box<dyn std::error::Error>> {
//! let sink = HttpSink::new("https://app.example/adcp-events".parse()?, vec![Secret::env("SINK_SECRET")])?;
//! let shutdown = CancellationToken::new();
//! Worker::new(ledger).sink(Tenants::one("acme"), sink).run(shutdown).await;
//! # Ok(()) }
//! ```

mod due;
mod prune;
mod publish;
mod schema;
mod sink;
mod trouble;
mod watch;

use std::sync::Arc;

use adcp_ledger_core::{DEFAULT_MAX_EVENT_ATTEMPTS, Ledger, Tenants};
pub use tokio_util::sync::CancellationToken;

#[cfg(feature = "nats")]
pub use self::sink::NatsSink;
pub use self::{
    prune::Retention,
    sink::{Batch, HttpSink, PostgresSink, Sink, SinkError},
};

/// How long due work and events may go unnoticed while looking for them is slow.
const LONGEST_REST: std::time::Duration = std::time::Duration::from_secs(5);

/// One worker.
pub struct Worker {
    ledger: Ledger,
    sinks: Vec<(Tenants, Arc<dyn Sink>)>,
    max_event_attempts: u32,
    retention: Retention,
}

impl Worker {
    /// A worker with no sinks: events wait to be claimed.
    pub fn new(ledger: Ledger) -> Self {
        Self {
            ledger,
            sinks: Vec::new(),
            max_event_attempts: DEFAULT_MAX_EVENT_ATTEMPTS,
            retention: Retention::default(),
        }
    }

    /// Publishes these tenants' events to `sink`. Where several sinks match a tenant, [`Tenants::pick`] chooses.
    pub fn sink(self, tenants: Tenants, sink: impl Sink) -> Self {
        self.boxed_sink(tenants, Arc::new(sink))
    }

    /// The same, for a sink whose type is chosen at run time.
    pub fn boxed_sink(mut self, tenants: Tenants, sink: Arc<dyn Sink>) -> Self {
        self.sinks.push((tenants, sink));
        self
    }

    /// How many attempts make a refused event a dead letter. The default lasts about a day.
    pub fn max_event_attempts(mut self, attempts: u32) -> Self {
        self.max_event_attempts = attempts;
        self
    }

    /// What to prune beyond the routine, and how often.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = retention;
        self
    }

    /// Works until `shutdown`, then finishes the calls in flight. It rides out database outages,
    /// but also ends if the schema is migrated to one that this release may not use.
    pub async fn run(self, shutdown: CancellationToken) {
        let shutdown = shutdown.child_token();
        tokio::join!(
            schema::run(&self.ledger, &shutdown),
            due::run(&self.ledger, &shutdown),
            publish::run(&self.ledger, &self.sinks, self.max_event_attempts, &shutdown),
            watch::run(&self.ledger, &shutdown),
            prune::run(&self.ledger, self.retention, &shutdown),
        );
    }
}
