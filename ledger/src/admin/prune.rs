//! Retention: what is dropped or merged once the protocol no longer needs it.

use std::time::Duration;

use crate::{Admin, Error, Tenants, rules::machine::Policy, store::retention::Step};

/// A replay key outlives its expiry by this much, so that a callback verified just in time still meets it at its commit.
const MARGIN: Duration = Duration::from_secs(60);

/// One kind of pruning.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Chore {
    /// Deletes expired nonces and delivery keys.
    ReplayKeys,
    /// Merges the counts of live nonces and delivery keys.
    ReplayKeyTallies,
    /// Merges the counts of settlements.
    SettlementTallies,
    /// Merges the totals of what was committed and spent.
    Totals,
    /// Deletes backoffs that are over.
    Backoffs,
    /// Deletes the counts of refused callbacks for routes that have closed.
    Refusals,
    /// Walks the queues. Finished work leaves dead entries in their indexes until the next vacuum, and
    /// the first reader of each pays for marking it. This way that is not a person waiting for a page.
    Queues,
    /// Packs the names of recent operations, so that a search need not read them one by one.
    Search,
    /// Drops the payloads of undisputed operations that settled longer ago than this.
    Operations(Duration),
}

impl Chore {
    /// The chores that lose nothing that a user could want.
    pub const ROUTINE: [Self; 8] = [
        Self::ReplayKeys,
        Self::ReplayKeyTallies,
        Self::SettlementTallies,
        Self::Totals,
        Self::Backoffs,
        Self::Refusals,
        Self::Queues,
        Self::Search,
    ];
}

impl Admin<'_> {
    /// Takes one bounded step of a chore, by the database's clock, and returns whether another is
    /// worth taking now. Any number of processes may do so at once.
    pub async fn prune(self, chore: Chore) -> Result<bool, Error> {
        if !self.ledger.store.db.check_clock().await?.is_steady {
            return Ok(false);
        }
        let horizon = self.ledger.limits.horizon;
        let step = match chore {
            Chore::ReplayKeys => Step::ReplayKeys(MARGIN.min(horizon)),
            Chore::ReplayKeyTallies => Step::ReplayKeyTallies,
            Chore::SettlementTallies => Step::SettlementTallies,
            Chore::Totals => Step::Totals,
            Chore::Backoffs => Step::Backoffs(MARGIN.min(horizon)),
            Chore::Refusals => Step::Refusals(horizon),
            Chore::Queues => return self.ledger.queries().overview(&Tenants::All).await.map(|_| false),
            Chore::Search => return self.ledger.store.pack_names().await,
            // Settlements are passed in the order of their times, and a commit may lag its time by the tolerance.
            Chore::Operations(age) => {
                Step::Operations(age.max(Policy::CLOCK_TOLERANCE + Duration::from_secs(1)))
            }
        };
        self.ledger.store.prune(step).await
    }
}
