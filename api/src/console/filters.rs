//! A list's filters, and the way to its next page.

use adcp_ledger_core::{Filter, State};
use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};
use maud::{Markup, html};

use super::{
    form::{Form, as_they_are},
    session::Visit,
};

impl Visit {
    /// The filters in this request's address.
    pub(super) fn filters(&self) -> Form {
        Form::read(self.uri.query().unwrap_or_default().as_bytes())
    }

    /// The form around a list's filters. It begins with the tenants, if there is a choice.
    pub(super) fn filter_bar(&self, form: &Form, tenants: &[String], fields: Markup) -> Markup {
        html! {
            form.filters {
                @if self.has_several_tenants() { (form.select("tenant", "Tenant", "All", as_they_are(tenants))) }
                (fields)
                button { "Filter" }
            }
        }
    }

    pub(super) fn pages(&self, next_cursor: Option<&str>) -> Markup {
        let at = |cursor| self.relink(self.uri.path(), &[("cursor", cursor)]);
        html! {
            nav.pages aria-label="Pages" {
                @if self.param("cursor").is_some() { a.button href=(at(None)) { "First page" } }
                @if next_cursor.is_some() { a.button rel="next" href=(at(next_cursor)) { "Next page" } }
            }
        }
    }
}

impl Form {
    pub(super) fn date(&self, name: &str, label: &str) -> Markup {
        // A date field would drop a time that came in a link.
        let kind = if self.get(name).is_some_and(|it| it.parse::<Date>().is_err() || it.len() > 10) {
            "text"
        } else {
            "date"
        };
        self.field(name, label, "", html! { input type=(kind) name=(name) value=[self.get(name)]; })
    }

    /// The span between two fields. Days are in UTC, and both the first and the last are in it.
    pub(super) fn period(&mut self, first: &str, last: &str) -> (Option<Timestamp>, Option<Timestamp>) {
        let (from, to) = (self.moment(first, 0), self.moment(last, 1));
        if from.zip(to).is_some_and(|(from, to)| to <= from) {
            self.refuse(last, "This must not be before the first day.");
        }
        (from, to)
    }

    fn moment(&mut self, name: &str, days_on: i8) -> Option<Timestamp> {
        let text = self.get(name)?;
        let midnight = || {
            TimeZone::UTC
                .to_timestamp(text.parse::<Date>().ok()?.checked_add(days_on.days()).ok()?.into())
                .ok()
        };
        let moment = text.parse().ok().or_else(midnight);
        if moment.is_none() {
            self.refuse(name, "Give a date such as 2030-01-31.");
        }
        moment
    }

    /// The operations that these fields ask for.
    pub(super) fn operation_filter(&mut self) -> Filter {
        let (settled_from, settled_to) = self.period("settled_from", "settled_to");
        let state = self.get("state").map(State::parse);
        if state == Some(None) {
            self.refuse("state", "Choose a state from the list.");
        }
        let text = |name| self.get(name).map(String::from);
        Filter {
            state: state.flatten(),
            seller: text("seller"),
            purchases: self.get("tool") == Some(PURCHASES),
            tool: text("tool").filter(|tool| tool != PURCHASES),
            staged_by: text("staged_by"),
            account: text("account"),
            natural_key: text("natural_key"),
            media_buy_id: text("media_buy_id"),
            purchase_order_ref: text("purchase_order_ref"),
            disputed: self.get("disputed").map(|flag| flag == "true"),
            settled_from,
            settled_to,
            cursor: text("cursor"),
            limit: self.get("limit").and_then(|limit| limit.parse().ok()),
        }
    }
}

/// Stands for every tool that buys, in the `tool` filter.
pub(super) const PURCHASES: &str = "purchases";
