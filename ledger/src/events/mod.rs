//! The outbox. Every consumer, pushed or pulling, takes events under a lease and acknowledges them.
//!
//! Whatever is done under a lease touches only the events that still carry it. Once it has lapsed
//! and another consumer has claimed them, it does nothing.

mod listing;
pub(crate) mod render;
mod table;

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use tokio::time::Instant;
use tokio_postgres::types::Type;
use uuid::Uuid;

pub use self::{listing::OutboxItem, table::EventTable};
use crate::{
    Error, Ledger, Wake,
    pacing::Pacing,
    store::{Topic, param},
};

/// With waits of at most five minutes, this many attempts last about a day.
pub const DEFAULT_MAX_EVENT_ATTEMPTS: u32 = 300;

const MAX_EVENTS: usize = 1000;
/// A claim ends with the event that reaches either size, so that no event is too large to be claimed.
const MAX_SEALED_BYTES: i32 = 1 << 20;
const MAX_OPENED_BYTES: usize = 4 << 20;
const MAX_ERROR_CHARS: usize = 500;
/// How much older than the last event claimed an event is expected to be when its commit lands.
const LOOKBACK: Duration = Duration::from_millis(100);
/// How often a queue looks from its very start, for an event that was later than that.
const SWEEP: Duration = Duration::from_millis(500);
const LATEST_SWEEP: Duration = Duration::from_secs(30);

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

/// One tenant's events, for a consumer that claims many times a second.
///
/// Acknowledged events stay in PostgreSQL's index until the next vacuum. This remembers how far it
/// has come, so that most claims do not step over them.
pub struct EventQueue {
    ledger: Ledger,
    tenant: String,
    reached: Option<Timestamp>,
    swept: Instant,
    sweeps: Pacing,
}

impl EventQueue {
    /// Claims up to `limit` due events, and at most 1000 or about 4 MiB. An event that cannot be
    /// unsealed is refused with that reason, and the claim goes on past it.
    pub async fn claim(&mut self, limit: usize) -> Result<Claim, Error> {
        let (ledger, tenant) = (&self.ledger, self.tenant.as_str());
        let (seconds, limit) = (ledger.lease.as_secs_f64(), limit.clamp(1, MAX_EVENTS) as i32);
        if self.swept.elapsed() > SWEEP && self.sweeps.left().is_zero() {
            (self.reached, self.swept) = (None, Instant::now());
        }
        loop {
            let (lease, since) = (EventLease(Uuid::new_v4()), self.reached.map(|at| at - LOOKBACK));
            let params = [
                param(&tenant, Type::TEXT),
                param(&lease.0, Type::UUID),
                param(&seconds, Type::FLOAT8),
                param(&limit, Type::INT4),
                param(&MAX_SEALED_BYTES, Type::INT4),
                param(&since, Type::TIMESTAMPTZ),
            ];
            let sql = "select * from @.claim_events($1, $2, make_interval(secs => $3), $4, $5, $6)";
            let started = Instant::now();
            let mut rows = ledger.store.db.query(sql, &params).await?;
            if since.is_none() {
                self.sweeps.note(started);
            }
            rows.sort_by_cached_key(|row| (row.get::<_, Timestamp>(0), row.get::<_, i64>(1)));

            let (mut events, mut unreadable, mut surplus, mut bytes) =
                (Vec::new(), Vec::new(), Vec::new(), 0);
            for row in rows {
                let (seq, id): (i64, String) = (row.get(1), row.get(2));
                if bytes >= MAX_OPENED_BYTES {
                    surplus.push(seq);
                    continue;
                }
                self.reached = Some(row.get(0));
                match ledger.vault.open(id.as_bytes(), "event", row.get(5)) {
                    Ok(body) => {
                        bytes += body.len();
                        let attempts = row.get::<_, i32>(4).unsigned_abs();
                        events.push(Event { seq, id, kind: row.get(3), attempts, body: body.into() });
                    }
                    Err(error) => unreadable.push((seq, error.to_string())),
                }
            }
            if !surplus.is_empty() {
                ledger.hold_events(tenant, lease, Some(&surplus), None).await?;
            }
            if let Some((_, error)) = unreadable.first() {
                tracing::error!(tenant, events = unreadable.len(), error, "events cannot be unsealed");
                ledger.refuse_events(tenant, lease, &unreadable, DEFAULT_MAX_EVENT_ATTEMPTS).await?;
            }
            if !events.is_empty() || unreadable.is_empty() {
                return Ok(Claim { events, lease });
            }
        }
    }
}

impl Ledger {
    /// Claims up to `limit` of a tenant's due events as [`EventQueue::claim`] does, waiting up to
    /// `patience` for there to be any.
    pub async fn claim_events(&self, tenant: &str, limit: usize, patience: Duration) -> Result<Claim, Error> {
        let (started, mut wake) = (Instant::now(), (!patience.is_zero()).then(|| self.wake_for_events()));
        let mut pause = Duration::ZERO;
        loop {
            let claim = self.event_queue(tenant).claim(limit).await?;
            let left = patience.saturating_sub(started.elapsed());
            let Some(wake) = wake.as_mut().filter(|_| claim.events.is_empty() && !left.is_zero()) else {
                return Ok(claim);
            };
            // The bell rings for every tenant, and a busy one must not keep another's consumer querying.
            drop(
                tokio::time::timeout(left, async { tokio::join!(wake.wait(), tokio::time::sleep(pause)) })
                    .await,
            );
            pause = (pause + Duration::from_millis(5)).min(Duration::from_millis(50));
        }
    }

    /// A tenant's events, to claim from again and again.
    pub fn event_queue(&self, tenant: &str) -> EventQueue {
        let (swept, sweeps) = (Instant::now(), Pacing::new(LATEST_SWEEP));
        EventQueue { ledger: self.clone(), tenant: tenant.into(), reached: None, swept, sweeps }
    }

    /// The tenants that have a due event, apart from `skipped`.
    pub async fn tenants_with_events(&self, skipped: &[&str]) -> Result<Vec<String>, Error> {
        let sql = "select * from @.tenants_with_events($1)";
        let rows = self.store.db.query(sql, &[param(&skipped, Type::TEXT_ARRAY)]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Acknowledges every event still under a lease, and returns how many that was. They are gone for good.
    pub async fn ack_events(&self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        self.ack(tenant, lease, None).await
    }

    /// The same for some of them, named by [`Event::seq`]. The rest stay under the lease.
    pub async fn ack_some_events(
        &self,
        tenant: &str,
        lease: EventLease,
        seqs: &[i64],
    ) -> Result<usize, Error> {
        self.ack(tenant, lease, Some(seqs)).await
    }

    /// Makes a lease last its full length from now, and returns how many events it still holds.
    pub async fn renew_events(&self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        self.hold_events(tenant, lease, None, Some(self.lease)).await
    }

    /// Gives a lease's events back, due at once and with no attempt counted. Returns how many that was.
    pub async fn release_events(&self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        let released = self.hold_events(tenant, lease, None, None).await?;
        self.store.notifier.notify(Topic::Events);
        Ok(released)
    }

    /// Refuses events, each named by [`Event::seq`] with a reason that operators will see. Each is due
    /// again after a second, doubling to five minutes, or is a dead letter if it has had `max_attempts`.
    pub async fn refuse_events(
        &self,
        tenant: &str,
        lease: EventLease,
        refusals: &[(i64, String)],
        max_attempts: u32,
    ) -> Result<(), Error> {
        let tidy =
            |why: &str| why.chars().take(MAX_ERROR_CHARS).collect::<String>().replace(char::is_control, " ");
        let (seqs, errors): (Vec<_>, Vec<_>) = refusals.iter().map(|(seq, why)| (*seq, tidy(why))).unzip();
        let max_attempts = i32::try_from(max_attempts).unwrap_or(i32::MAX);
        let params = [
            param(&tenant, Type::TEXT),
            param(&lease.0, Type::UUID),
            param(&seqs, Type::INT8_ARRAY),
            param(&errors, Type::TEXT_ARRAY),
            param(&max_attempts, Type::INT4),
        ];
        self.metrics.refused(refusals.len());
        for dead in self.store.db.query("select * from @.refuse_events($1, $2, $3, $4, $5)", &params).await? {
            tracing::error!(
                tenant,
                event = dead.get::<_, &str>(0),
                "dead letter: see `adcp-ledger outbox list`"
            );
        }
        Ok(())
    }

    /// Rings when there may be new events.
    pub fn wake_for_events(&self) -> Wake {
        self.store.notifier.subscribe(Topic::Events)
    }

    async fn ack(&self, tenant: &str, lease: EventLease, seqs: Option<&[i64]>) -> Result<usize, Error> {
        let params =
            [param(&tenant, Type::TEXT), param(&lease.0, Type::UUID), param(&seqs, Type::INT8_ARRAY)];
        let rows = self.store.db.query("select count(*) from @.ack_events($1, $2, $3)", &params).await?;
        crate::failpoint::lose_acknowledgement()?;
        let count = rows[0].get::<_, i64>(0) as usize;
        self.metrics.acknowledged(count);
        Ok(count)
    }

    async fn hold_events(
        &self,
        tenant: &str,
        lease: EventLease,
        seqs: Option<&[i64]>,
        lasting: Option<Duration>,
    ) -> Result<usize, Error> {
        let seconds = lasting.map(|lasting| lasting.as_secs_f64());
        let params = [
            param(&tenant, Type::TEXT),
            param(&lease.0, Type::UUID),
            param(&seqs, Type::INT8_ARRAY),
            param(&seconds, Type::FLOAT8),
        ];
        let rows = self
            .store
            .db
            .query("select @.hold_events($1, $2, $3, make_interval(secs => $4))", &params)
            .await?;
        Ok(rows[0].get::<_, i64>(0) as usize)
    }
}
