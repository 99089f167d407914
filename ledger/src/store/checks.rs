//! What `doctor` reads: the server's settings, and what must hold for every stored operation.

use adcp_ledger_protocol::Tool;
use tokio_postgres::types::Type;
use uuid::Uuid;

use super::{Store, param};
use crate::{Error, State};

/// How many operations one statement checks, so that none holds a snapshot for long.
const PAGE: i64 = 20_000;

/// The settings that durability rests on.
pub(crate) struct Server {
    pub(crate) version: String,
    pub(crate) version_number: i32,
    pub(crate) fsync: bool,
    pub(crate) full_page_writes: bool,
    pub(crate) autovacuum: bool,
    pub(crate) is_read_only: bool,
    pub(crate) encoding: String,
    pub(crate) has_synchronous_standby: bool,
    pub(crate) standbys: i64,
    pub(crate) unlogged_tables: Option<String>,
    /// The tables that this role cannot use.
    pub(crate) forbidden_tables: Option<String>,
}

/// What must hold, over `o` (operations) and `s` (states). `$3` is the settled states, `$4` the open
/// ones and `$5` the purchase tools; a state of a newer release is in neither list.
pub(crate) struct Invariant {
    pub(crate) check: &'static str,
    broken_when: &'static str,
    pub(crate) fault: &'static str,
    pub(crate) remedy: &'static str,
}

pub(crate) const DAMAGED: &str = "Rows were changed or lost outside the ledger. Stop buying, confirm these operations with \
                       their sellers, and restore from a backup; then run `adcp-ledger restored`.";

pub(crate) const INVARIANTS: &[Invariant] = &[
    Invariant {
        check: "rows",
        broken_when: "o.key is null or s.key is null or not coalesce(h.staged, false) or s.copies > 1",
        fault: "a missing or repeated request, state or history row",
        remedy: DAMAGED,
    },
    Invariant {
        check: "one winner",
        broken_when: "s.state = any ($3) and (s.settled_at is null or h.settlements <> 1)
                      or s.state = any ($4) and (s.settled_at is not null or h.settlements <> 0)",
        fault: "a state that its history's settlements do not match",
        remedy: DAMAGED,
    },
    Invariant {
        check: "none stranded",
        broken_when: "s.state = any ($4) and s.state <> 'needs-review' and s.due_at is null",
        fault: "no outcome, no due time and no review",
        remedy: "Run `adcp-ledger check ID` on each, or `dispatch ID` if it is staged.",
    },
    Invariant {
        check: "natural keys",
        broken_when: "s.tool = any ($5) and o.key_place is null and o.binding not like '%\"media_buy_id\":%'",
        fault: "a purchase that has no place under its natural key",
        remedy: DAMAGED,
    },
    Invariant {
        check: "media buys",
        // With `exists`, the planner may hash every watch for each page.
        broken_when: "s.tool = any ($5) and s.state = 'completed' and (
                          select true from @.media_buys w
                          where (w.media_buy_id, w.tenant, w.seller) = (s.media_buy_id, s.tenant, s.seller)) is null",
        fault: "a completed purchase but no media buy or delivery watch",
        remedy: DAMAGED,
    },
    Invariant {
        check: "ledger keys",
        broken_when: "substring(o.secrets for length(($6)[1])) <> all ($6)",
        fault: "data sealed under a key that is not configured",
        remedy: "Put the old key back in database.keys, after the first, and run `adcp-ledger keys reseal`.",
    },
    Invariant {
        check: "tenants",
        broken_when: "(o.tenant, o.seller) <> (s.tenant, s.seller)",
        fault: "rows that name different tenants or sellers",
        remedy: DAMAGED,
    },
];

impl Store {
    pub(crate) async fn server(&self) -> Result<Server, Error> {
        let sql = "with tables as (select c.oid, c.relname, c.relpersistence from pg_class c
                                   join pg_namespace n on n.oid = c.relnamespace where n.nspname = $1 and c.relkind = 'r')
                   select current_setting('server_version'), current_setting('server_version_num')::int,
                          current_setting('fsync')::bool, current_setting('full_page_writes')::bool,
                          current_setting('autovacuum')::bool, current_setting('transaction_read_only')::bool,
                          current_setting('server_encoding'), current_setting('synchronous_standby_names') <> '',
                          (select count(*) from pg_stat_replication),
                          (select string_agg(c.relname, ', ') filter (where c.relpersistence <> 'p') from tables c),
                          (select string_agg(c.relname, ', ') from tables c
                           where not has_table_privilege(c.oid, 'select')
                              or c.relname in ('operations', 'open_operations', 'settlements', 'outbox')
                                 and not (has_table_privilege(c.oid, 'insert') and has_table_privilege(c.oid, 'update')))";
        let row =
            self.db.query_unchecked(None, sql, &[param(&self.db.schema, Type::TEXT)]).await?.swap_remove(0);
        Ok(Server {
            version: row.get(0),
            version_number: row.get(1),
            fsync: row.get(2),
            full_page_writes: row.get(3),
            autovacuum: row.get(4),
            is_read_only: row.get(5),
            encoding: row.get(6),
            has_synchronous_standby: row.get(7),
            standbys: row.get(8),
            unlogged_tables: row.get(9),
            forbidden_tables: row.get(10),
        })
    }

    /// How many operations there are, and for each of [`INVARIANTS`] how many break it, with a few of their names.
    pub(crate) async fn check_invariants(&self) -> Result<(i64, Vec<(usize, Vec<String>)>), Error> {
        let states = |settled| -> Vec<_> {
            State::ALL.into_iter().filter(|it| it.is_settled() == settled).map(State::as_str).collect()
        };
        let (settled, open, prefixes) = (states(true), states(false), self.vault.prefixes());
        let tally = |it: &Invariant| {
            format!(
                ", array_agg(coalesce(o.tenant || '/' || o.id, key::text)) filter (where {})",
                it.broken_when
            )
        };
        let tallies: String = INVARIANTS.iter().map(tally).collect();
        let sql = format!(
            r#"select count(*){tallies}
               from (select * from @.operations where key > $1 and key <= $2) o
               full join (select *, count(*) over (partition by key) as copies
                          from @.states where key > $1 and key <= $2) s using (key)
               left join (select key, bool_or(version = 1) as staged,
                                 count(*) filter (where settles) as settlements
                          from (select key, version, entries like '%["settlement",%' as settles from @.history
                                union all
                                select s.key, p.version, p.settles from @.states s, unnest(s.history) p) parts
                          where key > $1 and key <= $2 group by key) h using (key)"#
        );
        let (mut after, mut total, mut broken) = (Uuid::nil(), 0, vec![(0, Vec::new()); INVARIANTS.len()]);
        while after != Uuid::max() {
            let next = "select key from @.operations where key > $1 order by key offset $2 limit 1";
            let last = self.db.query(next, &[param(&after, Type::UUID), param(&PAGE, Type::INT8)]).await?;
            let last = last.first().map_or(Uuid::max(), |row| row.get(0));
            let params = [
                param(&after, Type::UUID),
                param(&last, Type::UUID),
                param(&settled, Type::TEXT_ARRAY),
                param(&open, Type::TEXT_ARRAY),
                param(&Tool::PURCHASES, Type::TEXT_ARRAY),
                param(&prefixes, Type::BYTEA_ARRAY),
            ];
            let row = self.db.query(&sql, &params).await?.swap_remove(0);
            for (index, (count, examples)) in broken.iter_mut().enumerate() {
                let found = row.get::<_, Option<Vec<String>>>(index + 1).unwrap_or_default();
                *count += found.len();
                examples.extend(found.into_iter().take(3 - examples.len()));
            }
            (after, total) = (last, total + row.get::<_, i64>(0));
        }
        Ok((total, broken))
    }
}
