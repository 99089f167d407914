//! The connection pool.

use std::{sync::atomic::Ordering, time::Duration};

use adcp_ledger_postgres::Connector;
use deadpool_postgres::{Manager, Object, Pool, Runtime};
use tokio_postgres::{
    GenericClient, Row, Transaction,
    error::SqlState,
    types::{ToSql, Type},
};

use super::{clock::Clock, distance::Distance, readiness::Readiness};
use crate::{Error, metrics::Metrics};

/// A connection that is silent for this long is taken for dead.
const QUERY_TIMEOUT: Duration = Duration::from_secs(15);
const POOL_TIMEOUT: Duration = Duration::from_secs(5);

/// A query parameter with its type, which spares a round trip and a named statement.
pub(crate) type Param<'a> = (&'a (dyn ToSql + Sync), Type);

/// The host's own transaction, if the work is part of one. It may hold rows that nobody else can see yet.
pub(crate) type Within<'a, 'b> = Option<&'a Transaction<'b>>;

pub(crate) fn param<T: ToSql + Sync>(value: &T, kind: Type) -> Param<'_> {
    (value, kind)
}

pub(crate) struct Database {
    pool: Pool,
    pub(super) connector: Connector,
    pub(crate) schema: String,
    qualifier: String,
    pub(super) clock: Clock,
    pub(super) distance: Distance,
    pub(crate) metrics: Metrics,
    /// Of this process's ledger keys, in order.
    pub(super) key_fingerprints: Vec<String>,
    pub(super) readiness: Readiness,
}

impl Database {
    /// Opens no connection yet, so that a process can start while its database is down.
    pub(crate) fn new(
        url: &str,
        schema: &str,
        pool_size: usize,
        key_fingerprints: Vec<String>,
        metrics: Metrics,
    ) -> Result<Self, Error> {
        let is_plain = schema.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
        if !is_plain || !(1..=63).contains(&schema.len()) {
            return Err(Error::Config("the schema name must be 1 to 63 letters, digits, '_' or '-'".into()));
        }
        if pool_size == 0 {
            return Err(Error::Config("pool_size must be at least 1".into()));
        }
        let connector = Connector::new(url).map_err(|error| Error::Config(error.to_string()))?;
        let manager = Manager::from_connect(Default::default(), connector.clone(), Default::default());
        let pool = Pool::builder(manager)
            .max_size(pool_size)
            // The backend that worked last has warm caches, and has already mapped the hot pages.
            .queue_mode(deadpool::managed::QueueMode::Lifo)
            .runtime(Runtime::Tokio1)
            .wait_timeout(Some(POOL_TIMEOUT))
            .create_timeout(Some(2 * POOL_TIMEOUT))
            .build()
            .map_err(|error| Error::Config(error.to_string()))?;
        let qualifier = format!("\"{schema}\".");
        Ok(Self {
            pool,
            connector,
            schema: schema.into(),
            qualifier,
            clock: Clock::default(),
            distance: Distance::default(),
            metrics,
            key_fingerprints,
            readiness: Readiness::default(),
        })
    }

    /// Runs one statement in a transaction of its own. `@.` in it stands for the ledger's schema.
    pub(crate) async fn query(&self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>, Error> {
        self.query_within(None, sql, params).await
    }

    /// The same, in the host's transaction if there is one.
    pub(crate) async fn query_within(
        &self,
        within: Within<'_, '_>,
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<Vec<Row>, Error> {
        self.admit(within).await?;
        self.query_unchecked(within, sql, params).await
    }

    /// The same, whatever the schema's version and keys.
    pub(super) async fn query_unchecked(
        &self,
        within: Within<'_, '_>,
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<Vec<Row>, Error> {
        if let Some(transaction) = within {
            return self.query_on(transaction, sql, params).await;
        }
        let mut connection = Doubtful(Some(self.connection().await?));
        let client: &tokio_postgres::Client = connection.0.as_ref().expect("it was just put there");
        let outcome = self.query_on(client, sql, params).await;
        if !matches!(outcome, Err(Error::Unavailable(_))) {
            drop(connection.0.take());
        }
        outcome
    }

    async fn query_on(
        &self,
        client: &(impl GenericClient + Sync),
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<Vec<Row>, Error> {
        let sql = sql.replace("@.", &self.qualifier);
        match tokio::time::timeout(QUERY_TIMEOUT, client.query_typed(&sql, params)).await {
            Ok(Ok(rows)) => Ok(rows),
            Ok(Err(error)) => {
                if error.code() == Some(&SqlState::DISK_FULL) {
                    self.readiness.has_room.store(false, Ordering::Relaxed);
                }
                Err(error.into())
            }
            Err(_) => Err(Error::Unavailable("the database did not answer in time".into())),
        }
    }

    pub(crate) async fn connection(&self) -> Result<Object, Error> {
        self.pool.get().await.map_err(|error| match error {
            deadpool_postgres::PoolError::Backend(error) => {
                Error::Unavailable(super::failure::describe(&error))
            }
            _ => Error::Unavailable("no database connection became available in time".into()),
        })
    }
}

/// A connection that is closed, not reused, unless its query is known to have ended.
struct Doubtful(Option<Object>);

impl Drop for Doubtful {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}
