//! Reading operations.

use tokio_postgres::{GenericClient, types::Type};
use uuid::Uuid;

use super::{Database, Job, param};
use crate::Error;

const SQL: &str = "select * from @.read($1, $2, $3, $4)";

#[derive(Clone)]
pub(crate) enum Find {
    Key(Uuid),
    Id { tenant: String, id: String },
}

pub(crate) struct Read {
    pub(crate) find: Find,
    pub(crate) with_request: bool,
}

/// One operation's stored columns, still sealed.
pub(crate) struct Row(tokio_postgres::Row);

impl Row {
    pub(crate) fn get<'a, T: tokio_postgres::types::FromSql<'a>>(&'a self, column: &str) -> T {
        self.0.get(column)
    }
}

impl Read {
    /// Reads inside the host's transaction, which may hold rows that nobody else can see yet.
    pub(crate) async fn run_on(
        self,
        db: &Database,
        client: &(impl GenericClient + Sync),
    ) -> Result<Option<Row>, Error> {
        let columns = Columns::of(std::slice::from_ref(&self));
        Ok(found(db, db.query_on(client, SQL, &columns.params()).await?).remove(0))
    }
}

impl Job for Read {
    type Output = Option<Row>;

    const COMMITS: bool = false;

    async fn run(db: &Database, reads: &[Self]) -> Result<Vec<Option<Row>>, Error> {
        Ok(found(db, db.query(SQL, &Columns::of(reads).params()).await?))
    }

    // A request can be megabytes, so only a few are fetched at once.
    fn bytes(&self) -> usize {
        if self.with_request { 64 << 10 } else { 0 }
    }
}

fn found(db: &Database, rows: Vec<tokio_postgres::Row>) -> Vec<Option<Row>> {
    if let Some(last) = rows.last() {
        db.set_clock(last.get("now"));
    }
    rows.into_iter().map(|row| row.get::<_, Option<Uuid>>("key").map(|_| Row(row))).collect()
}

struct Columns<'a> {
    keys: Vec<Option<Uuid>>,
    /// These two are null if every read is by key.
    tenants: Option<Vec<Option<&'a str>>>,
    ids: Option<Vec<Option<&'a str>>>,
    with_requests: Vec<bool>,
}

impl<'a> Columns<'a> {
    fn of(reads: &'a [Read]) -> Self {
        let cells = |read: &'a Read| match &read.find {
            Find::Key(key) => (Some(*key), (None, None)),
            Find::Id { tenant, id } => (None, (Some(tenant.as_str()), Some(id.as_str()))),
        };
        let (keys, names): (Vec<_>, _) = reads.iter().map(cells).unzip();
        let (tenants, ids) = keys.contains(&None).then_some(names).unzip();
        Self { keys, tenants, ids, with_requests: reads.iter().map(|read| read.with_request).collect() }
    }

    fn params(&self) -> [super::Param<'_>; 4] {
        [
            param(&self.keys, Type::UUID_ARRAY),
            param(&self.tenants, Type::TEXT_ARRAY),
            param(&self.ids, Type::TEXT_ARRAY),
            param(&self.with_requests, Type::BOOL_ARRAY),
        ]
    }
}
