//! When the frozen request may go out, and what its reply proves.

use std::time::Duration;

use adcp_ledger_protocol::{AdcpError, ErrorClass, Replay};
use jiff::Timestamp;

use super::{
    Channel, Errands, Kind, Lease, Observation, Operation, Policy, Purpose, Reason, Resend, Silence, Source,
    State, Step, Verdict, Word,
    timing::{CALLER_GRACE, add},
};

impl Policy {
    /// The most by which a decision's `now` may be off the database's clock when it commits. The store enforces it.
    pub const CLOCK_TOLERANCE: Duration = Duration::from_secs(10);

    /// For how long after the first attempt another may begin and still arrive inside the seller's window.
    fn usable_window(&self, replay: Replay) -> Duration {
        let Replay::Window(declared) = replay else { return Duration::ZERO };
        let margin = self.lease + self.timeout + 2 * Self::CLOCK_TOLERANCE;
        declared.saturating_sub(margin).min(self.resend_window.unwrap_or(Duration::MAX))
    }
}

impl Operation {
    /// A newly staged operation.
    pub fn staged(kind: Kind, held: bool, send_before: Timestamp, now: Timestamp) -> Self {
        let next_try = (!held).then(|| add(now, CALLER_GRACE));
        Self { kind, held, send_before, created_at: now, next_try, ..Self::default() }
    }

    /// A write that another system sent, to be followed by its task id or confirmed by its media buy.
    pub fn adopted(
        kind: Kind,
        task_id: Option<String>,
        media_buy_id: Option<String>,
        now: Timestamp,
    ) -> Self {
        Self {
            state: if task_id.is_some() { State::Submitted } else { State::TerminalResultPending },
            unaccounted: vec![0],
            resend: Resend::Never,
            seller_task_id: task_id,
            named_buy: media_buy_id,
            next_try: Some(now),
            ..Self::staged(kind, false, now, now)
        }
    }
}

/// What a reply that is not a task or a result proves about its attempt.
struct Proof {
    no_effect: bool,
    resend: Resend,
    read_back: bool,
    obstacle: Option<Reason>,
    note: &'static str,
}

impl Proof {
    fn of(word: &Word) -> Self {
        match word {
            Word::Silent { silence, .. } => Self::of_silence(*silence),
            Word::Ended { error: Some(error), .. } => Self::of_error(error),
            _ => Self::of_silence(Silence::Broken),
        }
    }

    fn no_effect(obstacle: Reason, note: &'static str) -> Self {
        Self { no_effect: true, resend: Resend::Allowed, read_back: false, obstacle: Some(obstacle), note }
    }

    fn doubt(resend: Resend, read_back: bool, note: &'static str) -> Self {
        Self { no_effect: false, resend, read_back, obstacle: None, note }
    }

    fn of_silence(silence: Silence) -> Self {
        match silence {
            Silence::NotSent => Self::no_effect(Reason::SellerUnreachable, "was not sent"),
            Silence::Unauthenticated => Self::no_effect(Reason::CredentialRefused, "was not authenticated"),
            Silence::TurnedAway => Self::no_effect(Reason::SellerBusy, "was turned away"),
            Silence::Lost => Self::doubt(Resend::Allowed, false, "got no reply"),
            Silence::Gateway => Self::doubt(Resend::Allowed, true, "got a gateway's error"),
            Silence::Broken => Self::doubt(Resend::AfterReadback, true, "got an unusable reply"),
        }
    }

    fn of_error(error: &AdcpError) -> Self {
        match error.class() {
            ErrorClass::Refused => {
                Self { no_effect: true, ..Self::doubt(Resend::Never, true, "was refused") }
            }
            ErrorClass::NotNow => Self::of_silence(Silence::TurnedAway),
            ErrorClass::Unauthenticated => Self::of_silence(Silence::Unauthenticated),
            ErrorClass::InFlight => Self::doubt(Resend::Allowed, false, "found the key still in use"),
            ErrorClass::Unknown | ErrorClass::Outage => {
                Self::doubt(Resend::AfterReadback, true, "got an error that leaves its effect in doubt")
            }
            ErrorClass::HandlerRan => {
                Self::doubt(Resend::Never, true, "got an error that may follow a booking")
            }
        }
    }
}

impl Step<'_> {
    pub(super) fn may_send(&self) -> bool {
        let op = &self.op;
        let allowed = match op.state {
            State::Staged => true,
            State::DispatchUncertain => self.may_resend(),
            _ => false,
        };
        allowed && !op.held && op.lease.is_none() && self.now < op.send_before
    }

    fn may_resend(&self) -> bool {
        self.op.resend == Resend::Allowed && self.op.resend_until.is_none_or(|until| self.now < until)
    }

    pub(super) fn begin(&mut self, lease: u64, replay: Replay, held_until: Option<Timestamp>) -> Verdict {
        if self.holds(lease) {
            return self.begin_again(lease);
        }
        self.expire_unsent();
        // Asking again does not cut a wait short; only the wait for the caller itself is skipped.
        let waiting = self.op.tries > 0 && self.op.next_try.is_some_and(|at| at > self.now);
        if !self.may_send() || waiting || self.op.errands != Errands::default() {
            return Verdict::Declined("it is not waiting to be sent");
        }
        let is_first = self.op.unaccounted.is_empty();
        if is_first && replay == Replay::Undeclared && self.policy.resend_window != Some(Duration::ZERO) {
            return self.blocked(Reason::ReplayUndeclared, None);
        }
        if let Some(until) = held_until.filter(|until| *until > self.now) {
            return self.blocked(Reason::SellerBusy, Some(until));
        }
        // A seller may shorten its window while we wait, and can never lengthen it for a key already sent.
        let first_sent_at = *self.op.first_sent_at.get_or_insert(self.now);
        let until = add(first_sent_at, self.policy.usable_window(replay));
        self.op.resend_until = Some(self.op.resend_until.map_or(until, |earlier| earlier.min(until)));
        if !is_first && !self.may_send() {
            return Verdict::Declined("the seller is no longer bound to replay it");
        }
        self.op.attempts += 1;
        let attempt = self.op.attempts;
        self.op.unaccounted.push(attempt);
        self.op.state = State::Dispatching;
        self.op.obstacle.take_if(|obstacle| *obstacle != Reason::CredentialRefused);
        self.note("attempt", format!("Attempt {attempt} began."));
        self.grant(lease, Purpose::Attempt(attempt))
    }

    /// The holder never heard that its attempt began. It gets a fresh permit, so what allowed the first must still hold.
    fn begin_again(&mut self, lease: u64) -> Verdict {
        let op = &self.op;
        let is_only_attempt = op.unaccounted.len() == 1;
        if op.state == State::Dispatching
            && self.now < op.send_before
            && (is_only_attempt || self.may_resend())
        {
            return self.renew(lease);
        }
        let Some(Lease { purpose: Purpose::Attempt(attempt), .. }) = op.lease else {
            return Verdict::Declined("it is not waiting to be sent");
        };
        let unsent = Word::Silent { silence: Silence::NotSent, retry_after: None };
        self.reply(attempt, &Observation::new(Channel::Reply { attempt }, unsent));
        Verdict::Declined("it may no longer be sent")
    }

    pub(super) fn holds(&self, lease: u64) -> bool {
        self.op.lease.is_some_and(|held| held.id == lease)
    }

    pub(super) fn grant(&mut self, id: u64, purpose: Purpose) -> Verdict {
        self.op.lease = Some(Lease { id, until: self.after(self.policy.lease), purpose });
        self.news(None);
        Verdict::Permit
    }

    pub(super) fn renew(&mut self, lease: u64) -> Verdict {
        let until = self.after(self.policy.lease);
        match &mut self.op.lease {
            Some(held) if held.id == lease && held.until > self.now => {
                held.until = until;
                Verdict::Permit
            }
            _ => Verdict::Declined("the lease has run out"),
        }
    }

    pub(super) fn expire_unsent(&mut self) {
        if self.op.state == State::Staged && self.now >= self.op.send_before {
            let error = AdcpError::new("SEND_BEFORE_PASSED", "It could not be sent before send_before.");
            self.settle_without_effect(State::Canceled, Source::Ledger, Some(error));
        }
    }

    /// A lease fences sending, not learning: a reply counts however late it is.
    pub(super) fn reply(&mut self, attempt: u32, seen: &Observation) -> Verdict {
        if self.op.lease.take_if(|lease| lease.purpose == Purpose::Attempt(attempt)).is_some() {
            self.op.next_try = self.op.next_try.or(self.next_question());
            if self.op.state == State::Dispatching {
                self.op.state = State::DispatchUncertain;
            }
        }
        match &seen.word {
            Word::Silent { .. } | Word::Irrelevant | Word::Ended { error: Some(_), .. } => {
                self.attempt_failed(attempt, seen)
            }
            // One invocation's unexplained end says nothing about a task that is known to exist.
            Word::Ended { .. } if !self.op.is_undecided() => self.attempt_failed(attempt, seen),
            Word::Open(_) | Word::Paused { .. } if self.is_overtaken(seen) => {
                self.overtaken_reply(attempt, seen)
            }
            _ => self.learn(seen),
        }
    }

    /// A reply, or its replay, shows how an A2A Task began. Once more is known, only asking can show what is new.
    fn is_overtaken(&self, reply: &Observation) -> bool {
        let (Some(task), Some(native)) = (&self.op.continuation, &reply.native) else { return false };
        !self.op.is_settled() && task.is_confirmed() && (task.task_id == native.task_id || task.holds_key)
    }

    fn overtaken_reply(&mut self, attempt: u32, reply: &Observation) -> Verdict {
        if self.op.seller_task_id.is_none() {
            self.op.seller_task_id.clone_from(&reply.task_id);
        }
        if let (Some(task), Some(native)) = (&mut self.op.continuation, &reply.native) {
            task.attempt = task.attempt.or((task.task_id == native.task_id).then_some(attempt));
            task.holds_key |= reply.replayed && !native.state.is_terminal();
            self.op.errands.get_task = true;
        }
        self.news(Some(self.now));
        self.aside(Verdict::Stale, "A reply came after later word of its Task.")
    }

    fn attempt_failed(&mut self, attempt: u32, seen: &Observation) -> Verdict {
        let proof = Proof::of(&seen.word);
        if !self.op.unaccounted.contains(&attempt) || !self.op.is_undecided() {
            if proof.no_effect {
                self.rule_out_beside_task(attempt);
            }
            return self.aside(Verdict::Stale, "A late reply to an attempt did not change the state.");
        }
        if let Word::Ended { state, error: Some(error) } = &seen.word {
            let refused = error.class() == ErrorClass::Refused;
            if refused || self.op.refused_as.is_none() {
                self.op.error = Some(error.clone());
            }
            if refused {
                self.op.refused_as = Some(*state);
                // A replay is the first response again, so it speaks for the one attempt before it too.
                if seen.replayed && matches!(self.op.unaccounted[..], [_, last] if last == attempt) {
                    self.op.unaccounted.retain(|earlier| *earlier == 0);
                }
            }
        }
        self.note("observation", format!("Attempt {attempt} {}.", proof.note));
        if proof.no_effect {
            self.op.unaccounted.retain(|other| *other != attempt);
        }
        self.op.obstacle = proof.obstacle;
        self.news(None);
        self.retry_later(seen.word.retry_after());
        if self.op.unaccounted.is_empty() {
            self.never_ran(seen.channel.source());
        } else {
            self.remain_uncertain(&proof);
        }
        Verdict::Accepted
    }

    /// The seller has the task from some other attempt, whose A2A Task may now speak for them all.
    fn rule_out_beside_task(&mut self, attempt: u32) {
        if self.op.unaccounted.len() < 2 || !self.op.unaccounted.contains(&attempt) {
            return;
        }
        self.op.unaccounted.retain(|other| *other != attempt);
        if self.op.state == State::TerminalResultPending && self.op.continuation.is_some() {
            self.op.errands.get_task = true;
            self.news(Some(self.now));
        }
    }

    /// An error that belongs to no known attempt accounts for none, and may still forbid the next.
    pub(super) fn some_attempt_failed(&mut self, word: &Word) {
        let proof = Proof::of(word);
        if !proof.no_effect {
            self.remain_uncertain(&proof);
        }
    }

    fn never_ran(&mut self, source: Source) {
        if let Some(state) = self.op.refused_as {
            let error = self.op.error.take();
            return self.settle_without_effect(state, source, error);
        }
        let op = &mut self.op;
        (op.state, op.resend, op.first_sent_at, op.resend_until) =
            (State::Staged, Resend::Allowed, None, None);
        (op.errands, op.continuation) = Default::default();
    }

    fn remain_uncertain(&mut self, proof: &Proof) {
        // Only a purchase can be found by reading back, so only a purchase waits for that.
        let is_purchase = self.op.kind == Kind::Purchase;
        if is_purchase || proof.resend == Resend::Never {
            self.op.resend = self.op.resend.max(proof.resend);
        }
        let resending_has_not_helped = self.op.attempts > 1;
        self.op.errands.read_back |= is_purchase && (proof.read_back || resending_has_not_helped);
        if self.op.lease.is_none() && self.op.resend != Resend::AfterReadback && !self.may_send() {
            self.op.next_try = Some(self.now);
        }
    }
}
