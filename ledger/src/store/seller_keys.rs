//! The keys that have signed callbacks, and where they were published.

use tokio_postgres::types::Type;

use super::{Store, param};
use crate::Error;

/// A key that has signed for the first time.
pub(crate) struct FirstSeen {
    /// Where the seller's last key was published, if that was elsewhere.
    pub(crate) moved_from: Option<String>,
}

impl Store {
    pub(crate) async fn record_seller_key(
        &self,
        tenant: &str,
        seller: &str,
        key_id: &str,
        location: &str,
    ) -> Result<Option<FirstSeen>, Error> {
        let sql = "insert into @.seller_keys (tenant, seller, key_id, location, moved_from)
                   values ($1, $2, $3, $4, nullif((select location from @.seller_keys where (tenant, seller) = ($1, $2)
                                                   order by first_seen_at desc limit 1), $4))
                   on conflict do nothing returning moved_from";
        let values = [tenant, seller, key_id, location];
        let rows = self.db.query(sql, &values.each_ref().map(|value| param(value, Type::TEXT))).await?;
        Ok(rows.first().map(|row| FirstSeen { moved_from: row.get(0) }))
    }
}
