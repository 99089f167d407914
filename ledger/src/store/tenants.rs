//! The tenants that have operations.

use tokio_postgres::types::Type;

use super::{Store, Within, param};
use crate::Error;

impl Store {
    /// This tenant's name if it has operations, or else that of one whose name differs only by case.
    pub(crate) async fn stored_spelling(
        &self,
        within: Within<'_, '_>,
        tenant: &str,
    ) -> Result<Option<String>, Error> {
        let sql = "with recursive settled (tenant) as (
                       select min(tenant) from @.facets
                       union all
                       select (select min(f.tenant) from @.facets f where f.tenant > s.tenant) from settled s where s.tenant is not null)
                   select coalesce(
                       (select tenant from @.facets where tenant = $1 limit 1),
                       (select tenant from (select tenant from settled union select tenant from @.open_operations) known
                        where lower(tenant) = $2 order by tenant = $1 desc limit 1))";
        let folded = tenant.to_ascii_lowercase();
        let params = [param(&tenant, Type::TEXT), param(&folded, Type::TEXT)];
        Ok(self.db.query_within(within, sql, &params).await?[0].get(0))
    }
}
