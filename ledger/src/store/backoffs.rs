//! Accounts that a seller has asked us to leave alone.
//!
//! The commit that begins an attempt checks the table itself. Polls consult a copy of
//! it, so that a flood of polls does not cost a query each.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use tokio::{sync::Mutex, time::Instant};
use tokio_postgres::types::Type;
use uuid::Uuid;

use super::{Store, param};
use crate::Error;

/// A seller asks for a second at the least, so a copy this old misses little of it.
const COPY_LIFETIME: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Backoffs(Mutex<Option<Held>>);

struct Held {
    asked_at: Instant,
    until: HashMap<Uuid, Timestamp>,
}

impl Backoffs {
    pub(crate) async fn forget(&self) {
        *self.0.lock().await = None;
    }
}

impl Store {
    /// Has every replica leave an account alone for `wait`, or at most an hour, and says until when.
    pub(crate) async fn back_off(&self, account: Uuid, wait: Duration) -> Result<Timestamp, Error> {
        let sql = "insert into @.backoffs as b (account, until) values ($1, now() + make_interval(secs => least($2, 3600)))
                   on conflict (account) do update set until = greatest(b.until, excluded.until) returning until";
        let seconds = wait.as_secs_f64();
        let rows = self.db.query(sql, &[param(&account, Type::UUID), param(&seconds, Type::FLOAT8)]).await?;
        self.backoffs.forget().await;
        Ok(rows[0].get(0))
    }

    /// Until when an account is to be left alone, as of a moment ago.
    pub(crate) async fn backoff_until(&self, account: Uuid) -> Result<Option<Timestamp>, Error> {
        let called_at = Instant::now();
        let mut copy = self.backoffs.0.lock().await;
        if copy.as_ref().is_none_or(|copy| copy.asked_at + COPY_LIFETIME < called_at) {
            let asked_at = Instant::now();
            let rows =
                self.db.query("select account, until from @.backoffs where until > now()", &[]).await?;
            *copy = Some(Held { asked_at, until: rows.iter().map(|row| (row.get(0), row.get(1))).collect() });
        }
        Ok(copy.as_ref().and_then(|copy| copy.until.get(&account)).copied())
    }
}
