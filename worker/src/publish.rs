//! Publishing. Each tenant with due events gets a lane of its own, and a lane keeps many batches in
//! flight, so neither a dead sink nor a stalled event holds up anything else.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use adcp_ledger_core::{Error, Event, Ledger, Tenants, failpoint, pacing::Pacing};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{Batch, Sink, SinkError, trouble::Trouble};

const BATCH: usize = 512;
/// What a lane may have at its sink before it stops claiming.
const MAX_EVENTS_IN_FLIGHT: usize = 2048;
const MAX_BYTES_IN_FLIGHT: usize = 8 << 20;
/// The wait between claims grows with what the last one found, so a lone event is prompt and a flood is batched.
const PACE_PER_EVENT: Duration = Duration::from_millis(2);
const LONGEST_PACE: Duration = Duration::from_millis(25);
/// A sink that is down is offered its backlog at a few hundred events a second.
const PACE_PER_REFUSAL: Duration = Duration::from_millis(2);
/// How often a slow batch has its accepted events acknowledged.
const TICK: Duration = Duration::from_millis(250);
/// A sink that accepts nothing of a batch for this long is taken to have refused the rest.
const SINK_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a batch may go on after shutdown before the rest of it is given back.
const GRACE: Duration = Duration::from_secs(5);

pub(crate) async fn run(
    ledger: &Ledger,
    sinks: &[(Tenants, Arc<dyn Sink>)],
    max_attempts: u32,
    shutdown: &CancellationToken,
) {
    if sinks.is_empty() {
        return;
    }
    let (mut lanes, mut busy, mut sinkless) =
        (JoinSet::new(), HashMap::<_, String>::new(), HashSet::<String>::new());
    let (mut wake, mut trouble) = (ledger.wake_for_events(), Trouble::default());
    let mut pacing = Pacing::new(crate::LONGEST_REST);
    while !shutdown.is_cancelled() {
        while let Some(ended) = lanes.try_join_next_with_id() {
            busy.remove(&ended.map_or_else(|panic| panic.id(), |(id, ())| id));
        }
        let skipped: Vec<_> = busy.values().chain(&sinkless).map(String::as_str).collect();
        let started = Instant::now();
        let due = shutdown.run_until_cancelled(ledger.tenants_with_events(&skipped)).await;
        if matches!(due, Some(Ok(_))) {
            pacing.note(started);
        }
        let due = trouble.or_default("look for events", due.unwrap_or(Ok(Vec::new())));
        let pace = if busy.is_empty() && !due.is_empty() { PACE_PER_EVENT } else { LONGEST_PACE };
        for tenant in due {
            let Some(sink) = Tenants::pick(sinks.iter().map(|(tenants, sink)| (tenants, sink)), &tenant)
            else {
                sinkless.insert(tenant);
                continue;
            };
            let (ledger, sink, shutdown) = (ledger.clone(), sink.clone(), shutdown.clone());
            let lane =
                Arc::new(Lane { ledger, tenant: tenant.as_str().into(), sink, max_attempts, shutdown });
            busy.insert(lanes.spawn(lane.run()).id(), tenant);
        }
        shutdown.run_until_cancelled(sleep(pace.max(pacing.left()))).await;
        // The bell for an event may have rung just before its tenant's lane ended, so an ending is a cue too.
        tokio::select! {
            () = wake.wait() => {}
            Some(ended) = lanes.join_next_with_id() => {
                busy.remove(&ended.map_or_else(|panic| panic.id(), |(id, ())| id));
            }
            () = shutdown.cancelled() => {}
        }
    }
    while lanes.join_next().await.is_some() {}
}

/// One tenant's way to its sink. It ends when nothing is due and nothing is in flight.
struct Lane {
    ledger: Ledger,
    tenant: Arc<str>,
    sink: Arc<dyn Sink>,
    max_attempts: u32,
    shutdown: CancellationToken,
}

impl Lane {
    async fn run(self: Arc<Self>) {
        let (mut queue, mut wake) = (self.ledger.event_queue(&self.tenant), self.ledger.wake_for_events());
        let (mut flights, mut loads) = (JoinSet::new(), HashMap::<_, (usize, usize)>::new());
        let (mut next_claim, mut landed, mut misses) = (Instant::now(), None, None);
        while !self.shutdown.is_cancelled() {
            while let Some(flight) = landed.take().or_else(|| flights.try_join_next_with_id()) {
                let (id, refused) = flight.unwrap_or_else(|panic: tokio::task::JoinError| (panic.id(), 0));
                loads.remove(&id);
                next_claim = next_claim.max(Instant::now() + PACE_PER_REFUSAL * refused);
            }
            let (events, bytes) = loads.values().fold((0, 0), |sum, load| (sum.0 + load.0, sum.1 + load.1));
            if events + BATCH > MAX_EVENTS_IN_FLIGHT || bytes >= MAX_BYTES_IN_FLIGHT {
                landed = flights.join_next_with_id().await;
                continue;
            }
            if self.shutdown.run_until_cancelled(sleep_until(next_claim)).await.is_none() {
                break;
            }
            match queue.claim(BATCH).await {
                Ok(claim) if !claim.events.is_empty() => {
                    misses = Some(0);
                    let load = (claim.events.len(), claim.events.iter().map(|event| event.body.len()).sum());
                    if load.0 < BATCH {
                        next_claim = Instant::now() + LONGEST_PACE.min(PACE_PER_EVENT * load.0 as u32);
                    }
                    let batch = Batch::new(self.ledger.clone(), self.tenant.clone(), claim);
                    loads.insert(flights.spawn(self.clone().deliver(batch)).id(), load);
                }
                // Events that are due but locked must not be looked for in a tight loop.
                Ok(_) if misses.is_none() => return sleep(LONGEST_PACE).await,
                Ok(_) if flights.is_empty() => return,
                Ok(_) => {
                    // The bell rings for every tenant, so a lane that only waits for its sink heeds it less and less.
                    misses = misses.map(|misses: u32| (misses + 1).min(8));
                    next_claim = Instant::now() + LONGEST_PACE * misses.unwrap_or(1);
                    tokio::select! {
                        () = wake.wait() => {}
                        flight = flights.join_next_with_id() => landed = flight,
                    }
                }
                Err(error) => {
                    tracing::warn!(tenant = &*self.tenant, %error, "cannot claim events");
                    self.shutdown.run_until_cancelled(sleep(Duration::from_secs(1))).await;
                    if flights.is_empty() {
                        return;
                    }
                }
            }
        }
        while flights.join_next().await.is_some() {}
    }

    /// Returns how many events the sink refused.
    async fn deliver(self: Arc<Self>, batch: Batch) -> u32 {
        failpoint::crash("before-publish");
        let stopping = async {
            self.shutdown.cancelled().await;
            sleep(GRACE).await;
        };
        let done = CancellationToken::new();
        let publish = async {
            let _done = done.drop_guard_ref();
            tokio::select! {
                results = self.sink.publish(&batch) => Some(results),
                () = batch.stuck_for(SINK_TIMEOUT) => Some(Vec::new()),
                () = stopping => None,
            }
        };
        let (results, ()) = tokio::join!(publish, self.tend(&batch, &done));
        failpoint::crash("after-publish");
        self.conclude(&batch, results).await.unwrap_or_else(|error| {
            tracing::warn!(tenant = batch.tenant(), %error, "events will be published again when their lease lapses");
            0
        })
    }

    /// Renews a batch's lease, and acknowledges what its sink has accepted so far.
    async fn tend(&self, batch: &Batch, done: &CancellationToken) {
        let (ledger, tenant, lease) = (&self.ledger, batch.tenant(), batch.lease());
        let (renew_every, mut renewed, mut acknowledged) = (ledger.lease() / 4, Instant::now(), 0);
        let mut done = pin!(done.cancelled());
        while timeout(TICK.min(renew_every), &mut done).await.is_err() {
            let accepted = batch.accepted_from(acknowledged);
            if !accepted.is_empty() && ledger.ack_some_events(tenant, lease, &accepted).await.is_ok() {
                acknowledged += accepted.len();
            }
            if renewed.elapsed() >= renew_every && ledger.renew_events(tenant, lease).await.is_ok() {
                renewed = Instant::now();
            }
        }
    }

    async fn conclude(
        &self,
        batch: &Batch,
        results: Option<Vec<Result<(), SinkError>>>,
    ) -> Result<u32, Error> {
        let (ledger, tenant, lease) = (&self.ledger, batch.tenant(), batch.lease());
        let Some(results) = results else {
            ledger.ack_some_events(tenant, lease, &batch.accepted_from(0)).await?;
            return ledger.release_events(tenant, lease).await.map(|_| 0);
        };
        let refusal = |(index, event): (usize, &Event)| match results.get(index) {
            Some(result) => Some((event.seq, result.as_ref().err()?.to_string())),
            None => Some((event.seq, "the sink gave no answer".into())),
        };
        let mut refusals: Vec<_> = batch.events().iter().enumerate().filter_map(refusal).collect();
        if let Some((_, error)) = refusals.first() {
            tracing::warn!(tenant, events = refusals.len(), error, "the sink refused events");
            let accepted = batch.accepted_from(0);
            refusals.retain(|(seq, _)| !accepted.contains(seq));
            ledger.refuse_events(tenant, lease, &refusals, self.max_attempts).await?;
        }
        // The refused have left the lease, so what is still under it was accepted.
        if refusals.len() < batch.events().len() {
            ledger.ack_events(tenant, lease).await?;
        }
        Ok(refusals.len() as u32)
    }
}
