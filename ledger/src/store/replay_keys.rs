//! Replay keys (nonces and delivery keys), the caps on how many may be live, and the count of refused callbacks.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio_postgres::types::Type;
use uuid::Uuid;

use super::{Database, Job, param};
use crate::{Error, rules::machine::Verdict};

/// How often the other replicas' counts are read. They can overshoot a cap by this much traffic.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);

/// A value that may be used once.
#[derive(Clone, Copy)]
pub(crate) struct ReplayKey {
    pub(crate) id: Uuid,
    /// For a delivery key, the body that it binds. A nonce has none.
    pub(crate) body: Option<Uuid>,
    /// Whose cap it counts against.
    pub(crate) scope: Uuid,
    pub(crate) expires_at: Timestamp,
}

impl ReplayKey {
    /// A callback that must be sent again leaves its delivery key unbound, so that a corrected one can count.
    pub(crate) fn is_spent_by(&self, verdict: &Verdict) -> bool {
        self.body.is_none() || *verdict != Verdict::NotYet
    }
}

/// The live replay keys per scope: the database's tallies, plus what this process has added since it read them.
#[derive(Default)]
pub(crate) struct ReplayKeyCounts {
    counts: Mutex<Counts>,
    recounting: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Counts {
    read_at: Option<Instant>,
    by_scope: HashMap<Uuid, u64>,
    nonces: u64,
}

impl ReplayKeyCounts {
    /// How many replay keys are live in a scope, and how many nonces are live in all.
    pub(crate) async fn live(&self, db: &Database, scope: Uuid) -> Result<(u64, u64), Error> {
        let is_stale = || self.lock().read_at.is_none_or(|at| at.elapsed() > RECOUNT_AFTER);
        if is_stale() {
            // Once there are counts, a slow recount holds up only the callback that began it.
            let has_counts = self.lock().read_at.is_some();
            let turn =
                if has_counts { self.recounting.try_lock().ok() } else { Some(self.recounting.lock().await) };
            if turn.is_some() && is_stale() {
                self.recount(db).await?;
            }
        }
        let counts = self.lock();
        Ok((counts.by_scope.get(&scope).copied().unwrap_or(0), counts.nonces))
    }

    pub(crate) fn add(&self, replay_keys: &[ReplayKey]) {
        let mut counts = self.lock();
        for key in replay_keys {
            *counts.by_scope.entry(key.scope).or_default() += 1;
            counts.nonces += u64::from(key.body.is_none());
        }
    }

    async fn recount(&self, db: &Database) -> Result<(), Error> {
        let sql = "select scope, is_nonce, sum(n)::bigint from @.replay_key_tallies where expires_at > now() group by 1, 2";
        let mut counts = Counts::default();
        for row in db.query(sql, &[]).await? {
            let live = row.get::<_, i64>(2).unsigned_abs();
            counts.by_scope.insert(row.get(0), live);
            counts.nonces += if row.get(1) { live } else { 0 };
        }
        *self.lock() = Counts { read_at: Some(Instant::now()), ..counts };
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One more callback refused for this reason.
pub(crate) struct RefusedCallback {
    pub(crate) key: Uuid,
    pub(crate) reason: &'static str,
}

impl Job for RefusedCallback {
    type Output = ();

    async fn run(db: &Database, refusals: &[Self]) -> Result<Vec<()>, Error> {
        let (keys, reasons): (Vec<_>, Vec<_>) =
            refusals.iter().map(|refusal| (refusal.key, refusal.reason)).unzip();
        let sql = "insert into @.refusals as r (key, reason, n, last_at)
                   select key, reason, count(*), now() from unnest($1, $2) u (key, reason) group by 1, 2 order by 1, 2
                   on conflict (key, reason) do update set n = r.n + excluded.n, last_at = excluded.last_at";
        db.query(sql, &[param(&keys, Type::UUID_ARRAY), param(&reasons, Type::TEXT_ARRAY)]).await?;
        Ok(vec![(); refusals.len()])
    }
}
