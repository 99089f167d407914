//! Native A2A pushes. A push is a snapshot, and may be stale even when it is terminal.

use adcp_ledger_protocol::TaskStatus;

use super::{Continuation, Native, Observation, Open, Settlement, Step, Verdict, Word};

const NO_NEWER: &str = "A push was no newer than the Task that we hold.";
const NOT_FOLLOWED: &str = "A push named a Task that is not the one followed.";

impl<P> Step<'_, P> {
    fn followed(&self, native: &Native) -> Option<&Continuation> {
        self.op.continuation.as_ref().filter(|task| task.task_id == native.task_id)
    }

    fn follow_pushed_task(&mut self, native: &Native) -> Verdict {
        let attempt = (self.op.attempts == 1).then_some(1);
        self.op.continuation = Some(Continuation { attempt, ..Continuation::new(native) });
        self.check_push()
    }

    fn check_push(&mut self) -> Verdict {
        self.op.agenda.ask.get_task = true;
        self.news(Some(self.now));
        self.aside(Verdict::Hint, "A push came, to be confirmed with GetTask.")
    }
}

impl Step<'_, Open> {
    pub(super) fn push(&mut self, seen: &Observation) -> Verdict {
        let Some(native) = &seen.native else { return Verdict::Stale };
        let Some(task) = self.followed(native) else {
            // Each resend that is turned away pushes a failed Task of its own, which must not displace the real one.
            let is_only_an_error = native.state == TaskStatus::Failed
                && self.op.continuation.as_ref().is_some_and(Continuation::is_confirmed);
            // With one attempt, no other Task can have been given this operation's URL and secret.
            let may_be_the_outcome = native.state != TaskStatus::Failed || self.op.attempts == 1;
            if seen.word.is_terminal() && may_be_the_outcome && self.op.has_open_task() {
                return self.ended_under_another_task(seen);
            }
            return match self.op.has_handle() || self.phase.is_unsent() || is_only_an_error {
                true => self.aside(Verdict::Stale, NOT_FOLLOWED),
                false => self.follow_pushed_task(native),
            };
        };
        if task.is_ahead_of(native) {
            return self.aside(Verdict::Stale, NO_NEWER);
        }
        let is_trusted = self.policy.serializes_terminal_writes && native.revision.is_some() && task.open;
        let is_whole = matches!(seen.word, Word::Completed(_) | Word::Ended { .. });
        match is_trusted && is_whole && task.is_confirmed() {
            true if self.is_resuming() => {
                self.aside(Verdict::NotYet, "A terminal push came while a resume was in flight.")
            }
            true => self.learn(seen),
            false => self.check_push(),
        }
    }

    /// Some sellers push their decision under an id that `GetTask` does not know, and never move the Task itself.
    fn ended_under_another_task(&mut self, seen: &Observation) -> Verdict {
        if let Word::Ended { error: error @ Some(_), .. } = &seen.word {
            self.op.error.clone_from(error);
        }
        self.phase.is_said_to_be_over = true;
        self.cue();
        self.aside(Verdict::Hint, "A push under another Task's id says that it is over, and proves nothing.")
    }
}

impl Step<'_, Settlement> {
    pub(super) fn push(&mut self, seen: &Observation) -> Verdict {
        let Some(native) = &seen.native else { return Verdict::Stale };
        let Some(task) = self.followed(native) else {
            // A push alone never raises a dispute, but one that names a buy beside the winner is worth a readback.
            if matches!(&seen.word, Word::Completed(pushed) if pushed.media_buy_id != self.phase.media_buy_id)
            {
                self.look_for_a_hidden_buy();
            }
            if self.op.has_handle() || self.op.continuation.is_some() {
                return self.aside(Verdict::Stale, NOT_FOLLOWED);
            }
            self.op.agenda.tries = 0;
            return self.follow_pushed_task(native);
        };
        let is_another_ending =
            native.state.is_terminal() && task.state.is_terminal() && native.state != task.state;
        let is_known = native.revision.is_some() && native.revision == task.revision;
        if task.is_ahead_of(native) || (is_known && !is_another_ending) {
            return self.aside(Verdict::Stale, NO_NEWER);
        }
        self.op.agenda.tries = 0;
        self.check_push()
    }
}
