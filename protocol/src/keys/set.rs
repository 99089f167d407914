//! A JWKS, parsed once into keys that are ready to verify.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, ED25519, ParsedPublicKey};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::{Value, json};
use url::Url;

use super::{KeyFetchError, items, pin::Pins};
use crate::{
    signing::{MAX_KEY_ID_BYTES, base::Algorithm},
    webhook::Refusal,
};

/// The keys that one seller publishes, with what it has revoked.
#[derive(Debug, Clone)]
pub struct KeySet {
    location: String,
    /// `None` is a key that is published but can verify nothing.
    published: Arc<BTreeMap<String, Option<PublicKey>>>,
    /// Those that may sign a callback: the published ones, unless publishers pin others.
    keys: Arc<BTreeMap<String, Option<PublicKey>>>,
    pub(super) pins: Arc<Pins>,
    revoked: BTreeSet<String>,
    stale_after: Option<Timestamp>,
}

#[derive(Debug, Clone)]
pub(crate) struct PublicKey {
    key: ParsedPublicKey,
    pub(super) algorithm: Algorithm,
    signs_callbacks: bool,
    revoked_at: Option<Timestamp>,
}

impl KeySet {
    /// Reads the JWKS found at `location`. An entry that is unusable does not spoil the others.
    pub fn from_jwks(location: &str, jwks: &Value) -> Result<Self, KeyFetchError> {
        let entries =
            jwks["keys"].as_array().ok_or_else(|| KeyFetchError("it has no \"keys\" array".into()))?;
        let (mut keys, mut first_entries) = (BTreeMap::new(), BTreeMap::new());
        for jwk in entries {
            let Some(key_id) = jwk["kid"].as_str().filter(|key_id| is_key_id(key_id)) else { continue };
            // Two different entries under one id leave it unknown which of them the seller meant.
            if *first_entries.entry(key_id).or_insert(jwk) == jwk {
                keys.entry(key_id.to_owned()).or_insert_with(|| PublicKey::from_jwk(jwk));
            } else {
                keys.insert(key_id.to_owned(), None);
            }
        }
        let published = Arc::new(keys);
        Ok(Self {
            location: location.into(),
            keys: published.clone(),
            published,
            pins: Arc::default(),
            revoked: BTreeSet::new(),
            stale_after: None,
        })
    }

    /// A pin gives the key itself, or else only the id of a published one. It need not say what the key is for.
    pub(super) fn with_pins(mut self, pins: Pins) -> Self {
        if let Some(allowed) = pins.allowed() {
            let mut keys = BTreeMap::new();
            for key_id in allowed.iter().filter_map(|jwk| jwk["kid"].as_str()).filter(|it| is_key_id(it)) {
                let entries = allowed.iter().filter(|jwk| jwk["kid"] == key_id);
                let key =
                    match entries.clone().find_map(|jwk| jwk.as_object().filter(|it| it.contains_key("x"))) {
                        Some(pinned) => {
                            let mut jwk =
                                json!({"use": "sig", "key_ops": ["verify"], "adcp_use": "request-signing"});
                            pinned.iter().for_each(|(name, value)| jwk[name] = value.clone());
                            PublicKey::from_jwk(&jwk)
                        }
                        None => self.published.get(key_id).cloned().flatten(),
                    };
                // A time that cannot be read still says that the key is revoked.
                let times = entries.filter_map(|jwk| jwk["revoked_at"].as_str());
                let revoked_at = times.map(|at| at.parse().unwrap_or(Timestamp::MIN)).min();
                keys.insert(key_id.to_owned(), key.map(|key| PublicKey { revoked_at, ..key }));
            }
            self.keys = keys.into();
        }
        Self { pins: pins.into(), ..self }
    }

    /// Each `adagents.json` that pins this seller's keys.
    pub fn pinned_by(&self) -> impl Iterator<Item = &Url> {
        self.pins.keys.keys()
    }

    /// Why the files of some publishers that the seller declares were not read.
    pub fn unread_pins(&self) -> &[KeyFetchError] {
        &self.pins.unread
    }

    /// The same keys under a revocation list, which vouches for none of them after `stale_after`.
    pub fn with_revocations(self, revoked: impl IntoIterator<Item = String>, stale_after: Timestamp) -> Self {
        Self { revoked: revoked.into_iter().collect(), stale_after: Some(stale_after), ..self }
    }

    /// The URL of the JWKS.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// The ids of the published keys in order, usable or not. They are printable ASCII.
    pub fn key_ids(&self) -> impl ExactSizeIterator<Item = &str> {
        self.keys.keys().map(String::as_str)
    }

    /// Whether a callback correctly signed with this key would be accepted at `now`, and if not, why.
    pub fn check(&self, key_id: &str, now: Timestamp) -> Result<(), Refusal> {
        let algorithm =
            self.keys.get(key_id).and_then(Option::as_ref).map_or(Algorithm::Ed25519, |key| key.algorithm);
        self.callback_key(key_id, algorithm, now).map(drop)
    }

    pub(crate) fn callback_key(
        &self,
        key_id: &str,
        algorithm: Algorithm,
        now: Timestamp,
    ) -> Result<&PublicKey, Refusal> {
        let published = self.keys.get(key_id).ok_or(Refusal::KeyUnknown)?.as_ref();
        let key = published.filter(|key| key.signs_callbacks && key.algorithm == algorithm);
        let key = key.ok_or(Refusal::KeyPurposeInvalid)?;
        if self.revoked.contains(key_id) || key.revoked_at.is_some_and(|at| at <= now) {
            return Err(Refusal::KeyRevoked);
        }
        if self.stale_after.is_some_and(|stale_after| now > stale_after) {
            return Err(Refusal::RevocationStale);
        }
        Ok(key)
    }

    pub(super) fn publishes(&self, key_id: &str) -> bool {
        self.keys.contains_key(key_id)
    }

    /// A signing key of any AdCP purpose, revoked or not.
    pub(super) fn key(&self, key_id: &str) -> Option<&PublicKey> {
        self.keys.get(key_id).or(self.published.get(key_id))?.as_ref()
    }
}

/// Whether a signature header could name this key.
pub(super) fn is_key_id(text: &str) -> bool {
    (1..=MAX_KEY_ID_BYTES).contains(&text.len()) && text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
}

impl PublicKey {
    fn from_jwk(jwk: &Value) -> Option<Self> {
        let coordinate = |name: &str| {
            let bytes = URL_SAFE_NO_PAD.decode(jwk[name].as_str()?.trim_end_matches('=')).ok()?;
            <[u8; 32]>::try_from(bytes).ok()
        };
        let (algorithm, key) = match (jwk["kty"].as_str()?, jwk["crv"].as_str()?) {
            ("OKP", "Ed25519") => (Algorithm::Ed25519, ParsedPublicKey::new(&ED25519, coordinate("x")?)),
            ("EC", "P-256") => {
                let uncompressed = [&[4][..], &coordinate("x")?, &coordinate("y")?].concat();
                (Algorithm::Es256, ParsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, uncompressed))
            }
            _ => return None,
        };
        let verifies = jwk["use"] == "sig"
            && items(&jwk["key_ops"]).iter().any(|operation| operation == "verify")
            && jwk.get("alg").is_none_or(|name| name == algorithm.jose_name());
        let signs_callbacks = matches!(jwk["adcp_use"].as_str(), Some("request-signing" | "webhook-signing"));
        verifies.then_some(Self { key: key.ok()?, algorithm, signs_callbacks, revoked_at: None })
    }

    pub(crate) fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        self.key.verify_sig(message, signature).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signing::SigningKey;

    fn jwk(key_id: &str) -> Value {
        SigningKey::from_pem(&SigningKey::generate_pem(), Some(key_id)).unwrap().public_jwk()
    }

    #[test]
    fn an_unusable_entry_is_refused_and_spoils_no_other() {
        let (good, mut mislabelled) = (jwk("good"), jwk("mislabelled"));
        mislabelled["alg"] = json!("ES256");
        let rsa = json!({"kid": "rsa", "kty": "RSA"});
        let jwks = json!({"keys": [7, {"kid": "\u{1b}[2J"}, rsa, mislabelled, jwk("twice"), jwk("twice"), good, good]});
        let keys = KeySet::from_jwks("", &jwks).unwrap();
        assert_eq!(keys.key_ids().collect::<Vec<_>>(), ["good", "mislabelled", "rsa", "twice"]);
        assert_eq!(keys.check("good", Timestamp::now()), Ok(()));
        for key_id in ["mislabelled", "rsa", "twice"] {
            assert_eq!(keys.check(key_id, Timestamp::now()), Err(Refusal::KeyPurposeInvalid), "{key_id}");
        }
    }
}
