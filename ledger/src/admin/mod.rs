//! Looking after a deployment.

mod adopt;
pub(crate) mod doctor;
pub(crate) mod prune;
pub(crate) mod reconcile;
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

impl Ledger {
    /// Migration, checks, pruning and resealing.
    pub fn admin(&self) -> Admin<'_> {
        Admin { ledger: self }
    }
}
