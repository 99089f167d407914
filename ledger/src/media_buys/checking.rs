//! One round for one account's due watches: claim, authorize, ask, and commit what changed with its events.

use std::collections::HashMap;

use jiff::Timestamp;
use rust_decimal::Decimal;
use serde::Serialize;
use serde_json::Value;

use super::{
    MediaBuy,
    asking::{Answer, Asker},
    optional_number,
};
use crate::{
    Error, Ledger, Plumbing,
    events::render::CloudEvent,
    rules::json::to_json,
    rules::{
        binding::Binding,
        ids::OperationKey,
        ids::short_digest,
        media_buy::Facts,
        request::marked_operation,
        watch::{BuyEvent, Check, Delivery, Learned, Report, next_due},
    },
    sellers::gate::{Call, Closed, Visit},
    store::{
        Event, Topic,
        media_buys::{BuyRow, Checked},
    },
};

/// The largest page of `get_media_buys`.
const MAX_BATCH: usize = 100;
/// How many of a seller's due watches are sorted into batches at once.
const LOOKAHEAD: i32 = 500;

/// Due watches that one call can ask about and one authorization covers. They are not claimed yet.
pub struct WatchBatch(Vec<BuyRow>);

impl WatchBatch {
    /// How many watches it has.
    pub fn size(&self) -> usize {
        self.0.len()
    }
}

/// One entry of the seller's list.
struct Listed {
    marker: Option<OperationKey>,
    facts: Facts,
}

struct Round {
    listed: Answer<Listed>,
    delivered: Answer<Report>,
    /// At a new address an id may name another buy, so only one that carries its operation's marker counts.
    has_moved: bool,
    not_before: Option<Timestamp>,
}

/// The data of a media buy's event.
#[derive(Serialize)]
struct Changed<'a> {
    #[serde(flatten)]
    buy: MediaBuy,
    previous_status: &'a Option<String>,
    previous_health: &'a Option<String>,
    #[serde(with = "optional_number")]
    previous_budget: Option<Decimal>,
}

impl Listed {
    fn read(entry: &Value) -> Self {
        Self { marker: marked_operation(&entry["context"]), facts: Facts::of_listing(entry) }
    }
}

impl Round {
    fn unasked(why: impl Into<String>, not_before: Option<Timestamp>) -> Self {
        let why = why.into();
        let (listed, delivered) = (Answer::Unavailable(why.clone(), None), Answer::Unavailable(why, None));
        Self { listed, delivered, has_moved: false, not_before }
    }

    fn tell(&self, row: &mut BuyRow, now: Timestamp) -> Learned {
        let (listed, report) =
            (self.listed.about(&row.media_buy_id), self.delivered.about(&row.media_buy_id));
        let error = self.listed.error().or(self.delivered.error());
        let (changes, known_since) = (&row.changes, row.created_at);
        let nothing = Check { changes, listed: None, delivery: Delivery::Failed, error, known_since, now };
        if self.has_moved && listed.is_none_or(|buy| buy.marker != Some(row.owner)) {
            let moved = "the seller has moved, and does not show this buy with its marker";
            return row.watch.learn(&Check { error: error.or(Some(moved)), ..nothing });
        }
        let delivery = match (report, &self.delivered) {
            (Some(report), _) => Delivery::Shown(report),
            (None, Answer::Shown(_)) => Delivery::Omitted,
            (None, Answer::Unsupported) => Delivery::Unsupported,
            (None, _) => Delivery::Failed,
        };
        let is_shown = listed.is_some() || report.is_some();
        let has_a_tool =
            !matches!((&self.listed, &self.delivered), (Answer::Unsupported, Answer::Unsupported));
        let error = error.or((has_a_tool && !is_shown).then_some("the seller did not show this buy"));
        row.checked_at = is_shown.then_some(now).or(row.checked_at);
        row.watch.learn(&Check { listed: listed.map(|buy| &buy.facts), delivery, error, ..nothing })
    }
}

impl Plumbing<'_> {
    /// Each tenant and seller that has a due watch, the longest waiting first.
    pub async fn sellers_with_watches(&self) -> Result<Vec<(String, String)>, Error> {
        self.ledger.store.sellers_with_watches().await
    }

    /// A seller's longest due watches, in batches by account.
    pub async fn due_watches(&self, tenant: &str, seller: &str) -> Result<Vec<WatchBatch>, Error> {
        let (mut batches, mut open) = (Vec::<WatchBatch>::new(), HashMap::new());
        for row in self.ledger.store.due_watches(tenant, seller, LOOKAHEAD).await? {
            let Binding { principal, accounts, names_account, transport, .. } = &row.binding;
            let place = open.entry(to_json(&(principal, accounts, names_account, row.endpoint, transport)));
            let place = place.or_insert(batches.len());
            if batches.get(*place).is_none_or(|batch| batch.size() == MAX_BATCH) {
                *place = batches.len();
                batches.push(WatchBatch(Vec::new()));
            }
            batches[*place].0.push(row);
        }
        Ok(batches)
    }

    /// Claims those of a batch that no other worker has, asks the seller about them under a renewed
    /// lease, and commits what it showed. A change and its event are committed together.
    pub async fn check_watches(&self, batch: &WatchBatch) -> Result<(), Error> {
        // The first one's binding stands for them all.
        let binding = &batch.0[0].binding;
        let rows = self.ledger.store.lease_watches(&batch.0, self.ledger.lease, true).await?;
        if rows.is_empty() {
            return Ok(());
        }
        crate::failpoint::crash("before-watch");
        let renew = async {
            loop {
                tokio::time::sleep(self.ledger.lease / 3).await;
                drop(self.ledger.store.lease_watches(&rows, self.ledger.lease, false).await);
            }
        };
        let round = tokio::select! { round = self.ledger.ask_round(binding, &rows) => round?, never = renew => never };
        crate::failpoint::crash("after-watch");

        let (now, poll_interval) =
            (self.ledger.store.db.now().await?, self.ledger.gate.seller(binding).await.poll_interval);
        let phase = binding.account_digest().as_u64_pair().0;
        let currency =
            self.ledger.gate.authorizer.timings(&binding.tenant, &binding.seller).and_then(|it| it.currency);
        let check = |mut row: BuyRow| {
            let before = row.watch.facts.clone();
            let learned = round.tell(&mut row, now);
            let due_at = next_due(row.created_at, now, poll_interval, phase);
            row.due_at = (!learned.is_over).then_some(due_at.max(round.not_before.unwrap_or(now)));
            let events = learned
                .events
                .iter()
                .map(|event| self.ledger.buy_event(*event, &row, &before, now))
                .collect();
            Checked { spend_growth: row.watch.take_spend_growth(currency), row, events }
        };
        let checks: Vec<_> = rows.into_iter().map(check).collect();
        let recorded = self.ledger.store.record_watches(&checks, Some(now + poll_interval)).await?;
        let is_recorded = |check: &&Checked| recorded.iter().any(|id| **id == *check.row.media_buy_id);
        for event in checks.iter().filter(is_recorded).flat_map(|check| &check.events) {
            self.ledger.metrics.event(event.kind.trim_start_matches("adcp."));
            self.ledger.store.notifier.notify(Topic::Events);
        }
        Ok(())
    }
}

impl Ledger {
    async fn ask_round(&self, binding: &Binding, rows: &[BuyRow]) -> Result<Round, Error> {
        let pass = match self.gate.enter(Visit::of(binding, Call::Watch)).await {
            Ok(pass) => pass,
            Err(Closed::Unavailable(error)) => return Err(error),
            Err(Closed::Denied(denial)) => {
                return Ok(Round::unasked(format!("not authorized: {denial}"), None));
            }
            Err(Closed::Backoff(until) | Closed::Down(_, until)) => {
                return Ok(Round::unasked(
                    "the seller has asked us to leave the account alone for now",
                    Some(until),
                ));
            }
        };
        let peer = pass.peer.clone();
        let ids: Vec<_> = rows.iter().map(|row| row.media_buy_id.as_str()).collect();
        let (client, metrics) = (&peer.connection.client, &self.metrics);
        let asker =
            Asker { pass: &pass, client, metrics, seller: &binding.seller, account: binding.account() };
        let listed = asker.list(&ids, Listed::read).await;
        let start = |row: &BuyRow| {
            let shown = listed.about(&row.media_buy_id).and_then(|buy| buy.facts.start_time);
            shown.or(row.facts().start_time).unwrap_or(row.created_at)
        };
        let flights: Vec<_> = ids.iter().copied().zip(rows.iter().map(start)).collect();
        let delivered = match &listed {
            Answer::Unavailable(why, wait) => Answer::Unavailable(why.clone(), *wait),
            _ => asker.delivery(&flights, self.store.db.now().await?).await,
        };
        let not_before = match delivered {
            Answer::Unavailable(_, Some(wait)) => {
                Some(self.store.back_off(binding.account_digest(), wait).await?)
            }
            _ => None,
        };
        Ok(Round { listed, delivered, has_moved: !binding.is_at(&peer.seller), not_before })
    }

    fn buy_event(&self, event: BuyEvent, row: &BuyRow, before: &Facts, now: Timestamp) -> Event {
        let (Binding { tenant, id: operation, .. }, version) = (&row.binding, row.version);
        // A dispute gives one operation several buys.
        let buy = short_digest(&[row.media_buy_id.as_bytes()]).as_fields().0;
        let id = format!("{tenant}/{operation}/{}/{version}/{buy:08x}", event.as_str());
        let data = Changed {
            buy: MediaBuy::with_facts(row, row.watch.facts.clone()),
            previous_status: &before.status,
            previous_health: &before.health,
            previous_budget: before.budget.total,
        };
        let (kind, subject) = (format!("adcp.{}", event.as_str()), &*row.media_buy_id);
        CloudEvent { id: &id, kind: &kind, tenant, subject, version, time: now, traceparent: None, data }
            .seal(&self.store.vault)
    }
}
