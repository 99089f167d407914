//! What a watch makes of its seller's answers, and when it asks again. It reads no clock or socket.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio_postgres::Row;
use uuid::Uuid;

use crate::rules::request::marked_operation;

const LIVE: [&str; 4] = ["pending_creatives", "pending_start", "active", "paused"];
const OVER: [&str; 3] = ["completed", "rejected", "canceled"];
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// How long after a buy has ended its totals are waited for.
const FINALITY: SignedDuration = SignedDuration::from_hours(30 * 24);

/// All that is known of one media buy. The status and the time have columns, and the rest is the document.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Progress {
    #[serde(skip)]
    pub(super) status: Option<String>,
    #[serde(skip)]
    pub(super) checked_at: Option<Timestamp>,
    pub(super) spend: Option<f64>,
    pub(super) impressions: Option<u64>,
    pub(super) currency: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) last_error: Option<String>,
    /// When it was first seen to be over.
    #[serde(skip_serializing_if = "Option::is_none")]
    over_since: Option<Timestamp>,
    /// What a newer release has added.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// What one entry of `media_buys` or `media_buy_deliveries` says. Of the seller's own text it keeps none.
#[derive(Debug, Clone, Default)]
pub(super) struct Sighting {
    pub(super) marker: Option<Uuid>,
    status: Option<&'static str>,
    spend: Option<f64>,
    impressions: Option<u64>,
    currency: Option<String>,
    is_final: Option<bool>,
}

/// What `get_media_buy_delivery` gave for one buy.
#[derive(Clone, Copy)]
pub(super) enum Totals<'a> {
    Shown(&'a Sighting),
    /// The seller answered, and left this buy out.
    Omitted,
    /// The seller has no such tool.
    Unsupported,
    Failed,
}

impl Sighting {
    pub(super) fn read(entry: &Value, response: &Value) -> Self {
        // `pending` is the older name of `pending_start`.
        let status = entry["status"].as_str().map(|name| if name == "pending" { LIVE[1] } else { name });
        let amount = |name| entry["totals"][name].as_f64().filter(|amount| *amount >= 0.0);
        let is_code = |code: &&str| code.len() == 3 && code.bytes().all(|byte| byte.is_ascii_uppercase());
        Self {
            marker: marked_operation(&entry["context"]),
            status: LIVE.into_iter().chain(OVER).find(|known| Some(*known) == status),
            spend: amount("spend"),
            impressions: amount("impressions").map(|count| count.round() as u64),
            currency: entry["currency"]
                .as_str()
                .or(response["currency"].as_str())
                .filter(is_code)
                .map(Into::into),
            is_final: entry["is_final"].as_bool(),
        }
    }
}

impl Progress {
    pub(super) fn read(row: &Row) -> Self {
        let document =
            row.get::<_, Option<&str>>("document").and_then(|json| serde_json::from_str(json).ok());
        Self { status: row.get("status"), checked_at: row.get("checked_at"), ..document.unwrap_or_default() }
    }

    /// Takes in one round's answers, and returns whether the watch is over.
    pub(super) fn learn(&mut self, listed: Option<&Sighting>, totals: Totals<'_>, now: Timestamp) -> bool {
        let before = (self.spend, self.impressions);
        let delivered = if let Totals::Shown(sighting) = totals { Some(sighting) } else { None };
        // Reporting lags, so its status counts only where the buy itself is not listed.
        if let Some(status) = listed.or(delivered).and_then(|sighting| sighting.status) {
            self.status = Some(status.into());
        }
        if let Some(delivered) = delivered {
            self.spend = delivered.spend.or(self.spend);
            self.impressions = delivered.impressions.or(self.impressions);
        }
        let currency = [listed, delivered].into_iter().flatten().find_map(|it| it.currency.clone());
        self.currency = currency.or(self.currency.take());
        self.checked_at = listed.or(delivered).map(|_| now).or(self.checked_at);

        if !self.status.as_deref().is_some_and(|status| OVER.contains(&status)) {
            self.over_since = None;
            return false;
        }
        let has_stood_still = self.over_since.is_some() && before == (self.spend, self.impressions);
        let is_final = match totals {
            Totals::Shown(shown) if shown.status.is_some_and(|status| LIVE.contains(&status)) => false,
            Totals::Shown(shown) => shown.is_final.unwrap_or(has_stood_still),
            Totals::Omitted => has_stood_still,
            Totals::Unsupported => true,
            Totals::Failed => false,
        };
        is_final || now.duration_since(*self.over_since.get_or_insert(now)) >= FINALITY
    }
}

/// When to ask next. The wait doubles as it falls below an eighth of the watch's age.
///
/// The time lies on a grid that an account's `phase` shifts. So one account's buys fall due together
/// and share calls, and different accounts do not.
pub(super) fn next_due(
    created_at: Timestamp,
    now: Timestamp,
    poll_interval: Duration,
    phase: u64,
) -> Timestamp {
    let millis = |wait: Duration| wait.as_millis().clamp(1, 1 << 40) as i64;
    let (first, longest) = (millis(poll_interval), millis(poll_interval.max(LONGEST_WAIT)));
    let age = now.as_millisecond() - created_at.as_millisecond();
    let period = (first << (age / 8 / first).max(1).ilog2()).min(longest);
    let to_the_grid = ((phase >> 2) as i64 - now.as_millisecond() - first / 2).rem_euclid(period);
    let due = now.as_millisecond() + (first / 2 + to_the_grid).min(longest);
    Timestamp::from_millisecond(due).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const POLL: Duration = Duration::from_secs(30);

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + seconds).unwrap()
    }

    fn report(progress: &mut Progress, seconds: i64, entry: Value) -> bool {
        progress.learn(None, Totals::Shown(&Sighting::read(&entry, &json!({}))), at(seconds))
    }

    #[test]
    fn waits_grow_from_the_poll_interval_to_an_hour() {
        let (mut now, mut waits) = (at(30), Vec::new());
        while now < at(3 * 86400) {
            let due = next_due(at(0), now, POLL, 0x1234_5678_9abc_def0);
            waits.push(due.duration_since(now).as_secs());
            now = due;
        }
        assert!(waits.iter().all(|wait| (15..=3600).contains(wait)), "{waits:?}");
        assert_eq!((waits[1], waits[waits.len() - 1]), (30, 3600));
    }

    #[test]
    fn one_accounts_buys_fall_due_together() {
        let due = |created, now, phase| next_due(at(created), at(now), POLL, phase);
        assert_eq!(due(0, 90_000, 8_000_000), due(777, 90_010, 8_000_000));
        assert_ne!(due(0, 90_000, 8_000_000), due(0, 90_000, 9_000_000));
    }

    #[test]
    fn without_the_flag_totals_are_final_once_they_stand_still_after_the_end() {
        let mut progress = Progress::default();
        let entry = |status, spend| json!({"status": status, "totals": {"spend": spend}});
        assert!(!report(&mut progress, 0, entry("active", 5)));
        assert!(!report(&mut progress, 1, entry("completed", 5)));
        assert!(!report(&mut progress, 2, entry("completed", 6)));
        assert!(report(&mut progress, 3, entry("completed", 6)));
    }

    #[test]
    fn totals_that_are_never_final_are_given_up_after_thirty_days() {
        let (mut progress, entry) = (Progress::default(), json!({"status": "completed", "is_final": false}));
        assert!(!report(&mut progress, 0, entry.clone()));
        assert!(!report(&mut progress, 29 * 86400, entry.clone()));
        assert!(report(&mut progress, 30 * 86400, entry));
    }

    #[test]
    fn a_final_period_of_a_live_buy_ends_nothing_and_a_delay_is_no_status() {
        let mut progress = Progress::default();
        assert!(!report(
            &mut progress,
            0,
            json!({"status": "active", "is_final": true, "totals": {"spend": 2}})
        ));
        assert!(!report(&mut progress, 1, json!({"status": "reporting_delayed", "currency": "<b>"})));
        assert_eq!(
            (progress.status.as_deref(), progress.spend, progress.currency),
            (Some("active"), Some(2.0), None)
        );
    }
}
