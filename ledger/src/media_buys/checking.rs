//! One round for one account's due watches: claim, authorize, ask, and commit what changed with its event.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use serde::Serialize;
use tokio_postgres::types::Type;
use uuid::Uuid;

use super::{
    MediaBuy,
    asking::{Answer, Question},
    progress::{Progress, Totals, next_due},
};
use crate::{
    AccessError, Error, Ledger,
    events::render::{Subject, render},
    operations::commit::to_json,
    rules::binding::Binding,
    store::snapshot::parse,
    store::{Ring, param},
};

const CHANGED: &str = "adcp.media_buy.changed";
/// The largest page of `get_media_buys`.
const MAX_BATCH: usize = 100;
/// How many of a seller's due watches are sorted into batches at once.
const LOOKAHEAD: i32 = 500;

/// Due watches that one call can ask about and one authorization covers. They are not claimed yet.
pub struct WatchBatch {
    /// The first one's, which stands for them all.
    binding: Binding,
    ids: Vec<String>,
    versions: Vec<i32>,
}

impl WatchBatch {
    /// How many watches it has.
    pub fn size(&self) -> usize {
        self.ids.len()
    }
}

/// A claimed watch.
struct Watch {
    id: String,
    version: i32,
    operation: Uuid,
    operation_id: String,
    created_at: Timestamp,
    due_at: Option<Timestamp>,
    progress: Progress,
    /// The id and sealed body of the event to commit with it.
    event: Option<(String, Vec<u8>)>,
}

struct Round {
    listed: Answer,
    delivered: Answer,
    /// At a new address an id may name another buy, so only one that carries its operation's marker counts.
    has_moved: bool,
    not_before: Option<Timestamp>,
}

#[derive(Serialize)]
struct Changed {
    #[serde(flatten)]
    buy: MediaBuy,
    previous_status: Option<String>,
}

impl Round {
    fn unasked(why: impl Into<String>, not_before: Option<Timestamp>) -> Self {
        let why = why.into();
        let (listed, delivered) = (Answer::Unavailable(why.clone(), None), Answer::Unavailable(why, None));
        Self { listed, delivered, has_moved: false, not_before }
    }

    /// Returns whether the watch is over.
    fn tell(&self, watch: &mut Watch, now: Timestamp) -> bool {
        let listed = self.listed.about(&watch.id);
        let error = self.listed.error().or(self.delivered.error());
        if self.has_moved && listed.is_none_or(|buy| buy.marker != Some(watch.operation)) {
            let moved = "the seller has moved, and does not show this buy with its marker";
            watch.progress.last_error = Some(error.unwrap_or(moved).into());
            return watch.progress.learn(None, Totals::Failed, now);
        }
        let totals = match (self.delivered.about(&watch.id), &self.delivered) {
            (Some(sighting), _) => Totals::Shown(sighting),
            (None, Answer::Shown(_)) => Totals::Omitted,
            (None, Answer::Unsupported) => Totals::Unsupported,
            (None, _) => Totals::Failed,
        };
        let is_missing = listed.or(self.delivered.about(&watch.id)).is_none()
            && [&self.listed, &self.delivered].iter().any(|answer| !matches!(answer, Answer::Unsupported));
        watch.progress.last_error =
            error.or(is_missing.then_some("the seller did not show this buy")).map(Into::into);
        watch.progress.learn(listed, totals, now)
    }
}

impl Ledger {
    /// Each tenant and seller that has a due watch, the longest waiting first.
    pub async fn sellers_with_watches(&self) -> Result<Vec<(String, String)>, Error> {
        let rows = self.store.db.query("select * from @.sellers_with_watches()", &[]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// A seller's longest due watches, in batches by account.
    pub async fn due_watches(&self, tenant: &str, seller: &str) -> Result<Vec<WatchBatch>, Error> {
        let params = [param(&tenant, Type::TEXT), param(&seller, Type::TEXT), param(&LOOKAHEAD, Type::INT4)];
        let (mut batches, mut open) = (Vec::<WatchBatch>::new(), HashMap::new());
        for row in self.store.db.query("select * from @.due_watches($1, $2, $3)", &params).await? {
            // What a newer release staged is left to it.
            let Ok(binding) = parse::<Binding>(row.get::<_, &str>(2).as_bytes()) else { continue };
            let Binding { principal, accounts, names_account, endpoint, transport, .. } = &binding;
            let place = open.entry(to_json(&(principal, accounts, names_account, endpoint, transport)));
            let place = place.or_insert(batches.len());
            if batches.get(*place).is_none_or(|batch| batch.size() == MAX_BATCH) {
                *place = batches.len();
                batches.push(WatchBatch { binding, ids: Vec::new(), versions: Vec::new() });
            }
            batches[*place].ids.push(row.get(0));
            batches[*place].versions.push(row.get(1));
        }
        Ok(batches)
    }

    /// Claims those of a batch that no other worker has, asks the seller about them under a renewed
    /// lease, and commits what it showed. A change of status and its event are committed together.
    pub async fn check_watches(&self, batch: &WatchBatch) -> Result<(), Error> {
        let binding = &batch.binding;
        let mut watches = self.claim_watches(batch).await?;
        if watches.is_empty() {
            return Ok(());
        }
        crate::failpoint::crash("before-watch");
        let renew = async {
            loop {
                tokio::time::sleep(self.lease / 3).await;
                if let Ok(now) = self.store.db.now().await {
                    drop(self.record_watches(binding, &watches, Some(now + self.lease)).await);
                }
            }
        };
        let round =
            tokio::select! { round = self.ask_round(binding, &watches) => round?, never = renew => never };
        crate::failpoint::crash("after-watch");

        let (now, poll_interval) = (self.store.db.now().await?, self.policy(binding).await.poll_interval);
        let phase = binding.account_digest().as_u64_pair().0;
        for watch in &mut watches {
            let previous_status = watch.progress.status.clone();
            let due_at =
                next_due(watch.created_at, now, poll_interval, phase).max(round.not_before.unwrap_or(now));
            watch.due_at = (!round.tell(watch, now)).then_some(due_at);
            if watch.progress.status != previous_status {
                watch.event = Some(self.change_event(binding, watch, previous_status, now));
            }
        }
        let events = self.record_watches(binding, &watches, None).await?;
        if events > 0 {
            (0..events).for_each(|_| self.metrics.event("media_buy.changed"));
            self.store.bell.ring(Ring::Events);
        }
        Ok(())
    }

    async fn claim_watches(&self, batch: &WatchBatch) -> Result<Vec<Watch>, Error> {
        let seconds = self.lease.as_secs_f64();
        let params = [
            param(&batch.binding.tenant, Type::TEXT),
            param(&batch.binding.seller, Type::TEXT),
            param(&batch.ids, Type::TEXT_ARRAY),
            param(&batch.versions, Type::INT4_ARRAY),
            param(&seconds, Type::FLOAT8),
        ];
        let sql = "select * from @.claim_watches($1, $2, $3, $4, make_interval(secs => $5))";
        let watch = |row: &tokio_postgres::Row| Watch {
            id: row.get("media_buy_id"),
            version: row.get("version"),
            operation: row.get("operation"),
            operation_id: row.get("operation_id"),
            created_at: row.get("created_at"),
            due_at: None,
            progress: Progress::read(row),
            event: None,
        };
        Ok(self.store.db.query(sql, &params).await?.iter().map(watch).collect())
    }

    async fn ask_round(&self, binding: &Binding, watches: &[Watch]) -> Result<Round, Error> {
        // Access is decided again after the wait for a slot.
        let reach = async {
            let slot = self.peer(binding.access()).await?.connection.slots.clone().acquire_owned().await;
            Ok((self.peer(binding.access()).await?, slot))
        };
        let (peer, _slot) = match reach.await {
            Ok(reached) => reached,
            Err(AccessError::Unavailable(why)) => return Err(Error::Unavailable(why)),
            Err(denial) => return Ok(Round::unasked(format!("not authorized: {denial}"), None)),
        };
        if let Some(until) = self.store.held_until(binding, true).await? {
            return Ok(Round::unasked(
                "the seller has asked us to leave the account alone for now",
                Some(until),
            ));
        }
        let ids: Vec<_> = watches.iter().map(|watch| watch.id.as_str()).collect();
        let listed = self.ask_about(&peer, binding, Question::Status, &ids).await;
        let delivered = match &listed {
            Answer::Unavailable(why, wait) => Answer::Unavailable(why.clone(), *wait),
            _ => self.ask_about(&peer, binding, Question::Delivery, &ids).await,
        };
        let not_before = match delivered {
            Answer::Unavailable(_, Some(wait)) => Some(self.hold_back(binding, wait).await?),
            _ => None,
        };
        Ok(Round { listed, delivered, has_moved: !binding.is_at(&peer.seller), not_before })
    }

    async fn hold_back(&self, binding: &Binding, wait: Duration) -> Result<Timestamp, Error> {
        let sql = "insert into @.holdbacks as h (account, until) values ($1, now() + make_interval(secs => least($2, 3600)))
                   on conflict (account) do update set until = greatest(h.until, excluded.until) returning until";
        let (account, seconds) = (binding.account_digest(), wait.as_secs_f64());
        Ok(self.store.db.query(sql, &[param(&account, Type::UUID), param(&seconds, Type::FLOAT8)]).await?[0]
            .get(0))
    }

    fn change_event(
        &self,
        binding: &Binding,
        watch: &Watch,
        previous_status: Option<String>,
        now: Timestamp,
    ) -> (String, Vec<u8>) {
        let id = format!("{}/{}/media_buy.changed/{}", binding.tenant, watch.operation_id, watch.version);
        let buy = MediaBuy::new(binding, watch.id.clone(), watch.progress.clone(), watch.due_at);
        let data =
            Changed { buy: MediaBuy { operation_id: watch.operation_id.clone(), ..buy }, previous_status };
        let subject =
            Subject { tenant: &binding.tenant, name: &watch.id, version: watch.version, traceparent: None };
        let body = self.vault.seal(id.as_bytes(), "event", &render(&id, CHANGED, &subject, now, data));
        (id, body)
    }

    /// Stores the watches that no one else has claimed since, and returns how many events went with
    /// them. With `leased_until` it only renews their lease.
    async fn record_watches(
        &self,
        binding: &Binding,
        watches: &[Watch],
        leased_until: Option<Timestamp>,
    ) -> Result<i64, Error> {
        fn column<'a, T>(watches: &'a [Watch], cell: impl Fn(&'a Watch) -> T) -> Vec<T> {
            watches.iter().map(cell).collect()
        }
        let (ids, versions) = (column(watches, |it| &it.id), column(watches, |it| it.version));
        let due_ats = column(watches, |it| leased_until.or(it.due_at));
        let checked_ats = column(watches, |it| it.progress.checked_at);
        let statuses = column(watches, |it| &it.progress.status);
        let documents = column(watches, |it| to_json(&it.progress));
        let event_ids = column(watches, |it| it.event.as_ref().map(|(id, _)| id));
        let event_bodies = column(watches, |it| it.event.as_ref().map(|(_, body)| body));
        let concludes = leased_until.is_none();
        let params = [
            param(&binding.tenant, Type::TEXT),
            param(&binding.seller, Type::TEXT),
            param(&ids, Type::TEXT_ARRAY),
            param(&versions, Type::INT4_ARRAY),
            param(&due_ats, Type::TIMESTAMPTZ_ARRAY),
            param(&checked_ats, Type::TIMESTAMPTZ_ARRAY),
            param(&statuses, Type::TEXT_ARRAY),
            param(&documents, Type::TEXT_ARRAY),
            param(&CHANGED, Type::TEXT),
            param(&event_ids, Type::TEXT_ARRAY),
            param(&event_bodies, Type::BYTEA_ARRAY),
            param(&concludes, Type::BOOL),
        ];
        let sql = "select @.record_watches($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)";
        Ok(self.store.db.query(sql, &params).await?[0].get(0))
    }
}
