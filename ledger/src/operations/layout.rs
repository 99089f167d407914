//! Laying out a decision as the rows that the store commits together.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, value::RawValue};

use super::commit::Commit;
use crate::{
    ledger::Ledger,
    rules::{
        ids::MediaBuyId,
        incoming::Incoming,
        json::{raw, to_json},
        listing,
        machine::{
            Action, Decision, Effects, Entry, EventKind, Finding, Input, Intent, Keep, Observation,
            Operation, Phase, Readback, Reason, Source, State, Verdict, Word,
        },
        media_buy::{BuyWrite, BuyWriteKind, Facts},
        money, request,
        snapshot::Snapshot,
    },
    store::{
        LineWrite, Reliance, Reservation, Write, around::Surroundings, history::Entries, search::new_names,
    },
};

/// A decision, with what it was made from.
pub(super) struct Decided<'a> {
    pub(super) decision: Decision,
    pub(super) seen: &'a Surroundings,
    pub(super) reservations: Vec<Reservation>,
    pub(super) now: Timestamp,
}

/// A decision that is ready for the store.
pub(super) struct Laid {
    pub(super) write: Write,
    /// The operation once it is committed.
    pub(super) next: Snapshot,
    pub(super) events: Vec<EventKind>,
    /// Whether it makes this operation, or the next in its line, due at once.
    pub(super) has_work: bool,
}

/// The latest content of a commitment.
#[derive(Serialize)]
struct Content<'a> {
    result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    artifacts: Option<&'a Value>,
}

impl Ledger {
    pub(super) fn lay_out(
        &self,
        before: &Snapshot,
        Decided { decision, seen, reservations, now }: Decided<'_>,
        incoming: &Incoming,
        how: Commit<'_, '_>,
    ) -> Laid {
        let lines = line_writes(before, &decision, seen);
        let reliance = reliance(before, &decision, seen, &incoming.input);
        let Decision { next: mut op, verdict, effects, .. } = decision;
        note_last_error(&mut op, incoming);

        let keep = effects.keep;
        let result = (keep == Keep::Result).then(|| result(before, &op, incoming)).flatten();
        let has_latest = keep == Keep::Latest || (keep == Keep::Result && incoming.artifacts.is_some());
        let latest = has_latest.then(|| {
            raw(&Content { result: incoming.result.as_deref(), artifacts: incoming.artifacts.as_ref() })
        });
        let revised = effects.new_revision.map(|revision| request::at_revision(before, revision));
        let request = revised.or_else(|| incoming.request.clone().filter(|_| verdict == Verdict::Accepted));
        // Work that is handed out stays claimed, so that no other worker takes it meanwhile.
        let due_at = if matches!(verdict, Verdict::Work(_)) { Some(now + self.lease) } else { op.due_at() };
        let next = Snapshot {
            version: before.version + 1,
            op: Arc::new(op),
            queued_at: due_at,
            result: result.clone().or_else(|| before.result.clone()),
            latest: latest.clone().or_else(|| before.latest.clone()),
            request: request.clone().or_else(|| before.request.clone()),
            ..before.clone()
        };

        let (op, vault, row) = (&*next.op, &self.store.vault, next.key.as_bytes());
        let (entries, result) = (&effects.entries, result.as_ref().map(|result| result.get().as_bytes()));
        let evidence = incoming.evidence.as_ref().filter(|_| !entries.is_empty());
        let replay_keys = how.replay_keys.iter().filter(|key| key.is_spent_by(&verdict));
        let has_work =
            due_at.is_some_and(|at| at <= now) || lines.iter().any(|line| line.blocks == Some(false));
        let write = Write {
            key: next.key,
            binding: next.binding.clone(),
            version: before.version,
            decided_at: now,
            reliance,
            lines,
            new: how
                .new
                .map(|new| (new.clone(), (op.intent == Intent::Purchase).then_some(op.key_place.number))),
            state: op.shown_state().as_str(),
            due_at,
            is_stop: op.intent.is_stop(),
            is_waiting_for_thaw: op.open().is_some_and(|open| open.obstacle == Some(Reason::Frozen)),
            reason: op.reason().map(Reason::code),
            settled_at: op.settlement().map(|winner| winner.at),
            settles: op.is_settled() && !before.op.is_settled(),
            disputed: op.is_disputed(),
            media_buy_id: next.media_buy_id().cloned(),
            document: next.newer.put_into(op),
            continuation: op
                .continuation
                .as_ref()
                .map(|task| vault.seal(row, "continuation", to_json(task).as_bytes())),
            result: result.map(|result| vault.seal(row, "result", result)),
            latest: latest.map(|latest| vault.seal(row, "latest", latest.get().as_bytes())),
            request: request.map(|request| vault.seal(row, "request", &request)),
            entries: (!entries.is_empty()).then(|| stored_entries(entries, incoming, op.shown_state())),
            evidence: evidence.map(|bytes| vault.seal_beside(row, "evidence", bytes, result)),
            names: new_names(&next.binding, (before.version > 0).then_some(&before.op), op),
            buys: buy_writes(&next, &effects, incoming),
            is_shared: how.seller.is_shared,
            watch_at: now + how.seller.poll_interval,
            replay_keys: replay_keys.copied().collect(),
            events: effects
                .events
                .iter()
                .map(|kind| next.event(*kind, incoming, keep, entries, now, vault))
                .chain(next.owed_callback(&effects.events, vault))
                .chain(reservations.iter().filter_map(|reservation| self.warning(&next, reservation, now)))
                .collect(),
            staged_at: op.created_at,
            charges: money::charges((before.version > 0).then_some(&before.op), op),
            reservations,
            backoff_until: effects.backoff_until,
        };
        Laid { write, next, events: effects.events, has_work }
    }
}

/// What a permit, or a staging that found nothing in its way, takes for granted.
fn reliance(before: &Snapshot, decision: &Decision, seen: &Surroundings, input: &Input) -> Option<Reliance> {
    let op = &decision.next;
    let is_permit = decision.verdict == Verdict::Permit && !matches!(input, Input::Renew { .. });
    let is_ready =
        before.version == 0 && op.reason().is_none() && !op.is_settled() && !before.binding.adopted;
    let reliance = || Reliance {
        is_permit,
        held_key: (before.version > 0).then(|| before.held_key()).flatten(),
        holder_versions: seen.holders.iter().map(|(_, version)| i64::from(*version)).sum(),
    };
    ((is_permit || is_ready) && !op.intent.is_stop()).then(reliance)
}

fn line_writes(before: &Snapshot, decision: &Decision, seen: &Surroundings) -> Vec<LineWrite> {
    let blocks = |op: &Operation| op.place.is_some_and(|place| place.blocks);
    let was_blocking = before.version > 0 && blocks(&before.op);
    let blocks = Some(blocks(&decision.next)).filter(|blocks| *blocks != was_blocking);
    let place = decision.next.place.map(|place| place.number);
    let ids = before.binding.lines().into_iter().zip(&seen.line_versions);
    let documents = seen.around.lines.iter().zip(&decision.lines);
    let write = |((line, version), (old, new)): ((_, &i32), _)| {
        let document = (blocks.is_some() || old != new).then(|| to_json(new));
        LineWrite { line, version: *version, document, place, blocks }
    };
    ids.zip(documents).map(write).collect()
}

fn stored_entries(entries: &[Entry], incoming: &Incoming, state: State) -> String {
    to_json(&Entries {
        source: match &incoming.input {
            Input::Acted(
                Action::Resolve(_)
                | Action::Restored
                | Action::Approve
                | Action::Decline
                | Action::DeclinePause { .. },
            ) => "operator".into(),
            Input::Stage(_) | Input::Acted(_) => "caller".into(),
            _ => incoming.source().as_str().into(),
        },
        state: state.as_str().into(),
        notes: entries.iter().map(|entry| (entry.kind.into(), (&*entry.note).into())).collect(),
        actor: incoming.actor.as_deref().map(Into::into),
        detail: incoming.detail.as_deref().map(Into::into),
        label: incoming.label.map(Into::into),
    })
}

fn note_last_error(op: &mut Operation, incoming: &Incoming) {
    let Phase::Open(open) = &mut op.phase else { return };
    match &incoming.input {
        Input::Observed(Observation { word: Word::Silent { .. }, .. })
        | Input::ReadBack(Readback { finding: Finding::Failed | Finding::Impossible, .. })
        | Input::Blocked { .. } => open.last_error.clone_from(&incoming.detail),
        Input::Observed(_) => open.last_error = None,
        _ => {}
    }
}

/// The winner's payload. A readback's is put in the shape of the tool's own response.
fn result(before: &Snapshot, op: &Operation, incoming: &Incoming) -> Option<Arc<RawValue>> {
    match op.media_buy_id().and_then(|buy| incoming.listing(buy)) {
        Some(listed) => Some(raw(&listing::as_result(before.binding.tool().ok()?, listed))),
        None => incoming.result.clone(),
    }
}

fn buy_writes(next: &Snapshot, effects: &Effects, incoming: &Incoming) -> Vec<BuyWrite> {
    let is_winner = |buy: &MediaBuyId| effects.keep == Keep::Result && next.op.media_buy_id() == Some(buy);
    let facts = |buy: &MediaBuyId| match incoming.listing(buy) {
        Some(listed) => Facts::of_listing(listed),
        None if !is_winner(buy) => Facts::default(),
        // A purchase's result nearly always states its terms, which spares reading them from the request.
        None if next.op.intent == Intent::Purchase && incoming.facts.end_time.is_some() => {
            incoming.facts.clone()
        }
        None => {
            let result = incoming.result.as_ref().and_then(|result| serde_json::from_str(result.get()).ok());
            let facts = Facts::of_write(Some(&next.parsed_request()), &result.unwrap_or_default());
            Facts { status: facts.status.clone().filter(|_| incoming.source() != Source::Operator), ..facts }
        }
    };
    let write = |kind, buy: &MediaBuyId| BuyWrite { media_buy_id: buy.clone(), kind, facts: facts(buy) };
    let changed = next.op.media_buy_id().filter(|buy| is_winner(buy) && !effects.owns.contains(buy));
    let disowned = effects.disowns.iter().map(|buy| write(BuyWriteKind::Disown, buy));
    let owned = effects.owns.iter().map(|buy| write(BuyWriteKind::Own, buy));
    let changed = changed.filter(|_| !next.op.is_disputed()).map(|buy| write(BuyWriteKind::Update, buy));
    disowned.chain(owned).chain(changed).collect()
}
