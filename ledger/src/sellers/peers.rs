//! What this process keeps about each seller: its session, its keys, and the calls in flight to it.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, PoisonError, RwLock},
};

use adcp_ledger_protocol::{client::Client, keys::KeyDirectory};
use tokio::sync::Semaphore;

use super::scans::Scans;
use crate::rules::{machine::Policy, parties::Seller};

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
    made_for: Arc<Seller>,
}

/// A seller that may be reached right now.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) seller: Arc<Seller>,
    pub(crate) connection: Arc<Connection>,
    pub(crate) policy: Policy,
}

#[derive(Default)]
pub(crate) struct Peers(RwLock<HashMap<TenantAndSeller, Vec<Arc<Connection>>>>);

type TenantAndSeller = (String, String);

impl Peers {
    pub(super) fn connection(&self, tenant: &str, seller: &Arc<Seller>) -> Arc<Connection> {
        let name = (tenant.to_owned(), seller.id.clone());
        let find = |known: &Vec<Arc<Connection>>| known.iter().find(|it| it.serves(seller)).cloned();
        if let Some(found) = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&name).and_then(find) {
            return found;
        }
        let mut all = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let known = all.entry(name).or_default();
        find(known).unwrap_or_else(|| {
            known.truncate(MAX_CONNECTIONS_PER_SELLER - 1);
            known.insert(0, Arc::new(Connection::new(seller)));
            known[0].clone()
        })
    }
}

impl Connection {
    fn new(seller: &Arc<Seller>) -> Self {
        Self {
            client: Client::new(seller.endpoint.clone()),
            keys: KeyDirectory::new(seller.endpoint.url.clone(), seller.jwks_url.clone()),
            slots: Arc::new(Semaphore::new(seller.concurrency.clamp(1, 10_000))),
            queue: Arc::new(Semaphore::new(1024)),
            scans: Scans::default(),
            recorded_keys: Mutex::default(),
            made_for: seller.clone(),
        }
    }

    fn serves(&self, seller: &Arc<Seller>) -> bool {
        let ours = &self.made_for;
        Arc::ptr_eq(ours, seller)
            || (&ours.endpoint, &ours.jwks_url, ours.concurrency)
                == (&seller.endpoint, &seller.jwks_url, seller.concurrency)
    }
}

impl Peer {
    /// Where the seller says that its keys are described.
    pub(crate) async fn identity(&self) -> Result<serde_json::Value, String> {
        let capabilities = self.connection.client.prepare().await.map_err(|failure| failure.to_string())?;
        Ok(capabilities.identity.clone())
    }
}
