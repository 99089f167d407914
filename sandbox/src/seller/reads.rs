//! The tools that change nothing.

use adcp_ledger_protocol::{Release, json};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    DeliveryDefault, Replay, SellerOptions, Shared,
    book::{BUY, Book},
    effects::error,
};
use crate::goods::{CPM, FEED_VERSION, PRICING_OPTION, PRODUCTS, actions, has_ended, items, object, pricing};

const DEFAULT_PAGE: usize = 50;

pub(super) fn products(currency: &str) -> Value {
    let product = |id| json!({"product_id": id, "name": id, "pricing_options": [pricing(&PRICING_OPTION.into(), currency)]});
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
        let now = Timestamp::now();
        let age = |buy: usize| now.duration_since(self.buys[buy].created).unsigned_abs().as_millis();
        let mut buys =
            self.select(query, account, start).filter(|(_, buy)| age(*buy) >= options.list_lag_ms.into());
        let page = buys.by_ref().take(asked.unwrap_or(DEFAULT_PAGE).min(options.page_size));
        let page = page.map(|(_, buy)| abridge(self.listing(buy, history, release), options)).collect();
        let next = buys.next().map(|(place, _)| place.to_string());
        let pagination = object([("has_more", next.is_some().into()), ("cursor", next.into())]);
        Ok(object([("status", "completed".into()), ("media_buys", page), ("pagination", pagination)]))
    }

    /// All that can be listed of a buy.
    pub(super) fn listed(&self, position: usize) -> Value {
        self.listing(position, 0, Release::V3_2)
    }

    fn listing(&self, position: usize, history: usize, release: Release) -> Value {
        let (buy, id) = (&self.buys[position], self.id(BUY, position));
        let request = self.unpack(&buy.request);
        let goods = buy.goods(&request, &id, &self.currency);
        let proposal = goods.proposal().filter(|_| release >= Release::V3_2).unwrap_or_default();
        let revisions: Vec<_> =
            [&(buy.created, "created")].into_iter().chain(&buy.history).copied().collect();
        let newest_first = revisions.iter().enumerate().rev().take(history);
        let entries = newest_first
            .map(|(n, (at, action))| json!({"revision": n + 1, "timestamp": at, "action": action}));
        let account = self.account_references[buy.account].get("account_id");
        let account = account.map(|id| json!({"account_id": id, "name": id, "status": "active"}));
        let mut listing = object([
            ("media_buy_id", id.as_str().into()),
            ("account", account.into()),
            ("status", buy.status.into()),
            ("revision", buy.revision().into()),
            ("currency", goods.currency().into()),
            ("total_budget", goods.budget().into()),
            ("start_time", goods.start()),
            ("end_time", request["end_time"].clone()),
            ("created_at", json!(buy.created)),
            ("updated_at", json!(revisions.last().map(|(at, _)| at))),
            ("packages", goods.packages()),
            ("context", request["context"].clone()),
            ("history", (history > 0).then(|| entries.collect::<Value>()).into()),
            ("available_actions", (!proposal.is_null()).then(|| actions(buy.status)).into()),
            ("accepted_proposal_id", proposal["proposal_id"].clone()),
            ("accepted_proposal_terms_digest", proposal["terms_digest"].clone()),
            ("accepted_proposal", proposal),
        ]);
        listing["confirmed_at"] = json!(buy.confirmed);
        for (name, value) in &buy.changed {
            listing[name] = value.clone();
        }
        listing
    }

    /// All of a buy's delivery is put down to its first package.
    pub(super) fn delivery(&mut self, query: &Value, options: &SellerOptions) -> Value {
        self.totals.delivery_reads += 1;
        let account = query.get("account").map(|account| self.account(account));
        let mut query = query.clone();
        if options.delivery_default == DeliveryDefault::ActiveBuys && query["status_filter"].is_null() {
            query["status_filter"] = "active".into();
        }
        let now = Timestamp::now();
        let asked = query["start_date"].as_str().and_then(|day| format!("{day}T00:00:00Z").parse().ok());
        let recent = options.delivery_default == DeliveryDefault::Last30Days;
        let since = asked.or(recent.then(|| now - SignedDuration::from_hours(30 * 24)));
        let deliveries = self
            .select(&query, account, 0)
            .map(|(_, buy)| self.delivery_of(buy, since, options.package_finality));
        let (deliveries, starts): (Vec<_>, Vec<_>) = deliveries.unzip();
        let start = since.or(starts.into_iter().min()).unwrap_or(now);
        object([
            ("status", "completed".into()),
            ("reporting_period", json!({"start": start, "end": now})),
            ("currency", self.currency.as_str().into()),
            ("media_buy_deliveries", deliveries.into()),
        ])
    }

    /// A buy's entry in a delivery report, and when its flight started.
    fn delivery_of(&self, position: usize, since: Option<Timestamp>, on_package: bool) -> (Value, Timestamp) {
        let (buy, id) = (&self.buys[position], self.id(BUY, position));
        let request = self.unpack(&buy.request);
        let goods = buy.goods(&request, &id, &self.currency);
        let start = goods.start().as_str().and_then(|start| start.parse().ok()).unwrap_or(buy.created);
        let left_out =
            since.filter(|since| *since > start).map(|_| buy.delivered_earlier).unwrap_or_default();
        let spend = buy.delivered.spend - left_out.spend;
        let impressions = buy.delivered.impressions.saturating_sub(left_out.impressions);
        let mut delivery = json!({
            "media_buy_id": id,
            "status": buy.status,
            "totals": {"spend": spend, "impressions": impressions},
            "by_package": [{
                "package_id": format!("{id}.0"),
                "spend": spend,
                "impressions": impressions,
                "pricing_model": "cpm",
                "rate": CPM,
                "currency": goods.currency(),
            }],
        });
        match on_package {
            true => delivery["by_package"][0]["is_final"] = buy.finalized.into(),
            false => delivery["is_final"] = has_ended(buy.status).into(),
        }
        (delivery, start.min(buy.created))
    }
}

/// Leaves out what this seller does not list.
fn abridge(mut listing: Value, options: &SellerOptions) -> Value {
    if options.sparse_listing {
        let packages = items(&listing["packages"]).iter().map(|it| json!({"package_id": it["package_id"]}));
        let packages = ("packages", packages.collect());
        let [id, status, currency, budget] =
            ["media_buy_id", "status", "currency", "total_budget"].map(|name| (name, listing[name].take()));
        return object([id, status, currency, budget, packages]);
    }
    if let Some(members) = listing.as_object_mut().filter(|_| !options.readback_context) {
        members.remove("context");
    }
    listing
}
