//! The write tools: their schemas, from the manifest, and what identifies each one's commitment.

use std::fmt;

use serde::Deserialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::{Release, Violation, json, schema::Schema};

/// The members of a result that say what was committed. `list/member` takes that member of each item.
/// A tool without a row is identified by its whole result, less [`NOT_IDENTITY`].
const IDENTITIES: &[(&str, &[&str])] = &[
    ("buy_products", &["media_buy_id", "revision", "accepted_proposal", "purchase_bindings"]),
    ("accept_proposal", &["media_buy_id", "revision", "accepted_proposal", "purchase_bindings"]),
    ("create_media_buy", &["media_buy_id", "revision", "packages/package_id"]),
    ("control_media_buy", &["media_buy_id", "revision"]),
    ("update_media_buy", &["media_buy_id", "revision"]),
    ("sync_creatives", &["creatives/creative_id", "creatives/action"]),
    ("sync_catalogs", &["catalogs/catalog_id", "catalogs/action"]),
    ("sync_audiences", &["audiences/audience_id", "audiences/action"]),
    ("request_proposals", &["outcome", "proposals/proposal_id"]),
    ("refine_proposals", &["results"]),
    ("decline_proposals", &["results"]),
];

/// Members that differ between two tellings of one commitment.
const NOT_IDENTITY: &[&str] = &[
    "adcp_major_version",
    "adcp_version",
    "available_actions",
    "confirmed_at",
    "context",
    "context_id",
    "ext",
    "implementation_date",
    "media_buy_status",
    "message",
    "name",
    "replayed",
    "status",
    "task_id",
    "timestamp",
    "valid_actions",
    "warnings",
];

/// A tool that mutates and requires an idempotency key, as one release defines it.
#[derive(Deserialize)]
pub struct Tool {
    #[serde(skip)]
    name: String,
    #[serde(skip)]
    release: Release,
    request: Schema,
    response: Schema,
    request_members: Vec<String>,
    response_members: Vec<String>,
    #[serde(default)]
    governed: bool,
}

impl Tool {
    /// The tools whose success creates a media buy.
    pub const PURCHASES: &[&str] = &["buy_products", "accept_proposal", "create_media_buy"];

    pub(crate) fn place(&mut self, name: &str, release: Release) {
        (self.name, self.release) = (name.into(), release);
    }

    /// The name on the wire.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The release that this definition belongs to.
    pub fn release(&self) -> Release {
        self.release
    }

    /// Whether success creates a media buy.
    pub fn is_purchase(&self) -> bool {
        Self::PURCHASES.contains(&self.name())
    }

    /// Whether AdCP marks it `x-governed-commitment`. The mark came with 3.2, and holds for the same tool before.
    pub fn may_commit_money(&self) -> bool {
        Release::V3_2.tool(&self.name).is_some_and(|tool| tool.governed)
    }

    /// Whether the request schema declares this top-level member.
    pub fn takes(&self, member: &str) -> bool {
        self.request_members.iter().any(|declared| declared == member)
    }

    /// Whether the response schema declares this top-level member, apart from the envelope.
    pub fn returns(&self, member: &str) -> bool {
        self.response_members.iter().any(|declared| declared == member)
    }

    /// Validates a whole request.
    pub fn check_request(&self, request: &Value) -> Result<(), Vec<Violation>> {
        self.request.check(self.release, request)
    }

    /// Validates a response whose envelope fields have been set aside.
    pub fn check_response(&self, response: &Value) -> Result<(), Vec<Violation>> {
        self.response.check(self.release, response)
    }

    pub(crate) fn response_violations(&self, response: &Value, max: usize) -> Vec<Violation> {
        self.response.violations(self.release, response, max)
    }

    /// The request schema as one self-contained JSON Schema document.
    pub fn request_schema(&self) -> Value {
        self.request.document(self.release)
    }

    /// The response schema as one self-contained JSON Schema document.
    pub fn response_schema(&self) -> Value {
        self.response.document(self.release)
    }

    /// SHA-256 over the canonical commitment identity of a successful result.
    pub fn fingerprint(&self, result: &Map<String, Value>) -> [u8; 32] {
        let Some((_, paths)) = IDENTITIES.iter().find(|(name, _)| *name == self.name) else {
            let members = result.iter().map(|(key, value)| (key.as_str(), value));
            let identity = members.filter(|(key, _)| !NOT_IDENTITY.contains(key));
            return Sha256::digest(json::canonical_object(identity)).into();
        };
        let lists = project_lists(paths, result);
        let whole = paths.iter().filter_map(|path| Some((*path, result.get(*path)?)));
        let lists = lists.iter().map(|(name, items)| (*name, items));
        Sha256::digest(json::canonical_object(whole.chain(lists))).into()
    }
}

/// Each list named by a `list/member` path, cut down to those members and sorted: order commits nothing.
fn project_lists<'a>(paths: &[&'a str], result: &Map<String, Value>) -> Vec<(&'a str, Value)> {
    let steps: Vec<_> = paths.iter().filter_map(|path| path.split_once('/')).collect();
    let lists = steps.chunk_by(|a, b| a.0 == b.0).map(|steps| {
        let items = result.get(steps[0].0).and_then(Value::as_array).into_iter().flatten();
        let project =
            |item: &Value| steps.iter().map(|(_, member)| (*member, item[member].clone())).collect();
        let mut items: Vec<Value> = items.map(project).collect();
        items.sort_by_cached_key(Value::to_string);
        (steps[0].0, items.into())
    });
    lists.collect()
}

impl fmt::Debug for Tool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} (AdCP {})", self.name, self.release)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn fingerprint(tool: &str, result: Value) -> [u8; 32] {
        Release::V3_2.tool(tool).unwrap().fingerprint(result.as_object().unwrap())
    }

    #[test]
    fn every_schema_of_every_release_compiles_and_refuses_an_empty_request() {
        assert_eq!(Release::V3_2.tools().count(), 39);
        for tool in Release::ALL.into_iter().flat_map(Release::tools) {
            let violations = tool.check_request(&json!({})).unwrap_err();
            assert!(violations.contains(&Violation::new("/idempotency_key", "is required")), "{tool:?}");
            assert!(tool.check_response(&json!(7)).is_err(), "{tool:?}");
        }
    }

    #[test]
    fn every_identity_names_members_that_its_tool_returns() {
        for (name, paths) in IDENTITIES {
            let tool = Release::V3_2.tool(name).unwrap();
            assert!(paths.iter().all(|path| tool.returns(path.split('/').next().unwrap())), "{name}");
        }
    }

    #[test]
    fn a_violation_points_at_the_member_and_does_not_quote_it() {
        let request = json!({"idempotency_key": "short secret", "purchases": [{"budget": -1}]});
        let violations = Release::V3_2.tool("buy_products").unwrap().check_request(&request).unwrap_err();
        assert!(violations.iter().any(|violation| violation.pointer == "/purchases/0/budget"));
        assert!(!format!("{violations:?}").contains("short secret"));
    }

    #[test]
    fn two_tellings_of_one_commitment_share_a_fingerprint() {
        let package = |id: &str, paused: bool| json!({"package_id": id, "paused": paused});
        let first = json!({"media_buy_id": "m", "revision": 1, "packages": [package("a", false), package("b", false)]});
        let again = json!({"media_buy_id": "m", "revision": 1.0, "packages": [package("b", true), package("a", true)], "replayed": true});
        let other = json!({"media_buy_id": "m", "revision": 1, "packages": [package("a", false)]});
        assert_eq!(fingerprint("create_media_buy", first.clone()), fingerprint("create_media_buy", again));
        assert_ne!(fingerprint("create_media_buy", first), fingerprint("create_media_buy", other));
    }
}
