//! What an operation buys or changes: its amount, products and flight.

use adcp_ledger_core::{Currency, OperationView, rules::money::decimal};
use jiff::Timestamp;
use maud::{Markup, html};
use serde_json::Value;

use crate::console::{
    operations::{account, commitment},
    parts::{amount, facts},
    words::is_purchase,
};

const MAX_LINES: usize = 12;

pub(super) fn summary(operation: &OperationView) -> Markup {
    let request = operation.request.as_ref().unwrap_or(&Value::Null);
    let (is_purchase, money) = (is_purchase(operation), commitment(operation));
    let currency = money.map(|it| it.currency).or_else(|| Currency::of(&request["total_budget"]["currency"]));
    let text = |value: &Value| value.as_str().map(|text| html! { (text) });
    let total = decimal(request["total_budget"].get("amount").unwrap_or(&request["total_budget"]));
    let switch = match (&request["canceled"], &request["paused"]) {
        (Value::Bool(true), _) => Some("Cancel the media buy"),
        (_, Value::Bool(true)) => Some("Pause the media buy"),
        (_, Value::Bool(false)) if !is_purchase => Some("Start the media buy again"),
        _ => None,
    };
    let has_flight = request["start_time"].is_string() || request["end_time"].is_string();
    let flight = has_flight.then(
        || html! { span.n { (day(&request["start_time"])) } " to " span.n { (day(&request["end_time"])) } },
    );
    html! {
        aside.order aria-label="The order" {
            p.hint { @if is_purchase { "What it buys" } @else if money.is_some() { "What it adds" } @else { "What it changes" } }
            @match money {
                Some(money) => p.amount { (money) },
                None if is_purchase => p.amount { "Amount not known" },
                None => {}
            }
            (facts([
                ("Name", text(&request["name"])),
                ("Action", switch.map(|words| html! { (words) })),
                ("New budget", total.filter(|_| !is_purchase).map(|total| html! { (amount(total, currency)) })),
                ("Proposal", text(&request["proposal_id"])),
                ("Products", lines(request, currency)),
                ("Flight", flight),
                ("Brand", text(&request["brand"]["domain"])),
                ("Seller", Some(html! { (operation.seller) })),
                ("Account", account(operation).map(|account| html! { (account) })),
                ("Purchase order", operation.purchase_order_ref.as_ref().map(|it| html! { (it) })),
                ("Request", (!is_purchase).then(|| html! { code { (operation.tool) } })),
            ]))
        }
    }
}

/// Each product or package that the request names, with its budget.
fn lines(request: &Value, currency: Option<Currency>) -> Option<Markup> {
    let lists =
        ["purchases", "packages", "new_packages"].into_iter().filter_map(|name| request[name].as_array());
    let lines: Vec<_> = lists.flatten().collect();
    let list = html! {
        ul.lines {
            @for line in lines.iter().take(MAX_LINES) {
                li {
                    span.id { (line["product_id"].as_str().or(line["package_id"].as_str()).unwrap_or("Unnamed")) }
                    @if let Some(budget) = decimal(&line["budget"]) { " " span.n { (amount(budget, currency)) } }
                }
            }
            @if lines.len() > MAX_LINES { li { a href="?show=request" { "And " (lines.len() - MAX_LINES) " more" } } }
        }
    };
    (!lines.is_empty()).then_some(list)
}

fn day(time: &Value) -> String {
    match time.as_str() {
        None => "unchanged".into(),
        Some("asap") => "As soon as possible".into(),
        Some(text) => text
            .parse::<Timestamp>()
            .map_or(text.into(), |time| time.strftime("%Y-%m-%d %H:%M UTC").to_string()),
    }
}
