//! What a write needs to know of the buy that it changes.

use crate::{
    Error,
    ledger::Ledger,
    rules::{media_buy::Facts, parties::Seller},
    store::media_buys::{BuyRow, Checked},
};

/// Every read of a buy goes through the changes since its last check, so this many are folded into one.
const MANY_CHANGES: usize = 32;

/// A tenant's record of a buy.
pub(crate) struct KnownBuy {
    pub(crate) account: Option<serde_json::Value>,
    pub(crate) facts: Facts,
}

impl Ledger {
    /// A tenant's record of a buy, if it has one. Another tenant's buy at an entry that they share does not exist for it.
    pub(crate) async fn known_buy(
        &self,
        tenant: &str,
        seller: &Seller,
        id: &str,
    ) -> Result<Option<KnownBuy>, Error> {
        let rows = self.store.media_buy(&seller.id, id).await?;
        let (mut own, others): (Vec<_>, Vec<_>) =
            rows.into_iter().partition(|row| row.binding.tenant == tenant);
        let Some(row) = own.pop() else {
            let is_anothers = others.iter().any(|row| seller.shares_books_with(row.endpoint));
            return if is_anothers { Err(Error::NotFound) } else { Ok(None) };
        };
        let known = KnownBuy { account: row.binding.account().cloned(), facts: row.facts() };
        if row.changes.len() >= MANY_CHANGES {
            self.sends.spawn(self.clone().fold_changes(row));
        }
        Ok(Some(known))
    }

    /// It is stored as a check is, so of this and a check that is under way, only the first counts.
    async fn fold_changes(self, mut row: BuyRow) {
        row.watch.fold(&row.changes);
        let checked = [Checked { row, events: Vec::new(), spend_growth: None }];
        if let Err(error) = self.store.record_watches(&checked, None).await {
            tracing::debug!(%error, "a buy's changes are left for its next check");
        }
    }
}
