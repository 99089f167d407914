//! The list of media buys, and how a buy's delivery is shown wherever it is.

use adcp_ledger_core::{Decimal, MediaBuy, Totals};
use maud::{Markup, html};

use super::{
    form::as_they_are,
    layout::Page,
    parts::{amount, card, empty, facts, media_buy_link, meter, number, or_dash, pill, relative, table},
    session::Visit,
};

const STATUSES: [&str; 7] =
    ["pending_creatives", "pending_start", "active", "paused", "completed", "rejected", "canceled"];

pub(super) fn money(buy: &MediaBuy, sum: Decimal) -> String {
    amount(sum, buy.currency.as_deref().and_then(|code| code.parse().ok()))
}

fn spent(buy: &MediaBuy) -> Option<Decimal> {
    Decimal::try_from(buy.spend?).ok()
}

/// How much more than its budget it has spent.
pub(super) fn overspend(buy: &MediaBuy) -> Option<Decimal> {
    Some(spent(buy)?.round_dp(2).saturating_sub(buy.budget?)).filter(|over| *over > Decimal::ZERO)
}

/// The colour of a buy. It is green only while it runs within its budget and the seller answers for it.
pub(super) fn tone(buy: &MediaBuy) -> &'static str {
    match buy.status.as_deref() {
        _ if overspend(buy).is_some() => "bad",
        _ if buy.ended => "plain",
        _ if buy.last_error.is_some() || buy.health.as_deref() == Some("impaired") => "warn",
        Some("active") => "good",
        Some("completed" | "canceled" | "rejected") => "plain",
        _ => "busy",
    }
}

pub(super) fn status(buy: &MediaBuy) -> Markup {
    html! {
        (pill(tone(buy), buy.status.as_deref().unwrap_or("not reported")))
        @if overspend(buy).is_some() { " " (pill("bad", "over budget")) }
        @if buy.health.as_deref() == Some("impaired") { " " (pill("warn", "impaired")) }
    }
}

/// What it has spent so far, against its budget.
pub(super) fn spend(buy: &MediaBuy) -> Markup {
    let share = spent(buy).zip(buy.budget).and_then(|(spent, budget)| spent.checked_div(budget));
    html! {
        @match spent(buy) {
            Some(spent) => { @if buy.totals == Some(Totals::Partial) { "At least " } (money(buy, spent)) }
            None => span.faint { "Not reported" },
        }
        @if let Some(share) = share.and_then(|share| f64::try_from(share).ok()) {
            (meter(if overspend(buy).is_some() { "bad" } else { "busy" }, share))
        }
    }
}

/// How fresh its figures are, and why not if they are not.
pub(super) fn freshness(buy: &MediaBuy) -> Markup {
    html! {
        @match buy.checked_at { Some(at) => (relative(at)), None => "Not yet" }
        @if let Some(error) = &buy.last_error { small.warning { "May be out of date: " (error) } }
    }
}

pub(super) fn delivery_card(buy: &MediaBuy) -> Markup {
    let facts = facts([
        ("Status", Some(status(buy))),
        ("Budget", buy.budget.map(|budget| html! { (money(buy, budget)) })),
        ("Spent so far", Some(spend(buy))),
        ("Impressions", buy.impressions.map(|count| html! { (number(count)) })),
        ("Checked", Some(freshness(buy))),
    ]);
    card(
        "Delivery",
        html! { a href=(media_buy_link(&buy.tenant, &buy.seller, &buy.media_buy_id)) { "Open the media buy" } },
        facts,
    )
}

pub(super) async fn page(visit: Visit) -> Page {
    let (ledger, form) = (&visit.app.ledger, visit.filters());
    let page = visit.app.media_buy_page(&visit.auth, visit.params()).await?;
    let choices = ledger.queries().choices(&visit.auth.principal.tenants).await?;
    let row = |it: &MediaBuy| {
        [
            html! { a.id href=(media_buy_link(&it.tenant, &it.seller, &it.media_buy_id)) { (it.media_buy_id) } small.id { (it.operation_id) } },
            status(it),
            html! { (it.tenant) },
            html! { (it.seller) },
            or_dash(it.budget.map(|budget| money(it, budget))),
            spend(it),
            freshness(it),
        ]
    };
    let headings =
        ["Media buy", "Status", visit.tenant_heading(), "Seller", "#Budget", "#Spent so far", "Checked"];
    let fields = html! {
        (form.select("seller", "Seller", "Any", as_they_are(&choices.sellers)))
        (form.select("status", "Status", "Any", STATUSES.map(|status| (status, status))))
    };
    let content = html! {
        .heading { h1 { "Media buys" } }
        (visit.filter_bar(&form, &choices.tenants, fields))
        section.card { @if page.items.is_empty() { (empty("Nothing matches.")) } @else { (table(headings, page.items.iter().map(row))) } }
        (visit.pages(page.next_cursor.as_deref()))
    };
    Ok(visit.page("Media buys", content))
}
