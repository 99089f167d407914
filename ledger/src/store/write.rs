//! Committing decisions, as the arguments of the `write` function.

use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use tokio_postgres::{
    GenericClient,
    types::{ToSql, Type},
};
use uuid::Uuid;

use super::{
    Database, Fence, Job, Param, param,
    records::{Record, records},
};
use crate::{Error, rules::binding::Binding, rules::machine::Policy, rules::media_buy::BuyWrite};

static SQL: LazyLock<String> = LazyLock::new(|| {
    let tolerance = Policy::CLOCK_TOLERANCE.as_secs();
    format!("select * from @.write('{tolerance}s', $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)")
});

/// One decision, ready for the database. Payloads are sealed already.
#[derive(Clone)]
pub(crate) struct Write {
    pub(crate) key: Uuid,
    pub(crate) binding: Arc<Binding>,
    /// The version that the decision was made against; 0 for a new operation.
    pub(crate) version: i32,
    pub(crate) decided_at: Timestamp,
    /// Whether it grants a permit, which a held-back account forbids.
    pub(crate) sends: bool,
    pub(crate) state: &'static str,
    pub(crate) due_at: Option<Timestamp>,
    pub(crate) settled_at: Option<Timestamp>,
    pub(crate) settles: bool,
    pub(crate) disputed: bool,
    pub(crate) media_buy_id: Option<String>,
    pub(crate) document: String,
    pub(crate) continuation: Option<Vec<u8>>,
    pub(crate) result: Option<Vec<u8>>,
    pub(crate) latest: Option<Vec<u8>>,
    pub(crate) entries: Option<String>,
    pub(crate) evidence: Option<Vec<u8>>,
    pub(crate) buys: Vec<BuyWrite>,
    /// When the seller is first asked about those buys.
    pub(crate) watch_at: Timestamp,
    pub(crate) new: Option<Arc<NewRow>>,
    pub(crate) fences: Vec<Fence>,
    pub(crate) events: Vec<Event>,
    /// A replacement for the frozen request.
    pub(crate) request: Option<Vec<u8>>,
    /// Gives up the natural key, and says whether a dispute blocks it all the same.
    pub(crate) contested: Option<bool>,
    pub(crate) hold_account_until: Option<Timestamp>,
}

/// What is written once, at staging.
pub(crate) struct NewRow {
    pub(crate) follows: Option<Uuid>,
    pub(crate) request_key_digest: Uuid,
    pub(crate) binding: String,
    pub(crate) secrets: Vec<u8>,
    pub(crate) request: Vec<u8>,
}

/// An outbox row.
#[derive(Clone)]
pub(crate) struct Event {
    pub(crate) id: String,
    pub(crate) kind: String,
    pub(crate) body: Vec<u8>,
}

/// Why a decision was not written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refused {
    /// What it was decided from has changed.
    Moved,
    /// The id, the natural key or the idempotency key belongs to another operation.
    Taken,
    /// The nonce has been seen.
    Replayed,
    /// The delivery key is bound to another body.
    Rebound,
}

impl Write {
    /// Writes inside the host's transaction.
    pub(crate) async fn run_on(
        self,
        db: &Database,
        client: &(impl GenericClient + Sync),
    ) -> Result<Option<Refused>, Error> {
        let writes = [self];
        let rows = db.query_on(client, &SQL, &Arguments::of(&writes).params()).await?;
        Ok(outcomes(db, &writes, &rows[0]).remove(0))
    }

    fn has_side_effect(&self) -> bool {
        let was_settled = self.settled_at.is_some() && !self.settles;
        was_settled || self.request.is_some() || self.contested.is_some() || self.hold_account_until.is_some()
    }
}

impl Job for Write {
    type Output = Option<Refused>;

    fn exclusive(&self) -> impl Iterator<Item = Uuid> {
        std::iter::once(self.key).chain(self.fences.iter().map(|fence| fence.id))
    }

    fn bytes(&self) -> usize {
        let payloads = [&self.continuation, &self.result, &self.latest, &self.evidence, &self.request];
        let events = self.events.iter().map(|event| &event.body);
        payloads
            .into_iter()
            .flatten()
            .chain(events)
            .chain(self.new.iter().map(|new| &new.request))
            .map(Vec::len)
            .sum()
    }

    async fn run(db: &Database, writes: &[Self]) -> Result<Vec<Option<Refused>>, Error> {
        let rows = db.query(&SQL, &Arguments::of(writes).params()).await?;
        crate::failpoint::lose_acknowledgement()?;
        db.metrics.committed(writes.len());
        Ok(outcomes(db, writes, &rows[0]))
    }
}

fn outcomes(db: &Database, writes: &[Write], row: &tokio_postgres::Row) -> Vec<Option<Refused>> {
    db.set_clock(row.get("now"));
    let (refused, reasons): (Vec<Uuid>, Vec<&str>) = (row.get("refused"), row.get("reasons"));
    let outcome = |write: &Write| {
        Some(match reasons[refused.iter().position(|key| *key == write.key)?] {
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
    lists: [Box<dyn ToSql + Send + Sync + 'a>; 10],
}

impl<'a> Arguments<'a> {
    fn of(writes: &'a [Write]) -> Self {
        // Every process locks in the same order, so that two batches do not deadlock.
        let mut all: Vec<_> = writes.iter().collect();
        all.sort_unstable_by_key(|write| write.key);
        let those = |wanted: fn(&Write) -> bool| all.iter().copied().filter(|w| wanted(w)).collect();
        let mut new: Vec<_> = all.iter().filter_map(|w| Some((*w, w.new.as_deref()?))).collect();
        new.sort_by_key(|(w, _)| &w.binding.natural_key);
        let mut fences: Vec<_> =
            all.iter().flat_map(|w| w.fences.iter().map(|fence| (w.key, fence))).collect();
        fences.sort_unstable_by_key(|(_, fence)| fence.id);
        let events = all.iter().flat_map(|w| w.events.iter().map(|event| (*w, event))).collect();

        let decision = |w: &Write, row: &mut Record<'_>| {
            row.put(w.key).put(w.version).put(&w.binding.tenant).put(&w.binding.seller).put(&w.binding.tool);
            row.put(w.state).put(w.due_at).put(w.settled_at).put(w.disputed).put(&w.media_buy_id);
            row.put(&w.document).put(&w.continuation).put(&w.result).put(&w.latest).put(w.decided_at);
        };
        let lists = [
            records(new, |(w, new), row| {
                let Binding { tenant, id, seller, natural_key, purchase_order_ref, .. } = &*w.binding;
                row.put(w.key).put(tenant).put(id).put(seller).put(natural_key).put(new.follows);
                row.put(new.request_key_digest).put(purchase_order_ref).put(w.decided_at);
                row.put(&new.binding).put(&new.secrets).put(&new.request);
            }),
            records(those(|w| w.new.is_some()), decision),
            records(those(|w| w.new.is_none()), decision),
            records(those(|w| w.sends), |w, row| {
                row.put(w.key).put(w.binding.account_digest());
            }),
            records(fences, |(key, fence), row| {
                row.put(key).put(fence.id).put(fence.body).put(fence.scope).put(fence.expires_at);
            }),
            records(those(|w| w.entries.is_some()), |w, row| {
                row.put(w.key).put(w.version + 1).put(w.decided_at).put(&w.entries).put(&w.evidence);
            }),
            records(events, |(w, event), row| {
                row.put(w.key).put(&w.binding.tenant).put(&event.id).put(&event.kind);
                row.put(&w.binding.id).put(&event.body);
            }),
            records(those(|w| w.settles), |w, row| {
                row.put(w.key).put(&w.binding.tenant).put(&w.binding.seller).put(w.state);
            }),
            records(those(Write::has_side_effect), |w, row| {
                row.put(w.key).put(&w.request).put(w.contested).put(w.binding.account_digest());
                row.put(w.hold_account_until).put(w.settled_at.filter(|_| !w.settles));
            }),
            super::media_buys::buy_records(&all),
        ];
        let times = || writes.iter().map(|write| write.decided_at);
        Self { decided: [times().min(), times().max()], lists }
    }

    fn params(&self) -> Vec<Param<'_>> {
        let times = self.decided.iter().map(|time| param(time, Type::TIMESTAMPTZ));
        times.chain(self.lists.iter().map(|list| (&**list as _, Type::UNKNOWN))).collect()
    }
}
