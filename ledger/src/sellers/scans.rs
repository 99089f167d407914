//! Sharing one scan of an account's media buys among all the operations that ask for it.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::sync::OwnedMutexGuard;
use uuid::Uuid;

use crate::rules::ids::OperationKey;

/// Operations that fall due together wait this long for one another.
const GATHERING: Duration = Duration::from_millis(50);

/// The scans of one seller, by account.
#[derive(Default)]
pub(crate) struct Scans(Mutex<HashMap<Uuid, Arc<Account>>>);

#[derive(Default)]
struct Account {
    asking: Mutex<HashSet<OperationKey>>,
    scanning: Arc<tokio::sync::Mutex<()>>,
}

/// The duty to scan an account. The next scan begins when it is dropped.
pub(crate) struct Turn {
    pub(crate) askers: HashSet<OperationKey>,
    _scanning: OwnedMutexGuard<()>,
}

impl Scans {
    /// Waits until another caller's scan has served this operation, or else until it is this caller's turn to scan.
    pub(crate) async fn ask(&self, account: Uuid, key: OperationKey) -> Option<Turn> {
        let account =
            self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(account).or_default().clone();
        let asking = || account.asking.lock().unwrap_or_else(PoisonError::into_inner);
        asking().insert(key);
        let scanning = account.scanning.clone().lock_owned().await;
        if !asking().contains(&key) {
            return None;
        }
        tokio::time::sleep(GATHERING).await;
        Some(Turn { askers: std::mem::take(&mut *asking()), _scanning: scanning })
    }
}
