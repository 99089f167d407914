//! The outbox as an operator sees it: what waits, what is dead, and trying again.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Events;
use crate::{
    Caller, Error, Role, Tenants, queries::list::tenant_names, rules::ids::is_plain_text,
    store::outbox::Listed,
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
    /// The stream that it waits in.
    pub stream: String,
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

/// Which unacknowledged events to list.
#[derive(Debug, Clone, Default)]
pub struct OutboxFilter {
    /// Only dead letters, or only the others.
    pub dead: Option<bool>,
    /// Only in this stream.
    pub stream: Option<String>,
    /// Only after this [`OutboxItem::seq`].
    pub after_seq: Option<i64>,
}

impl Events<'_> {
    /// Up to `limit` unacknowledged events, and at most 1000, in the order of `seq`.
    pub async fn list(
        self,
        tenants: &Tenants,
        filter: &OutboxFilter,
        limit: usize,
    ) -> Result<Vec<OutboxItem>, Error> {
        let (names, stream) = (tenant_names(tenants), filter.stream.as_deref());
        if !stream.is_none_or(is_plain_text) {
            return Ok(Vec::new());
        }
        let (after_seq, limit) = (filter.after_seq.unwrap_or(0), limit.clamp(1, MAX_PAGE) as i32);
        let rows =
            self.ledger.store.list_events(names.as_deref(), stream, filter.dead, after_seq, limit).await?;
        let item = |Listed { seq, id, queue, kind, subject, attempts, due_at, created_at, last_error }| {
            let (tenant, stream, dead) = (queue.tenant, queue.stream, due_at.is_none());
            OutboxItem {
                seq,
                id,
                tenant,
                stream,
                kind,
                subject,
                attempts,
                dead,
                due_at,
                created_at,
                last_error,
            }
        };
        Ok(rows.into_iter().map(item).collect())
    }

    /// Makes events due now, with their attempts counted afresh: the one named, unless a consumer holds
    /// it, or else all the tenant's dead letters. With no `stream` it does so in every stream. Returns how
    /// many that was. It needs the operator role.
    pub async fn retry(
        self,
        caller: &Caller,
        stream: Option<&str>,
        event_id: Option<&str>,
    ) -> Result<u64, Error> {
        caller.require(Role::Operator)?;
        if !stream.into_iter().chain(event_id).all(is_plain_text) {
            return Ok(0);
        }
        let events = self.ledger.store.retry_events(&caller.tenant, stream, event_id).await?;
        tracing::info!(tenant = caller.tenant, principal = caller.principal, events, "events retried");
        Ok(events)
    }
}
