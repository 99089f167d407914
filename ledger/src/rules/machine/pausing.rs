//! Pauses, and the one sending of each answer.

use adcp_ledger_protocol::{AdcpError, ErrorClass};
use serde_json::Value;

use super::{
    Channel, EventKind, Observation, Open, Pause, Progress, Purpose, Reason, Resume, Silence, Source, State,
    Step, Verdict, Word, ordering::Hindrance,
};
use crate::rules::ids::LeaseId;

impl Step<'_, Open> {
    pub(super) fn pause(&mut self, seen: &Observation, status_changed: bool) -> Verdict {
        let Word::Paused { state, question, details } = &seen.word else { return Verdict::Stale };
        if self.is_outdated(seen) {
            return self.unchanged(seen, Verdict::Stale, "An older status changed nothing.");
        }
        let is_native =
            seen.native.as_ref().is_some_and(|task| task.state.is_pause() && task.context_id.is_some());
        // While an A2A Task is open, only that Task can say which pause it is in.
        if seen.native.is_none() && self.op.has_open_task() {
            if matches!(seen.channel, Channel::Callback { .. }) {
                self.ask_about_task();
            }
            return self.unchanged(seen, Verdict::Hint, "The seller spoke of a pause outside the open Task.");
        }
        let is_new = self.phase.pause().is_none_or(|pause| match (seen.channel, pause.resume) {
            (Channel::Resume { .. }, _) => true,
            (_, Resume::Impossible) => is_native || *state != pause.state,
            (Channel::GetTask { .. }, Resume::Sent) => status_changed,
            (Channel::GetTask { .. }, Resume::Awaited | Resume::Expired) => {
                status_changed
                    && (*state, question, details) != (pause.state, &pause.question, &pause.details)
            }
            _ => false,
        });
        self.phase.observed_at = self.phase.observed_at.max(seen.at);
        if !is_new {
            return self.unchanged(seen, Verdict::Duplicate, "The seller repeated the pause.");
        }
        self.op.pauses += 1;
        let pause = Pause {
            state: *state,
            generation: self.op.pauses,
            question: question.clone(),
            details: details.clone(),
            expires_at: self.after(self.policy.pause_ttl),
            resume: if is_native { Resume::Awaited } else { Resume::Impossible },
        };
        self.effects.events.push(EventKind::Paused);
        self.note("observation", format!("Pause {} began.", self.op.pauses));
        self.rest_with_seller(Progress::Paused(pause));
        Verdict::Accepted
    }

    pub(super) fn expire_pause(&mut self) {
        let Progress::Paused(pause) = &mut self.phase.progress else { return };
        if matches!(pause.resume, Resume::Awaited | Resume::Impossible) && pause.expires_at <= self.now {
            pause.resume = Resume::Expired;
            self.note("timer", "The pause expired.");
            self.ask_a_person("Nothing can move it any more, so a person is asked.");
        }
    }

    /// Why the pause of this generation can be neither answered nor declined.
    fn closed_pause(&mut self, generation: u32) -> Option<&'static str> {
        self.expire_pause();
        let (Progress::Paused(pause), Some(_)) = (&self.phase.progress, &self.op.continuation) else {
            return Some("it is not in a pause that can be resumed");
        };
        match pause.resume {
            _ if pause.generation != generation => Some("the token is not the current pause's"),
            Resume::Impossible => Some("the seller paused without a continuation"),
            Resume::Expired => Some("the pause has expired"),
            Resume::Stored | Resume::Sent => Some("the pause has been answered already"),
            Resume::Awaited => None,
        }
    }

    /// AdCP has no way to answer no, and a seller may take any answer for a yes, so none is ever sent.
    pub(super) fn decline_pause(&mut self, generation: u32) -> Verdict {
        if let Some(why) = self.closed_pause(generation) {
            return Verdict::Declined(why);
        }
        if !self.task_speaks_for_every_attempt() || self.handler_ran() || !self.op.claimed_buys.is_empty() {
            return Verdict::Declined("something may have been booked already, so an operator must find out");
        }
        self.note(
            "action",
            format!("The seller's question {generation} was declined. Nothing was sent to it."),
        );
        let error = AdcpError::new("DECLINED", "The seller's question was declined.");
        self.settle_without_effect(State::Canceled, Source::Operator, Some(error));
        Verdict::Accepted
    }

    pub(super) fn store_resume(&mut self, generation: u32, input: &Value) -> Verdict {
        if let Some(why) = self.closed_pause(generation) {
            return Verdict::Declined(why);
        }
        if let (Progress::Paused(pause), Some(task)) = (&mut self.phase.progress, &mut self.op.continuation) {
            (pause.resume, task.input, self.op.agenda.tries) = (Resume::Stored, Some(input.clone()), 0);
        }
        self.note("action", format!("The answer to pause {generation} was stored."));
        self.news(Some(self.now));
        Verdict::Accepted
    }

    pub(super) fn begin_resume(&mut self, lease: LeaseId) -> Verdict {
        if self.has_lease(lease) {
            return self.renew(lease);
        }
        if self.phase.lease.is_some() || self.phase.resume() != Some(Resume::Stored) {
            return Verdict::Declined("no answer is waiting to be sent");
        }
        let resume = match self.hindrance() {
            Some(wait @ Hindrance::Wait(..)) => return self.hinder(wait),
            Some(Hindrance::Never(_)) => Resume::Expired,
            None => Resume::Sent,
        };
        if let Progress::Paused(pause) = &mut self.phase.progress {
            pause.resume = resume;
        }
        if resume == Resume::Expired {
            self.phase.obstacle = None;
            self.ask_a_person("The answer is not sent, since another operation has taken this one's place.");
            return Verdict::Declined("it may no longer be sent");
        }
        self.note("attempt", format!("The resume of pause {} began.", self.op.pauses));
        self.grant(lease, Purpose::Resume)
    }

    pub(super) fn resume_reply(&mut self, lease: LeaseId, seen: &Observation) -> Verdict {
        if !self.has_lease(lease) {
            return self.hint(seen, Verdict::Hint, "The reply to a resume came after its lease was lost.");
        }
        self.phase.lease = None;
        self.op.agenda.next_try = Some(self.now);
        let ended_the_task = seen.native.as_ref().is_some_and(|task| task.state.is_terminal());
        let obstacle = match &seen.word {
            Word::Silent { silence: Silence::NotSent | Silence::TurnedAway, .. } => {
                Some(Reason::TaskUnanswered)
            }
            Word::Silent { silence: Silence::Unauthenticated, .. } => Some(Reason::CredentialRefused),
            Word::Silent { .. } | Word::Irrelevant => None,
            // An error that leaves the Task open is about this call. The seller may yet complete the write.
            Word::Ended { error, .. } if !ended_the_task => {
                self.op.error.clone_from(error);
                match error.as_ref().map(AdcpError::class) {
                    Some(ErrorClass::NotNow) => Some(Reason::TaskUnanswered),
                    Some(ErrorClass::Unauthenticated) => Some(Reason::CredentialRefused),
                    _ => None,
                }
            }
            _ => {
                self.phase.obstacle = None;
                return self.learn(seen);
            }
        };
        match obstacle {
            Some(obstacle) => self.resume_later(obstacle, seen),
            None => {
                self.note("observation", "The resume may have arrived, so it is not sent again.");
                self.ask_about_task();
            }
        }
        Verdict::Accepted
    }

    /// A resume that provably did not arrive is tried again, for as long as its pause lasts.
    fn resume_later(&mut self, obstacle: Reason, seen: &Observation) {
        let Progress::Paused(pause) = &mut self.phase.progress else { return };
        if pause.expires_at <= self.now {
            pause.resume = Resume::Awaited;
            return self.expire_pause();
        }
        pause.resume = Resume::Stored;
        self.phase.obstacle = Some(obstacle);
        self.note("observation", "The resume provably did not arrive, so it will be tried again.");
        self.retry_later(seen.word.retry_after());
    }
}
