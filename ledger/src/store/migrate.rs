//! Creating and upgrading the schema.

use adcp_ledger_migrations::{MIGRATIONS, OLDEST_COMPATIBLE};
use deadpool_postgres::Object;
use tokio_postgres::{Transaction, types::Type};

use super::{Database, param};
use crate::Error;

impl Database {
    /// Applies the missing migrations in one transaction, and returns how many that was. Unless `despite_keys`,
    /// it changes nothing if there are operations to convert and a key that they are sealed under is missing.
    pub(crate) async fn migrate(&self, despite_keys: bool) -> Result<usize, Error> {
        let mut connection = self.connection().await?;
        let transaction = self.begin_migrating(&mut connection).await?;
        let (schema, name) = (&self.schema, [param(&self.schema, Type::TEXT)]);
        // `if not exists` would still need the right to create schemas.
        if transaction.query_typed("select from pg_namespace where nspname = $1", &name).await?.is_empty() {
            transaction.batch_execute(&format!("create schema \"{schema}\"")).await?;
        }
        let setup = "create table if not exists migrations (
                         version integer primary key,
                         needs integer not null default 1, -- the oldest schema version that a process may be built for
                         applied_at timestamptz not null default now())";
        transaction.batch_execute(setup).await?;
        let applied = transaction.query_typed("select from migrations", &[]).await?.len();
        for (version, sql) in (1..).zip(MIGRATIONS).skip(applied) {
            let needs = OLDEST_COMPATIBLE.min(version);
            transaction.batch_execute(sql).await?;
            transaction.batch_execute(&format!("insert into migrations values ({version}, {needs})")).await?;
        }
        if !despite_keys && self.is_upgrading(&transaction).await? {
            self.check_keys(Some(&transaction)).await?;
        }
        transaction.commit().await?;
        Ok(MIGRATIONS.len().saturating_sub(applied))
    }

    /// A transaction in the ledger's schema, beside which no other process migrates.
    pub(super) async fn begin_migrating<'a>(
        &self,
        connection: &'a mut Object,
    ) -> Result<Transaction<'a>, Error> {
        let client: &mut tokio_postgres::Client = connection;
        let (transaction, schema) = (client.transaction().await?, &self.schema);
        let setup = format!(
            "set transaction isolation level read committed;
             set local statement_timeout = 0;
             set local search_path = \"{schema}\", pg_temp;
             set local synchronous_commit = on;
             set local client_min_messages = warning;
             select pg_advisory_xact_lock(hashtextextended('adcp-ledger {schema}', 0))"
        );
        transaction.batch_execute(&setup).await?;
        Ok(transaction)
    }

    /// Whether format 1's tables are still there.
    pub(super) async fn is_upgrading(&self, transaction: &Transaction<'_>) -> Result<bool, Error> {
        let sql = "select from pg_tables where schemaname = $1 and tablename = 'format_1_operations'";
        Ok(!transaction.query_typed(sql, &[param(&self.schema, Type::TEXT)]).await?.is_empty())
    }
}
