//! Checks of the database's settings, and of what must hold for every stored operation.

use serde::Serialize;

use crate::{
    Admin, Error, State, Tenants,
    store::checks::{DAMAGED, INVARIANTS},
};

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

impl Admin<'_> {
    /// Checks the settings that durability rests on, and the schema. It fails if the database does not answer.
    pub async fn check_database(self) -> Result<Vec<Finding>, Error> {
        let (server, schema) = (self.ledger.store.server().await?, &self.ledger.store.db.schema);
        let version = format!("PostgreSQL {}", server.version);
        let mut findings = vec![match server.version_number {
            150_000.. => Finding::ok("server", version),
            _ => Finding::failure("server", version, "Upgrade to PostgreSQL 15 or later."),
        }];
        findings.push(match (server.fsync, server.full_page_writes, server.unlogged_tables) {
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
        findings.push(match (server.has_synchronous_standby, server.standbys) {
            (true, _) => Finding::ok("failover", "commits wait for a synchronous standby"),
            (false, 0) => Finding::ok("failover", "there is no standby"),
            (false, _) => Finding::warning(
                "failover",
                "replication is asynchronous, so a failover can lose commits",
                "Set synchronous_standby_names, or run `adcp-ledger restored` after every failover.",
            ),
        });
        if !server.autovacuum {
            findings.push(Finding::warning(
                "vacuum",
                "autovacuum is off, so the queues will bloat",
                "Set autovacuum = on.",
            ));
        }
        if server.is_read_only {
            findings.push(Finding::failure(
                "writes",
                "the database is read-only",
                "Point database.url at the primary.",
            ));
        }
        if !matches!(server.encoding.as_str(), "UTF8" | "SQL_ASCII") {
            let detail = format!("{} cannot hold all that a seller may say", server.encoding);
            findings.push(Finding::failure(
                "encoding",
                detail,
                "Use a database created with ENCODING 'UTF8'.",
            ));
        }
        if let Some(tables) = server.forbidden_tables {
            let remedy = "Grant it SELECT, INSERT, UPDATE and DELETE on all tables in the schema.";
            findings.push(Finding::failure("privileges", format!("this role cannot use {tables}"), remedy));
        }
        findings.push(match self.ledger.ready().await {
            Ok(()) => Finding::ok("schema", format!("{schema} is up to date")),
            Err(Error::NotMigrated) => Finding::failure(
                "schema",
                format!("{schema} is missing or out of date"),
                "Run `adcp-ledger migrate`.",
            ),
            Err(error @ Error::MissingKey(_)) => {
                Finding::failure("ledger keys", error, "Put that key in database.keys. To be rid of it, put it after the first and run `adcp-ledger keys reseal`.")
            }
            Err(error @ Error::Contended(_)) => {
                Finding::failure("writes", error, "Give the database more disk or memory.")
            }
            Err(error) => Finding::failure(
                "schema",
                error,
                "Use the primary, a role with USAGE on the schema, and a current release.",
            ),
        });
        Ok(findings)
    }

    /// Checks every operation, a page at a time and without a lock, so it can run beside live work.
    pub async fn check_invariants(self) -> Result<Vec<Finding>, Error> {
        let (total, broken) = self.ledger.store.check_invariants().await?;
        let failures = INVARIANTS.iter().zip(broken).filter(|(_, (count, _))| *count > 0);
        let mut findings: Vec<_> = failures
            .map(|(invariant, (count, examples))| {
                let detail = format!("{count} of {total} with {}: {}", invariant.fault, examples.join(", "));
                Finding::failure(invariant.check, detail, invariant.remedy)
            })
            .collect();
        let differences = self.ledger.money().differences().await?;
        if let Some(first) = differences.first() {
            let detail = format!("{} not the sum of the operations: {first}", differences.len());
            findings.push(Finding::failure("totals", detail, DAMAGED));
        }
        let unreadable = self.ledger.store.unreadable_open_operations().await?;
        if !unreadable.is_empty() {
            let examples = unreadable[..unreadable.len().min(3)].join(", ");
            let detail = format!(
                "{} open operations cannot be read, so they cannot move: {examples}",
                unreadable.len()
            );
            let remedy =
                "Copy their rows back from a backup, or find out from their sellers what became of them.";
            findings.push(Finding::failure("sealed data", detail, remedy));
        }
        if findings.is_empty() {
            findings.push(Finding::ok(
                "invariants",
                format!("all {} hold; operations checked: {total}", INVARIANTS.len() + 1),
            ));
        }
        Ok(findings)
    }

    /// What waits for a person or for a worker, in any tenant.
    pub async fn check_backlog(self) -> Result<Vec<Finding>, Error> {
        let overview = self.ledger.queries().overview(&Tenants::All).await?;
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
        findings.extend(overview.outages.iter().map(|outage| {
            let (seller, since) = (&outage.seller, outage.since.strftime("%H:%M:%S UTC"));
            let (detail, remedy) = match &outage.last_error {
                Some(error) => (
                    format!("{seller} is down since {since}: {error}"),
                    "Writes wait, and go out by themselves once it answers. Tell the seller if it lasts.",
                ),
                None => (
                    format!("{seller} is slowed since {since}, because it refuses or fails calls"),
                    "Ask the seller what it can take, and set its `rate`.",
                ),
            };
            Finding::warning("outage", detail, remedy)
        }));
        findings.extend(self.ledger.store.db.last_jump().await?.map(|(at, seconds)| {
            let way = if seconds < 0.0 { "back" } else { "ahead" };
            let detail =
                format!("the database's clock jumped {way} by about {:.0} s at {at:.0}", seconds.abs());
            Finding::warning(
                "clock",
                detail,
                "Keep the server's clock in step with NTP, and let it slew and not step.",
            )
        }));
        findings.extend(overview.key_moves.iter().map(|moved| {
            let detail = format!("the keys of {} moved from {} to {}", moved.seller, moved.from, moved.to);
            Finding::warning("seller keys", detail, "Confirm the move with the seller.")
        }));
        let freezes = self.ledger.queries().freezes(&Tenants::All).await?;
        let remedy = "Once writes may go again, run `adcp-ledger thaw`.";
        findings.extend(freezes.iter().map(|freeze| Finding::warning("freezes", freeze.to_string(), remedy)));
        if findings.is_empty() {
            findings.push(Finding::ok("backlog", "nothing is late, and nothing waits for review"));
        }
        Ok(findings)
    }
}
