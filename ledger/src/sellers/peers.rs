//! What this process keeps about each seller: its session, its keys, and the calls in flight to it.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, PoisonError, RwLock, Weak},
};

use adcp_ledger_protocol::{Failure, Reply, budget::Party};
use adcp_ledger_protocol::{client::Client, keys::KeyDirectory};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    health::{Kind, Sign},
    scans::Scans,
    traffic::Traffic,
};
use crate::rules::{machine::Policy, parties::Seller};
use crate::store::Store;

/// An authorizer may give one seller several credentials, by principal or account.
const MAX_CONNECTIONS_PER_SELLER: usize = 16;

/// One tenant's way to one seller under one credential.
pub(crate) struct Connection {
    pub(crate) client: Client,
    pub(crate) keys: KeyDirectory,
    pub(crate) slots: Arc<Semaphore>,
    /// Places in the queue for a slot, for sends that no caller waits on.
    pub(crate) queue: Arc<Semaphore>,
    pub(crate) scans: Scans,
    /// The signing keys already recorded, with their locations.
    pub(crate) recorded_keys: Mutex<HashSet<(String, String)>>,
    pub(super) traffic: Arc<Traffic>,
    /// The tenant, whose share of memory the replies take.
    pub(super) party: Party,
    made_for: Arc<Seller>,
}

/// A seller that may be reached right now.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) seller: Arc<Seller>,
    pub(crate) connection: Arc<Connection>,
    pub(crate) policy: Policy,
}

pub(crate) struct Peers {
    connections: RwLock<HashMap<TenantAndSeller, Vec<Arc<Connection>>>>,
    /// By seller id. Tenants that reach a seller in the same way share one.
    traffic: Mutex<HashMap<String, Vec<Weak<Traffic>>>>,
    store: Arc<Store>,
}

type TenantAndSeller = (String, String);

impl Peers {
    pub(super) fn new(store: Arc<Store>) -> Self {
        Self { connections: RwLock::default(), traffic: Mutex::default(), store }
    }

    fn traffic(&self, seller: &Arc<Seller>) -> Arc<Traffic> {
        let mut all = self.traffic.lock().unwrap_or_else(PoisonError::into_inner);
        let known = all.entry(seller.id.clone()).or_default();
        known.retain(|traffic| traffic.strong_count() > 0);
        let same = known.iter().filter_map(Weak::upgrade).find(|it| it.made_for.endpoint == seller.endpoint);
        same.unwrap_or_else(|| {
            let traffic = Arc::new(Traffic::new(seller.clone(), self.store.clone()));
            known.push(Arc::downgrade(&traffic));
            traffic
        })
    }

    pub(super) fn connection(&self, tenant: &str, seller: &Arc<Seller>) -> Arc<Connection> {
        let name = (tenant.to_owned(), seller.id.clone());
        let find = |known: &Vec<Arc<Connection>>| known.iter().find(|it| it.serves(seller)).cloned();
        if let Some(found) =
            self.connections.read().unwrap_or_else(PoisonError::into_inner).get(&name).and_then(find)
        {
            return found;
        }
        let mut all = self.connections.write().unwrap_or_else(PoisonError::into_inner);
        let known = all.entry(name).or_default();
        find(known).unwrap_or_else(|| {
            known.truncate(MAX_CONNECTIONS_PER_SELLER - 1);
            known.insert(0, Arc::new(Connection::new(tenant, seller, self.traffic(seller))));
            known[0].clone()
        })
    }
}

impl Connection {
    fn new(tenant: &str, seller: &Arc<Seller>, traffic: Arc<Traffic>) -> Self {
        Self {
            client: Client::new(seller.endpoint.clone()),
            keys: KeyDirectory::new(seller.endpoint.url.clone(), seller.jwks_url.clone())
                .with_publishers(seller.publishers.clone()),
            slots: Arc::new(Semaphore::new(seller.concurrency.clamp(1, 10_000))),
            queue: Arc::new(Semaphore::new(1024)),
            scans: Scans::default(),
            recorded_keys: Mutex::default(),
            traffic,
            party: Party::named(tenant),
            made_for: seller.clone(),
        }
    }

    fn serves(&self, seller: &Arc<Seller>) -> bool {
        let ours = &self.made_for;
        Arc::ptr_eq(ours, seller)
            || (&ours.endpoint, &ours.jwks_url, &ours.publishers, ours.concurrency)
                == (&seller.endpoint, &seller.jwks_url, &seller.publishers, seller.concurrency)
    }
}

impl Peer {
    /// Makes a write that has passed the gate, and learns from its outcome how the seller is.
    pub(crate) async fn write(
        &self,
        is_stop: bool,
        call: impl Future<Output = Result<Reply, Failure>>,
    ) -> Result<Reply, Failure> {
        let began = Instant::now();
        let outcome = self.connection.party.urgent(is_stop).scope(call).await;
        let error = outcome.as_ref().ok().and_then(|reply| reply.errors.first());
        let sign = match error {
            Some(error) if error.code() == "RATE_LIMITED" && error.retry_after().is_none() => {
                Sign::Overloaded
            }
            _ => Sign::of(outcome.as_ref().err()),
        };
        self.connection.traffic.note(Kind::Write, sign, began);
        if sign == Sign::Broken {
            // The probe goes now, so that an outage shows even if no other write is waiting.
            let connection = self.connection.clone();
            tokio::spawn(async move { connection.traffic.clear(&connection.client).await.is_ok() });
        }
        outcome
    }

    /// Does what a write needs beforehand. Success may come from a cache, so only a failure shows how the seller is.
    pub(crate) async fn prepare(&self) -> Result<Arc<adcp_ledger_protocol::Capabilities>, Failure> {
        let (began, Connection { client, traffic, .. }) = (Instant::now(), &*self.connection);
        client.prepare().await.inspect_err(|failure| traffic.note(Kind::Read, Sign::of(Some(failure)), began))
    }

    /// Where the seller says that its keys are described.
    pub(crate) async fn identity(&self) -> Result<Arc<adcp_ledger_protocol::Capabilities>, String> {
        self.connection.client.prepare().await.map_err(|failure| failure.to_string())
    }
}
