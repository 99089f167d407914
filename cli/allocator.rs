//! The allocator, and when it gives memory back.

use std::time::Duration;

use adcp_ledger_protocol::budget::large_document;
use mimalloc::{MiMalloc, option_get, option_set, sys::mi_option_purge_delay};

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

/// How long after the last large document the allocator goes back to its own habits.
const QUIET: Duration = Duration::from_secs(30);

/// The allocator keeps freed memory for a while, which is faster. Large documents that follow one another would
/// then add up, so for as long as they come it gives memory back at once.
pub async fn keep_lean() {
    let usual = option_get(mi_option_purge_delay);
    loop {
        large_document().await;
        option_set(mi_option_purge_delay, 0);
        while tokio::time::timeout(QUIET, large_document()).await.is_ok() {}
        option_set(mi_option_purge_delay, usual);
    }
}
