//! The outbox's SQL: adding events, leasing them, and ending their leases.

use std::time::Duration;

use jiff::Timestamp;
use tokio_postgres::{Row, types::Type};
use uuid::Uuid;

use super::{Store, Topic, param, vault::Vault};
use crate::Error;

/// An event on its way into the outbox: the SQL type `new_event`.
#[derive(Clone)]
pub(crate) struct Event {
    pub(crate) tenant: String,
    /// The only stream that gets it. Without one it goes to every stream that takes its type.
    pub(crate) stream: Option<String>,
    pub(crate) id: String,
    pub(crate) kind: String,
    pub(crate) subject: String,
    /// Sealed, and bound to `id`.
    pub(crate) body: Vec<u8>,
}

const SEALED_AS: &str = "event";

impl Event {
    pub(crate) fn sealed(
        vault: &Vault,
        tenant: &str,
        stream: Option<&str>,
        id: &str,
        kind: &str,
        subject: &str,
        body: &[u8],
    ) -> Self {
        Self {
            tenant: tenant.into(),
            stream: stream.map(Into::into),
            id: id.into(),
            kind: kind.into(),
            subject: subject.into(),
            body: vault.seal(id.as_bytes(), SEALED_AS, body),
        }
    }
}

/// An event that has just been leased.
pub(crate) struct Leased(Row);

impl Leased {
    pub(crate) fn seq(&self) -> i64 {
        self.0.get(0)
    }

    /// Whether it has never failed.
    pub(crate) fn is_new(&self) -> bool {
        self.0.get(1)
    }

    /// Its id, type and subject.
    pub(crate) fn names(&self) -> [String; 3] {
        [2, 3, 4].map(|column| self.0.get(column))
    }

    pub(crate) fn attempts(&self) -> u32 {
        self.0.get::<_, i32>(5).unsigned_abs()
    }

    pub(crate) fn open(&self, vault: &Vault) -> Result<Vec<u8>, Error> {
        vault.open(self.0.get::<_, &str>(2).as_bytes(), SEALED_AS, self.0.get(6))
    }
}

/// One tenant's events in one stream.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct QueueName {
    /// The tenant.
    pub tenant: String,
    /// The stream.
    pub stream: String,
}

impl QueueName {
    fn stored(&self) -> String {
        format!("{} {}", self.tenant, self.stream)
    }
}

/// What to take from a queue.
pub(crate) struct ClaimLimits {
    pub(crate) lasting: Duration,
    pub(crate) events: i32,
    pub(crate) sealed_bytes: i32,
    /// Passes over new events up to here.
    pub(crate) after_seq: Option<i64>,
}

/// When an event that a consumer did not take is offered again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    /// After the usual backoff, or after this long if that is longer.
    After(Duration),
    /// After this long, with no attempt counted, because none was made.
    Untried(Duration),
    /// Only when a person asks.
    Never,
}

/// A row of `list_events`.
pub(crate) struct Listed {
    pub(crate) seq: i64,
    pub(crate) id: String,
    pub(crate) queue: QueueName,
    pub(crate) kind: String,
    pub(crate) subject: String,
    pub(crate) attempts: u32,
    pub(crate) due_at: Option<Timestamp>,
    pub(crate) created_at: Timestamp,
    pub(crate) last_error: Option<String>,
}

fn queue_name(row: &Row) -> QueueName {
    QueueName { tenant: row.get("tenant"), stream: row.get("stream") }
}

fn count(rows: &[Row]) -> usize {
    rows.first().and_then(|row| row.get::<_, Option<i64>>(0)).unwrap_or(0) as usize
}

impl Store {
    /// Adds events in a commit of their own, and returns how many rows that made in all streams.
    pub(crate) async fn add_events(&self, events: &[Event]) -> Result<usize, Error> {
        let texts = |cell: fn(&Event) -> Option<&str>| events.iter().map(cell).collect::<Vec<_>>();
        let columns = [
            texts(|it| Some(&it.tenant)),
            texts(|it| it.stream.as_deref()),
            texts(|it| Some(&it.id)),
            texts(|it| Some(&it.kind)),
            texts(|it| Some(&it.subject)),
        ];
        let bodies: Vec<_> = events.iter().map(|event| &event.body).collect();
        let mut params: Vec<_> = columns.iter().map(|column| param(column, Type::TEXT_ARRAY)).collect();
        params.push(param(&bodies, Type::BYTEA_ARRAY));
        let sql = "select @.add_events(array(select e::@.new_event from unnest($1, $2, $3, $4, $5, $6) e)),
                          @.commit_synchronously()";
        let added = count(&self.db.query(sql, &params).await?);
        self.notifier.notify(Topic::Events);
        Ok(added)
    }

    pub(crate) async fn due_queues(&self, skipped: &[&QueueName]) -> Result<Vec<QueueName>, Error> {
        let skipped: Vec<_> = skipped.iter().map(|queue| queue.stored()).collect();
        let rows =
            self.db.query("select * from @.due_queues($1)", &[param(&skipped, Type::TEXT_ARRAY)]).await?;
        Ok(rows.iter().map(queue_name).collect())
    }

    /// Leases events, longest due first.
    pub(crate) async fn claim_events(
        &self,
        queue: &QueueName,
        lease: Uuid,
        limits: &ClaimLimits,
    ) -> Result<Vec<Leased>, Error> {
        let (queue, seconds) = (queue.stored(), limits.lasting.as_secs_f64());
        let params = [
            param(&queue, Type::TEXT),
            param(&lease, Type::UUID),
            param(&seconds, Type::FLOAT8),
            param(&limits.events, Type::INT4),
            param(&limits.sealed_bytes, Type::INT4),
            param(&limits.after_seq, Type::INT8),
        ];
        let sql = "select * from @.claim_events($1, $2, make_interval(secs => $3), $4, $5, $6)";
        Ok(self.db.query(sql, &params).await?.into_iter().map(Leased).collect())
    }

    /// Deletes a lease's events, or those of them in `seqs`, and counts them.
    pub(crate) async fn ack_events(
        &self,
        tenant: &str,
        lease: Uuid,
        seqs: Option<&[i64]>,
    ) -> Result<usize, Error> {
        let acknowledged =
            self.on_lease("select count(*) from @.ack_events($1, $2, $3)", tenant, lease, seqs).await?;
        crate::failpoint::lose_acknowledgement()?;
        Ok(acknowledged)
    }

    /// Gives a lease's events back as if they had not been claimed, and counts them.
    pub(crate) async fn release_events(
        &self,
        tenant: &str,
        lease: Uuid,
        seqs: Option<&[i64]>,
    ) -> Result<usize, Error> {
        self.on_lease("select cardinality(seqs)::bigint from @.take_leased($1, $2, $3)", tenant, lease, seqs)
            .await
    }

    /// Makes a lease last its full length from now, and counts its events.
    pub(crate) async fn renew_events(&self, tenant: &str, lease: Uuid) -> Result<usize, Error> {
        let sql = "update @.event_leases set until = now() + lasting
                   where lease = $2 and split_part(queue, ' ', 1) = $1 returning cardinality(seqs)::bigint";
        self.on_lease(sql, tenant, lease, None).await
    }

    async fn on_lease(
        &self,
        sql: &str,
        tenant: &str,
        lease: Uuid,
        seqs: Option<&[i64]>,
    ) -> Result<usize, Error> {
        let params = [param(&tenant, Type::TEXT), param(&lease, Type::UUID), param(&seqs, Type::INT8_ARRAY)];
        Ok(count(&self.db.query(sql, &params).await?))
    }

    /// Acknowledges events, each given with its opened body, and inserts them into a table in the same transaction.
    pub(crate) async fn move_events(
        &self,
        tenant: &str,
        lease: Uuid,
        events: impl Iterator<Item = (i64, &[u8])>,
        quoted_table: &str,
    ) -> Result<usize, Error> {
        let (seqs, bodies): (Vec<_>, Vec<_>) = events.unzip();
        let params = [
            param(&tenant, Type::TEXT),
            param(&lease, Type::UUID),
            param(&seqs, Type::INT8_ARRAY),
            param(&bodies, Type::BYTEA_ARRAY),
            param(&quoted_table, Type::TEXT),
        ];
        Ok(count(&self.db.query("select @.move_events($1, $2, $3, $4, $5)", &params).await?))
    }

    /// Returns the ids of the events that have become dead letters.
    pub(crate) async fn refuse_events(
        &self,
        tenant: &str,
        lease: Uuid,
        refusals: &[(i64, String, Retry)],
        max_attempts: u32,
    ) -> Result<Vec<String>, Error> {
        let (seqs, errors): (Vec<_>, Vec<_>) = refusals.iter().map(|(seq, why, _)| (*seq, why)).unzip();
        let verdict = |(_, _, retry): &(_, _, Retry)| match retry {
            Retry::After(wait) => ("failed", wait.as_secs_f64().min(1e6)),
            Retry::Untried(wait) => ("untried", wait.as_secs_f64().min(1e6)),
            Retry::Never => ("final", 0.0),
        };
        let (verdicts, waits): (Vec<_>, Vec<_>) = refusals.iter().map(verdict).unzip();
        let max_attempts = i32::try_from(max_attempts).unwrap_or(i32::MAX);
        let params = [
            param(&tenant, Type::TEXT),
            param(&lease, Type::UUID),
            param(&seqs, Type::INT8_ARRAY),
            param(&errors, Type::TEXT_ARRAY),
            param(&verdicts, Type::TEXT_ARRAY),
            param(&waits, Type::FLOAT8_ARRAY),
            param(&max_attempts, Type::INT4),
        ];
        let rows =
            self.db.query("select * from @.refuse_events($1, $2, $3, $4, $5, $6, $7)", &params).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    /// Dead letters, the others, or with no `dead` both, in the order of `seq`. No `tenants` means all.
    pub(crate) async fn list_events(
        &self,
        tenants: Option<&[&str]>,
        stream: Option<&str>,
        dead: Option<bool>,
        after_seq: i64,
        limit: i32,
    ) -> Result<Vec<Listed>, Error> {
        let states: &[&str] = match dead {
            Some(true) => &["dead"],
            Some(false) => &["new", "retrying"],
            None => &["new", "retrying", "dead"],
        };
        let params = [
            param(&tenants, Type::TEXT_ARRAY),
            param(&stream, Type::TEXT),
            param(&states, Type::TEXT_ARRAY),
            param(&after_seq, Type::INT8),
            param(&limit, Type::INT4),
        ];
        let listed = |row: &Row| Listed {
            seq: row.get("seq"),
            id: row.get("id"),
            queue: queue_name(row),
            kind: row.get("type"),
            subject: row.get("subject"),
            attempts: row.get::<_, i32>("attempts").unsigned_abs(),
            due_at: row.get("due_at"),
            created_at: row.get("created_at"),
            last_error: row.get("last_error"),
        };
        let rows = self.db.query("select * from @.list_events($1, $2, $3, $4, $5)", &params).await?;
        Ok(rows.iter().map(listed).collect())
    }

    /// Makes the events with this id due now, or else every dead letter, in short transactions. Returns how many.
    pub(crate) async fn retry_events(
        &self,
        tenant: &str,
        stream: Option<&str>,
        id: Option<&str>,
    ) -> Result<u64, Error> {
        let (mut retried, mut after) = (0, 0_i64);
        loop {
            let params = [
                param(&tenant, Type::TEXT),
                param(&stream, Type::TEXT),
                param(&id, Type::TEXT),
                param(&after, Type::INT8),
            ];
            let rows = self.db.query("select * from @.retry_events($1, $2, $3, $4, 5000)", &params).await?;
            let Some(last) = rows[0].get(1) else { return Ok(retried) };
            (retried, after) = (retried + count(&rows) as u64, last);
            self.notifier.notify(Topic::Events);
        }
    }
}
