//! The one PostgreSQL server that every contender uses, each over loopback TCP.

use std::path::Path;

use adcp_ledger_sandbox::Postgres;
use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

use crate::process::Pid;

/// All else is PostgreSQL's default, which includes `fsync` and `synchronous_commit`.
const TUNING: [&str; 3] = ["shared_buffers=1GB", "min_wal_size=2GB", "max_wal_size=4GB"];

/// A server that has run for a while reuses its log files, and a new one stalls to make each. These
/// are `min_wal_size` of them, so that it does not matter which contender goes first.
const MAKE_LOG_FILES: &str =
    "select pg_logical_emit_message(false, '', ''), pg_switch_wal() from generate_series(1, 128)";

pub struct Cluster {
    /// For setting up and checking.
    pub sql: Client,
    pub postgres: Postgres,
    pub url: String,
    pub postmaster: Pid,
    /// Under `target`, because the system's temporary folder may be in memory, where a sync is free.
    dir: TempDir,
}

impl Cluster {
    pub async fn start(settings: &[String]) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("bench-").tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let mut builder = Postgres::builder().dir(dir.path()).tcp();
        for setting in TUNING.into_iter().chain(settings.iter().map(String::as_str)) {
            let (name, value) = setting.split_once('=').context("--set takes NAME=VALUE")?;
            builder = builder.setting(name, value);
        }
        let postgres = builder.start().await?;
        let url = postgres.tcp_url().context("the server has no TCP port")?;
        let sql = connect(&url).await?;
        // A check of one round must not read a whole table, whatever the statistics say.
        sql.batch_execute("set enable_hashjoin = off; set enable_mergejoin = off; set jit = off").await?;
        sql.batch_execute(MAKE_LOG_FILES).await?;
        sql.batch_execute("checkpoint").await?;
        let backend = Pid(sql.query_one("select pg_backend_pid()", &[]).await?.get(0));
        let postmaster = backend.parent().context("the benchmark needs /proc")?;
        Ok(Self { sql, postgres, url, postmaster, dir })
    }

    /// A folder that goes with the cluster.
    pub fn scratch(&self) -> &Path {
        self.dir.path()
    }

    /// The one `bigint` that a query returns.
    pub async fn number(&self, query: &str) -> Result<usize> {
        let row = self.sql.query_one(query, &[]).await.with_context(|| query.to_owned())?;
        Ok(row.try_get::<_, i64>(0)?.try_into()?)
    }

    pub async fn execute(&self, statements: &str) -> Result<()> {
        self.sql.batch_execute(statements).await.with_context(|| statements.to_owned())
    }

    /// Removes a contender's tables and flushes its writes, so that the next pays for neither vacuum nor checkpoint.
    pub async fn drop_schema(&self, schema: &str) -> Result<()> {
        self.execute(&format!("drop schema if exists {schema} cascade")).await?;
        self.execute("checkpoint").await
    }

    /// The bytes of data and write-ahead log.
    pub async fn disk(&self) -> Result<usize> {
        self.number("select pg_database_size(current_database()) + sum(size)::bigint from pg_ls_waldir()")
            .await
    }
}

pub async fn connect(url: &str) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}
