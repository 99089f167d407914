//! Media buys. A completed purchase says that a media buy exists, not that it ran, so each
//! is followed until it has ended and its totals are final.

pub(crate) mod asking;
mod checking;
mod known;
mod writes;

use jiff::Timestamp;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use uuid::Uuid;

pub use self::{checking::WatchBatch, writes::MediaBuyWrite};
use crate::{
    Caller, Error, Ledger, Tenants, Totals,
    rules::{ids::OperationKey, media_buy::Facts, money::number},
    store::media_buys::BuyRow,
};

const MAX_PAGE: usize = 1000;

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
    /// `ok`, or `impaired` while something that it depends on is offline.
    pub health: Option<String>,
    /// The seller's latest revision of it.
    pub revision: Option<u64>,
    /// Its total budget as the seller last confirmed it, in `currency`.
    #[serde(default, with = "optional_number")]
    #[schema(value_type = Option<f64>)]
    pub budget: Option<Decimal>,
    /// The budgets of its packages, where they are known.
    #[serde(default)]
    pub packages: Vec<PackageBudget>,
    /// When its flight starts.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub start_time: Option<Timestamp>,
    /// When its flight ends.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub end_time: Option<Timestamp>,
    /// Its spend so far, in `currency`.
    pub spend: Option<f64>,
    /// Its impressions so far.
    pub impressions: Option<u64>,
    /// How far `spend` and `impressions` can be relied on. It is null if the seller has not reported them.
    pub totals: Option<Totals>,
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
    /// Its purchase and its latest changes, in the order staged. Only when one media buy is fetched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub writes: Vec<MediaBuyWrite>,
    /// Whether it has had more changes than `writes` shows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_earlier_writes: bool,
}

/// One package of a media buy.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct PackageBudget {
    /// The seller's id for it.
    pub package_id: String,
    /// In the buy's currency.
    #[serde(with = "number")]
    #[schema(value_type = f64)]
    pub budget: Decimal,
}

pub(crate) mod optional_number {
    use serde::{Deserializer, Serializer};

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Number(#[serde(with = "number")] Decimal);

    pub(crate) fn serialize<S: Serializer>(
        amount: &Option<Decimal>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        amount.map(Number).serialize(serializer)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Decimal>, D::Error> {
        Ok(Option::<Number>::deserialize(deserializer)?.map(|number| number.0))
    }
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
    fn of(row: &BuyRow) -> Self {
        Self::with_facts(row, row.facts())
    }

    fn with_facts(row: &BuyRow, facts: Facts) -> Self {
        let (binding, watch) = (&row.binding, &row.watch);
        let package = |(package_id, budget)| PackageBudget { package_id, budget };
        Self {
            tenant: binding.tenant.clone(),
            seller: binding.seller.clone(),
            media_buy_id: row.media_buy_id.to_string(),
            operation_id: binding.id.to_string(),
            account: binding.account().cloned(),
            status: facts.status,
            health: facts.health,
            revision: facts.revision,
            budget: facts.budget.total,
            packages: facts.budget.packages.into_iter().map(package).collect(),
            start_time: facts.start_time,
            end_time: facts.end_time,
            spend: watch.spend,
            impressions: watch.impressions,
            // An earlier release stored totals without saying what they cover.
            totals: watch.totals.or(watch.spend.map(|_| Totals::Partial)),
            currency: facts.budget.currency.map(Into::into),
            ended: row.due_at.is_none(),
            checked_at: row.checked_at,
            next_due_at: row.due_at,
            last_error: watch.last_error.clone(),
            writes: Vec::new(),
            has_earlier_writes: false,
        }
    }
}

/// Where a page of media buys starts: after this owner's buy of this id.
fn read_cursor(cursor: &str) -> Option<(OperationKey, String)> {
    let (owner, id) = cursor.split_at_checked(32)?;
    let id = String::from_utf8(hex::decode(id).ok()?).ok().filter(|id| !id.contains('\0'))?;
    Some((OperationKey(Uuid::try_parse(owner).ok()?), id))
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
        let first = (OperationKey(Uuid::max()), String::new());
        let before = cursor.map_or(Some(first), read_cursor);
        let (owner, id) =
            before.ok_or_else(|| Error::invalid("/cursor", "is not a next_cursor of this list"))?;
        if [seller, status].iter().flatten().any(|filter| filter.contains('\0')) {
            return Ok(MediaBuyPage { items: Vec::new(), next_cursor: None });
        }
        let names = if let Tenants::Named(names) = tenants { Some(&names[..]) } else { None };
        let limit = limit.clamp(1, MAX_PAGE);
        let rows = self.store.list_media_buys(names, (seller, status), (owner, &id), limit + 1).await?;
        let cursor = |last: &BuyRow| format!("{}{}", last.owner.0.simple(), hex::encode(&*last.media_buy_id));
        Ok(MediaBuyPage {
            items: rows.iter().take(limit).map(MediaBuy::of).collect(),
            next_cursor: (rows.len() > limit).then(|| cursor(&rows[limit - 1])),
        })
    }

    /// One of the caller's tenant's media buys, with its writes.
    pub async fn media_buy(&self, caller: &Caller, seller: &str, id: &str) -> Result<MediaBuy, Error> {
        let rows = self.store.media_buy(seller, id).await?;
        let row = rows.iter().find(|row| row.binding.tenant == caller.tenant).ok_or(Error::NotFound)?;
        let mut buy = MediaBuy::of(row);
        self.add_writes(caller, &mut buy).await?;
        Ok(buy)
    }
}
