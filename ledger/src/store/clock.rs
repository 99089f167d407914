//! The database's clock, extended between readings by this process's monotonic one, and checked against it.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use tokio_postgres::types::Type;

use super::{Database, Within, param};
use crate::{Error, rules::machine::Policy};

/// How long a check of the clock is good for.
const CHECK_LIFETIME: Duration = Duration::from_secs(5);
/// A reading this far from what was expected is not used until the clock has been checked.
const SURPRISE: SignedDuration = SignedDuration::from_secs(2);
/// How far the clock may be ahead of what was expected before that counts as a jump. It covers a wait for the server.
const SKEW: Duration = Duration::from_secs(60);

/// The time, and how far it can be trusted.
#[derive(Clone, Copy)]
pub(crate) struct Time {
    /// It errs early, never late, so a lease is never thought over before it is.
    pub(crate) now: Timestamp,
    /// How often the clock has been put back. Times from before a setback cannot be compared with later ones.
    pub(crate) setbacks: u32,
    /// False for a while after a jump ahead, which may yet be undone.
    pub(crate) is_steady: bool,
}

#[derive(Default)]
pub(super) struct Clock {
    known: Mutex<Option<Known>>,
    checking: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy)]
struct Known {
    checked: Time,
    /// The check read the clock between these two moments.
    asked_at: Instant,
    answered_at: Instant,
    /// The latest reading that agreed with the check, and when it came. None once one has not.
    latest: Option<(Timestamp, Instant)>,
}

fn since(time: Timestamp, moment: Instant) -> Timestamp {
    time + Duration::from_micros(moment.elapsed().as_micros() as u64)
}

impl Clock {
    fn lock(&self) -> MutexGuard<'_, Option<Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn time(&self) -> Option<Time> {
        let known = self.lock().filter(|known| known.answered_at.elapsed() < CHECK_LIFETIME)?;
        known.latest.map(|(time, read_at)| Time { now: since(time, read_at), ..known.checked })
    }
}

impl Database {
    pub(crate) async fn now(&self) -> Result<Timestamp, Error> {
        Ok(self.time().await?.now)
    }

    pub(crate) async fn time(&self) -> Result<Time, Error> {
        if let Some(time) = self.clock.time() {
            return Ok(time);
        }
        // Whoever comes while a check is under way uses its answer. If the database is down, each finds that out.
        let _turn = tokio::time::timeout(Duration::from_secs(1), self.clock.checking.lock()).await;
        match self.clock.time() {
            Some(time) => Ok(time),
            None => Box::pin(self.check_clock()).await,
        }
    }

    /// The same, but a host's transaction never waits for a connection of ours.
    pub(crate) async fn time_within(&self, within: Within<'_, '_>) -> Result<Time, Error> {
        if within.is_none() {
            return self.time().await;
        }
        let row = self
            .query_within(within, "select clock_timestamp(), setbacks from @.clock", &[])
            .await?
            .swap_remove(0);
        Ok(Time { now: row.get(0), setbacks: row.get::<_, i32>(1).unsigned_abs(), is_steady: true })
    }

    /// Reads the clock, and has the database record and mend any jump.
    pub(crate) async fn check_clock(&self) -> Result<Time, Error> {
        let (before, asked_at) = (*self.clock.lock(), Instant::now());
        let earliest = before.map(|it| since(it.checked.now, it.answered_at));
        let latest = before.map_or(Timestamp::now(), |it| since(it.checked.now, it.asked_at)) + SKEW;
        let setbacks = before.map(|it| it.checked.setbacks as i32);
        let tolerance = Policy::CLOCK_TOLERANCE.as_secs_f64();
        let params = [
            param(&tolerance, Type::FLOAT8),
            param(&earliest, Type::TIMESTAMPTZ),
            param(&latest, Type::TIMESTAMPTZ),
            param(&setbacks, Type::INT4),
        ];
        let row = self
            .query("select * from @.check_clock(make_interval(secs => $1), $2, $3, $4)", &params)
            .await?
            .swap_remove(0);
        if let Some(seconds) = row.get::<_, Option<f64>>("jump") {
            tracing::error!(seconds = seconds.round(), "the database's clock has jumped");
        }
        let setbacks = row.get::<_, i32>("setbacks").unsigned_abs();
        let (checked, answered_at) =
            (Time { now: row.get("now"), setbacks, is_steady: row.get("is_steady") }, Instant::now());
        *self.clock.lock() =
            Some(Known { checked, asked_at, answered_at, latest: Some((checked.now, answered_at)) });
        Ok(checked)
    }

    /// Takes a reading that came with another statement's answer.
    pub(crate) fn set_clock(&self, time: Timestamp) {
        if let Some(known) = self.clock.lock().as_mut() {
            let agrees = time.duration_since(since(known.checked.now, known.answered_at)).abs() < SURPRISE;
            known.latest = known.latest.and(agrees.then(|| (time, Instant::now())));
        }
    }

    /// When the clock last jumped and by how many seconds, if that was in the last week.
    pub(crate) async fn last_jump(&self) -> Result<Option<(Timestamp, f64)>, Error> {
        self.check_clock().await?;
        let sql = "select jumped_at, date_part('epoch', jumped_by) from @.clock where jumped_at > now() - interval '7 days'";
        Ok(self.query(sql, &[]).await?.first().map(|row| (row.get(0), row.get(1))))
    }
}
