//! What callbacks and polls do to an operation that the seller may have.

use adcp_ledger_protocol::TaskStatus;

use super::{
    Channel, Continuation, Intent, Native, Observation, Open, Progress, Purpose, Reason, Resend, Silence,
    State, Step, Uncertain, Verdict, Word, Work,
};
use crate::rules::ids::{Digest, MediaBuyId};

pub(super) const UNADDRESSED: &str = "A callback named neither the operation nor a bound task.";
pub(super) const ANOTHER_TASK: &str = "The seller named another task than the bound one.";

impl<P> Step<'_, P> {
    /// A callback that does not name the operation counts only under the bound task id.
    pub(super) fn is_unaddressed(&self, addressed: bool, seen: &Observation) -> bool {
        !addressed && (self.op.seller_task_id.is_none() || seen.task_id.is_none())
    }

    pub(super) fn names_another_seller_task(&self, seen: &Observation) -> bool {
        matches!((&self.op.seller_task_id, &seen.task_id), (Some(bound), Some(named)) if bound != named)
    }

    pub(super) fn names_another_task(&self, seen: &Observation) -> bool {
        let followed = self.op.continuation.as_ref().zip(seen.native.as_ref());
        self.names_another_seller_task(seen)
            || followed.is_some_and(|(task, native)| task.task_id != native.task_id)
    }

    /// Whether the answer to a poll or a `GetTask` says something new enough about our own task.
    pub(super) fn is_usable_answer(&self, seen: &Observation) -> bool {
        let followed = self.op.continuation.as_ref().zip(seen.native.as_ref());
        !self.names_another_task(seen)
            && !followed.is_some_and(|(task, native)| task.is_ahead_of(native))
            && !matches!(seen.word, Word::Silent { .. } | Word::Irrelevant)
    }

    pub(super) fn strike_question(&mut self, asked: Work) {
        match asked {
            Work::Poll => self.op.agenda.ask.poll = false,
            _ => self.op.agenda.ask.get_task = false,
        }
    }
}

impl Step<'_, Open> {
    pub(super) fn callback(&mut self, addressed: bool, seen: &Observation) -> Verdict {
        if self.is_unaddressed(addressed, seen) {
            // The reply that binds a task id may be on its way, but a callback with nothing in it is not worth a retry.
            let is_empty = seen.word == Word::Unusable { media_buy_id: None };
            return self.hint(seen, if is_empty { Verdict::Hint } else { Verdict::NotYet }, UNADDRESSED);
        }
        if seen.word.is_terminal() && self.is_resuming() {
            return self.aside(Verdict::NotYet, "A terminal callback came while a resume was in flight.");
        }
        match &seen.word {
            Word::Irrelevant => self.hint(seen, Verdict::Hint, "A callback said nothing usable."),
            _ => self.learn(seen),
        }
    }

    pub(super) fn is_resuming(&self) -> bool {
        self.phase.lease.is_some_and(|lease| lease.purpose == Purpose::Resume && lease.until > self.now)
    }

    /// Applies a word about the seller's task, from any channel that is authoritative for it.
    pub(super) fn learn(&mut self, seen: &Observation) -> Verdict {
        if self.names_another_seller_task(seen) {
            return self.hint(seen, Verdict::Conflict, ANOTHER_TASK);
        }
        let newly_bound = self.op.seller_task_id.is_none() && seen.task_id.is_some();
        if newly_bound {
            self.op.seller_task_id.clone_from(&seen.task_id);
        }
        let status_changed = seen.native.as_ref().is_some_and(|native| self.follow(native, seen));
        self.phase.holds = Default::default();
        if let Progress::Uncertain(uncertain) = &mut self.phase.progress {
            uncertain.resend = Resend::Never;
        }
        let verdict = match &seen.word {
            Word::Completed(_) if self.is_being_resent() || self.was_resent_after(seen.channel) => {
                self.aside(Verdict::NotYet, "An earlier attempt's result came while a resend was under way.")
            }
            Word::Completed(commitment) => self.complete(commitment, seen),
            Word::Unconfirmed(buy) => self.await_confirmation(buy, seen),
            Word::Approved(buy) => {
                self.phase.approved_at.get_or_insert(self.now);
                self.await_confirmation(buy, seen)
            }
            Word::Ended { .. } | Word::Unusable { .. } | Word::Equivocal(_) => self.end(seen),
            Word::Open(state) => self.progress(*state, seen),
            Word::Paused { .. } => self.pause(seen, status_changed),
            Word::Irrelevant | Word::Silent { .. } => Verdict::Stale,
        };
        if newly_bound && self.op.agenda.next_try.is_none() && self.winner.is_none() {
            self.op.agenda.next_try = Some(self.next_question());
        }
        verdict
    }

    /// Keeps a word that cannot be taken as it is, and asks the seller instead.
    pub(super) fn hint(&mut self, seen: &Observation, verdict: Verdict, note: &'static str) -> Verdict {
        self.weigh_claim(&seen.word);
        if !self.phase.is_unsent() {
            self.cue();
        }
        self.aside(verdict, note)
    }

    /// A word that cannot settle may still speak of an effect, whatever the attempts' replies suggest.
    fn weigh_claim(&mut self, word: &Word) {
        let known = (self.phase.claimed_effect, self.op.claimed_buys.len());
        if self.claim(word) || matches!(word, Word::Unconfirmed(_) | Word::Approved(_)) {
            self.suspect_unrecorded_attempt();
        }
        // Each new claim keeps its evidence, however many idle entries there have been.
        if known != (self.phase.claimed_effect, self.op.claimed_buys.len()) {
            self.note("observation", "The seller spoke of an effect, in a message that cannot settle.");
        }
    }

    /// Records the A2A Task that carried a word. Returns whether its status is new.
    fn follow(&mut self, native: &Native, seen: &Observation) -> bool {
        let known = self.op.continuation.take().filter(|task| task.task_id == native.task_id);
        let status_changed = known.as_ref().is_none_or(|task| task.status != native.status);
        let mut task = known.unwrap_or_else(|| Continuation::new(native));
        if let Channel::Reply { attempt } = seen.channel {
            task.attempt = Some(attempt);
        }
        // An artifact can trail a terminal state, so a Task that is over and has said nothing is asked again.
        let said_nothing =
            matches!(seen.word, Word::Unusable { media_buy_id: None } | Word::Ended { error: None, .. });
        task.open = !native.state.is_terminal() || said_nothing;
        task.holds_key |= native.state.is_pause() || (seen.replayed && !native.state.is_terminal());
        task.context_id = native.context_id.clone().or(task.context_id);
        (task.state, task.status) = (native.state, native.status);
        task.revision = task.revision.max(native.revision);
        self.op.continuation = Some(task);
        status_changed
    }

    /// Whether an open status is older than what is known, by the seller's own clock.
    pub(super) fn is_outdated(&self, seen: &Observation) -> bool {
        let asked_just_now = matches!(seen.channel, Channel::Poll { .. } | Channel::GetTask { .. });
        let older = matches!((seen.at, self.phase.observed_at), (Some(at), Some(known)) if at < known);
        self.phase.progress == Progress::Over || (older && !asked_just_now)
    }

    fn progress(&mut self, state: State, seen: &Observation) -> Verdict {
        let goes_back = match self.phase.progress {
            Progress::Working => state == State::Submitted,
            Progress::Unconfirmed { .. } => true,
            _ => false,
        };
        if self.is_outdated(seen) || goes_back {
            return self.unchanged(seen, Verdict::Stale, "An older status changed nothing.");
        }
        // A pause ends only on the word of the channel that can see it, given after it began.
        let can_end_pause = match seen.channel {
            Channel::Resume { .. } | Channel::GetTask { .. } => true,
            Channel::Poll { .. } => !self.op.has_open_task(),
            Channel::Reply { .. } | Channel::Callback { .. } | Channel::Push => false,
        };
        if self.phase.pause().is_some() && !can_end_pause {
            if matches!(seen.channel, Channel::Callback { .. }) {
                self.ask_about_task();
            }
            return self.unchanged(seen, Verdict::Stale, "An open status did not end the pause.");
        }
        self.phase.observed_at = self.phase.observed_at.max(seen.at);
        if self.phase.state() == state {
            return self.unchanged(seen, Verdict::Duplicate, "The seller repeated the task's status.");
        }
        let (progress, note) = match state {
            State::Working => (Progress::Working, "The seller is working on it."),
            _ => (Progress::Submitted, "The seller has it."),
        };
        self.note("observation", note);
        self.rest_with_seller(progress);
        Verdict::Accepted
    }

    /// The seller has named the buy without committing to it, so the buy is read back until it shows an answer.
    fn await_confirmation(&mut self, buy: &MediaBuyId, seen: &Observation) -> Verdict {
        if *self.phase.named_buy.get_or_insert_with(|| buy.clone()) != *buy {
            self.remember_buy(Some(buy));
        }
        if matches!(self.phase.progress, Progress::Unconfirmed { .. } | Progress::Over) {
            return self.unchanged(seen, Verdict::Duplicate, "The seller has still not confirmed it.");
        }
        self.note("observation", format!("The seller names media buy {buy:?}, and has not confirmed it."));
        self.rest_with_seller(Progress::Unconfirmed { is_listed: false });
        self.op.agenda.ask.read_back = self.can_read_back();
        self.op.agenda.next_try = Some(self.next_question());
        Verdict::Accepted
    }

    /// Moves to a state in which the seller has the task.
    pub(super) fn rest_with_seller(&mut self, progress: Progress) {
        if let Progress::Uncertain(Uncertain { first_sent_at: Some(at), .. }) = self.phase.progress {
            self.phase.taken_within = u32::try_from(self.now.duration_since(at).as_secs() + 1).ok();
        }
        self.move_to(progress);
        (self.op.error, self.op.agenda.tries, self.op.agenda.ask.read_back) = (None, 0, false);
        self.news(Some(self.next_question()));
    }

    pub(super) fn move_to(&mut self, progress: Progress) {
        self.op.continuation.iter_mut().for_each(|task| task.input = None);
        let phase = &mut self.phase;
        (phase.progress, phase.holds, phase.obstacle, phase.waits_for) =
            (progress, Default::default(), None, None);
    }

    pub(super) fn ask_about_task(&mut self) {
        match self.op.has_open_task() {
            true => self.op.agenda.ask.get_task = true,
            false => self.op.agenda.ask.poll |= self.op.seller_task_id.is_some(),
        }
        self.news(Some(self.now));
    }

    /// The answer to a poll or a `GetTask`.
    pub(super) fn answer(&mut self, asked: Work, epoch: u32, seen: &Observation) -> Verdict {
        let is_current = epoch == self.op.agenda.epoch;
        if self.names_another_task(seen) {
            self.weigh_claim(&seen.word);
        }
        let is_usable = self.is_usable_answer(seen);
        // The end of a task is final whenever it was asked for. Anything else may have been overtaken.
        if !(is_current || (is_usable && seen.word.is_terminal())) {
            return Verdict::Stale;
        }
        if is_current {
            self.strike_question(asked);
        }
        let verdict = if is_usable { self.task_word(seen) } else { self.unanswered(asked, seen) };
        if is_current && self.winner.is_none() {
            let is_unconfirmed = matches!(self.phase.progress, Progress::Unconfirmed { .. });
            // The seller's task can end while the A2A Task around it stays open, so each round asks both.
            self.op.agenda.ask.poll |= asked == Work::GetTask && self.op.seller_task_id.is_some();
            // A Task that stays `submitted` and names no task of the seller's may never move, whatever is decided.
            let is_mute = self.op.intent == Intent::Purchase
                && self.op.seller_task_id.is_none()
                && seen.native.as_ref().is_some_and(|task| task.state == TaskStatus::Submitted);
            self.op.agenda.ask.read_back |=
                self.can_read_back() && (self.is_in_doubt() || is_unconfirmed || is_mute);
            self.op.agenda.next_try = Some(self.next_question());
        }
        verdict
    }

    /// A Task that we know of only from a push may be a mere error reply, and is weighed as one.
    fn task_word(&mut self, seen: &Observation) -> Verdict {
        self.phase.obstacle = None;
        let (task, is_uncertain) = (self.op.continuation.as_ref(), self.phase.is_uncertain());
        let attempt = task.and_then(|task| task.attempt);
        let is_failed_task = seen.native.is_some() && matches!(seen.word, Word::Ended { .. });
        let is_the_writes_task =
            !is_uncertain && (attempt.is_some() || task.is_some_and(Continuation::is_confirmed));
        if !is_failed_task || is_the_writes_task {
            return self.learn(seen);
        }
        let pushed = self.op.continuation.take();
        self.op.agenda.ask.get_task = false;
        let had_no_answer =
            matches!(&self.phase.progress, Progress::Uncertain(it) if it.resend < Resend::AfterReadback);
        if let Some(attempt) = attempt.filter(|_| self.phase.lease.is_none() && had_no_answer) {
            // An ending with no error is the Task's own word, and counts for the attempt that opened it.
            self.op.continuation = pushed.filter(|_| matches!(seen.word, Word::Ended { error: None, .. }));
            return self.reply(attempt, seen);
        }
        self.some_attempt_failed(&seen.word);
        self.aside(Verdict::Hint, "A Task failed, and it is not known for which attempt.")
    }

    fn unanswered(&mut self, asked: Work, seen: &Observation) -> Verdict {
        // While an A2A Task is open, it alone decides whether the seller still answers.
        if asked == Work::Poll && self.op.has_open_task() {
            return Verdict::Stale;
        }
        let refused = matches!(seen.word, Word::Silent { silence: Silence::Unauthenticated, .. });
        let obstacle = Some(if refused { Reason::CredentialRefused } else { Reason::TaskUnanswered });
        if std::mem::replace(&mut self.phase.obstacle, obstacle) == obstacle {
            return Verdict::Stale;
        }
        self.aside(Verdict::Stale, "The seller did not answer for its task.")
    }
}

impl Continuation {
    pub(super) fn new(native: &Native) -> Self {
        Self {
            task_id: native.task_id.clone(),
            context_id: native.context_id.clone(),
            attempt: None,
            open: false,
            holds_key: false,
            state: TaskStatus::Unknown,
            revision: None,
            status: Digest::default(),
            input: None,
        }
    }

    /// Whether the seller has shown it in an answer, and not only in a push.
    pub(super) fn is_confirmed(&self) -> bool {
        self.state != TaskStatus::Unknown
    }

    pub(super) fn is_ahead_of(&self, native: &Native) -> bool {
        matches!((self.revision, native.revision), (Some(held), Some(shown)) if held > shown)
    }
}
