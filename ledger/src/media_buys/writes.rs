//! The writes that made a media buy what it is.

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::{Caller, Error, Filter, Ledger, MediaBuy, OperationView, Reason, State, Tenants};

/// The most changes that a record shows. The list of operations has them all.
const MAX_CHANGES: usize = 200;
/// The members of a request that say where it goes, and not what it asks for.
#[rustfmt::skip]
const ADDRESSING: [&str; 9] = [
    "account", "media_buy_id", "revision", "idempotency_key", "context", "governance_context",
    "push_notification_config", "adcp_version", "adcp_major_version",
];

/// One operation that bought or changes a media buy.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MediaBuyWrite {
    /// The operation's id.
    pub id: String,
    /// The AdCP tool.
    pub tool: String,
    /// What a change asks for, in a few words. It is null for the purchase, and once the request is pruned.
    pub summary: Option<String>,
    /// The principal that staged it.
    pub principal: String,
    /// Where it stands.
    #[schema(value_type = State)]
    pub state: String,
    /// Why it has not settled.
    pub reason_code: Option<Reason>,
    /// When it was staged.
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    /// When it settled.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub settled_at: Option<Timestamp>,
}

impl Ledger {
    /// Fills in the purchase and the latest changes, in the order in which they were staged.
    pub(super) async fn add_writes(&self, caller: &Caller, buy: &mut MediaBuy) -> Result<(), Error> {
        let filter = Filter {
            seller: Some(buy.seller.clone()),
            media_buy_id: Some(buy.media_buy_id.clone()),
            limit: Some(MAX_CHANGES + 1),
            ..Filter::default()
        };
        let page = self.queries().list(&Tenants::one(&caller.tenant), &filter).await?;
        let changes = page.items.into_iter().rev().map(|it| it.id).filter(|id| *id != buy.operation_id);
        let ids: Vec<_> = [buy.operation_id.clone()].into_iter().chain(changes).collect();
        let owner = &buy.operation_id;
        // A request can be megabytes, so only a few are in hand at once.
        let writes = stream::iter(ids).map(|id| async move {
            self.get(caller, &id).await.map(|operation| MediaBuyWrite::of(operation, id != *owner))
        });
        buy.writes = writes.buffered(8).try_collect().await?;
        buy.has_earlier_writes = page.next_cursor.is_some();
        Ok(())
    }
}

impl MediaBuyWrite {
    fn of(operation: OperationView, is_change: bool) -> Self {
        let OperationView {
            id, tool, principal, state, reason_code, created_at, settled_at, request, ..
        } = operation;
        let summary = request.filter(|_| is_change).as_ref().map(summary);
        Self { id, tool, summary, principal, state, reason_code, created_at, settled_at }
    }
}

fn summary(request: &Value) -> String {
    let members = request.as_object().into_iter().flatten();
    let asked = members.filter(|(name, _)| !ADDRESSING.contains(&name.as_str()));
    let words = asked.take(8).map(|(name, value)| match (name.as_str(), value) {
        ("paused", Value::Bool(true)) => "pause".into(),
        ("paused", Value::Bool(false)) => "resume".into(),
        ("canceled", Value::Bool(true)) => "cancel".into(),
        ("total_budget", budget) => format!("total_budget {}", budget.get("amount").unwrap_or(budget)),
        ("start_time" | "end_time", Value::String(time)) => format!("{name} {time:.40}"),
        (_, Value::Number(number)) => format!("{name:.40} {number}"),
        _ => format!("{name:.40}"),
    });
    words.collect::<Vec<String>>().join(", ")
}
