//! Moving sealed values to the first ledger key, so that the others can be dropped, and giving up on a lost key.

use tokio_postgres::types::Type;

use super::{Store, param, write::RIDING_COMMITS};
use crate::{Error, rules::binding::Secrets, rules::json::to_json};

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
        order: "queue, state, seq",
        cursor: "state || ':' || queue as a, seq as b",
        after: "substr($1, strpos($1, ':') + 1), split_part($1, ':', 1)::@.event_state, $2",
        start: "new:",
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

/// Which values a pass replaces.
#[derive(Clone, Copy, PartialEq)]
enum Aim {
    /// Those under any key but the first. They are sealed again.
    Older,
    /// Those under a key that is not configured. They are dropped.
    Lost,
}

impl Store {
    /// Seals what it finds under an older key with the first. A pass that finds nothing lets the others be dropped.
    pub(crate) async fn reseal(&self) -> Result<Pass, Error> {
        self.db.record_key(None).await?;
        let pass = self.pass(Aim::Older).await?;
        if pass.found == 0 {
            self.db.keep_keys(&self.db.key_fingerprints[..1]).await?;
        }
        Ok(pass)
    }

    /// Drops what it finds under a key that is not configured. A pass that finds nothing forgets those keys.
    pub(crate) async fn drop_lost(&self) -> Result<Pass, Error> {
        let pass = self.pass(Aim::Lost).await?;
        if pass.found == 0 {
            self.db.keep_keys(&self.db.key_fingerprints).await?;
        }
        Ok(pass)
    }

    async fn pass(&self, aim: Aim) -> Result<Pass, Error> {
        let mut pass = Pass::default();
        for table in &TABLES {
            for column in table.columns {
                self.replace_column(aim, table, *column, &mut pass).await?;
            }
        }
        for name in ["open_operations", "settlements"] {
            for place in 1..=RIDING_COMMITS {
                let column = format!("history[{place}].evidence");
                self.replace_column(aim, &Table { name, ..OPERATIONS }, (&column, "evidence"), &mut pass)
                    .await?;
            }
        }
        Ok(pass)
    }

    fn replacement(&self, aim: Aim, row: &[u8], purpose: &str, old: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        match (aim, purpose) {
            (Aim::Older, _) => self.vault.reseal(row, purpose, old).map(Some),
            // An operation cannot be without secrets, so it gets new ones that nobody holds.
            (Aim::Lost, "secrets") => {
                Ok(Some(self.vault.seal(row, purpose, to_json(&Secrets::new(rand::random())).as_bytes())))
            }
            // It stays, to become a dead letter that says what was lost.
            (Aim::Lost, "event") => Err(Error::Unreadable("its key is lost".into())),
            (Aim::Lost, _) => Ok(None),
        }
    }

    async fn replace_column(
        &self,
        aim: Aim,
        table: &Table,
        (column, purpose): (&str, &str),
        pass: &mut Pass,
    ) -> Result<(), Error> {
        let Table { name, order, cursor, after, row, .. } = table;
        let read = format!(
            "select a, b, place, bound_to, size is not null,
                    case when sum(size) over (rows unbounded preceding) - size < {PAGE_BYTES} then sealed end
             from (select {cursor}, ctid::text as place, {row} as bound_to, {column} as sealed,
                          case when substr({column}, 1, length(($3)[1])) <> all ($3) then length({column}) end as size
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
        let mut reached = (table.start.to_owned(), 0_i64);
        let kept = if aim == Aim::Older { vec![self.vault.current_prefix()] } else { self.vault.prefixes() };
        loop {
            let params = [
                param(&reached.0, Type::TEXT),
                param(&reached.1, Type::INT8),
                param(&kept, Type::BYTEA_ARRAY),
            ];
            let rows = self.db.query_unchecked(None, &read, &params).await?;
            if rows.is_empty() {
                return Ok(());
            }
            let (mut places, mut olds, mut news) = (Vec::<&str>::new(), Vec::new(), Vec::new());
            for row in &rows {
                if row.get(4) {
                    let Some(old) = row.get::<_, Option<&[u8]>>(5) else { break };
                    match self.replacement(aim, row.get(3), purpose, old) {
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
                pass.moved +=
                    self.db.query_unchecked(None, &write, &params).await?[0].get::<_, i64>(0).unsigned_abs();
            }
        }
    }
}
