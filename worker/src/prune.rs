//! Retention: every chore in bounded steps, until it has nothing left.

use std::time::Duration;

use adcp_ledger_core::{Chore, Ledger};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::trouble::Trouble;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// What is pruned beyond what the protocol lets go, and how often.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Retention {
    /// How long after settlement an operation keeps its payloads. By default for ever.
    pub operations: Option<Duration>,
    /// The time between rounds.
    pub interval: Duration,
}

impl Default for Retention {
    fn default() -> Self {
        Self { operations: None, interval: Duration::from_secs(10) }
    }
}

pub(crate) async fn run(ledger: &Ledger, retention: Retention, shutdown: &CancellationToken) {
    let chores = Chore::ROUTINE.into_iter().chain(retention.operations.map(Chore::Operations));
    let mut chores: Vec<_> = chores.map(|chore| (chore, Trouble::default(), true)).collect();
    let rounds = async {
        let mut began = Instant::now();
        loop {
            // One step of each in turn, so that one chore's backlog starves no other.
            for (chore, trouble, has_more) in chores.iter_mut().filter(|(.., has_more)| *has_more) {
                let started = Instant::now();
                *has_more = trouble.or_default(&format!("prune {chore:?}"), ledger.prune(*chore).await);
                // A backlog takes at most half of one connection's time.
                if *has_more {
                    sleep(started.elapsed()).await;
                }
            }
            let left = retention.interval.max(SHORTEST_INTERVAL).saturating_sub(began.elapsed());
            if left.is_zero() || chores.iter().all(|(.., has_more)| !has_more) {
                sleep(left).await;
                chores.iter_mut().for_each(|(.., has_more)| *has_more = true);
                began = Instant::now();
            }
        }
    };
    shutdown.run_until_cancelled(rounds).await;
}
