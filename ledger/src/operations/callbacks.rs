//! Callbacks and native A2A pushes: from raw bytes to a committed observation.

use std::sync::PoisonError;

use adcp_ledger_protocol::{
    client::read_push,
    json,
    webhook::{self, Envelope, Refusal, Request, Signed, Verified},
};
use bytes::Bytes;
use http::HeaderMap;
use jiff::Timestamp;

use super::commit::Commit;
use crate::{
    Error,
    ledger::Ledger,
    rules::{
        binding::Binding,
        ids::{CallbackId, short_digest},
        incoming::Incoming,
        machine::{Channel, Input, Intent, Observation, Verdict, Word},
        parties::Callbacks,
        snapshot::Snapshot,
    },
    sellers::{
        access::AccessError,
        gate::{Call, Visit},
        peers::Peer,
    },
    store::{Find, Refused, RefusedCallback, ReplayKey},
};

/// The path that a callback came to. It only finds the operation; nothing in it is trusted.
#[derive(Debug, Clone, Copy)]
pub struct Route<'a> {
    /// The tool, or none for a native A2A push.
    pub task_type: Option<&'a str>,
    /// The seller's id.
    pub agent_id: &'a str,
    /// The callback `operation_id`.
    pub operation_id: &'a str,
}

/// What to answer a seller.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Receipt {
    /// It is durably stored, or was already: 200.
    Stored,
    /// It is authentic but not a callback, for this reason: 400.
    Malformed(&'static str),
    /// The verifier refused it: 401.
    Refused(Refusal),
    /// There is no such route, or it is no longer authorized: 404.
    NotFound,
    /// It contradicts the winner, the route or its own delivery key: 409.
    Conflict,
    /// The seller has too many live delivery keys: 429.
    Full,
    /// It cannot be taken yet, and the seller should try again: 503.
    Retry,
}

/// A callback that goes no further, with the reason that its operation will show.
struct Stop(Receipt, &'static str);

const ROUTE_CLOSED: Stop = Stop(Receipt::NotFound, "route_closed");

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        // A list that could not be refreshed is an outage, and a 401 would end the seller's retries for good.
        let receipt =
            if refusal == Refusal::RevocationStale { Receipt::Retry } else { Receipt::Refused(refusal) };
        Self(receipt, refusal.code())
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        tracing::warn!(%error, "a callback is turned away for now");
        Self(Receipt::Retry, "")
    }
}

impl Ledger {
    /// Verifies a callback or a native push and applies it. [`Receipt::Stored`] comes only after the commit.
    #[doc(hidden)]
    pub async fn receive(&self, route: Route<'_>, headers: &HeaderMap, body: Bytes) -> Receipt {
        let snapshot = match self.routed(route).await {
            Ok(snapshot) => snapshot,
            Err(receipt) => return receipt,
        };
        let (key, binding) = (snapshot.key, snapshot.binding.clone());
        match self.take(snapshot, route.task_type.is_none(), headers, body).await {
            Ok(receipt) | Err(Stop(receipt, "")) => receipt,
            Err(Stop(receipt, reason)) => {
                tracing::info!(operation = &*binding.id, seller = binding.seller, reason, "callback refused");
                self.metrics.refused_callback(&binding.seller, reason);
                // The count is a courtesy to the operator; the answer does not depend on it.
                drop(self.store.refusals.submit(RefusedCallback { key: key.0, reason }).await);
                receipt
            }
        }
    }

    /// Whether a route leads to an operation, and if not what to answer. It lets a receiver turn a
    /// stranger away before it makes room for a large body.
    #[doc(hidden)]
    pub async fn check_route(&self, route: Route<'_>) -> Result<(), Receipt> {
        self.routed(route).await.map(drop)
    }

    async fn routed(&self, route: Route<'_>) -> Result<Snapshot, Receipt> {
        let snapshot = match CallbackId::parse(route.operation_id).map(|CallbackId(key)| Find::Key(key)) {
            Some(find) => self.store.load(find, false).await,
            None => Err(Error::NotFound),
        };
        let is_routed = |it: &Snapshot| {
            it.binding.seller == route.agent_id && route.task_type.is_none_or(|tool| tool == it.binding.tool)
        };
        match snapshot {
            Ok(snapshot) if is_routed(&snapshot) => Ok(snapshot),
            Ok(_) | Err(Error::NotFound) => {
                self.metrics.refused_callback("", "route_unknown");
                Err(Receipt::NotFound)
            }
            Err(error) => Err(Stop::from(error).0),
        }
    }

    async fn take(
        &self,
        snapshot: Snapshot,
        is_push: bool,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<Receipt, Stop> {
        let binding = snapshot.binding.clone();
        let now = self.store.db.now().await?;
        let url = if is_push { binding.push_url(snapshot.key) } else { binding.callback_url(snapshot.key) };
        let is_open = snapshot.op.settlement().is_none_or(|winner| now < winner.at + self.limits.horizon);
        let takes_notices =
            !is_push && snapshot.op.intent == Intent::Purchase && snapshot.media_buy_id().is_some();
        let url = url.filter(|_| is_open || takes_notices).ok_or(ROUTE_CLOSED)?;
        let peer =
            self.gate.authorize(Visit::of(&binding, Call::Follow)).await.map_err(|error| match error {
                AccessError::Unavailable(why) => Stop::from(Error::Unavailable(why)),
                _ => Stop(Receipt::NotFound, "not_authorized"),
            })?;
        // The id now names another agent, whose keys do not speak for the one that was written to.
        if !binding.is_at(&peer.seller) {
            return Err(Stop(Receipt::NotFound, "seller_moved"));
        }

        let request = Request { method: "POST", url: &url, headers, body: &body };
        let verified = match binding.callbacks {
            _ if is_push => webhook::verify_push(&request, &snapshot.secrets.push())?,
            Callbacks::Hmac => webhook::verify_hmac(&request, &snapshot.secrets.callback(), now)?,
            Callbacks::Bearer => webhook::verify_bearer(&request, &snapshot.secrets.callback())?,
            Callbacks::Rfc9421 | Callbacks::None => {
                self.verify_signature(&binding, &peer, &request, now).await?
            }
        };
        // Before the body is parsed, so that no parsed body waits on the database, and every kind is capped.
        let scope = scoped(&binding, &["delivery keys"]);
        if !is_push
            && self.store.replay_key_counts.live(&self.store.db, scope).await?.0
                >= self.limits.delivery_keys_per_seller
        {
            return Err(Stop(Receipt::Full, "delivery_keys_full"));
        }
        let snapshot = self.ready_to_scrub(snapshot, &body).await?;
        let value = verified.json()?;
        if is_push {
            let push =
                read_push(body.clone(), value).ok_or(Stop(Receipt::Malformed("not_a_push"), "not_a_push"))?;
            let incoming = snapshot.hear(&peer.seller, Channel::Push, Ok(push))?;
            return self.store_callback(snapshot, &peer, incoming, Vec::new()).await;
        }

        let body_digest = short_digest(&[&json::canonical(&value)]);
        if let Some(notice) = super::notice::in_body(&value).filter(|_| takes_notices) {
            let (id, expires_at) =
                (scoped(&binding, &["notice", &body_digest.to_string()]), now + self.limits.horizon);
            let key = ReplayKey { id, body: Some(body_digest), scope, expires_at };
            return Ok(self.take_notice(&snapshot, &peer.seller, (notice, &body), key).await?);
        }
        if !is_open {
            return Err(ROUTE_CLOSED);
        }
        let nonce = verified.nonce().map(|nonce| ReplayKey {
            id: scoped(&binding, &["nonce", &nonce.key_id, &nonce.value]),
            body: None,
            scope: scoped(&binding, &["nonces", &nonce.key_id]),
            expires_at: nonce.expires,
        });
        let actor = verified.nonce().map(|nonce| format!("key {}", nonce.key_id));
        let envelope = match Envelope::read(value) {
            Ok(envelope) => envelope,
            Err(error) => {
                // The seller is trying to say something about this operation, so it is worth asking.
                let seen = Observation::new(Channel::Callback { addressed: false }, Word::Irrelevant);
                let evidence = Some(crate::rules::redact::evidence(body.clone(), &peer.seller));
                let detail = Some(error.code().into());
                let incoming = Incoming { actor, detail, evidence, ..Incoming::new(Input::Mismatched(seen)) };
                self.store_callback(snapshot, &peer, incoming, nonce.into_iter().collect()).await?;
                return Err(Stop(Receipt::Malformed(error.code()), error.code()));
            }
        };
        let delivery_key = ReplayKey {
            id: scoped(&binding, &["delivery key", &envelope.delivery_key]),
            body: Some(body_digest),
            scope,
            expires_at: now + self.limits.horizon,
        };
        let replay_keys = nonce.into_iter().chain([delivery_key]).collect();
        let incoming = Incoming { actor, ..snapshot.hear_callback(&peer.seller, envelope, body.clone())? };
        self.store_callback(snapshot, &peer, incoming, replay_keys).await
    }

    async fn verify_signature<'a>(
        &self,
        binding: &Binding,
        peer: &Peer,
        request: &Request<'a>,
        now: Timestamp,
    ) -> Result<Verified<'a>, Stop> {
        let signed = Signed::parse(request, now)?;
        let keys = peer.connection.keys.keys_for(signed.key_id(), || peer.identity()).await.map_err(|error| {
            tracing::warn!(operation = &*binding.id, seller = binding.seller, %error, "cannot fetch the seller's keys");
            Stop(Receipt::Retry, "keys_unavailable")
        })?;
        keys.check(signed.key_id(), now)?;
        let (for_key, in_all) = self
            .store
            .replay_key_counts
            .live(&self.store.db, scoped(binding, &["nonces", signed.key_id()]))
            .await?;
        if for_key >= self.limits.nonces_per_key || in_all >= self.limits.nonces {
            return Err(Refusal::RateAbuse.into());
        }
        let verified = signed.verify(&keys)?;
        self.record_key(binding, peer, signed.key_id(), keys.location()).await?;
        Ok(verified)
    }

    async fn store_callback(
        &self,
        snapshot: Snapshot,
        peer: &Peer,
        mut incoming: Incoming,
        mut keys: Vec<ReplayKey>,
    ) -> Result<Receipt, Stop> {
        let how = Commit::from(&peer.seller);
        let mut committed = self.commit(snapshot, &incoming, Commit { replay_keys: &keys, ..how }).await?;
        if committed.refused == Some(Refused::Rebound) {
            // Another body under a used delivery key cannot count, but it may be the only word of a second buy.
            keys.retain(|key| key.body.is_none());
            incoming.detail = Some("its delivery key is bound to another body".into());
            if let Input::Observed(seen) = incoming.input {
                incoming.input = Input::Mismatched(seen);
            }
            committed =
                self.commit(committed.snapshot, &incoming, Commit { replay_keys: &keys, ..how }).await?;
        }
        if committed.refused.is_some() {
            return Err(Refusal::Replayed.into());
        }
        keys.retain(|key| key.is_spent_by(&committed.verdict));
        self.store.replay_key_counts.add(&keys);
        let (receipt, outcome) = match committed.verdict {
            Verdict::Conflict => (Receipt::Conflict, "conflict"),
            Verdict::NotYet => (Receipt::Retry, "not_yet"),
            Verdict::Duplicate => (Receipt::Stored, "duplicate"),
            Verdict::Stale => (Receipt::Stored, "stale"),
            Verdict::Hint => (Receipt::Stored, "hint"),
            _ => (Receipt::Stored, "accepted"),
        };
        self.metrics.callback(&peer.seller.id, outcome);
        Ok(receipt)
    }

    /// Notes a key the first time that it signs, and raises the alarm if the seller's keys have moved.
    async fn record_key(
        &self,
        binding: &Binding,
        peer: &Peer,
        key_id: &str,
        location: &str,
    ) -> Result<(), Error> {
        let entry = (key_id.to_owned(), location.to_owned());
        let recorded = || peer.connection.recorded_keys.lock().unwrap_or_else(PoisonError::into_inner);
        if recorded().contains(&entry) {
            return Ok(());
        }
        let location: String = location.split('?').next().unwrap_or_default().chars().take(500).collect();
        if let Some(first) =
            self.store.record_seller_key(&binding.tenant, &binding.seller, key_id, &location).await?
        {
            let moved_from = first.moved_from;
            self.metrics.first_seen_key(&binding.seller, moved_from.is_some());
            if let Some(from) = moved_from {
                tracing::error!(
                    tenant = binding.tenant,
                    seller = binding.seller,
                    from,
                    to = location,
                    "the seller's key location has changed"
                );
            }
        }
        recorded().insert(entry);
        Ok(())
    }
}

/// Values that sellers choose mean nothing outside their tenant and seller.
fn scoped(binding: &Binding, parts: &[&str]) -> uuid::Uuid {
    let scope = [binding.tenant.as_str(), binding.seller.as_str()];
    short_digest(&scope.iter().chain(parts).map(|part| part.as_bytes()).collect::<Vec<_>>())
}
