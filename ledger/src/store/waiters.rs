//! Telling this process's waiting callers of what it has just committed.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::watch;

use crate::rules::{ids::OperationKey, snapshot::Snapshot};

#[derive(Clone, Default)]
pub(crate) struct Waiters(Arc<Mutex<HashMap<OperationKey, watch::Sender<Option<Snapshot>>>>>);

pub(crate) struct Waiter {
    all: Waiters,
    key: OperationKey,
    pub(crate) news: watch::Receiver<Option<Snapshot>>,
}

impl Waiters {
    pub(crate) fn listen(&self, key: OperationKey) -> Waiter {
        Waiter { all: self.clone(), key, news: self.lock().entry(key).or_default().subscribe() }
    }

    pub(crate) fn tell(&self, snapshot: &Snapshot) {
        if let Some(news) = self.lock().get(&snapshot.key) {
            news.send_replace(Some(Snapshot { request: None, ..snapshot.clone() }));
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<OperationKey, watch::Sender<Option<Snapshot>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let mut waiters = self.all.lock();
        // The receiver goes while the lock is held, so that two leavers cannot each count on the other.
        self.news = watch::channel(None).1;
        if waiters.get(&self.key).is_some_and(|news| news.receiver_count() == 0) {
            waiters.remove(&self.key);
        }
    }
}
