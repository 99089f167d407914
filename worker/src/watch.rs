//! Delivery watches. They are background work, so a process does them at a capped rate, taking sellers in turn.

use std::{collections::HashSet, time::Duration};

use adcp_ledger_core::{Error, Ledger, WatchBatch};
use futures_util::{StreamExt, stream, stream::FuturesUnordered};
use tokio::{
    sync::Mutex,
    time::{Instant, MissedTickBehavior, interval, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::trouble::Trouble;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// The pause that a batch earns: two full batches a second, or nearly ten of one watch.
const PER_BATCH: Duration = Duration::from_millis(100);
const PER_WATCH: Duration = Duration::from_millis(4);
const MAX_SELLERS: usize = 64;
const BATCHES_PER_SELLER: usize = 4;
/// A seller starts no batch after this long, and queues again behind those that have waited longer.
const TURN: Duration = Duration::from_secs(5);

/// A round that is cut short changes nothing, and its watches are due again when their lease lapses.
pub(crate) async fn run(ledger: &Ledger, shutdown: &CancellationToken) {
    // Tokio's mutex is first come, first served, which is what shares the rate among sellers.
    let next_start = &Mutex::new(Instant::now());
    let looks =
        stream::unfold((interval(LOOK_EVERY), Trouble::default()), |(mut ticks, mut trouble)| async {
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks.tick().await;
            Some((
                trouble.or_default("look for due watches", ledger.work().sellers_with_watches().await),
                (ticks, trouble),
            ))
        });
    let mut looks = std::pin::pin!(looks);
    let (mut in_hand, mut turns, mut trouble) = (HashSet::new(), FuturesUnordered::new(), Trouble::default());
    loop {
        tokio::select! {
            Some(sellers) = looks.next() => for seller in sellers {
                if in_hand.len() < MAX_SELLERS && in_hand.insert(seller.clone()) {
                    turns.push(async move { (take_turn(ledger, &seller, next_start).await, seller) });
                }
            },
            Some((outcome, seller)) = turns.next() => {
                in_hand.remove(&seller);
                trouble.or_default("check media buys", outcome);
            }
            () = shutdown.cancelled() => return,
        }
    }
}

async fn take_turn(
    ledger: &Ledger,
    (tenant, seller): &(String, String),
    next_start: &Mutex<Instant>,
) -> Result<(), Error> {
    let (batches, started) = (ledger.work().due_watches(tenant, seller).await?, Instant::now());
    let check = |batch: WatchBatch| async move {
        let mut gate = next_start.lock().await;
        sleep_until(*gate).await;
        *gate = Instant::now() + PER_BATCH + PER_WATCH * batch.size() as u32;
        drop(gate);
        ledger.work().check_watches(&batch).await
    };
    let (mut batches, mut checks) = (batches.into_iter(), FuturesUnordered::new());
    loop {
        if started.elapsed() < TURN {
            checks.extend(batches.by_ref().take(BATCHES_PER_SELLER - checks.len()).map(check));
        }
        match checks.next().await {
            Some(outcome) => outcome?,
            None => return Ok(()),
        }
    }
}
