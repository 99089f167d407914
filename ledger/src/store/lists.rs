//! Pages of operations, and the overview.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use tokio_postgres::{Row, types::Type};
use uuid::Uuid;

use super::{Store, param, snapshot::parse};
use crate::Error;

/// Which operations a page holds. `None` allows any.
pub(crate) struct Selection<'a> {
    pub(crate) tenants: Option<Vec<&'a str>>,
    pub(crate) seller: Option<&'a str>,
    pub(crate) tool: Option<&'a str>,
    pub(crate) state: Option<&'a str>,
    pub(crate) principal: Option<&'a str>,
    pub(crate) account: Option<&'a str>,
    pub(crate) natural_key: Option<&'a str>,
    pub(crate) media_buy_id: Option<&'a str>,
    pub(crate) purchase_order_ref: Option<&'a str>,
    pub(crate) disputed: Option<bool>,
    /// With this, the page is in the order of settlement, and otherwise of staging.
    pub(crate) settled_from: Option<Timestamp>,
    /// The page starts below this settlement time, if it is in that order, and then below this key.
    pub(crate) below: (Option<Timestamp>, Uuid),
}

/// An operation on a page.
pub(crate) struct Listed {
    pub(crate) key: Uuid,
    pub(crate) settled_at: Option<Timestamp>,
    /// How much it takes to fetch, while it is still compressed.
    pub(super) bytes: usize,
}

impl Listed {
    pub(super) fn of(row: &Row) -> Self {
        Self { key: row.get(0), settled_at: row.get(1), bytes: row.get::<_, i32>(2) as usize }
    }
}

impl Store {
    /// The `size` newest operations of a selection.
    pub(crate) async fn list(&self, selection: &Selection<'_>, size: usize) -> Result<Vec<Listed>, Error> {
        let size = size as i32;
        let params = [
            param(&selection.tenants, Type::TEXT_ARRAY),
            param(&selection.seller, Type::TEXT),
            param(&selection.tool, Type::TEXT),
            param(&selection.state, Type::TEXT),
            param(&selection.principal, Type::TEXT),
            param(&selection.account, Type::TEXT),
            param(&selection.natural_key, Type::TEXT),
            param(&selection.media_buy_id, Type::TEXT),
            param(&selection.purchase_order_ref, Type::TEXT),
            param(&selection.disputed, Type::BOOL),
            param(&selection.settled_from, Type::TIMESTAMPTZ),
            param(&selection.below.0, Type::TIMESTAMPTZ),
            param(&selection.below.1, Type::UUID),
            param(&size, Type::INT4),
        ];
        let sql = "select * from @.list(row($1, $2, $3, $4, $5, $6), $7, $8, $9, $10, $11, $12, $13, $14)";
        let rows = self.db.query(sql, &params).await?;
        Ok(rows.iter().map(Listed::of).collect())
    }

    /// What is open, late, disputed or unpublished. Counting stops at `cap`.
    pub(crate) async fn overview<T: DeserializeOwned>(
        &self,
        tenants: Option<Vec<&str>>,
        cap: i32,
    ) -> Result<T, Error> {
        let params = [param(&tenants, Type::TEXT_ARRAY), param(&cap, Type::INT4)];
        parse(self.db.query("select @.overview($1, $2)", &params).await?[0].get::<_, &str>(0).as_bytes())
    }
}
