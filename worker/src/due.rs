//! Due operations: sends that a caller left, resends, resumes, polls and readbacks.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use adcp_ledger_core::{Due, Ledger, pacing::Pacing};
use tokio::{sync::Notify, time::Instant};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// The most operations in hand for one seller. However many sellers are stuck, the rest keep their share.
const SHARE: usize = 64;
/// The most operations taken in one claim.
const CLAIM: usize = 256;
/// The least time between claims, which lets a busy worker take many at once.
const PACE: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Hand {
    held: Mutex<HashSet<Due>>,
    freed: Notify,
}

/// One operation's place in the hand.
struct Place(Arc<Hand>, Due);

impl Hand {
    fn lock(&self) -> MutexGuard<'_, HashSet<Due>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn counts(&self) -> HashMap<(String, String), usize> {
        let mut counts = HashMap::new();
        for due in self.lock().iter() {
            *counts.entry((due.tenant.clone(), due.seller.clone())).or_default() += 1;
        }
        counts
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
        self.0.freed.notify_one();
    }
}

pub(crate) async fn run(ledger: &Ledger, shutdown: &CancellationToken) {
    let (hand, tasks, mut wake) =
        (Arc::new(Hand::default()), TaskTracker::new(), ledger.work().wake_for_work());
    let (mut is_down, mut pacing) = (false, Pacing::new(crate::LONGEST_REST));
    while !shutdown.is_cancelled() {
        let counts = hand.counts();
        let in_hand: Vec<_> =
            counts.iter().map(|((tenant, seller), n)| (tenant.as_str(), seller.as_str(), *n)).collect();
        let started = Instant::now();
        let claimed = match ledger.work().claim_due(CLAIM, SHARE, &in_hand).await {
            Ok(claimed) => claimed,
            Err(error) => {
                if !std::mem::replace(&mut is_down, true) {
                    tracing::warn!(%error, "cannot claim work; trying on");
                }
                shutdown.run_until_cancelled(tokio::time::sleep(Duration::from_millis(500))).await;
                continue;
            }
        };
        is_down = false;
        pacing.note(started);
        let is_full = claimed.len() == CLAIM;
        // Only a seller that has filled its share can have more waiting. Otherwise a freed place is no news.
        let mut shares = counts.clone();
        claimed
            .iter()
            .for_each(|due| *shares.entry((due.tenant.clone(), due.seller.clone())).or_default() += 1);
        let has_backlog = shares.values().any(|taken| *taken >= SHARE);
        for due in claimed {
            // An operation can fall due again while a slow call for it is under way, and its timers must still fire.
            let place = hand.lock().insert(due.clone()).then(|| Place(hand.clone(), due.clone()));
            let ledger = ledger.clone();
            tasks.spawn(async move {
                let outcome = match place {
                    Some(place) => ledger.work().advance(&due, place).await,
                    None => ledger.work().postpone(&due).await,
                };
                if let Err(error) = outcome {
                    tracing::debug!(tenant = due.tenant, seller = due.seller, %error, "left for the next claim");
                }
            });
        }
        if !is_full && !has_backlog {
            shutdown.run_until_cancelled(tokio::time::sleep(pacing.left())).await;
        }
        if !is_full {
            tokio::select! {
                () = wake.wait() => {}
                () = hand.freed.notified(), if has_backlog => {}
                () = shutdown.cancelled() => {}
            }
        }
        tokio::time::sleep_until(started + PACE).await;
    }
    tasks.close();
    tasks.wait().await;
}
