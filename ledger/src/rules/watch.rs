//! What a watch makes of its seller's answers, what it publishes, and when it asks again.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{
    media_buy::{Facts, LIVE, items, known_status, time},
    money::{Currency, Money, decimal},
};

const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// How long after a buy has ended its totals are waited for.
const FINALITY: SignedDuration = SignedDuration::from_hours(30 * 24);
/// A seller reports by the days of its own time zone, so a whole report may begin this long after the flight.
pub(crate) const A_DAY: SignedDuration = SignedDuration::from_hours(24);

/// How far a media buy's `spend` and `impressions` can be relied on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Totals {
    /// The seller reports only part of the buy's life, so the true figures may be higher.
    Partial,
    /// They cover its whole life so far, and may still change.
    Provisional,
    /// They cover its whole life, and the seller has closed them.
    Final,
}

/// All that is known of one media buy as of its last check.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Watch {
    #[serde(flatten)]
    pub(crate) facts: Facts,
    /// The same after the changes that have been folded since. The next check publishes the difference.
    #[serde(skip_serializing_if = "Option::is_none")]
    folded: Option<Box<Facts>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) spend: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) impressions: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) totals: Option<Totals>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) last_error: Option<String>,
    /// The total budget that the ledger's own writes set, while the seller shows another.
    #[serde(skip_serializing_if = "Option::is_none")]
    ordered: Option<Decimal>,
    /// How much of `spend` is in the ledger's totals.
    #[serde(skip_serializing_if = "Option::is_none")]
    counted_spend: Option<Decimal>,
    /// When it was first seen to be over.
    #[serde(skip_serializing_if = "Option::is_none")]
    over_since: Option<Timestamp>,
    /// Whether the last check listed an earlier revision than a write had confirmed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    list_lagged: bool,
    /// What a newer release has added.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// What one entry of `media_buy_deliveries` says.
#[derive(Debug, Clone, Default)]
pub(crate) struct Report {
    status: Option<String>,
    spend: Option<f64>,
    impressions: Option<u64>,
    currency: Option<Currency>,
    is_final: Option<bool>,
    /// The start of the period that it covers.
    from: Option<Timestamp>,
}

/// What `get_media_buy_delivery` gave for one buy.
#[derive(Clone, Copy)]
pub(crate) enum Delivery<'a> {
    Shown(&'a Report),
    /// The seller answered, and left this buy out.
    Omitted,
    /// The seller has no such tool.
    Unsupported,
    Failed,
}

/// What one check found about one buy.
pub(crate) struct Check<'a> {
    /// What completed writes have said since the last check, oldest first.
    pub(crate) changes: &'a [Facts],
    pub(crate) listed: Option<&'a Facts>,
    pub(crate) delivery: Delivery<'a>,
    /// Why it learned less than it asked for.
    pub(crate) error: Option<&'a str>,
    /// When the ledger first heard of the buy.
    pub(crate) known_since: Timestamp,
    pub(crate) now: Timestamp,
}

/// What a watch publishes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BuyEvent {
    Changed,
    BudgetChanged,
    HealthChanged,
    Overspent,
    Ended,
}

/// What follows from a check.
#[derive(Debug, Default)]
pub(crate) struct Learned {
    pub(crate) events: Vec<BuyEvent>,
    pub(crate) is_over: bool,
}

impl BuyEvent {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Changed => "media_buy.changed",
            Self::BudgetChanged => "media_buy.budget_changed",
            Self::HealthChanged => "media_buy.health_changed",
            Self::Overspent => "media_buy.overspent",
            Self::Ended => "media_buy.ended",
        }
    }
}

impl Report {
    pub(crate) fn read(entry: &Value, response: &Value) -> Self {
        let packages = items(&entry["by_package"]);
        let figure = |of: &Value, name: &str| of[name].as_f64().filter(|figure| *figure >= 0.0);
        let flags = || packages.iter().map(|package| package["is_final"].as_bool());
        // Where the buy's flag and a package's disagree, AdCP lets the package decide.
        let is_final = match flags().any(|flag| flag == Some(false)) {
            true => Some(false),
            false => entry["is_final"].as_bool().or(flags().reduce(Option::and).flatten()),
        };
        Self {
            status: known_status(&entry["status"]),
            spend: figure(&entry["totals"], "spend"),
            impressions: figure(&entry["totals"], "impressions").map(|count| count.round() as u64),
            currency: Currency::of(&entry["currency"]).or(Currency::of(&response["currency"])),
            is_final,
            from: time(&response["reporting_period"]["start"]),
        }
    }

    /// Whether its period leaves out any time since `start`.
    pub(crate) fn begins_after(&self, start: Timestamp) -> bool {
        self.from.is_some_and(|from| from > start)
    }
}

impl Watch {
    /// How far the reported spend has moved since this was last called. Spend in no known currency waits for one.
    pub(crate) fn take_spend_growth(&mut self, default: Option<Currency>) -> Option<Money> {
        let (spend, currency) = (decimal(&self.spend?.into())?, self.facts.budget.currency.or(default)?);
        Some(Money::new(spend - self.counted_spend.replace(spend).unwrap_or_default(), currency))
    }

    /// The facts, with what completed writes have said since.
    pub(crate) fn facts_after(&self, changes: &[Facts]) -> Facts {
        let mut facts = self.folded.as_deref().unwrap_or(&self.facts).clone();
        changes.iter().for_each(|change| facts.update(change.clone()));
        facts
    }

    /// Takes in changes without a check, so that they need not be kept.
    pub(crate) fn fold(&mut self, changes: &[Facts]) {
        let (facts, ordered) = (self.facts_after(changes), self.ordered_after(changes));
        self.ordered = ordered.filter(|it| Some(*it) != facts.budget.total);
        self.folded = Some(facts.into());
    }

    /// The total budget as the ledger's own writes left it, whatever the seller has shown since.
    pub(crate) fn ordered_after(&self, changes: &[Facts]) -> Option<Decimal> {
        let sets_budget = |it: &Facts| it.budget.total.is_some() || it.budget_change.is_some();
        self.ordered.filter(|_| !changes.iter().any(sets_budget)).or(self.facts_after(changes).budget.total)
    }

    /// Whether the seller lists another budget than was ordered. It may lower that of a buy that has ended.
    pub(crate) fn differs_from(&self, changes: &[Facts], listed: &Facts) -> bool {
        let totals = self.ordered_after(changes).zip(listed.budget.total);
        let currencies = self.facts_after(changes).budget.currency.zip(listed.budget.currency);
        totals.is_some_and(|(ours, theirs)| ours < theirs || (ours > theirs && !listed.is_over()))
            || currencies.is_some_and(|(ours, theirs)| ours != theirs)
    }

    /// Takes in one check.
    pub(crate) fn learn(&mut self, check: &Check<'_>) -> Learned {
        let before = self.clone();
        (self.facts, self.folded) = (self.facts_after(check.changes), None);
        self.last_error = check.error.map(Into::into);
        let report = if let Delivery::Shown(report) = check.delivery { Some(report) } else { None };
        match check.listed {
            // A list may lag a write, but not for two checks: then the seller's revisions mean nothing.
            Some(listed) if listed.is_behind(&self.facts) && !before.list_lagged => self.list_lagged = true,
            Some(listed) => (self.facts, self.list_lagged) = (listed.clone().or(self.facts.clone()), false),
            // Reporting lags, so its status counts only where the buy itself is not listed.
            None => self.facts.status = report.and_then(|it| it.status.clone()).or(self.facts.status.take()),
        }
        self.ordered = before.ordered_after(check.changes).filter(|it| Some(*it) != self.facts.budget.total);
        if let Some(report) = report {
            self.count(report, self.facts.start_time.unwrap_or(check.known_since));
        }
        let is_over = self.is_over(&before, check);

        let (was, is) = (&before.facts, &self.facts);
        let is_impaired = |facts: &Facts| facts.health.as_deref() == Some("impaired");
        let events = [
            (BuyEvent::Changed, is.status != was.status),
            (BuyEvent::BudgetChanged, was.budget.total.is_some() && is.budget.total != was.budget.total),
            (BuyEvent::HealthChanged, is_impaired(is) != is_impaired(was)),
            (BuyEvent::Overspent, self.is_overspent() && !before.is_overspent()),
            (BuyEvent::Ended, is_over),
        ];
        Learned {
            events: events.into_iter().filter_map(|(event, is_due)| is_due.then_some(event)).collect(),
            is_over,
        }
    }

    fn count(&mut self, report: &Report, start: Timestamp) {
        self.facts.budget.currency = self.facts.budget.currency.or(report.currency);
        if report.spend.is_none() && report.impressions.is_none() {
            return;
        }
        if report.begins_after(start.saturating_add(A_DAY).unwrap_or(start)) {
            // Each figure that the seller has given is a floor under the true one.
            self.spend = [self.spend, report.spend].into_iter().flatten().reduce(f64::max);
            (self.impressions, self.totals) =
                (self.impressions.max(report.impressions), Some(Totals::Partial));
            self.last_error = Some("the seller reports delivery for only part of this buy's flight".into());
        } else {
            (self.spend, self.impressions) =
                (report.spend.or(self.spend), report.impressions.or(self.impressions));
            self.totals = Some(Totals::Provisional);
        }
    }

    fn is_over(&mut self, before: &Self, check: &Check<'_>) -> bool {
        if !self.facts.is_over() || self.list_lagged {
            self.over_since = None;
            return false;
        }
        let has_stood_still =
            self.over_since.is_some() && (before.spend, before.impressions) == (self.spend, self.impressions);
        let is_closed = match check.delivery {
            Delivery::Shown(report) if report.status.as_deref().is_some_and(|it| LIVE.contains(&it)) => false,
            Delivery::Shown(report) => report.is_final.unwrap_or(has_stood_still),
            // Figures from before the end are not its final ones, and a later report may bring those.
            Delivery::Omitted => has_stood_still && self.spend.is_none(),
            Delivery::Unsupported => true,
            Delivery::Failed => false,
        };
        let is_reported = matches!(check.delivery, Delivery::Shown(report) if report.spend.is_some());
        if is_closed && is_reported && self.totals == Some(Totals::Provisional) {
            self.totals = Some(Totals::Final);
        }
        is_closed || check.now.duration_since(*self.over_since.get_or_insert(check.now)) >= FINALITY
    }

    /// Sellers add spend up in floating point, so less than a hundredth over is not over.
    fn is_overspent(&self) -> bool {
        let spend = self.spend.and_then(|spend| decimal(&spend.into()));
        spend.zip(self.facts.budget.total).is_some_and(|(spend, budget)| spend.round_dp(2) > budget)
    }
}

/// When to ask next. The wait doubles as it falls below an eighth of the watch's age.
///
/// The time lies on a grid that an account's `phase` shifts. So one account's buys fall due together
/// and share calls, and different accounts do not.
pub(crate) fn next_due(
    created_at: Timestamp,
    now: Timestamp,
    poll_interval: Duration,
    phase: u64,
) -> Timestamp {
    let millis = |wait: Duration| wait.as_millis().clamp(1, 1 << 40) as i64;
    let (first, longest) = (millis(poll_interval), millis(poll_interval.max(LONGEST_WAIT)));
    let age = now.as_millisecond() - created_at.as_millisecond();
    let period = (first << (age / 8 / first).max(1).ilog2()).min(longest);
    let to_the_grid = ((phase >> 2) as i64 - now.as_millisecond() - first / 2).rem_euclid(period);
    let due = now.as_millisecond() + (first / 2 + to_the_grid).min(longest);
    Timestamp::from_millisecond(due).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const POLL: Duration = Duration::from_secs(30);

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + seconds).unwrap()
    }

    fn report(watch: &mut Watch, seconds: i64, entry: Value) -> bool {
        let delivery = Delivery::Shown(&Report::read(&entry, &entry));
        watch.learn(&Check { delivery, ..check(seconds) }).is_over
    }

    fn check(seconds: i64) -> Check<'static> {
        let (known_since, now) = (at(0), at(seconds));
        Check { changes: &[], listed: None, delivery: Delivery::Failed, error: None, known_since, now }
    }

    fn list(watch: &mut Watch, buy: Value) -> Vec<BuyEvent> {
        watch.learn(&Check { listed: Some(&Facts::of_listing(&buy)), ..check(0) }).events
    }

    #[test]
    fn folding_changes_alters_neither_what_is_known_nor_what_the_next_check_publishes() {
        let change = |request: Value| Facts::of_write(Some(&request), &Value::Null);
        let budget =
            |n| change(json!({"media_buy_id": "mb", "packages": [{"package_id": "p", "budget": n}]}));
        let pause = change(json!({"media_buy_id": "mb", "paused": true}));
        let listing = |n| json!({"status": "active", "total_budget": n, "packages": [{"package_id": "p", "budget": n}]});
        for changes in [vec![budget(7), pause.clone(), budget(9)], vec![pause.clone(), pause]] {
            let mut watch = Watch::default();
            list(&mut watch, listing(5));
            list(&mut watch, listing(6));
            let outcome = |cut: usize| {
                let (mut watch, rest) = (watch.clone(), &changes[cut..]);
                changes[..cut].chunks(1).for_each(|change| watch.fold(change));
                let known = (watch.facts_after(rest), watch.ordered_after(rest));
                let events = watch.learn(&Check { changes: rest, ..check(1) }).events;
                (known, events, json!(watch))
            };
            assert!(outcome(0).1.contains(&BuyEvent::Changed));
            (1..=changes.len()).for_each(|cut| assert_eq!(outcome(cut), outcome(0), "{cut} folded"));
        }
    }

    #[test]
    fn waits_grow_from_the_poll_interval_to_an_hour() {
        let (mut now, mut waits) = (at(30), Vec::new());
        while now < at(3 * 86400) {
            let due = next_due(at(0), now, POLL, 0x1234_5678_9abc_def0);
            waits.push(due.duration_since(now).as_secs());
            now = due;
        }
        assert!(waits.iter().all(|wait| (15..=3600).contains(wait)), "{waits:?}");
        assert_eq!((waits[1], waits[waits.len() - 1]), (30, 3600));
    }

    #[test]
    fn one_accounts_buys_fall_due_together() {
        let due = |created, now, phase| next_due(at(created), at(now), POLL, phase);
        assert_eq!(due(0, 90_000, 8_000_000), due(777, 90_010, 8_000_000));
        assert_ne!(due(0, 90_000, 8_000_000), due(0, 90_000, 9_000_000));
    }

    #[test]
    fn without_the_flag_totals_are_final_once_they_stand_still_after_the_end() {
        let mut watch = Watch::default();
        let entry = |status, spend| json!({"status": status, "totals": {"spend": spend}});
        assert!(!report(&mut watch, 0, entry("active", 5)));
        assert!(!report(&mut watch, 1, entry("completed", 5)));
        assert!(!report(&mut watch, 2, entry("completed", 6)));
        assert!(report(&mut watch, 3, entry("completed", 6)));
    }

    #[test]
    fn totals_that_are_never_final_are_given_up_after_thirty_days() {
        let (mut watch, entry) = (Watch::default(), json!({"status": "completed", "is_final": false}));
        assert!(!report(&mut watch, 0, entry.clone()));
        assert!(!report(&mut watch, 29 * 86400, entry.clone()));
        assert!(report(&mut watch, 30 * 86400, entry));
    }

    #[test]
    fn a_final_period_of_a_live_buy_ends_nothing_and_a_delay_is_no_status() {
        let mut watch = Watch::default();
        assert!(!report(
            &mut watch,
            0,
            json!({"status": "active", "is_final": true, "totals": {"spend": 2}})
        ));
        assert!(!report(&mut watch, 1, json!({"status": "reporting_delayed", "currency": "<b>"})));
        assert_eq!(
            (watch.facts.status.as_deref(), watch.spend, watch.facts.budget.currency),
            (Some("active"), Some(2.0), None)
        );
    }

    #[test]
    fn one_open_package_keeps_the_totals_open() {
        let mut watch = Watch::default();
        let entry = |last| {
            let packages = json!([{"is_final": true}, {"is_final": last}]);
            json!({"status": "completed", "totals": {"spend": 4}, "by_package": packages})
        };
        assert!((0..3).all(|second| !report(&mut watch, second, entry(false))));
        assert_eq!(watch.totals, Some(Totals::Provisional));
        assert!(report(&mut watch, 3, entry(true)));
        assert_eq!(watch.totals, Some(Totals::Final));
    }

    #[test]
    fn a_report_of_the_last_days_lowers_nothing_and_is_never_final() {
        let mut watch = Watch::default();
        report(&mut watch, 0, json!({"status": "active", "totals": {"spend": 5000}}));
        let period = json!({"start": at(30 * 86400)});
        let last = json!({"status": "completed", "is_final": true, "totals": {"spend": 3000}, "reporting_period": period});
        assert!(report(&mut watch, 60 * 86400, last));
        assert_eq!((watch.spend, watch.totals), (Some(5000.0), Some(Totals::Partial)));
    }

    #[test]
    fn a_list_that_lags_a_write_is_believed_only_the_second_time() {
        let mut watch = Watch::default();
        list(&mut watch, json!({"status": "paused", "revision": 2}));
        assert_eq!(list(&mut watch, json!({"status": "active", "revision": 1})), []);
        assert_eq!(list(&mut watch, json!({"status": "active", "revision": 1})), [BuyEvent::Changed]);
    }

    #[test]
    fn budget_health_and_overspend_are_each_published_once() {
        let mut watch = Watch::default();
        assert_eq!(list(&mut watch, json!({"total_budget": 100})), []);
        report(&mut watch, 0, json!({"totals": {"spend": 90.000001}}));
        assert_eq!(list(&mut watch, json!({"total_budget": 90})), [BuyEvent::BudgetChanged]);
        let worse = json!({"total_budget": 80, "health": "impaired"});
        let all = [BuyEvent::BudgetChanged, BuyEvent::HealthChanged, BuyEvent::Overspent];
        assert_eq!(list(&mut watch, worse.clone()), all);
        assert_eq!(list(&mut watch, worse), []);
        assert_eq!(list(&mut watch, json!({"total_budget": 80.0})), [BuyEvent::HealthChanged]);
    }
}
