//! Retention: every chore in bounded steps, until it has nothing left.

use std::time::Duration;

use adcp_ledger_core::{Chore, Ledger, pacing::Pacing};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::trouble::Trouble;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_BETWEEN_WALKS: Duration = Duration::from_secs(600);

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
        let (mut began, mut walks) = (Instant::now(), Pacing::new(LONGEST_BETWEEN_WALKS));
        loop {
            // One step of each in turn, so that one chore's backlog starves no other.
            for (chore, trouble, has_more) in chores.iter_mut().filter(|(.., has_more)| *has_more) {
                let started = Instant::now();
                *has_more =
                    trouble.or_default(&format!("prune {chore:?}"), ledger.admin().prune(*chore).await);
                if *chore == Chore::Queues {
                    walks.note(started);
                }
                // A backlog takes at most half of one connection's time.
                if *has_more {
                    sleep(started.elapsed()).await;
                }
            }
            let left = retention.interval.max(SHORTEST_INTERVAL).saturating_sub(began.elapsed());
            if left.is_zero() || chores.iter().all(|(.., has_more)| !has_more) {
                sleep(left).await;
                for (chore, _, has_more) in &mut chores {
                    *has_more = *chore != Chore::Queues || walks.left().is_zero();
                }
                began = Instant::now();
            }
        }
    };
    shutdown.run_until_cancelled(rounds).await;
}
