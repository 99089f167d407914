//! The open operations that this process has just committed.
//!
//! A seller often answers within moments, and its reply and its callback then race. Here they take
//! turns, and each starts from what the last one committed instead of reading it back. What is
//! remembered is a guess, which only a commit against its version makes good.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use adcp_ledger_protocol::client::Transport;
use uuid::Uuid;

use crate::{operations::commit::to_json, store::Find, store::snapshot::Snapshot};

/// Operations that share a slot displace each other, which costs a read.
const SLOTS: usize = 1024;
/// Short, so that a message is read against a snapshot no staler than a slow call would leave it.
const LIFETIME: Duration = Duration::from_secs(1);
/// The most that a remembered operation may hold of its request, in accounts and secrets.
const MAX_CALLERS_BYTES: usize = 1024;

pub(crate) struct Recent {
    by_key: Box<[Mutex<Option<Arc<Place>>>]>,
    keys_by_id: Box<[Mutex<Uuid>]>,
    hasher: RandomState,
}

/// Where one operation's writers meet.
pub(crate) struct Place {
    key: Uuid,
    pub(crate) turn: tokio::sync::Mutex<()>,
    last: Mutex<Option<(Snapshot, Instant)>>,
}

impl Place {
    /// What this process last committed, without the request, if it is past this version.
    pub(crate) fn newer_than(&self, version: i32) -> Option<Snapshot> {
        let last = lock(&self.last);
        let (snapshot, at) = last.as_ref()?;
        (snapshot.version > version && at.elapsed() < LIFETIME).then(|| snapshot.clone())
    }

    pub(crate) fn forget(&self) {
        lock(&self.last).take();
    }
}

impl Default for Recent {
    fn default() -> Self {
        Self {
            by_key: (0..SLOTS).map(|_| Mutex::default()).collect(),
            keys_by_id: (0..SLOTS).map(|_| Mutex::default()).collect(),
            hasher: RandomState::new(),
        }
    }
}

impl Recent {
    pub(crate) fn place(&self, key: Uuid) -> Arc<Place> {
        let mut slot = self.slot(key);
        slot.take_if(|place| place.key != key);
        slot.get_or_insert_with(|| Arc::new(Place { key, turn: Default::default(), last: Mutex::default() }))
            .clone()
    }

    /// A snapshot to read a seller's message against. Over A2A there is none: what a message means
    /// there depends on resumes and revisions, and a commit does not check the reading.
    pub(crate) fn guess(&self, find: &Find) -> Option<Snapshot> {
        let last = |key| self.slot(key).as_ref().filter(|place| place.key == key)?.newer_than(0);
        let guess = match find {
            Find::Key(key) => last(*key),
            Find::Id { tenant, id } => {
                let key = *self.key_of(tenant, id);
                last(key).filter(|it| (&it.binding.tenant, &it.binding.id) == (tenant, id))
            }
        };
        guess.filter(|guess| guess.binding.transport == Transport::Mcp)
    }

    /// Remembers a committed snapshot if it is open and small, and otherwise forgets the one before it.
    pub(crate) fn remember(&self, place: &Place, snapshot: &Snapshot) {
        let Snapshot { op, binding, secrets, .. } = snapshot;
        let is_worth_it = !op.is_settled()
            && op.pause.is_none()
            && op.error.is_none()
            && to_json(&(&binding.accounts, &secrets.in_request)).len() <= MAX_CALLERS_BYTES;
        let guess = is_worth_it.then(|| Snapshot { request: None, is_guess: true, ..snapshot.clone() });
        *lock(&place.last) = guess.map(|guess| (guess, Instant::now()));
        if is_worth_it {
            *self.key_of(&binding.tenant, &binding.id) = snapshot.key;
        }
    }

    fn slot(&self, key: Uuid) -> MutexGuard<'_, Option<Arc<Place>>> {
        lock(&self.by_key[self.hasher.hash_one(key) as usize % SLOTS])
    }

    fn key_of(&self, tenant: &str, id: &str) -> MutexGuard<'_, Uuid> {
        lock(&self.keys_by_id[self.hasher.hash_one((tenant, id)) as usize % SLOTS])
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
