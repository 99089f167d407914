//! The named streams, which every commit feeds whatever its process was configured with.

use serde::Serialize;
use tokio_postgres::types::Type;

use super::{Store, param};
use crate::Error;

/// Stands for every tenant that has no row of its own under a stream's name.
pub(crate) const ANY_TENANT: &str = "*";

/// What one stream takes of one tenant's events.
#[derive(Serialize)]
pub(crate) struct StreamRow {
    pub(crate) tenant: String,
    pub(crate) name: String,
    /// None is all.
    pub(crate) types: Option<Vec<String>>,
}

impl Store {
    /// Adds the rows that are missing. With `replace` it also changes those that differ, and a row for
    /// any tenant replaces all others of its name.
    pub(crate) async fn put_streams(&self, rows: &[StreamRow], replace: bool) -> Result<(), Error> {
        let sql = "with given as (select * from json_populate_recordset(null::@.streams, $1::json)),
                   replaced as (
                       delete from @.streams s
                       where $2 and ('*', s.name) in (select tenant, name from given)
                         and (s.tenant, s.name) not in (select tenant, name from given)),
                   put as (
                       insert into @.streams as s select * from given order by tenant, name
                       on conflict (tenant, name) do update set types = excluded.types
                       where $2 and s.types is distinct from excluded.types)
                   select @.commit_synchronously()";
        let rows = serde_json::to_string(rows).expect("rows have only string keys");
        self.db.query(sql, &[param(&rows, Type::TEXT), param(&replace, Type::BOOL)]).await.map(drop)
    }

    pub(crate) async fn streams(&self) -> Result<Vec<StreamRow>, Error> {
        let rows =
            self.db.query("select tenant, name, types from @.streams order by name, tenant", &[]).await?;
        Ok(rows
            .iter()
            .map(|row| StreamRow { tenant: row.get(0), name: row.get(1), types: row.get(2) })
            .collect())
    }

    /// Stops feeding a stream, and deletes its events in short transactions. Returns whether it was
    /// being fed, and how many events went.
    pub(crate) async fn drop_stream(&self, name: &str) -> Result<(bool, u64), Error> {
        let name = [param(&name, Type::TEXT)];
        let sql = "delete from @.streams where name = $1 returning @.commit_synchronously()";
        let was_fed = !self.db.query(sql, &name).await?.is_empty();
        let sql = "with unleased as (delete from @.event_leases where split_part(queue, ' ', 2) = $1),
                   dropped as (
                       delete from @.outbox where ctid = any (array(
                           select e.ctid from @.queues(null) q,
                                  lateral (select o.ctid from @.outbox o where o.queue = q.queue limit 5000) e
                           where q.stream = $1 limit 5000))
                       returning 1)
                   select count(*) from dropped";
        let mut dropped = 0;
        loop {
            match self.db.query(sql, &name).await?[0].get::<_, i64>(0) {
                0 => return Ok((was_fed, dropped)),
                more => dropped += more.unsigned_abs(),
            }
        }
    }
}
