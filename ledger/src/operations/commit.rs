//! The one path by which an operation is made or changed: decide, commit against what was read, and
//! start over if any of that has moved.

use std::{sync::Arc, time::Duration};

use adcp_ledger_protocol::client::Moment;
use tokio::time::Instant;

use super::{
    layout::{Decided, Laid},
    limits::Limiting,
};
use crate::{
    Error,
    ledger::Ledger,
    rules::{
        ids::MediaBuyId,
        incoming::Incoming,
        machine::{Action, EventKind, Input, Keep, Staging, Verdict, decide},
        money,
        natural_key::Grounds,
        parties::Seller,
        snapshot::Snapshot,
    },
    store::{Find, NewRow, Refused, ReplayKey, Topic, Within, around::Surroundings},
};

/// What a commit needs beside its operation and its input.
#[derive(Clone, Copy)]
pub(crate) struct Commit<'a, 't> {
    pub(crate) seller: &'a Seller,
    /// The host's transaction, or else the ledger's own shared commits.
    pub(crate) within: Within<'a, 't>,
    /// For a new operation, what is written once.
    pub(crate) new: Option<&'a Arc<NewRow>>,
    /// For a callback, its nonce and its delivery key.
    pub(crate) replay_keys: &'a [ReplayKey],
}

impl<'a> From<&'a Arc<Seller>> for Commit<'a, '_> {
    fn from(seller: &'a Arc<Seller>) -> Self {
        Self { seller, within: None, new: None, replay_keys: &[] }
    }
}

/// A decision that is committed, or that needed no commit.
pub(crate) struct Committed {
    pub(crate) snapshot: Snapshot,
    pub(crate) verdict: Verdict,
    /// Set if a key that may be used once stopped it, in which case nothing was written.
    pub(crate) refused: Option<Refused>,
    /// No later than the moment that the decision's lease counts from.
    pub(crate) decided: Moment,
}

impl Ledger {
    pub(crate) async fn commit(
        &self,
        mut snapshot: Snapshot,
        incoming: &Incoming,
        how: Commit<'_, '_>,
    ) -> Result<Committed, Error> {
        let (policy, input) = (how.seller.policy(self.lease), &incoming.input);
        // The turn only saves work, so a stop does without, and a writer that is stuck with it costs no lease.
        let line = snapshot.binding.lines().first().copied().filter(|_| !snapshot.op.intent.is_stop());
        let _turn = match line.filter(|_| how.within.is_none()) {
            Some(line) => tokio::time::timeout(policy.lease / 8, self.store.line_turns.take(line)).await.ok(),
            None => None,
        };
        let (mut may_retry, mut must_count) = (true, false);
        let mut buys = incoming.named_buys();
        buys.extend(snapshot.op.open().filter(|_| snapshot.version == 0).and_then(|it| it.named_buy.clone()));
        let mut must_read = !buys.is_empty() || relies_on_others(&snapshot, input);
        loop {
            if snapshot.newer_state.is_some() {
                return Err(Error::Unreadable(
                    "a newer release has moved this operation, and must finish it".into(),
                ));
            }
            let seen = match must_read {
                true => self.store.surroundings(how.within, &snapshot, &buys, how.seller.is_shared).await?,
                false => Surroundings::default(),
            };
            let (decided, time) = (Moment::now(), self.store.db.time_within(how.within).await?);
            let (op, now) = (snapshot.op.after_setbacks(time.setbacks, &policy, time.now), time.now);
            let decide = |input: &Input| decide(&op, &seen.around, input, &policy, now);
            let mut decision = decide(input);
            // What a timer does cannot be undone, and a jump ahead may be.
            let lapses = !op.is_settled() && now >= op.send_before && decision.next.had_no_effect();
            if !time.is_steady && !op.intent.is_stop() && (*input == Input::Timer || lapses) {
                return Err(Error::Unavailable("the database's clock has just jumped ahead".into()));
            }
            let unchanged =
                |snapshot, verdict, refused| Ok(Committed { snapshot, verdict, refused, decided });

            let is_refused_at_staging = snapshot.version == 0
                && matches!(decision.verdict, Verdict::KeyRefused(_) | Verdict::Declined(_))
                && decision.effects.entries.is_empty();
            let limiting = Limiting { before: &snapshot, incoming, how, must_count };
            let reservations = match is_refused_at_staging {
                true => Vec::new(),
                false => self.limit(limiting, &mut decision, decide).await?,
            };
            money::account(&mut decision, |buy| incoming.budget_of(buy));
            let verdict = decision.verdict.clone();
            // A claim that turned out to have nothing to do must put the due time back.
            let must_requeue = *input == Input::Timer
                && !matches!(verdict, Verdict::Work(_))
                && snapshot.queued_at != decision.next.due_at();
            let is_idle = decision.next == *snapshot.op && decision.effects == Default::default();
            if is_refused_at_staging || (is_idle && !must_requeue && how.replay_keys.is_empty()) {
                return unchanged(snapshot, verdict, None);
            }
            // The request says what a completed change has done to its buy.
            if snapshot.op.intent.changes_a_buy() && decision.effects.keep == Keep::Result {
                self.store.consult_request(&mut snapshot).await?;
            }
            let unread: Vec<MediaBuyId> =
                decision.effects.owns.iter().filter(|buy| !buys.contains(buy)).cloned().collect();
            let Laid { write, next, events, has_work } =
                self.lay_out(&snapshot, Decided { decision, seen: &seen, reservations, now }, incoming, how);
            let backs_off = write.backoff_until.is_some();
            let (charges, warns) =
                (write.charges.clone(), write.reservations.iter().any(|it| it.warns_of.is_some()));
            crate::failpoint::crash("before-commit");
            match self.store.write_within(how.within, write).await {
                Ok(None) => {
                    crate::failpoint::crash("after-commit");
                    if backs_off {
                        self.store.backoffs.forget().await;
                    }
                    self.metrics.charged(&next.binding.seller, &charges);
                    if warns {
                        self.metrics.event("limit.nearly_reached");
                        self.store.notifier.notify(Topic::Events);
                    }
                    self.announce(&next, &events, has_work);
                    return Ok(Committed { snapshot: next, verdict, refused: None, decided });
                }
                Ok(Some(Refused::Moved)) if snapshot.version > 0 => {
                    let newer = self.store.load(Find::Key(snapshot.key), snapshot.request.is_some()).await?;
                    // The copy in hand has its room in memory.
                    let request =
                        if newer.request == snapshot.request { snapshot.request } else { newer.request };
                    snapshot = Snapshot { request, ..newer };
                    must_read |= relies_on_others(&snapshot, input);
                }
                Ok(Some(Refused::Moved | Refused::Around)) => {
                    buys.extend(unread);
                    must_read = true;
                }
                // A held natural key is the better reason to give, so that is read too.
                Ok(Some(Refused::Limit)) => (must_count, must_read) = (true, true),
                // It may be the place under the natural key that is taken, and a later one may be had.
                Ok(Some(Refused::Taken)) if self.has_newcomer(&snapshot, &seen, how).await? => {
                    must_read = true;
                }
                // Another commit started the same line, or took the same buy, at the same moment.
                Err(Error::Contended(_)) if how.within.is_none() && std::mem::take(&mut may_retry) => {}
                Ok(refused) => return unchanged(snapshot, verdict, refused),
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether another purchase has been staged under a new one's natural key than were `seen`.
    async fn has_newcomer(
        &self,
        new: &Snapshot,
        seen: &Surroundings,
        how: Commit<'_, '_>,
    ) -> Result<bool, Error> {
        Ok(self.store.surroundings(how.within, new, &[], false).await?.holders.len() > seen.holders.len())
    }

    /// Commits an input that is safe to apply twice, riding out a database restart or a lost acknowledgement.
    pub(crate) async fn commit_patiently(
        &self,
        snapshot: Snapshot,
        incoming: &Incoming,
        seller: &Arc<Seller>,
        patience: Duration,
    ) -> Result<Committed, Error> {
        let (started, mut wait) = (Instant::now(), Duration::from_millis(20));
        loop {
            match self.commit(snapshot.clone(), incoming, seller.into()).await {
                Err(error) if error.is_transient() && started.elapsed() < patience => {
                    tracing::warn!(operation = &*snapshot.binding.id, %error, "cannot record yet");
                    tokio::time::sleep(wait).await;
                    wait = (wait * 2).min(Duration::from_secs(1));
                }
                outcome => return outcome,
            }
        }
    }

    /// Commits an input that needs no call, so that it works even where the seller may not be reached.
    pub(crate) async fn apply(&self, snapshot: Snapshot, incoming: &Incoming) -> Result<Committed, Error> {
        let seller = self.gate.seller(&snapshot.binding).await;
        self.commit(snapshot, incoming, (&seller).into()).await
    }

    fn announce(&self, snapshot: &Snapshot, events: &[EventKind], has_work: bool) {
        let (binding, op) = (&snapshot.binding, &snapshot.op);
        let (operation, tenant, seller) =
            (binding.id.as_str(), binding.tenant.as_str(), binding.seller.as_str());
        let state = op.shown_state().as_str();
        tracing::debug!(operation, tenant, seller, state, version = snapshot.version, "committed");
        for event in events {
            self.metrics.event(event.as_str());
            match (event, op.settlement()) {
                (EventKind::Settled, Some(winner)) => {
                    self.metrics.settled(seller, winner.state, winner.source);
                    let (source, traceparent) = (winner.source.as_str(), &binding.traceparent);
                    tracing::info_span!("settlement", operation, tenant, seller, state, source, traceparent)
                        .in_scope(|| tracing::info!(operation, tenant, seller, state, source, "settled"));
                }
                (EventKind::NeedsReview, _) => {
                    let reason = op.reason().map(|reason| reason.code());
                    tracing::warn!(operation, tenant, seller, reason, "needs review");
                }
                (EventKind::Disputed, _) => tracing::warn!(operation, tenant, seller, "disputed"),
                (event, _) => tracing::info!(operation, tenant, seller, state, "{}", event.as_str()),
            }
        }
        if !events.is_empty() {
            self.store.notifier.notify(Topic::Events);
        }
        self.store.waiters.tell(snapshot);
        if has_work {
            self.store.notifier.notify(Topic::Work);
        }
    }
}

/// Whether assuming that nothing lies around the operation would surely be wrong, or would go unchecked.
fn relies_on_others(snapshot: &Snapshot, input: &Input) -> bool {
    let is_in_a_line = !snapshot.binding.lines().is_empty();
    match input {
        Input::Renew { .. } => false,
        Input::Stage(Staging { grounds: Grounds::After(_) | Grounds::Booked, .. }) => true,
        Input::Begin(_) | Input::Acted(Action::Release { .. } | Action::Approve) => {
            is_in_a_line || snapshot.op.key_place.number > 0
        }
        _ => is_in_a_line,
    }
}
