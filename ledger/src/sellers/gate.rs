//! The one gate that every call to a seller passes: authorization, a slot, the seller's health and rate,
//! and the account's backoff.

use std::{
    collections::HashSet,
    sync::{
        Arc, PoisonError, RwLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use adcp_ledger_protocol::{
    Failure,
    budget::{Party, Pool, Share},
};
use jiff::Timestamp;
use serde_json::Value;
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use super::{
    access::{Access, AccessError, Authorizer},
    health::{Kind, Sign},
    peers::{Peer, Peers},
    traffic::Down,
};
use crate::{
    Error,
    rules::{
        binding::{Binding, account_digest},
        parties::{Caller, Seller},
    },
    store::{Store, Within},
};

/// How long a caller's read waits for the database to say whether its account is backed off.
const RELAYS_WAIT: Duration = Duration::from_millis(250);

/// What a call is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    /// Sending a write. The commit that permits it checks the backoff itself.
    Write,
    /// Sending a stop, or reading for one. It waits for nothing.
    Stop,
    /// Learning about a write that has been made, which a principal may do for as long as it may read.
    Follow,
    /// Reading the books about media buys, which are their tenant's whoever bought them.
    Watch,
    /// A read for a caller, which is authorized as a write is.
    Relay,
}

/// One call that wants to pass.
#[derive(Clone, Copy)]
pub(crate) struct Visit<'a> {
    pub(crate) tenant: &'a str,
    pub(crate) principal: &'a str,
    pub(crate) seller: &'a str,
    /// Every account that it is about.
    pub(crate) accounts: &'a [Value],
    /// The one that it names itself, whose backoff it obeys.
    pub(crate) account: Option<&'a Value>,
    pub(crate) call: Call,
}

/// Leave to call a seller now. Dropping it frees its slot.
pub(crate) struct Pass {
    pub(crate) peer: Peer,
    /// Its place among the tenant's calls to this seller, and among all of the process's. A stop has none.
    slot: Option<(OwnedSemaphorePermit, Share)>,
    /// Whether the turn that came with it has been used.
    is_used: AtomicBool,
}

impl Pass {
    fn new(peer: Peer, slot: Option<(OwnedSemaphorePermit, Share)>) -> Self {
        Self { peer, slot, is_used: AtomicBool::new(false) }
    }

    /// Makes one read within the seller's rate, and learns from its outcome how the seller is.
    pub(crate) async fn read<T>(&self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let (connection, is_stop) = (&self.peer.connection, self.slot.is_none());
        if self.is_used.swap(true, Ordering::Relaxed) && !is_stop {
            connection.traffic.turn(&self.peer.seller).await;
        }
        let began = Instant::now();
        let outcome = connection.party.urgent(is_stop).scope(call).await;
        connection.traffic.note(Kind::Read, Sign::of(outcome.as_ref().err()), began);
        outcome
    }
}

/// Why a call may not be made.
pub(crate) enum Closed {
    /// The authorizer says no.
    Denied(AccessError),
    /// The seller has asked for quiet until then.
    Backoff(Timestamp),
    /// The seller did not answer a probe, for this reason, and the next is due then. Only a write is kept back so.
    Down(String, Timestamp),
    /// The authorizer or the database did not answer.
    Unavailable(Error),
}

pub(crate) struct Gate {
    pub(crate) authorizer: Arc<dyn Authorizer>,
    store: Arc<Store>,
    peers: Peers,
    lease: Duration,
    /// Every call in flight, by the seller's address, so that one that hangs cannot take them all.
    calls: Pool,
    /// Tenants that are known to have operations under exactly this name.
    stored_tenants: RwLock<HashSet<String>>,
}

impl<'a> Visit<'a> {
    /// A call about an operation, made as the principal that staged it.
    pub(crate) fn of(binding: &'a Binding, call: Call) -> Self {
        let Binding { tenant, principal, seller, accounts, .. } = binding;
        Self { tenant, principal, seller, accounts, account: binding.account(), call }
    }

    fn access(self) -> Access<'a> {
        let Self { tenant, principal, seller, accounts, call, .. } = self;
        Access {
            tenant,
            principal,
            seller,
            accounts,
            is_follow_up: matches!(call, Call::Follow | Call::Stop | Call::Watch),
            is_watch: call == Call::Watch,
        }
    }
}

impl From<AccessError> for Closed {
    fn from(error: AccessError) -> Self {
        match error {
            AccessError::Unavailable(why) => Self::Unavailable(Error::Unavailable(why)),
            denial => Self::Denied(denial),
        }
    }
}

fn address(peer: &Peer) -> Party {
    Party::named(peer.seller.endpoint.url.as_str())
}

impl Gate {
    pub(crate) fn new(
        authorizer: Arc<dyn Authorizer>,
        store: Arc<Store>,
        lease: Duration,
        max_calls: usize,
    ) -> Self {
        let (peers, calls) = (Peers::new(store.clone()), Pool::new(max_calls.max(1)));
        Self { authorizer, store, peers, lease, calls, stored_tenants: RwLock::default() }
    }

    /// Authorizes afresh, for something that calls nobody, such as staging or taking a callback.
    pub(crate) async fn authorize(&self, visit: Visit<'_>) -> Result<Peer, AccessError> {
        let seller = self.authorizer.authorize(visit.access()).await?;
        let connection = self.peers.connection(visit.tenant, &seller);
        Ok(Peer { policy: seller.policy(self.lease), seller, connection })
    }

    /// Refuses a tenant whose name differs from a known one only by case. It would have none of that one's
    /// natural keys, and so could buy its orders again.
    pub(crate) async fn check_spelling(&self, within: Within<'_, '_>, tenant: &str) -> Result<(), Error> {
        if self.stored_tenants.read().unwrap_or_else(PoisonError::into_inner).contains(tenant) {
            return Ok(());
        }
        let configured = self.authorizer.spelling(tenant);
        if configured.as_deref() == Some(tenant) {
            return Ok(());
        }
        match self.store.stored_spelling(within, tenant).await?.or(configured) {
            Some(known) if known != tenant => {
                Err(Error::Forbidden(format!("the tenant {tenant:?} differs only by case from {known:?}")))
            }
            known => {
                self.stored_tenants.write().unwrap_or_else(PoisonError::into_inner).extend(known);
                Ok(())
            }
        }
    }

    /// Waits until the call may be made. Access is decided again after any wait.
    pub(crate) async fn enter(&self, visit: Visit<'_>) -> Result<Pass, Closed> {
        let peer = self.authorize(visit).await?;
        let pass = match self.enter_at_once(&peer, visit.call) {
            Some(pass) => pass,
            None => {
                let slot = self.wait_for_slot(&peer, visit.call).await?;
                Pass::new(self.authorize(visit).await?, Some(slot))
            }
        };
        if matches!(visit.call, Call::Follow | Call::Watch | Call::Relay) {
            let account = account_digest(visit.tenant, visit.seller, visit.account);
            let backoff = self.store.backoff_until(account);
            let backoff = match visit.call {
                Call::Relay => tokio::time::timeout(RELAYS_WAIT, backoff).await.unwrap_or(Ok(None)),
                _ => backoff.await,
            };
            match backoff {
                Ok(Some(until)) => return Err(Closed::Backoff(until)),
                // A caller's read records nothing, so it can do without the database.
                Err(error) if visit.call != Call::Relay => return Err(Closed::Unavailable(error)),
                Ok(None) | Err(_) => {}
            }
        }
        Ok(pass)
    }

    async fn wait_for_slot(&self, peer: &Peer, call: Call) -> Result<(OwnedSemaphorePermit, Share), Closed> {
        let (connection, traffic) = (&peer.connection, &peer.connection.traffic);
        let clear = async || {
            if call == Call::Write
                && let Err(Down { error, next_probe_in }) = traffic.clear(&connection.client).await
            {
                let now = self.store.db.now().await.map_err(Closed::Unavailable)?;
                return Err(Closed::Down(error, now + next_probe_in));
            }
            Ok(())
        };
        let slot = connection.slots.clone().acquire_owned().await.expect("the slots are never closed");
        let share = self.calls.take(address(peer), 1).await;
        clear().await?;
        traffic.turn(&peer.seller).await;
        // A call may have failed during that wait.
        clear().await?;
        Ok((slot, share))
    }

    /// A pass for a call that has just been authorized, unless it would have to wait.
    pub(crate) fn enter_at_once(&self, peer: &Peer, call: Call) -> Option<Pass> {
        if call == Call::Stop {
            return Some(Pass::new(peer.clone(), None));
        }
        let (slots, traffic) = (peer.connection.slots.clone(), &peer.connection.traffic);
        let slot = (slots.try_acquire_owned().ok()?, self.calls.try_take(address(peer), 1)?);
        let may_go = (call != Call::Write || traffic.is_clear()) && traffic.try_turn(&peer.seller);
        may_go.then(|| Pass::new(peer.clone(), Some(slot)))
    }

    /// Whether a caller's tenant has a seller of this id.
    pub(crate) async fn knows(&self, Caller { tenant, principal, .. }: &Caller, seller: &str) -> bool {
        let visit = Visit { tenant, principal, seller, accounts: &[], account: None, call: Call::Follow };
        !matches!(self.authorizer.authorize(visit.access()).await, Err(AccessError::UnknownSeller))
    }

    /// The settings of an operation's seller, whether or not it may be reached.
    pub(crate) async fn seller(&self, binding: &Binding) -> Arc<Seller> {
        let seller = match self.authorizer.timings(&binding.tenant, &binding.seller) {
            Some(seller) => Some(seller),
            None => self.authorizer.authorize(Visit::of(binding, Call::Follow).access()).await.ok(),
        };
        seller.unwrap_or_else(|| {
            Arc::new(Seller::new("", "https://seller.invalid".parse().expect("it is a URL")))
        })
    }
}
