//! Reading and unsealing an operation.

use std::sync::{Arc, LazyLock};

use adcp_ledger_protocol::budget::{Party, Pool};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio_postgres::Row;

use super::{
    Find, Store, Within,
    lists::Listed,
    read::{Read, read},
};
use crate::{
    Error,
    rules::{
        binding::Secrets,
        ids::OperationKey,
        machine::{Operation, State},
        newer::Newer,
        snapshot::Snapshot,
    },
};

/// The sealed bytes of large operations that are on their way from the database.
pub(super) static UNSEALING: LazyLock<Pool> = LazyLock::new(|| Pool::new(8 << 20));

/// The size of a row's sealed payloads, if they were left out for it.
fn withheld(row: &Row) -> Option<usize> {
    row.get::<_, Option<i32>>("withheld").map(|size| size as usize)
}

/// A page ends with the operation that takes its results past this.
const PAGE_BYTES: usize = 2 << 20;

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
        self.load_wanted(within, Read::of(find, with_request)).await
    }

    /// The same operation without its request. There may be none if it has not moved.
    pub(crate) async fn load_newer(&self, known: &Snapshot) -> Result<Option<Snapshot>, Error> {
        self.load_wanted(None, Read { known_version: known.version, ..Read::of(Find::Key(known.key), false) })
            .await
    }

    async fn load_wanted(&self, within: Within<'_, '_>, wanted: Read) -> Result<Option<Snapshot>, Error> {
        let mut _turn = None;
        if within.is_none() {
            let Some(row) = self.reads.submit(wanted.clone()).await? else { return Ok(None) };
            let Some(size) = withheld(&row) else { return self.unseal(&row).map(Some) };
            _turn = Some(UNSEALING.take(Party::named(row.get::<_, &str>("tenant")), size).await);
        }
        let row = read(&self.db, within, &[wanted], None).await?.remove(0);
        row.map(|row| self.unseal(&row)).transpose()
    }

    /// Reads an operation with its request, unless that would take a round trip of its own.
    pub(super) async fn load_unless_large(&self, find: Find) -> Result<Option<Snapshot>, Error> {
        let row = self.reads.submit(Read::of(find, true)).await?.ok_or(Error::NotFound)?;
        withheld(&row).is_none().then(|| self.unseal(&row)).transpose()
    }

    /// Loads as many of a page's first operations as fit in [`PAGE_BYTES`], and at least one. An operation
    /// whose sealed values cannot be opened comes without them, beside the reason.
    pub(crate) async fn load_page(&self, listed: &[Listed]) -> Result<Vec<(Snapshot, Option<Error>)>, Error> {
        let mut stored = 0;
        let fits = listed.iter().take_while(|it| {
            stored += it.bytes;
            stored - it.bytes < PAGE_BYTES
        });
        let reads: Vec<_> = fits.map(|it| Read::of(Find::Key(OperationKey(it.key)), false)).collect();
        let (mut page, mut opened) = (Vec::new(), 0);
        for row in read(&self.db, None, &reads, None).await?.iter().flatten() {
            let (snapshot, error) = match self.assemble(row, true) {
                Ok(snapshot) => (snapshot, None),
                Err(error) => (self.assemble(row, false)?, Some(error)),
            };
            opened += [&snapshot.result, &snapshot.latest]
                .into_iter()
                .flatten()
                .map(|it| it.get().len())
                .sum::<usize>();
            page.push((snapshot, error));
            if opened >= PAGE_BYTES {
                break;
            }
        }
        Ok(page)
    }

    /// The tenant and id of each open operation whose sealed values cannot be opened.
    pub(crate) async fn unreadable_open_operations(&self) -> Result<Vec<String>, Error> {
        let (mut after, mut found) = (OperationKey(uuid::Uuid::nil()), Vec::new());
        loop {
            let keys = self.open_keys_after(after).await?;
            let Some(last) = keys.last() else { return Ok(found) };
            after = *last;
            let reads: Vec<_> = keys.into_iter().map(|key| Read::of(Find::Key(key), false)).collect();
            let rows = read(&self.db, None, &reads, None).await?;
            let name = |row: &Row| format!("{}/{}", row.get::<_, &str>("tenant"), row.get::<_, &str>("id"));
            found.extend(rows.iter().flatten().filter(|row| self.assemble(row, true).is_err()).map(name));
        }
    }

    fn unseal(&self, row: &Row) -> Result<Snapshot, Error> {
        self.assemble(row, true).inspect_err(|error| {
            let (tenant, operation): (&str, &str) = (row.get("tenant"), row.get("id"));
            tracing::error!(tenant, operation, %error, "an operation is unreadable");
        })
    }

    /// Unless it `opens` them, the sealed values are left out.
    fn assemble(&self, row: &Row, opens: bool) -> Result<Snapshot, Error> {
        let key = OperationKey(row.get("key"));
        let open = |column: &str| {
            row.get::<_, Option<&[u8]>>(column)
                .filter(|_| opens)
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
        let mut secrets: Secrets =
            open("secrets")?.as_deref().map_or_else(|| Ok(Secrets::new(rand::random())), parse)?;
        secrets.in_request = open("request_secrets")?.as_deref().map_or(Ok(Vec::new()), parse)?;
        Ok(Snapshot {
            key,
            binding: Arc::new(parse(row.get::<_, &str>("binding").as_bytes())?),
            secrets: Arc::new(secrets),
            version: row.get("version"),
            newer: Newer::of(document, &op),
            op: Arc::new(op),
            queued_at: row.get("due_at"),
            result: payload("result")?,
            latest: payload("latest")?,
            request: open("request")?.map(Bytes::from),
            refusals: row
                .get::<_, Option<&str>>("refusals")
                .map_or(Ok(Vec::new()), |json| parse(json.as_bytes()))?,
            newer_state,
        })
    }
}

pub(crate) fn parse<T: DeserializeOwned>(stored: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(stored).map_err(|_| Error::Unreadable("a newer release wrote it".into()))
}

/// The fields of a newer release's document that this one understands, for display only.
fn readable_part(document: &str) -> Operation {
    let stored: serde_json::Map<_, _> = serde_json::from_str(document).unwrap_or_default();
    let blank =
        Operation::new(Default::default(), Default::default(), Default::default(), Default::default());
    stored.into_iter().fold(blank, |known, (name, value)| {
        let mut more = serde_json::json!(known);
        more[name] = value;
        serde_json::from_value(more).unwrap_or(known)
    })
}
