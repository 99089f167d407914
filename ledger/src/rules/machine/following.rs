//! What callbacks, pushes, polls and readbacks do to an operation that the seller may have.

use adcp_ledger_protocol::TaskStatus;

use super::{
    Channel, Continuation, Digest, Finding, Kind, Native, Observation, Purpose, Reason, Resend, Silence,
    Source, State, Step, Verdict, Word, Work,
};

impl Step<'_> {
    pub(super) fn callback(&mut self, addressed: bool, seen: &Observation) -> Verdict {
        if !addressed && (self.op.seller_task_id.is_none() || seen.task_id.is_none()) {
            // It counts only under the bound task id, and the reply that binds one may be on its way.
            return self.hint(
                seen,
                Verdict::NotYet,
                "A callback named neither the operation nor a bound task.",
            );
        }
        if seen.word.is_terminal() && self.is_resuming() {
            return self.aside(Verdict::NotYet, "A terminal callback came while a resume was in flight.");
        }
        match &seen.word {
            Word::Irrelevant => self.hint(seen, Verdict::Hint, "A callback said nothing usable."),
            _ => self.learn(seen),
        }
    }

    fn is_resuming(&self) -> bool {
        self.op.lease.is_some_and(|lease| lease.purpose == Purpose::Resume && lease.until > self.now)
    }

    /// Applies a word about the seller's task, from any channel that is authoritative for it.
    pub(super) fn learn(&mut self, seen: &Observation) -> Verdict {
        if self.names_another_seller_task(seen) {
            return self.hint(seen, Verdict::Conflict, "The seller named another task than the bound one.");
        }
        if self.op.is_settled() {
            return self.after_settlement(seen);
        }
        let newly_bound = self.op.seller_task_id.is_none() && seen.task_id.is_some();
        if newly_bound {
            self.op.seller_task_id.clone_from(&seen.task_id);
        }
        let status_changed = seen.native.as_ref().is_some_and(|native| self.follow(native, seen));
        (self.op.resend, self.op.held) = (Resend::Never, false);
        let verdict = match &seen.word {
            Word::Completed(commitment) => self.complete(commitment, seen),
            Word::Ended { .. } | Word::Unusable { .. } => self.end(seen),
            Word::Open(state) => self.progress(*state, seen),
            Word::Paused { .. } => self.pause(seen, status_changed),
            Word::Irrelevant | Word::Silent { .. } => Verdict::Stale,
        };
        if newly_bound && self.op.next_try.is_none() {
            self.op.next_try = self.next_question();
        }
        verdict
    }

    /// Keeps a word that cannot be taken as it is, and asks the seller instead.
    pub(super) fn hint(&mut self, seen: &Observation, verdict: Verdict, note: &'static str) -> Verdict {
        if self.op.is_settled() {
            if self.contradicts_winner(&seen.word) {
                return Verdict::Conflict;
            }
            let may_hide_a_second_buy = !seen.word.is_terminal() || seen.word.may_follow_a_booking();
            if verdict == Verdict::Conflict && may_hide_a_second_buy {
                self.read_back_after_settlement();
            }
            return self.aside(if verdict == Verdict::NotYet { Verdict::Stale } else { verdict }, note);
        }
        self.weigh_claim(&seen.word);
        if self.op.state != State::Staged {
            self.cue();
        }
        self.aside(verdict, note)
    }

    /// A word that cannot settle may still speak of an effect, whatever the attempts' replies suggest.
    fn weigh_claim(&mut self, word: &Word) {
        if self.op.is_settled() {
            self.contradicts_winner(word);
            return;
        }
        let known = (self.op.claimed_effect, self.op.claimed_buys.len());
        if self.claim(word) {
            self.suspect_unrecorded_attempt();
        }
        // Each new claim keeps its evidence, however many idle entries there have been.
        if known != (self.op.claimed_effect, self.op.claimed_buys.len()) {
            self.note("observation", "The seller spoke of an effect, in a message that cannot settle.");
        }
    }

    /// From now on no reply can prove that the write never ran.
    pub(super) fn suspect_unrecorded_attempt(&mut self) {
        if !self.op.unaccounted.contains(&0) {
            self.op.unaccounted.insert(0, 0);
        }
        self.op.first_sent_at.get_or_insert(self.op.created_at);
        if self.op.state == State::Staged {
            self.op.state = State::DispatchUncertain;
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
        let older = matches!((seen.at, self.op.observed_at), (Some(at), Some(known)) if at < known);
        self.op.state == State::TerminalResultPending || (older && !asked_just_now)
    }

    fn progress(&mut self, state: State, seen: &Observation) -> Verdict {
        if self.is_outdated(seen) || (self.op.state, state) == (State::Working, State::Submitted) {
            return self.unchanged(seen, Verdict::Stale, "An older status changed nothing.");
        }
        // A pause ends only on the word of the channel that can see it, given after it began.
        let can_end_pause = match seen.channel {
            Channel::Resume { .. } | Channel::GetTask { .. } => true,
            Channel::Poll { .. } => !self.op.has_open_task(),
            Channel::Reply { .. } | Channel::Callback { .. } | Channel::Push => false,
        };
        if self.op.pause.is_some() && !can_end_pause {
            if matches!(seen.channel, Channel::Callback { .. }) {
                self.ask_about_task();
            }
            return self.unchanged(seen, Verdict::Stale, "An open status did not end the pause.");
        }
        self.op.observed_at = self.op.observed_at.max(seen.at);
        if self.op.state == state {
            return self.unchanged(seen, Verdict::Duplicate, "The seller repeated the task's status.");
        }
        self.note(
            "observation",
            if state == State::Working { "The seller is working on it." } else { "The seller has it." },
        );
        self.leave_pause();
        self.open(state);
        Verdict::Accepted
    }

    /// Moves to a state in which the seller has the task.
    pub(super) fn open(&mut self, state: State) {
        let op = &mut self.op;
        (op.state, op.obstacle, op.error, op.tries, op.errands.read_back) = (state, None, None, 0, false);
        self.news(self.next_question());
    }

    /// Routine answers leave no history; what the seller volunteers does.
    pub(super) fn unchanged(&mut self, seen: &Observation, verdict: Verdict, note: &'static str) -> Verdict {
        if seen.channel.source() == Source::Poll { verdict } else { self.aside(verdict, note) }
    }

    pub(super) fn ask_about_task(&mut self) {
        match self.op.has_open_task() {
            true => self.op.errands.get_task = true,
            false => self.op.errands.poll |= self.op.seller_task_id.is_some(),
        }
        self.news(Some(self.now));
    }

    /// The answer to a poll or a `GetTask`.
    pub(super) fn answer(&mut self, asked: Work, epoch: u32, seen: &Observation) -> Verdict {
        let is_current = epoch == self.op.epoch;
        let is_about_another = self.names_another_task(seen);
        if is_about_another {
            self.weigh_claim(&seen.word);
        }
        let is_behind = match (&self.op.continuation, &seen.native) {
            (Some(task), Some(native)) => task.is_ahead_of(native),
            _ => false,
        };
        let is_usable =
            !is_about_another && !is_behind && !matches!(seen.word, Word::Silent { .. } | Word::Irrelevant);
        // The end of a task is final whenever it was asked for. Anything else may have been overtaken.
        let is_final = is_usable && seen.word.is_terminal();
        if !is_current && !is_final {
            return Verdict::Stale;
        }
        let was_settled = self.op.is_settled();
        if was_settled && !is_usable {
            self.retry_errands_after_settlement();
            return Verdict::Stale;
        }
        if is_current {
            match asked {
                Work::Poll => self.op.errands.poll = false,
                _ => self.op.errands.get_task = false,
            }
        }
        let verdict = if is_usable { self.task_word(seen) } else { self.unanswered(asked, seen) };
        let has_just_settled = self.op.is_settled() && !was_settled;
        if is_current && !has_just_settled {
            // The seller's task can end while the A2A Task around it stays open, so each round asks both.
            self.op.errands.poll |=
                asked == Work::GetTask && self.op.seller_task_id.is_some() && !was_settled;
            self.op.errands.read_back |= self.can_read_back() && self.op.is_in_doubt();
            self.op.next_try = self.next_question();
        }
        verdict
    }

    fn names_another_task(&self, seen: &Observation) -> bool {
        let followed = self.op.continuation.as_ref().zip(seen.native.as_ref());
        self.names_another_seller_task(seen)
            || followed.is_some_and(|(task, native)| task.task_id != native.task_id)
    }

    fn names_another_seller_task(&self, seen: &Observation) -> bool {
        matches!((&self.op.seller_task_id, &seen.task_id), (Some(bound), Some(named)) if bound != named)
    }

    /// A Task that we know of only from a push may be a mere error reply, and is weighed as one.
    fn task_word(&mut self, seen: &Observation) -> Verdict {
        self.op.obstacle = None;
        let (task, is_undecided) = (self.op.continuation.as_ref(), self.op.is_undecided());
        let attempt = task.and_then(|task| task.attempt);
        let is_failed_task = seen.native.is_some() && matches!(seen.word, Word::Ended { .. });
        let is_the_writes_task =
            !is_undecided && (attempt.is_some() || task.is_some_and(Continuation::is_confirmed));
        if !is_failed_task || is_the_writes_task || self.op.is_settled() {
            return self.learn(seen);
        }
        let pushed = self.op.continuation.take();
        self.op.errands.get_task = false;
        if let Some(attempt) =
            attempt.filter(|_| self.op.lease.is_none() && self.op.resend == Resend::Allowed)
        {
            // An ending with no error is the Task's own word, and counts for the attempt that opened it.
            self.op.continuation = pushed.filter(|_| matches!(seen.word, Word::Ended { error: None, .. }));
            return self.reply(attempt, seen);
        }
        if is_undecided {
            self.some_attempt_failed(&seen.word);
        }
        self.aside(Verdict::Hint, "A Task failed, and it is not known for which attempt.")
    }

    fn unanswered(&mut self, asked: Work, seen: &Observation) -> Verdict {
        // While an A2A Task is open, it alone decides whether the seller still answers.
        if asked == Work::Poll && self.op.has_open_task() {
            return Verdict::Stale;
        }
        let refused = matches!(seen.word, Word::Silent { silence: Silence::Unauthenticated, .. });
        let obstacle = Some(if refused { Reason::CredentialRefused } else { Reason::TaskUnanswered });
        if std::mem::replace(&mut self.op.obstacle, obstacle) == obstacle {
            return Verdict::Stale;
        }
        self.aside(Verdict::Stale, "The seller did not answer for its task.")
    }

    /// A push is a snapshot, and may be stale even when it is terminal.
    pub(super) fn push(&mut self, seen: &Observation) -> Verdict {
        let Some(native) = &seen.native else { return Verdict::Stale };
        let Some(task) = self.op.continuation.as_ref().filter(|task| task.task_id == native.task_id) else {
            self.look_for_second_buy(&seen.word);
            return self.push_for_unknown_task(native);
        };
        let another_ending =
            native.state.is_terminal() && task.state.is_terminal() && native.state != task.state;
        let nothing_new =
            self.op.is_settled() && native.revision.is_some() && native.revision == task.revision;
        if task.is_ahead_of(native) || (nothing_new && !another_ending) {
            return self.aside(Verdict::Stale, "A push was no newer than the Task that we hold.");
        }
        let trusted = self.policy.serializes_terminal_writes && native.revision.is_some() && task.open;
        let is_whole = matches!(seen.word, Word::Completed(_) | Word::Ended { .. });
        if trusted && is_whole && task.is_confirmed() && !self.op.is_settled() {
            if self.is_resuming() {
                return self.aside(Verdict::NotYet, "A terminal push came while a resume was in flight.");
            }
            return self.learn(seen);
        }
        self.check_push()
    }

    /// A push alone never raises a dispute, but one that names a buy beside the winner is worth a readback.
    fn look_for_second_buy(&mut self, word: &Word) {
        let (Some(winner), Word::Completed(pushed)) = (&self.op.settlement, word) else { return };
        if pushed.media_buy_id != winner.media_buy_id {
            self.read_back_after_settlement();
        }
    }

    pub(super) fn read_back_after_settlement(&mut self) {
        if self.op.kind == Kind::Purchase {
            (self.op.errands.read_back, self.op.tries) = (true, 0);
            self.news(Some(self.now));
        }
    }

    fn push_for_unknown_task(&mut self, native: &Native) -> Verdict {
        // Each resend that is turned away pushes a failed Task of its own, which must not displace the real one.
        let is_only_an_error = native.state == TaskStatus::Failed
            && self.op.continuation.as_ref().is_some_and(Continuation::is_confirmed);
        if self.op.has_handle() || self.op.state == State::Staged || is_only_an_error {
            return self.aside(Verdict::Stale, "A push named a Task that is not the one followed.");
        }
        if self.op.is_settled() && self.op.continuation.is_some() {
            return self.aside(Verdict::Stale, "A push named another Task than the winner's.");
        }
        let attempt = (self.op.attempts == 1).then_some(1);
        self.op.continuation = Some(Continuation { attempt, ..Continuation::new(native) });
        self.check_push()
    }

    fn check_push(&mut self) -> Verdict {
        self.op.errands.get_task = true;
        if self.op.is_settled() {
            self.op.tries = 0;
        }
        self.news(Some(self.now));
        self.aside(Verdict::Hint, "A push came, to be confirmed with GetTask.")
    }

    pub(super) fn read_back(&mut self, epoch: u32, finding: &Finding) -> Verdict {
        let is_current = epoch == self.op.epoch;
        match finding {
            Finding::Found(buys) => self.found(buys),
            Finding::Miss { lead } if lead.is_some() && *lead != self.op.lead && !self.op.is_settled() => {
                self.op.lead.clone_from(lead);
                self.aside(Verdict::Hint, "A readback found a lead, which proves nothing.");
            }
            Finding::Failed if is_current && self.op.is_settled() => {
                self.retry_errands_after_settlement();
                return Verdict::Accepted;
            }
            Finding::Miss { .. } | Finding::Failed => {}
        }
        if !is_current {
            return Verdict::Stale;
        }
        self.op.errands.read_back = false;
        if *finding == (Finding::Miss { lead: None }) && self.op.resend == Resend::AfterReadback {
            self.op.resend = Resend::Allowed;
            self.note("observation", "A readback found no trace of it, so it may be sent again.");
        }
        if *finding != Finding::Failed {
            self.op.obstacle.take_if(|obstacle| *obstacle == Reason::NotAuthorized);
        }
        self.op.next_try = if self.may_send() { Some(self.now) } else { self.next_question() };
        Verdict::Accepted
    }
}

impl Continuation {
    fn new(native: &Native) -> Self {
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
            newer: Default::default(),
        }
    }

    /// Whether the seller has shown it in an answer, and not only in a push.
    pub(super) fn is_confirmed(&self) -> bool {
        self.state != TaskStatus::Unknown
    }

    fn is_ahead_of(&self, native: &Native) -> bool {
        matches!((self.revision, native.revision), (Some(held), Some(shown)) if held > shown)
    }
}
