//! The memory that documents may take in one process.
//!
//! A document takes room in one [`Budget`] while its bytes cross the network, and in [`PARSED`] while it is
//! worked on. Room in `PARSED` is never kept while a peer is waited for, so it always comes back soon.

mod pool;

use std::sync::LazyLock;

use bytes::Bytes;
use tokio::sync::Notify;

pub use self::pool::{Party, Pool, Share};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Documents that are parsed and being worked on, whichever way they came.
pub static PARSED: LazyLock<Budget> = LazyLock::new(|| Budget::new(64 * KIB, 4 * MIB, 24 * MIB, 192 * MIB));

/// Sellers' replies while they arrive.
pub(crate) static REPLIES: LazyLock<Budget> =
    LazyLock::new(|| Budget::new(32 * KIB, 512 * KIB, 16 * MIB, 32 * MIB));

static LARGE_DOCUMENT: Notify = Notify::const_new();

/// Waits until a large document asks for room, so that a host can have its allocator return freed memory sooner.
pub async fn large_document() {
    LARGE_DOCUMENT.notified().await;
}

/// How many times over a document's bytes exist at once: as read, canonical, sealed, and on their way to the database.
const COPIES: usize = 6;

/// What working on a document takes, from its length and its [`weight`](crate::json::weight).
pub fn cost(length: usize, weight: usize) -> usize {
    weight + COPIES * length
}

/// Room for documents of three sizes. Small ones take none: the caps on connections and calls bound them.
/// Modest and large ones each have a [`Pool`], so neither waits behind the other.
#[derive(Clone)]
pub struct Budget {
    small: usize,
    modest: usize,
    pools: [Pool; 2],
}

/// Room in a [`Budget`], given back when it is dropped.
#[derive(Default)]
pub struct Room {
    bytes: usize,
    share: Option<Share>,
}

impl Budget {
    /// Up to `small` bytes is free. Up to `modest` comes out of `for_modest`, and more out of `for_large`.
    pub fn new(small: usize, modest: usize, for_modest: usize, for_large: usize) -> Self {
        Self { small, modest, pools: [for_modest, for_large].map(Pool::new) }
    }

    /// Waits for room. A document larger than the whole budget waits until it is the only large one.
    pub async fn take(&self, party: Party, bytes: usize) -> Room {
        let share = match self.pool(party, bytes) {
            Some(pool) => Some(pool.take(party, bytes).await),
            None => None,
        };
        Room { bytes, share }
    }

    /// The same, if it can be had at once.
    pub fn try_take(&self, party: Party, bytes: usize) -> Option<Room> {
        let share = match self.pool(party, bytes) {
            Some(pool) => Some(pool.try_take(party, bytes)?),
            None => None,
        };
        Some(Room { bytes, share })
    }

    fn pool(&self, party: Party, bytes: usize) -> Option<&Pool> {
        let is_large = bytes > self.modest;
        if bytes >= MIB {
            LARGE_DOCUMENT.notify_one();
        }
        (is_large || (bytes > self.small && !party.is_urgent)).then(|| &self.pools[usize::from(is_large)])
    }

    /// Makes `room` enough for a document of which `arrived` bytes are here, and that has at most `most`.
    /// It grows by whole classes of size, so two readers never wait for each other's half.
    pub async fn cover(&self, party: Party, room: &mut Room, arrived: usize, most: usize) {
        if arrived > room.bytes {
            let class = [self.small, self.modest].into_iter().find(|class| arrived <= *class);
            *room = self.take(party, class.unwrap_or(most).min(most)).await;
        }
    }
}

impl Room {
    /// Whether it was too little to count.
    pub fn is_free(&self) -> bool {
        self.share.is_none()
    }

    /// The same bytes, which keep this room until the last clone or slice of them is dropped.
    pub fn keep_with(self, bytes: Bytes) -> Bytes {
        if self.is_free() { bytes } else { keeping(bytes, self) }
    }
}

/// The same bytes, which keep `kept` alive.
pub fn keeping(bytes: Bytes, kept: impl Send + 'static) -> Bytes {
    struct Both<T>(Bytes, T);
    impl<T> AsRef<[u8]> for Both<T> {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Both(bytes, kept))
}
