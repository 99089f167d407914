//! Making a ledger safe after it has come back from a backup.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Admin;
use crate::{
    Error,
    rules::{
        ids::OperationKey,
        incoming::Incoming,
        machine::{Action, Input},
    },
    store::{Find, Topic, freezes::Freezing},
};

impl Admin<'_> {
    /// Freezes every tenant, and makes each write that could still be sent wait for a readback or an operator,
    /// since it may have been sent or canceled after the backup was taken. Returns how many operations were open.
    ///
    /// Run it before any other process starts. A worker does so by itself in a database that was loaded from a dump.
    pub async fn restored(&self) -> Result<u64, Error> {
        let (ledger, note) = (self.ledger, Some("The database was restored from a backup."));
        ledger
            .store
            .set_freeze(Freezing { tenant: "*", seller: None, is_frozen: true, principal: None, note })
            .await?;
        let (mut after, mut count) = (OperationKey(uuid::Uuid::nil()), 0);
        loop {
            let keys = ledger.store.open_keys_after(after).await?;
            let Some(last) = keys.last() else { break };
            (after, count) = (*last, count + keys.len() as u64);
            let mark = async |key| {
                let snapshot = match ledger.store.load(Find::Key(key), false).await {
                    // It has been reported, and what cannot be read cannot be sent.
                    Err(Error::Unreadable(_)) => return Ok(()),
                    snapshot => snapshot?,
                };
                ledger.apply(snapshot, &Incoming::new(Input::Acted(Action::Restored))).await.map(drop)
            };
            stream::iter(keys).map(mark).buffer_unordered(64).try_collect::<()>().await?;
        }
        ledger.store.accept_origin().await?;
        tracing::warn!(open = count, "restored from a backup, so every tenant is frozen until it is thawed");
        Ok(count)
    }

    /// Whether the database has been loaded from a dump since [`restored`](Self::restored) last ran. It is frozen until then.
    pub async fn is_from_dump(&self) -> Result<bool, Error> {
        self.ledger.store.is_from_dump().await
    }

    /// Has the database taken for a loaded dump, because its files have been copied.
    #[doc(hidden)]
    pub async fn note_copy(&self) -> Result<(), Error> {
        self.ledger.store.disown_origin().await
    }

    /// Lifts every freeze of every tenant, a restore's included.
    pub async fn thaw_all(&self) -> Result<(), Error> {
        let order = Freezing { tenant: "*", seller: None, is_frozen: false, principal: None, note: None };
        self.ledger.store.set_freeze(order).await?;
        self.ledger.store.notifier.notify(Topic::Work);
        Ok(())
    }
}
