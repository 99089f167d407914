//! A seller's signed list of revoked keys.

use std::{collections::BTreeSet, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::{KeyFetchError, KeySet, items, well_known, without_bom};
use crate::{
    json,
    net::{FetchError, Fetcher},
};

const MAX_LIST_BYTES: usize = 1 << 20;
const MAX_SKEW: SignedDuration = SignedDuration::from_mins(1);
const MIN_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
const MAX_INTERVAL: SignedDuration = SignedDuration::from_mins(30);

/// How many updates may be missed before the list vouches for nothing.
const GRACE_INTERVALS: i32 = 4;

/// The claims of a list whose signature has been checked.
#[derive(Clone, Deserialize)]
pub(super) struct RevocationList {
    issuer: Url,
    updated: Timestamp,
    next_update: Timestamp,
    #[serde(default)]
    revoked_kids: BTreeSet<String>,
}

impl RevocationList {
    /// The current list on the origin of `issuer`, or `None` if the seller has never published one.
    pub(super) async fn fetch(
        fetcher: &Fetcher,
        issuer: &Url,
        keys: &KeySet,
        previous: Option<&Self>,
    ) -> Result<Option<Self>, KeyFetchError> {
        let url = well_known(issuer, "governance-revocations.json");
        let list = match fetcher.get(&url, MAX_LIST_BYTES).await {
            Err(FetchError::NotFound) if previous.is_none() => return Ok(None),
            Err(error) => Err(error.to_string()),
            Ok(bytes) => Self::read(without_bom(&bytes), issuer, keys, previous).map_err(String::from),
        };
        list.map(Some).map_err(|problem| KeyFetchError::at("the revocation list", &url, problem))
    }

    /// `keys`, less what this list revokes.
    pub(super) fn apply(&self, keys: KeySet) -> KeySet {
        let interval = self.next_update.duration_since(self.updated).clamp(MIN_INTERVAL, MAX_INTERVAL);
        let stale_after = self.next_update.checked_add(interval * GRACE_INTERVALS).unwrap_or(Timestamp::MAX);
        keys.with_revocations(self.revoked_kids.iter().cloned(), stale_after)
    }

    /// How long until the seller promises a newer list.
    pub(super) fn due_in(&self) -> Duration {
        self.next_update.duration_since(Timestamp::now()).try_into().unwrap_or_default()
    }

    fn read(
        bytes: &[u8],
        issuer: &Url,
        keys: &KeySet,
        previous: Option<&Self>,
    ) -> Result<Self, &'static str> {
        let jws = Jws::parse(bytes).ok_or("not a JWS")?;
        if jws.header["typ"] != "adcp-gov-revocation+jws" || jws.header.get("crit").is_some() {
            return Err("a JWS of another type");
        }
        let key_id = jws.header["kid"].as_str().unwrap_or_default();
        let key = keys.key(key_id).ok_or("signed with a key that is not in the seller's JWKS")?;
        if jws.header["alg"] != key.algorithm.jose_name()
            || !key.verifies(jws.signed.as_bytes(), &jws.signature)
        {
            return Err("its signature does not verify");
        }
        let mut list = Self::deserialize(jws.payload)
            .map_err(|_| "issuer, updated, next_update or revoked_kids is malformed")?;
        if list.issuer.origin() != issuer.origin() {
            return Err("issued for another origin");
        }
        if list.next_update <= list.updated || list.updated.duration_since(Timestamp::now()) > MAX_SKEW {
            return Err("updated is in the future, or not before next_update");
        }
        if let Some(previous) = previous {
            if previous.revoked_kids.contains(key_id) {
                return Err("signed with a revoked key");
            }
            if list.updated < previous.updated {
                return Err("older than one seen before");
            }
            // A revocation is for good. Only published keys are carried over, which bounds the memory.
            list.revoked_kids.extend(previous.revoked_kids.iter().filter(|id| keys.publishes(id)).cloned());
        }
        Ok(list)
    }
}

struct Jws {
    header: Value,
    payload: Value,
    signed: String,
    signature: Vec<u8>,
}

impl Jws {
    /// Reads the compact form, or the JSON form with one signature.
    fn parse(bytes: &[u8]) -> Option<Self> {
        if !bytes.starts_with(b"{") {
            let (header, rest) = std::str::from_utf8(bytes).ok()?.split_once('.')?;
            let (payload, signature) = rest.split_once('.')?;
            return Self::from_parts(header, payload, signature);
        }
        let document = json::parse(bytes).ok()?;
        let signer = match items(&document["signatures"]) {
            [] => &document,
            [only] => only,
            _ => return None,
        };
        Self::from_parts(
            signer["protected"].as_str()?,
            document["payload"].as_str()?,
            signer["signature"].as_str()?,
        )
    }

    fn from_parts(header: &str, payload: &str, signature: &str) -> Option<Self> {
        let decode = |part| URL_SAFE_NO_PAD.decode(part).ok();
        Some(Self {
            header: json::parse(&decode(header)?).ok()?,
            payload: json::parse(&decode(payload)?).ok()?,
            signed: format!("{header}.{payload}"),
            signature: decode(signature)?,
        })
    }
}
