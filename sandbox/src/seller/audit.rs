//! What really happened at the seller.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::book::{BUY, Book, NATIVE, TASK, order_ref};
use crate::goods::items;

/// Everything that the seller saw and did under one idempotency key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OrderAudit {
    /// The key.
    pub idempotency_key: String,
    /// The order reference of its first request.
    pub order_ref: Option<String>,
    /// Authenticated write calls, replays and refusals included, resumes not.
    pub calls: usize,
    /// Calls and resumes that got past validation and replay.
    pub executions: usize,
    /// How many buys were made.
    pub media_buys_created: usize,
    /// Their ids.
    pub media_buy_ids: Vec<String>,
    /// The AdCP tasks that were opened.
    pub task_ids: Vec<String>,
    /// The A2A Tasks that were left open.
    pub a2a_task_ids: Vec<String>,
    /// Each distinct request, byte for byte as it arrived.
    pub bodies: Vec<String>,
    /// The request in each resume that arrived, accepted or not.
    pub resumes: Vec<Value>,
    /// Polls and `GetTask` calls.
    pub polls: usize,
    /// Each attempt at a callback or a native push.
    pub webhooks: Vec<Delivery>,
}

/// A media buy as it stands.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BuyAudit {
    /// Its id.
    pub media_buy_id: String,
    /// The order reference of its purchase.
    pub order_ref: Option<String>,
    /// Its status.
    pub status: String,
    /// False while it awaits approval, and if it never got it.
    pub confirmed: bool,
    /// Its revision.
    pub revision: u64,
    /// Its total budget.
    pub budget: f64,
    /// The currency of its budgets.
    pub currency: String,
    /// The budget of each package. A package's id is the buy's, a dot, and its position here.
    pub package_budgets: Vec<f64>,
    /// The idempotency key of each change that it took, oldest first. A change that ran twice is here twice.
    pub changes: Vec<String>,
}

/// One attempt to call the buyer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    /// The URL that was registered.
    pub url: String,
    /// The buyer's answer, if there was one.
    pub status: Option<u16>,
    /// Whether it was a native A2A push.
    pub native: bool,
}

/// Counts over the seller's whole life.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// Buys made on request.
    pub purchases: usize,
    /// Write calls.
    pub writes: usize,
    /// A2A resumes.
    pub resumes: usize,
    /// Calls of the poll tool.
    pub polls: usize,
    /// A2A `GetTask` calls.
    pub task_gets: usize,
    /// Calls of `get_media_buys`.
    pub readback_pages: usize,
    /// Calls of `get_media_buy_delivery`.
    pub delivery_reads: usize,
    /// Calls of `get_adcp_capabilities`.
    pub capability_reads: usize,
    /// MCP handshakes.
    pub handshakes: usize,
    /// Attempts at callbacks and pushes.
    pub callbacks: usize,
    /// Calls refused for their credential.
    pub unauthenticated: usize,
    /// Calls refused during an outage.
    pub turned_away: usize,
    /// OAuth tokens issued.
    pub tokens_issued: usize,
    /// Fetches of the JWKS.
    pub key_fetches: usize,
    /// Requests to the place that `redirect` points at.
    pub redirects_followed: usize,
}

impl Book {
    /// Keys are scoped by account, so a key that a second account also used gets a suffix.
    pub(super) fn audit(&self) -> BTreeMap<String, OrderAudit> {
        let mut audit = BTreeMap::new();
        for (position, order) in self.orders.iter().enumerate() {
            let taken = audit.contains_key(&*order.key);
            let name = if taken { format!("{}#{}", order.key, order.account) } else { order.key.to_string() };
            audit.insert(name, self.order_audit(position));
        }
        audit
    }

    /// Every buy that was made on request.
    pub(super) fn buy_audits(&self) -> Vec<BuyAudit> {
        let ordered = (0..self.buys.len()).filter(|buy| self.buys[*buy].order.is_some());
        ordered.map(|buy| self.buy_audit(buy)).collect()
    }

    pub(super) fn buy_audit(&self, position: usize) -> BuyAudit {
        let (buy, listed) = (&self.buys[position], self.listed(position));
        BuyAudit {
            media_buy_id: self.id(BUY, position),
            order_ref: order_ref(&self.unpack(&buy.request)).map(Into::into),
            status: buy.status.into(),
            confirmed: buy.confirmed.is_some(),
            revision: buy.revision(),
            budget: listed["total_budget"].as_f64().unwrap_or_default(),
            currency: listed["currency"].as_str().unwrap_or_default().into(),
            package_budgets: items(&listed["packages"])
                .iter()
                .filter_map(|it| it["budget"].as_f64())
                .collect(),
            changes: buy.changed_by.iter().map(|order| self.orders[*order].key.to_string()).collect(),
        }
    }

    pub(super) fn order_audit(&self, position: usize) -> OrderAudit {
        let order = &self.orders[position];
        let request = order.bodies.first().map(|body| self.unpack(body)).unwrap_or_default();
        let ids = |kind, native| {
            let tasks = order.tasks.iter().filter(|task| self.tasks[**task].native.is_some() == native);
            tasks.map(|task| self.id(kind, *task)).collect()
        };
        let push = order.tasks.iter().find_map(|task| self.tasks[*task].native.as_ref()?.push.as_ref());
        let webhooks = order.deliveries.iter().map(|&(status, native)| {
            let route = push.filter(|_| native).unwrap_or(&request["push_notification_config"]);
            Delivery { url: route["url"].as_str().unwrap_or_default().into(), status, native }
        });
        OrderAudit {
            idempotency_key: order.key.to_string(),
            order_ref: order_ref(&request).map(Into::into),
            calls: order.calls as usize,
            executions: order.executions as usize,
            media_buys_created: order.buys.len(),
            media_buy_ids: order.buys.iter().map(|buy| self.id(BUY, *buy)).collect(),
            task_ids: ids(TASK, false),
            a2a_task_ids: ids(NATIVE, true),
            bodies: order
                .bodies
                .iter()
                .map(|body| String::from_utf8_lossy(&self.bytes(body)).into())
                .collect(),
            resumes: order.resumes.iter().map(|resume| self.unpack(resume)).collect(),
            polls: order.polls as usize,
            webhooks: webhooks.collect(),
        }
    }
}
