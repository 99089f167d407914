//! Buys, and changes what it bought, through two replicas of each role while processes, connections and the database fail, and
//! then compares what callers were told, what the sellers booked and what the sinks received.
//!
//! `cargo test` runs the short form and `make chaos` the full one. `ADCP_CHAOS_SEED` fixes the orders
//! and the faults; where each fault lands among them is up to the scheduler.

#[allow(unused_imports, reason = "only the process harness is used here")]
#[path = "../e2e/support/mod.rs"]
mod support;

mod caller;
mod changes;
mod checker;
mod cluster;
mod plan;
mod report;
mod sinks;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::Semaphore,
    task::{JoinSet, LocalSet},
    time::sleep,
};

use crate::{
    caller::Caller,
    cluster::Cluster,
    plan::{Plan, Step},
};

/// The most callers without an acknowledgement. At this the run waits, so that faults cannot outrun the work.
const UNACKNOWLEDGED: usize = 128;

#[tokio::test(flavor = "multi_thread")]
async fn the_promises_hold_through_kills_freezes_cuts_crashes_and_a_failover() {
    LocalSet::new().run_until(run()).await;
}

async fn run() {
    let seed =
        std::env::var("ADCP_CHAOS_SEED").map_or(1, |text| text.parse().expect("ADCP_CHAOS_SEED is a number"));
    let form = match std::env::var("ADCP_CHAOS").as_deref() {
        Ok("full") => plan::FULL,
        Ok("short") | Err(_) => plan::SHORT,
        Ok(other) => panic!("ADCP_CHAOS is `short` or `full`, not {other:?}"),
    };
    let (Plan { steps, limit }, started) = (Plan::draw(seed, &form), Instant::now());
    println!("seed {seed}");
    let cluster = Arc::new(Cluster::start(limit).await);
    let (mut callers, mut faults, room) =
        (JoinSet::new(), JoinSet::new(), Arc::new(Semaphore::new(UNACKNOWLEDGED)));
    let mut told = Vec::new();
    for step in steps {
        match step {
            Step::Order(order) => {
                let place = tokio::time::timeout(support::PATIENCE, room.clone().acquire_owned()).await;
                let place = place.expect("the API has stopped acknowledging").unwrap();
                let caller = Caller::new(cluster.apis[order.tenant].clone(), order);
                told.push(caller.told());
                callers.spawn(caller.run(place));
            }
            Step::Fault(fault) => drop(faults.spawn_local(cluster.clone().inflict(fault))),
            Step::Wait(time) => sleep(time).await,
        }
        while let Some(ended) = faults.try_join_next().or_else(|| callers.try_join_next()) {
            ended.unwrap();
        }
    }
    faults.join_all().await;
    let calm = Instant::now();
    println!("faults over {:.0?}: {:?}", started.elapsed(), cluster.inflicted());

    // Whatever is still wrong once the ledger has had its time is a broken promise.
    let report = loop {
        let is_last = calm.elapsed() > form.recovery;
        if is_last || cluster.is_quiet().await {
            let report = checker::check(&cluster, &told).await;
            if is_last || report.is_final() {
                break report;
            }
        }
        sleep(Duration::from_secs(1)).await;
    };
    println!("checked {:.0?} after the last fault\n{report}", calm.elapsed());
    assert!(report.holds(), "a promise is broken; repeat with ADCP_CHAOS_SEED={seed}");
    cluster.assert_none_died().await;
    cluster.assert_doctor_is_content().await;
}
