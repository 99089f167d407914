//! What comes after the winner is a duplicate, a revision or a dispute.

use adcp_ledger_protocol::ErrorClass;

use super::{
    Channel, Commitment, EventKind, Finding, Intent, Keep, Observation, Open, Readback, Settlement, Source,
    Standing, State, Step, Stop, Verdict, WantedStop, Word, Work,
    following::{ANOTHER_TASK, UNADDRESSED},
    settling::{MAX_RIVALS, failure_fingerprint},
};
use crate::rules::ids::{Digest, MediaBuyId, OperationId};

/// A question after settlement is worth this many tries.
const MAX_TRIES: u32 = 10;

impl Step<'_, Settlement> {
    pub(super) fn had_no_effect(&self) -> bool {
        self.phase.state != State::Completed
    }

    /// The operation has just settled. What was said before the winner is weighed against it now.
    pub(super) fn weigh_what_came_before(&mut self, open: &Open) {
        if let Some(buy) =
            self.effects.owns.pop_if(|buy| self.around.owned.iter().any(|(owned, _)| owned == buy))
        {
            let owner =
                self.owner_of(&buy).flatten().map_or("another tenant".into(), |id| format!("operation {id}"));
            let note = format!("The seller names media buy {buy:?}, which belongs to {owner}.");
            self.dispute(Digest::of(&[b"shared", buy.as_bytes()]), note);
        }
        let is_adopted_by_buy = self.op.attempts == 0 && self.op.seller_task_id.is_none();
        if is_adopted_by_buy && open.named_buy != self.phase.media_buy_id {
            self.effects.disowns.clone_from(&open.named_buy);
        }
        let claimed_buys = std::mem::take(&mut self.op.claimed_buys);
        if self.phase.source != Source::Operator {
            if open.claimed_effect && claimed_buys.is_empty() {
                self.rival_effect(None);
            }
            claimed_buys.iter().for_each(|buy| _ = self.rival_effect(Some(buy)));
        } else if self.had_no_effect() && self.op.intent == Intent::Purchase {
            // A reviewer has seen them already, so there is no dispute. They still hold the natural key.
            let named = open.named_buy.iter().filter(|_| !is_adopted_by_buy);
            claimed_buys.iter().chain(named).for_each(|buy| self.remember_buy(Some(buy)));
        }
        if let (Intent::Stop { .. }, Some(place)) = (self.op.intent, self.op.place) {
            // One that repeats an earlier stop cannot take that one back.
            let had_effect =
                !self.had_no_effect() || self.lines.iter().any(|it| it.last_resumed > place.number);
            self.lines.iter_mut().for_each(|line| line.settle_stop(place.number, had_effect));
        }
        if self.had_no_effect() {
            self.op.wanted_stop.take_if(|_| self.op.claimed_buys.is_empty());
            if self.op.intent == Intent::Purchase && self.phase.may_hide_a_booking(self.op.error.as_ref()) {
                self.op.agenda.ask.read_back = true;
                self.op.agenda.next_try = Some(self.after(self.policy.poll_interval));
            }
        } else {
            self.guard_the_stop();
        }
        if self.op.wanted_stop.is_some() {
            self.op.agenda.next_try = Some(self.now);
        } else if !self.op.agenda.ask.any() {
            self.op.agenda.next_try = None;
        }
    }

    pub(super) fn timer(&mut self) -> Verdict {
        if !self.is_due() {
            return Verdict::Accepted;
        }
        let work = self.op.wanted_stop.map(|_| Work::Stop).or(self.question());
        self.op.agenda.next_try = self.op.agenda.next_try.filter(|_| work.is_some());
        work.map_or(Verdict::Accepted, Verdict::Work)
    }

    pub(super) fn ask_again_later(&mut self) {
        if self.op.wanted_stop.is_some() || (self.op.agenda.tries < MAX_TRIES && self.op.agenda.ask.any()) {
            self.retry_later(None);
        } else {
            (self.op.agenda.ask, self.op.agenda.next_try) = Default::default();
        }
    }

    pub(super) fn go_on(&mut self) {
        let has_more = self.op.agenda.ask.any() || self.op.wanted_stop.is_some();
        self.op.agenda.next_try = has_more.then_some(self.now);
    }

    pub(super) fn observe(&mut self, seen: &Observation) -> Verdict {
        match (seen.channel, &seen.word) {
            (
                Channel::Reply { .. },
                Word::Silent { .. } | Word::Irrelevant | Word::Equivocal(_) | Word::Ended { .. },
            ) => self.aside(Verdict::Stale, "A late reply to an attempt did not change the state."),
            (Channel::Resume { .. }, _) => {
                self.hint(seen, Verdict::Hint, "The reply to a resume came after its lease was lost.")
            }
            (Channel::Callback { addressed }, _) if self.is_unaddressed(addressed, seen) => {
                self.hint(seen, Verdict::Stale, UNADDRESSED)
            }
            (Channel::Callback { .. }, Word::Irrelevant) => {
                self.hint(seen, Verdict::Hint, "A callback said nothing usable.")
            }
            (Channel::Reply { .. } | Channel::Callback { .. }, _) => self.learn(seen),
            (Channel::Poll { epoch }, _) => self.answer(Work::Poll, epoch, seen),
            (Channel::GetTask { epoch }, _) => self.answer(Work::GetTask, epoch, seen),
            (Channel::Push, _) => self.push(seen),
        }
    }

    /// A word that cannot be taken as it is may still be the only one of a second buy.
    pub(super) fn hint(&mut self, seen: &Observation, verdict: Verdict, note: &'static str) -> Verdict {
        if self.contradicts_winner(&seen.word) {
            return Verdict::Conflict;
        }
        if verdict == Verdict::Conflict && (!seen.word.is_terminal() || seen.word.may_follow_a_booking()) {
            self.look_for_a_hidden_buy();
        }
        self.aside(verdict, note)
    }

    fn answer(&mut self, asked: Work, epoch: u32, seen: &Observation) -> Verdict {
        let is_current = epoch == self.op.agenda.epoch;
        if self.names_another_task(seen) {
            self.contradicts_winner(&seen.word);
        }
        if !self.is_usable_answer(seen) {
            if is_current {
                self.ask_again_later();
            }
            return Verdict::Stale;
        }
        if !is_current {
            return if seen.word.is_terminal() { self.learn(seen) } else { Verdict::Stale };
        }
        self.strike_question(asked);
        let verdict = self.learn(seen);
        self.go_on();
        verdict
    }

    pub(super) fn read_back(&mut self, readback: &Readback) -> Verdict {
        let is_current = readback.epoch == self.op.agenda.epoch;
        match &readback.finding {
            Finding::Found(buys) => {
                // A list may go on showing a buy as pending after the seller has turned it down.
                let was_turned_down = matches!(self.phase.state, State::Rejected | State::Canceled);
                let counts = |standing: Standing| match standing {
                    Standing::Bought => true,
                    Standing::MayAwaitApproval | Standing::Changed { .. } | Standing::Unconfirmed => {
                        !was_turned_down
                    }
                    Standing::Rejected | Standing::Canceled => false,
                };
                buys.iter()
                    .filter(|(_, it)| counts(*it))
                    .for_each(|(buy, _)| _ = self.rival_effect(Some(buy)));
            }
            Finding::Shown(shown) if !shown.is_running => {}
            Finding::Failed if is_current && self.op.agenda.tries < MAX_TRIES => {
                self.ask_again_later();
                return Verdict::Accepted;
            }
            // A stop does no harm twice, so it is repeated unless the buy is seen to be stopped.
            _ if is_current => self.stop_again(),
            _ => {}
        }
        if !is_current {
            return Verdict::Stale;
        }
        self.op.agenda.ask.read_back = false;
        self.go_on();
        Verdict::Accepted
    }

    pub(super) fn look_for_a_hidden_buy(&mut self) {
        if self.op.intent == Intent::Purchase {
            self.ask_for_readback();
        }
    }

    /// A write that resumes a buy may have landed after a later stop, which only the buy can show.
    fn guard_the_stop(&mut self) {
        if self.stop_at_risk().is_some() {
            self.ask_for_readback();
        }
    }

    fn ask_for_readback(&mut self) {
        (self.op.agenda.ask.read_back, self.op.agenda.tries) = (true, 0);
        self.news(Some(self.now));
    }

    fn stop_again(&mut self) {
        if let Some(stop) = self.stop_at_risk() {
            self.op.wanted_stop = Some(WantedStop { stop: stop.stop, place: Some(stop.place) });
            self.note(
                "observation",
                "It may have landed after a later stop, so the media buy is stopped again.",
            );
        }
    }

    pub(super) fn stop_staged(&mut self, stop: Stop, ids: &[OperationId], others: usize) -> Verdict {
        let has_covered_all = self.op.claimed_buys.len() <= others;
        if self.op.wanted_stop.take_if(|wanted| wanted.stop == stop && has_covered_all).is_some() {
            ids.iter().for_each(|id| self.note("action", format!("Operation {id} stops the media buy.")));
        }
        self.go_on();
        Verdict::Accepted
    }

    /// Disputes the winner if a word, authoritative or not, speaks of an effect that the winner does not have.
    fn contradicts_winner(&mut self, word: &Word) -> bool {
        match word {
            Word::Completed(Commitment { media_buy_id, .. }) | Word::Unusable { media_buy_id } => {
                self.rival_effect(media_buy_id.as_ref())
            }
            // A word from before a rejection can arrive after it, so only the books can show that such a buy lives.
            Word::Unconfirmed(_) | Word::Approved(_) if self.had_no_effect() => {
                self.look_for_a_hidden_buy();
                false
            }
            Word::Unconfirmed(buy) | Word::Approved(buy) => self.rival_effect(Some(buy)),
            _ => false,
        }
    }

    fn rival_effect(&mut self, buy: Option<&MediaBuyId>) -> bool {
        let is_purchase = self.op.intent == Intent::Purchase;
        let is_second_buy = is_purchase && buy.is_some() && buy != self.phase.media_buy_id.as_ref();
        if !self.had_no_effect() && !is_second_buy {
            return false;
        }
        let note = match buy {
            Some(buy) if self.had_no_effect() => {
                format!("The seller names media buy {buy:?} for a write settled without effect.")
            }
            Some(buy) => format!("The seller names a second media buy, {buy:?}."),
            None => "The seller says that a write settled without effect took effect.".into(),
        };
        self.remember_buy(buy);
        if self.dispute(Commitment::of_buy(buy).fingerprint, note) {
            let is_free =
                |buy: &&MediaBuyId| self.op.claimed_buys.contains(buy) && self.owner_of(buy).is_none();
            self.effects.owns.extend(buy.filter(|_| is_purchase).filter(is_free).cloned());
            if let Some(stop) = self.phase.standing_stop.filter(|_| buy.is_some()) {
                self.op.wanted_stop = Some(WantedStop { stop, place: None });
                self.go_on();
            }
            self.guard_the_stop();
        }
        true
    }

    /// Returns whether the rival is new.
    fn dispute(&mut self, rival: Digest, note: String) -> bool {
        let dispute = &mut self.phase.dispute;
        if dispute.rivals.contains(&rival) || (dispute.rivals.len() >= MAX_RIVALS && dispute.is_open) {
            self.aside(Verdict::Conflict, "The seller again contradicted the outcome.");
            return false;
        }
        dispute.rivals.truncate(MAX_RIVALS - 1);
        dispute.rivals.push(rival);
        (dispute.is_open, dispute.frees_key) = (true, false);
        if !self.effects.events.contains(&EventKind::Disputed) {
            self.effects.events.push(EventKind::Disputed);
        }
        self.note("dispute", note);
        true
    }

    fn learn(&mut self, seen: &Observation) -> Verdict {
        if self.names_another_seller_task(seen) {
            return self.hint(seen, Verdict::Conflict, ANOTHER_TASK);
        }
        if let (Some(task), Some(native)) = (&mut self.op.continuation, &seen.native)
            && task.task_id == native.task_id
        {
            (task.state, task.revision) = (native.state, task.revision.max(native.revision));
        }
        if self.contradicts_winner(&seen.word) {
            return Verdict::Conflict;
        }
        if self.had_no_effect() && seen.word.may_follow_a_booking() {
            self.look_for_a_hidden_buy();
        }
        match &seen.word {
            Word::Completed(commitment) => self.same_buy_again(commitment, seen),
            Word::Ended { state, error } if self.ends_the_winning_task(seen) => {
                let (winner, fingerprint) = (&self.phase, failure_fingerprint(*state, error.as_ref()));
                let adds_no_reason = *state == winner.state && (error.is_none() || self.op.error.is_none());
                let is_secondhand = matches!(winner.source, Source::Operator | Source::Readback);
                if !self.had_no_effect() {
                    self.dispute(fingerprint, format!("The seller says that a completed write is {state}."));
                    Verdict::Conflict
                } else if fingerprint == winner.fingerprint || adds_no_reason || is_secondhand {
                    self.unchanged(seen, Verdict::Duplicate, "The seller repeated the outcome.")
                } else {
                    self.aside(
                        Verdict::Conflict,
                        "The seller gave another reason for the same lack of effect.",
                    )
                }
            }
            _ => self.unchanged(seen, Verdict::Stale, "A status that came after settlement changed nothing."),
        }
    }

    /// Whether an ending is a claim about the write, and not about one invocation or the seller's own health.
    fn ends_the_winning_task(&self, seen: &Observation) -> bool {
        let Word::Ended { state, error } = &seen.word else { return false };
        let is_followed_task =
            self.op.continuation.as_ref().is_some_and(|task| task.attempt.is_some() || self.op.attempts == 1);
        let is_explained = match error {
            Some(error) => error.class() != ErrorClass::InFlight && !seen.word.may_follow_a_booking(),
            None => *state != State::Failed || self.phase.state == State::Failed,
        };
        (seen.native.is_none() || is_followed_task) && is_explained
    }

    fn same_buy_again(&mut self, commitment: &Commitment, seen: &Observation) -> Verdict {
        let (winner, content) = (&self.phase, commitment.artifacts.unwrap_or(commitment.fingerprint));
        let from_get_task = matches!(seen.channel, Channel::GetTask { .. });
        // A winner from readback or review names only the buy, so any result for that buy is fuller.
        let is_fuller = if matches!(winner.source, Source::Readback | Source::Operator) {
            winner.content.is_none() || (from_get_task && winner.content != Some(content))
        } else if commitment.fingerprint != winner.fingerprint {
            self.dispute(commitment.fingerprint, "The seller gives other terms for the same write.".into());
            return Verdict::Conflict;
        } else {
            from_get_task && winner.content.map_or(commitment.has_extras, |known| known != content)
        };
        if !is_fuller {
            return self.unchanged(seen, Verdict::Duplicate, "The seller repeated the outcome.");
        }
        (self.phase.content, self.effects.keep) = (Some(content), Keep::Latest);
        self.effects.events.push(EventKind::Revised);
        self.note("observation", "The seller shows the same commitment with other content.");
        // A readback may have shown the buy running before this write had landed.
        self.guard_the_stop();
        Verdict::Accepted
    }
}
