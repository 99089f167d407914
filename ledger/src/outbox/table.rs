//! Acknowledging events by moving them to a table, which makes their delivery exactly once.

use tokio_postgres::types::Type;

use super::{Event, EventLease};
use crate::{Error, Ledger, store::param};

/// A table in the ledger's database with the columns of `published_events`, which is the default.
#[derive(Debug, Clone)]
pub struct EventTable {
    name: String,
    sql: String,
}

impl EventTable {
    /// `table` in the ledger's schema, or `schema.table`. Upper and lower case are kept.
    pub fn new(name: Option<&str>) -> Result<Self, Error> {
        let name = name.unwrap_or("published_events");
        let is_plain = |part: &str| {
            (1..=63).contains(&part.len())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'))
        };
        let quoted = match name.split_once('.') {
            Some((schema, table)) if is_plain(schema) && is_plain(table) => {
                format!(r#""{schema}"."{table}""#)
            }
            None if is_plain(name) => format!(r#"@."{name}""#),
            _ => {
                return Err(Error::Config(format!(
                    "the sink's table {name:?} must be `table` or `schema.table`, each 1 to 63 letters, digits, '_' or '-'"
                )));
            }
        };
        let sql = format!(
            "insert into {quoted} (id, tenant, type, subject, created_at, event)
             select a.id, $1, a.type, a.subject, a.created_at, convert_from(e.body, 'UTF8')::json
             from @.ack_events($1, $2, $3) a join unnest($3, $4) e (seq, body) using (seq)"
        );
        Ok(Self { name: name.into(), sql })
    }
}

impl Ledger {
    /// Acknowledges those of `events` that are still under the lease, and inserts them into `table`, in one transaction.
    pub async fn ack_events_into(
        &self,
        tenant: &str,
        lease: EventLease,
        events: &[Event],
        table: &EventTable,
    ) -> Result<(), Error> {
        let (seqs, bodies): (Vec<_>, Vec<_>) = events.iter().map(|event| (event.seq, &*event.body)).unzip();
        let params = [
            param(&tenant, Type::TEXT),
            param(&lease.0, Type::UUID),
            param(&seqs, Type::INT8_ARRAY),
            param(&bodies, Type::BYTEA_ARRAY),
        ];
        match self.store.db.query(&table.sql, &params).await {
            Err(Error::NotMigrated) => Err(Error::Config(format!("there is no table {}", table.name))),
            outcome => outcome.map(drop),
        }
    }
}
