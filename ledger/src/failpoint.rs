//! Places where a test can end the process, or lose a commit's acknowledgement.
//!
//! They are compiled only with the `failpoints` feature and debug assertions together, which is how
//! `cargo test` builds. `ADCP_LEDGER_FAILPOINT=after-send:2` trips the second hit of `after-send`.
//! While it is set, every hit is reported on standard error.

use std::sync::{
    LazyLock,
    atomic::{AtomicUsize, Ordering},
};

const COMPILED: bool = cfg!(all(feature = "failpoints", debug_assertions));

/// Ends the process here, with no cleanup, if a test has asked for that.
#[inline(always)]
pub fn crash(point: &str) {
    if COMPILED && trips(point) {
        std::process::abort();
    }
}

/// Fails as if the connection had broken just after a commit, if a test has asked for that.
#[inline(always)]
pub(crate) fn lose_acknowledgement() -> Result<(), crate::Error> {
    match COMPILED && trips("commit-acknowledgement-lost") {
        true => Err(crate::Error::Unavailable("the connection broke at a fail point".into())),
        false => Ok(()),
    }
}

fn trips(point: &str) -> bool {
    static ARMED: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("ADCP_LEDGER_FAILPOINT").ok());
    static HITS: AtomicUsize = AtomicUsize::new(0);
    let Some((armed, nth)) = ARMED.as_deref().and_then(|armed| armed.split_once(':')) else { return false };
    let trips = armed == point && nth.parse() == Ok(HITS.fetch_add(1, Ordering::Relaxed) + 1);
    eprintln!("fail point {}: {point}", if trips { "tripped" } else { "passed" });
    trips
}
