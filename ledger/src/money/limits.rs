//! Each limit, with what is used and what is left.

use std::collections::BTreeSet;

use jiff::Timestamp;
use rust_decimal::Decimal;
use serde::Serialize;
use utoipa::ToSchema;

use super::Finances;
use crate::{
    Currency, Error, Period, Tenants,
    rules::money::{number, optional_number},
};

/// One tenant's limit, as it stands now.
#[derive(Debug, Clone, Serialize, ToSchema)]
#[non_exhaustive]
pub struct LimitUsage {
    /// Whose writes it counts.
    pub tenant: String,
    /// The principal that it is narrowed to.
    pub principal: Option<String>,
    /// The seller that it is narrowed to.
    pub seller: Option<String>,
    /// The account id that it is narrowed to.
    pub account: Option<String>,
    /// Of every amount here.
    #[schema(value_type = String)]
    pub currency: Currency,
    /// Where its days and months begin.
    pub timezone: String,
    /// Today's, if it has a daily amount.
    pub per_day: Option<Allowance>,
    /// This month's, if it has a monthly amount.
    pub per_month: Option<Allowance>,
    /// A write that commits more than this waits for approval.
    #[serde(serialize_with = "optional_number")]
    #[schema(value_type = Option<f64>)]
    pub approve_above: Option<Decimal>,
}

/// A limit's amount for the current day or month.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Allowance {
    /// The most that may be committed.
    #[serde(with = "number")]
    #[schema(value_type = f64)]
    pub limit: Decimal,
    /// What is committed. Adopted writes, second buys and a seller that confirms more can take it past the limit.
    #[serde(with = "number")]
    #[schema(value_type = f64)]
    pub used: Decimal,
    /// What may still be committed.
    #[serde(with = "number")]
    #[schema(value_type = f64)]
    pub left: Decimal,
    /// When the next period begins.
    #[schema(value_type = String, format = DateTime)]
    pub resets_at: Timestamp,
}

impl Finances<'_> {
    /// The limits of these tenants. Of [`Tenants::All`], those that the authorizer names or that have totals.
    pub async fn limits(self, tenants: &Tenants) -> Result<Vec<LimitUsage>, Error> {
        let (store, authorizer) = (&self.0.store, &self.0.gate.authorizer);
        let tenants: BTreeSet<_> = match tenants {
            Tenants::Named(names) => names.iter().cloned().collect(),
            Tenants::All => {
                store.tenants_with_totals().await?.into_iter().chain(authorizer.limited_tenants()).collect()
            }
        };
        let (now, mut items, mut caps) = (store.db.now().await?, Vec::new(), Vec::new());
        for tenant in tenants {
            for limit in authorizer.limits(&tenant).await? {
                caps.extend(limit.caps(&tenant, now).map(|cap| (items.len(), cap)));
                let timezone = limit.timezone.iana_name().map(Into::into);
                items.push(LimitUsage {
                    tenant: tenant.clone(),
                    principal: limit.principal,
                    seller: limit.seller,
                    account: limit.account,
                    currency: limit.currency,
                    timezone: timezone.unwrap_or_else(|| limit.timezone.to_offset(now).to_string()),
                    per_day: None,
                    per_month: None,
                    approve_above: limit.approve_above,
                });
            }
        }
        let usages = store.limit_usage(None, caps.iter().map(|(_, cap)| &cap.window).collect()).await?;
        for ((index, cap), usage) in caps.iter().zip(usages) {
            let left = (cap.amount - usage.used).max(Decimal::ZERO);
            let allowance =
                Allowance { limit: cap.amount, used: usage.used, left, resets_at: cap.window.ends };
            match cap.period {
                Period::Day => items[*index].per_day = Some(allowance),
                Period::Month => items[*index].per_month = Some(allowance),
            }
        }
        Ok(items)
    }
}
