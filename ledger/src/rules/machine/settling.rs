//! The first authoritative outcome wins. What comes after it is a duplicate, a revision or a dispute.

use std::time::Duration;

use adcp_ledger_protocol::{AdcpError, ErrorClass};

use super::{
    Channel, Commitment, Digest, Errands, EventKind, Keep, Kind, Observation, Settlement, Source, State,
    Step, Verdict, Word,
};

/// Bounds the lists that a seller can add to.
const MAX_RIVALS: usize = 32;

/// How long after an open A2A Task ends it is asked once more, for an artifact that trails the ending.
const TRAILING_ARTIFACT_WAIT: Duration = Duration::from_secs(5);

fn failure_fingerprint(state: State, error: Option<&AdcpError>) -> Digest {
    Digest::of(&[b"no effect", error.map_or(state.as_str(), AdcpError::code).as_bytes()])
}

impl Commitment {
    /// A commitment known only by its media buy.
    pub(super) fn of_buy(media_buy_id: Option<&String>) -> Self {
        let fingerprint = Digest::of(&[b"media buy", media_buy_id.map_or(&[], |id| id.as_bytes())]);
        Self { fingerprint, media_buy_id: media_buy_id.cloned(), ..Self::default() }
    }
}

impl Step<'_> {
    pub(super) fn complete(&mut self, commitment: &Commitment, seen: &Observation) -> Verdict {
        let push_waiting = self.op.errands.get_task;
        let was_followed =
            matches!(seen.channel, Channel::GetTask { .. }) && !self.policy.serializes_terminal_writes;
        self.settle_completed(commitment, seen.channel.source());
        if push_waiting || was_followed {
            self.op.errands.get_task = true;
            self.op.next_try = Some(if push_waiting { self.now } else { self.after(TRAILING_ARTIFACT_WAIT) });
        }
        Verdict::Accepted
    }

    pub(super) fn settle_completed(&mut self, commitment: &Commitment, source: Source) {
        self.op.error = None;
        self.keep = Keep::Result;
        if self.op.kind == Kind::Purchase {
            self.watch.clone_from(&commitment.media_buy_id);
        }
        self.settle(State::Completed, source, commitment.clone());
    }

    pub(super) fn settle_without_effect(&mut self, state: State, source: Source, error: Option<AdcpError>) {
        let fingerprint = failure_fingerprint(state, error.as_ref());
        self.op.error = error;
        self.settle(state, source, Commitment { fingerprint, ..Commitment::default() });
    }

    fn settle(&mut self, state: State, source: Source, outcome: Commitment) {
        self.leave_pause();
        let Commitment { fingerprint, media_buy_id, artifacts: content, .. } = outcome;
        let newer = Default::default();
        let op = &mut self.op;
        op.settlement = Some(Settlement { at: self.now, source, fingerprint, media_buy_id, content, newer });
        (op.state, op.held, op.errands, op.tries) = (state, false, Errands::default(), 0);
        (op.lease, op.obstacle, op.lead, op.named_buy, op.refused_as) = (None, None, None, None, None);
        (op.first_sent_at, op.resend_until, op.observed_at, op.unaccounted) = (None, None, None, Vec::new());
        self.news(None);
        self.events.push(EventKind::Settled);
        self.note("settlement", format!("Settled as {state}."));

        // What hints claimed before the winner is weighed against it now. A reviewer has seen it already.
        let claimed_effect = std::mem::take(&mut self.op.claimed_effect);
        let claimed_buys = std::mem::take(&mut self.op.claimed_buys);
        if source != Source::Operator {
            if claimed_effect && claimed_buys.is_empty() {
                self.rival_effect(None);
            }
            for buy in &claimed_buys {
                self.rival_effect(Some(buy));
            }
        }
    }

    /// A task ended without a valid successful result.
    pub(super) fn end(&mut self, seen: &Observation) -> Verdict {
        if let Word::Ended { state, error } = &seen.word {
            if self.proves_no_effect(seen) {
                self.settle_without_effect(*state, seen.channel.source(), error.clone());
                return Verdict::Accepted;
            }
            if !self.handler_ran() {
                self.op.error = error.clone().or(self.op.error.take());
            }
        }
        self.claim(&seen.word);
        if let Word::Unusable { media_buy_id: Some(named) } = &seen.word {
            self.op.named_buy.get_or_insert_with(|| named.clone());
        }
        let was_asked = seen.channel.source() == Source::Poll;
        if self.op.state == State::TerminalResultPending {
            self.unchanged(seen, Verdict::NotYet, "The seller again gave no result that proves the outcome.");
        } else {
            self.leave_pause();
            (self.op.state, self.op.obstacle) = (State::TerminalResultPending, None);
            self.note(
                "observation",
                "The seller says that it is over, with no result that proves the outcome.",
            );
            self.news(Some(self.now));
        }
        if !was_asked {
            self.cue();
        }
        Verdict::NotYet
    }

    /// Whether a word that a task ended shows that the write did not happen.
    fn proves_no_effect(&self, seen: &Observation) -> bool {
        let Word::Ended { state, error } = &seen.word else { return false };
        if seen.native.is_some() && !self.task_speaks_for_every_attempt() {
            return false;
        }
        // After a sign that the handler ran, a vaguer wording of the failure proves no more than that did.
        match error.as_ref().map(AdcpError::class) {
            Some(ErrorClass::Refused | ErrorClass::NotNow | ErrorClass::Unauthenticated) => true,
            Some(ErrorClass::InFlight | ErrorClass::Outage | ErrorClass::HandlerRan) => false,
            Some(ErrorClass::Unknown) => !self.handler_ran(),
            None => {
                let is_whole_task =
                    matches!(seen.channel, Channel::Poll { .. } | Channel::GetTask { .. } | Channel::Push);
                *state != State::Failed && is_whole_task && !self.handler_ran()
            }
        }
    }

    /// An A2A Task is one invocation. Until it has shown that it holds the key, it speaks for no other.
    fn task_speaks_for_every_attempt(&self) -> bool {
        let Some(task) = &self.op.continuation else { return false };
        task.holds_key || self.op.unaccounted.iter().all(|attempt| Some(*attempt) == task.attempt)
    }

    fn handler_ran(&self) -> bool {
        self.op.error.as_ref().is_some_and(|error| error.class() == ErrorClass::HandlerRan)
    }

    /// Remembers that a word spoke of an effect. Returns whether it did.
    pub(super) fn claim(&mut self, word: &Word) -> bool {
        let (Word::Completed(Commitment { media_buy_id, .. }) | Word::Unusable { media_buy_id }) = word
        else {
            return false;
        };
        self.op.claimed_effect = true;
        self.remember_buy(media_buy_id.as_ref());
        true
    }

    fn remember_buy(&mut self, buy: Option<&String>) {
        let buys = &mut self.op.claimed_buys;
        if let Some(buy) = buy.filter(|buy| buys.len() < MAX_RIVALS && !buys.contains(buy)) {
            buys.push(buy.clone());
        }
    }

    /// A readback found the operation's own buys.
    pub(super) fn found(&mut self, buys: &[String]) {
        if !self.op.is_settled() && !buys.is_empty() {
            self.settle_completed(&Commitment::of_buy(buys.first()), Source::Readback);
        }
        for buy in buys {
            self.rival_effect(Some(buy));
        }
    }

    /// Disputes the winner if a word, authoritative or not, speaks of an effect that the winner does not have.
    pub(super) fn contradicts_winner(&mut self, word: &Word) -> bool {
        match word {
            Word::Completed(Commitment { media_buy_id, .. }) | Word::Unusable { media_buy_id } => {
                self.rival_effect(media_buy_id.as_ref())
            }
            _ => false,
        }
    }

    fn rival_effect(&mut self, buy: Option<&String>) -> bool {
        let winner = self.op.settlement.as_ref().and_then(|winner| winner.media_buy_id.as_ref());
        let is_second_buy = self.op.kind == Kind::Purchase && buy.is_some() && buy != winner;
        if !self.op.had_no_effect() && !is_second_buy {
            return false;
        }
        let note = match buy {
            Some(buy) if self.op.had_no_effect() => {
                format!("The seller names media buy {buy:?} for a write settled without effect.")
            }
            Some(buy) => format!("The seller names a second media buy, {buy:?}."),
            None => "The seller says that a write settled without effect took effect.".into(),
        };
        self.remember_buy(buy);
        self.dispute(Commitment::of_buy(buy).fingerprint, note);
        true
    }

    fn dispute(&mut self, rival: Digest, note: String) {
        if self.op.rivals.contains(&rival) || (self.op.rivals.len() >= MAX_RIVALS && self.op.disputed) {
            self.aside(Verdict::Conflict, "The seller again contradicted the winner.");
            return;
        }
        self.op.rivals.truncate(MAX_RIVALS - 1);
        self.op.rivals.push(rival);
        self.op.disputed = true;
        if !self.events.contains(&EventKind::Disputed) {
            self.events.push(EventKind::Disputed);
        }
        self.note("dispute", note);
    }

    pub(super) fn after_settlement(&mut self, seen: &Observation) -> Verdict {
        let Some(winner) = self.op.settlement.clone() else { return Verdict::Stale };
        if let (Some(task), Some(native)) = (&mut self.op.continuation, &seen.native)
            && task.task_id == native.task_id
        {
            (task.state, task.revision) = (native.state, task.revision.max(native.revision));
        }
        if self.contradicts_winner(&seen.word) {
            return Verdict::Conflict;
        }
        if self.op.had_no_effect() && seen.word.may_follow_a_booking() {
            self.read_back_after_settlement();
        }
        match &seen.word {
            Word::Completed(commitment) => self.same_buy_again(&winner, commitment, seen),
            Word::Ended { state, error } if self.ends_the_winning_task(seen) => {
                let fingerprint = failure_fingerprint(*state, error.as_ref());
                let adds_no_reason = *state == self.op.state && (error.is_none() || self.op.error.is_none());
                if !self.op.had_no_effect() {
                    self.dispute(fingerprint, format!("The seller says that a completed write is {state}."));
                    Verdict::Conflict
                } else if fingerprint == winner.fingerprint
                    || adds_no_reason
                    || winner.source == Source::Operator
                {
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
        let speaks_for_the_write = match seen.channel {
            Channel::Reply { .. } => false,
            _ => seen.native.is_none() || is_followed_task,
        };
        let is_explained = match error {
            Some(error) => error.class() != ErrorClass::InFlight && !seen.word.may_follow_a_booking(),
            None => *state != State::Failed || self.op.state == State::Failed,
        };
        speaks_for_the_write && is_explained
    }

    fn same_buy_again(
        &mut self,
        winner: &Settlement,
        commitment: &Commitment,
        seen: &Observation,
    ) -> Verdict {
        let content = commitment.artifacts.unwrap_or(commitment.fingerprint);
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
        self.op.settlement = Some(Settlement { content: Some(content), ..winner.clone() });
        self.keep = Keep::Latest;
        self.events.push(EventKind::Revised);
        self.note("observation", "The seller shows the same commitment with other content.");
        Verdict::Accepted
    }
}
