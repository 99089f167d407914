//! Checks of the database's settings, and of what must hold for every stored operation.

use adcp_ledger_protocol::Release;
use serde::Serialize;
use tokio_postgres::types::Type;
use uuid::Uuid;

use crate::{Error, Ledger, State, Tenants, store::param};

/// How many operations one statement checks, so that none holds a snapshot for long.
const PAGE: i64 = 20_000;
/// How long due work may wait before it shows that no worker is taking it, in seconds.
const LATE: i64 = 60;

/// How a check went.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// Nothing to do.
    Ok,
    /// The promises hold, but a person should look.
    Warning,
    /// Work cannot be done, or a promise is at risk.
    Failure,
}

/// The result of one check.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked.
    pub check: &'static str,
    /// How it went.
    pub health: Health,
    /// What was found.
    pub detail: String,
    /// What to do, unless all is well.
    pub remedy: Option<String>,
}

impl Finding {
    /// All is well.
    pub fn ok(check: &'static str, detail: impl ToString) -> Self {
        Self { check, health: Health::Ok, detail: detail.to_string(), remedy: None }
    }

    /// A person should look.
    pub fn warning(check: &'static str, detail: impl ToString, remedy: impl Into<String>) -> Self {
        Self { health: Health::Warning, remedy: Some(remedy.into()), ..Self::ok(check, detail) }
    }

    /// Something must be fixed.
    pub fn failure(check: &'static str, detail: impl ToString, remedy: impl Into<String>) -> Self {
        Self { health: Health::Failure, ..Self::warning(check, detail, remedy) }
    }
}

/// What must hold, over `o` (operations) and `s` (states). `$3` is the settled states, `$4` the open
/// ones and `$5` the purchase tools; a state of a newer release is in neither list.
struct Invariant {
    check: &'static str,
    broken_when: &'static str,
    fault: &'static str,
    remedy: &'static str,
}

const DAMAGED: &str = "Rows were changed or lost outside the ledger. Stop buying, confirm these operations with \
                       their sellers, and restore from a backup; then run `adcp-ledger restored`.";

const INVARIANTS: [Invariant; 7] = [
    Invariant {
        check: "rows",
        broken_when: "o.key is null or s.key is null or not coalesce(h.staged, false)",
        fault: "a missing request, state or history row",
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
        broken_when: "s.tool = any ($5) and case when s.state = 'completed' or s.state = any ($4) then o.follows is null
                                                 when s.state = any ($3) then o.contested <> s.disputed end",
        fault: "a natural key that is not held as its state requires",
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

impl Ledger {
    /// Checks the settings that durability rests on, and the schema. It fails if the database does not answer.
    pub async fn check_database(&self) -> Result<Vec<Finding>, Error> {
        let sql = "select current_setting('server_version'), current_setting('server_version_num')::int,
                          current_setting('fsync')::bool, current_setting('full_page_writes')::bool,
                          current_setting('autovacuum')::bool, current_setting('transaction_read_only')::bool,
                          current_setting('server_encoding'), current_setting('synchronous_standby_names') <> '',
                          (select count(*) from pg_stat_replication),
                          (select string_agg(c.relname, ', ') filter (where c.relpersistence <> 'p') from tables c),
                          (select string_agg(c.relname, ', ') from tables c
                           where not has_table_privilege(c.oid, 'select') or c.relname in ('operations', 'states', 'outbox')
                                 and not (has_table_privilege(c.oid, 'insert') and has_table_privilege(c.oid, 'update')))";
        let sql = format!(
            "with tables as (select c.oid, c.relname, c.relpersistence from pg_class c
                             join pg_namespace n on n.oid = c.relnamespace where n.nspname = $1 and c.relkind = 'r') {sql}"
        );
        let db = &self.store.db;
        let row = db.query(&sql, &[param(&db.schema, Type::TEXT)]).await?.swap_remove(0);
        let version = format!("PostgreSQL {}", row.get::<_, &str>(0));
        let mut findings = vec![match row.get::<_, i32>(1) {
            150_000.. => Finding::ok("server", version),
            _ => Finding::failure("server", version, "Upgrade to PostgreSQL 15 or later."),
        }];
        findings.push(match (row.get(2), row.get(3), row.get::<_, Option<&str>>(9)) {
            (false, ..) => Finding::failure(
                "durability",
                "fsync is off, so a power cut can lose an attempt and repeat a buy",
                "Set fsync = on.",
            ),
            (_, _, Some(tables)) => Finding::failure(
                "durability",
                format!("a crash empties these unlogged tables: {tables}"),
                "Run ALTER TABLE … SET LOGGED on each.",
            ),
            (_, false, _) => Finding::warning(
                "durability",
                "full_page_writes is off",
                "Turn it on, unless the storage rules out torn pages.",
            ),
            _ => Finding::ok("durability", "fsync is on, and the ledger's commits wait for it"),
        });
        findings.push(match (row.get(7), row.get::<_, i64>(8)) {
            (true, _) => Finding::ok("failover", "commits wait for a synchronous standby"),
            (false, 0) => Finding::ok("failover", "there is no standby"),
            (false, _) => Finding::warning(
                "failover",
                "replication is asynchronous, so a failover can lose commits",
                "Set synchronous_standby_names, or run `adcp-ledger restored` after every failover.",
            ),
        });
        if !row.get::<_, bool>(4) {
            findings.push(Finding::warning(
                "vacuum",
                "autovacuum is off, so the queues will bloat",
                "Set autovacuum = on.",
            ));
        }
        if row.get(5) {
            findings.push(Finding::failure(
                "writes",
                "the database is read-only",
                "Point database.url at the primary.",
            ));
        }
        if !matches!(row.get(6), "UTF8" | "SQL_ASCII") {
            let detail = format!("{} cannot hold all that a seller may say", row.get::<_, &str>(6));
            findings.push(Finding::failure(
                "encoding",
                detail,
                "Use a database created with ENCODING 'UTF8'.",
            ));
        }
        if let Some(tables) = row.get::<_, Option<&str>>(10) {
            let remedy = "Grant it SELECT, INSERT, UPDATE and DELETE on all tables in the schema.";
            findings.push(Finding::failure("privileges", format!("this role cannot use {tables}"), remedy));
        }
        findings.push(match self.ready().await {
            Ok(()) => Finding::ok("schema", format!("{} is up to date", db.schema)),
            Err(Error::NotMigrated) => Finding::failure(
                "schema",
                format!("{} is missing or out of date", db.schema),
                "Run `adcp-ledger migrate`.",
            ),
            Err(error) => Finding::failure(
                "schema",
                error,
                "Use the primary, a role with USAGE on the schema, and a current release.",
            ),
        });
        Ok(findings)
    }

    /// Checks every operation, a page at a time and without a lock, so it can run beside live work.
    pub async fn check_invariants(&self) -> Result<Vec<Finding>, Error> {
        let states = |settled| {
            State::ALL
                .into_iter()
                .filter(|it| it.is_settled() == settled)
                .map(State::as_str)
                .collect::<Vec<_>>()
        };
        let (settled, open, prefixes) = (states(true), states(false), self.vault.prefixes());
        let purchases: Vec<_> =
            Release::default().tools().filter(|it| it.is_purchase()).map(|it| it.name()).collect();
        let tallies: String = INVARIANTS
            .iter()
            .map(|it| {
                format!(
                    ", array_agg(coalesce(o.tenant || '/' || o.id, key::text)) filter (where {})",
                    it.broken_when
                )
            })
            .collect();
        let sql = format!(
            r#"select count(*){tallies}
               from (select * from @.operations where key > $1 and key <= $2) o
               full join (select * from @.states where key > $1 and key <= $2) s using (key)
               left join (select key, bool_or(version = 1) as staged,
                                 count(*) filter (where entries like '%["settlement",%') as settlements
                          from @.history where key > $1 and key <= $2 group by key) h using (key)"#
        );
        let (mut after, mut total, mut broken) = (Uuid::nil(), 0, INVARIANTS.map(|_| (0, Vec::new())));
        while after != Uuid::max() {
            let next = "select key from @.operations where key > $1 order by key offset $2 limit 1";
            let last =
                self.store.db.query(next, &[param(&after, Type::UUID), param(&PAGE, Type::INT8)]).await?;
            let last = last.first().map_or(Uuid::max(), |row| row.get(0));
            let params = [
                param(&after, Type::UUID),
                param(&last, Type::UUID),
                param(&settled, Type::TEXT_ARRAY),
                param(&open, Type::TEXT_ARRAY),
                param(&purchases, Type::TEXT_ARRAY),
                param(&prefixes, Type::BYTEA_ARRAY),
            ];
            let row = self.store.db.query(&sql, &params).await?.swap_remove(0);
            for (index, (count, examples)) in broken.iter_mut().enumerate() {
                let found = row.get::<_, Option<Vec<String>>>(index + 1).unwrap_or_default();
                *count += found.len();
                examples.extend(found.into_iter().take(3 - examples.len()));
            }
            (after, total) = (last, total + row.get::<_, i64>(0));
        }
        let failures = INVARIANTS.iter().zip(broken).filter(|(_, (count, _))| *count > 0);
        let mut findings: Vec<_> = failures
            .map(|(invariant, (count, examples))| {
                let detail = format!("{count} of {total} with {}: {}", invariant.fault, examples.join(", "));
                Finding::failure(invariant.check, detail, invariant.remedy)
            })
            .collect();
        if findings.is_empty() {
            findings.push(Finding::ok(
                "invariants",
                format!("all {} hold; operations checked: {total}", INVARIANTS.len()),
            ));
        }
        Ok(findings)
    }

    /// What waits for a person or for a worker, in any tenant.
    pub async fn check_backlog(&self) -> Result<Vec<Finding>, Error> {
        let overview = self.overview(&Tenants::All).await?;
        let in_review = overview.queues.iter().filter(|queue| queue.state == State::NeedsReview.as_str());
        let due_since = overview.sellers.iter().filter_map(|seller| seller.overdue_since).min();
        let late = due_since.map_or(0, |at| overview.now.as_second() - at.as_second());
        let counts = [
            (
                "reviews",
                in_review.map(|queue| queue.count).sum(),
                "operations in review",
                "See `adcp-ledger list --state needs-review`, and `resolve` each.",
            ),
            (
                "disputes",
                overview.sellers.iter().map(|seller| seller.disputed).sum(),
                "open disputes",
                "See `adcp-ledger list --disputed`, and `resolve` each.",
            ),
            (
                "events",
                overview.outbox.dead,
                "dead events",
                "See `adcp-ledger outbox list --dead`, fix the sink, and run `outbox retry`.",
            ),
            (
                "workers",
                if late > LATE { late.unsigned_abs() } else { 0 },
                "seconds that due work has waited",
                "Run `adcp-ledger serve --role worker`, or more of them.",
            ),
        ];
        let waiting = counts.into_iter().filter(|(_, count, ..)| *count > 0);
        let mut findings: Vec<_> = waiting
            .map(|(check, count, what, remedy)| Finding::warning(check, format!("{what}: {count}"), remedy))
            .collect();
        findings.extend(overview.key_moves.iter().map(|moved| {
            let detail = format!("the keys of {} moved from {} to {}", moved.seller, moved.from, moved.to);
            Finding::warning("seller keys", detail, "Confirm the move with the seller.")
        }));
        if findings.is_empty() {
            findings.push(Finding::ok("backlog", "nothing is late, and nothing waits for review"));
        }
        Ok(findings)
    }
}
