//! Reading what lies around an operation, with the versions by which a commit checks that it still holds.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use tokio::sync::{Mutex, MutexGuard};
use tokio_postgres::{Row, types::Type};
use uuid::Uuid;

use super::{Database, Job, Store, Within, records::records, snapshot::parse};
use crate::{
    Error,
    rules::{
        binding::Binding,
        ids::{MediaBuyId, OperationId, OperationKey},
        line::Line,
        machine::{Around, Operation, State},
        natural_key::{Grip, Holder},
        snapshot::Snapshot,
    },
};

/// What was read around an operation. The default is what is assumed before anything has been.
#[derive(Clone, Default)]
pub(crate) struct Surroundings {
    pub(crate) around: Around,
    /// The key and version of each of `around.holders`.
    pub(crate) holders: Vec<(OperationKey, i32)>,
    /// The version of each of `around.lines`. It is 0 for a line that has no row yet.
    pub(crate) line_versions: Vec<i32>,
}

/// An operation whose surroundings are wanted.
pub(super) struct Center {
    binding: Arc<Binding>,
    held_key: Option<String>,
    place: Option<i64>,
    buys: Vec<String>,
    is_shared: bool,
}

impl Job for Center {
    type Output = Row;

    const COMMITS: bool = false;

    async fn run(db: &Database, centers: &[Self]) -> Result<Vec<Row>, Error> {
        read_around(db, None, centers).await
    }
}

async fn read_around(db: &Database, within: Within<'_, '_>, centers: &[Center]) -> Result<Vec<Row>, Error> {
    let centers = records(centers.iter().collect(), |center: &Center, row| {
        let binding = &center.binding;
        row.put(binding.id.as_str()).put(&binding.tenant).put(&binding.seller).put(binding.account_digest());
        row.put(&center.held_key).put(binding.lines()).put(center.place).put(&center.buys);
        row.put(center.is_shared.then_some(binding.endpoint));
    });
    db.query_within(within, "select * from @.around($1)", &[(&*centers as _, Type::UNKNOWN)]).await
}

#[derive(Deserialize)]
struct Found {
    holders: Vec<FoundHolder>,
    lines: Vec<FoundLine>,
    owned: Vec<(MediaBuyId, Option<OperationId>)>,
    is_frozen: bool,
    backoff_until: Option<Timestamp>,
}

#[derive(Deserialize)]
struct FoundHolder {
    key: OperationKey,
    id: OperationId,
    place: i32,
    version: i32,
    document: String,
    is_canceled: bool,
}

#[derive(Deserialize)]
struct FoundLine {
    version: i32,
    document: String,
    ahead: Option<OperationId>,
}

impl FoundHolder {
    /// One that only a newer release can read holds its key.
    fn read(&self) -> Holder {
        let op = serde_json::from_str::<Operation>(&self.document).ok();
        let grip = op.as_ref().map_or(Grip::Undecided, Operation::grip);
        Holder {
            id: self.id.clone(),
            place: self.place,
            state: op.as_ref().map_or(State::NeedsReview, Operation::shown_state),
            media_buy_id: op.as_ref().and_then(Operation::media_buy_id).cloned(),
            grip: if grip == Grip::Bought && self.is_canceled { Grip::BoughtAndCanceled } else { grip },
            doubtfully_refused_at: op.as_ref().and_then(Operation::doubtfully_refused_at),
        }
    }
}

impl Store {
    /// Reads all that lies around an operation, with the owners of `buys`. `is_shared` says whether
    /// other tenants buy through its seller's entry.
    pub(crate) async fn surroundings(
        &self,
        within: Within<'_, '_>,
        snapshot: &Snapshot,
        buys: &[MediaBuyId],
        is_shared: bool,
    ) -> Result<Surroundings, Error> {
        let center = Center {
            binding: snapshot.binding.clone(),
            held_key: snapshot.held_key(),
            place: snapshot.op.place.map(|place| place.number),
            buys: buys.iter().map(ToString::to_string).collect(),
            is_shared,
        };
        let row = match within {
            Some(_) => read_around(&self.db, within, &[center]).await?.remove(0),
            None => self.centers.submit(center).await?,
        };
        let found: Found = parse(row.get::<_, &str>(0).as_bytes())?;
        let line =
            |found: &FoundLine| Ok(Line { ahead: found.ahead.clone(), ..parse(found.document.as_bytes())? });
        Ok(Surroundings {
            holders: found.holders.iter().map(|holder| (holder.key, holder.version)).collect(),
            line_versions: found.lines.iter().map(|line| line.version).collect(),
            around: Around {
                holders: found.holders.iter().map(FoundHolder::read).collect(),
                lines: found.lines.iter().map(line).collect::<Result<_, Error>>()?,
                owned: found.owned,
                is_frozen: found.is_frozen,
                backoff_until: found.backoff_until,
            },
        })
    }
}

/// Lets this process's writers to one line take turns, so that they do not keep refusing one another's commits.
pub(crate) struct LineTurns(Box<[Mutex<()>]>);

impl Default for LineTurns {
    fn default() -> Self {
        Self((0..4096).map(|_| Mutex::default()).collect())
    }
}

impl LineTurns {
    pub(crate) async fn take(&self, line: Uuid) -> MutexGuard<'_, ()> {
        self.0[line.as_u128() as usize % self.0.len()].lock().await
    }
}
