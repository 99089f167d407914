//! What was committed and spent in a period.

use jiff::{RoundMode, Timestamp, TimestampRound, Unit, tz::TimeZone};
use rust_decimal::Decimal;
use serde::Serialize;
use utoipa::ToSchema;

use super::Finances;
use crate::{Currency, Error, Tenants, rules::money::number, store::Total};

/// What was committed and spent from `from` until just before `to`.
#[derive(Debug, Clone, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Report {
    /// The start that was asked for, rounded down to a quarter of an hour.
    #[schema(value_type = String, format = DateTime)]
    pub from: Timestamp,
    /// The end that was asked for, rounded up to a quarter of an hour.
    #[schema(value_type = String, format = DateTime)]
    pub to: Timestamp,
    /// By tenant, seller, account and currency, in that order.
    pub items: Vec<ReportItem>,
}

/// One tenant's totals with one seller, for one account, in one currency.
#[derive(Debug, Clone, Serialize, ToSchema)]
#[non_exhaustive]
pub struct ReportItem {
    /// Whose they are.
    pub tenant: String,
    /// The seller's id.
    pub seller: String,
    /// The account's id or, if the writes name it by its brand, the brand's domain.
    pub account: Option<String>,
    /// Of the three amounts.
    #[schema(value_type = String)]
    pub currency: Currency,
    /// What the writes staged in the period hold, open ones included.
    #[serde(with = "number")]
    #[schema(value_type = f64)]
    pub committed: Decimal,
    /// The part of `committed` that is not settled yet.
    #[serde(with = "number")]
    #[schema(value_type = f64)]
    pub open: Decimal,
    /// How much the spend that sellers report grew in the period. It is no invoice.
    #[serde(with = "number")]
    #[schema(value_type = f64)]
    pub spent: Decimal,
}

impl Finances<'_> {
    /// The totals of these tenants. The period begins with this month in UTC and ends now, unless it is given.
    pub async fn report(
        self,
        tenants: &Tenants,
        from: Option<Timestamp>,
        to: Option<Timestamp>,
    ) -> Result<Report, Error> {
        let now = self.0.store.db.now().await?;
        let this_month =
            TimeZone::UTC.to_timestamp(TimeZone::UTC.to_datetime(now).date().first_of_month().into());
        let from = from.unwrap_or(this_month.unwrap_or(now));
        let to = to.unwrap_or(now.max(from));
        if to < from {
            return Err(Error::invalid("/to", format!("must not be before `from`, which is {from}")));
        }
        let (from, to) = (on_quarter(from, RoundMode::Floor), on_quarter(to, RoundMode::Ceil));
        let item = |Total { tenant, seller, account, currency, committed, open, spent }| {
            let account = Some(account).filter(|name| !name.is_empty());
            ReportItem { tenant, seller, account, currency, committed, open, spent }
        };
        Ok(Report {
            from,
            to,
            items: self.0.store.totals(tenants, from, to).await?.into_iter().map(item).collect(),
        })
    }
}

/// Totals are kept by the quarter of an hour, and none is from before 1970.
fn on_quarter(time: Timestamp, mode: RoundMode) -> Timestamp {
    let quarter = TimestampRound::new().smallest(Unit::Minute).increment(15).mode(mode);
    time.max(Timestamp::UNIX_EPOCH).round(quarter).unwrap_or(time)
}
