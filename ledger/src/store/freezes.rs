//! Freezes, and whether the database has been loaded from a dump.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;
use utoipa::ToSchema;

use super::{Store, param, snapshot::parse};
use crate::Error;

/// A freeze, which holds back every write but a stop.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Freeze {
    /// Whose writes. It is `*` after a restore, for every tenant that has not been thawed since.
    pub tenant: String,
    /// Only those to this seller.
    pub seller: Option<String>,
    /// The sellers that have been thawed on their own.
    pub thawed_sellers: Vec<String>,
    /// Who froze it, unless a restore did.
    pub frozen_by: Option<String>,
    /// Why.
    pub note: Option<String>,
    /// Since when.
    #[schema(value_type = String, format = DateTime)]
    pub frozen_at: Timestamp,
}

impl std::fmt::Display for Freeze {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let whose = if self.tenant == "*" { "every tenant" } else { &self.tenant };
        let to = match (&self.seller, &self.thawed_sellers[..]) {
            (Some(seller), _) => format!(" to {seller}"),
            (None, []) => String::new(),
            (None, thawed) => format!(" to all but {}", thawed.join(", ")),
        };
        let by = self.frozen_by.as_deref().unwrap_or("a restore");
        write!(formatter, "Writes of {whose}{to} are frozen, by {by} at {:.0}", self.frozen_at)?;
        self.note.as_ref().map_or(Ok(()), |note| write!(formatter, ": {note}"))
    }
}

/// One order to freeze or thaw. The tenant `*` stands for all.
pub(crate) struct Freezing<'a> {
    pub(crate) tenant: &'a str,
    pub(crate) seller: Option<&'a str>,
    pub(crate) is_frozen: bool,
    pub(crate) principal: Option<&'a str>,
    pub(crate) note: Option<&'a str>,
}

impl Store {
    /// Once this returns, no commit on any replica grants a permit that the freeze forbids.
    pub(crate) async fn set_freeze(&self, order: Freezing<'_>) -> Result<(), Error> {
        let seller = order.seller.unwrap_or_default();
        let params = [
            param(&order.tenant, Type::TEXT),
            param(&seller, Type::TEXT),
            param(&order.is_frozen, Type::BOOL),
            param(&order.principal, Type::TEXT),
            param(&order.note, Type::TEXT),
        ];
        self.db.query("select @.set_freeze($1, $2, $3, $4, $5)", &params).await.map(drop)
    }

    /// The freezes in force for some tenants, or with none named for all.
    pub(crate) async fn freezes(&self, tenants: Option<&[String]>) -> Result<Vec<Freeze>, Error> {
        let rows = self.db.query("select @.list_freezes($1)", &[param(&tenants, Type::TEXT_ARRAY)]).await?;
        parse(rows[0].get::<_, &str>(0).as_bytes())
    }

    /// Whether a restore has frozen a tenant's writes to a seller, and nobody has thawed them since.
    pub(crate) async fn is_frozen_by_restore(&self, tenant: &str, seller: &str) -> Result<bool, Error> {
        let sql = "select exists (select from @.freezes where tenant = '*') and not exists (
                       select from @.freezes where tenant = $1 and seller in ($2, '') and not is_frozen)";
        Ok(self.db.query(sql, &[param(&tenant, Type::TEXT), param(&seller, Type::TEXT)]).await?[0].get(0))
    }

    /// Ends a restore's freeze, which covers tenants yet to come, if each of these has been thawed.
    pub(crate) async fn end_restore_once_thawed(&self, tenants: &[String]) -> Result<(), Error> {
        let sql = "delete from @.freezes
                   where (tenant = '*' or seller = '' and not is_frozen)
                     and $1 <@ array(select tenant collate \"default\" from @.freezes where seller = '' and not is_frozen)";
        self.db.query(sql, &[param(&tenants, Type::TEXT_ARRAY)]).await.map(drop)
    }

    /// Whether the rows have been copied from another database since `restored` last ran.
    pub(crate) async fn is_from_dump(&self) -> Result<bool, Error> {
        Ok(self.db.query("select @.is_from_dump()", &[]).await?[0].get(0))
    }

    pub(crate) async fn disown_origin(&self) -> Result<(), Error> {
        let sql = "update @.origin set written_by = '' returning @.commit_synchronously()";
        self.db.query(sql, &[]).await.map(drop)
    }

    pub(crate) async fn accept_origin(&self) -> Result<(), Error> {
        let sql = "update @.origin set written_by = pg_current_xact_id()::xid::text returning @.commit_synchronously()";
        self.db.query(sql, &[]).await.map(drop)
    }
}
