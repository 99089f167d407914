//! Looking after a deployment.

mod adopt;
pub(crate) mod doctor;
pub(crate) mod findings;
pub(crate) mod prune;
mod reconcile;
pub(crate) mod reseal;
mod restore;
mod thaw;
pub(crate) mod upgrade;

use crate::Ledger;

/// Looks after the whole ledger, across tenants. It comes from [`Ledger::admin`].
#[derive(Clone, Copy)]
pub struct Admin<'a> {
    pub(crate) ledger: &'a Ledger,
}

impl Admin<'_> {
    /// Ends a console's session at every replica.
    #[doc(hidden)]
    pub async fn log_out(self, session: uuid::Uuid, expires_at: jiff::Timestamp) -> Result<(), crate::Error> {
        self.ledger.store.log_out(session, expires_at).await
    }
}

impl Ledger {
    /// Migration, checks, pruning and resealing.
    pub fn admin(&self) -> Admin<'_> {
        Admin { ledger: self }
    }
}
