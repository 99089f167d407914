//! One queue's way to its sink. A lane keeps many batches in flight, so a stalled event holds up no other.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use adcp_ledger_core::{Claim, Error, Event, Ledger, QueueName, failpoint};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{Batch, SinkError, Stream};

const BATCH: usize = 512;
/// What a lane may have at its sink before it stops claiming.
const MAX_EVENTS_IN_FLIGHT: usize = 2048;
const MAX_BYTES_IN_FLIGHT: usize = 8 << 20;
/// The wait between claims grows with what the last one found, so a lone event is prompt and a flood is batched.
pub(crate) const PACE_PER_EVENT: Duration = Duration::from_millis(2);
pub(crate) const LONGEST_PACE: Duration = Duration::from_millis(25);
/// A sink that is down is offered its backlog at a few hundred events a second.
const PACE_PER_REFUSAL: Duration = Duration::from_millis(2);
/// How often a slow batch has its accepted events acknowledged.
const TICK: Duration = Duration::from_millis(250);
/// A sink that accepts nothing of a batch for this long is taken to have refused the rest.
const SINK_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a batch may go on after shutdown before the rest of it is given back.
const GRACE: Duration = Duration::from_secs(5);

/// It ends when nothing is in flight and it has twice found nothing due.
pub(crate) struct Lane {
    pub(crate) ledger: Ledger,
    pub(crate) queue: QueueName,
    pub(crate) stream: Stream,
    pub(crate) max_attempts: u32,
    pub(crate) shutdown: CancellationToken,
}

impl Lane {
    pub(crate) async fn run(self: Arc<Self>) {
        let (mut queue, mut wake) =
            (self.ledger.events().queue(self.queue.clone()), self.ledger.events().wake());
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
                    loads.insert(flights.spawn(self.clone().deliver(claim)).id(), load);
                }
                // Events that are due but locked must not be looked for in a tight loop.
                Ok(_) if misses.is_none() => return sleep(LONGEST_PACE).await,
                // A new lane would begin by stepping over every event that has been acknowledged since the last vacuum.
                Ok(_) if flights.is_empty() && misses > Some(0) => return,
                Ok(_) => {
                    // Wake-ups come for every tenant, so a lane that only waits for its sink heeds them less and less.
                    misses = misses.map(|misses: u32| (misses + 1).min(8));
                    next_claim = Instant::now() + LONGEST_PACE * misses.unwrap_or(1);
                    tokio::select! {
                        () = wake.wait() => {}
                        Some(flight) = flights.join_next_with_id() => landed = Some(flight),
                        () = self.shutdown.cancelled() => {}
                    }
                }
                Err(error) => {
                    tracing::warn!(tenant = self.queue.tenant, stream = self.queue.stream, %error, "cannot claim events");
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
    async fn deliver(self: Arc<Self>, mut claim: Claim) -> u32 {
        // Those of a type that the stream does not take stay under the lease, and are acknowledged with it.
        let claimed = claim.events.len();
        claim.events.retain(|event| self.stream.subscription.takes(&event.kind));
        let batch = Batch::new(self.ledger.clone(), &self.queue.tenant, claim);
        failpoint::crash("before-publish");
        let stopping = async {
            self.shutdown.cancelled().await;
            sleep(GRACE).await;
        };
        let done = CancellationToken::new();
        let publish = async {
            let _done = done.drop_guard_ref();
            if batch.events().is_empty() {
                return Some(Vec::new());
            }
            tokio::select! {
                results = self.stream.sink.publish(&batch) => Some(results),
                () = batch.stuck_for(SINK_TIMEOUT) => Some(Vec::new()),
                () = stopping => None,
            }
        };
        let (results, ()) = tokio::join!(publish, self.tend(&batch, &done));
        failpoint::crash("after-publish");
        self.conclude(&batch, claimed, results).await.unwrap_or_else(|error| {
            tracing::warn!(tenant = batch.tenant(), %error, "events will be published again when their lease lapses");
            0
        })
    }

    /// Renews a batch's lease, and acknowledges what its sink has accepted so far.
    async fn tend(&self, batch: &Batch, done: &CancellationToken) {
        let (events, tenant, lease) = (self.ledger.events(), batch.tenant(), batch.lease());
        let (renew_every, mut renewed, mut acknowledged) = (self.ledger.lease() / 4, Instant::now(), 0);
        let mut done = pin!(done.cancelled());
        while timeout(TICK.min(renew_every), &mut done).await.is_err() {
            let accepted = batch.accepted_from(acknowledged);
            if !accepted.is_empty() && events.ack_some(tenant, lease, &accepted).await.is_ok() {
                acknowledged += accepted.len();
            }
            if renewed.elapsed() >= renew_every && events.renew(tenant, lease).await.is_ok() {
                renewed = Instant::now();
            }
        }
    }

    async fn conclude(
        &self,
        batch: &Batch,
        claimed: usize,
        results: Option<Vec<Result<(), SinkError>>>,
    ) -> Result<u32, Error> {
        let (events, tenant, lease) = (self.ledger.events(), batch.tenant(), batch.lease());
        let Some(results) = results else {
            events.ack_some(tenant, lease, &batch.accepted_from(0)).await?;
            return events.release(tenant, lease).await.map(|_| 0);
        };
        let accepted = batch.accepted_from(0);
        let mut results = results.into_iter();
        let refusal = |event: &Event| {
            let error =
                results.next().unwrap_or_else(|| Err(SinkError::new("the sink gave no answer"))).err()?;
            (!accepted.contains(&event.seq)).then_some((event.seq, error.why, error.retry))
        };
        let refusals: Vec<_> = batch.events().iter().filter_map(refusal).collect();
        let refused = refusals.len();
        if let Some((_, error, _)) = refusals.first() {
            tracing::warn!(
                tenant,
                stream = self.queue.stream,
                events = refused,
                error,
                "the sink refused events"
            );
            events.refuse(tenant, lease, refusals, self.max_attempts).await?;
        }
        // The refused have left the lease, so what is still under it was accepted.
        if refused < claimed {
            events.ack(tenant, lease).await?;
        }
        Ok(refused as u32)
    }
}
