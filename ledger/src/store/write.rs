//! Committing decisions, as the arguments of the `write` function.

use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use tokio_postgres::{
    GenericClient,
    types::{ToSql, Type},
};
use uuid::Uuid;

use super::{Database, Fence, Job, Param};
use crate::{Error, binding::Binding, machine::Policy};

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
    pub(crate) watch_at: Option<Timestamp>,
    pub(crate) watch_status: Option<String>,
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
    pub(crate) purchase_order_ref: Option<String>,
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
        let columns = Columns::of(&writes);
        let rows = db.query_on(client, columns.sql(), &columns.params()).await?;
        Ok(outcomes(db, &writes, &rows[0]).remove(0))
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
        let columns = Columns::of(writes);
        let rows = db.query(columns.sql(), &columns.params()).await?;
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

/// The function's array arguments, in its order.
struct Columns<'a>(Vec<(Box<dyn ToSql + Send + Sync + 'a>, Type)>);

impl<'a> Columns<'a> {
    const COUNT: usize = 49;

    fn of(writes: &'a [Write]) -> Self {
        let mut columns = Self(Vec::with_capacity(Self::COUNT));

        // Every process locks in the same order, so that two batches do not deadlock.
        let mut all: Vec<_> = writes.iter().collect();
        all.sort_unstable_by_key(|write| write.key);
        columns.add(&all, Type::UUID_ARRAY, |w| w.key);
        columns.add(&all, Type::INT4_ARRAY, |w| w.version);
        columns.add(&all, Type::TIMESTAMPTZ_ARRAY, |w| w.decided_at);
        columns.add(&all, Type::UUID_ARRAY, |w| w.sends.then(|| w.binding.account_digest()));
        columns.add(&all, Type::TEXT_ARRAY, |w| &w.binding.tenant);
        columns.add(&all, Type::TEXT_ARRAY, |w| &w.binding.seller);
        columns.add(&all, Type::TEXT_ARRAY, |w| &w.binding.tool);
        columns.add(&all, Type::TEXT_ARRAY, |w| w.state);
        columns.add(&all, Type::TIMESTAMPTZ_ARRAY, |w| w.due_at);
        columns.add(&all, Type::TIMESTAMPTZ_ARRAY, |w| w.settled_at);
        columns.add(&all, Type::BOOL_ARRAY, |w| w.settles);
        columns.add(&all, Type::BOOL_ARRAY, |w| w.disputed);
        columns.add(&all, Type::TEXT_ARRAY, |w| &w.media_buy_id);
        columns.add(&all, Type::TEXT_ARRAY, |w| &w.document);
        columns.add(&all, Type::BYTEA_ARRAY, |w| &w.continuation);
        columns.add(&all, Type::BYTEA_ARRAY, |w| &w.result);
        columns.add(&all, Type::BYTEA_ARRAY, |w| &w.latest);
        columns.add(&all, Type::TEXT_ARRAY, |w| &w.entries);
        columns.add(&all, Type::BYTEA_ARRAY, |w| &w.evidence);
        columns.add(&all, Type::TIMESTAMPTZ_ARRAY, |w| w.watch_at);
        columns.add(&all, Type::TEXT_ARRAY, |w| &w.watch_status);

        let mut new: Vec<_> = all.iter().filter_map(|w| Some((*w, w.new.as_deref()?))).collect();
        new.sort_by_key(|(w, _)| &w.binding.natural_key);
        columns.add(&new, Type::UUID_ARRAY, |(w, _)| w.key);
        columns.add(&new, Type::TEXT_ARRAY, |(w, _)| &w.binding.tenant);
        columns.add(&new, Type::TEXT_ARRAY, |(w, _)| &w.binding.id);
        columns.add(&new, Type::TEXT_ARRAY, |(w, _)| &w.binding.seller);
        columns.add(&new, Type::TEXT_ARRAY, |(w, _)| &w.binding.natural_key);
        columns.add(&new, Type::UUID_ARRAY, |(_, new)| new.follows);
        columns.add(&new, Type::UUID_ARRAY, |(_, new)| new.request_key_digest);
        columns.add(&new, Type::TEXT_ARRAY, |(_, new)| &new.purchase_order_ref);
        columns.add(&new, Type::TIMESTAMPTZ_ARRAY, |(w, _)| w.decided_at);
        columns.add(&new, Type::TEXT_ARRAY, |(_, new)| &new.binding);
        columns.add(&new, Type::BYTEA_ARRAY, |(_, new)| &new.secrets);
        columns.add(&new, Type::BYTEA_ARRAY, |(_, new)| &new.request);

        let mut fences: Vec<_> =
            all.iter().flat_map(|w| w.fences.iter().map(|fence| (w.key, fence))).collect();
        fences.sort_unstable_by_key(|(_, fence)| fence.id);
        columns.add(&fences, Type::UUID_ARRAY, |(key, _)| key);
        columns.add(&fences, Type::UUID_ARRAY, |(_, fence)| fence.id);
        columns.add(&fences, Type::UUID_ARRAY, |(_, fence)| fence.body);
        columns.add(&fences, Type::UUID_ARRAY, |(_, fence)| fence.scope);
        columns.add(&fences, Type::TIMESTAMPTZ_ARRAY, |(_, fence)| fence.expires_at);

        let events: Vec<_> = all.iter().flat_map(|w| w.events.iter().map(|event| (*w, event))).collect();
        columns.add(&events, Type::UUID_ARRAY, |(w, _)| w.key);
        columns.add(&events, Type::TEXT_ARRAY, |(w, _)| &w.binding.tenant);
        columns.add(&events, Type::TEXT_ARRAY, |(_, event)| &event.id);
        columns.add(&events, Type::TEXT_ARRAY, |(_, event)| &event.kind);
        columns.add(&events, Type::TEXT_ARRAY, |(w, _)| &w.binding.id);
        columns.add(&events, Type::BYTEA_ARRAY, |(_, event)| &event.body);

        all.retain(|w| w.request.is_some() || w.contested.is_some() || w.hold_account_until.is_some());
        columns.add(&all, Type::UUID_ARRAY, |w| w.key);
        columns.add(&all, Type::BYTEA_ARRAY, |w| &w.request);
        columns.add(&all, Type::BOOL_ARRAY, |w| w.contested);
        columns.add(&all, Type::UUID_ARRAY, |w| w.binding.account_digest());
        columns.add(&all, Type::TIMESTAMPTZ_ARRAY, |w| w.hold_account_until);
        columns
    }

    fn add<R: Copy, T: ToSql + Send + Sync + 'a>(&mut self, rows: &[R], kind: Type, cell: impl Fn(R) -> T) {
        self.0.push((Box::new(rows.iter().copied().map(cell).collect::<Vec<T>>()), kind));
    }

    fn sql(&self) -> &'static str {
        static SQL: LazyLock<String> = LazyLock::new(|| {
            let arguments: String = (1..=Columns::COUNT).map(|number| format!(",${number}")).collect();
            format!("select * from @.write('{}s'{arguments})", Policy::CLOCK_TOLERANCE.as_secs())
        });
        &SQL
    }

    fn params(&self) -> Vec<Param<'_>> {
        self.0.iter().map(|(column, kind)| (&**column as _, kind.clone())).collect()
    }
}
