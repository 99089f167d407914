//! Reading operations whose request or result is large, a few at a time and within the memory budgets.

use std::sync::LazyLock;

use adcp_ledger_protocol::{
    budget::{self, Budget, PARSED, Party, Pool, Room},
    json,
};

use super::{Find, Store};
use crate::{Error, rules::snapshot::Snapshot};

/// Up to this size a request needs no room: the caps on connections and calls bound it.
const SMALL_REQUEST_BYTES: usize = 64 << 10;

/// Requests on their way to sellers. Each is held twice, frozen and inside its call.
static SENDING: LazyLock<Budget> =
    LazyLock::new(|| Budget::new(2 * SMALL_REQUEST_BYTES, 1 << 20, 16 << 20, 64 << 20));

/// Stored requests that are read again, to be compared, priced or answered. Whoever needs one may have a caller's
/// or a seller's document in hand, so they do not share those documents' budget.
static CONSULTED: LazyLock<Budget> = LazyLock::new(|| Budget::new(64 << 10, 4 << 20, 8 << 20, 64 << 20));

/// An operation's size is known only once it has been read, so those that wait for room with it in hand take
/// turns: one for each of three tenants.
const TURNS: usize = 3;
static TURNS_TO_SEND: LazyLock<Pool> = LazyLock::new(|| Pool::new(TURNS));
static TURNS_TO_SHOW: LazyLock<Pool> = LazyLock::new(|| Pool::new(TURNS));
static TURNS_TO_CONSULT: LazyLock<Pool> = LazyLock::new(|| Pool::new(TURNS));

fn cost_of_parsing(text: &[u8]) -> usize {
    budget::cost(text.len(), json::weight(text))
}

impl Store {
    /// Reads an operation with its request, which keeps the room for sending it. Never wait for a slot with it.
    pub(crate) async fn load_to_send(&self, find: Find, tenant: &str) -> Result<Snapshot, Error> {
        let cost = |snapshot: &Snapshot| 2 * snapshot.request.as_ref().map_or(0, |request| request.len());
        let (mut snapshot, room) =
            self.load_with_room(find, tenant, (&TURNS_TO_SEND, &SENDING), cost).await?;
        snapshot.request = snapshot.request.map(|request| room.keep_with(request));
        Ok(snapshot)
    }

    /// Reads an operation with its request, and room to parse and show that and its result.
    pub(crate) async fn load_to_show(&self, find: Find, tenant: &str) -> Result<(Snapshot, Room), Error> {
        let cost = |snapshot: &Snapshot| snapshot.documents().map(cost_of_parsing).sum();
        self.load_with_room(find, tenant, (&TURNS_TO_SHOW, &PARSED), cost).await
    }

    /// Reads an operation with its request, which keeps the room for parsing it. Never wait for a seller with it.
    pub(crate) async fn load_to_consult(&self, find: Find, tenant: &str) -> Result<Snapshot, Error> {
        let cost = |snapshot: &Snapshot| snapshot.request.as_deref().map_or(0, cost_of_parsing);
        let (mut snapshot, room) =
            self.load_with_room(find, tenant, (&TURNS_TO_CONSULT, &CONSULTED), cost).await?;
        snapshot.request = snapshot.request.map(|request| room.keep_with(request));
        Ok(snapshot)
    }

    /// Adds its request in that way to an operation that was read without it.
    pub(crate) async fn consult_request(&self, snapshot: &mut Snapshot) -> Result<(), Error> {
        if snapshot.request.is_none() {
            snapshot.request =
                self.load_to_consult(Find::Key(snapshot.key), &snapshot.binding.tenant).await?.request;
        }
        Ok(())
    }

    async fn load_with_room(
        &self,
        find: Find,
        tenant: &str,
        (turns, budget): (&Pool, &Budget),
        cost: impl Fn(&Snapshot) -> usize,
    ) -> Result<(Snapshot, Room), Error> {
        let party = Party::named(tenant);
        if let Some(snapshot) = self.load_unless_large(find.clone()).await? {
            let cost = cost(&snapshot);
            if snapshot.documents().all(|document| document.len() <= SMALL_REQUEST_BYTES) {
                return Ok((snapshot, budget.take(party, cost).await));
            }
            if let Some(room) = budget.try_take(party, cost) {
                return Ok((snapshot, room));
            }
        }
        let _turn = turns.take(party, 1).await;
        let snapshot = self.load(find, true).await?;
        let room = budget.take(party, cost(&snapshot)).await;
        Ok((snapshot, room))
    }
}

impl Snapshot {
    pub(crate) fn has_large_request(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.len() > SMALL_REQUEST_BYTES)
    }

    /// Room to parse a large request that was read to be sent.
    pub(crate) async fn room_to_consult(&self) -> Room {
        let large = self.request.as_deref().filter(|_| self.has_large_request());
        CONSULTED.take(Party::named(&self.binding.tenant), large.map_or(0, cost_of_parsing)).await
    }

    /// A large request is not kept during a wait. It is read again when it is needed.
    pub(crate) fn forget_large_request(&mut self) {
        if self.has_large_request() {
            self.request = None;
        }
    }

    fn documents(&self) -> impl Iterator<Item = &[u8]> {
        let payloads = self.result.iter().chain(&self.latest).map(|payload| payload.get().as_bytes());
        self.request.as_deref().into_iter().chain(payloads)
    }
}
