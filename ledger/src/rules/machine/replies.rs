//! What the reply to an attempt proves, and what follows when it proves nothing.

use adcp_ledger_protocol::{AdcpError, ErrorClass, Recovery};

use super::{
    Intent, Observation, Open, Progress, Purpose, Reason, Resend, Silence, Source, State, Step, Uncertain,
    Verdict, Word,
};

/// How many attempts the ledger's own stop gets before a seller's `CONFLICT` is taken as its answer.
const MAX_ATTEMPTS_OF_A_STOP: u32 = 20;

/// What a reply that is not a task or a result proves about its attempt.
#[derive(Clone, Copy, PartialEq)]
enum Proof {
    /// It had no effect, and another attempt may succeed.
    NotNow(Reason),
    /// It had no effect, and the seller does not want it.
    Refused,
    /// The seller does not want it, and a readback must show that it had no effect.
    HalfRefused,
    /// It may have run. This is what it takes to repeat a write that adds money.
    Nothing(Resend),
}

impl Proof {
    /// With the end of a sentence about the attempt.
    fn of(word: &Word) -> (Self, &'static str) {
        match word {
            Word::Silent { silence, .. } => Self::of_silence(*silence),
            Word::Ended { error: Some(error), .. } => Self::of_error(error),
            Word::Equivocal(_) => (Self::HalfRefused, "was refused in a reply that also names the media buy"),
            _ => Self::of_silence(Silence::Broken),
        }
    }

    fn of_silence(silence: Silence) -> (Self, &'static str) {
        match silence {
            Silence::NotSent => (Self::NotNow(Reason::SellerUnreachable), "was not sent"),
            Silence::Unauthenticated => (Self::NotNow(Reason::CredentialRefused), "was not authenticated"),
            Silence::TurnedAway => (Self::NotNow(Reason::SellerBusy), "was turned away"),
            Silence::Lost => (Self::Nothing(Resend::AfterReadbackOrOnTrust), "got no reply"),
            Silence::Gateway => (Self::Nothing(Resend::AfterReadbackOrOnTrust), "got a gateway's error"),
            Silence::Broken => (Self::Nothing(Resend::AfterReadback), "got an unusable reply"),
        }
    }

    fn of_error(error: &AdcpError) -> (Self, &'static str) {
        match error.class() {
            ErrorClass::Refused => (Self::Refused, "was refused"),
            ErrorClass::NotNow => Self::of_silence(Silence::TurnedAway),
            ErrorClass::Unauthenticated => Self::of_silence(Silence::Unauthenticated),
            ErrorClass::InFlight => {
                (Self::Nothing(Resend::AfterReadbackOrOnTrust), "found the key still in use")
            }
            ErrorClass::Unknown if error.recovery() != Recovery::Transient => {
                (Self::HalfRefused, "was refused with a code of the seller's own")
            }
            ErrorClass::Unknown | ErrorClass::Outage => {
                (Self::Nothing(Resend::AfterReadback), "got an error that leaves its effect in doubt")
            }
            ErrorClass::HandlerRan => {
                (Self::Nothing(Resend::Never), "got an error that may follow a booking")
            }
        }
    }

    fn had_no_effect(self) -> bool {
        matches!(self, Self::NotNow(_) | Self::Refused)
    }
}

impl Step<'_, Open> {
    /// A lease fences sending, not learning: a reply counts however late it is.
    pub(super) fn reply(&mut self, attempt: u32, seen: &Observation) -> Verdict {
        if self.phase.lease.take_if(|lease| lease.purpose == Purpose::Attempt(attempt)).is_some() {
            self.op.agenda.next_try = self.op.agenda.next_try.or(Some(self.next_question()));
        }
        match &seen.word {
            Word::Silent { .. }
            | Word::Irrelevant
            | Word::Equivocal(_)
            | Word::Ended { error: Some(_), .. } => self.attempt_failed(attempt, seen),
            // One invocation's unexplained end says nothing about a task that is known to exist.
            Word::Ended { .. } if !self.phase.is_uncertain() => self.attempt_failed(attempt, seen),
            Word::Open(_) | Word::Paused { .. } if self.is_overtaken(seen) => {
                self.overtaken_reply(attempt, seen)
            }
            // The task is another attempt's, so this one's word cannot end the doubt about it.
            _ if self.names_another_seller_task(seen) => {
                self.lose_attempt();
                self.learn(seen)
            }
            _ => self.learn(seen),
        }
    }

    /// A reply, or its replay, shows how an A2A Task began. Once more is known, only asking can show what is new.
    fn is_overtaken(&self, reply: &Observation) -> bool {
        let (Some(task), Some(native)) = (&self.op.continuation, &reply.native) else { return false };
        task.is_confirmed() && (task.task_id == native.task_id || task.holds_key)
    }

    fn overtaken_reply(&mut self, attempt: u32, reply: &Observation) -> Verdict {
        if self.op.seller_task_id.is_none() {
            self.op.seller_task_id.clone_from(&reply.task_id);
        }
        if let (Some(task), Some(native)) = (&mut self.op.continuation, &reply.native) {
            task.attempt = task.attempt.or((task.task_id == native.task_id).then_some(attempt));
            task.holds_key |= reply.replayed && !native.state.is_terminal();
            self.op.agenda.ask.get_task = true;
        }
        self.news(Some(self.now));
        self.aside(Verdict::Stale, "A reply came after later word of its Task.")
    }

    fn attempt_failed(&mut self, attempt: u32, seen: &Observation) -> Verdict {
        let (proof, note) = Proof::of(&seen.word);
        let Open { progress, unaccounted, .. } = &mut self.phase;
        let (Progress::Uncertain(uncertain), true) = (progress, unaccounted.contains(&attempt)) else {
            if proof.had_no_effect() {
                self.rule_out_beside_task(attempt);
            }
            return self.aside(Verdict::Stale, "A late reply to an attempt did not change the state.");
        };
        let (state, error) = match &seen.word {
            Word::Ended { state, error } => (*state, error.as_ref()),
            Word::Equivocal(error) => (State::Failed, Some(error)),
            _ => (State::Failed, None),
        };
        let is_repeated =
            error.zip(self.op.error.as_ref()).is_some_and(|(new, old)| new.code() == old.code());
        let bar = match error.map(AdcpError::code) {
            Some("AUTH_INVALID") if is_repeated || !self.policy.credential.is_renewed => {
                Some(Reason::CredentialRefused)
            }
            Some("AUTHORIZATION_REQUIRED") => Some(Reason::AuthorizationRequired),
            Some("CONFIGURATION_ERROR") => Some(Reason::SellerMisconfigured),
            _ => None,
        };
        if error.is_some() && (proof == Proof::Refused || uncertain.refused_as.is_none()) {
            self.op.error = error.cloned();
        }
        match proof {
            Proof::Refused => {
                (uncertain.refused_as, uncertain.resend) = (Some(state), Resend::Never);
                // A replay is the first response again, so it speaks for the one attempt before it too.
                if seen.replayed && matches!(unaccounted[..], [_, last] if last == attempt) {
                    unaccounted.retain(|earlier| *earlier == 0);
                }
            }
            Proof::HalfRefused => uncertain.half_refused = Some(attempt),
            Proof::NotNow(_) | Proof::Nothing(_) => {}
        }
        unaccounted.retain(|other| *other != attempt || !proof.had_no_effect());
        self.note("observation", format!("Attempt {attempt} {note}."));
        self.phase.barred = bar.map(|reason| (reason, self.policy.credential.fingerprint));
        self.phase.obstacle = bar.or(if let Proof::NotNow(reason) = proof { Some(reason) } else { None });
        self.news(None);
        let retry_after = seen.word.retry_after();
        self.retry_later(retry_after);
        if self.is_a_stop_at_an_old_revision(error) {
            self.become_unsent();
            self.op.agenda.ask.read_back = true;
        } else if self.phase.unaccounted.is_empty() {
            self.never_ran(seen.channel.source());
        } else {
            self.remain_uncertain(proof);
        }
        if self.op.agenda.ask.any() && retry_after.is_none() && self.phase.lease.is_none() {
            self.op.agenda.next_try = Some(self.now);
        }
        Verdict::Accepted
    }

    /// Its earlier attempts name the old revision too, so they can no longer take effect.
    fn is_a_stop_at_an_old_revision(&self, error: Option<&AdcpError>) -> bool {
        matches!(self.op.intent, Intent::Stop { is_ledgers: true, .. })
            && error.is_some_and(|error| error.code() == "CONFLICT")
            && self.op.attempts < MAX_ATTEMPTS_OF_A_STOP
            && self.phase.lease.is_none()
    }

    /// The seller has the task from some other attempt, whose A2A Task may now speak for them all.
    fn rule_out_beside_task(&mut self, attempt: u32) {
        if self.phase.unaccounted.len() < 2 || !self.phase.unaccounted.contains(&attempt) {
            return;
        }
        self.phase.unaccounted.retain(|other| *other != attempt);
        if self.phase.progress == Progress::Over && self.op.continuation.is_some() {
            self.op.agenda.ask.get_task = true;
            self.news(Some(self.now));
        }
    }

    /// An error that belongs to no known attempt accounts for none, and may still forbid the next.
    pub(super) fn some_attempt_failed(&mut self, word: &Word) {
        let (proof, _) = Proof::of(word);
        if !proof.had_no_effect() {
            self.remain_uncertain(proof);
        }
    }

    /// An attempt is over, and nobody knows how.
    pub(super) fn lose_attempt(&mut self) {
        self.remain_uncertain(Proof::Nothing(Resend::AfterReadbackOrOnTrust));
        self.news(Some(self.now));
    }

    pub(super) fn never_ran(&mut self, source: Source) {
        match self.phase.progress {
            Progress::Uncertain(Uncertain { refused_as: Some(state), .. }) => {
                let error = self.op.error.take();
                self.settle_without_effect(state, source, error);
            }
            _ => self.become_unsent(),
        }
    }

    fn become_unsent(&mut self) {
        (self.phase.progress, self.phase.unaccounted) = Default::default();
        (self.op.agenda.ask, self.op.continuation) = Default::default();
    }

    /// Whatever can be looked for is looked for first. A write that adds money is not repeated until that finds nothing.
    fn remain_uncertain(&mut self, proof: Proof) {
        let listed_by = self.after(self.policy.poll_interval);
        let Progress::Uncertain(uncertain) = &mut self.phase.progress else { return };
        let resend = match proof {
            // The attempts before it have been looked for already.
            Proof::NotNow(_) => Resend::Allowed,
            Proof::Refused | Proof::HalfRefused => Resend::Never,
            Proof::Nothing(resend) if self.op.intent.adds() || resend == Resend::Never => resend,
            Proof::Nothing(_) => Resend::Allowed,
        };
        uncertain.resend = uncertain.resend.max(resend);
        if !proof.had_no_effect() {
            uncertain.listed_by = Some(listed_by);
        }
        self.op.agenda.ask.read_back |= self.op.intent != Intent::Other;
    }

    /// From now on no reply can prove that the write never ran.
    pub(super) fn suspect_unrecorded_attempt(&mut self) {
        if !self.phase.unaccounted.contains(&0) {
            self.phase.unaccounted.insert(0, 0);
        }
        if self.phase.is_unsent() {
            let first_sent_at = Some(self.op.created_at);
            self.phase.progress = Progress::Uncertain(Uncertain { first_sent_at, ..Uncertain::default() });
        }
        self.remain_uncertain(Proof::Nothing(Resend::AfterReadback));
    }
}
