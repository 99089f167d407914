//! What a consumer does with the events that it has claimed.

use super::{EventLease, Events};
use crate::{Error, Retry, store::Topic};

const MAX_ERROR_CHARS: usize = 500;

impl Events<'_> {
    /// Acknowledges every event still under a lease, and returns how many that was. They are gone for good.
    pub async fn ack(self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        Ok(self.count_acknowledged(self.ledger.store.ack_events(tenant, lease.0, None).await?))
    }

    /// The same for some of them, named by [`Event::seq`](crate::Event::seq). The rest stay under the lease.
    pub async fn ack_some(self, tenant: &str, lease: EventLease, seqs: &[i64]) -> Result<usize, Error> {
        Ok(self.count_acknowledged(self.ledger.store.ack_events(tenant, lease.0, Some(seqs)).await?))
    }

    /// Makes a lease last its full length from now, and returns how many events it still holds.
    pub async fn renew(self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        self.ledger.store.renew_events(tenant, lease.0).await
    }

    /// Gives a lease's events back, due at once and with no attempt counted. Returns how many that was.
    pub async fn release(self, tenant: &str, lease: EventLease) -> Result<usize, Error> {
        let released = self.ledger.store.release_events(tenant, lease.0, None).await?;
        self.ledger.store.notifier.notify(Topic::Events);
        Ok(released)
    }

    /// Refuses events, each named by [`Event::seq`](crate::Event::seq) with a reason that operators will see.
    /// The usual backoff is a second, doubling to five minutes, and no wait is longer than an hour.
    /// An event that has had `max_attempts` is a dead letter.
    pub async fn refuse(
        self,
        tenant: &str,
        lease: EventLease,
        mut refusals: Vec<(i64, String, Retry)>,
        max_attempts: u32,
    ) -> Result<(), Error> {
        for (_, why, _) in &mut refusals {
            *why = why.chars().take(MAX_ERROR_CHARS).collect::<String>().replace(char::is_control, " ");
        }
        let tried = refusals.iter().filter(|(.., retry)| !matches!(retry, Retry::Untried(_)));
        self.ledger.metrics.refused(tried.count());
        for event in self.ledger.store.refuse_events(tenant, lease.0, &refusals, max_attempts).await? {
            tracing::error!(tenant, event, "dead letter: see `adcp-ledger outbox list`");
        }
        Ok(())
    }

    pub(super) fn count_acknowledged(self, events: usize) -> usize {
        self.ledger.metrics.acknowledged(events);
        events
    }
}
