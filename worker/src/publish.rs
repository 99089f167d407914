//! Publishing. Each tenant's stream with due events gets a lane of its own, so a dead sink holds up nothing else.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use adcp_ledger_core::{DEFAULT_STREAM, Ledger, QueueName, Tenants, pacing::Pacing};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Stream, Streams,
    lane::{LONGEST_PACE, Lane, PACE_PER_EVENT},
    trouble::Trouble,
};

/// How often a queue that was passed over is considered again, since the tenants that are served can change.
const RECONSIDER: Duration = Duration::from_secs(5);

/// Publishes until `shutdown`, starting afresh whenever the streams are replaced.
pub(crate) async fn run(ledger: &Ledger, streams: &Streams, max_attempts: u32, shutdown: &CancellationToken) {
    let mut changes = streams.watch();
    while !shutdown.is_cancelled() {
        let (streams, stop) = (changes.borrow_and_update().clone(), shutdown.child_token());
        let replaced = async {
            shutdown.run_until_cancelled(changes.changed()).await;
            stop.cancel();
        };
        let publisher = Publisher { ledger, streams: &streams, max_attempts, stop: &stop };
        tokio::join!(replaced, publisher.subscribe(), publisher.run());
    }
}

struct Publisher<'a> {
    ledger: &'a Ledger,
    streams: &'a [Stream],
    max_attempts: u32,
    stop: &'a CancellationToken,
}

impl Publisher<'_> {
    /// Stores the named streams, so that every process feeds them.
    async fn subscribe(&self) {
        let subscriptions: Vec<_> = self.streams.iter().map(|stream| stream.subscription.clone()).collect();
        let mut trouble = Trouble::default();
        let insist = async {
            loop {
                let stored = self.ledger.events().subscribe(&subscriptions).await;
                if trouble.or_default("store the named streams", stored.map(|()| true)) {
                    return;
                }
                sleep(Duration::from_millis(250)).await;
            }
        };
        self.stop.run_until_cancelled(insist).await;
    }

    async fn run(&self) {
        if self.streams.is_empty() {
            return;
        }
        let (events, stop) = (self.ledger.events(), self.stop);
        let (mut lanes, mut busy) = (JoinSet::new(), HashMap::<_, QueueName>::new());
        let (mut passed_over, mut reconsidered) = (HashSet::<QueueName>::new(), Instant::now());
        let (mut wake, mut trouble) = (events.wake(), Trouble::default());
        let mut pacing = Pacing::new(crate::LONGEST_REST);
        while !stop.is_cancelled() {
            while let Some(ended) = lanes.try_join_next_with_id() {
                busy.remove(&ended.map_or_else(|panic| panic.id(), |(id, ())| id));
            }
            if reconsidered.elapsed() > RECONSIDER {
                passed_over.retain(|queue| self.stream_for(queue).is_err());
                reconsidered = Instant::now();
            }
            let skipped: Vec<_> = busy.values().chain(&passed_over).collect();
            let started = Instant::now();
            let due = stop.run_until_cancelled(events.due_queues(&skipped)).await;
            if matches!(due, Some(Ok(_))) {
                pacing.note(started);
            }
            let due = trouble.or_default("look for events", due.unwrap_or(Ok(Vec::new())));
            let pace = if busy.is_empty() && !due.is_empty() { PACE_PER_EVENT } else { LONGEST_PACE };
            for queue in due {
                match self.stream_for(&queue) {
                    Ok(stream) => drop(busy.insert(lanes.spawn(self.lane(&queue, stream).run()).id(), queue)),
                    Err(warning) => {
                        if let Some(warning) = warning {
                            tracing::warn!(tenant = queue.tenant, stream = queue.stream, "{warning}");
                        }
                        passed_over.insert(queue);
                    }
                }
            }
            stop.run_until_cancelled(sleep(pace.max(pacing.left()))).await;
            // The wake-up for an event may have come just before its lane ended, so an ending is a cue too.
            tokio::select! {
                () = wake.wait() => {}
                Some(ended) = lanes.join_next_with_id() => {
                    busy.remove(&ended.map_or_else(|panic| panic.id(), |(id, ())| id));
                }
                () = stop.cancelled() => {}
            }
        }
        while lanes.join_next().await.is_some() {}
    }

    /// The entry that delivers a queue. If there is none, a warning unless that is as it should be.
    fn stream_for(&self, queue: &QueueName) -> Result<&Stream, Option<&'static str>> {
        let named = self.streams.iter().filter(|stream| stream.subscription.name == queue.stream);
        match Tenants::pick(named.map(|stream| (&stream.subscription.tenants, stream)), &queue.tenant) {
            Some(stream)
                if stream.subscription.tenants != Tenants::All
                    || self.ledger.events().serves(&queue.tenant) =>
            {
                Ok(stream)
            }
            Some(_) => Err(Some(
                "events are left alone, because this process has no principal and seller for their tenant: \
                 does another deployment share this schema?",
            )),
            None if queue.stream == DEFAULT_STREAM => Err(None),
            None => Err(Some(
                "events wait in a stream that this process has no sink for: if no other process has one, \
                 end it with `adcp-ledger outbox drop`",
            )),
        }
    }

    fn lane(&self, queue: &QueueName, stream: &Stream) -> Arc<Lane> {
        Arc::new(Lane {
            ledger: self.ledger.clone(),
            queue: queue.clone(),
            stream: stream.clone(),
            max_attempts: self.max_attempts,
            shutdown: self.stop.clone(),
        })
    }
}
