//! A media buy's budget, as a request asks for it, a result confirms it or a listing shows it.

use std::collections::BTreeMap;

use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Currency, Money, decimal};

/// What a document says of a buy's budget. Whatever it does not say is left out, never guessed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Budget {
    /// The whole buy's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total: Option<Decimal>,
    /// Of every figure here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub currency: Option<Currency>,
    /// Each live package's, by the seller's id for it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub packages: BTreeMap<String, Decimal>,
}

impl Budget {
    /// What a purchase asks for: its `total_budget`, or else the sum of its lines if each has a budget.
    pub fn requested(request: &Value) -> Self {
        let (purchases, packages) = (items(&request["purchases"]), items(&request["packages"]));
        let mut total = stated_total(request).or_else(|| sum(purchases.iter().chain(packages)));
        // A seller may ignore a total beside fixed budgets, so a low one must not hide them.
        if total.is_some() && request["budget_allocation"]["mode"] != "seller_optimized" {
            total =
                total.max(sum(purchases.iter().chain(packages).filter(|line| line["budget"].is_number())));
        }
        Self { total, currency: asked_currency(request), packages: BTreeMap::new() }
    }

    /// What the result of a purchase confirms.
    pub fn confirmed(result: &Value) -> Self {
        let terms = &result["accepted_proposal"]["commercial_terms"];
        let package = |binding: &Value| {
            let purchase =
                terms["purchases"].get(usize::try_from(binding["purchase_index"].as_u64()?).ok()?)?;
            Some((binding["package_id"].as_str()?.to_owned(), decimal(&purchase["budget"])?))
        };
        let packages = items(&result["purchase_bindings"]).iter().filter_map(package).collect();
        Self::stated(result).or(Self { packages, ..Self::requested(terms) })
    }

    /// What an item of `get_media_buys` shows.
    pub fn listed(buy: &Value) -> Self {
        Self::confirmed(buy)
    }

    /// This budget, with whatever it lacks taken from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            total: self.total.or(other.total),
            currency: self.currency.or(other.currency),
            packages: if self.packages.is_empty() { other.packages } else { self.packages },
        }
    }

    /// The total, in its own currency or else in `default`.
    pub fn money(&self, default: Option<Currency>) -> Option<Money> {
        Some(Money::new(self.total?, self.currency.or(default)?))
    }

    /// The budget once a change has completed: what its result states, and otherwise what it asked for.
    pub fn changed(&self, request: &Value, result: &Value) -> Self {
        let mut next = self.clone();
        next.currency = stated_currency(result).or(self.currency).or(asked_currency(request));
        let added = sum(items(&request["new_packages"])).unwrap_or_default();
        let (mut gained, mut lost) = (added, Decimal::ZERO);
        for package in items(&request["packages"]) {
            let (old, new) = next.set_package(package);
            // Without a package's old budget, its new one says nothing about the total.
            if let Some(old) = old {
                (gained, lost) = (gained + new.unwrap_or_default(), lost + old);
            }
        }
        let asked = stated_total(request);
        if asked.is_some_and(|asked| Some(asked) != self.total) && !request["packages"].is_array() {
            // The seller shares a new total among the packages, in a way that only it can tell.
            next.packages.clear();
        }
        for package in items(&result["affected_packages"]) {
            next.set_package(package);
        }
        let derived = self.total.map(|total| (total + gained - lost).max(Decimal::ZERO));
        next.total = stated_total(result).or(asked).or(derived);
        next
    }

    /// Applies what `package` says of its budget, and gives that budget before and after.
    fn set_package(&mut self, package: &Value) -> (Option<Decimal>, Option<Decimal>) {
        let Some(id) = package["package_id"].as_str() else { return (None, None) };
        match (package["canceled"] == true, decimal(&package["budget"])) {
            (true, _) => (self.packages.remove(id), None),
            (false, Some(budget)) => (self.packages.insert(id.into(), budget), Some(budget)),
            (false, None) => (None, None),
        }
    }

    fn stated(buy: &Value) -> Self {
        let live = || items(&buy["packages"]).iter().filter(|package| package["canceled"] != true);
        let package = |it: &Value| Some((it["package_id"].as_str()?.to_owned(), decimal(&it["budget"])?));
        Self {
            total: stated_total(buy).or_else(|| sum(live())),
            currency: stated_currency(buy),
            packages: live().filter_map(package).collect(),
        }
    }
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Requests give `total_budget` with its currency; results and listings give the bare number.
pub(super) fn stated_total(document: &Value) -> Option<Decimal> {
    let total = &document["total_budget"];
    decimal(total.get("amount").unwrap_or(total))
}

/// A request has no `currency` of its own: one that it carries is read by no seller.
pub(super) fn asked_currency(document: &Value) -> Option<Currency> {
    let priced =
        || items(&document["purchases"]).iter().find_map(|it| Currency::of(&it["pricing"]["currency"]));
    Currency::of(&document["total_budget"]["currency"]).or_else(priced)
}

fn stated_currency(buy: &Value) -> Option<Currency> {
    Currency::of(&buy["currency"]).or_else(|| asked_currency(buy))
}

/// The sum of the lines' budgets, if there are lines and each has one.
fn sum<'a>(lines: impl IntoIterator<Item = &'a Value>) -> Option<Decimal> {
    let mut budgets = lines.into_iter().map(|line| decimal(&line["budget"]));
    let first = budgets.next()??;
    budgets.try_fold(first, |sum, budget| Some(sum.saturating_add(budget?)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn total(budget: Budget) -> Option<String> {
        budget.money("EUR".parse().ok()).map(|money| money.to_string())
    }

    #[test]
    fn a_purchase_asks_for_its_total_or_else_the_sum_of_its_lines() {
        let asked = |request| total(Budget::requested(&request));
        let (lines, usd) =
            (json!([{"budget": 0.1}, {"budget": 0.2}]), json!({"amount": 9, "currency": "USD"}));
        assert_eq!(asked(json!({"purchases": lines})).unwrap(), "0.30 EUR");
        assert_eq!(asked(json!({"packages": lines, "currency": "JPY"})).unwrap(), "0.30 EUR");
        assert_eq!(asked(json!({"purchases": lines, "total_budget": usd})).unwrap(), "9.00 USD");
        assert_eq!(asked(json!({"packages": [{"budget": 70}], "total_budget": usd})).unwrap(), "70.00 USD");
        assert_eq!(asked(json!({"purchases": [{"budget": 5}, {"impressions": 9}]})), None);
        assert_eq!(asked(json!({"purchases": [{"budget": 5}, {"budget": -5}]})), None);
        assert_eq!(asked(json!({"proposal_id": "p"})), None);
    }

    #[test]
    fn a_result_and_a_listing_give_the_total_and_each_package() {
        let purchases = json!([{"budget": 10, "pricing": {"currency": "USD"}}, {"budget": 20}]);
        let accepted = Budget::confirmed(&json!({
            "accepted_proposal": {"commercial_terms": {"purchases": purchases}},
            "purchase_bindings": [{"purchase_index": 1, "package_id": "b"}, {"purchase_index": 0, "package_id": "a"}],
        }));
        let listed = Budget::listed(&json!({"currency": "USD", "packages": [
            {"package_id": "a", "budget": 10}, {"package_id": "b", "budget": 20.0},
            {"package_id": "c", "budget": 5, "canceled": true},
        ]}));
        assert_eq!(accepted, listed);
        assert_eq!(serde_json::from_value::<Budget>(json!(listed)).unwrap(), listed);
        assert_eq!((listed.packages["b"], total(listed).unwrap()), (20.into(), "30.00 USD".into()));
    }

    #[test]
    fn a_completed_change_moves_the_budget() {
        let buy = Budget::listed(
            &json!({"packages": [{"package_id": "a", "budget": 10}, {"package_id": "b", "budget": 20}]}),
        );
        let request =
            json!({"packages": [{"package_id": "a", "budget": 15}], "new_packages": [{"budget": 1}]});
        assert_eq!(buy.changed(&request, &json!({})).total, Some(36.into()));
        assert_eq!(buy.changed(&request, &json!({"total_budget": 40})).total, Some(40.into()));
        let scaled = buy.changed(&json!({"total_budget": {"amount": 3, "currency": "USD"}}), &json!({}));
        assert_eq!((scaled.total, scaled.packages.len()), (Some(3.into()), 0));
        assert_eq!(buy.changed(&json!({"paused": true}), &json!({})), buy);
    }
}
