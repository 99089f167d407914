//! Fetching an operation, and waiting for it.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};
use uuid::Uuid;

use crate::{Caller, Error, Ledger, OperationView, store::Find, store::snapshot::Snapshot};

/// A change made in this process is heard at once. One made elsewhere is found by rereading at these waits.
const FIRST_REREAD: Duration = Duration::from_millis(20);
const LONGEST_REREAD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Waiters(Mutex<HashMap<Uuid, watch::Sender<Option<Snapshot>>>>);

pub(crate) struct Waiter {
    ledger: Ledger,
    key: Uuid,
    news: watch::Receiver<Option<Snapshot>>,
}

impl Waiters {
    pub(crate) fn tell(&self, snapshot: &Snapshot) {
        if let Some(news) = self.lock().get(&snapshot.key) {
            news.send_replace(Some(snapshot.clone()));
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Uuid, watch::Sender<Option<Snapshot>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let mut waiters = self.ledger.waiters.lock();
        // The receiver goes while the lock is held, so that two leavers cannot each count on the other.
        self.news = watch::channel(None).1;
        if waiters.get(&self.key).is_some_and(|news| news.receiver_count() == 0) {
            waiters.remove(&self.key);
        }
    }
}

impl Ledger {
    /// One operation, with its redacted request.
    pub async fn get(&self, caller: &Caller, id: &str) -> Result<OperationView, Error> {
        self.wait(caller, id, Duration::ZERO).await
    }

    /// The same, once it is settled, paused or in review, or else after `patience`.
    pub async fn wait(&self, caller: &Caller, id: &str, patience: Duration) -> Result<OperationView, Error> {
        let mut snapshot = self.load(Find::id(caller, id), true).await?;
        if patience.is_zero() || snapshot.op.needs_attention() {
            return Ok(snapshot.full_view());
        }
        let (request, refusals) = (snapshot.request.clone(), snapshot.refusals.clone());
        self.wait_on(self.listen(snapshot.key), &mut snapshot, patience).await;
        Ok(Snapshot { request, refusals, ..snapshot }.full_view())
    }

    pub(crate) fn listen(&self, key: Uuid) -> Waiter {
        let news = self.waiters.lock().entry(key).or_default().subscribe();
        Waiter { ledger: self.clone(), key, news }
    }

    /// A reread that fails is skipped: what the caller has been told so far is still true.
    pub(crate) async fn wait_on(&self, mut waiter: Waiter, snapshot: &mut Snapshot, patience: Duration) {
        let (started, mut gap) = (Instant::now(), FIRST_REREAD);
        while !snapshot.op.needs_attention() && started.elapsed() < patience {
            let nap = gap.min(patience.saturating_sub(started.elapsed()));
            let newer = match tokio::time::timeout(nap, waiter.news.changed()).await {
                Ok(_) => waiter.news.borrow_and_update().clone(),
                Err(_) => self.load(Find::Key(snapshot.key), false).await.ok(),
            };
            if let Some(newer) = newer.filter(|newer| newer.version > snapshot.version) {
                *snapshot = newer;
            }
            gap = (gap * 2).min(LONGEST_REREAD);
        }
    }
}
