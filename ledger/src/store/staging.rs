//! What is written once, at staging, and what can stand in its way.

use serde_json::json;
use tokio_postgres::types::Type;
use uuid::Uuid;

use super::{Store, Within, param};
use crate::{
    Error,
    json::to_json,
    rules::binding::{Binding, Secrets},
};

/// The members of a binding that have columns of their own. `whole_binding` puts them back.
const COLUMNS: [&str; 7] =
    ["tenant", "id", "principal", "seller", "tool", "natural_key", "purchase_order_ref"];

pub(super) fn without_columns(binding: &Binding) -> String {
    let mut rest = json!(binding);
    if let Some(members) = rest.as_object_mut() {
        members.retain(|name, _| !COLUMNS.contains(&name.as_str()));
    }
    to_json(&rest)
}

/// A row of `operations`, apart from those columns.
pub(crate) struct NewRow {
    pub(crate) follows: Option<Uuid>,
    pub(crate) request_key_digest: Option<Uuid>,
    pub(super) binding: String,
    pub(super) secrets: Vec<u8>,
    pub(super) request: Option<Vec<u8>>,
    pub(super) request_secrets: Option<Vec<u8>>,
}

impl Store {
    /// Seals a new operation's row. It holds neither a natural key nor an idempotency key yet.
    pub(crate) fn new_row(&self, key: Uuid, binding: &Binding, secrets: &Secrets, request: &[u8]) -> NewRow {
        let seal = |column, value: &[u8]| self.vault.seal(key.as_bytes(), column, value);
        let in_request = Some(&secrets.in_request).filter(|all| !all.is_empty());
        NewRow {
            follows: None,
            request_key_digest: None,
            binding: without_columns(binding),
            secrets: seal("secrets", to_json(secrets).as_bytes()),
            request: Some(seal("request", request)),
            request_secrets: in_request.map(|all| seal("request_secrets", to_json(all).as_bytes())),
        }
    }

    /// The id and state of the purchase that keeps another from following `follows` under this natural key.
    pub(crate) async fn natural_key_holder(
        &self,
        within: Within<'_, '_>,
        binding: &Binding,
        follows: Uuid,
    ) -> Result<Option<(String, String)>, Error> {
        // The holder is a disputed purchase, or else the end of the chain.
        let sql = "select o.id, (select s.state from @.states s where s.key = o.key) from @.operations o
                   where (o.natural_key, o.tenant, o.seller) = ($1, $2, $3) and (o.contested or o.follows is not null)
                     and exists (select from @.operations h where (h.natural_key, h.tenant, h.seller) = ($1, $2, $3)
                                 and (h.contested or h.follows = $4))
                   order by o.contested desc, o.created_at desc limit 1";
        let params = [
            param(&binding.natural_key, Type::TEXT),
            param(&binding.tenant, Type::TEXT),
            param(&binding.seller, Type::TEXT),
            param(&follows, Type::UUID),
        ];
        Ok(self.db.query_within(within, sql, &params).await?.first().map(|row| (row.get(0), row.get(1))))
    }

    pub(crate) async fn is_request_key_taken(
        &self,
        within: Within<'_, '_>,
        digest: Uuid,
    ) -> Result<bool, Error> {
        let sql = "select from @.operations where request_key_digest = $1";
        Ok(!self.db.query_within(within, sql, &[param(&digest, Type::UUID)]).await?.is_empty())
    }
}
