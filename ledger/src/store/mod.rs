//! PostgreSQL: the only thing that the ledger's processes share. All SQL and all sealing are here, and nothing is decided.

pub(crate) mod around;
mod audit;
mod backoffs;
mod batch;
mod clock;
mod console;
mod database;
mod distance;
mod failure;
pub(crate) mod freezes;
mod migrate;
mod money;
mod notify;
mod queue;
mod read;
mod readiness;
mod records;
mod replay_keys;
mod seller_keys;
mod staging;
mod tenants;
mod vocabulary;
pub(crate) mod waiters;
mod write;

pub(crate) mod checks;
pub(crate) mod history;
pub(crate) mod large;
pub(crate) mod lists;
pub(crate) mod media_buys;
pub(crate) mod outages;
pub(crate) mod outbox;
pub(crate) mod reseal;
pub(crate) mod retention;
pub(crate) mod search;
pub(crate) mod snapshot;
pub(crate) mod streams;
pub(crate) mod upgrade;
pub(crate) mod vault;

use std::sync::{Arc, Mutex};

pub use self::notify::Wake;
pub(crate) use self::{
    batch::{Batcher, Job},
    database::{Database, Param, Within, param},
    money::{Reservation, Total},
    notify::{Notifier, Topic},
    outbox::Event,
    read::Find,
    replay_keys::{RefusedCallback, ReplayKey, ReplayKeyCounts},
    staging::NewRow,
    write::{LineWrite, Refused, Reliance, Write},
};
use self::{read::Read, vault::Vault};
use crate::pacing::Pacing;

pub(crate) struct Store {
    pub(crate) db: Arc<Database>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) notifier: Notifier,
    pub(crate) replay_key_counts: ReplayKeyCounts,
    pub(crate) backoffs: backoffs::Backoffs,
    pub(crate) waiters: waiters::Waiters,
    pub(crate) line_turns: around::LineTurns,
    claim_sweeps: Mutex<Pacing>,
    reads: Batcher<Read>,
    centers: Batcher<around::Center>,
    named_buys: Batcher<media_buys::NamedBuy>,
    writes: Batcher<Write>,
    pub(crate) refusals: Batcher<RefusedCallback>,
}

impl Store {
    pub(crate) fn new(db: Database, vault: Arc<Vault>) -> Self {
        let db = Arc::new(db);
        Self {
            vault,
            notifier: Notifier::new(db.clone()),
            replay_key_counts: ReplayKeyCounts::default(),
            backoffs: Default::default(),
            waiters: Default::default(),
            line_turns: Default::default(),
            claim_sweeps: Mutex::new(Pacing::of_sweeps()),
            reads: Batcher::start(db.clone()),
            centers: Batcher::start(db.clone()),
            named_buys: Batcher::start(db.clone()),
            writes: Batcher::start(db.clone()),
            refusals: Batcher::start(db.clone()),
            db,
        }
    }
}
