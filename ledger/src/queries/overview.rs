//! How the ledger is doing, for the console and the gauges. It reads what is open, and tallies of the rest.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};
use uuid::Uuid;

use crate::store::outages::Outage;
use crate::{Error, Queries, Tenants, queries::list::tenant_names};

/// The state of some tenants' work at one moment.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct Overview {
    /// That moment, by the database's clock.
    pub now: Timestamp,
    /// The open operations, by tenant, seller and state.
    pub queues: Vec<Queue>,
    /// Every seller that has been written to, by tenant.
    pub sellers: Vec<SellerHealth>,
    /// Those of the last 24 hours in which anything settled, oldest first.
    pub hours: Vec<HourlySettlements>,
    /// The events that no consumer has acknowledged.
    pub outbox: OutboxSummary,
    /// The sellers whose callback keys moved in the last seven days, latest first.
    pub key_moves: Vec<KeyMove>,
    /// The sellers that some process has found down or overloaded in the last two minutes, oldest first.
    #[serde(skip)]
    pub outages: Vec<Outage>,
}

impl Overview {
    /// Counting stops here for each queue, so that a backlog cannot slow the page that reports it.
    pub const MAX_COUNT: u64 = 10_000;
}

/// One seller's operations in one open state.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct Queue {
    /// Whose they are.
    pub tenant: String,
    /// The seller's id.
    pub seller: String,
    /// The state's name.
    pub state: String,
    /// How many there are.
    pub count: u64,
    /// When the oldest was staged.
    #[serde(deserialize_with = "time_of_key")]
    pub oldest: Timestamp,
}

/// One tenant's dealings with one seller.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct SellerHealth {
    /// The tenant.
    pub tenant: String,
    /// The seller's id.
    pub seller: String,
    /// The earliest due time that no worker has taken up.
    pub overdue_since: Option<Timestamp>,
    /// Open disputes.
    pub disputed: u64,
    /// Operations completed in the last 24 hours.
    pub completed: u64,
    /// Operations failed, rejected or canceled in the last 24 hours.
    pub without_effect: u64,
}

/// What settled in one hour.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct HourlySettlements {
    /// The start of the hour.
    pub hour: Timestamp,
    /// Operations completed.
    pub completed: u64,
    /// Operations failed, rejected or canceled.
    pub without_effect: u64,
}

/// The size and age of the outbox.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct OutboxSummary {
    /// Events that will be handed out, or are leased.
    pub waiting: u64,
    /// Events that wait for a person to retry them.
    pub dead: u64,
    /// When the oldest waiting event was made. In a long outbox, the oldest of those at its head.
    pub oldest: Option<Timestamp>,
}

/// A change in where a seller publishes its callback keys.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct KeyMove {
    /// The tenant.
    pub tenant: String,
    /// The seller's id.
    pub seller: String,
    /// Where they were.
    pub from: String,
    /// Where they are.
    pub to: String,
    /// When a key from there first signed a callback.
    pub at: Timestamp,
}

/// A key begins with the time of staging, which spares a visit to the row.
fn time_of_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    let millis = (Uuid::deserialize(deserializer)?.as_u128() >> 80) as i64;
    Ok(Timestamp::from_millisecond(millis).unwrap_or(Timestamp::MAX))
}

impl Queries<'_> {
    /// Queue sizes and ages, disputes, the outbox and each seller's health. Its cost does not grow with history.
    pub async fn overview(self, tenants: &Tenants) -> Result<Overview, Error> {
        let mut overview: Overview =
            self.ledger.store.overview(tenant_names(tenants), Overview::MAX_COUNT as i32).await?;
        let reaches = |tenant: &String, outage: &Outage| {
            let seller = self.ledger.gate.authorizer.timings(tenant, &outage.seller);
            seller.is_some_and(|seller| seller.endpoint_digest() == outage.endpoint)
        };
        overview.outages = self.ledger.store.outages().await?;
        if let Tenants::Named(names) = tenants {
            overview.outages.retain(|outage| names.iter().any(|tenant| reaches(tenant, outage)));
        }
        Ok(overview)
    }
}
