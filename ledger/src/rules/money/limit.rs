//! Limits: which apply to a write, and whether it is admitted, refused or must wait for approval.

use std::fmt;

use jiff::{Timestamp, ToSpan, tz::TimeZone};
use rust_decimal::Decimal;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{Currency, Money};

/// The share of a limit at which its warning goes out.
const WARN_AT: Decimal = Decimal::from_parts(8, 0, 0, false, 1);

/// Account names are indexed, and a caller chooses them.
const MAX_ACCOUNT_CHARS: usize = 255;

/// A ceiling on what one tenant's writes may commit, in one currency. Every limit that matches a write applies.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limit {
    /// Only the writes that this principal stages.
    pub principal: Option<String>,
    /// Only the writes to this seller.
    pub seller: Option<String>,
    /// Only the writes for this account id.
    pub account: Option<String>,
    /// Of its amounts. Nothing is converted.
    pub currency: Currency,
    /// The most that may be committed in a calendar day.
    pub per_day: Option<Decimal>,
    /// The most that may be committed in a calendar month.
    pub per_month: Option<Decimal>,
    /// A write that commits more than this waits for an operator's approval.
    pub approve_above: Option<Decimal>,
    /// Where its days and months begin.
    pub timezone: TimeZone,
}

impl Limit {
    /// A limit on the whole tenant, in UTC, with no amounts yet.
    pub fn new(currency: Currency) -> Self {
        Self {
            principal: None,
            seller: None,
            account: None,
            currency,
            per_day: None,
            per_month: None,
            approve_above: None,
            timezone: TimeZone::UTC,
        }
    }

    /// Its day and its month that hold the moment `at`, each with its amount.
    pub fn caps(&self, tenant: &str, at: Timestamp) -> impl Iterator<Item = Cap> {
        let amounts = [(Period::Day, self.per_day), (Period::Month, self.per_month)];
        amounts.into_iter().filter_map(move |(period, amount)| {
            let amount = amount?;
            let (starts, ends) = period.around(at, &self.timezone);
            let window = Window {
                tenant: tenant.into(),
                principal: self.principal.clone(),
                seller: self.seller.clone(),
                account: self.account.as_deref().map(bounded),
                currency: self.currency,
                starts,
                ends,
            };
            Some(Cap { window, period, amount })
        })
    }

    /// Whether it applies to this principal's writes to this seller, for some account.
    pub fn reaches(&self, principal: &str, seller: &str) -> bool {
        self.principal.as_deref().is_none_or(|it| it == principal)
            && self.seller.as_deref().is_none_or(|it| it == seller)
    }
}

/// The length of time that a limit's amount is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    /// A calendar day.
    Day,
    /// A calendar month.
    Month,
}

impl Period {
    /// When the one that holds `at` begins, and when the next does.
    fn around(self, at: Timestamp, zone: &TimeZone) -> (Timestamp, Timestamp) {
        let today = zone.to_datetime(at).date();
        let (first, length) = match self {
            Self::Day => (today, 1.day()),
            Self::Month => (today.first_of_month(), 1.month()),
        };
        let start = |day: jiff::civil::Date| zone.to_timestamp(day.into()).unwrap_or(Timestamp::MAX);
        let bounds = [first, first.saturating_add(length), first.saturating_add(length * 2)].map(start);
        // Where clocks go back across midnight, yesterday's date is shown again after today has begun.
        if at < bounds[1] { (bounds[0], bounds[1]) } else { (bounds[1], bounds[2]) }
    }

    /// `day` or `month`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Month => "month",
        }
    }

    /// `daily` or `monthly`.
    pub fn adjective(self) -> &'static str {
        match self {
            Self::Day => "daily",
            Self::Month => "monthly",
        }
    }
}

/// Whose commitments a limit counts, and in which period.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Window {
    pub tenant: String,
    pub principal: Option<String>,
    pub seller: Option<String>,
    pub account: Option<String>,
    pub currency: Currency,
    pub starts: Timestamp,
    pub ends: Timestamp,
}

impl fmt::Display for Window {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "tenant {}", self.tenant)?;
        let parts = [("principal", &self.principal), ("seller", &self.seller), ("account", &self.account)];
        let mut named = parts.into_iter().filter_map(|(kind, name)| Some((kind, name.as_ref()?)));
        named.try_for_each(|(kind, name)| write!(formatter, ", {kind} {name}"))
    }
}

/// The most that one window may hold.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Cap {
    pub window: Window,
    pub period: Period,
    pub amount: Decimal,
}

/// What a window holds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Usage {
    /// The sum of its commitments.
    pub used: Decimal,
    /// The caps, by amount, whose warning has gone out.
    pub warned: Vec<Decimal>,
}

impl Cap {
    /// How much the window holds when the warning is due.
    pub fn warn_at(&self) -> Decimal {
        self.amount * WARN_AT
    }

    /// Refuses to add `amount` if that would pass the cap.
    pub fn check(&self, usage: &Usage, amount: Decimal) -> Result<(), Box<Exceeded>> {
        if usage.used.saturating_add(amount) <= self.amount {
            return Ok(());
        }
        let money = |amount| Money::new(amount, self.window.currency);
        Err(Box::new(Exceeded {
            limit: self.window.to_string(),
            period: self.period,
            amount: money(self.amount),
            used: money(usage.used),
            asked: money(amount),
            resets_at: self.window.ends,
        }))
    }

    /// Whether the write that adds `amount` is the one to give the warning.
    pub fn warns(&self, usage: &Usage, amount: Decimal) -> bool {
        usage.used.saturating_add(amount) >= self.warn_at() && !usage.warned.contains(&self.amount)
    }
}

/// The limit that a write would pass.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, ToSchema, thiserror::Error)]
#[error(
    "this write commits {asked}, which would pass the {} limit of {amount} for {limit}: {used} is used, \
     and it resets at {resets_at}. Nothing was sent; tell the person who sets the limits",
    period.adjective()
)]
#[non_exhaustive]
pub struct Exceeded {
    /// Whose limit it is, such as `tenant acme, seller daily-news`.
    pub limit: String,
    /// Whether it is the day's or the month's.
    pub period: Period,
    /// The limit.
    pub amount: Money,
    /// What its period holds already.
    pub used: Money,
    /// What the write would add.
    pub asked: Money,
    /// When the next period begins.
    #[schema(value_type = String, format = DateTime)]
    pub resets_at: Timestamp,
}

/// A write, as limits see it.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Ask<'a> {
    pub tenant: &'a str,
    pub principal: &'a str,
    pub seller: &'a str,
    /// The request's `account`.
    pub account: Option<&'a Value>,
    /// When it was staged.
    pub at: Timestamp,
    /// What it adds, unless that is unknown.
    pub adds: Option<Money>,
    /// The budget of the buy that it adds to.
    pub on_top_of: Decimal,
}

/// Why a write waits for an operator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Approval {
    /// It commits more than this amount, or takes its buy past a multiple of it.
    Above(Money),
    /// Its amount or its currency is not known.
    UnknownAmount,
    /// No limit that covers it is in its currency.
    OtherCurrency(Currency),
    /// A limit is for an account id, and it names its account in another way.
    UnknownAccount,
}

impl fmt::Display for Approval {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Above(amount) => {
                write!(formatter, "it takes a buy past the approval threshold of {amount}")
            }
            Self::UnknownAmount => {
                formatter.write_str("its amount or currency is unknown, so no limit can count it")
            }
            Self::OtherCurrency(currency) => write!(formatter, "no limit that covers it is in {currency}"),
            Self::UnknownAccount => {
                formatter.write_str("it has no account id for an account's limit to count")
            }
        }
    }
}

/// What the limits require of a write.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Admission {
    /// The caps that it must fit under: the lowest of each window.
    pub caps: Vec<Cap>,
    /// Why it must wait for an operator, if it must.
    pub approval: Option<Approval>,
}

/// Applies its tenant's limits to a write that may cost something.
pub fn admit(ask: &Ask<'_>, limits: &[Limit]) -> Admission {
    let id = ask.account.and_then(|account| account["account_id"].as_str());
    let reaching = || limits.iter().filter(|limit| limit.reaches(ask.principal, ask.seller));
    let covering = || reaching().filter(|limit| limit.account.is_none() || limit.account.as_deref() == id);
    let counting = || covering().filter(|limit| ask.adds.is_some_and(|adds| adds.currency == limit.currency));

    let mut caps: Vec<Cap> = Vec::new();
    for cap in counting().flat_map(|limit| limit.caps(ask.tenant, ask.at)) {
        match caps.iter_mut().find(|other| other.window == cap.window) {
            Some(other) => other.amount = other.amount.min(cap.amount),
            None => caps.push(cap),
        }
    }
    let threshold = counting().filter_map(|limit| limit.approve_above).min();
    let approval = match (ask.adds, threshold) {
        (Some(adds), Some(above)) if adds.amount.saturating_add(last_step(ask.on_top_of, above)) > above => {
            Some(Approval::Above(Money::new(above, adds.currency)))
        }
        _ if id.is_none() && reaching().any(|limit| limit.account.is_some()) => {
            Some(Approval::UnknownAccount)
        }
        _ if covering().next().is_none() || counting().next().is_some() => None,
        (Some(adds), _) => Some(Approval::OtherCurrency(adds.currency)),
        (None, _) => Some(Approval::UnknownAmount),
    };
    Admission { caps, approval }
}

/// How far a budget is past the last multiple of `step` below it. A buy that grows in small
/// increases is approved at each multiple, so splitting it evades nothing.
fn last_step(budget: Decimal, step: Decimal) -> Decimal {
    match budget.checked_rem(step) {
        Some(rest) if !rest.is_zero() => rest,
        _ => step.min(budget),
    }
}

/// The name that totals are kept under: the account's id, or else its brand's domain, or else nothing.
pub fn account_name(account: Option<&Value>) -> String {
    let name = account.and_then(|it| it["account_id"].as_str().or(it["brand"]["domain"].as_str()));
    bounded(name.unwrap_or_default())
}

fn bounded(name: &str) -> String {
    name.chars()
        .take(MAX_ACCOUNT_CHARS)
        .map(|c| if c == '\0' { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}
