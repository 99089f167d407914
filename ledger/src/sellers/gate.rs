//! The one gate that every call to a seller passes: authorization, a slot, and the account's backoff.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    access::{Access, AccessError, Authorizer},
    peers::{Peer, Peers},
};
use crate::{
    Error,
    rules::{
        binding::{Binding, account_digest},
        parties::{Caller, Seller},
    },
    store::Store,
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
    _slot: Option<OwnedSemaphorePermit>,
}

/// Why a call may not be made.
pub(crate) enum Closed {
    /// The authorizer says no.
    Denied(AccessError),
    /// The seller has asked for quiet until then.
    Backoff(Timestamp),
    /// The authorizer or the database did not answer.
    Unavailable(Error),
}

pub(crate) struct Gate {
    pub(crate) authorizer: Arc<dyn Authorizer>,
    store: Arc<Store>,
    peers: Peers,
    lease: Duration,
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

impl Gate {
    pub(crate) fn new(authorizer: Arc<dyn Authorizer>, store: Arc<Store>, lease: Duration) -> Self {
        Self { authorizer, store, peers: Peers::default(), lease }
    }

    /// Authorizes afresh, for something that calls nobody, such as staging or taking a callback.
    pub(crate) async fn authorize(&self, visit: Visit<'_>) -> Result<Peer, AccessError> {
        let seller = self.authorizer.authorize(visit.access()).await?;
        let connection = self.peers.connection(visit.tenant, &seller);
        Ok(Peer { policy: seller.policy(self.lease), seller, connection })
    }

    /// Waits until the call may be made. Access is decided again after any wait.
    pub(crate) async fn enter(&self, visit: Visit<'_>) -> Result<Pass, Closed> {
        let peer = self.authorize(visit).await?;
        let pass = match self.enter_at_once(&peer, visit.call) {
            Some(pass) => pass,
            None => {
                let slot = peer.connection.slots.clone().acquire_owned().await.ok();
                Pass { peer: self.authorize(visit).await?, _slot: slot }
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

    /// A pass for a write that has just been authorized, unless it would have to wait.
    pub(crate) fn enter_at_once(&self, peer: &Peer, call: Call) -> Option<Pass> {
        let slot = match call {
            Call::Stop => None,
            _ => Some(peer.connection.slots.clone().try_acquire_owned().ok()?),
        };
        Some(Pass { peer: peer.clone(), _slot: slot })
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
