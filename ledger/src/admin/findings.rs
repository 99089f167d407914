//! What reconciling is asked for, and what it tells.

use rust_decimal::Decimal;
use serde::Serialize;
use serde_json::Value;

use crate::{Currency, media_buys::optional_number, store::media_buys::BuyRow};

/// What to reconcile.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Reconcile {
    /// The seller's id.
    pub seller: String,
    /// What to take into the ledger.
    pub adopt: Adoption,
    /// Whether the tenant is the only one at a seller's entry that is for several. Otherwise a buy
    /// there is adopted only if its marker names the tenant.
    pub is_sole_tenant: bool,
}

/// What reconciling takes into the ledger.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Adoption {
    /// Nothing: it only compares.
    Nothing,
    /// Unknown buys that carry the ledger's marker.
    Marked,
    /// Every unknown buy, and the seller's budget where it differs.
    All,
}

impl Reconcile {
    /// Compares, and changes nothing.
    pub fn new(seller: impl Into<String>) -> Self {
        Self { seller: seller.into(), adopt: Adoption::Nothing, is_sole_tenant: false }
    }
}

/// One thing that reconciling has found.
#[derive(Debug, Clone)]
pub enum Reconciled {
    /// This many more of the seller's buys have been compared.
    Compared(usize),
    /// The seller has a buy that the ledger does not know.
    Unknown(Difference),
    /// The ledger has a buy that the seller does not show.
    Missing(Difference),
    /// The seller shows another budget than the ledger's writes set.
    Differing(Difference),
    /// An unknown buy, or the seller's budget, is now in the ledger.
    Adopted(Difference),
    /// An account could not be read to its end, so it may not agree.
    Unread(UnreadAccount),
}

/// A media buy on which the two books disagree.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The tenant whose books were compared.
    pub tenant: String,
    /// The seller's id.
    pub seller: String,
    /// The seller's id for the buy.
    pub media_buy_id: String,
    /// The AdCP account reference, if it is known.
    pub account: Option<Value>,
    /// Its AdCP status.
    pub status: Option<String>,
    /// The operation that owns it, or that its marker names.
    pub operation_id: Option<String>,
    /// That operation's natural key.
    pub natural_key: Option<String>,
    /// The total budget in the ledger.
    #[serde(with = "optional_number")]
    pub ledger_budget: Option<Decimal>,
    /// The total budget at the seller.
    #[serde(with = "optional_number")]
    pub seller_budget: Option<Decimal>,
    /// Of the budgets.
    pub currency: Option<Currency>,
    /// Why it was not adopted, or what else a person should know.
    pub note: Option<String>,
}

/// An account that could not be read.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct UnreadAccount {
    /// The tenant whose books were compared.
    pub tenant: String,
    /// The seller's id.
    pub seller: String,
    /// The AdCP account reference. Null is the list that names no account.
    pub account: Option<Value>,
    /// What went wrong.
    pub error: String,
}

impl Difference {
    pub(super) fn of_row(row: &BuyRow) -> Self {
        let (binding, facts) = (&row.binding, row.facts());
        Self {
            tenant: binding.tenant.clone(),
            seller: binding.seller.clone(),
            media_buy_id: row.media_buy_id.to_string(),
            account: binding.account().cloned(),
            status: facts.status,
            operation_id: Some(binding.id.to_string()),
            natural_key: Some(binding.natural_key.to_string()),
            ledger_budget: row.watch.ordered_after(&row.changes),
            seller_budget: None,
            currency: facts.budget.currency,
            note: None,
        }
    }
}
