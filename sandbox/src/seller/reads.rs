//! The tools that change nothing.

use adcp_ledger_protocol::{Release, json};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Replay, SellerOptions, Shared,
    book::{BUY, Book},
    effects::error,
};
use crate::goods::{
    CPM, CURRENCY, FEED_VERSION, PRICING_OPTION, PRODUCTS, actions, has_ended, items, object, pricing,
};

const DEFAULT_PAGE: usize = 50;

pub(super) fn products() -> Value {
    let product =
        |id| json!({"product_id": id, "name": id, "pricing_options": [pricing(&PRICING_OPTION.into())]});
    json!({"outcome": "listed", "products": PRODUCTS.map(product), "feed_version": FEED_VERSION, "cache_scope": "public"})
}

impl Shared {
    pub(super) fn capabilities(&self, origin: &str) -> Value {
        self.book().totals.capability_reads += 1;
        let options = &self.options;
        let idempotency = match options.replay {
            Replay::Declared => json!({"supported": true, "replay_ttl_seconds": options.replay_ttl_seconds}),
            Replay::Unsupported => json!({"supported": false}),
            Replay::Undeclared => Value::Null,
        };
        let versions = ("supported_versions", json!(options.releases));
        let mut capabilities = json!({
            "status": "completed",
            "adcp": object([("major_versions", json!([3])), versions, ("idempotency", idempotency)]),
            "supported_protocols": ["media_buy"],
            "account": {"supported_billing": ["operator"]},
            "media_buy": {"features": {"canonical_creatives": true}},
            "webhook_signing": {"supported": false, "legacy_hmac_fallback": true},
        });
        if self.newest_release() >= Release::V3_2 {
            let lifecycle = ["list_products", "buy_products", "accept_proposal", "control_media_buy"];
            capabilities["media_buy"]["lifecycle_tools"] =
                lifecycle.into_iter().filter(|t| self.offers(t)).collect();
        }
        if options.signed_callbacks {
            capabilities["webhook_signing"] = json!({
                "supported": true,
                "profile": "adcp/webhook-signing/v1",
                "algorithms": ["ed25519"],
                "legacy_hmac_fallback": true,
                "delivery_retry_horizon_seconds": 86_400,
            });
        }
        // The schema admits only HTTPS here. Over HTTP a buyer finds brand.json at its well-known place.
        if options.signed_callbacks && origin.starts_with("https://") {
            capabilities["identity"] = json!({
                "brand_json_url": format!("{origin}/.well-known/brand.json"),
                "key_origins": {"webhook_signing": origin},
            });
        }
        if let Value::Object(members) = &mut capabilities {
            members.extend(options.capabilities.clone());
            members.retain(|_, value| !value.is_null());
        }
        capabilities
    }
}

impl Book {
    /// The buys that a query asks for, each with its place in the listing, from place `start` on.
    fn select<'a>(
        &'a self,
        query: &'a Value,
        account: Option<usize>,
        start: usize,
    ) -> impl Iterator<Item = (usize, usize)> {
        let ids = query["media_buy_ids"].as_array();
        let count = ids.map(Vec::len).or(account.map(|account| self.accounts[account].len()));
        let at = move |place: usize| match (ids, account) {
            (Some(ids), _) => self.find(BUY, ids[place].as_str()?),
            (None, Some(account)) => Some(self.accounts[account][place]),
            (None, None) => Some(place),
        };
        let buys =
            (start..count.unwrap_or(self.buys.len())).filter_map(move |place| Some((place, at(place)?)));
        buys.filter(move |(_, buy)| {
            let buy = &self.buys[*buy];
            let listed = match &query["status_filter"] {
                Value::Null => ids.is_some() || buy.status == "active",
                filter => filter == buy.status || items(filter).iter().any(|status| status == buy.status),
            };
            listed && account.is_none_or(|account| account == buy.account)
        })
    }

    pub(super) fn media_buys(
        &mut self,
        query: &Value,
        release: Release,
        options: &SellerOptions,
    ) -> Result<Value, Value> {
        self.totals.readback_pages += 1;
        let account = query.get("account").map(|account| self.account(account));
        let cursor =
            query["pagination"].get("cursor").map_or(Some(0), |cursor| cursor.as_str()?.parse().ok());
        let start = cursor.ok_or_else(|| error("INVALID_REQUEST", "That cursor is not one of ours"))?;
        let asked = json::whole_number(&query["pagination"]["max_results"]).map(|size| size as usize);
        if asked.is_some_and(|size| !(1..=100).contains(&size)) {
            return Err(error("INVALID_REQUEST", "pagination.max_results is between 1 and 100"));
        }
        let history = json::whole_number(&query["include_history"]).unwrap_or(0) as usize;
        let mut buys = self.select(query, account, start);
        let page = buys.by_ref().take(asked.unwrap_or(DEFAULT_PAGE).min(options.page_size));
        let page = page.map(|(_, buy)| self.listing(buy, history, release, options)).collect();
        let next = buys.next().map(|(place, _)| place.to_string());
        let pagination = object([("has_more", next.is_some().into()), ("cursor", next.into())]);
        Ok(object([("status", "completed".into()), ("media_buys", page), ("pagination", pagination)]))
    }

    fn listing(&self, position: usize, history: usize, release: Release, options: &SellerOptions) -> Value {
        let (buy, id) = (&self.buys[position], self.id(BUY, position));
        let request = self.unpack(&buy.request);
        let goods = buy.goods(&request, &id);
        let proposal = goods.proposal().filter(|_| release >= Release::V3_2).unwrap_or_default();
        let revisions: Vec<_> =
            [&(buy.created, "created")].into_iter().chain(&buy.history).copied().collect();
        let newest_first = revisions.iter().enumerate().rev().take(history);
        let entries = newest_first
            .map(|(n, (at, action))| json!({"revision": n + 1, "timestamp": at, "action": action}));
        let mut listing = object([
            ("media_buy_id", id.as_str().into()),
            ("status", buy.status.into()),
            ("revision", buy.revision().into()),
            ("currency", CURRENCY.into()),
            ("total_budget", goods.budget().into()),
            ("end_time", request["end_time"].clone()),
            ("confirmed_at", json!(buy.created)),
            ("created_at", json!(buy.created)),
            ("updated_at", json!(revisions.last().map(|(at, _)| at))),
            ("packages", goods.packages()),
            ("context", options.readback_context.then(|| request["context"].clone()).into()),
            ("history", (history > 0).then(|| entries.collect::<Value>()).into()),
            ("available_actions", (!proposal.is_null()).then(|| actions(buy.status)).into()),
            ("accepted_proposal_id", proposal["proposal_id"].clone()),
            ("accepted_proposal_terms_digest", proposal["terms_digest"].clone()),
            ("accepted_proposal", proposal),
        ]);
        for (name, value) in &buy.changed {
            listing[name] = value.clone();
        }
        listing
    }

    /// All of a buy's delivery is put down to its first package.
    pub(super) fn delivery(&mut self, query: &Value) -> Value {
        self.totals.delivery_reads += 1;
        let account = query.get("account").map(|account| self.account(account));
        let deliveries = self.select(query, account, 0).map(|(_, position)| {
            let (buy, id) = (&self.buys[position], self.id(BUY, position));
            json!({
                "media_buy_id": id,
                "status": buy.status,
                "is_final": has_ended(buy.status),
                "totals": {"spend": buy.spend, "impressions": buy.impressions},
                "by_package": [{
                    "package_id": format!("{id}.0"),
                    "spend": buy.spend,
                    "impressions": buy.impressions,
                    "pricing_model": "cpm",
                    "rate": CPM,
                    "currency": CURRENCY,
                }],
            })
        });
        let now = Timestamp::now();
        object([
            ("status", "completed".into()),
            (
                "reporting_period",
                json!({"start": self.buys.first().map_or(now, |buy| buy.created), "end": now}),
            ),
            ("currency", CURRENCY.into()),
            ("media_buy_deliveries", deliveries.collect()),
        ])
    }
}
