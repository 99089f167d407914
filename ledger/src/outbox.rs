//! The outbox. Every consumer, pushed or pulling, takes events under a lease and acknowledges them.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use tokio_postgres::types::Type;
use uuid::Uuid;

use crate::{
    Error, Ledger, Wake,
    store::{Ring, param},
};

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

impl Ledger {
    /// Claims up to `limit` of a tenant's due events, waiting up to `patience` for there to be any.
    pub async fn claim_events(&self, tenant: &str, limit: usize, patience: Duration) -> Result<Claim, Error> {
        let (started, mut wake) = (Instant::now(), (!patience.is_zero()).then(|| self.wake_for_events()));
        let (lease, seconds, limit) = (Uuid::new_v4(), self.lease.as_secs_f64(), limit.clamp(1, 1000) as i64);
        let sql = "with claimed as (
                       update @.outbox set due_at = now() + make_interval(secs => $3), lease = $2, attempts = attempts + 1
                       where seq = any (array(select seq from @.outbox where tenant = $1 and due_at <= now()
                                              order by due_at limit $4 for update skip locked))
                       returning seq, id, type, attempts, body)
                   select * from claimed order by seq";
        let params = [
            param(&tenant, Type::TEXT),
            param(&lease, Type::UUID),
            param(&seconds, Type::FLOAT8),
            param(&limit, Type::INT8),
        ];
        loop {
            let mut events = Vec::new();
            for row in self.store.db.query(sql, &params).await? {
                let id: String = row.get(1);
                let body = self.vault.open(id.as_bytes(), "event", row.get(4))?.into();
                events.push(Event {
                    seq: row.get(0),
                    id,
                    kind: row.get(2),
                    attempts: row.get::<_, i32>(3).unsigned_abs(),
                    body,
                });
            }
            match &mut wake {
                Some(wake) if events.is_empty() && started.elapsed() < patience => {
                    drop(tokio::time::timeout(patience.saturating_sub(started.elapsed()), wake.wait()).await);
                }
                _ => return Ok(Claim { events, lease: EventLease(lease) }),
            }
        }
    }

    /// Acknowledges every event still under a lease, and returns how many that was.
    pub async fn ack_events(&self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        let sql = "delete from @.outbox where lease = $1 and tenant = $2 returning 1";
        Ok(self.store.db.query(sql, &[param(&lease.0, Type::UUID), param(&tenant, Type::TEXT)]).await?.len())
    }

    /// Rings when there may be new events.
    pub fn wake_for_events(&self) -> Wake {
        self.store.bell.subscribe(Ring::Events)
    }
}
