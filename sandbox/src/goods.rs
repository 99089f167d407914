//! What a purchase buys, worked out from its request alone, so that no result needs to be stored.

use adcp_ledger_protocol::{Release, Tool, json};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::{Value, json};

pub(crate) const CURRENCY: &str = "USD";
pub(crate) const CPM: f64 = 12.5;
pub(crate) const FEED_VERSION: &str = "feed-1";
pub(crate) const PRICING_OPTION: &str = "cpm-usd";
pub(crate) const PRODUCTS: [&str; 4] = ["display-1", "video-1", "audio-1", "ctv-1"];
pub(crate) const BRAND: &str = "advertiser.example";
pub(crate) const FAR_FUTURE: &str = "2099-01-01T00:00:00Z";

/// An object that takes its members without copying them, and leaves out the null ones.
pub(crate) fn object<const N: usize>(members: [(&str, Value); N]) -> Value {
    Value::Object(
        members.into_iter().filter(|(_, value)| !value.is_null()).map(|(k, v)| (k.into(), v)).collect(),
    )
}

/// The items of what should be an array.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn pricing(option: &Value, currency: &str) -> Value {
    json!({"pricing_option_id": option, "pricing_model": "cpm", "currency": currency, "fixed_price": CPM})
}

pub(crate) fn has_ended(status: &str) -> bool {
    matches!(status, "completed" | "rejected" | "canceled")
}

/// What may be done to a buy of this status.
pub(crate) fn actions(status: &str) -> Value {
    let action = |action| json!({"task": "control_media_buy", "action": action, "mode": "self_serve"});
    ["pause", "resume", "cancel"].into_iter().filter(|_| !has_ended(status)).map(action).collect()
}

/// One purchase.
pub(crate) struct Goods<'a> {
    pub(crate) tool: &'a Tool,
    pub(crate) request: &'a Value,
    pub(crate) id: &'a str,
    pub(crate) at: Timestamp,
    /// The seller's own currency.
    pub(crate) currency: &'a str,
}

impl Goods<'_> {
    /// The successful result, without the echoed `context`.
    pub(crate) fn result(&self) -> Value {
        let mut result = object([
            ("media_buy_id", self.id.into()),
            ("revision", 1.into()),
            ("confirmed_at", self.at.to_string().into()),
        ]);
        if self.tool.release() > Release::V3_0 {
            result["media_buy_status"] = "pending_creatives".into();
        }
        let Some(proposal) = self.proposal() else {
            result["packages"] = self.packages();
            return result;
        };
        let purchases = items(&proposal["commercial_terms"]["purchases"]).iter().enumerate();
        let bindings = purchases.map(|(index, purchase)| {
            json!({"purchase_index": index, "product_id": purchase["product_id"], "package_id": self.package_id(index)})
        });
        result["status"] = "completed".into();
        result["purchase_bindings"] = bindings.collect();
        result["available_actions"] = actions("pending_creatives");
        result["accepted_proposal"] = proposal;
        result
    }

    pub(crate) fn packages(&self) -> Value {
        let packages = self.lines().into_iter().enumerate().map(|(index, mut line)| {
            let mut member = |name: &'static str| (name, line[name].take());
            let id = ("package_id", self.package_id(index).into());
            object([
                id,
                member("product_id"),
                member("pricing_option_id"),
                member("budget"),
                member("context"),
            ])
        });
        packages.collect()
    }

    pub(crate) fn budget(&self) -> f64 {
        let lines = || self.lines().iter().filter_map(|line| line["budget"].as_f64()).sum();
        self.request["total_budget"]["amount"].as_f64().unwrap_or_else(lines)
    }

    pub(crate) fn currency(&self) -> &str {
        self.request["total_budget"]["currency"].as_str().unwrap_or(self.currency)
    }

    pub(crate) fn start(&self) -> Value {
        self.start_of(self.request).unwrap_or_else(|| self.at.to_string().into())
    }

    /// The accepted proposal, for the tools that have one.
    pub(crate) fn proposal(&self) -> Option<Value> {
        if self.tool.name() == "create_media_buy" {
            return None;
        }
        let request = self.request;
        let start = self.start();
        let end = request.get("end_time").cloned().unwrap_or(FAR_FUTURE.into());
        let mut purchases = self.lines();
        for purchase in &mut purchases {
            purchase["start_time"] = self.start_of(purchase).unwrap_or_else(|| start.clone());
            purchase["end_time"] = purchase.get("end_time").unwrap_or(&end).clone();
            if purchase.get("pricing").is_none() {
                purchase["pricing"] = pricing(&purchase["pricing_option_id"], self.currency());
            }
        }
        let brand = request.get("brand").unwrap_or(&request["account"]["brand"])["domain"].as_str();
        let terms = object([
            ("brand", json!({"domain": brand.unwrap_or(BRAND)})),
            ("purchases", purchases.into()),
            ("start_time", start),
            ("end_time", end),
            ("total_budget", request["total_budget"].clone()),
            ("purchase_order_ref", request["purchase_order_ref"].clone()),
            ("source_feed_version", request["feed_version"].clone()),
            ("source_pricing_version", request["pricing_version"].clone()),
        ]);
        let digest = || format!("sha256:{}", URL_SAFE_NO_PAD.encode(json::digest(&terms))).into();
        Some(object([
            (
                "proposal_id",
                request.get("proposal_id").cloned().unwrap_or_else(|| format!("prop_{}", self.id).into()),
            ),
            ("proposal_kind", "new_media_buy".into()),
            ("proposal_status", "accepted".into()),
            ("media_buy_id", self.id.into()),
            ("accepted_at", self.at.to_string().into()),
            ("name", request["name"].as_str().unwrap_or("Sandbox purchase").into()),
            ("terms_digest", request.get("proposal_terms_digest").cloned().unwrap_or_else(digest)),
            ("commercial_terms", terms),
        ]))
    }

    fn start_of(&self, flight: &Value) -> Option<Value> {
        flight.get("start_time").filter(|start| *start != "asap").cloned()
    }

    /// What was asked for. Any proposal is taken to be for the first product.
    fn lines(&self) -> Vec<Value> {
        let asked = items(self.request.get("purchases").unwrap_or(&self.request["packages"]));
        let lines: Vec<_> = asked.iter().filter(|line| line.is_object()).cloned().collect();
        if !lines.is_empty() {
            return lines;
        }
        let budget = self.request["total_budget"].get("amount").cloned().unwrap_or(1000.into());
        vec![json!({"product_id": PRODUCTS[0], "pricing_option_id": PRICING_OPTION, "budget": budget})]
    }

    fn package_id(&self, index: usize) -> String {
        format!("{}.{index}", self.id)
    }
}
