//! Whether this process may use the database: its schema, its ledger keys, and whether it takes writes.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use adcp_ledger_migrations::MIGRATIONS;
use tokio_postgres::types::Type;

use super::{Database, Within, param};
use crate::Error;

/// More than a full disk leaves free in a table.
const ROOM_BYTES: i32 = 128 << 10;

/// What this process has found out, and need not ask before every statement.
#[derive(Default)]
pub(super) struct Readiness {
    /// The schema is this release's, and every key that data is sealed under is configured.
    is_admitted: AtomicBool,
    /// When the schema was first made, which tells one ledger from another and is the same in its backups.
    made_at: AtomicI64,
    /// The database knows the key that this process seals with.
    is_key_recorded: AtomicBool,
    /// A probe has found room since a statement last failed for lack of it.
    pub(super) has_room: AtomicBool,
}

impl Database {
    /// Succeeds if the database takes writes from this process.
    pub(crate) async fn ready(&self) -> Result<(), Error> {
        self.check_schema(None).await?;
        // One that is at work already goes on with what it can open, when another brings a new key.
        if !self.readiness.is_key_recorded.load(Relaxed) {
            self.check_keys(None).await?;
        }
        let bytes = if self.readiness.has_room.load(Relaxed) { 0 } else { ROOM_BYTES };
        self.query("select @.probe($1)", &[param(&bytes, Type::INT4)]).await?;
        self.readiness.has_room.fetch_or(bytes > 0, Relaxed);
        Ok(())
    }

    /// Comes before every statement, so that a process with a wrong key, or ahead of an upgrade, touches nothing.
    pub(super) async fn admit(&self, within: Within<'_, '_>) -> Result<(), Error> {
        if !self.readiness.is_admitted.load(Relaxed) {
            Box::pin(self.check_schema(within)).await?;
            Box::pin(self.check_keys(within)).await?;
            self.readiness.is_admitted.store(true, Relaxed);
        }
        Ok(())
    }

    /// A number that this ledger shares only with its backups.
    pub(super) async fn lineage(&self, within: Within<'_, '_>) -> Result<i64, Error> {
        self.admit(within).await.map(|()| self.readiness.made_at.load(Relaxed))
    }

    /// A newer schema is usable for as long as it says that this release may use it.
    pub(crate) async fn check_schema(&self, within: Within<'_, '_>) -> Result<(), Error> {
        let sql = "select coalesce(max(version), 0), coalesce(max(needs), 0), pg_is_in_recovery(),
                          to_regclass('@.format_1_operations') is not null, min(applied_at)
                   from @.migrations";
        let row = self.query_unchecked(within, sql, &[]).await?.swap_remove(0);
        let (version, needs, ours): (i32, i32, _) = (row.get(0), row.get(1), MIGRATIONS.len() as i32);
        if row.get(2) {
            Err(Error::Unavailable("the database is a standby".into()))
        } else if needs > ours {
            Err(Error::Config("the schema is too new for this release: upgrade adcp-ledger".into()))
        } else if version < ours || row.get(3) {
            Err(Error::NotMigrated)
        } else {
            self.readiness.made_at.store(row.get::<_, jiff::Timestamp>(4).as_microsecond(), Relaxed);
            Ok(())
        }
    }

    pub(super) async fn check_keys(&self, within: Within<'_, '_>) -> Result<(), Error> {
        self.refuse(self.missing_keys(within).await?)
    }

    /// The fingerprints of the keys that data is sealed under, and that this process does not have.
    pub(crate) async fn missing_keys(&self, within: Within<'_, '_>) -> Result<Vec<String>, Error> {
        let sql = "select fingerprint from @.ledger_keys where fingerprint <> all ($1) order by 1";
        let rows =
            self.query_unchecked(within, sql, &[param(&self.key_fingerprints, Type::TEXT_ARRAY)]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Comes before this process first stores something that it has sealed.
    pub(super) async fn record_key(&self, within: Within<'_, '_>) -> Result<(), Error> {
        if !self.readiness.is_key_recorded.load(Relaxed) {
            let params = [param(&self.key_fingerprints, Type::TEXT_ARRAY)];
            let sql = "select bool_and(fingerprint = ($1)[1]) is true from @.ledger_keys";
            if !Box::pin(self.query_within(within, sql, &params)).await?[0].get::<_, bool>(0) {
                // Not in the host's transaction, which would keep every other writer waiting, and may roll back.
                self.refuse(
                    Box::pin(self.query("select @.record_ledger_key($1)", &params)).await?[0].get(0),
                )?;
            }
            self.readiness.is_key_recorded.store(true, Relaxed);
        }
        Ok(())
    }

    /// Forgets every key but these, once nothing is sealed under the others.
    pub(super) async fn keep_keys(&self, fingerprints: &[String]) -> Result<(), Error> {
        let sql = "with gone as (delete from @.ledger_keys where fingerprint <> all ($1)),
                        first as (insert into @.ledger_keys values (($1)[1]) on conflict do nothing)
                   select @.commit_synchronously()";
        self.query_unchecked(None, sql, &[param(&fingerprints, Type::TEXT_ARRAY)]).await.map(drop)
    }

    fn refuse(&self, missing: Vec<String>) -> Result<(), Error> {
        if missing.is_empty() {
            return Ok(());
        }
        self.readiness.is_admitted.store(false, Relaxed);
        Err(Error::MissingKey(missing.join(", ")))
    }
}
