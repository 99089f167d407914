//! The natural key of a write whose agent names none.
//!
//! An agent that plans an order again changes its idempotency key, and often its start time, budget,
//! names and the order of its lists. None of those is in the key.

use adcp_ledger_protocol::{Tool, json};
use jiff::{Timestamp, tz::Offset};
use serde_json::{Value, json};

use super::{
    ids::{is_plain_text, short_digest},
    natural_key::fold,
};

/// How much of a purchase order is shown in the key. All of it is in the digest.
const SHOWN_CHARS: usize = 64;

/// For a purchase: its purchase order, the day on which its flight ends, and a digest of those, the
/// account, the brand, and the proposal or the products with their targeting. Any other write holds
/// no key, so it is only labelled, with its media buy or its tool.
pub fn derived_key(tool: &Tool, request: &Value) -> String {
    if !tool.is_purchase() {
        return request["media_buy_id"]
            .as_str()
            .filter(|id| is_plain_text(id.trim()))
            .unwrap_or(tool.name())
            .into();
    }
    let account = &request["account"];
    let order = request["purchase_order_ref"].as_str().or(request["po_number"].as_str());
    let order = order.map(fold).filter(|order| !order.is_empty());
    let end = request["end_time"].as_str().and_then(|end| end.parse::<Timestamp>().ok());
    let day = end.map(|end| Offset::UTC.to_datetime(end).date().to_string());
    let lines = request["purchases"].as_array().or(request["packages"].as_array()).into_iter().flatten();
    let products =
        lines.map(|line| json!({"product": line["product_id"], "targeting": line["targeting_overlay"]}));
    let brand = |it: &Value| json!({"domain": it["domain"], "id": it["brand_id"]});
    let identity = json!({
        "account": {
            "id": account["account_id"],
            "brand": brand(&account["brand"]),
            "operator": account["operator"],
            "unit": account["operator_unit"]["id"],
            "sandbox": account["sandbox"].as_bool().filter(|is_sandbox| *is_sandbox),
        },
        "brand": brand(request.get("brand").unwrap_or(&account["brand"])),
        "order": order,
        "goods": request.get("proposal_id").cloned().unwrap_or_else(|| products.collect()),
        "day": day,
    });
    let digest = short_digest(&[&json::canonical(&essence(identity))]).simple().to_string();
    let shown = order.map(|order| order.chars().filter(|it| !it.is_control()).take(SHOWN_CHARS).collect());
    [shown, day, Some(digest)].into_iter().flatten().collect::<Vec<_>>().join("/")
}

/// A value without what a planner varies idly: the order of a list, repeats in it, and members that are empty.
fn essence(value: Value) -> Value {
    match value {
        Value::Array(items) => {
            let mut items: Vec<_> = items.into_iter().map(essence).collect();
            items.sort_by_cached_key(json::canonical);
            items.dedup();
            if items.is_empty() { Value::Null } else { items.into() }
        }
        Value::Object(members) => {
            let members = members.into_iter().map(|(name, member)| (name, essence(member)));
            let members: serde_json::Map<_, _> = members.filter(|(_, member)| !member.is_null()).collect();
            if members.is_empty() { Value::Null } else { members.into() }
        }
        plain => plain,
    }
}

#[cfg(test)]
mod tests {
    use adcp_ledger_protocol::Release;

    use super::*;

    fn key(tool: &str, changes: Value) -> String {
        let mut request = json!({
            "idempotency_key": "first",
            "account": {"account_id": "acct-1"},
            "brand": {"domain": "shoes.example"},
            "purchase_order_ref": "PO-7",
            "purchases": [line("tv", &["US", "CA"], 100), line("radio", &[], 200)],
            "start_time": "asap",
            "end_time": "2099-01-31T12:00:00Z",
        });
        let members = request.as_object_mut().unwrap();
        members.extend(changes.as_object().unwrap().clone());
        members.retain(|_, member| !member.is_null());
        derived_key(Release::V3_2.tool(tool).unwrap(), &request)
    }

    fn line(product: &str, countries: &[&str], budget: u32) -> Value {
        json!({"product_id": product, "budget": budget, "targeting_overlay": {"geo_countries": countries}})
    }

    #[test]
    fn an_order_that_is_planned_again_has_the_same_key() {
        let first = key("buy_products", json!({}));
        assert!(first.starts_with("po-7/2099-01-31/"), "{first}");
        let lines = json!([{"product_id": "radio", "budget": 5}, line("tv", &["CA", "US"], 7), line("radio", &[], 1)]);
        for changes in [
            json!({"idempotency_key": "second", "name": "Spring", "start_time": "2098-01-01T00:00:00Z"}),
            json!({"purchases": lines}),
            json!({"purchase_order_ref": " po\u{200b}-7"}),
            json!({"end_time": "2099-02-01T01:59:59+02:00"}),
            json!({"brand": {"domain": "shoes.example", "industries": ["retail"]}}),
        ] {
            assert_eq!(key("buy_products", changes.clone()), first, "{changes}");
        }
        let older =
            json!({"purchases": null, "packages": lines, "purchase_order_ref": null, "po_number": "PO-7"});
        assert_eq!(key("create_media_buy", older), first);
    }

    #[test]
    fn the_other_buys_of_a_blanket_purchase_order_have_other_keys() {
        let keys = [
            json!({}),
            json!({"account": {"account_id": "acct-2"}}),
            json!({"brand": {"domain": "shoes.example", "brand_id": "kids"}}),
            json!({"purchase_order_ref": null}),
            json!({"purchases": [line("tv", &["US", "CA"], 100)]}),
            json!({"purchases": [line("tv", &[], 100), line("radio", &["US", "CA"], 200)]}),
            json!({"end_time": "2099-02-01T00:00:00Z"}),
            json!({"proposal_id": "p1"}),
            json!({"proposal_id": "p2"}),
        ]
        .map(|changes| key("buy_products", changes));
        assert_eq!(std::collections::HashSet::from(keys.clone()).len(), keys.len(), "{keys:#?}");
    }

    #[test]
    fn any_purchase_order_gives_a_key_that_can_be_stored() {
        let key = key("buy_products", json!({"purchase_order_ref": "\u{1f600}\u{0}".repeat(500)}));
        assert!(is_plain_text(&key), "{key}");
    }
}
