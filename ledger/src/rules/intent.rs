//! What a request does, and which things it writes to.

use adcp_ledger_protocol::Tool;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::Value;

use super::{
    listing::items,
    machine::{Intent, Stop, Token},
};

/// Members that route or explain a change, and ask for nothing.
const NOT_INSTRUCTIONS: [&str; 12] = [
    "account",
    "adcp_major_version",
    "adcp_version",
    "cancellation_reason",
    "context",
    "ext",
    "governance_context",
    "idempotency_key",
    "media_buy_id",
    "package_id",
    "push_notification_config",
    "revision",
];

/// The tools that overwrite named things: the list that holds them, if there are several, and the member that names one.
const OVERWRITES: [(&str, Option<&str>, &str); 11] = [
    ("sync_creatives", Some("creatives"), "creative_id"),
    ("sync_audiences", Some("audiences"), "audience_id"),
    ("sync_catalogs", Some("catalogs"), "catalog_id"),
    ("sync_event_sources", Some("event_sources"), "event_source_id"),
    ("sync_plans", Some("plans"), "plan_id"),
    ("update_property_list", None, "list_id"),
    ("delete_property_list", None, "list_id"),
    ("update_collection_list", None, "list_id"),
    ("delete_collection_list", None, "list_id"),
    ("update_content_standards", None, "standards_id"),
    ("update_rights", None, "rights_id"),
];

/// A request that names more things than this is ordered only against others that do.
const MAX_THINGS: usize = 1000;

pub(crate) fn is_instruction(member: &str) -> bool {
    !NOT_INSTRUCTIONS.contains(&member)
}

/// What a request does. `names_a_buy` says that it is about a media buy that exists.
pub fn of_request(tool: &Tool, request: &Value, names_a_buy: bool) -> Intent {
    if !names_a_buy {
        return if tool.is_purchase() { Intent::Purchase } else { Intent::Other };
    }
    let members = request.as_object().into_iter().flatten();
    let mut asked = members.filter(|(name, _)| is_instruction(name)).peekable();
    let is_stop = asked.peek().is_some()
        && asked.all(|(name, value)| matches!(name.as_str(), "paused" | "canceled") && *value == true);
    if let Some(stop) = stop_in(request).filter(|_| is_stop) {
        return Intent::Stop { stop, is_ledgers: false };
    }
    let adds = tool.is_purchase() || !items(&request["new_packages"]).is_empty();
    Intent::Change { resumes: request["paused"] == false, adds }
}

/// Whether a request pauses or cancels its buy, whatever else it does.
pub(crate) fn stop_in(request: &Value) -> Option<Stop> {
    let asks = |member: &str| request[member] == true;
    asks("canceled").then_some(Stop::Cancel).or(asks("paused").then_some(Stop::Pause))
}

/// The things other than media buys that a request overwrites, each as its kind and its name.
pub(crate) fn overwritten<'a>(tool: &str, request: &'a Value) -> Vec<(&'static str, &'a str)> {
    let Some((_, list, member)) = OVERWRITES.iter().find(|(name, ..)| *name == tool) else {
        return Vec::new();
    };
    let things = list.map_or(std::slice::from_ref(request), |list| items(&request[list]));
    match things.len() {
        _ if request["dry_run"] == true => Vec::new(),
        0..=MAX_THINGS => {
            things.iter().filter_map(|thing| Some((*member, thing[member].as_str()?))).collect()
        }
        _ => vec![(member, "")],
    }
}

/// Reads when a governance token expires. It is the seller who verifies it.
pub(crate) fn governance_token(token: &str) -> Token {
    let claims = token.split('.').nth(1).and_then(|claims| BASE64_URL_SAFE_NO_PAD.decode(claims).ok());
    let expiry = claims.and_then(|claims| serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64());
    Token { expires_at: expiry.and_then(|seconds| Timestamp::from_second(seconds as i64).ok()) }
}

#[cfg(test)]
mod tests {
    use adcp_ledger_protocol::Release;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_stop_has_nothing_else_in_it() {
        let intent = |request| of_request(Release::V3_2.tool("update_media_buy").unwrap(), &request, true);
        let stop = |stop| Intent::Stop { stop, is_ledgers: false };
        assert_eq!(intent(json!({"media_buy_id": "b", "revision": 2, "paused": true})), stop(Stop::Pause));
        assert_eq!(intent(json!({"canceled": true, "cancellation_reason": "late"})), stop(Stop::Cancel));
        assert_eq!(intent(json!({"paused": false})), Intent::Change { resumes: true, adds: false });
        assert_eq!(
            intent(json!({"paused": true, "new_packages": [{}]})),
            Intent::Change { resumes: false, adds: true }
        );
        assert!(!intent(json!({"media_buy_id": "b"})).is_stop());
    }
}
