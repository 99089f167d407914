//! Publishing settlements again, for a consumer that has lost them or has just been added.

use futures_util::future::try_join_all;
use jiff::Timestamp;

use super::{DEFAULT_STREAM, Events, render::SETTLED};
use crate::{Caller, Error, Filter, OperationView, Role, Tenants, store::Find};

/// Small, because each operation's result is in memory three times while its event is made.
const PAGE: usize = 100;

impl Events<'_> {
    /// Adds an `adcp.operation.settled` event again for each of the tenant's operations that settled at or after
    /// `settled_from`: to one stream, or else to all that take the type. Returns how many operations that was.
    ///
    /// Each event has the id and time of the first, and the operation as it stands now. It needs the operator role.
    pub async fn replay(
        self,
        caller: &Caller,
        settled_from: Timestamp,
        stream: Option<&str>,
    ) -> Result<u64, Error> {
        caller.require(Role::Operator)?;
        if let Some(name) = stream.filter(|name| *name != DEFAULT_STREAM) {
            self.check_takes_settlements(name, &caller.tenant).await?;
        }
        let (ledger, tenants) = (self.ledger, Tenants::one(&caller.tenant));
        let mut filter = Filter { settled_from: Some(settled_from), limit: Some(PAGE), ..Filter::default() };
        let mut replayed = 0;
        loop {
            let page = ledger.queries().list(&tenants, &filter).await?;
            let event = async |operation: &OperationView| {
                let snapshot = ledger.store.load(Find::id(caller, &operation.id), false).await?;
                let mut event = snapshot
                    .settlement_event(operation.settled_at.unwrap_or(settled_from), &ledger.store.vault);
                event.stream = stream.map(Into::into);
                Ok::<_, Error>(event)
            };
            ledger.store.add_events(&try_join_all(page.items.iter().map(event)).await?).await?;
            replayed += page.items.len() as u64;
            filter.cursor = page.next_cursor;
            if filter.cursor.is_none() {
                tracing::info!(
                    tenant = caller.tenant,
                    principal = caller.principal,
                    replayed,
                    "events replayed"
                );
                return Ok(replayed);
            }
        }
    }

    async fn check_takes_settlements(self, name: &str, tenant: &str) -> Result<(), Error> {
        let stored = self.subscriptions().await?;
        let named = stored.iter().filter(|it| it.name == name).map(|it| (&it.tenants, it));
        match Tenants::pick(named, tenant) {
            Some(stream) if stream.takes(SETTLED) => Ok(()),
            Some(_) => {
                Err(Error::Config(format!("the stream {name:?} does not have {SETTLED} among its types")))
            }
            None => Err(Error::Config(format!("the tenant {tenant} has no stream named {name:?}"))),
        }
    }
}
