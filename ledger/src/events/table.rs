//! Acknowledging events by moving them to a table, which makes their delivery exactly once.

use super::{Event, EventLease, Events};
use crate::Error;

/// A table in the ledger's database with the columns of `published_events`, which is the default.
#[derive(Debug, Clone)]
pub struct EventTable {
    quoted: String,
}

impl EventTable {
    /// `table` in the ledger's schema, or `schema.table`. Upper and lower case are kept.
    pub fn new(name: Option<&str>) -> Result<Self, Error> {
        let name = name.unwrap_or("published_events");
        let is_plain = |part: &str| {
            (1..=63).contains(&part.len())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'))
        };
        if !name.splitn(2, '.').all(is_plain) {
            return Err(Error::Config(format!(
                "the sink's table {name:?} must be `table` or `schema.table`, each 1 to 63 letters, digits, '_' or '-'"
            )));
        }
        Ok(Self { quoted: format!("\"{}\"", name.replace('.', "\".\"")) })
    }
}

impl Events<'_> {
    /// Acknowledges those of `events` that are still under the lease, and inserts them into `table`, in one transaction.
    pub async fn ack_into(
        self,
        tenant: &str,
        lease: EventLease,
        events: &[Event],
        table: &EventTable,
    ) -> Result<usize, Error> {
        let events = events.iter().map(|event| (event.seq, &*event.body));
        match self.ledger.store.move_events(tenant, lease.0, events, &table.quoted).await {
            Err(Error::NotMigrated) => Err(Error::Config(format!("there is no table {}", table.quoted))),
            outcome => outcome.map(|moved| self.count_acknowledged(moved)),
        }
    }
}
