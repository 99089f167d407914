//! Moving sealed values to the first ledger key, so that the others can be dropped.

use std::time::Duration;

use crate::{Admin, Error, store::reseal::Pass};

/// A row that was locked or changed during one pass is left for the next.
const MAX_PASSES: u32 = 10;

impl Admin<'_> {
    /// Seals every stored value under the first ledger key, and returns how many values it moved.
    ///
    /// It works in short transactions beside running processes, which must all have that key first
    /// already, and it can be interrupted and run again. It succeeds only after a whole pass has found
    /// nothing under another key, and then the other keys can be dropped.
    pub async fn reseal(self) -> Result<u64, Error> {
        let mut moved = 0;
        for passes in 0..MAX_PASSES {
            let pass = self.ledger.store.reseal().await?;
            moved += pass.moved;
            match pass {
                Pass { found: 0, unreadable: 0, .. } => return Ok(moved),
                Pass { found: 0, unreadable, .. } => {
                    return Err(Error::Unreadable(format!(
                        "{moved} values were resealed, but {unreadable} cannot be opened: they are damaged, or \
                         sealed under a ledger key that is not configured"
                    )));
                }
                _ => tokio::time::sleep(Duration::from_millis(100) * passes).await,
            }
        }
        Err(Error::Config(format!(
            "{moved} values were resealed, but more keep appearing under an older key: \
             put the new key first in every process, then reseal again"
        )))
    }

    /// The fingerprints of the ledger keys that data is sealed under and that are not configured.
    pub async fn missing_keys(self) -> Result<Vec<String>, Error> {
        self.ledger.store.db.missing_keys(None).await
    }

    /// Gives up on every ledger key that is not configured, so that the ledger can be used without them.
    /// Returns how many values that dropped. Stop every process first.
    ///
    /// The requests, results and evidence under those keys are gone for good, as if they had been pruned.
    /// Ids, states, natural keys, media buys and history lines are not sealed, and stay. A schema that is
    /// out of date is migrated first.
    pub async fn forget_missing_keys(self) -> Result<u64, Error> {
        self.migrate_despite_keys(true, |_| {}).await?;
        let mut dropped = 0;
        for _ in 0..MAX_PASSES {
            match self.ledger.store.drop_lost().await? {
                Pass { found: 0, .. } => return Ok(dropped),
                pass => dropped += pass.moved,
            }
        }
        Err(Error::Config(
            "a running process still seals with a key that is not configured here: stop it".into(),
        ))
    }
}
