//! What only the console reads: why operations wait, what lists can be filtered by, and who has logged out.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use tokio_postgres::types::Type;
use uuid::Uuid;

use super::{Store, lists::Listed, param, snapshot::parse};
use crate::Error;

impl Store {
    /// The rows of `waits`, as JSON objects.
    pub(crate) async fn waits<T: DeserializeOwned>(
        &self,
        tenants: Option<Vec<&str>>,
        cap: i32,
    ) -> Result<T, Error> {
        self.json("select coalesce(json_agg(w), '[]')::text from @.waits($1, $2) w", tenants, cap).await
    }

    pub(crate) async fn choices<T: DeserializeOwned>(
        &self,
        tenants: Option<Vec<&str>>,
        cap: i32,
    ) -> Result<T, Error> {
        self.json("select @.choices($1, $2)", tenants, cap).await
    }

    async fn json<T: DeserializeOwned>(
        &self,
        sql: &str,
        tenants: Option<Vec<&str>>,
        cap: i32,
    ) -> Result<T, Error> {
        let rows = self.db.query(sql, &[param(&tenants, Type::TEXT_ARRAY), param(&cap, Type::INT4)]).await?;
        parse(rows[0].get::<_, &str>(0).as_bytes())
    }

    pub(crate) async fn waiting(
        &self,
        tenants: Option<Vec<&str>>,
        reason: &str,
        limit: i32,
    ) -> Result<Vec<Listed>, Error> {
        let params =
            [param(&tenants, Type::TEXT_ARRAY), param(&reason, Type::TEXT), param(&limit, Type::INT4)];
        Ok(self
            .db
            .query("select * from @.waiting($1, $2, $3)", &params)
            .await?
            .iter()
            .map(Listed::of)
            .collect())
    }

    /// It also forgets the sessions that expired long ago, whatever any process's clock says.
    pub(crate) async fn log_out(&self, session: Uuid, expires_at: Timestamp) -> Result<(), Error> {
        let sql = "with forgotten as (delete from @.logouts where expires_at < now() - interval '7 days'),
                        ended as (insert into @.logouts values ($1, $2) on conflict do nothing)
                   select @.commit_synchronously()";
        self.db
            .query(sql, &[param(&session, Type::UUID), param(&expires_at, Type::TIMESTAMPTZ)])
            .await
            .map(drop)
    }

    pub(crate) async fn is_logged_out(&self, session: Uuid) -> Result<bool, Error> {
        let rows =
            self.db.query("select from @.logouts where session = $1", &[param(&session, Type::UUID)]).await?;
        Ok(!rows.is_empty())
    }
}
