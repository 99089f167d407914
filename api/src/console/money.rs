//! What was committed and spent in a period, and how much of each limit is used.

use std::collections::BTreeMap;

use adcp_ledger_core::{Allowance, Currency, Decimal, LimitUsage, Money, Report, ReportItem};
use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};
use maud::{Markup, html};

use super::{
    form::Form,
    layout::{Failure, Page},
    parts::{MONEY, card, empty, meter, or_dash, relative, table, utc},
    session::Visit,
};

/// The report for the period in `form`, unless the form then has errors.
pub(super) async fn report(visit: &Visit, form: &mut Form) -> Result<Option<Report>, Failure> {
    let (from, to) = form.period("from", "to");
    if form.has_errors() {
        return Ok(None);
    }
    match visit.app.ledger.money().report(&visit.auth.tenants()?, from, to).await {
        Err(error) if form.take_objections(&error) => Ok(None),
        report => Ok(Some(report?)),
    }
}

pub(super) async fn page(visit: Visit) -> Page {
    let (ledger, mut form) = (&visit.app.ledger, visit.filters());
    let report = report(&visit, &mut form).await?;
    let limits = ledger.money().limits(&visit.auth.tenants()?).await?;
    let choices = ledger.queries().choices(&visit.auth.principal.tenants).await?;
    let this_month = TimeZone::UTC.to_datetime(Timestamp::now()).date().first_of_month();
    let month = |first: Date| {
        let (from, to) = (first.to_string(), first.last_of_month().to_string());
        html! { a.button href=(visit.link(MONEY, &[("from", &from), ("to", &to)])) { (first.strftime("%B %Y")) } }
    };
    let content = html! {
        .heading {
            h1 { "Money" }
            .buttons {
                (month(this_month.saturating_sub(1.month())))
                (month(this_month))
                a.button href=(visit.relink("/console/money.csv", &[])) { "Export as CSV" }
            }
        }
        (visit.filter_bar(&form, &choices.tenants, html! { (form.date("from", "From")) (form.date("to", "Through")) }))
        @if let Some(report) = &report {
            (card("Commitments", html! { "From " (utc(report.from)) " until " (utc(report.to)) }, report_table(&visit, &report.items)))
        }
        (card("Limits", html! { "As they stand now" }, limit_table(&visit, &limits)))
    };
    Ok(visit.page("Money", content))
}

fn report_table(visit: &Visit, items: &[ReportItem]) -> Markup {
    if items.is_empty() {
        return empty("Nothing was committed or spent in this period.");
    }
    let mut totals = BTreeMap::<Currency, [Decimal; 3]>::new();
    for it in items {
        for (total, sum) in
            totals.entry(it.currency).or_default().iter_mut().zip([it.committed, it.open, it.spent])
        {
            *total = total.saturating_add(sum);
        }
    }
    let rows = items.iter().map(|it| {
        let [committed, open, spent] =
            [it.committed, it.open, it.spent].map(|sum| html! { (Money::new(sum, it.currency)) });
        [html! { (it.seller) }, html! { (it.tenant) }, or_dash(it.account.as_ref()), committed, open, spent]
    });
    let totals = totals.into_iter().map(|(currency, sums)| {
        let [committed, open, spent] = sums.map(|sum| html! { strong { (Money::new(sum, currency)) } });
        [html! { strong { "Total in " (currency) } }, html! {}, html! {}, committed, open, spent]
    });
    let headings =
        ["Seller", visit.tenant_heading(), "Account", "#Committed", "#Of that, not settled", "#Spent"];
    html! {
        (table(headings, rows.chain(totals)))
        footer.hint {
            "Committed is what was ordered in the period and was or may yet be bought. A later cancellation does not lower it. "
            "Spent is what sellers reported in the period, and is no invoice. Nothing is converted."
        }
    }
}

fn limit_table(visit: &Visit, limits: &[LimitUsage]) -> Markup {
    if limits.is_empty() {
        return empty("No limit is set, so any amount can be ordered.");
    }
    let row = |it: &LimitUsage| {
        let scope = [("Orders by ", &it.principal), ("Seller ", &it.seller), ("Account ", &it.account)];
        let scope: Vec<_> =
            scope.iter().filter_map(|(words, name)| Some(format!("{words}{}", name.as_ref()?))).collect();
        [
            html! { @if scope.is_empty() { "All orders" } @else { (scope.join(", ")) } small { "Days begin in " (it.timezone) } },
            html! { (it.tenant) },
            or_dash(it.per_day.map(|day| allowance(day, it.currency))),
            or_dash(it.per_month.map(|month| allowance(month, it.currency))),
            or_dash(it.approve_above.map(|sum| Money::new(sum, it.currency).to_string())),
        ]
    };
    table(
        ["Covers", visit.tenant_heading(), "Today", "This month", "#Approval above"],
        limits.iter().map(row),
    )
}

fn allowance(it: Allowance, currency: Currency) -> Markup {
    let share = it.used.checked_div(it.limit).and_then(|share| f64::try_from(share).ok()).unwrap_or(1.0);
    let tone = match share {
        1.0.. => "bad",
        0.8.. => "warn",
        _ => "busy",
    };
    html! {
        (Money::new(it.used, currency).grouped()) " of " (Money::new(it.limit, currency))
        (meter(tone, share))
        small { (Money::new(it.left, currency)) " left. Starts afresh " (relative(it.resets_at)) }
    }
}
