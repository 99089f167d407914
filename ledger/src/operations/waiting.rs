//! Fetching an operation, and waiting for it.

use std::{sync::LazyLock, time::Duration};

use tokio::time::Instant;

use crate::{
    Error,
    ledger::Ledger,
    queries::view::OperationView,
    rules::{parties::Caller, snapshot::Snapshot},
    store::{Find, waiters::Waiter},
};

/// A change made in this process is heard at once. One made elsewhere is found by rereading, at waits that double.
const FIRST_REREAD: Duration = Duration::from_millis(32);
/// A seller that has just taken a task may call back at once, to another process.
const REREAD_AFTER_A_REPLY: Duration = Duration::from_millis(2);
const LONGEST_REREAD: Duration = Duration::from_millis(256);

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
            let nap = to_the_beat(gap).min(patience.saturating_sub(started.elapsed()));
            let newer = match tokio::time::timeout(nap, waiter.news.changed()).await {
                Ok(_) => waiter.news.borrow_and_update().clone(),
                Err(_) => self.store.load_newer(snapshot).await.ok().flatten(),
            };
            gap = (gap * 2).min(LONGEST_REREAD);
            if let Some(newer) = newer.filter(|newer| newer.version > snapshot.version) {
                if newer.op.lease().is_none() && snapshot.op.lease().is_some() {
                    gap = REREAD_AFTER_A_REPLY;
                }
                *snapshot = newer;
            }
        }
    }
}

/// About `gap`, but ending on a beat that all waiters keep, so that their rereads share a round trip.
fn to_the_beat(gap: Duration) -> Duration {
    static FIRST_BEAT: LazyLock<Instant> = LazyLock::new(Instant::now);
    let past_the_beat = (FIRST_BEAT.elapsed() + gap / 2).as_micros() % gap.as_micros();
    gap * 3 / 2 - Duration::from_micros(past_the_beat as u64)
}
