//! Retention: what is dropped or merged once the protocol no longer needs it.

use std::time::Duration;

use tokio_postgres::types::Type;

use crate::{Error, Ledger, Tenants, rules::machine::Policy, store::param};

/// A fence outlives its expiry by this much, so that a callback verified just in time still meets it at its commit.
const MARGIN: Duration = Duration::from_secs(60);
/// PostgreSQL's timestamps do not go back for ever.
const LONGEST_AGE: Duration = Duration::from_secs(1000 * 365 * 86400);

/// One kind of pruning.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Chore {
    /// Deletes expired nonces and delivery keys.
    Fences,
    /// Merges the counts of live nonces and delivery keys.
    FenceTallies,
    /// Merges the counts of settlements.
    SettlementTallies,
    /// Deletes holdbacks that are over.
    Holdbacks,
    /// Deletes the counts of refused callbacks for routes that have closed.
    Refusals,
    /// Walks the queues. Finished work leaves dead entries in their indexes until the next vacuum, and
    /// the first reader of each pays for marking it. This way that is not a person waiting for a page.
    Queues,
    /// Drops the payloads of undisputed operations that settled longer ago than this.
    Operations(Duration),
}

impl Chore {
    /// The chores that lose nothing that a user could want.
    pub const ROUTINE: [Self; 6] = [
        Self::Fences,
        Self::FenceTallies,
        Self::SettlementTallies,
        Self::Holdbacks,
        Self::Refusals,
        Self::Queues,
    ];
}

impl Ledger {
    /// Takes one bounded step of a chore, by the database's clock, and returns whether another is
    /// worth taking now. Any number of processes may do so at once.
    pub async fn prune(&self, chore: Chore) -> Result<bool, Error> {
        let (horizon, margin) = (self.limits.horizon, MARGIN.min(self.limits.horizon));
        let (call, age) = match chore {
            Chore::Fences => ("prune_fences(age, 5000)", margin),
            Chore::FenceTallies => ("compact_fence_tallies(50000)", Duration::ZERO),
            Chore::SettlementTallies => ("compact_settlement_tallies(50000)", Duration::ZERO),
            Chore::Holdbacks => ("prune_holdbacks(age, 5000)", margin),
            Chore::Refusals => ("prune_refusals(age, 1000)", horizon),
            Chore::Queues => return self.overview(&Tenants::All).await.map(|_| false),
            // Settlements are passed in the order of their times, and a commit may lag its time by the tolerance.
            Chore::Operations(age) => {
                ("prune_operations(age, 500)", age.max(Policy::CLOCK_TOLERANCE + Duration::from_secs(1)))
            }
        };
        let sql = format!("select @.{call} from make_interval(secs => $1) age");
        let seconds = age.min(LONGEST_AGE).as_secs_f64();
        Ok(self.store.db.query(&sql, &[param(&seconds, Type::FLOAT8)]).await?[0].get(0))
    }
}
