//! When a seller's keys are fetched, and what is answered in between.

use std::{
    collections::HashMap,
    sync::{Arc, PoisonError, RwLock},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio::sync::Mutex;
use url::Url;

use super::{
    KeyFetchError, KeySet,
    discovery::{Location, locate},
    parse_document,
    pin::Pins,
    revocation::RevocationList,
    set::is_key_id,
    without_userinfo,
};
use crate::{
    Capabilities,
    net::{FetchError, Fetcher},
};

const MAX_JWKS_BYTES: usize = 64 << 10;

/// How many unknown key ids are remembered. One that finds no room is treated as new each time.
const MAX_UNKNOWN_KEY_IDS: usize = 256;

/// How long a [`KeyDirectory`] relies on what it has learned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timings {
    /// How long fetched keys are used: 30 minutes.
    pub keys: Duration,
    /// How long a failed fetch is not tried again: 10 seconds.
    pub failure: Duration,
    /// The least time between two fetches caused by unknown key ids: 30 seconds.
    pub cooldown: Duration,
    /// The least time between two polls of a revocation list: 1 minute.
    pub revocation_poll: Duration,
}

impl Default for Timings {
    fn default() -> Self {
        Self {
            keys: Duration::from_mins(30),
            failure: Duration::from_secs(10),
            cooldown: Duration::from_secs(30),
            revocation_poll: Duration::from_mins(1),
        }
    }
}

/// One seller's keys, fetched when needed and by one caller at a time.
///
/// Each method takes a function that yields the seller's capabilities. It is
/// called only when the keys have to be discovered.
pub struct KeyDirectory {
    agent_url: Url,
    jwks_url: Option<Url>,
    publishers: Vec<Url>,
    fetcher: Fetcher,
    timings: Timings,
    held: RwLock<Option<Arc<Held>>>,
    /// Locked for the length of a fetch.
    attempts: Mutex<Attempts>,
}

struct Held {
    keys: Arc<KeySet>,
    issuer: Url,
    list: Option<RevocationList>,
    /// When the fetch of the keys began: it saw every key published before then.
    fetched: Instant,
    /// When to fetch again, which is never after `expires`.
    due: Instant,
    expires: Instant,
}

#[derive(Default)]
struct Attempts {
    failure: Option<(Instant, KeyFetchError)>,
    last_refetch: Option<Instant>,
    first_seen: HashMap<String, Instant>,
}

impl KeyDirectory {
    /// A directory that reads `jwks_url` if the operator gave one, and otherwise discovers the keys.
    pub fn new(agent_url: Url, jwks_url: Option<Url>) -> Self {
        Self {
            fetcher: Fetcher::new(jwks_url.as_ref().unwrap_or(&agent_url)),
            agent_url,
            jwks_url,
            publishers: Vec::new(),
            timings: Timings::default(),
            held: RwLock::default(),
            attempts: Mutex::default(),
        }
    }

    /// The same directory, honouring the pins of these publishers in place of those that the seller declares.
    pub fn with_publishers(self, publishers: Vec<Url>) -> Self {
        Self { publishers, ..self }
    }

    /// The same directory with other timings.
    pub fn with_timings(self, timings: Timings) -> Self {
        Self { timings, ..self }
    }

    /// The keys by which to judge a signature that names `key_id`.
    ///
    /// A set that lacks the key is returned only if it was fetched after that id was first seen. Until
    /// then the key may be a fresh rotation, and the answer is an error so that the seller tries again.
    pub async fn keys_for<F, Fut>(&self, key_id: &str, capabilities: F) -> Result<Arc<KeySet>, KeyFetchError>
    where
        F: FnOnce() -> Fut,
        Fut: Future<Output = Result<Arc<Capabilities>, String>>,
    {
        let arrived = Instant::now();
        let unexpired = || self.held().filter(|held| arrived <= held.expires);
        let mut attempts = match unexpired().filter(|held| held.keys.publishes(key_id)) {
            Some(held) if arrived <= held.due => return Ok(held.keys.clone()),
            // Keys that are still good do not wait for another caller's fetch.
            Some(held) => match self.attempts.try_lock() {
                Ok(attempts) => attempts,
                Err(_) => return Ok(held.keys.clone()),
            },
            None => self.attempts.lock().await,
        };

        let resting = attempts.failure.as_ref().is_some_and(|(at, _)| at.elapsed() < self.timings.failure);
        let fetch = !resting
            && match self.held().filter(|held| arrived <= held.due) {
                Some(held) if held.keys.publishes(key_id) || held.fetched >= arrived => false,
                Some(_) => attempts.claim_refetch(self.timings.cooldown),
                None => true,
            };
        if fetch && let Err(error) = self.attempt(&mut attempts, capabilities).await {
            tracing::warn!(%error, "a seller's keys could not be refreshed");
        }

        match unexpired() {
            Some(held)
                if held.keys.publishes(key_id) || held.fetched >= attempts.first_seen(key_id, arrived) =>
            {
                Ok(held.keys.clone())
            }
            _ => Err(match &attempts.failure {
                Some((_, error)) => error.clone(),
                None => KeyFetchError(
                    "the key id is new, and the JWKS was fetched too recently to ask again".into(),
                ),
            }),
        }
    }

    /// Follows the whole chain now, whatever is held. The error names the link that failed.
    pub async fn refresh<F, Fut>(&self, capabilities: F) -> Result<Arc<KeySet>, KeyFetchError>
    where
        F: FnOnce() -> Fut,
        Fut: Future<Output = Result<Arc<Capabilities>, String>>,
    {
        self.attempt(&mut *self.attempts.lock().await, capabilities).await
    }

    fn held(&self) -> Option<Arc<Held>> {
        self.held.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    async fn attempt<Fut>(
        &self,
        attempts: &mut Attempts,
        capabilities: impl FnOnce() -> Fut,
    ) -> Result<Arc<KeySet>, KeyFetchError>
    where
        Fut: Future<Output = Result<Arc<Capabilities>, String>>,
    {
        // A caller that hangs up drops this future. That counts as a failure, or hanging up would be a
        // way to make us fetch without limit.
        attempts.failure =
            Some((Instant::now(), KeyFetchError("the last fetch of the keys was cut short".into())));
        if let Some(held) = self.held() {
            attempts.first_seen.retain(|_, seen| *seen > held.fetched);
        }
        // Boxed so that the future of every callback does not carry the room for a fetch.
        let outcome = Box::pin(self.reload(capabilities)).await;
        attempts.failure = outcome.as_ref().err().map(|error| (Instant::now(), error.clone()));
        outcome
    }

    /// Fetches the keys and the revocation list. If one fails, the other still takes effect.
    async fn reload<Fut>(&self, capabilities: impl FnOnce() -> Fut) -> Result<Arc<KeySet>, KeyFetchError>
    where
        Fut: Future<Output = Result<Arc<Capabilities>, String>>,
    {
        let (began, previous) = (Instant::now(), self.held());
        let mut failure = None;
        let (keys, issuer, fetched, mut expires) = match (self.fetch_keys(capabilities).await, &previous) {
            (Ok((keys, issuer)), _) => (keys, issuer, began, began + self.timings.keys),
            (Err(error), Some(held)) if began <= held.expires => {
                failure = Some(error);
                (KeySet::clone(&held.keys), held.issuer.clone(), held.fetched, held.expires)
            }
            (Err(error), _) => return Err(error),
        };

        let known_list = previous.as_ref().and_then(|held| held.list.as_ref());
        let (list, due) =
            match (RevocationList::fetch(&self.fetcher, &issuer, &keys, known_list).await, &previous) {
                (Ok(None), _) => (None, expires),
                (Ok(Some(list)), _) => {
                    let wait = list.due_in().max(self.timings.revocation_poll).min(self.timings.keys);
                    (Some(list), Instant::now() + wait)
                }
                (Err(error), Some(held)) => {
                    failure.get_or_insert(error);
                    // A list holds until it goes stale. The knowledge that there is none expires with the keys.
                    if held.list.is_none() {
                        expires = held.expires;
                    }
                    (held.list.clone(), held.due)
                }
                (Err(error), None) => return Err(error),
            };

        let keys = Arc::new(match &list {
            Some(list) => list.apply(keys),
            None => keys,
        });
        let held = Held { keys: keys.clone(), issuer, list, fetched, due: due.min(expires), expires };
        *self.held.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(held));
        failure.map_or(Ok(keys), Err)
    }

    /// The published keys, and the origin of their revocation list.
    async fn fetch_keys<Fut>(
        &self,
        capabilities: impl FnOnce() -> Fut,
    ) -> Result<(KeySet, Url), KeyFetchError>
    where
        Fut: Future<Output = Result<Arc<Capabilities>, String>>,
    {
        const JWKS: &str = "the JWKS";
        let declared = match &self.jwks_url {
            Some(_) => None,
            None => Some(
                capabilities()
                    .await
                    .map_err(|error| KeyFetchError::at("capabilities", &self.agent_url, error))?,
            ),
        };
        let declared = declared.as_ref().map_or(&Value::Null, |declared| &declared.response);
        let known = self.held().map(|held| held.keys.pins.clone()).unwrap_or_default();
        let pins = Pins::fetch(&self.agent_url, &self.publishers, declared, &known).await?;
        let is_pinned = !pins.keys.is_empty();
        let Location { jwks, issuer } = match &self.jwks_url {
            Some(url) => Location { jwks: url.clone(), issuer: url.clone() },
            None => locate(&self.fetcher, &self.agent_url, &declared["identity"], is_pinned).await?,
        };
        let document = match self.fetcher.get(&jwks, MAX_JWKS_BYTES).await {
            Ok(bytes) => parse_document(JWKS, &jwks, &bytes)?,
            Err(FetchError::NotFound) if is_pinned => json!({"keys": []}),
            Err(error) => return Err(KeyFetchError::at(JWKS, &jwks, error)),
        };
        let keys = KeySet::from_jwks(without_userinfo(&jwks).as_str(), &document);
        Ok((keys.map_err(|error| KeyFetchError::at(JWKS, &jwks, error))?.with_pins(pins), issuer))
    }
}

impl Attempts {
    fn claim_refetch(&mut self, cooldown: Duration) -> bool {
        let allowed = self.last_refetch.is_none_or(|at| at.elapsed() >= cooldown);
        if allowed {
            self.last_refetch = Some(Instant::now());
        }
        allowed
    }

    fn first_seen(&mut self, key_id: &str, now: Instant) -> Instant {
        if let Some(seen) = self.first_seen.get(key_id) {
            return *seen;
        }
        if self.first_seen.len() < MAX_UNKNOWN_KEY_IDS && is_key_id(key_id) {
            self.first_seen.insert(key_id.to_owned(), now);
        }
        now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_unknown_key_ids_takes_bounded_memory() {
        let mut attempts = Attempts::default();
        for number in 0..10 * MAX_UNKNOWN_KEY_IDS {
            attempts.first_seen(&number.to_string(), Instant::now());
        }
        assert_eq!(attempts.first_seen.len(), MAX_UNKNOWN_KEY_IDS);
    }
}
