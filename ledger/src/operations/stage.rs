//! Staging: the commit after which a write cannot be lost, and its natural key cannot be bought twice.

use std::{sync::Arc, time::Duration};

use adcp_ledger_protocol::Replay;
use adcp_ledger_protocol::client::Moment;
use serde_json::{Value, value::RawValue};
use tokio_postgres::Transaction;
use uuid::Uuid;

use super::{
    commit::{Commit, Committed},
    permit::Permit,
};
use crate::{
    Error, Existing,
    ledger::Ledger,
    queries::view::OperationView,
    rules::{
        ids::{LeaseId, OperationKey},
        incoming::Incoming,
        machine::{Begin, Input, Staging, Verdict},
        natural_key::KeyRefusal,
        new_operation::NewOperation,
        parties::{Caller, Role},
        request::{Frozen, Setting, freeze},
        snapshot::Snapshot,
    },
    sellers::{
        access::AccessError,
        gate::{Call, Visit},
        peers::Peer,
    },
    store::{Find, Within},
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

/// A write that has been checked, authorized and frozen.
pub(crate) struct Draft {
    pub(crate) frozen: Frozen,
    pub(crate) peer: Peer,
}

pub(crate) struct Stored {
    pub(crate) snapshot: Snapshot,
    pub(crate) created: bool,
    /// No later than the moment that a lease granted by the staging commit counts from.
    decided: Moment,
}

impl Stored {
    fn staged(&self) -> Staged {
        let request = self.snapshot.request.as_ref().filter(|_| self.snapshot.op.holds().dispatch);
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
        let draft = self.draft(None, caller, id, new).await?;
        Ok(self.store_new(None, draft, None).await?.staged())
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
        let draft = self.draft(Some(transaction), caller, id, new).await?;
        Ok(self.store_new(Some(transaction), draft, None).await?.staged())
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
        let draft = self.draft(None, caller, id, new).await?;
        let (peer, lease) = (draft.peer.clone(), LeaseId(rand::random()));
        let stored = self.store_new(None, draft, Some(Begin { lease, replay })).await?;
        Ok((stored.staged(), Permit::new(self, stored.snapshot, peer, lease, stored.decided)))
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
    #[doc(hidden)]
    pub async fn submit_until(
        &self,
        caller: &Caller,
        id: &str,
        new: NewOperation,
        patience: Duration,
        stop: impl Future<Output = ()>,
    ) -> Result<Staged, Error> {
        self.submit_draft(self.draft(None, caller, id, new).await?, patience, stop).await
    }

    pub(crate) async fn submit_draft(
        &self,
        draft: Draft,
        patience: Duration,
        stop: impl Future<Output = ()>,
    ) -> Result<Staged, Error> {
        // With the seller's capabilities at hand and a free slot, the first attempt shares the staging commit.
        let (peer, lease) = (draft.peer.clone(), LeaseId(rand::random()));
        let declared = peer.connection.client.prepared();
        // A large request must first wait for room to be sent in.
        let (new, is_small) = (&draft.frozen.snapshot, !draft.frozen.snapshot.has_large_request());
        let pass = (is_small && declared.is_some())
            .then(|| self.gate.enter_at_once(&peer, super::dispatch::call_to_send(new)))
            .flatten();
        let declared = pass.as_ref().and(declared);
        let begin = declared.map(|capabilities| Begin { lease, replay: capabilities.replay });
        let (ledger, (answer, answered)) = (self.clone(), tokio::sync::oneshot::channel());
        // An attempt that is recorded and then abandoned would leave needless doubt, so this runs to its end.
        self.sends.spawn(async move {
            let mut stored = match ledger.store_new(None, draft, begin).await {
                Ok(stored) => stored,
                Err(error) => return drop(answer.send(Err(error))),
            };
            if !stored.snapshot.op.holds().any() {
                stored.snapshot.forget_large_request();
            }
            let (snapshot, decided) = (stored.snapshot.clone(), stored.decided);
            let binding = snapshot.binding.clone();
            let waiter = (!patience.is_zero()).then(|| ledger.store.waiters.listen(snapshot.key));
            drop(answer.send(Ok((stored, waiter))));
            let sent = match Permit::new(&ledger, snapshot.clone(), peer.clone(), lease, decided) {
                Some(permit) => permit.send().await.map(drop),
                None => {
                    drop(pass);
                    ledger.send_if_there_is_room(snapshot, &peer).await
                }
            };
            if let Err(error) = sent {
                tracing::warn!(operation = &*binding.id, %error, "the dispatch is left to a worker");
            }
        });
        let (mut stored, waiter) =
            answered.await.map_err(|_| Error::Unavailable("the ledger is shutting down".into()))??;
        if let Some(waiter) = waiter.filter(|_| !stored.snapshot.op.holds().any()) {
            tokio::select! {
                () = self.wait_on(waiter, &mut stored.snapshot, patience) => {}
                () = stop => {}
            }
        }
        Ok(stored.staged())
    }

    async fn draft(
        &self,
        within: Within<'_, '_>,
        caller: &Caller,
        id: &str,
        new: NewOperation,
    ) -> Result<Draft, Error> {
        caller.require(Role::Buyer)?;
        self.draft_for(within, caller, id, new, Call::Write).await
    }

    /// Checks, authorizes as `call` requires, and freezes.
    pub(crate) async fn draft_for(
        &self,
        within: Within<'_, '_>,
        caller: &Caller,
        id: &str,
        new: NewOperation,
        call: Call,
    ) -> Result<Draft, Error> {
        new.check(caller, id)?;
        let (accounts, Caller { tenant, principal, .. }) = (new.accounts(), caller);
        let visit =
            Visit { tenant, principal, seller: &new.seller, accounts: &accounts, account: None, call };
        let peer = self.gate.authorize(visit).await.map_err(|error| match error {
            AccessError::UnknownSeller => Error::invalid("/seller", error.to_string()),
            // A request with no account at all is better told that it is invalid.
            AccessError::Denied(_) if accounts == [Value::Null] && new.must_name_account() => {
                Error::invalid("/request/account", "is required")
            }
            error => error.into(),
        })?;
        self.gate.check_spelling(within, tenant).await?;
        let buy = match new.changed_buy().filter(|_| peer.seller.is_shared || call != Call::Stop) {
            Some(buy) => self.known_buy(tenant, &peer.seller, buy).await?,
            None => None,
        };
        let setting = Setting {
            key: OperationKey(Uuid::now_v7()),
            seed: rand::random(),
            request_key: self.store.request_key(within, tenant, id).await?,
            caller,
            id,
            seller: &peer.seller,
            accounts,
            buys_account: buy.as_ref().and_then(|buy| buy.account.clone()),
            packages: buy.map(|buy| buy.facts.budget.packages.into_keys().collect()),
            public_url: self.public_url(),
            now: self.store.db.time_within(within).await?.now,
        };
        Ok(Draft { frozen: freeze(new, setting)?, peer })
    }

    pub(crate) async fn store_new(
        &self,
        within: Within<'_, '_>,
        Draft { frozen, peer }: Draft,
        begin: Option<Begin>,
    ) -> Result<Stored, Error> {
        let Frozen { snapshot: new, request_key_digest, grounds, .. } = &frozen;
        let row = Arc::new(self.store.new_row(new, *request_key_digest));
        let staging = Staging { grounds: grounds.clone(), needs_approval: false, begin };
        let incoming =
            Incoming { actor: Some(new.binding.principal.clone()), ..Incoming::new(Input::Stage(staging)) };
        let how = Commit { within, new: Some(&row), ..(&peer.seller).into() };
        let (started, mut outcome) = (Moment::now(), self.commit(new.clone(), &incoming, how).await);
        // If only the acknowledgement was lost, a second try finds this very operation, lease and all.
        if within.is_none() && outcome.as_ref().is_err_and(Error::is_transient) {
            outcome = self.commit(new.clone(), &incoming, how).await;
        }
        let refusal = match outcome {
            Ok(it) if it.snapshot.version > 0 => {
                return Ok(Stored { snapshot: it.snapshot, created: true, decided: it.decided });
            }
            Ok(committed) => refusal(&new.binding.id, committed),
            Err(error @ Error::LimitExceeded(_)) => error,
            Err(error) => return Err(error),
        };
        // Whatever refused it, a repeat is answered with what is stored.
        let find = Find::Id { tenant: new.binding.tenant.clone(), id: new.binding.id.to_string() };
        match self.store.load_within(within, find.clone(), false).await? {
            Some(mut stored) if frozen.is_same_as(&stored) => {
                // Only now is the stored request known to be no larger than the one that has room.
                if !stored.op.is_settled() {
                    stored = self.store.load_within(within, find, true).await?.unwrap_or(stored);
                }
                Ok(Stored { created: stored.key == new.key, snapshot: stored, decided: started })
            }
            Some(stored) => Err(Error::Drift(Box::new(Existing {
                id: stored.binding.id.to_string(),
                state: stored.view().state,
                media_buy_id: stored.media_buy_id().map(ToString::to_string),
            }))),
            None => {
                if let Error::LimitExceeded(exceeded) = &refusal {
                    self.metrics.limit_refused(exceeded.period);
                }
                Err(refusal)
            }
        }
    }
}

/// Why a new operation was not stored, unless it is a repeat.
fn refusal(id: &str, committed: Committed) -> Error {
    match committed.verdict {
        Verdict::KeyRefused(KeyRefusal::Held(holder)) => Error::NaturalKeyHeld {
            holder: holder.id.to_string(),
            state: holder.state.to_string(),
            media_buy_id: holder.media_buy_id.map(|buy| buy.to_string()),
        },
        Verdict::KeyRefused(KeyRefusal::NothingToFollow) => {
            Error::invalid("/after", "must name the completed purchase that holds this natural key")
        }
        Verdict::Declined(why) if committed.refused.is_none() => {
            Error::Conflict { action: "stage", id: id.into(), why }
        }
        _ => Error::IdempotencyKeyTaken,
    }
}
