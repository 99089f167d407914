//! Moving sealed values to the first ledger key, so that the others can be dropped.

use tokio_postgres::types::Type;

use super::{Store, param, write::RIDING_COMMITS};
use crate::Error;

const PAGE_ROWS: usize = 1000;
const PAGE_BYTES: usize = 4 << 20;

/// How to walk one table in the order of its primary key.
struct Table {
    name: &'static str,
    /// The primary key.
    order: &'static str,
    /// The key as a text and a number, and the way back from those.
    cursor: &'static str,
    after: &'static str,
    /// A text that sorts before every key.
    start: &'static str,
    /// What its values are bound to.
    row: &'static str,
    /// Each sealed column, with the name that it is sealed under.
    columns: &'static [(&'static str, &'static str)],
}

const OPERATIONS: Table = Table {
    name: "operations",
    order: "key",
    cursor: "key::text as a, 0::bigint as b",
    after: "$1::uuid",
    start: "00000000-0000-0000-0000-000000000000",
    row: "uuid_send(key)",
    columns: &[("secrets", "secrets"), ("request", "request"), ("request_secrets", "request_secrets")],
};

const TABLES: [Table; 5] = [
    OPERATIONS,
    Table { name: "open_operations", columns: &[("continuation", "continuation")], ..OPERATIONS },
    Table {
        name: "settlements",
        columns: &[("continuation", "continuation"), ("result", "result"), ("latest", "latest")],
        ..OPERATIONS
    },
    Table {
        name: "history",
        order: "key, version",
        cursor: "key::text as a, version::bigint as b",
        after: "$1::uuid, $2",
        columns: &[("evidence", "evidence")],
        ..OPERATIONS
    },
    Table {
        name: "outbox",
        order: "tenant, seq",
        cursor: "tenant as a, seq as b",
        after: "$1, $2",
        start: "",
        row: "convert_to(id, 'UTF8')",
        columns: &[("body", "event")],
    },
];

/// How many values one pass over every table found under another key.
#[derive(Default)]
pub(crate) struct Pass {
    pub(crate) found: u64,
    /// Those of them that were not locked or changed meanwhile.
    pub(crate) moved: u64,
    /// Those that no configured key opens. They do not count as found.
    pub(crate) unreadable: u64,
}

impl Store {
    pub(crate) async fn reseal(&self) -> Result<Pass, Error> {
        let mut pass = Pass::default();
        for table in &TABLES {
            for column in table.columns {
                self.reseal_column(table, *column, &mut pass).await?;
            }
        }
        for name in ["open_operations", "settlements"] {
            for place in 1..=RIDING_COMMITS {
                let column = format!("history[{place}].evidence");
                self.reseal_column(&Table { name, ..OPERATIONS }, (&column, "evidence"), &mut pass).await?;
            }
        }
        Ok(pass)
    }

    async fn reseal_column(
        &self,
        table: &Table,
        (column, purpose): (&str, &str),
        pass: &mut Pass,
    ) -> Result<(), Error> {
        let Table { name, order, cursor, after, row, .. } = table;
        let read = format!(
            "select a, b, place, bound_to, size is not null,
                    case when sum(size) over (rows unbounded preceding) - size < {PAGE_BYTES} then sealed end
             from (select {cursor}, ctid::text as place, {row} as bound_to, {column} as sealed,
                          case when substr({column}, 1, length($3)) <> $3 then length({column}) end as size
                   from @.{name} where ({order}) > ({after}) order by {order} limit {PAGE_ROWS}) page"
        );
        // Only the very value that was read is replaced. Waiting for a lock could deadlock with a batch of decisions.
        let write = format!(
            "with moved as (
                 update @.{name} t set {column} = u.new from unnest($1::tid[], $2, $3) u (place, old, new)
                 where t.ctid = u.place and t.{column} = u.old
                   and t.ctid = any (array(select ctid from @.{name} where ctid = any ($1::tid[])
                                           for no key update skip locked))
                 returning 1)
             select count(*), @.commit_synchronously() from moved"
        );
        let (mut reached, prefix) = ((table.start.to_owned(), 0_i64), self.vault.current_prefix());
        loop {
            let params =
                [param(&reached.0, Type::TEXT), param(&reached.1, Type::INT8), param(&prefix, Type::BYTEA)];
            let rows = self.db.query(&read, &params).await?;
            if rows.is_empty() {
                return Ok(());
            }
            let (mut places, mut olds, mut news) = (Vec::<&str>::new(), Vec::new(), Vec::new());
            for row in &rows {
                if row.get(4) {
                    let Some(old) = row.get::<_, Option<&[u8]>>(5) else { break };
                    match self.vault.reseal(row.get(3), purpose, old) {
                        Ok(new) => {
                            places.push(row.get(2));
                            olds.push(old);
                            news.push(new);
                        }
                        Err(_) => pass.unreadable += 1,
                    }
                }
                reached = (row.get(0), row.get(1));
            }
            if !places.is_empty() {
                let params = [
                    param(&places, Type::TEXT_ARRAY),
                    param(&olds, Type::BYTEA_ARRAY),
                    param(&news, Type::BYTEA_ARRAY),
                ];
                pass.found += places.len() as u64;
                pass.moved += self.db.query(&write, &params).await?[0].get::<_, i64>(0).unsigned_abs();
            }
        }
    }
}
