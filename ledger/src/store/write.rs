//! Committing decisions, as the arguments of the `write` function.

use std::{
    sync::{Arc, LazyLock},
    time::Instant,
};

use jiff::Timestamp;
use tokio_postgres::types::{ToSql, Type};
use uuid::Uuid;

use super::{
    Database, Event, Job, NewRow, Param, ReplayKey, Reservation, Store, Within, param,
    records::{Record, records},
};
use crate::{
    Error,
    rules::{
        binding::Binding,
        ids::{MediaBuyId, OperationKey, short_digest},
        machine::Policy,
        media_buy::BuyWrite,
        money::Charge,
    },
};

static SQL: LazyLock<String> = LazyLock::new(|| {
    let tolerance = Policy::CLOCK_TOLERANCE.as_secs();
    let params: String = (1..=2 + LISTS).map(|number| format!(", ${number}")).collect();
    format!("select * from @.write('{tolerance}s'{params})")
});

/// How many lists the function takes.
const LISTS: usize = 16;
/// The history of an operation's first commits rides on its own row. Every move rewrites that, so it is bounded.
pub(super) const RIDING_COMMITS: i32 = 5;
const RIDING_BYTES: usize = 1200;

/// One decision, ready for the database. Payloads are sealed already.
#[derive(Clone)]
pub(crate) struct Write {
    pub(crate) key: OperationKey,
    pub(crate) binding: Arc<Binding>,
    /// The version that the decision was made against; 0 for a new operation.
    pub(crate) version: i32,
    pub(crate) decided_at: Timestamp,
    pub(crate) reliance: Option<Reliance>,
    pub(crate) lines: Vec<LineWrite>,
    pub(crate) state: &'static str,
    pub(crate) due_at: Option<Timestamp>,
    /// Whether it goes ahead of all other due work.
    pub(crate) is_stop: bool,
    pub(crate) is_waiting_for_thaw: bool,
    pub(crate) reason: Option<&'static str>,
    pub(crate) settled_at: Option<Timestamp>,
    pub(crate) settles: bool,
    pub(crate) disputed: bool,
    pub(crate) media_buy_id: Option<MediaBuyId>,
    pub(crate) document: String,
    pub(crate) continuation: Option<Vec<u8>>,
    pub(crate) result: Option<Vec<u8>>,
    pub(crate) latest: Option<Vec<u8>>,
    pub(crate) entries: Option<String>,
    pub(crate) evidence: Option<Vec<u8>>,
    /// The names that it can newly be searched by.
    pub(crate) names: Option<String>,
    pub(crate) buys: Vec<BuyWrite>,
    /// When the seller is first asked about those buys.
    pub(crate) watch_at: Timestamp,
    /// Whether other tenants' buys at its endpoint are in the same books.
    pub(crate) is_shared: bool,
    /// For a new operation: its row, and a purchase's place under its natural key.
    pub(crate) new: Option<(Arc<NewRow>, Option<i32>)>,
    pub(crate) replay_keys: Vec<ReplayKey>,
    pub(crate) events: Vec<Event>,
    /// The moment in whose period its charges count.
    pub(crate) staged_at: Timestamp,
    pub(crate) charges: Vec<Charge>,
    pub(crate) reservations: Vec<Reservation>,
    /// A replacement for the frozen request.
    pub(crate) request: Option<Vec<u8>>,
    pub(crate) backoff_until: Option<Timestamp>,
}

/// What a decision takes for granted: no freeze, no backoff, and no other purchases under its key than these.
#[derive(Clone)]
pub(crate) struct Reliance {
    /// Whether it grants a permit, which a freeze must wait for.
    pub(crate) is_permit: bool,
    /// The natural key to check. A new operation's is checked by taking a place under it.
    pub(crate) held_key: Option<String>,
    /// The sum of those purchases' versions. Versions only rise, so any change or newcomer changes it.
    pub(crate) holder_versions: i64,
}

/// One line that a decision was made from, and what it does to that line.
#[derive(Clone)]
pub(crate) struct LineWrite {
    pub(crate) line: Uuid,
    pub(crate) version: i32,
    /// None leaves the line as it is.
    pub(crate) document: Option<String>,
    pub(crate) place: Option<i64>,
    /// Whether the operation blocks the line from now on, if that changes.
    pub(crate) blocks: Option<bool>,
}

/// Why a decision was not written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refused {
    /// The operation has moved, or the clock.
    Moved,
    /// Something around it is not as it was taken to be.
    Around,
    /// A limit does not hold what it was taken to.
    Limit,
    /// The id, the natural key or the idempotency key belongs to another operation.
    Taken,
    /// The nonce has been seen.
    Replayed,
    /// The delivery key is bound to another body.
    Rebound,
}

impl Store {
    /// Commits one decision, sharing a commit with concurrent writers. After an error it may or may not be committed.
    pub(crate) async fn write(&self, write: Write) -> Result<Option<Refused>, Error> {
        self.db.record_key(None).await?;
        self.writes.submit(write).await
    }

    /// The same, but as part of the host's transaction if there is one.
    pub(crate) async fn write_within(
        &self,
        within: Within<'_, '_>,
        write: Write,
    ) -> Result<Option<Refused>, Error> {
        if within.is_none() {
            return self.write(write).await;
        }
        self.db.record_key(within).await?;
        let writes = [write];
        let rows = self.db.query_within(within, &SQL, &Arguments::of(&writes).params()).await?;
        Ok(outcomes(&self.db, &writes, &rows[0]).remove(0))
    }
}

impl Write {
    fn was_settled(&self) -> bool {
        self.settled_at.is_some() && !self.settles
    }

    fn has_side_effect(&self) -> bool {
        self.request.is_some() || self.backoff_until.is_some()
    }

    /// Whether its history goes on the operation's row, and not in a row of its own.
    fn history_rides(&self) -> bool {
        let bytes = self.entries.as_ref().map_or(0, String::len) + self.evidence.as_ref().map_or(0, Vec::len);
        self.version < RIDING_COMMITS && bytes <= RIDING_BYTES && !self.was_settled()
    }
}

impl Job for Write {
    type Output = Option<Refused>;

    fn exclusive(&self) -> impl Iterator<Item = Uuid> {
        let lines = self.lines.iter().map(|line| line.line);
        let buys = self
            .buys
            .iter()
            .filter(|_| self.is_shared)
            .map(|buy| short_digest(&[buy.media_buy_id.as_bytes()]));
        std::iter::once(self.key.0)
            .chain(self.replay_keys.iter().map(|used| used.id))
            .chain(lines)
            .chain(buys)
    }

    fn bytes(&self) -> usize {
        let payloads = [&self.continuation, &self.result, &self.latest, &self.evidence, &self.request];
        let events = self.events.iter().map(|event| &event.body);
        payloads
            .into_iter()
            .flatten()
            .chain(events)
            .chain(self.new.iter().flat_map(|(new, _)| &new.request))
            .map(Vec::len)
            .sum()
    }

    async fn run(db: &Database, writes: &[Self]) -> Result<Vec<Option<Refused>>, Error> {
        let sent = Instant::now();
        let rows = db.query(&SQL, &Arguments::of(writes).params()).await?;
        let worked = rows[0].get::<_, Timestamp>("now").duration_since(rows[0].get("started"));
        db.distance.note(sent.elapsed().saturating_sub(worked.unsigned_abs()));
        crate::failpoint::lose_acknowledgement()?;
        db.metrics.committed(writes.len());
        Ok(outcomes(db, writes, &rows[0]))
    }
}

fn outcomes(db: &Database, writes: &[Write], row: &tokio_postgres::Row) -> Vec<Option<Refused>> {
    db.set_clock(row.get("now"));
    let (refused, reasons): (Vec<Uuid>, Vec<&str>) = (row.get("refused"), row.get("reasons"));
    let outcome = |write: &Write| {
        Some(match reasons[refused.iter().position(|key| *key == write.key.0)?] {
            "around" => Refused::Around,
            "limit" => Refused::Limit,
            "taken" => Refused::Taken,
            "replayed" => Refused::Replayed,
            "rebound" => Refused::Rebound,
            _ => Refused::Moved,
        })
    };
    writes.iter().map(outcome).collect()
}

/// The function's arguments. The fields of each row are those of its type in the migration.
struct Arguments<'a> {
    decided: [Option<Timestamp>; 2],
    lists: [Box<dyn ToSql + Send + Sync + 'a>; LISTS],
}

impl<'a> Arguments<'a> {
    fn of(writes: &'a [Write]) -> Self {
        // Every process locks in the same order, so that two batches do not deadlock.
        let mut all: Vec<_> = writes.iter().collect();
        all.sort_unstable_by_key(|write| write.key);
        let those = |wanted: fn(&Write) -> bool| all.iter().copied().filter(|w| wanted(w)).collect();
        let mut new: Vec<_> = all.iter().filter_map(|w| Some((*w, w.new.as_ref()?))).collect();
        new.sort_by_key(|(_, (new, _))| &new.folded_key);
        let mut lines: Vec<_> = all.iter().flat_map(|w| w.lines.iter().map(|line| (w.key.0, line))).collect();
        lines.sort_unstable_by_key(|(_, line)| line.line);
        let mut replay_keys: Vec<_> =
            all.iter().flat_map(|w| w.replay_keys.iter().map(|used| (w.key.0, used))).collect();
        replay_keys.sort_unstable_by_key(|(_, used)| used.id);
        let events = all.iter().flat_map(|w| w.events.iter().map(|event| (*w, event))).collect();

        let decision = |w: &Write, row: &mut Record<'_>| {
            let Binding { tenant, principal, seller, tool, .. } = &*w.binding;
            row.put(w.key.0).put(w.version + 1).put(w.decided_at);
            row.put(tenant).put(principal).put(seller).put(tool).put(w.binding.account_id());
            row.put(w.state).put(w.due_at).put(w.settled_at).put(w.disputed).put(w.media_buy_id.as_deref());
            row.put(w.is_stop).put(w.is_waiting_for_thaw).put(w.reason);
            row.put(&w.document).put(&w.continuation).put(&w.result).put(&w.latest);
            let rides = w.history_rides();
            row.put(w.entries.as_deref().filter(|_| rides).map(super::history::compress))
                .put(w.evidence.as_ref().filter(|_| rides));
        };
        let lists = [
            records(new, |(w, (new, key_place)), row| {
                let Binding { tenant, id, principal, seller, tool, natural_key, purchase_order_ref, .. } =
                    &*w.binding;
                row.put(w.key.0)
                    .put(w.decided_at)
                    .put(tenant)
                    .put(id.as_str())
                    .put(principal)
                    .put(seller)
                    .put(tool);
                row.put(w.binding.account_id()).put(natural_key.as_str()).put(purchase_order_ref);
                row.put(&new.folded_key).put(key_place);
                row.put(new.request_key_digest).put(&new.binding);
                row.put(&new.secrets).put(&new.request).put(&new.request_secrets);
            }),
            records(those(|w| w.new.is_none()), |w: &Write, row| {
                row.put(w.key.0).put(w.version).put(w.was_settled());
            }),
            records(those(|w| w.settled_at.is_none() && w.new.is_some()), decision),
            records(those(|w| w.settled_at.is_none() && w.new.is_none()), decision),
            records(those(|w| w.settles), decision),
            records(those(Write::was_settled), decision),
            records(all.iter().filter_map(|w| Some((*w, w.reliance.as_ref()?))).collect(), |(w, it), row| {
                row.put(w.key.0)
                    .put(&w.binding.tenant)
                    .put(&w.binding.seller)
                    .put(w.binding.account_digest());
                row.put(it.is_permit).put(&it.held_key).put(it.holder_versions);
            }),
            records(lines, |(key, it), row| {
                row.put(key).put(it.line).put(it.version).put(&it.document).put(it.place).put(it.blocks);
            }),
            records(replay_keys, |(key, used), row| {
                row.put(key).put(used.id).put(used.body).put(used.scope).put(used.expires_at);
            }),
            records(those(|w| w.entries.is_some() && !w.history_rides()), |w, row| {
                row.put(w.key.0).put(w.version + 1).put(w.decided_at).put(&w.entries).put(&w.evidence);
            }),
            records(those(Write::has_side_effect), |w, row| {
                row.put(w.key.0).put(&w.request).put(w.binding.account_digest());
                row.put(w.backoff_until);
            }),
            records(those(|w| w.names.is_some()), |w, row| {
                row.put(w.key.0).put(&w.binding.tenant).put(&w.names);
            }),
            records(events, |(w, event), row| {
                row.put(w.key.0).put(&event.tenant).put(&event.id).put(&event.kind);
                row.put(&event.subject).put(&event.body).put(&event.stream);
            }),
            super::media_buys::buy_records(&all),
            super::money::charge_records(&all),
            super::money::reservation_records(&all),
        ];
        let times = || writes.iter().map(|write| write.decided_at);
        Self { decided: [times().min(), times().max()], lists }
    }

    fn params(&self) -> Vec<Param<'_>> {
        let times = self.decided.iter().map(|time| param(time, Type::TIMESTAMPTZ));
        times.chain(self.lists.iter().map(|list| (&**list as _, Type::UNKNOWN))).collect()
    }
}
