//! Telling other processes, and people, that a seller is down or slowed.

use jiff::Timestamp;
use tokio_postgres::{Row, types::Type};
use uuid::Uuid;

use super::{Store, param};
use crate::Error;

/// How long a row counts after it was last seen to be true.
const LIFETIME: &str = "interval '2 minutes'";

/// A seller that a process has lately found down, or is calling slowly because it refuses calls.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outage {
    /// The seller's id.
    pub seller: String,
    /// Whether writes to it wait. If not, they go out slowly.
    pub is_down: bool,
    /// When it began.
    pub since: Timestamp,
    /// Why the last probe failed.
    pub last_error: Option<String>,
    pub(crate) endpoint: Uuid,
}

impl Store {
    /// Records that a seller is down with this error, or with none that it is slowed.
    pub(crate) async fn note_outage(
        &self,
        seller: &str,
        endpoint: Uuid,
        error: Option<&str>,
    ) -> Result<(), Error> {
        let sql = format!(
            "insert into @.outages as o values ($1, $2, $3 is not null, now(), now(), $3)
             on conflict (seller, endpoint) do update
             set is_down = excluded.is_down, seen_at = now(), last_error = $3,
                 since = case when o.is_down = excluded.is_down and o.seen_at > now() - {LIFETIME} then o.since else now() end"
        );
        let params = [param(&seller, Type::TEXT), param(&endpoint, Type::UUID), param(&error, Type::TEXT)];
        self.db.query(&sql, &params).await.map(drop)
    }

    pub(crate) async fn end_outage(&self, seller: &str, endpoint: Uuid) -> Result<(), Error> {
        let sql = "delete from @.outages where (seller, endpoint) = ($1, $2)";
        self.db.query(sql, &[param(&seller, Type::TEXT), param(&endpoint, Type::UUID)]).await.map(drop)
    }

    pub(crate) async fn outages(&self) -> Result<Vec<Outage>, Error> {
        let sql = format!(
            "select seller, is_down, since, last_error, endpoint from @.outages
             where seen_at between now() - {LIFETIME} and now() + {LIFETIME} order by since"
        );
        let outage = |row: &Row| Outage {
            seller: row.get(0),
            is_down: row.get(1),
            since: row.get(2),
            last_error: row.get(3),
            endpoint: row.get(4),
        };
        Ok(self.db.query(&sql, &[]).await?.iter().map(outage).collect())
    }
}
