//! Reading what lies around an operation, with the versions by which a commit checks that it still holds.

use jiff::Timestamp;
use serde::Deserialize;
use tokio::sync::{Mutex, MutexGuard};
use tokio_postgres::types::Type;
use uuid::Uuid;

use super::{Store, Within, param, snapshot::parse};
use crate::{
    Error,
    rules::{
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
        let binding = &snapshot.binding;
        let (id, account, lines) = (binding.id.as_str(), binding.account_digest(), binding.lines());
        let (held_key, place) = (snapshot.held_key(), snapshot.op.place.map(|place| place.number));
        let buys: Vec<_> = buys.iter().map(MediaBuyId::as_str).collect();
        let shared_endpoint = is_shared.then_some(binding.endpoint);
        let params = [
            param(&id, Type::TEXT),
            param(&binding.tenant, Type::TEXT),
            param(&binding.seller, Type::TEXT),
            param(&account, Type::UUID),
            param(&held_key, Type::TEXT),
            param(&lines, Type::UUID_ARRAY),
            param(&place, Type::INT8),
            param(&buys, Type::TEXT_ARRAY),
            param(&shared_endpoint, Type::UUID),
        ];
        let sql = "select @.around($1, $2, $3, $4, $5, $6, $7, $8, $9)";
        let rows = self.db.query_within(within, sql, &params).await?;
        let found: Found = parse(rows[0].get::<_, &str>(0).as_bytes())?;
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
