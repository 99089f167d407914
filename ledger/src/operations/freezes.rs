//! Freezing a tenant's writes, and thawing them.

use super::actions::checked_note;
use crate::{
    Error,
    ledger::Ledger,
    rules::parties::{Caller, Role, is_name},
    store::{Topic, freezes::Freezing},
};

impl Ledger {
    /// Holds back every send and resend of the caller's tenant, or only those to `seller`. Stops still go, and
    /// outcomes are still learned. It is in force on every replica once this returns. It needs the operator role.
    pub async fn freeze(
        &self,
        caller: &Caller,
        seller: Option<&str>,
        note: Option<&str>,
    ) -> Result<(), Error> {
        self.set_freeze(caller, seller, note, true).await
    }

    /// Lifts the tenant's freezes, or only lets writes to `seller` go. It needs the operator role.
    ///
    /// A restore's freeze is lifted by [`Admin::thaw`](crate::Admin::thaw), which first reads the sellers' books.
    pub async fn thaw(&self, caller: &Caller, seller: Option<&str>, note: Option<&str>) -> Result<(), Error> {
        caller.require(Role::Operator)?;
        if is_name(&caller.tenant)
            && self
                .store
                .is_frozen_by_restore(&caller.tenant, seller.filter(|it| is_name(it)).unwrap_or_default())
                .await?
        {
            return Err(Error::StillFrozen(
                "the ledger was restored from a backup: thaw it through `admin()`".into(),
            ));
        }
        self.lift_freeze(caller, seller, note).await
    }

    pub(crate) async fn lift_freeze(
        &self,
        caller: &Caller,
        seller: Option<&str>,
        note: Option<&str>,
    ) -> Result<(), Error> {
        self.set_freeze(caller, seller, note, false).await?;
        self.store.notifier.notify(Topic::Work);
        Ok(())
    }

    async fn set_freeze(
        &self,
        caller: &Caller,
        seller: Option<&str>,
        note: Option<&str>,
        is_frozen: bool,
    ) -> Result<(), Error> {
        caller.require(Role::Operator)?;
        let (tenant, principal, note) = (
            caller.tenant.as_str(),
            caller.principal.as_str(),
            checked_note(note)?.map(|note| note.replace('\0', "\u{fffd}")),
        );
        if !is_name(tenant) {
            return Err(Error::NotFound);
        }
        // A mistyped seller would leave its writes flowing behind a freeze that seems to be on.
        if let Some(seller) = seller
            && !(is_name(seller) && (!is_frozen || self.gate.knows(caller, seller).await))
        {
            return Err(Error::invalid("/seller", "is not a seller of this tenant"));
        }
        let note = note.as_deref();
        self.store
            .set_freeze(Freezing { tenant, seller, is_frozen, principal: Some(principal), note })
            .await?;
        tracing::warn!(tenant, seller, principal, note, "{}", if is_frozen { "frozen" } else { "thawed" });
        Ok(())
    }
}
