//! The list of orders, and search.

use std::collections::BTreeMap;

use adcp_ledger_core::{Choices, Decimal, Filter, Money, OperationView, Page as Operations, State};
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};

use super::{
    filters::PURCHASES,
    form::{Form, as_they_are},
    layout::Page,
    parts::{MONEY, OPERATIONS, empty, link, operation_link, relative, sentence, table},
    session::Visit,
    words::{self, standing},
};

pub(super) fn account(operation: &OperationView) -> Option<&str> {
    let account = operation.account.as_ref()?;
    account["account_id"].as_str().or(account["brand"]["domain"].as_str())
}

/// What an operation adds, unless that is nothing or is not known.
pub(super) fn commitment(operation: &OperationView) -> Option<Money> {
    operation.commitment.filter(|money| !money.amount.is_zero())
}

/// Whether its amount is spent or may yet be.
fn counts(operation: &OperationView) -> bool {
    !operation.settled || operation.disputed || operation.is(State::Completed)
}

/// Its order key as a link, over its id.
pub(super) fn name(operation: &OperationView) -> Markup {
    html! {
        a.id href=(operation_link(&operation.tenant, &operation.id)) { (operation.natural_key) }
        @if operation.id != operation.natural_key { small.id { (operation.id) } }
    }
}

fn state(operation: &OperationView) -> Markup {
    html! {
        (standing(operation))
        @if let Some(words) = words::wait(operation) { small { (words) } }
        @if let Some(why) = &operation.unreadable { small.warning { (sentence(why)) } }
    }
}

fn amount(operation: &OperationView) -> Markup {
    html! {
        @match (commitment(operation), operation.counted) {
            (Some(money), Some(counted)) if counted != money => { (money) small { (counted) " in all" } }
            (_, Some(money)) => (money),
            (Some(money), None) => s.faint { (money) },
            (None, None) => span.faint { "–" },
        }
    }
}

pub(super) fn short_table(operations: &[OperationView]) -> Markup {
    let rows = operations.iter().map(|it| [name(it), state(it), amount(it), relative(it.created_at)]);
    table(["Order", "State", "#Amount", "#Ordered"], rows)
}

fn full_table(visit: &Visit, operations: &[OperationView]) -> Markup {
    let row = |it: &OperationView| {
        let what =
            html! { (it.tool) @if let Some(order) = &it.purchase_order_ref { small { "PO " (order) } } };
        let seller = html! { (it.seller) @if let Some(account) = account(it) { small { (account) } } };
        [name(it), state(it), amount(it), html! { (it.tenant) }, seller, what, relative(it.created_at)]
    };
    table(
        ["Order", "State", "#Amount", visit.tenant_heading(), "Seller", "Request", "#Ordered"],
        operations.iter().map(row),
    )
}

/// What these operations have committed or may yet commit, in each currency.
fn totals(operations: &[OperationView]) -> Vec<Money> {
    let mut totals = BTreeMap::<_, Decimal>::new();
    for money in operations.iter().filter_map(|it| it.counted) {
        let total = totals.entry(money.currency).or_default();
        *total = total.saturating_add(money.amount);
    }
    totals.into_iter().map(|(currency, amount)| Money::new(amount, currency)).collect()
}

fn filter_bar(visit: &Visit, form: &Form, choices: &Choices) -> Markup {
    let exact = [
        ("natural_key", "Order key"),
        ("purchase_order_ref", "Purchase order"),
        ("media_buy_id", "Media buy"),
    ];
    let tools = [(PURCHASES, "Purchases only")].into_iter().chain(as_they_are(&choices.tools));
    let fields = html! {
        (form.select("state", "State", "Any", State::ALL.map(|state| (state.as_str(), state.as_str()))))
        (form.select("tool", "Request", "Any", tools))
        (form.select("seller", "Seller", "Any", as_they_are(&choices.sellers)))
        (form.select("account", "Account", "Any", as_they_are(&choices.accounts)))
        (form.select("staged_by", "Ordered by", "Anyone", as_they_are(&choices.principals)))
        (form.select("disputed", "Disputed", "Either", [("true", "Yes"), ("false", "No")]))
        @for (name, label) in exact { @if form.get(name).is_some() { (form.input(name, label, "")) } }
        (form.date("settled_from", "Settled from"))
        (form.date("settled_to", "Settled through"))
    };
    visit.filter_bar(form, &choices.tenants, fields)
}

pub(super) async fn page(visit: Visit) -> Page {
    let (queries, tenants, mut form) = (visit.app.ledger.queries(), visit.auth.tenants()?, visit.filters());
    let filter = form.operation_filter();
    let list = async {
        if form.has_errors() { Ok(Operations::default()) } else { queries.list(&tenants, &filter).await }
    };
    let (page, choices) = tokio::try_join!(list, queries.choices(&visit.auth.principal.tenants))?;
    let (totals, is_whole) = (totals(&page.items), page.next_cursor.is_none() && filter.cursor.is_none());
    let is_unknown = |it: &&OperationView| counts(it) && it.commitment.is_none() && words::is_purchase(it);
    let unknown = page.items.iter().filter(is_unknown).count();
    let content = html! {
        .heading {
            h1 { "Orders" }
            a.button href=(visit.relink("/console/operations.csv", &[("cursor", None), ("limit", None)])) { "Export as CSV" }
        }
        (filter_bar(&visit, &form, &choices))
        section.card {
            @if form.has_errors() { (empty("Correct the filter to see the orders.")) }
            @else if page.items.is_empty() { (empty("Nothing matches.")) }
            @else { (full_table(&visit, &page.items)) }
            @if !totals.is_empty() || unknown > 0 {
                footer {
                    @if is_whole { "Total" } @else { "Total of this page" } ", without what bought nothing:"
                    @for (index, total) in totals.iter().enumerate() { @if index > 0 { " and" } " " strong { (total) } }
                    @if unknown > 0 { " (and " (unknown) " of unknown amount)" }
                    ". " @if !is_whole { a href=(visit.link(MONEY, &[])) { "See whole months" } }
                }
            }
        }
        (visit.pages(page.next_cursor.as_deref()))
    };
    Ok(visit.page("Orders", content))
}

/// It looks in all of the principal's tenants, since a miss may be taken for "we did not buy it".
pub(super) async fn search(visit: Visit) -> Page {
    let text = visit.param("q").unwrap_or_default();
    let text = text.trim();
    let found = visit.app.ledger.queries().search(&visit.auth.principal.tenants, text).await?;
    // A lone near match is listed, so that nobody takes another order's answer for the one they asked about.
    if let [only] = &found[..]
        && [&only.id, &only.natural_key]
            .into_iter()
            .chain([&only.purchase_order_ref, &only.media_buy_id, &only.seller_task_id].into_iter().flatten())
            .chain(&only.other_media_buy_ids)
            .any(|name| name == text)
    {
        return Ok(Redirect::to(&operation_link(&only.tenant, &only.id)).into_response());
    }
    let all = |name, words| html! { a href=(link(OPERATIONS, [(name, text)])) { (words) } };
    let content = html! {
        .heading { h1 { "Results for " q { (text) } } }
        @if found.len() >= Filter::DEFAULT_LIMIT {
            p.scope {
                "There may be more. Type more of it, or list all with exactly this " (all("natural_key", "order key")) ", "
                (all("purchase_order_ref", "purchase order")) " or " (all("media_buy_id", "media buy")) "."
            }
        }
        @if text.len() < 5 {
            p.scope { "With under five characters, older orders may be found only by a whole name. Type more to search inside them all." }
        }
        section.card {
            @if found.is_empty() {
                (empty("No operation of yours was found by this. That does not prove that nothing was bought: try a shorter part of its order key or purchase order."))
            } @else {
                (full_table(&visit, &found))
            }
        }
    };
    Ok(visit.page("Search", content))
}
