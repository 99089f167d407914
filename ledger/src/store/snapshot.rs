//! An operation as it was read, unsealed.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio_postgres::Row;
use uuid::Uuid;

use super::{
    Find, Store, Within,
    read::{Read, read},
};
use crate::{
    Error, RefusedCallbacks, State,
    rules::binding::{Binding, Secrets},
    rules::machine::Operation,
};

#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) key: Uuid,
    pub(crate) binding: Arc<Binding>,
    pub(crate) secrets: Arc<Secrets>,
    /// 0 until it has been stored.
    pub(crate) version: i32,
    pub(crate) op: Arc<Operation>,
    /// The due time in the queue, which a claim moves past the operation's own.
    pub(crate) queued_at: Option<Timestamp>,
    pub(crate) result: Option<Arc<RawValue>>,
    pub(crate) latest: Option<Arc<RawValue>>,
    /// The frozen request, if it was asked for and has not been pruned.
    pub(crate) request: Option<Bytes>,
    pub(crate) refusals: Vec<RefusedCallbacks>,
    /// The stored state's name, if a newer release wrote something that this one must leave alone.
    pub(crate) newer_state: Option<String>,
    /// Whether it was remembered and not read, so that another process may have moved it long since.
    pub(crate) is_guess: bool,
}

impl Store {
    /// Reads one operation, sharing a round trip with concurrent readers.
    pub(crate) async fn load(&self, find: Find, with_request: bool) -> Result<Snapshot, Error> {
        self.load_within(None, find, with_request).await?.ok_or(Error::NotFound)
    }

    pub(crate) async fn load_within(
        &self,
        within: Within<'_, '_>,
        find: Find,
        with_request: bool,
    ) -> Result<Option<Snapshot>, Error> {
        let wanted = Read { find, with_request };
        let row = match within {
            Some(_) => read(&self.db, within, &[wanted]).await?.remove(0),
            None => self.reads.submit(wanted).await?,
        };
        row.map(|row| self.unseal(&row)).transpose()
    }

    fn unseal(&self, row: &Row) -> Result<Snapshot, Error> {
        let key: Uuid = row.get("key");
        let open = |column: &str| {
            row.get::<_, Option<&[u8]>>(column)
                .map(|sealed| self.vault.open(key.as_bytes(), column, sealed))
                .transpose()
        };
        let payload = |column| {
            Ok::<_, Error>(open(column)?.as_deref().map(parse::<Box<RawValue>>).transpose()?.map(Arc::from))
        };
        let document: &str = row.get("document");
        let continuation = open("continuation")?.as_deref().map(parse).transpose();
        // A newer state may lie over one that is known, as review does, and so show only in its column.
        let state: &str = row.get("state");
        let (op, newer_state) = match (serde_json::from_str(document), continuation, State::parse(state)) {
            (Ok(op), Ok(continuation), Some(_)) => (Operation { continuation, ..op }, None),
            _ => (readable_part(document), Some(state.into())),
        };
        let mut secrets: Secrets = parse(&open("secrets")?.unwrap_or_default())?;
        secrets.in_request = open("request_secrets")?.as_deref().map_or(Ok(Vec::new()), parse)?;
        Ok(Snapshot {
            key,
            binding: Arc::new(parse(row.get::<_, &str>("binding").as_bytes())?),
            secrets: Arc::new(secrets),
            version: row.get("version"),
            op: Arc::new(op),
            queued_at: row.get("due_at"),
            result: payload("result")?,
            latest: payload("latest")?,
            request: open("request")?.map(Bytes::from),
            refusals: row
                .get::<_, Option<&str>>("refusals")
                .map_or(Ok(Vec::new()), |json| parse(json.as_bytes()))?,
            newer_state,
            is_guess: false,
        })
    }
}

pub(crate) fn parse<T: DeserializeOwned>(stored: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(stored).map_err(|_| Error::Unreadable("a newer release wrote it".into()))
}

/// The fields of a newer release's document that this one understands, for display only.
fn readable_part(document: &str) -> Operation {
    let mut fields: serde_json::Map<_, _> = serde_json::from_str(document).unwrap_or_default();
    fields.retain(|name, value| {
        serde_json::from_value::<Operation>(serde_json::json!({ name: value })).is_ok()
    });
    serde_json::from_value(fields.into()).unwrap_or_default()
}
