//! Fetching an operation, and waiting for it.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    Error,
    ledger::Ledger,
    queries::view::OperationView,
    rules::{parties::Caller, snapshot::Snapshot},
    store::{Find, waiters::Waiter},
};

/// A change made in this process is heard at once. One made elsewhere is found by rereading at these waits.
const FIRST_REREAD: Duration = Duration::from_millis(20);
const LONGEST_REREAD: Duration = Duration::from_millis(250);

impl Ledger {
    /// One operation, with its redacted request.
    pub async fn get(&self, caller: &Caller, id: &str) -> Result<OperationView, Error> {
        self.wait(caller, id, Duration::ZERO).await
    }

    /// The same, once it is settled, paused or in review, or else after `patience`.
    pub async fn wait(&self, caller: &Caller, id: &str, patience: Duration) -> Result<OperationView, Error> {
        let load = || self.store.load_to_show(Find::id(caller, id), &caller.tenant);
        let (mut snapshot, room) = load().await?;
        if patience.is_zero() || snapshot.op.needs_attention() {
            return Ok(snapshot.full_view());
        }
        drop(room);
        let is_large = snapshot.has_large_request();
        snapshot.forget_large_request();
        let (request, refusals) = (snapshot.request.clone(), snapshot.refusals.clone());
        self.wait_on(self.store.waiters.listen(snapshot.key), &mut snapshot, patience).await;
        if is_large {
            let (snapshot, _room) = load().await?;
            return Ok(snapshot.full_view());
        }
        Ok(Snapshot { request, refusals, ..snapshot }.full_view())
    }

    /// A reread that fails is skipped: what the caller has been told so far is still true.
    pub(crate) async fn wait_on(&self, mut waiter: Waiter, snapshot: &mut Snapshot, patience: Duration) {
        let (started, mut gap) = (Instant::now(), FIRST_REREAD);
        while !snapshot.op.needs_attention() && started.elapsed() < patience {
            let nap = gap.min(patience.saturating_sub(started.elapsed()));
            let newer = match tokio::time::timeout(nap, waiter.news.changed()).await {
                Ok(_) => waiter.news.borrow_and_update().clone(),
                Err(_) => self.store.load(Find::Key(snapshot.key), false).await.ok(),
            };
            if let Some(newer) = newer.filter(|newer| newer.version > snapshot.version) {
                *snapshot = newer;
            }
            gap = (gap * 2).min(LONGEST_REREAD);
        }
    }
}
