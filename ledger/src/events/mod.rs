//! The outbox. Every consumer, pushed or pulling, takes events under a lease and acknowledges them.
//!
//! Whatever is done under a lease touches only the events that it still holds. Once it has lapsed
//! and another claim has taken it over, it does nothing.

pub(crate) mod callbacks;
mod leases;
mod listing;
mod queue;
pub(crate) mod render;
mod replay;
mod streams;
mod table;

use std::time::Duration;

use bytes::Bytes;
use uuid::Uuid;

pub use self::{
    listing::{OutboxFilter, OutboxItem},
    queue::EventQueue,
    streams::{DEFAULT_STREAM, Subscription},
    table::EventTable,
};
use crate::{Error, Ledger};

/// With waits of at most five minutes, this many attempts last about a day.
pub const DEFAULT_MAX_EVENT_ATTEMPTS: u32 = 300;

/// Every type of event, which is what a stream's `types` may name.
pub const EVENT_TYPES: &[&str] = &[
    "adcp.operation.settled",
    "adcp.operation.paused",
    "adcp.operation.needs_review",
    "adcp.operation.disputed",
    "adcp.operation.revised",
    "adcp.operation.approval_requested",
    "adcp.operation.overcommitted",
    "adcp.media_buy.changed",
    "adcp.media_buy.budget_changed",
    "adcp.media_buy.health_changed",
    "adcp.media_buy.impairment",
    "adcp.media_buy.overspent",
    "adcp.media_buy.ended",
    "adcp.limit.nearly_reached",
];

/// One CloudEvent that has been claimed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Event {
    /// Its place in the outbox.
    pub seq: i64,
    /// Stable across redeliveries, and unique across tenants. Deduplicate on it.
    pub id: String,
    /// The CloudEvents type.
    pub kind: String,
    /// The operation or media buy that it is about.
    pub subject: String,
    /// How many times it has been claimed, this time included.
    pub attempts: u32,
    /// The whole event as JSON.
    pub body: Bytes,
}

/// The token that acknowledges a claim.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EventLease(pub Uuid);

/// Events under one lease. Those not acknowledged before it lapses are handed out again.
#[derive(Debug, Clone)]
pub struct Claim {
    /// The events, longest due first.
    pub events: Vec<Event>,
    /// Their lease.
    pub lease: EventLease,
}

/// A ledger's events: claiming and acknowledging them, their streams, and what an operator does about them.
#[derive(Clone, Copy)]
pub struct Events<'a> {
    ledger: &'a Ledger,
}

impl Ledger {
    /// The outbox.
    pub fn events(&self) -> Events<'_> {
        Events { ledger: self }
    }

    /// Short for [`Events::claim`].
    pub async fn claim_events(&self, tenant: &str, limit: usize, patience: Duration) -> Result<Claim, Error> {
        self.events().claim(tenant, limit, patience).await
    }

    /// Short for [`Events::ack`].
    pub async fn ack_events(&self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        self.events().ack(tenant, lease).await
    }

    /// Short for [`Events::ack_some`].
    pub async fn ack_some_events(
        &self,
        tenant: &str,
        lease: EventLease,
        seqs: &[i64],
    ) -> Result<usize, Error> {
        self.events().ack_some(tenant, lease, seqs).await
    }

    /// Short for [`Events::renew`].
    pub async fn renew_events(&self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        self.events().renew(tenant, lease).await
    }

    /// Short for [`Events::release`].
    pub async fn release_events(&self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        self.events().release(tenant, lease).await
    }

    /// Short for [`Events::refuse`], with the usual backoff for each event.
    pub async fn refuse_events(
        &self,
        tenant: &str,
        lease: EventLease,
        refusals: &[(i64, String)],
        max_attempts: u32,
    ) -> Result<(), Error> {
        let backing_off =
            |(seq, why): &(i64, String)| (*seq, why.clone(), crate::Retry::After(Duration::ZERO));
        self.events().refuse(tenant, lease, refusals.iter().map(backing_off).collect(), max_attempts).await
    }
}
