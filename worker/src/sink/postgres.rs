//! A table in the ledger's own database.

use adcp_ledger_core::{Error, Event, EventTable};
use async_trait::async_trait;
use tokio::sync::Semaphore;

use super::{Batch, Sink, SinkError};

/// The most of the pool that a slow table may occupy.
const CONNECTIONS: usize = 2;

/// Inserts each event into a table in the transaction that acknowledges it, so it is there exactly once.
#[derive(Debug)]
pub struct PostgresSink {
    table: EventTable,
    connections: Semaphore,
}

impl PostgresSink {
    /// `table` in the ledger's schema, or `schema.table`; by default `published_events`, whose columns it must have.
    pub fn new(table: Option<&str>) -> Result<Self, Error> {
        Ok(Self { table: EventTable::new(table)?, connections: Semaphore::new(CONNECTIONS) })
    }

    async fn insert(&self, batch: &Batch, events: &[Event]) -> Result<(), Error> {
        let _connection = self.connections.acquire().await;
        batch.ledger.events().ack_into(batch.tenant(), batch.lease(), events, &self.table).await.map(drop)
    }
}

#[async_trait]
impl Sink for PostgresSink {
    async fn publish(&self, batch: &Batch) -> Vec<Result<(), SinkError>> {
        let (mut results, mut parts) = (Vec::new(), vec![batch.events()]);
        while let Some(part) = parts.pop() {
            match self.insert(batch, part).await {
                // A table that takes an empty insert may have refused just one event, so the halves are tried in order.
                Err(Error::Contended(_) | Error::Database(_))
                    if part.len() > 1 && self.insert(batch, &[]).await.is_ok() =>
                {
                    parts.extend(part.chunks(part.len().div_ceil(2)).rev())
                }
                outcome => results.extend(std::iter::repeat_n(outcome.map_err(SinkError::new), part.len())),
            }
        }
        results
    }
}
