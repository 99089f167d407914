//! Claiming events.

use std::{collections::VecDeque, time::Duration};

use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use super::{Claim, DEFAULT_MAX_EVENT_ATTEMPTS, DEFAULT_STREAM, Event, EventLease, Events};
use crate::{
    Error, Ledger, QueueName, Retry, Wake,
    pacing::Pacing,
    store::{Topic, outbox::ClaimLimits},
};

const MAX_EVENTS: usize = 1000;
/// A claim ends with the event that reaches either size, so that no event is too large to be claimed.
const MAX_SEALED_BYTES: i32 = 1 << 20;
const MAX_OPENED_BYTES: usize = 4 << 20;
/// How long after a later event an earlier one is expected to commit, at worst.
const LOOKBACK: Duration = Duration::from_millis(100);
/// How often a queue looks from its very start, for an event that was later than that or was given back.
const SWEEP: Duration = Duration::from_millis(500);

/// One tenant's events in one stream, for a consumer that claims many times a second.
///
/// Acknowledged events stay in PostgreSQL's index until the next vacuum. This remembers how far it
/// has come, so that most claims do not step over them.
pub struct EventQueue {
    ledger: Ledger,
    name: QueueName,
    /// The last new event of each recent claim, oldest first.
    reached: VecDeque<(Instant, i64)>,
    after_seq: Option<i64>,
    swept: Instant,
    sweeps: Pacing,
}

impl EventQueue {
    /// Claims up to `limit` due events, and at most 1000 or about 4 MiB. An event that cannot be
    /// unsealed is refused with that reason, and the claim goes on past it.
    pub async fn claim(&mut self, limit: usize) -> Result<Claim, Error> {
        loop {
            let (lease, started) = (EventLease(Uuid::new_v4()), Instant::now());
            let limits = ClaimLimits {
                lasting: self.ledger.lease,
                events: limit.clamp(1, MAX_EVENTS) as i32,
                sealed_bytes: MAX_SEALED_BYTES,
                after_seq: self.starting_point(),
            };
            let (ledger, tenant) = (&self.ledger, self.name.tenant.as_str());
            let leased = ledger.store.claim_events(&self.name, lease.0, &limits).await?;
            if limits.after_seq.is_none() {
                self.sweeps.note(started);
            }

            let (mut events, mut unreadable, mut surplus) = (Vec::new(), Vec::new(), Vec::new());
            let (mut bytes, mut last_new) = (0, None);
            for row in leased {
                let seq = row.seq();
                if bytes >= MAX_OPENED_BYTES {
                    surplus.push(seq);
                    continue;
                }
                last_new = last_new.max(row.is_new().then_some(seq));
                match row.open(&ledger.store.vault) {
                    Ok(body) => {
                        bytes += body.len();
                        let ([id, kind, subject], attempts) = (row.names(), row.attempts());
                        events.push(Event { seq, id, kind, subject, attempts, body: body.into() });
                    }
                    Err(error) => unreadable.push((seq, error.to_string(), Retry::After(Duration::ZERO))),
                }
            }
            self.reached.extend(last_new.map(|seq| (Instant::now(), seq)));
            if !surplus.is_empty() {
                ledger.store.release_events(tenant, lease.0, Some(&surplus)).await?;
            }
            let Some((_, error, _)) = unreadable.first() else { return Ok(Claim { events, lease }) };
            tracing::error!(tenant, events = unreadable.len(), error, "events cannot be unsealed");
            ledger.events().refuse(tenant, lease, unreadable, DEFAULT_MAX_EVENT_ATTEMPTS).await?;
            if !events.is_empty() {
                return Ok(Claim { events, lease });
            }
        }
    }

    /// How far this queue had come a moment ago, or nothing if it is time to look from the start.
    fn starting_point(&mut self) -> Option<i64> {
        if self.swept.elapsed() > SWEEP && self.sweeps.left().is_zero() {
            self.swept = Instant::now();
            return None;
        }
        while let Some((_, seq)) = self.reached.pop_front_if(|(at, _)| at.elapsed() > LOOKBACK) {
            self.after_seq = Some(seq);
        }
        self.after_seq
    }
}

impl Events<'_> {
    /// Claims up to `limit` of a tenant's due events in the `default` stream, and at most 1000 or about
    /// 4 MiB, waiting up to `patience` for there to be any.
    pub async fn claim(self, tenant: &str, limit: usize, patience: Duration) -> Result<Claim, Error> {
        let (started, mut wake) = (Instant::now(), (!patience.is_zero()).then(|| self.wake()));
        let name = QueueName { tenant: tenant.into(), stream: DEFAULT_STREAM.into() };
        let mut pause = Duration::ZERO;
        loop {
            let claim = self.queue(name.clone()).claim(limit).await?;
            let left = patience.saturating_sub(started.elapsed());
            let Some(wake) = wake.as_mut().filter(|_| claim.events.is_empty() && !left.is_zero()) else {
                return Ok(claim);
            };
            // Wake-ups come for every tenant, and a busy one must not keep another's consumer querying.
            drop(timeout(left, async { tokio::join!(wake.wait(), sleep(pause)) }).await);
            pause = (pause + Duration::from_millis(5)).min(Duration::from_millis(50));
        }
    }

    /// A queue to claim from again and again.
    #[doc(hidden)]
    pub fn queue(self, name: QueueName) -> EventQueue {
        let (swept, sweeps) = (Instant::now(), Pacing::of_sweeps());
        EventQueue {
            ledger: self.ledger.clone(),
            name,
            reached: VecDeque::new(),
            after_seq: None,
            swept,
            sweeps,
        }
    }

    /// The queues that have an event to claim, apart from `skipped`.
    #[doc(hidden)]
    pub async fn due_queues(self, skipped: &[&QueueName]) -> Result<Vec<QueueName>, Error> {
        self.ledger.store.due_queues(skipped).await
    }

    /// Wakes when there may be new events.
    #[doc(hidden)]
    pub fn wake(self) -> Wake {
        self.ledger.store.notifier.subscribe(Topic::Events)
    }

    /// Whether this process is configured for a tenant at all.
    #[doc(hidden)]
    pub fn serves(self, tenant: &str) -> bool {
        self.ledger.gate.authorizer.serves(tenant)
    }
}
