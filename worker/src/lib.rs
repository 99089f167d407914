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
mod lane;
mod prune;
mod publish;
mod schema;
mod sink;
mod stream;
mod trouble;
mod watch;

use std::sync::Arc;

use adcp_ledger_core::{DEFAULT_MAX_EVENT_ATTEMPTS, DEFAULT_STREAM, Ledger, Subscription, Tenants};
pub use tokio_util::sync::CancellationToken;

#[cfg(feature = "nats")]
pub use self::sink::NatsSink;
pub use self::{
    prune::Retention,
    sink::{Batch, HttpSink, PostgresSink, Sink, SinkError, SlackSink},
    stream::{Stream, Streams},
};

/// How long due work and events may go unnoticed while looking for them is slow.
const LONGEST_REST: std::time::Duration = std::time::Duration::from_secs(5);

/// One worker.
pub struct Worker {
    ledger: Ledger,
    streams: Streams,
    max_event_attempts: u32,
    retention: Retention,
}

impl Worker {
    /// A worker with no sinks: events wait to be claimed.
    pub fn new(ledger: Ledger) -> Self {
        Self {
            ledger,
            streams: Streams::default(),
            max_event_attempts: DEFAULT_MAX_EVENT_ATTEMPTS,
            retention: Retention::default(),
        }
    }

    /// Publishes these tenants' `default` stream to `sink`. Where several sinks match a tenant, [`Tenants::pick`] chooses.
    pub fn sink(self, tenants: Tenants, sink: impl Sink) -> Self {
        self.boxed_sink(tenants, Arc::new(sink))
    }

    /// The same, for a sink whose type is chosen at run time.
    pub fn boxed_sink(self, tenants: Tenants, sink: Arc<dyn Sink>) -> Self {
        self.stream(Stream::of(Subscription { name: DEFAULT_STREAM.into(), tenants, types: None }, sink))
    }

    /// Publishes a stream, which has its own retries and dead letters.
    pub fn stream(self, stream: Stream) -> Self {
        self.streams.add(stream);
        self
    }

    /// A handle that replaces the streams while the worker runs.
    pub fn streams(&self) -> Streams {
        self.streams.clone()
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
        shutdown.run_until_cancelled(schema::notice_a_restore(&self.ledger)).await;
        tokio::join!(
            schema::run(&self.ledger, &shutdown),
            due::run(&self.ledger, &shutdown),
            publish::run(&self.ledger, &self.streams, self.max_event_attempts, &shutdown),
            watch::run(&self.ledger, &shutdown),
            prune::run(&self.ledger, self.retention, &shutdown),
        );
    }
}
