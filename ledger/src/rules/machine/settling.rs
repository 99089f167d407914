//! The first authoritative outcome wins.

use std::time::Duration;

use adcp_ledger_protocol::{AdcpError, ErrorClass};

use super::{
    Channel, Commitment, EventKind, Intent, Keep, Observation, Open, Progress, Settlement, Source, State,
    Step, Verdict, Word,
};
use crate::rules::ids::{Digest, MediaBuyId};

/// Bounds the lists that a seller can add to.
pub(super) const MAX_RIVALS: usize = 32;

/// How long after an open A2A Task ends it is asked once more, for an artifact that trails the ending.
const TRAILING_ARTIFACT_WAIT: Duration = Duration::from_secs(5);

pub(super) fn failure_fingerprint(state: State, error: Option<&AdcpError>) -> Digest {
    Digest::of(&[b"no effect", error.map_or(state.as_str(), AdcpError::code).as_bytes()])
}

impl Commitment {
    /// A commitment known only by its media buy.
    pub fn of_buy(media_buy_id: Option<&MediaBuyId>) -> Self {
        let fingerprint = Digest::of(&[b"media buy", media_buy_id.map_or(&[], |id| id.as_bytes())]);
        Self { fingerprint, media_buy_id: media_buy_id.cloned(), ..Self::default() }
    }
}

impl<P> Step<'_, P> {
    pub(super) fn remember_buy(&mut self, buy: Option<&MediaBuyId>) {
        let buys = &mut self.op.claimed_buys;
        if let Some(buy) = buy.filter(|buy| buys.len() < MAX_RIVALS && !buys.contains(buy)) {
            buys.push(buy.clone());
        }
    }
}

impl Step<'_, Open> {
    pub(super) fn complete(&mut self, commitment: &Commitment, seen: &Observation) -> Verdict {
        let is_push_waiting = self.op.agenda.ask.get_task;
        let was_followed =
            matches!(seen.channel, Channel::GetTask { .. }) && !self.policy.serializes_terminal_writes;
        self.settle_completed(commitment, seen.channel.source());
        if is_push_waiting || was_followed {
            self.op.agenda.ask.get_task = true;
            self.op.agenda.next_try =
                Some(if is_push_waiting { self.now } else { self.after(TRAILING_ARTIFACT_WAIT) });
        }
        Verdict::Accepted
    }

    pub(super) fn settle_completed(&mut self, commitment: &Commitment, source: Source) {
        (self.op.error, self.effects.keep) = (None, Keep::Result);
        if self.op.intent == Intent::Purchase && !commitment.is_amendment {
            self.effects.owns.extend(commitment.media_buy_id.clone());
        }
        self.settle(State::Completed, source, commitment.clone());
    }

    pub(super) fn settle_without_effect(&mut self, state: State, source: Source, error: Option<AdcpError>) {
        let fingerprint = failure_fingerprint(state, error.as_ref());
        self.op.error = error;
        self.settle(state, source, Commitment { fingerprint, ..Commitment::default() });
    }

    fn settle(&mut self, state: State, source: Source, outcome: Commitment) {
        let Commitment { fingerprint, media_buy_id, artifacts: content, .. } = outcome;
        let standing_stop = self.op.wanted_stop.map(|wanted| wanted.stop);
        let (at, dispute) = (self.now, Default::default());
        self.winner = Some(Settlement {
            state,
            at,
            source,
            fingerprint,
            media_buy_id,
            content,
            standing_stop,
            dispute,
        });
        self.op.continuation.iter_mut().for_each(|task| task.input = None);
        (self.op.agenda.ask, self.op.agenda.tries) = Default::default();
        self.news(None);
        self.effects.events.push(EventKind::Settled);
        self.note("settlement", format!("Settled as {state}."));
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
            self.phase.named_buy.get_or_insert_with(|| named.clone());
        }
        // A listed buy that awaits confirmation says more than a task that has ended, and is read back anyway.
        if matches!(self.phase.progress, Progress::Over | Progress::Unconfirmed { is_listed: true }) {
            self.phase.is_said_to_be_over |= matches!(seen.word, Word::Ended { .. });
            self.unchanged(seen, Verdict::NotYet, "The seller again gave no result that proves the outcome.");
        } else {
            self.move_to(Progress::Over);
            self.note(
                "observation",
                "The seller says that it is over, with no result that proves the outcome.",
            );
            self.news(Some(self.now));
        }
        if seen.channel.source() != Source::Poll {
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
                let is_the_awaited_answer = matches!(self.phase.progress, Progress::Unconfirmed { .. });
                *state != State::Failed && (is_whole_task || is_the_awaited_answer) && !self.handler_ran()
            }
        }
    }

    /// An A2A Task is one invocation. Until it has shown that it holds the key, it speaks for no other.
    pub(super) fn task_speaks_for_every_attempt(&self) -> bool {
        let Some(task) = &self.op.continuation else { return false };
        task.holds_key || self.phase.unaccounted.iter().all(|attempt| Some(*attempt) == task.attempt)
    }

    pub(super) fn handler_ran(&self) -> bool {
        self.op.error.as_ref().is_some_and(|error| error.class() == ErrorClass::HandlerRan)
    }

    /// Remembers that a word spoke of an effect. Returns whether it did.
    pub(super) fn claim(&mut self, word: &Word) -> bool {
        let (Word::Completed(Commitment { media_buy_id, .. }) | Word::Unusable { media_buy_id }) = word
        else {
            return false;
        };
        self.phase.claimed_effect = true;
        self.remember_buy(media_buy_id.as_ref());
        true
    }
}
