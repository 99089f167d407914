//! Staging: the commit after which a write cannot be lost, and its natural key cannot be bought twice.

use std::{sync::Arc, time::Duration};

use adcp_ledger_protocol::Replay;
use serde_json::value::RawValue;
use tokio::time::Instant;
use tokio_postgres::Transaction;
use uuid::Uuid;

use crate::{
    Access, AccessError, Caller, Error, Ledger, NewOperation, OperationView, Permit, Role, State,
    operations::commit::{Change, Prepared},
    rules::machine::{Action, Decision, Entry, Input, Keep, Kind, Verdict, decide},
    rules::request::{Frozen, Setting, freeze},
    sellers::peers::Peer,
    store::snapshot::Snapshot,
    store::{Find, NewRow, Refused, Within},
};

/// The answer to staging.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Staged {
    /// False if the same operation had been staged before.
    pub created: bool,
    /// The operation. While it is held, it has its `frozen_request`.
    pub operation: OperationView,
}

struct Stored {
    snapshot: Snapshot,
    created: bool,
    /// The token of a lease granted by the staging commit, and when it was decided.
    lease: Option<(u64, Instant)>,
}

impl Stored {
    fn staged(&self) -> Staged {
        let request = self.snapshot.request.as_ref().filter(|_| self.snapshot.op.held);
        let frozen_request =
            request.and_then(|bytes| serde_json::from_slice::<Box<RawValue>>(bytes).ok()).map(Arc::from);
        Staged { created: self.created, operation: OperationView { frozen_request, ..self.snapshot.view() } }
    }
}

impl Ledger {
    /// Validates, freezes and stores a write, without calling the seller.
    ///
    /// Once this returns, the write survives any crash: [`dispatch`](Self::dispatch) sends it, or
    /// else a worker does a second later. Staging the same id with the same content again returns
    /// the stored operation.
    pub async fn stage(&self, caller: &Caller, id: &str, new: NewOperation) -> Result<Staged, Error> {
        let (peer, accounts) = self.admit(caller, id, &new).await?;
        Ok(self.store_new(None, caller, id, new, (&peer, accounts), None).await?.staged())
    }

    /// Stages inside the host's own transaction on the ledger's database, so that the host's rows
    /// and the write commit or roll back together. Dispatch after the commit, or leave it to a worker.
    pub async fn stage_in(
        &self,
        transaction: &Transaction<'_>,
        caller: &Caller,
        id: &str,
        new: NewOperation,
    ) -> Result<Staged, Error> {
        let (peer, accounts) = self.admit(caller, id, &new).await?;
        Ok(self.store_new(Some(transaction), caller, id, new, (&peer, accounts), None).await?.staged())
    }

    /// Stages and records the first attempt in one commit, for a host that sends through its own
    /// transport. `replay` is what the seller declares. There is a permit only for a new operation
    /// that may be sent now; [`begin`](Self::begin) gets one later.
    pub async fn stage_and_begin(
        &self,
        caller: &Caller,
        id: &str,
        new: NewOperation,
        replay: Replay,
    ) -> Result<(Staged, Option<Permit>), Error> {
        let (peer, accounts) = self.admit(caller, id, &new).await?;
        let stored = self.store_new(None, caller, id, new, (&peer, accounts), Some(replay)).await?;
        let staged = stored.staged();
        Ok((
            staged,
            stored
                .lease
                .and_then(|(lease, decided)| Permit::new(self, stored.snapshot, peer, lease, decided)),
        ))
    }

    /// Stages, starts the dispatch in the background, and waits up to `patience` for the operation
    /// to be settled, paused or in review. Dropping the future does not interrupt the send.
    pub async fn submit(
        &self,
        caller: &Caller,
        id: &str,
        new: NewOperation,
        patience: Duration,
    ) -> Result<Staged, Error> {
        self.submit_until(caller, id, new, patience, std::future::pending()).await
    }

    /// The same, but `stop` ends the wait early. It never interrupts the staging.
    pub async fn submit_until(
        &self,
        caller: &Caller,
        id: &str,
        new: NewOperation,
        patience: Duration,
        stop: impl Future<Output = ()>,
    ) -> Result<Staged, Error> {
        let (peer, accounts) = self.admit(caller, id, &new).await?;
        // With the seller's capabilities at hand and a free slot, the first attempt shares the staging commit.
        let slot = peer.connection.slots.clone().try_acquire_owned().ok();
        let replay =
            slot.as_ref().and(peer.connection.client.prepared()).map(|capabilities| capabilities.replay);
        let (ledger, caller, id) = (self.clone(), caller.clone(), id.to_owned());
        let (answer, answered) = tokio::sync::oneshot::channel();
        // An attempt that is recorded and then abandoned would leave needless doubt, so this runs to its end.
        self.sends.spawn(async move {
            let stored = match ledger.store_new(None, &caller, &id, new, (&peer, accounts), replay).await {
                Ok(stored) => stored,
                Err(error) => return drop(answer.send(Err(error))),
            };
            let (snapshot, lease) = (stored.snapshot.clone(), stored.lease);
            let waiter = (!patience.is_zero()).then(|| ledger.listen(snapshot.key));
            drop(answer.send(Ok((stored, waiter))));
            let sent = match lease.and_then(|(lease, decided)| {
                Permit::new(&ledger, snapshot.clone(), peer.clone(), lease, decided)
            }) {
                Some(permit) => permit.send().await.map(drop),
                None => {
                    drop(slot);
                    ledger.send_if_there_is_room(snapshot, &peer).await
                }
            };
            if let Err(error) = sent {
                tracing::warn!(operation = id, %error, "the dispatch is left to a worker");
            }
        });
        let (mut stored, waiter) =
            answered.await.map_err(|_| Error::Unavailable("the ledger is shutting down".into()))??;
        if let Some(waiter) = waiter.filter(|_| !stored.snapshot.op.held) {
            tokio::select! {
                () = self.wait_on(waiter, &mut stored.snapshot, patience) => {}
                () = stop => {}
            }
        }
        Ok(stored.staged())
    }

    async fn admit(
        &self,
        caller: &Caller,
        id: &str,
        new: &NewOperation,
    ) -> Result<(Peer, Vec<serde_json::Value>), Error> {
        caller.require(Role::Buyer)?;
        new.check(caller, id)?;
        let accounts = new.accounts();
        let access = Access {
            tenant: &caller.tenant,
            principal: &caller.principal,
            seller: &new.seller,
            accounts: &accounts,
        };
        match self.peer(access).await {
            Ok(peer) => Ok((peer, accounts)),
            Err(error @ AccessError::UnknownSeller) => Err(Error::invalid("/seller", error.to_string())),
            // A request with no account at all is better told that it is invalid.
            Err(AccessError::Denied(_))
                if accounts == [serde_json::Value::Null] && new.must_name_account() =>
            {
                Err(Error::invalid("/request/account", "is required"))
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn store_new(
        &self,
        within: Within<'_, '_>,
        caller: &Caller,
        id: &str,
        new: NewOperation,
        (peer, accounts): (&Peer, Vec<serde_json::Value>),
        mut replay: Option<Replay>,
    ) -> Result<Stored, Error> {
        let (key, now) = (Uuid::now_v7(), self.store.db.now_within(within).await?);
        let (after, recovery_key) = (new.after.clone(), new.recovery_key.clone());
        let (seed, public_url) = (self.vault.seed(key.as_bytes()), self.public_url());
        let setting = Setting { key, seed, caller, id, seller: &peer.seller, accounts, public_url, now };
        let Frozen { binding, secrets, request, request_key_digest, op } = freeze(new, setting)?;
        let mut row = self.store.new_row(key, &binding, &secrets, &request);
        row.request_key_digest = request_key_digest;
        if op.kind == Kind::Purchase {
            row.follows = Some(self.predecessor(within, caller, after.as_deref(), &binding).await?);
        }
        let row = Arc::new(row);
        let blank = Snapshot {
            key,
            binding: Arc::new(binding),
            secrets: Arc::new(secrets),
            version: 0,
            op: Arc::new(op),
            queued_at: None,
            result: None,
            latest: None,
            request: Some(request),
            refusals: Vec::new(),
            newer_state: None,
            is_guess: false,
        };
        let change =
            Change { actor: Some(caller.principal.clone()), ..Change::new(Input::Acted(Action::Release)) };
        let (lease, mut may_retry) = (rand::random(), within.is_none());
        let mut granted = None;
        // A refusal is explained by a second look, by which time its cause may be gone.
        for _ in 0..8 {
            let (decided, now) = (Instant::now(), self.store.db.now_within(within).await?);
            let decision = first_decision(&blank, replay.map(|replay| (lease, replay)), peer, now);
            let permit = (decision.verdict == Verdict::Permit).then_some((lease, decided));
            granted = granted.or(permit);
            let Prepared { mut write, next, effects } =
                self.prepare(&blank, decision, &change, &peer.policy, now);
            write.new = Some(row.clone());
            crate::failpoint::crash("before-commit");
            match self.store.write_within(within, write).await {
                Ok(None) => {
                    crate::failpoint::crash("after-commit");
                    if within.is_none() {
                        self.recent.remember(&self.recent.place(key), &next);
                    }
                    self.announce(&next, &effects);
                    return Ok(Stored { snapshot: next, created: true, lease: permit });
                }
                Ok(Some(Refused::Moved)) => replay = None,
                Ok(Some(_)) => {
                    if let Some(snapshot) =
                        self.explain_refusal(within, &blank, &row, recovery_key.as_deref()).await?
                    {
                        // It is this very call's operation if only the acknowledgement was lost.
                        let lease =
                            granted.filter(|_| snapshot.op.lease.is_some_and(|held| held.id == lease));
                        return Ok(Stored { created: snapshot.key == key, snapshot, lease });
                    }
                }
                Err(Error::Unavailable(_)) if std::mem::take(&mut may_retry) => {}
                Err(error) => return Err(error),
            }
        }
        Err(Error::Unavailable("the natural key keeps changing hands".into()))
    }

    /// The purchase that `after` names, if it is one that can pass the key on. Otherwise the key must be free.
    async fn predecessor(
        &self,
        within: Within<'_, '_>,
        caller: &Caller,
        after: Option<&str>,
        new: &crate::rules::binding::Binding,
    ) -> Result<Uuid, Error> {
        let Some(after) = after else { return Ok(Uuid::nil()) };
        let passes_it_on = |it: &Snapshot| {
            let same_key = (&it.binding.seller, &it.binding.natural_key) == (&new.seller, &new.natural_key);
            same_key && it.op.kind == Kind::Purchase && it.op.state == State::Completed
        };
        Ok(self
            .store
            .load_within(within, Find::id(caller, after), false)
            .await?
            .filter(passes_it_on)
            .map_or(Uuid::nil(), |it| it.key))
    }

    /// The stored operation, if it is the same one. Otherwise what stood in the way, if it still does.
    async fn explain_refusal(
        &self,
        within: Within<'_, '_>,
        new: &Snapshot,
        row: &NewRow,
        recovery_key: Option<&str>,
    ) -> Result<Option<Snapshot>, Error> {
        let binding = &new.binding;
        let find = Find::Id { tenant: binding.tenant.clone(), id: binding.id.clone() };
        if let Some(stored) = self.store.load_within(within, find, true).await? {
            let recovery_key = recovery_key.map(|key| stored.secrets.recovery_digest(key));
            let is_same =
                stored.binding.content == binding.content && stored.binding.recovery_key == recovery_key;
            return if is_same { Ok(Some(stored)) } else { Err(Error::Drift(binding.id.clone())) };
        }
        if let Some(follows) = row.follows
            && let Some((holder, state)) = self.store.natural_key_holder(within, binding, follows).await?
        {
            return Err(Error::NaturalKeyHeld { holder, state });
        }
        match row.request_key_digest {
            Some(digest) if self.store.is_request_key_taken(within, digest).await? => {
                Err(Error::IdempotencyKeyTaken)
            }
            _ => Ok(None),
        }
    }
}

/// Stages, and begins the first attempt too if that is asked for and allowed.
fn first_decision(
    blank: &Snapshot,
    begin: Option<(u64, Replay)>,
    peer: &Peer,
    now: jiff::Timestamp,
) -> Decision {
    let begin = begin.map(|(lease, replay)| Input::Begin { lease, replay, account_held_until: None });
    let begun = begin.map(|input| decide(&blank.op, &input, &peer.policy, now));
    let mut decision =
        begun.filter(|decision| decision.verdict == Verdict::Permit).unwrap_or_else(|| Decision {
            next: (*blank.op).clone(),
            verdict: Verdict::Accepted,
            entries: Vec::new(),
            events: Vec::new(),
            keep: Keep::Nothing,
            watch: None,
            hold_account_until: None,
        });
    let note = match (blank.binding.adopted, blank.op.held) {
        (true, _) => "Adopted from another system.",
        (_, true) => "Staged and held.",
        _ => "Staged.",
    };
    decision.entries.insert(0, Entry { kind: "staged", note: note.into() });
    decision
}
