//! The one path by which an operation changes: decide, commit against the version read, and start over if it moved.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, value::RawValue};
use tokio::time::Instant;

pub(crate) use crate::json::{raw, to_json};
use crate::{
    Error, Ledger, State,
    rules::machine::{
        Action, Decision, Entry, EventKind, Input, Keep, Kind, Observation, Policy, Source, Verdict, Word,
        decide,
    },
    rules::media_buy::{BuyWrite, BuyWriteKind, Facts},
    store::history::Entries,
    store::snapshot::Snapshot,
    store::{Find, Refused, ReplayKey, Topic, Write},
};

/// An input, with everything that is stored beside its decision.
pub(crate) struct Change {
    pub(crate) input: Input,
    /// The principal, or the signing key, behind it.
    pub(crate) actor: Option<String>,
    /// A reviewer's note, or why a word could not be taken as it was.
    pub(crate) detail: Option<String>,
    /// The status on the envelope, whatever the payload says.
    pub(crate) label: Option<&'static str>,
    pub(crate) evidence: Option<Bytes>,
    /// The payload to publish if it wins.
    pub(crate) result: Option<Arc<RawValue>>,
    /// The A2A artifacts, if they hold more than the result.
    pub(crate) artifacts: Option<Value>,
    /// The status of the media buy that it names.
    pub(crate) buy_status: Option<String>,
    pub(crate) replay_keys: Vec<ReplayKey>,
    /// A replacement for the frozen request.
    pub(crate) request: Option<Bytes>,
}

impl Change {
    pub(crate) fn new(input: Input) -> Self {
        Self {
            input,
            actor: None,
            detail: None,
            label: None,
            evidence: None,
            result: None,
            artifacts: None,
            buy_status: None,
            replay_keys: Vec::new(),
            request: None,
        }
    }

    /// A callback that must be sent again leaves its delivery key unbound, so that a corrected one can count.
    pub(crate) fn replay_keys_for(&self, verdict: Verdict) -> Vec<ReplayKey> {
        self.replay_keys
            .iter()
            .filter(|used| used.body.is_none() || verdict != Verdict::NotYet)
            .copied()
            .collect()
    }

    pub(crate) fn source(&self) -> Source {
        match &self.input {
            Input::Observed(seen) | Input::Mismatched(seen) => seen.channel.source(),
            Input::ReadBack { .. } => Source::Readback,
            Input::Acted(_) => Source::Operator,
            _ => Source::Ledger,
        }
    }
}

/// A decision that is committed, or that needed no commit.
pub(crate) struct Applied {
    pub(crate) snapshot: Snapshot,
    pub(crate) verdict: Verdict,
    /// Set if a nonce or delivery key stopped it, in which case nothing was written.
    pub(crate) fenced: Option<Refused>,
    /// No later than the moment that the decision's lease counts from.
    pub(crate) decided: Instant,
}

/// A decision, laid out for the store.
pub(crate) struct Prepared {
    pub(crate) write: Write,
    pub(crate) next: Snapshot,
    pub(crate) effects: Effects,
}

/// What to tell the rest of the process once a decision is committed.
pub(crate) struct Effects {
    events: Vec<EventKind>,
    is_due: bool,
}

impl Ledger {
    pub(crate) async fn apply(
        &self,
        mut snapshot: Snapshot,
        policy: &Policy,
        change: &Change,
    ) -> Result<Applied, Error> {
        let place = self.recent.place(snapshot.key);
        // The turn only saves work, so a write that is stuck with it must not cost a lease.
        let _turn = tokio::time::timeout(policy.lease / 8, place.turn.lock()).await;
        if snapshot.request.is_none()
            && let Some(newer) = place.newer_than(snapshot.version)
        {
            snapshot = newer;
        }
        let mut input = std::borrow::Cow::Borrowed(&change.input);
        let mut wants_request = snapshot.binding.media_buy_id.is_some();
        loop {
            if snapshot.newer_state.is_some() {
                return Err(Error::Unreadable(
                    "a newer release has moved this operation, and must finish it".into(),
                ));
            }
            let decided = Instant::now();
            let now = self.store.db.now().await?;
            let decision = decide(&snapshot.op, &input, policy, now);
            // A seller's answer to a change need not repeat what was changed.
            if decision.keep == Keep::Result
                && snapshot.request.is_none()
                && std::mem::take(&mut wants_request)
            {
                snapshot = self.load(Find::Key(snapshot.key), true).await?;
                continue;
            }
            let verdict = decision.verdict;
            // A claim that turned out to have nothing to do must put the due time back.
            let requeue = *input == Input::Timer
                && !matches!(verdict, Verdict::Work(_))
                && snapshot.queued_at != decision.next.due_at();
            let is_idle = decision.next == *snapshot.op
                && decision.entries.is_empty()
                && decision.hold_account_until.is_none();
            if is_idle && !requeue && change.replay_keys.is_empty() && change.request.is_none() {
                if !snapshot.is_guess {
                    return Ok(Applied { snapshot, verdict, fenced: None, decided });
                }
                // With no commit to check it against, a guess must be read after all.
                snapshot = self.load(Find::Key(snapshot.key), snapshot.request.is_some()).await?;
                continue;
            }
            let Prepared { write, next, effects } = self.prepare(&snapshot, decision, change, policy, now);
            let (sends, holds_back) = (write.sends, write.hold_account_until.is_some());
            crate::failpoint::crash("before-commit");
            match self.store.write(write).await? {
                None => {
                    crate::failpoint::crash("after-commit");
                    if holds_back {
                        self.store.backoffs.forget().await;
                    }
                    self.recent.remember(&place, &next);
                    self.announce(&next, &effects);
                    return Ok(Applied { snapshot: next, verdict, fenced: None, decided });
                }
                Some(Refused::Moved) => {}
                fenced => return Ok(Applied { snapshot, verdict, fenced, decided }),
            }
            place.forget();
            snapshot = self.load(Find::Key(snapshot.key), snapshot.request.is_some()).await?;
            if sends && let Input::Begin { account_held_until, .. } = input.to_mut() {
                *account_held_until = self.store.backoff_until(&snapshot.binding, true).await?;
            }
        }
    }

    /// Applies an input that is safe to apply twice, riding out a database restart or a lost acknowledgement.
    pub(crate) async fn apply_patiently(
        &self,
        snapshot: Snapshot,
        policy: &Policy,
        change: &Change,
        patience: Duration,
    ) -> Result<Applied, Error> {
        let (started, mut wait) = (Instant::now(), Duration::from_millis(20));
        loop {
            match self.apply(snapshot.clone(), policy, change).await {
                Err(error) if error.is_transient() && started.elapsed() < patience => {
                    tracing::warn!(operation = snapshot.binding.id, %error, "cannot record yet");
                    tokio::time::sleep(wait).await;
                    wait = (wait * 2).min(Duration::from_secs(1));
                }
                outcome => return outcome,
            }
        }
    }

    pub(crate) fn prepare(
        &self,
        before: &Snapshot,
        decision: Decision,
        change: &Change,
        policy: &Policy,
        now: Timestamp,
    ) -> Prepared {
        let seal = |column, value: &[u8]| self.vault.seal(before.key.as_bytes(), column, value);
        let Decision { next: mut op, verdict, entries, events, keep, watch, hold_account_until } = decision;
        match &change.input {
            _ if op.is_settled() => op.trouble = None,
            Input::Observed(Observation { word: Word::Silent { .. }, .. }) | Input::Blocked { .. } => {
                op.trouble.clone_from(&change.detail);
            }
            Input::Observed(_) => op.trouble = None,
            _ => {}
        }

        let result = change.result.clone().filter(|_| keep == Keep::Result);
        let has_latest = keep == Keep::Latest || (keep == Keep::Result && change.artifacts.is_some());
        let latest = has_latest.then(|| {
            raw(&Content { result: change.result.as_deref(), artifacts: change.artifacts.as_ref() })
        });
        // Work that is handed out stays claimed, so that no other worker takes it meanwhile.
        let due_at = if matches!(verdict, Verdict::Work(_)) { Some(now + policy.lease) } else { op.due_at() };
        let next = Snapshot {
            key: before.key,
            binding: before.binding.clone(),
            secrets: before.secrets.clone(),
            version: before.version + 1,
            op: Arc::new(op),
            queued_at: due_at,
            result: result.clone().or_else(|| before.result.clone()),
            latest: latest.clone().or_else(|| before.latest.clone()),
            request: change.request.clone().or_else(|| before.request.clone()),
            refusals: before.refusals.clone(),
            newer_state: None,
            is_guess: false,
        };
        let (op, result) = (&*next.op, result.as_ref().map(|result| result.get().as_bytes()));
        let render = |kind: &EventKind| next.event(*kind, change, keep, &entries, now, &self.vault);
        let key_status = |op: &crate::rules::machine::Operation| {
            (op.kind == Kind::Purchase && op.had_no_effect()).then_some(op.disputed)
        };
        let write = Write {
            key: next.key,
            binding: next.binding.clone(),
            version: before.version,
            decided_at: now,
            sends: op.attempts > before.op.attempts,
            state: op.shown_state().as_str(),
            due_at,
            settled_at: op.settlement.as_ref().map(|winner| winner.at),
            settles: events.contains(&EventKind::Settled),
            disputed: op.disputed,
            media_buy_id: next.media_buy_id().cloned(),
            document: to_json(op),
            continuation: op.continuation.as_ref().map(|task| seal("continuation", to_json(task).as_bytes())),
            result: result.map(|result| seal("result", result)),
            latest: latest.map(|latest| seal("latest", latest.get().as_bytes())),
            entries: (!entries.is_empty()).then(|| stored_entries(&entries, change, op.shown_state())),
            evidence: change
                .evidence
                .as_ref()
                .filter(|_| !entries.is_empty())
                .map(|bytes| self.vault.seal_beside(before.key.as_bytes(), "evidence", bytes, result)),
            buys: bought_or_changed(&next, watch, keep, change).into_iter().collect(),
            watch_at: now + policy.poll_interval,
            new: None,
            replay_keys: change.replay_keys_for(verdict),
            events: events.iter().map(render).collect(),
            request: change.request.as_ref().map(|request| seal("request", request)),
            contested: key_status(op).filter(|contested| key_status(&before.op) != Some(*contested)),
            hold_account_until,
        };
        Prepared { write, next, effects: Effects { events, is_due: due_at.is_some_and(|at| at <= now) } }
    }

    pub(crate) fn announce(&self, snapshot: &Snapshot, effects: &Effects) {
        let (binding, op) = (&snapshot.binding, &snapshot.op);
        let (operation, tenant, seller) =
            (binding.id.as_str(), binding.tenant.as_str(), binding.seller.as_str());
        let state = op.shown_state().as_str();
        tracing::debug!(operation, tenant, seller, state, version = snapshot.version, "committed");
        for event in &effects.events {
            self.metrics.event(event.as_str());
            match (event, &op.settlement) {
                (EventKind::Settled, Some(winner)) => {
                    self.metrics.settled(seller, op.state, winner.source);
                    let (source, traceparent) = (winner.source.as_str(), &binding.traceparent);
                    tracing::info_span!("settlement", operation, tenant, seller, state, source, traceparent)
                        .in_scope(|| tracing::info!(operation, tenant, seller, state, source, "settled"));
                }
                (EventKind::NeedsReview, _) => {
                    tracing::warn!(
                        operation,
                        tenant,
                        seller,
                        reason = op.reason().map(|it| it.code()),
                        "needs review"
                    );
                }
                (EventKind::Disputed, _) => tracing::warn!(operation, tenant, seller, "disputed"),
                (event, _) => tracing::info!(operation, tenant, seller, state, "{}", event.as_str()),
            }
        }
        if !effects.events.is_empty() {
            self.store.notifier.notify(Topic::Events);
            self.waiters.tell(snapshot);
        }
        if effects.is_due {
            self.store.notifier.notify(Topic::Work);
        }
    }
}

/// What a decision that completes a purchase, or a change, says of the media buy.
fn bought_or_changed(
    next: &Snapshot,
    bought: Option<String>,
    keep: Keep,
    change: &Change,
) -> Option<BuyWrite> {
    let changed = || next.binding.media_buy_id.clone().filter(|_| keep == Keep::Result);
    let kind = if bought.is_some() { BuyWriteKind::Own } else { BuyWriteKind::Update };
    let media_buy_id = bought.or_else(changed)?.into();
    let result = change.result.as_ref().and_then(|result| serde_json::from_str(result.get()).ok());
    let request = next.request.as_ref().and_then(|request| serde_json::from_slice(request).ok());
    let mut facts = Facts::of_write(request.as_ref(), &result.unwrap_or_default());
    facts.status = facts.status.filter(|_| change.buy_status.is_some() || kind == BuyWriteKind::Update);
    Some(BuyWrite { media_buy_id, kind, facts })
}

/// The latest content of a commitment.
#[derive(Serialize)]
struct Content<'a> {
    result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    artifacts: Option<&'a Value>,
}

fn stored_entries(entries: &[Entry], change: &Change, state: State) -> String {
    to_json(&Entries {
        source: match &change.input {
            Input::Acted(Action::Resolve(_) | Action::Restored) => "operator".into(),
            Input::Acted(_) => "caller".into(),
            _ => change.source().as_str().into(),
        },
        state: state.as_str().into(),
        notes: entries.iter().map(|entry| (entry.kind.into(), (&*entry.note).into())).collect(),
        actor: change.actor.as_deref().map(Into::into),
        detail: change.detail.as_deref().map(Into::into),
        label: change.label.map(Into::into),
    })
}
