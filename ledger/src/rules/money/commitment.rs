//! What one operation commits, from its request until the seller's last word.

use std::collections::BTreeMap;

use adcp_ledger_protocol::Tool;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Budget, Currency, Money,
    budget::{asked_currency, items, stated_total},
    decimal,
};
use crate::rules::machine::Intent;

/// What an operation adds to what its tenant owes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Commitment {
    /// What its request adds, unless that is unknown. It never falls.
    #[serde(skip_serializing_if = "Option::is_none")]
    asked: Option<Decimal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    currency: Option<Currency>,
    /// Whether an answer to a pause has made a known amount unknown.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_open_ended: bool,
    /// How a change to a budget stands to the buy, as that was last read.
    #[serde(skip_serializing_if = "Option::is_none")]
    rise: Option<Rise>,
    /// Whether it accepts a proposal as a change. Only its caller says that the proposal is no new purchase,
    /// so its whole total is asked for until the seller has confirmed the buy.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_amendment: bool,
    /// What the seller confirmed, if that is not what was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    confirmed: Option<Money>,
    /// What else the seller says that it booked, by media buy, with the amount if it gave one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    others: BTreeMap<String, Option<Decimal>>,
    /// Whether an approver has been asked. That is done once, since what is approved is the frozen request.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needed_approval: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Rise {
    /// The buy's confirmed total.
    from: Decimal,
    /// What the change adds, unless that is unknown.
    by: Option<Decimal>,
    /// The total that the seller should confirm once `by` is added, if that can be told.
    to: Option<Decimal>,
}

/// How far an operation has come, as money sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Not settled. It may have been executed.
    Open,
    /// Settled, and executed.
    Completed,
    /// Settled without effect.
    NoEffect,
}

impl Commitment {
    /// Of any request. `buy` is the budget of the buy that it changes, and `currency` the seller's configured one.
    pub fn of(
        tool: &Tool,
        intent: Intent,
        request: &Value,
        buy: &Budget,
        currency: Option<Currency>,
    ) -> Self {
        match intent {
            Intent::Purchase => Self::of_purchase(request, currency),
            Intent::Change { .. } | Intent::Stop { .. } => Self::of_change(request, buy, currency),
            Intent::Other => Self::of_other(tool, request, currency),
        }
    }

    /// Of a purchase.
    pub fn of_purchase(request: &Value, currency: Option<Currency>) -> Self {
        let budget = Budget::requested(request);
        Self { asked: budget.total, currency: budget.currency.or(currency), ..Self::default() }
    }

    /// Of a change to a buy with this confirmed budget, which is empty if the ledger does not know the buy.
    pub fn of_change(request: &Value, buy: &Budget, currency: Option<Currency>) -> Self {
        let currency = asked_currency(request).or(buy.currency).or(currency);
        // Figures in two currencies cannot be compared, so all of the new one counts.
        let is_comparable = buy.currency.is_none_or(|known| Some(known) == currency);
        let rise = Self::moves_budget(request).then(|| {
            if is_comparable { Rise::of(request, buy) } else { Rise::of(request, &Budget::default()) }
        });
        let is_amendment = request.get("proposal_id").is_some();
        let asked = match rise {
            _ if is_amendment => stated_total(request),
            Some(rise) => rise.by,
            None => Some(Decimal::ZERO),
        };
        Self { asked, currency, rise, is_amendment, ..Self::default() }
    }

    /// Of a write that is neither. One that AdCP says may cost something states no price.
    pub fn of_other(tool: &Tool, request: &Value, currency: Option<Currency>) -> Self {
        let is_free = match tool.name() {
            "activate_signal" => request["action"] == "deactivate",
            "build_creative" => request["mode"] == "estimate",
            "update_rights" => {
                let terms = ["end_date", "impression_cap", "pricing_option_id"];
                request["paused"] == true && terms.iter().all(|term| request.get(term).is_none())
            }
            _ => !tool.may_commit_money(),
        };
        Self { asked: is_free.then_some(Decimal::ZERO), currency, ..Self::default() }
    }

    /// Whether it is a change to a budget.
    pub fn depends_on_its_buy(&self) -> bool {
        self.rise.is_some()
    }

    fn moves_budget(request: &Value) -> bool {
        ["total_budget", "new_packages", "proposal_id"].iter().any(|member| request.get(member).is_some())
            || items(&request["packages"]).iter().any(|package| package.get("budget").is_some())
    }

    /// Whether its request adds nothing, so that no limit is concerned.
    pub fn is_free(&self) -> bool {
        self.asked.is_some_and(|asked| asked.is_zero())
    }

    /// What its request adds, unless the amount or the currency is unknown.
    pub fn asked(&self) -> Option<Money> {
        Some(Money::new(self.asked?, self.currency?))
    }

    /// What the seller confirmed, or until then what was asked.
    pub fn figure(&self) -> Option<Money> {
        self.confirmed.or(self.asked())
    }

    /// The buy's budget that a change adds to. For a purchase it is zero.
    pub fn on_top_of(&self) -> Decimal {
        self.proven_rise().map_or(Decimal::ZERO, |rise| rise.from)
    }

    fn proven_rise(&self) -> Option<Rise> {
        self.rise.filter(|_| !self.is_amendment)
    }

    /// What it adds as its buy stood when last read, unless that is unknown.
    pub fn adds(&self) -> Option<Money> {
        let amount = self.proven_rise().map_or(self.asked, |rise| rise.by).filter(|_| !self.is_open_ended);
        Some(Money::new(amount?, self.currency?))
    }

    /// Takes in a new estimate of the same write: its buy has changed, or an answer has replaced part of its request.
    /// A lower or an unknown figure frees nothing.
    pub fn revise(&mut self, newer: &Self) {
        if newer.asked > self.asked || (newer.currency != self.currency && newer.asked > Some(Decimal::ZERO))
        {
            (self.asked, self.currency) = (newer.asked, newer.currency);
        }
        (self.rise, self.is_open_ended) = (newer.rise, self.asked.is_some() && newer.asked.is_none());
    }

    /// Whether the limits must be asked about it, given the `earlier` estimate that they were asked about.
    pub fn must_be_admitted(&self, earlier: Option<&Self>, follows_an_answer: bool) -> bool {
        let Some(earlier) = earlier else { return !self.is_free() };
        match self.adds() {
            Some(adds) if adds.amount.is_zero() => false,
            Some(_) => !self.rise_over(Some(earlier)).is_zero() || self.on_top_of() != earlier.on_top_of(),
            None => follows_an_answer && (self.is_open_ended || !self.is_free()),
        }
    }

    /// How much more it must reserve than the `earlier` estimate did.
    pub fn rise_over(&self, earlier: Option<&Self>) -> Decimal {
        let reserved = earlier.filter(|it| it.currency == self.currency).and_then(|it| it.asked);
        self.asked.unwrap_or_default() - reserved.unwrap_or_default()
    }

    /// Replaces our figure with the seller's, which `shown` gives for the whole buy.
    pub fn confirm(&mut self, shown: &Budget) {
        let amount = match self.rise {
            Some(Rise { by, to, .. }) => match shown.total.zip(to) {
                Some((total, to)) => Some((by.unwrap_or_default() + total - to).max(Decimal::ZERO)),
                None => by.or(self.asked),
            },
            None => shown.total.or(self.asked),
        };
        let confirmed =
            amount.zip(shown.currency.or(self.currency)).map(|(amount, it)| Money::new(amount, it));
        self.confirmed = confirmed.filter(|confirmed| Some(*confirmed) != self.asked());
    }

    /// Takes in other terms that the seller gives for the same buy. Only a higher figure counts.
    pub fn contest(&mut self, shown: &Budget) {
        let mut rival = self.clone();
        rival.confirm(shown);
        if rival.figure().map(|it| it.amount) > self.figure().map(|it| it.amount) {
            *self = rival;
        }
    }

    /// What was asked and what the seller confirmed, if that is more or is in another currency.
    pub fn excess(&self) -> Option<(Money, Money)> {
        let exceeds = |(asked, confirmed): &(Money, Money)| {
            confirmed.amount > asked.amount || confirmed.currency != asked.currency
        };
        self.asked().zip(self.confirmed).filter(exceeds)
    }

    /// The same as a sentence.
    pub fn describe_excess(&self) -> Option<String> {
        let (asked, confirmed) = self.excess()?;
        Some(format!("The seller confirmed {confirmed} where {asked} was asked. All of it is counted."))
    }

    /// Counts these buys beside the operation's own outcome, each with what has just been heard of it.
    pub fn count_others(&mut self, buys: Vec<(String, Option<Budget>)>) {
        let known = std::mem::take(&mut self.others);
        for (buy, shown) in buys {
            let shown = shown.unwrap_or_default();
            self.currency = self.currency.or(shown.currency);
            // Nothing is converted, so one in another currency counts as much as the operation's own.
            let currency = self.confirmed.map(|it| it.currency).or(self.currency);
            let is_comparable = shown.currency.is_none() || shown.currency == currency;
            let amount = shown.total.filter(|total| is_comparable && !total.is_zero());
            let earlier = known.get(&buy).copied().flatten();
            self.others.insert(buy, amount.max(earlier));
        }
    }

    /// What counts against the limits and in the report, unless that is nothing.
    pub fn counted(&self, standing: Standing) -> Option<Money> {
        let figure = self.figure().map(|it| it.amount).unwrap_or_default();
        let own = if standing == Standing::NoEffect { Decimal::ZERO } else { figure };
        let total = self.others.values().fold(own, |sum, other| sum.saturating_add(other.unwrap_or(figure)));
        let currency = self.confirmed.map(|it| it.currency).or(self.currency)?;
        (!total.is_zero()).then(|| Money::new(total, currency))
    }
}

impl Rise {
    fn of(request: &Value, buy: &Budget) -> Self {
        // Of a package that is named twice, a seller may take either figure.
        let mut asked = BTreeMap::new();
        let mut canceled = Decimal::ZERO;
        for package in items(&request["packages"]) {
            let id = package["package_id"].as_str().unwrap_or_default();
            // A canceled package may have been spent, so its budget pays for nothing else.
            let floor = buy.packages.get(id).copied().filter(|_| package["canceled"] == true);
            canceled = canceled.saturating_add(floor.unwrap_or_default());
            if let Some(budget) = decimal(&package["budget"]).max(floor) {
                asked.entry(id).and_modify(|other| *other = budget.max(*other)).or_insert(budget);
            }
        }
        let moves = asked.iter().map(|(id, new)| new - buy.packages.get(*id).copied().unwrap_or_default());
        let added: Vec<_> = items(&request["new_packages"]).iter().map(|it| decimal(&it["budget"])).collect();
        let by_packages =
            moves.chain(added.iter().flatten().copied()).fold(Decimal::ZERO, Decimal::saturating_add);

        let (from, total) = (buy.total.unwrap_or_default(), stated_total(request));
        let is_unreadable = |it: &Value| !it["budget"].is_null() && decimal(&it["budget"]).is_none();
        let is_bounded = total.is_some() || request["budget_allocation"]["mode"] == "seller_optimized";
        let is_unknown = items(&request["packages"]).iter().any(is_unreadable)
            || (added.contains(&None) && !is_bounded)
            || (total.is_none()
                && ["proposal_id", "total_budget"].iter().any(|it| request.get(it).is_some()));
        if is_unknown {
            return Self {
                from,
                by: None,
                to: buy.total.or(request.get("proposal_id").map(|_| Decimal::ZERO)),
            };
        }
        // Before AdCP 3.2 a seller ignores a total beside packages, so it hides none of their rise.
        let by_total = total.map(|total| total - from + canceled);
        let has_packages = !asked.is_empty() || !added.is_empty();
        let knows_all = asked.keys().all(|id| buy.packages.contains_key(*id));
        let derived = buy.total.filter(|_| knows_all).map(|from| from + by_packages - canceled);
        let (by, to) = match by_total {
            Some(by) if !has_packages || by >= by_packages => (by, total),
            _ => (by_packages, derived),
        };
        // After a decrease, only a total above the old one is a rise.
        let to = to.map(|to| to - by.min(Decimal::ZERO));
        Self { from, by: Some(by.max(Decimal::ZERO)), to }
    }
}
