//! Valid requests and results, all for the account `acct-1`.

mod instance;

use std::{
    collections::HashMap,
    sync::{LazyLock, Mutex},
};

use adcp_ledger_protocol::{Release, Tool};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    goods::{BRAND, CURRENCY, FAR_FUTURE, FEED_VERSION, Goods, PRICING_OPTION, PRODUCTS, items},
    lock,
};

/// The account that every sample names.
pub const ACCOUNT: &str = "acct-1";

/// A media buy that the seller lets anyone change at any revision, so that a sample needs no purchase first.
pub const MEDIA_BUY_ID: &str = "sample-buy";

/// A `buy_products` request without an idempotency key. The reference's prefix picks the seller's behaviour.
pub fn buy(purchase_order_ref: &str) -> Value {
    json!({
        "account": {"account_id": ACCOUNT},
        "brand": {"domain": BRAND},
        "feed_version": FEED_VERSION,
        "purchases": [{"product_id": PRODUCTS[0], "pricing_option_id": PRICING_OPTION, "budget": 1000}],
        "purchase_order_ref": purchase_order_ref,
        "start_time": "asap",
        "end_time": FAR_FUTURE,
    })
}

/// Like [`buy`], with four targeted purchases: about 1 KB, and about 2.8 KB of result.
pub fn large_buy(purchase_order_ref: &str) -> Value {
    let purchase = |product: &str| {
        json!({
            "product_id": product,
            "pricing_option_id": PRICING_OPTION,
            "budget": 16_250.25,
            "pacing": "even",
            "targeting_overlay": {"geo_countries": ["US", "CA", "GB", "IE", "AU", "NZ", "DE", "FR"]},
        })
    };
    let mut request = buy(purchase_order_ref);
    request["name"] = "Spring launch: display, video, audio and connected TV in eight countries".into();
    request["pricing_version"] = "prices-1".into();
    request["purchases"] = PRODUCTS.map(purchase).into_iter().collect();
    request["total_budget"] = json!({"amount": 65_001, "currency": CURRENCY});
    request
}

/// A `create_media_buy` request without an idempotency key, valid in every release.
pub fn create_media_buy(po_number: &str) -> Value {
    let buy = buy(po_number);
    json!({
        "account": buy["account"],
        "brand": buy["brand"],
        "packages": buy["purchases"],
        "po_number": po_number,
        "start_time": buy["start_time"],
        "end_time": buy["end_time"],
    })
}

/// The result that the seller gives to a purchase, had it been booked at the start of 2027.
pub fn commitment(request: &Value, media_buy_id: &str) -> Value {
    let name = match (request.get("purchases"), request.get("proposal_terms_digest")) {
        (Some(_), _) => "buy_products",
        (None, Some(_)) => "accept_proposal",
        (None, None) => "create_media_buy",
    };
    let tool = Release::V3_2.tool(name).expect("3.2 has every purchase tool");
    let at = Timestamp::constant(1_798_761_600, 0);
    echo_context(Goods { tool, request, id: media_buy_id, at, currency: CURRENCY }.result(), request)
}

/// A small valid request for any write tool, with a new idempotency key.
pub fn request(tool: &Tool) -> Value {
    let mut request = match tool.name() {
        "buy_products" => buy("sample"),
        "create_media_buy" => create_media_buy("sample"),
        _ => generated(tool, Side::Request),
    };
    if tool.takes("account") {
        request["account"] = json!({"account_id": ACCOUNT});
    }
    if matches!(tool.name(), "control_media_buy" | "update_media_buy") {
        request["media_buy_id"] = MEDIA_BUY_ID.into();
    }
    request["idempotency_key"] = uuid::Uuid::new_v4().to_string().into();
    request
}

/// A valid successful result of `request`, without the echoed `context`.
pub fn result(tool: &Tool, request: &Value) -> Value {
    if tool.is_purchase() {
        return Goods { tool, request, id: MEDIA_BUY_ID, at: Timestamp::now(), currency: CURRENCY }.result();
    }
    let mut result = generated(tool, Side::Result);
    let (list, id) = match tool.name() {
        "sync_creatives" => ("creatives", "creative_id"),
        "sync_catalogs" => ("catalogs", "catalog_id"),
        "sync_audiences" => ("audiences", "audience_id"),
        _ => return result,
    };
    let ids = items(&request[list]).iter().filter_map(|item| item.get(id));
    result[list] = ids.map(|value| json!({id: value, "action": "created"})).collect();
    result
}

pub(crate) fn echo_context(mut response: Value, request: &Value) -> Value {
    if let Some(context) = request.get("context") {
        response["context"] = context.clone();
    }
    response
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Side {
    Request,
    Result,
}

/// Unpacking a schema takes milliseconds, so each instance is made once.
fn generated(tool: &Tool, side: Side) -> Value {
    type Made = HashMap<(Release, String, Side), Value>;
    static MADE: LazyLock<Mutex<Made>> = LazyLock::new(Mutex::default);
    let key = (tool.release(), tool.name().to_owned(), side);
    if let Some(made) = lock(&MADE).get(&key) {
        return made.clone();
    }
    let schema = if side == Side::Request { tool.request_schema() } else { tool.response_schema() };
    let made = instance::minimal(&schema, &extra_constraints(tool, side));
    lock(&MADE).entry(key).or_insert(made).clone()
}

/// Steers the generator where a schema's first alternative, or its conditions, need more than it sees.
fn extra_constraints(tool: &Tool, side: Side) -> Value {
    let required: &[&str] = match (tool.name(), side) {
        ("update_media_buy", Side::Request) => &["paused"],
        _ => &[],
    };
    json!({"required": required})
}
