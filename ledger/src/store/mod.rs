//! PostgreSQL: the only thing that the ledger's processes share.

mod batch;
mod bell;
mod database;
mod fences;
mod holdbacks;
mod migrate;
mod read;
mod records;
mod write;

pub(crate) mod carried;
pub(crate) mod media_buys;
pub(crate) mod snapshot;
pub(crate) mod vault;

use std::sync::Arc;

pub use self::bell::Wake;
pub(crate) use self::{
    batch::{Batcher, Job},
    bell::{Bell, Ring},
    database::{Database, Param, param},
    fences::{Fence, FenceCounts, RefusedCallback},
    read::{Find, Read, Row},
    write::{Event, NewRow, Refused, Write},
};
use crate::Error;
pub(crate) use crate::rules::ids::short_digest;

pub(crate) struct Store {
    pub(crate) db: Arc<Database>,
    pub(crate) bell: Bell,
    pub(crate) fence_counts: FenceCounts,
    pub(crate) holdbacks: holdbacks::Holdbacks,
    reads: Batcher<Read>,
    writes: Batcher<Write>,
    pub(crate) refusals: Batcher<RefusedCallback>,
}

impl Store {
    pub(crate) fn new(db: Database) -> Self {
        let db = Arc::new(db);
        Self {
            bell: Bell::new(db.clone()),
            fence_counts: FenceCounts::default(),
            holdbacks: Default::default(),
            reads: Batcher::start(db.clone()),
            writes: Batcher::start(db.clone()),
            refusals: Batcher::start(db.clone()),
            db,
        }
    }

    /// Reads one operation, sharing a round trip with concurrent readers.
    pub(crate) async fn read(&self, read: Read) -> Result<Option<Row>, Error> {
        self.reads.submit(read).await
    }

    /// Commits one decision, sharing a commit with concurrent writers. After an error it may or may not be committed.
    pub(crate) async fn write(&self, write: Write) -> Result<Option<Refused>, Error> {
        self.writes.submit(write).await
    }
}
