//! Delivery watches. A completed purchase says that a media buy exists, not that it ran, so each
//! is followed until it has ended and its totals are final.

mod asking;
mod checking;
mod progress;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_postgres::{Row, types::Type};
use utoipa::ToSchema;
use uuid::Uuid;

pub use self::checking::WatchBatch;
use self::progress::Progress;
use crate::{Caller, Error, Ledger, Tenants, rules::binding::Binding, store::param, store::snapshot::parse};

const MAX_PAGE: usize = 1000;
const COLUMNS: &str = "w.*, (select o.binding from @.operations o where o.key = w.operation)";

/// A media buy that the ledger bought, as its seller last showed it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MediaBuy {
    /// Whose it is.
    pub tenant: String,
    /// The seller's id.
    pub seller: String,
    /// The seller's id for it.
    pub media_buy_id: String,
    /// The operation that bought it.
    pub operation_id: String,
    /// That operation's AdCP account reference.
    #[schema(value_type = Option<Object>)]
    pub account: Option<Value>,
    /// Its AdCP status, once the seller has given one.
    pub status: Option<String>,
    /// Its spend so far, in `currency`.
    pub spend: Option<f64>,
    /// Its impressions so far.
    pub impressions: Option<u64>,
    /// An ISO 4217 code.
    pub currency: Option<String>,
    /// Whether the watch is over, so that nothing here will change again.
    pub ended: bool,
    /// When the seller last showed it.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub checked_at: Option<Timestamp>,
    /// When the seller is next asked.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub next_due_at: Option<Timestamp>,
    /// Why the last check learned less than it asked for.
    pub last_error: Option<String>,
}

/// Some media buys, newest purchase first.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct MediaBuyPage {
    /// This page.
    pub items: Vec<MediaBuy>,
    /// Fetches the next page, if there is one.
    pub next_cursor: Option<String>,
}

impl MediaBuy {
    fn new(
        binding: &Binding,
        media_buy_id: String,
        progress: Progress,
        next_due_at: Option<Timestamp>,
    ) -> Self {
        Self {
            tenant: binding.tenant.clone(),
            seller: binding.seller.clone(),
            media_buy_id,
            operation_id: binding.id.clone(),
            account: binding.account().cloned(),
            status: progress.status,
            spend: progress.spend,
            impressions: progress.impressions,
            currency: progress.currency,
            ended: next_due_at.is_none(),
            checked_at: progress.checked_at,
            next_due_at,
            last_error: progress.last_error,
        }
    }

    fn read(row: &Row) -> Result<Self, Error> {
        let binding = parse(row.get::<_, &str>("binding").as_bytes())?;
        Ok(Self::new(&binding, row.get("media_buy_id"), Progress::read(row), row.get("due_at")))
    }
}

impl Ledger {
    /// Up to `limit` watched media buys, and at most 1000, newest purchase first.
    pub async fn media_buys(
        &self,
        tenants: &Tenants,
        seller: Option<&str>,
        status: Option<&str>,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<MediaBuyPage, Error> {
        let before = cursor.map_or(Ok(Uuid::max()), Uuid::try_parse);
        let before = before.map_err(|_| Error::invalid("/cursor", "is not a next_cursor of this list"))?;
        if [seller, status].iter().flatten().any(|filter| filter.contains('\0')) {
            return Ok(MediaBuyPage { items: Vec::new(), next_cursor: None });
        }
        let names = if let Tenants::Named(names) = tenants { Some(names) } else { None };
        let limit = limit.clamp(1, MAX_PAGE);
        let one_more = limit as i32 + 1;
        let params = [
            param(&names, Type::TEXT_ARRAY),
            param(&seller, Type::TEXT),
            param(&status, Type::TEXT),
            param(&before, Type::UUID),
            param(&one_more, Type::INT4),
        ];
        let sql = format!("select {COLUMNS} from @.list_watches($1, $2, $3, $4, $5) w");
        let rows = self.store.db.query(&sql, &params).await?;
        Ok(MediaBuyPage {
            items: rows.iter().take(limit).map(MediaBuy::read).collect::<Result<_, _>>()?,
            next_cursor: (rows.len() > limit)
                .then(|| rows[limit - 1].get::<_, Uuid>("operation").simple().to_string()),
        })
    }

    /// One of the caller's tenant's media buys.
    pub async fn media_buy(&self, caller: &Caller, seller: &str, id: &str) -> Result<MediaBuy, Error> {
        let key = [id, &caller.tenant, seller];
        if key.iter().any(|part| part.contains('\0')) {
            return Err(Error::NotFound);
        }
        // Only the id may choose the index: statistics that have not seen this seller yet would favour a wider one.
        let sql = format!(
            "select {COLUMNS} from @.watches w where media_buy_id = $1 and (tenant, seller) is not distinct from ($2, $3)"
        );
        let rows = self.store.db.query(&sql, &key.each_ref().map(|part| param(part, Type::TEXT))).await?;
        MediaBuy::read(rows.first().ok_or(Error::NotFound)?)
    }
}
