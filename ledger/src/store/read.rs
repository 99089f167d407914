//! Reading operations, many in one round trip.

use std::collections::HashMap;

use tokio_postgres::{Row, types::Type};
use uuid::Uuid;

use super::{Database, Job, Within, param};
use crate::{
    Error,
    rules::{ids::OperationKey, parties::Caller},
};

#[derive(Clone)]
pub(crate) enum Find {
    Key(OperationKey),
    Id { tenant: String, id: String },
}

impl Find {
    pub(crate) fn id(caller: &Caller, id: &str) -> Self {
        // PostgreSQL refuses a NUL in text, and no stored id has one.
        Self::Id { tenant: caller.tenant.clone(), id: id.replace('\0', "/") }
    }
}

/// An operation whose sealed payloads are larger than this is read alone.
const MAX_SHARED_BYTES: i32 = 32 << 10;

#[derive(Clone)]
pub(super) struct Read {
    pub(super) find: Find,
    pub(super) with_request: bool,
    /// The version that the reader has already, or 0. Nothing need come back unless there is a later one.
    pub(super) known_version: i32,
}

impl Read {
    pub(super) fn of(find: Find, with_request: bool) -> Self {
        Self { find, with_request, known_version: 0 }
    }
}

impl Job for Read {
    /// The operation's stored columns, still sealed.
    type Output = Option<Row>;

    const COMMITS: bool = false;

    async fn run(db: &Database, reads: &[Self]) -> Result<Vec<Option<Row>>, Error> {
        read(db, None, reads, Some(MAX_SHARED_BYTES)).await
    }
}

/// Each read gets the row that has its own key, or its own tenant and id, whatever order the rows come in.
pub(super) async fn read<'a>(
    db: &Database,
    within: Within<'_, '_>,
    reads: &'a [Read],
    max_bytes: Option<i32>,
) -> Result<Vec<Option<Row>>, Error> {
    let cells = |read: &'a Read| match &read.find {
        Find::Key(key) => (Some(key.0), (None, None)),
        Find::Id { tenant, id } => (None, (Some(tenant.as_str()), Some(id.as_str()))),
    };
    let (keys, names): (Vec<_>, (Vec<_>, Vec<_>)) = reads.iter().map(cells).unzip();
    let (tenants, ids) = keys.contains(&None).then_some(names).unzip();
    let with_requests: Vec<_> = reads.iter().map(|read| read.with_request).collect();
    let known_versions: Vec<_> = reads.iter().map(|read| read.known_version).collect();
    let params = [
        param(&keys, Type::UUID_ARRAY),
        param(&tenants, Type::TEXT_ARRAY),
        param(&ids, Type::TEXT_ARRAY),
        param(&with_requests, Type::BOOL_ARRAY),
        param(&known_versions, Type::INT4_ARRAY),
        param(&max_bytes, Type::INT4),
    ];
    let rows =
        db.query_within(within, "select * from @.read_operations($1, $2, $3, $4, $5, $6)", &params).await?;
    if let Some(last) = rows.last() {
        db.set_clock(last.get("now"));
    }
    let mut by_key = HashMap::<(Uuid, bool), &Row>::new();
    let mut by_id = HashMap::<(&str, &str, bool), &Row>::new();
    for row in &rows {
        by_key.insert((row.get("key"), row.get("with_request")), row);
        if ids.is_some() {
            by_id.insert((row.get("tenant"), row.get("id"), row.get("with_request")), row);
        }
    }
    let answer = |Read { find, with_request, .. }: &Read| match find {
        Find::Key(key) => by_key.get(&(key.0, *with_request)).map(|row| Row::clone(row)),
        Find::Id { tenant, id } => by_id.get(&(tenant, id, *with_request)).map(|row| Row::clone(row)),
    };
    Ok(reads.iter().map(answer).collect())
}
