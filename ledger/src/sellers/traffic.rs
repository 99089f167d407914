//! The calls that one process makes to one seller under one credential, whichever tenants they are for.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use adcp_ledger_protocol::{Failure, client::Client};
use serde_json::json;
use tokio::time::Instant;

use super::health::{Clearance, Health, Kind, News, Sign};
use crate::{rules::parties::Seller, store::Store};

pub(super) struct Traffic {
    pub(super) made_for: Arc<Seller>,
    store: Arc<Store>,
    health: Mutex<Health>,
    /// Why the last probe failed.
    last_error: Mutex<String>,
    /// One call probes while the others wait for its answer.
    probing: tokio::sync::Mutex<()>,
    /// Calls that wait for a turn, first come first served.
    queue: tokio::sync::Mutex<()>,
}

/// A seller that did not answer its last probe.
pub(crate) struct Down {
    pub(crate) next_probe_in: Duration,
    pub(crate) error: String,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Traffic {
    pub(super) fn new(made_for: Arc<Seller>, store: Arc<Store>) -> Self {
        let (health, last_error, probing, queue) = Default::default();
        Self { made_for, store, health, last_error, probing, queue }
    }

    /// Whether a write may go with no probe.
    pub(super) fn is_clear(&self) -> bool {
        let now = Instant::now();
        lock(&self.health).clearance(now, now) == Clearance::Go
    }

    /// Succeeds once a write may go, probing the seller with a read if a call has failed.
    pub(super) async fn clear(&self, client: &Client) -> Result<(), Down> {
        if self.is_clear() {
            return Ok(());
        }
        let asked = Instant::now();
        let _probing = self.probing.lock().await;
        loop {
            let began = Instant::now();
            let clearance = lock(&self.health).clearance(asked, began);
            match clearance {
                Clearance::Go => return Ok(()),
                Clearance::WaitFor(next_probe_in) => {
                    return Err(Down { next_probe_in, error: lock(&self.last_error).clone() });
                }
                Clearance::Probe => {
                    let failure = Box::pin(client.read("get_adcp_capabilities", json!({}))).await.err();
                    *lock(&self.last_error) = failure.as_ref().map(Failure::to_string).unwrap_or_default();
                    self.note(Kind::Probe, Sign::of(failure.as_ref()), began);
                }
            }
        }
    }

    /// Takes a turn if one is due now and nobody waits for it.
    pub(super) fn try_turn(&self, seller: &Seller) -> bool {
        let mut health = lock(&self.health);
        self.queue.try_lock().is_ok() && health.take_turn(seller.rate, Instant::now()).is_ok()
    }

    pub(super) async fn turn(&self, seller: &Seller) {
        let _first_in_line = self.queue.lock().await;
        loop {
            let Err(turn) = lock(&self.health).take_turn(seller.rate, Instant::now()) else { return };
            tokio::time::sleep_until(turn).await;
        }
    }

    pub(super) fn note(&self, kind: Kind, sign: Sign, began: Instant) {
        let Some(news) = lock(&self.health).note(kind, sign, began, Instant::now()) else { return };
        let (store, seller, error) =
            (self.store.clone(), self.made_for.clone(), lock(&self.last_error).clone());
        tokio::spawn(async move {
            let (endpoint, seller) = (seller.endpoint_digest(), seller.id.as_str());
            let stored = match news {
                News::Down => {
                    tracing::warn!(
                        seller,
                        error,
                        "the seller is down, so writes wait until it answers a read"
                    );
                    store.note_outage(seller, endpoint, Some(&error)).await
                }
                News::Slowed => {
                    tracing::warn!(seller, "the seller refuses or fails calls, so they are slowed");
                    store.note_outage(seller, endpoint, None).await
                }
                News::Recovered => {
                    tracing::info!(seller, "the seller answers again, and calls ramp up");
                    store.end_outage(seller, endpoint).await
                }
            };
            if let Err(error) = stored {
                tracing::debug!(seller, %error, "other processes were not told");
            }
        });
    }
}
