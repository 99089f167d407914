//! Creating and upgrading the schema.

use adcp_ledger_migrations::MIGRATIONS;
use tokio_postgres::types::Type;

use super::{Database, param};
use crate::Error;

impl Database {
    /// Applies what is missing in one transaction, under a lock. Returns how many migrations that was.
    pub(crate) async fn migrate(&self) -> Result<usize, Error> {
        // A role that cannot alter the schema may still ask, when there is nothing to do.
        match self.check_schema().await {
            Ok(()) => return Ok(0),
            Err(too_new @ Error::Config(_)) => return Err(too_new),
            Err(_) => {}
        }
        let mut connection = self.connection().await?;
        let transaction = connection.transaction().await?;
        let name = [param(&self.schema, Type::TEXT)];
        transaction
            .query_typed("select pg_advisory_xact_lock(hashtextextended('adcp-ledger ' || $1, 0))", &name)
            .await?;
        let schema = &self.schema;
        // `if not exists` would still need the right to create schemas.
        if transaction.query_typed("select from pg_namespace where nspname = $1", &name).await?.is_empty() {
            transaction.batch_execute(&format!("create schema \"{schema}\"")).await?;
        }
        let setup = format!(
            "set local search_path = \"{schema}\", pg_temp;
             set local synchronous_commit = on;
             set local client_min_messages = warning;
             create table if not exists migrations (
                 version integer primary key,
                 needs integer not null default 1, -- the oldest schema version that a process may be built for
                 applied_at timestamptz not null default now())"
        );
        transaction.batch_execute(&setup).await?;
        let applied = transaction.query_typed("select from migrations", &[]).await?.len();
        for (index, sql) in MIGRATIONS.iter().enumerate().skip(applied) {
            transaction.batch_execute(sql).await?;
            transaction
                .batch_execute(&format!("insert into migrations (version) values ({})", index + 1))
                .await?;
        }
        transaction.commit().await?;
        Ok(MIGRATIONS.len().saturating_sub(applied))
    }

    /// A newer schema is usable for as long as it says that this release may use it.
    pub(crate) async fn check_schema(&self) -> Result<(), Error> {
        let sql = "select coalesce(max(version), 0), coalesce(max(needs), 0), pg_is_in_recovery() from @.migrations";
        let rows = self.query(sql, &[]).await?;
        let (version, needs, ours): (i32, i32, _) = (rows[0].get(0), rows[0].get(1), MIGRATIONS.len() as i32);
        if rows[0].get(2) {
            Err(Error::Unavailable("the database is a standby".into()))
        } else if version < ours {
            Err(Error::NotMigrated)
        } else if needs > ours {
            Err(Error::Config("the schema is too new for this release: upgrade adcp-ledger".into()))
        } else {
            Ok(())
        }
    }
}
