//! Where events go.

mod http;
#[cfg(feature = "nats")]
mod nats;
mod postgres;
mod slack;
mod webhook;

use std::{
    fmt::Write,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use adcp_ledger_core::{Claim, Event, EventLease, Ledger, Retry};
use async_trait::async_trait;

#[cfg(feature = "nats")]
pub use self::nats::NatsSink;
pub use self::{http::HttpSink, postgres::PostgresSink, slack::SlackSink};

const CLOUD_EVENT: &str = "application/cloudevents+json";

/// A destination for events.
///
/// ```
/// use adcp_ledger_worker::{Batch, Sink, SinkError};
///
/// struct Print;
///
/// #[adcp_ledger_core::async_trait]
/// impl Sink for Print {
///     async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
///         batch.events().iter().map(|event| Ok(println!("{}", event.id))).collect()
///     }
/// }
/// ```
#[async_trait]
pub trait Sink: Send + Sync + 'static {
    /// Takes one tenant's events, and gives one result for each, in their order.
    ///
    /// `Ok` says that the event is safe, and it is then deleted. Any other is offered again later, as
    /// is every event if the process dies first, so deduplicate on [`Event::id`]. Several calls run at
    /// once, and the lease is renewed while they do.
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>>;
}

/// Why a sink did not take an event. It is stored and shown to operators, so it must hold no secret.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{why}")]
pub struct SinkError {
    pub(crate) why: String,
    pub(crate) retry: Retry,
}

impl SinkError {
    /// An error with this text. The event is offered again after the usual backoff.
    pub fn new(why: impl std::fmt::Display) -> Self {
        Self { why: why.to_string(), retry: Retry::After(Duration::ZERO) }
    }

    /// The event is not offered again before `wait` has passed, or an hour if that is sooner.
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry: Retry::After(wait), ..self }
    }

    /// Trying again cannot help, so the event is a dead letter at once.
    pub fn for_good(self) -> Self {
        Self { retry: Retry::Never, ..self }
    }
}

/// One tenant's events under one lease.
pub struct Batch {
    ledger: Ledger,
    tenant: String,
    claim: Claim,
    accepted: Mutex<Vec<i64>>,
}

impl Batch {
    pub(crate) fn new(ledger: Ledger, tenant: &str, claim: Claim) -> Self {
        Self { ledger, tenant: tenant.into(), claim, accepted: Mutex::default() }
    }

    /// Whose events they are.
    pub fn tenant(&self) -> &str {
        &self.tenant
    }

    /// The events, longest due first.
    pub fn events(&self) -> &[Event] {
        &self.claim.events
    }

    /// Says ahead of the results that one event is safe, so that its acknowledgement need not wait for a slow neighbour.
    pub fn accept(&self, event: &Event) {
        self.accepted().push(event.seq);
    }

    pub(crate) fn lease(&self) -> EventLease {
        self.claim.lease
    }

    /// The events accepted early, after the first `skipped` of them.
    pub(crate) fn accepted_from(&self, skipped: usize) -> Vec<i64> {
        self.accepted()[skipped..].to_vec()
    }

    /// Returns once a whole `period` has passed with nothing accepted.
    pub(crate) async fn stuck_for(&self, period: Duration) {
        loop {
            let before = self.accepted().len();
            tokio::time::sleep(period).await;
            if self.accepted().len() == before {
                return;
            }
        }
    }

    fn refuse_all(&self, why: impl std::fmt::Display) -> Vec<Result<(), SinkError>> {
        vec![Err(SinkError::new(why)); self.events().len()]
    }

    fn accepted(&self) -> MutexGuard<'_, Vec<i64>> {
        self.accepted.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An id as a header can carry it, with the `reserved` bytes escaped too. Distinct ids stay distinct.
fn header_safe(id: &str, reserved: &[u8]) -> String {
    id.bytes().fold(String::with_capacity(id.len()), |mut safe, byte| {
        match byte.is_ascii_graphic() && byte != b'%' && !reserved.contains(&byte) {
            true => safe.push(byte.into()),
            false => write!(safe, "%{byte:02X}").expect("a string takes any text"),
        }
        safe
    })
}
