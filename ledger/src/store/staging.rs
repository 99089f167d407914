//! What is written once, at staging.

use serde_json::json;
use uuid::Uuid;

use super::{Store, Within};
use crate::{
    Error,
    rules::{binding::Binding, json::to_json, natural_key, snapshot::Snapshot},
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
    pub(super) folded_key: String,
    pub(crate) request_key_digest: Option<Uuid>,
    pub(super) binding: String,
    pub(super) secrets: Vec<u8>,
    pub(super) request: Option<Vec<u8>>,
    pub(super) request_secrets: Option<Vec<u8>>,
}

impl Store {
    /// The idempotency key for an operation that brings none. A ledger that a restore has made forget the
    /// operation comes to the same key, so the seller can tell that it has had the write.
    pub(crate) async fn request_key(
        &self,
        within: Within<'_, '_>,
        tenant: &str,
        id: &str,
    ) -> Result<Uuid, Error> {
        let name = format!("request key {} {tenant} {id}", self.db.lineage(within).await?);
        let digest = self.vault.keyed_digest(name.as_bytes());
        Ok(uuid::Builder::from_random_bytes(*digest.first_chunk().expect("it has 32 bytes")).into_uuid())
    }

    /// Seals a new operation's row.
    pub(crate) fn new_row(&self, snapshot: &Snapshot, request_key_digest: Option<Uuid>) -> NewRow {
        let Snapshot { key, binding, secrets, request, .. } = snapshot;
        let seal = |column, value: &[u8]| self.vault.seal(key.as_bytes(), column, value);
        let in_request = Some(&secrets.in_request).filter(|all| !all.is_empty());
        NewRow {
            folded_key: natural_key::fold(&binding.natural_key),
            request_key_digest,
            binding: without_columns(binding),
            secrets: seal("secrets", to_json(secrets).as_bytes()),
            request: request.as_ref().map(|request| seal("request", request)),
            request_secrets: in_request.map(|all| seal("request_secrets", to_json(all).as_bytes())),
        }
    }
}
