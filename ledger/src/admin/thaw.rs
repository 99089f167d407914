//! Thawing a ledger that may have come back from a backup.

use super::{
    Admin,
    adopt::{MAY_BE_LOST, WHOSE_IS_UNKNOWN},
    findings::{Adoption, Reconcile, Reconciled},
};
use crate::{Caller, Directory, Error, Role, Tenants};

impl Admin<'_> {
    /// Thaws as [`Ledger::thaw`](crate::Ledger::thaw) does, but lifts a restore's freeze only after adopting the
    /// tenant's buys that carry its marker, so that an agent that repeats a lost order buys nothing.
    ///
    /// Unless it is `unchecked`, it thaws nothing if a seller's books cannot be read, or show a new buy that has no
    /// record and no marker to say which order it was.
    pub async fn thaw(
        &self,
        directory: &Directory,
        caller: &Caller,
        seller: Option<&str>,
        note: Option<&str>,
        unchecked: bool,
    ) -> Result<(), Error> {
        caller.require(Role::Operator)?;
        if self.is_from_dump().await? {
            return Err(Error::StillFrozen(
                "the database has come from a backup: run `adcp-ledger restored`".into(),
            ));
        }
        let store = &self.ledger.store;
        for mut request in self.reconciliations(directory, &caller.tenant).await? {
            let is_thawed = seller.is_none_or(|id| id == request.seller);
            if is_thawed && !unchecked && store.is_frozen_by_restore(&caller.tenant, &request.seller).await? {
                request.adopt = Adoption::Marked;
                self.adopt_lost_buys(caller, &request).await?;
            }
        }
        self.ledger.lift_freeze(caller, seller, note).await?;
        // A principal for all tenants may have bought for one that the backup never heard of.
        if directory.principals().iter().any(|principal| principal.tenants == Tenants::All) {
            return Ok(());
        }
        store.end_restore_once_thawed(&self.tenants(directory).await?).await
    }

    async fn adopt_lost_buys(&self, caller: &Caller, request: &Reconcile) -> Result<(), Error> {
        let mut obstacle = None;
        let tell = |finding| match finding {
            Reconciled::Unread(account) => obstacle = Some(account.error),
            Reconciled::Unknown(buy)
                if buy.natural_key.is_some() && buy.note.as_deref() == Some(WHOSE_IS_UNKNOWN) =>
            {
                obstacle = Some(format!("media buy {:?}: {WHOSE_IS_UNKNOWN}", buy.media_buy_id))
            }
            Reconciled::Unknown(buy) if buy.note.as_deref() == Some(MAY_BE_LOST) => {
                obstacle = Some(format!("media buy {:?}: {MAY_BE_LOST}", buy.media_buy_id))
            }
            _ => {}
        };
        self.reconcile(caller, request, tell).await?;
        obstacle.map_or(Ok(()), |why| {
            Err(Error::StillFrozen(format!(
                "what was bought from {} after the backup is not known for sure ({why}). \
                 Thaw the other sellers one by one, or thaw `unchecked` once you have compared the books yourself",
                request.seller
            )))
        })
    }
}
