//! The freezes that are in force.

use super::Queries;
use crate::{Error, sellers::directory::Tenants, store::freezes::Freeze};

impl Queries<'_> {
    /// The freezes in force for these tenants.
    pub async fn freezes(&self, tenants: &Tenants) -> Result<Vec<Freeze>, Error> {
        let names = if let Tenants::Named(names) = tenants { Some(&names[..]) } else { None };
        self.ledger.store.freezes(names).await
    }
}
