//! Putting to the limits each decision that may commit more money: staging a write, the first
//! attempt of a change whose buy has moved since, and the answer to a pause.

use adcp_ledger_protocol::AdcpError;
use jiff::Timestamp;
use rust_decimal::Decimal;
use serde_json::{Value, json};

use super::commit::Commit;
use crate::{
    Error,
    events::render::CloudEvent,
    ledger::Ledger,
    rules::{
        incoming::Incoming,
        machine::{Action, Decision, Entry, Input, Limited, Staging, State, Verdict},
        money::{Approval, Ask, Budget, Cap, Commitment, Exceeded, Money, Usage, admit},
        request,
        snapshot::Snapshot,
    },
    store::{Event, Reservation},
};

/// What the limits say of one commitment.
#[derive(Default)]
struct Ruling {
    reservations: Vec<Reservation>,
    approval: Option<Approval>,
    exceeded: Option<Box<Exceeded>>,
}

/// What a decision is put to the limits with.
pub(super) struct Limiting<'a, 't> {
    pub(super) before: &'a Snapshot,
    pub(super) incoming: &'a Incoming,
    pub(super) how: Commit<'a, 't>,
    /// Whether to read what the limits hold. Otherwise there is taken to be room, and the commit checks that.
    pub(super) must_count: bool,
}

impl Ledger {
    /// Gives `decision` its commitment, and returns what its commit must reserve. Where the limits
    /// hold the write back, it is made again by `decide` from an input that says so.
    pub(super) async fn limit(
        &self,
        it: Limiting<'_, '_>,
        decision: &mut Decision,
        decide: impl Fn(&Input) -> Decision,
    ) -> Result<Vec<Reservation>, Error> {
        let Some(mut commitment) = self.estimate(&it, decision).await? else { return Ok(Vec::new()) };
        let (binding, input) = (&it.before.binding, &it.incoming.input);
        let Ruling { reservations, approval, exceeded } = self.rule(&it, &commitment).await?;
        if let Some(exceeded) = exceeded {
            // A staging may yet turn out to be a repeat, which is not refused.
            if it.before.version > 0 {
                self.metrics.limit_refused(exceeded.period);
            }
            if !matches!(input, Input::Begin(_)) {
                return Err(exceeded.into());
            }
            let error = AdcpError::new(
                "BUDGET_EXCEEDED",
                &format!("Its buy has changed since it was staged: {exceeded}."),
            );
            *decision = decide(&Input::Limited(Limited::Refused(error)));
            return Ok(Vec::new());
        }
        match (approval, input) {
            (Some(why), Input::Acted(_)) if it.incoming.actor.as_ref() == Some(&binding.principal) => {
                return Err(Error::Forbidden(format!("this answer needs another operator, because {why}")));
            }
            (Some(why), Input::Stage(_) | Input::Begin(_)) if !commitment.needed_approval => {
                *decision = decide(&match input {
                    Input::Stage(staging) => {
                        Input::Stage(Staging { needs_approval: true, ..staging.clone() })
                    }
                    _ => Input::Limited(Limited::NeedsApproval),
                });
                let note = format!("It needs approval, because {why}.");
                decision.effects.entries.push(Entry { kind: "staged", note: note.into() });
                commitment.needed_approval = true;
            }
            _ => {}
        }
        decision.next.commitment = commitment;
        Ok(reservations)
    }

    /// The commitment that the limits must be asked about, if there is one.
    async fn estimate(
        &self,
        it: &Limiting<'_, '_>,
        decision: &Decision,
    ) -> Result<Option<Commitment>, Error> {
        let (before, stored) = (it.before, &it.before.op.commitment);
        let mut _room = None;
        let request = match (&it.incoming.input, &decision.verdict) {
            (Input::Stage(_), _) if !stored.depends_on_its_buy() => {
                return Ok((!stored.is_free()).then(|| stored.clone()));
            }
            (Input::Stage(_), _) => before.parsed_request(),
            // Its turn has come, so the writes that were ahead of it have had their effect on the buy.
            (Input::Begin(_), Verdict::Permit)
                if stored.depends_on_its_buy() && before.op.state() == State::Staged =>
            {
                _room = Some(before.room_to_consult().await);
                before.parsed_request()
            }
            (Input::Acted(Action::Resume { input, .. }), Verdict::Accepted) => {
                let frozen = before.parsed_request();
                let answered = request::with_members(frozen.clone(), input);
                let differs = |name: &String| {
                    !matches!(name.as_str(), "context" | "ext") && frozen[name] != answered[name]
                };
                if !input.as_object().is_some_and(|members| members.keys().any(differs)) {
                    return Ok(None);
                }
                answered
            }
            _ => return Ok(None),
        };
        let fresh = self.price(before, &request, it.how).await?;
        let mut commitment = if before.version == 0 { fresh.clone() } else { stored.clone() };
        commitment.revise(&fresh);
        Ok(Some(commitment))
    }

    async fn price(
        &self,
        snapshot: &Snapshot,
        request: &Value,
        how: Commit<'_, '_>,
    ) -> Result<Commitment, Error> {
        let binding = &snapshot.binding;
        let buy = match &binding.media_buy_id {
            Some(buy) => self.known_buy(&binding.tenant, how.seller, buy).await?,
            None => None,
        };
        let budget = buy.map_or_else(Budget::default, |buy| buy.facts.budget);
        Ok(Commitment::of(binding.tool()?, snapshot.op.intent, request, &budget, how.seller.currency))
    }

    async fn rule(&self, it: &Limiting<'_, '_>, commitment: &Commitment) -> Result<Ruling, Error> {
        let (binding, op) = (&it.before.binding, &it.before.op);
        let stored = (it.before.version > 0).then_some(&op.commitment);
        let is_answer = matches!(it.incoming.input, Input::Acted(_));
        if !commitment.must_be_admitted(stored, is_answer) {
            return Ok(Ruling::default());
        }
        let ask = Ask {
            tenant: &binding.tenant,
            principal: &binding.principal,
            seller: &binding.seller,
            account: binding.paying_account(),
            at: op.created_at,
            adds: commitment.adds(),
            on_top_of: commitment.on_top_of(),
        };
        let admission = admit(&ask, &self.gate.authorizer.limits(&binding.tenant).await?);
        // What another system has sent is counted, and nothing here can hold it back.
        let is_enforced = !binding.adopted || is_answer;
        let amount = commitment.rise_over(stored);
        let caps = if amount.is_zero() { Vec::new() } else { admission.caps };
        let usages = match it.must_count {
            true => {
                self.store.limit_usage(it.how.within, caps.iter().map(|cap| &cap.window).collect()).await?
            }
            false => Vec::new(),
        };
        // Of several that are passed, the one that resets last is the one to wait for.
        let passed = caps.iter().zip(&usages).filter_map(|(cap, usage)| cap.check(usage, amount).err());
        let exceeded = passed.filter(|_| is_enforced).max_by_key(|exceeded| exceeded.resets_at);
        let reservation = |(index, cap): (usize, Cap)| {
            let usage: Option<&Usage> = usages.get(index);
            let warns_of = usage.filter(|usage| cap.warns(usage, amount)).map(|usage| usage.used + amount);
            Reservation { cap, amount, is_enforced, warns_of }
        };
        let reservations = caps.into_iter().enumerate().map(reservation).collect();
        Ok(Ruling { reservations, approval: admission.approval.filter(|_| is_enforced), exceeded })
    }

    /// The event that says that most of a limit is used, if this reservation is the one to bring it there.
    pub(super) fn warning(&self, by: &Snapshot, reservation: &Reservation, now: Timestamp) -> Option<Event> {
        let (Cap { window, period, amount }, used): (_, Decimal) = (&reservation.cap, reservation.warns_of?);
        let [amount, used] = [*amount, used].map(|it| Money::new(it, window.currency));
        let (adjective, resets_at) = (period.adjective(), window.ends);
        let event = CloudEvent {
            id: &format!("{}/limit/{}/{}", window.tenant, window.id().simple(), amount.amount.normalize()),
            kind: "adcp.limit.nearly_reached",
            tenant: &window.tenant,
            subject: &by.binding.id,
            version: by.version,
            time: now,
            traceparent: by.binding.traceparent.as_deref(),
            data: json!({
                "summary": format!("{used} of the {adjective} limit of {amount} for {window} is used. It resets at {resets_at}."),
                "limit": window.to_string(),
                "period": period,
                "amount": amount,
                "used": used,
                "resets_at": resets_at,
            }),
        };
        Some(event.seal(&self.store.vault))
    }
}
