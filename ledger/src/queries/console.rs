//! What a console asks beyond lists and the overview.

use serde::Deserialize;
use uuid::Uuid;

use super::list::tenant_names;
use crate::{Error, Filter, OperationView, Overview, Queries, Reason, Tenants};

/// The most values that are offered for one filter.
const MAX_CHOICES: i32 = 1000;

/// One tenant's open operations with one seller that wait for one reason.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// Whose they are.
    pub tenant: String,
    /// The seller's id.
    pub seller: String,
    /// Why they wait.
    pub reason: Reason,
    /// How many there are, up to [`Overview::MAX_COUNT`].
    pub count: u64,
}

/// The values that some tenants' operations have in each member that lists filter on, in order.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct Choices {
    /// The tenants that have any.
    pub tenants: Vec<String>,
    /// Sellers' ids.
    pub sellers: Vec<String>,
    /// AdCP tools.
    pub tools: Vec<String>,
    /// The principals that staged them.
    pub principals: Vec<String>,
    /// Account ids.
    pub accounts: Vec<String>,
}

impl Queries<'_> {
    /// What the tenants' open operations wait for. A reason that only a newer release knows is left out.
    pub async fn waits(self, tenants: &Tenants) -> Result<Vec<Wait>, Error> {
        let rows: Vec<_> = self.ledger.store.waits(tenant_names(tenants), Overview::MAX_COUNT as i32).await?;
        Ok(rows.into_iter().filter_map(|row| serde_json::from_value(row).ok()).collect())
    }

    /// The oldest operations that wait for `reason`: up to `limit`, and at most [`Filter::MAX_LIMIT`].
    pub async fn waiting(
        self,
        tenants: &Tenants,
        reason: Reason,
        limit: usize,
    ) -> Result<Vec<OperationView>, Error> {
        let limit = limit.min(Filter::MAX_LIMIT) as i32;
        let listed = self.ledger.store.waiting(tenant_names(tenants), reason.code(), limit).await?;
        let mut views = self.views(&listed).await?;
        // An operation may have moved on since its key was found.
        views.retain(|it| it.reason_code == Some(reason));
        Ok(views)
    }

    /// What the tenants' lists can be filtered by.
    pub async fn choices(self, tenants: &Tenants) -> Result<Choices, Error> {
        self.ledger.store.choices(tenant_names(tenants), MAX_CHOICES).await
    }

    /// Whether a console's session has been logged out.
    #[doc(hidden)]
    pub async fn is_logged_out(self, session: Uuid) -> Result<bool, Error> {
        self.ledger.store.is_logged_out(session).await
    }
}
