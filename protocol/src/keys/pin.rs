//! The keys that publishers allow a seller to sign with, from their `adagents.json`.
//!
//! A pin outranks the seller's own JWKS, so that whoever takes over the seller's domain cannot also
//! choose its keys.

use std::collections::BTreeMap;

use serde_json::Value;
use tokio::task::JoinSet;
use url::Url;

use super::{
    KeyFetchError,
    discovery::{host_url, is_www_hop},
    items, parse_document, well_known,
};
use crate::{
    net::{FetchError, Fetcher},
    signing::canonical_url,
};

const ADAGENTS: &str = "adagents.json";
const MAX_BYTES: usize = 5 << 20;
/// How many of the publishers that a seller names are asked.
const MAX_DECLARED: usize = 16;
const MAX_HOPS: usize = 4;

/// What the publishers say of one seller.
#[derive(Debug, Clone, Default)]
pub(super) struct Pins {
    /// The JWKs of each publisher that pins any, by its `adagents.json`.
    pub(super) keys: BTreeMap<Url, Vec<Value>>,
    /// Why some publishers' files were not read.
    pub(super) unread: Vec<KeyFetchError>,
}

impl Pins {
    /// Asks the publishers that the operator named, or else the seller's own origin and those that it
    /// declares. One that has pinned before is asked whatever the seller now says, and must answer.
    pub(super) async fn fetch(
        agent: &Url,
        configured: &[Url],
        capabilities: &Value,
        known: &Self,
    ) -> Result<Self, KeyFetchError> {
        let mut pins = Self::default();
        let declared = items(&capabilities["media_buy"]["portfolio"]["publisher_domains"]);
        let mut origins = configured.to_vec();
        if configured.is_empty() {
            origins.extend(declared.iter().take(MAX_DECLARED).filter_map(|it| host_url(it.as_str()?)));
            origins.push(agent.clone());
            if declared.len() > MAX_DECLARED {
                let problem = format!("of its {} publishers, only {MAX_DECLARED} are asked", declared.len());
                pins.unread.push(KeyFetchError(problem));
            }
        }
        let mut places: BTreeMap<_, _> =
            origins.iter().map(|origin| (well_known(origin, ADAGENTS), !configured.is_empty())).collect();
        places.extend(known.keys.keys().map(|place| (place.clone(), true)));

        let mut fetches = JoinSet::new();
        for (place, must_answer) in places {
            let fetcher = Fetcher::new(if configured.is_empty() { agent } else { &place });
            let agent = agent.clone();
            fetches
                .spawn(async move { (pinned_at(&fetcher, place.clone(), &agent).await, place, must_answer) });
        }
        for (outcome, place, must_answer) in fetches.join_all().await {
            match outcome {
                Ok(keys) if keys.is_empty() => {}
                Ok(keys) => drop(pins.keys.insert(place, keys)),
                Err(Unread { error, is_passing }) if must_answer || is_passing => return Err(error),
                Err(Unread { error, .. }) => pins.unread.push(error),
            }
        }
        Ok(pins)
    }

    /// The keys that every pin allows. Which publisher a buy runs on is not known, so none is overruled.
    pub(super) fn allowed(&self) -> Option<Vec<Value>> {
        let is_same = |a: &Value, b: &Value| {
            a["kid"] == b["kid"] && (a["x"] == b["x"] || a["x"].is_null() || b["x"].is_null())
        };
        let is_in_all =
            |key: &&Value| self.keys.values().all(|pin| pin.iter().any(|other| is_same(key, other)));
        (!self.keys.is_empty()).then(|| self.keys.values().flatten().filter(is_in_all).cloned().collect())
    }
}

struct Unread {
    error: KeyFetchError,
    /// Whether the server said that it has a fault, so that the file may well be there.
    is_passing: bool,
}

/// The keys that the file at `url` pins for `agent`.
async fn pinned_at(fetcher: &Fetcher, mut url: Url, agent: &Url) -> Result<Vec<Value>, Unread> {
    let mut was_pointed = false;
    for _ in 0..=MAX_HOPS {
        let document = match fetcher.get(&url, MAX_BYTES).await {
            Ok(bytes) => {
                parse_document(ADAGENTS, &url, &bytes).map_err(|error| Unread { error, is_passing: false })?
            }
            Err(FetchError::NotFound) if !was_pointed => return Ok(Vec::new()),
            Err(FetchError::Redirect(target)) if !was_pointed && is_www_hop(&url, &target) => {
                url = *target;
                continue;
            }
            Err(error) => {
                let is_passing = matches!(error, FetchError::Status(429 | 500..));
                return Err(Unread { error: KeyFetchError::at(ADAGENTS, &url, error), is_passing });
            }
        };
        match document["authoritative_location"].as_str().map(Url::parse) {
            None => return Ok(keys_of(&document, agent)),
            Some(Ok(target)) if !was_pointed => (url, was_pointed) = (target, true),
            Some(_) => break,
        }
    }
    Err(Unread {
        error: KeyFetchError::at(ADAGENTS, &url, "it leads to no final document"),
        is_passing: false,
    })
}

/// A publisher that misses the agent's trailing slash still means that agent, and must not lose its pin.
fn keys_of(document: &Value, agent: &Url) -> Vec<Value> {
    let plain =
        |url: &str| canonical_url(url).ok().map(|url| url.target_uri.trim_end_matches('/').to_owned());
    let names = [plain(agent.as_str()), plain(&agent.origin().ascii_serialization())];
    let entries = |name: &Option<String>| -> Vec<_> {
        let is_named = |entry: &&Value| name.is_some() && entry["url"].as_str().and_then(plain) == *name;
        items(&document["authorized_agents"]).iter().filter(is_named).collect()
    };
    let entries = names.iter().map(entries).find(|entries| !entries.is_empty()).unwrap_or_default();
    entries.into_iter().flat_map(|entry| items(&entry["signing_keys"])).cloned().collect()
}
