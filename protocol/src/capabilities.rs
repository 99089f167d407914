//! What a seller declares through `get_adcp_capabilities`.

use std::time::Duration;

use serde_json::Value;

use crate::{json, signing::Profile};

const DAY: u64 = 86_400;
const WEEK: u64 = 7 * DAY;

/// What a seller promises to do with a write that it has seen before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Replay {
    /// It does not say, or claims support and names no window.
    Undeclared,
    /// It may execute the write again.
    Unsupported,
    /// It replays its first answer for this long.
    Window(Duration),
}

/// The declarations that decide how a seller may be written to.
#[derive(Debug, Clone)]
pub struct Capabilities {
    /// Whether a write may be sent again.
    pub replay: Replay,
    /// The releases that it lists. Some sellers list none.
    pub supported_versions: Vec<String>,
    /// How long it may keep retrying one callback: from a day to a week.
    pub webhook_horizon: Duration,
    /// Its `identity` object, or null.
    pub identity: Value,
    /// Its `webhook_signing` object, or null.
    pub webhook_signing: Value,
    /// Its `request_signing` object, or null.
    pub request_signing: Value,
    /// The whole response, or null if the seller has no such tool.
    pub response: Value,
}

/// How much a seller wants a request signed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Demand {
    None,
    Welcome,
    Required,
}

impl Capabilities {
    /// Reads a `get_adcp_capabilities` response. What is missing or malformed promises nothing.
    pub fn parse(response: &Value) -> Self {
        let idempotency = &response["adcp"]["idempotency"];
        let window = json::whole_number(&idempotency["replay_ttl_seconds"]);
        let horizon = json::whole_number(&response["webhook_signing"]["delivery_retry_horizon_seconds"]);
        Self {
            replay: match (idempotency["supported"].as_bool(), window) {
                (Some(true), Some(seconds @ 1..)) => Replay::Window(Duration::from_secs(seconds.min(WEEK))),
                (Some(false), _) => Replay::Unsupported,
                _ => Replay::Undeclared,
            },
            supported_versions: strings(&response["adcp"]["supported_versions"]).map(Into::into).collect(),
            webhook_horizon: Duration::from_secs(horizon.unwrap_or(DAY).clamp(DAY, WEEK)),
            identity: response["identity"].clone(),
            webhook_signing: response["webhook_signing"].clone(),
            request_signing: response["request_signing"].clone(),
            response: response.clone(),
        }
    }

    /// What AdCP requires a seller that calls back to declare, and this one does not. Sellers built on
    /// the official Python SDK leave some out, so they are reported and not enforced.
    pub fn onboarding_faults(&self) -> Vec<&'static str> {
        let signs = self.webhook_signing["supported"] == true;
        let algorithms = &self.webhook_signing["algorithms"];
        let media_buy = &self.response["media_buy"];
        let offers_webhooks = strings(&media_buy["reporting_delivery_methods"]).any(|it| it == "webhook")
            || media_buy["content_standards"]["supports_webhook_delivery"] == true
            || self.response["wholesale_feed_webhooks"]["supported"] == true;
        let faults = [
            (offers_webhooks && !signs, "it offers webhooks, and webhook_signing.supported is not true"),
            (signs && !self.identity["brand_json_url"].is_string(), "identity.brand_json_url is missing"),
            (
                signs && !self.identity["key_origins"]["webhook_signing"].is_string(),
                "identity.key_origins.webhook_signing is missing",
            ),
            (
                strings(algorithms).any(|name| !["ed25519", "ecdsa-p256-sha256"].contains(&name)),
                "webhook_signing.algorithms names one that AdCP does not allow",
            ),
        ];
        faults.into_iter().filter_map(|(is_broken, fault)| is_broken.then_some(fault)).collect()
    }

    pub(crate) fn verifies_signatures(&self) -> bool {
        self.request_signing["supported"] == true
    }

    /// What the seller's lists say of a JSON-RPC method and the tool that it calls.
    pub(crate) fn demand(&self, method: &str, tool: Option<&str>) -> Demand {
        let lists = |list: &str, name: &str| strings(&self.request_signing[list]).any(|item| item == name);
        let named = |tools, methods| tool.is_some_and(|tool| lists(tools, tool)) || lists(methods, method);
        if !self.verifies_signatures() {
            Demand::None
        } else if named("required_for", "protocol_methods_required_for") {
            Demand::Required
        } else if named("warn_for", "protocol_methods_warn_for")
            || named("supported_for", "protocol_methods_supported_for")
        {
            Demand::Welcome
        } else {
            Demand::None
        }
    }

    /// The versions that the seller advertises choose the profile, whatever release we pin.
    pub(crate) fn signing_profile(&self) -> Profile {
        let minor =
            |version: &String| version.strip_prefix("3.")?.split(['-', '.']).next()?.parse::<u32>().ok();
        if self.supported_versions.iter().filter_map(minor).any(|minor| minor >= 2) {
            Profile::Request32
        } else {
            Profile::Request31 { cover_digest: self.request_signing["covers_content_digest"] != "forbidden" }
        }
    }
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_seller_that_calls_back_leaves_undeclared_is_listed() {
        let faults = |response| Capabilities::parse(&response).onboarding_faults().len();
        let identity =
            json!({"brand_json_url": "https://a.example", "key_origins": {"webhook_signing": "a.example"}});
        assert_eq!(faults(json!({})), 0);
        assert_eq!(faults(json!({"media_buy": {"reporting_delivery_methods": ["webhook"]}})), 1);
        assert_eq!(faults(json!({"webhook_signing": {"supported": true}})), 2);
        assert_eq!(faults(json!({"webhook_signing": {"supported": true}, "identity": identity})), 0);
    }

    #[test]
    fn only_declared_support_with_a_window_allows_replay() {
        let replay = |declared| Capabilities::parse(&json!({"adcp": {"idempotency": declared}})).replay;
        let window = |seconds| Replay::Window(Duration::from_secs(seconds));
        assert_eq!(replay(json!({"supported": true, "replay_ttl_seconds": 3600.0})), window(3600));
        assert_eq!(replay(json!({"supported": true, "replay_ttl_seconds": 1e12})), window(WEEK));
        assert_eq!(replay(json!({"supported": false, "replay_ttl_seconds": 3600})), Replay::Unsupported);
        assert_eq!(replay(json!({"supported": true})), Replay::Undeclared);
        assert_eq!(replay(json!({"replay_ttl_seconds": 3600})), Replay::Undeclared);
        assert_eq!(replay(json!("yes")), Replay::Undeclared);
    }
}
