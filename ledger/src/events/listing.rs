//! The outbox as an operator sees it: what waits, what is dead, and trying again.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;
use utoipa::ToSchema;

use crate::{
    Caller, Error, Ledger, Role, Tenants,
    store::{Topic, param},
};

const MAX_PAGE: usize = 1000;

/// An event that no consumer has acknowledged.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct OutboxItem {
    /// Its place in the outbox, and the cursor for the next page.
    pub seq: i64,
    /// The CloudEvents id.
    pub id: String,
    /// Whose it is.
    pub tenant: String,
    /// The CloudEvents type.
    #[serde(rename = "type")]
    pub kind: String,
    /// The operation or media buy that it is about.
    pub subject: String,
    /// How many times it has been claimed.
    pub attempts: u32,
    /// Whether it waits for a person to retry it.
    pub dead: bool,
    /// When it can next be claimed.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub due_at: Option<Timestamp>,
    /// When it was committed.
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    /// Why it was last refused.
    pub last_error: Option<String>,
}

impl Ledger {
    /// Up to `limit` unacknowledged events, and at most 1000, in the order of `seq`.
    pub async fn outbox(
        &self,
        tenants: &Tenants,
        dead_only: bool,
        after_seq: Option<i64>,
        limit: usize,
    ) -> Result<Vec<OutboxItem>, Error> {
        let names = if let Tenants::Named(names) = tenants { Some(names) } else { None };
        let (after_seq, limit) = (after_seq.unwrap_or(0), limit.clamp(1, MAX_PAGE) as i32);
        let params = [
            param(&names, Type::TEXT_ARRAY),
            param(&dead_only, Type::BOOL),
            param(&after_seq, Type::INT8),
            param(&limit, Type::INT4),
        ];
        let rows = self.store.db.query("select * from @.list_events($1, $2, $3, $4)", &params).await?;
        let item = |row: &tokio_postgres::Row| {
            let due_at: Option<Timestamp> = row.get("due_at");
            OutboxItem {
                seq: row.get("seq"),
                id: row.get("id"),
                tenant: row.get("tenant"),
                kind: row.get("type"),
                subject: row.get("subject"),
                attempts: row.get::<_, i32>("attempts").unsigned_abs(),
                dead: due_at.is_none(),
                due_at,
                created_at: row.get("created_at"),
                last_error: row.get("last_error"),
            }
        };
        Ok(rows.iter().map(item).collect())
    }

    /// Makes events due now, with their attempts counted afresh: the one named, unless a consumer holds
    /// it, or else all the tenant's dead letters. Returns how many that was. It needs the operator role.
    pub async fn retry_events(&self, caller: &Caller, event_id: Option<&str>) -> Result<u64, Error> {
        caller.require(Role::Operator)?;
        let which = match event_id {
            Some(id) if id.contains('\0') => return Ok(0),
            Some(_) => "id = $3 and (lease is null or due_at <= now())",
            None => "due_at is null",
        };
        let sql = format!(
            "with retried as (
                 update @.outbox set due_at = now(), lease = null, attempts = 0
                 where ctid = any (array(select ctid from @.outbox where tenant = $1 and seq > $2 and {which}
                                         order by seq limit 5000 for no key update skip locked))
                 returning seq)
             select count(*), max(seq), @.commit_synchronously() from retried"
        );
        let (mut retried, mut after) = (0, 0_i64);
        loop {
            let params =
                [param(&caller.tenant, Type::TEXT), param(&after, Type::INT8), param(&event_id, Type::TEXT)];
            let rows = self.store.db.query(&sql, &params).await?;
            let Some(last) = rows[0].get(1) else { break };
            (retried, after) = (retried + rows[0].get::<_, i64>(0).unsigned_abs(), last);
            self.store.notifier.notify(Topic::Events);
        }
        tracing::info!(
            tenant = caller.tenant,
            principal = caller.principal,
            events = retried,
            "events retried"
        );
        Ok(retried)
    }
}
