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
                        "{moved} values were resealed, but {unreadable} are damaged or sealed under a ledger key \
                         that is not configured"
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
}
