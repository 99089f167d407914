//! When the frozen request may go out.

use std::time::Duration;

use adcp_ledger_protocol::{AdcpError, Replay};

use super::{
    Begin, Channel, Lease, Observation, Open, Policy, Progress, Purpose, Reason, Resend, Silence, Source,
    State, Step, Uncertain, Verdict, Word, timing::add,
};
use crate::rules::ids::LeaseId;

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

const NOT_WAITING: Verdict = Verdict::Declined("it is not waiting to be sent");

impl Step<'_, Open> {
    pub(super) fn may_send(&self) -> bool {
        let allowed = match &self.phase.progress {
            Progress::Unsent => self.now < self.op.send_before,
            Progress::Uncertain(uncertain) => self.may_resend(uncertain),
            _ => false,
        };
        allowed && !self.phase.holds.any() && self.phase.lease.is_none()
    }

    fn may_resend(&self, uncertain: &Uncertain) -> bool {
        uncertain.resend == Resend::Allowed && self.is_inside_its_windows(uncertain)
    }

    pub(super) fn is_inside_its_windows(&self, uncertain: &Uncertain) -> bool {
        self.now < self.op.send_before && uncertain.resend_until.is_none_or(|until| self.now < until)
    }

    pub(super) fn begin(&mut self, Begin { lease, replay }: Begin) -> Verdict {
        if self.has_lease(lease) {
            return self.begin_again(lease);
        }
        self.expire_unsent();
        // Asking again does not cut a wait short; only the wait for the caller itself is skipped.
        let agenda = self.op.agenda;
        let is_waiting = agenda.tries > 0 && agenda.next_try > Some(self.now) && !self.may_have_been_woken();
        if !self.may_send() || is_waiting || agenda.ask.any() {
            return NOT_WAITING;
        }
        self.phase.barred.take_if(|(_, credential)| *credential != self.policy.credential.fingerprint);
        if let Some((reason, _)) = self.phase.barred {
            return self.blocked(reason, None);
        }
        self.join_lines();
        if let Some(hindrance) = self.hindrance() {
            return self.hinder(hindrance);
        }
        let mut uncertain = match &self.phase.progress {
            Progress::Uncertain(uncertain) => uncertain.clone(),
            _ => Uncertain::default(),
        };
        let is_first = uncertain.first_sent_at.is_none();
        if is_first && replay == Replay::Undeclared && self.policy.resend_window != Some(Duration::ZERO) {
            return self.blocked(Reason::ReplayUndeclared, None);
        }
        // A seller may shorten its window while we wait, and can never lengthen it for a key already sent.
        let until = add(*uncertain.first_sent_at.get_or_insert(self.now), self.policy.usable_window(replay));
        uncertain.resend_until = Some(uncertain.resend_until.map_or(until, |earlier| earlier.min(until)));
        self.phase.progress = Progress::Uncertain(uncertain);
        if !is_first && !self.may_send() {
            self.phase.obstacle.take_if(|obstacle| obstacle.ends_with_a_wake_up());
            return Verdict::Declined("the seller is no longer bound to replay it");
        }
        self.op.attempts += 1;
        let attempt = self.op.attempts;
        self.phase.unaccounted.push(attempt);
        self.note("attempt", format!("Attempt {attempt} began."));
        self.grant(lease, Purpose::Attempt(attempt))
    }

    /// The holder never heard that its attempt began. It gets a fresh permit, so what allowed the first must still hold.
    fn begin_again(&mut self, lease: LeaseId) -> Verdict {
        let is_only_attempt = self.phase.unaccounted.len() == 1;
        let is_allowed = matches!(&self.phase.progress, Progress::Uncertain(uncertain)
            if self.now < self.op.send_before && (is_only_attempt || self.may_resend(uncertain)));
        if is_allowed && self.hindrance().is_none() {
            return self.renew(lease);
        }
        let Some(Lease { purpose: Purpose::Attempt(attempt), .. }) = self.phase.lease else {
            return NOT_WAITING;
        };
        let unsent = Word::Silent { silence: Silence::NotSent, retry_after: None };
        self.reply(attempt, &Observation::new(Channel::Reply { attempt }, unsent));
        Verdict::Declined("it may no longer be sent")
    }

    pub(super) fn has_lease(&self, lease: LeaseId) -> bool {
        self.phase.lease.is_some_and(|held| held.id == lease)
    }

    pub(super) fn grant(&mut self, id: LeaseId, purpose: Purpose) -> Verdict {
        if self
            .phase
            .obstacle
            .take_if(|it| *it != Reason::CredentialRefused)
            .is_some_and(Reason::ends_with_a_wake_up)
        {
            self.op.agenda.tries = 0;
        }
        self.phase.waits_for = None;
        self.phase.lease = Some(Lease { id, until: self.after(self.policy.lease), purpose });
        if let Some(place) = self.op.place {
            self.lines.iter_mut().for_each(|line| line.send(place.number, self.op.intent));
        }
        self.news(None);
        Verdict::Permit
    }

    pub(super) fn renew(&mut self, lease: LeaseId) -> Verdict {
        let until = self.after(self.policy.lease);
        match &mut self.phase.lease {
            Some(held) if held.id == lease && held.until > self.now => {
                held.until = until;
                Verdict::Permit
            }
            _ => Verdict::Declined("the lease has run out"),
        }
    }

    pub(super) fn expire_unsent(&mut self) {
        if self.phase.is_unsent() && self.now >= self.op.send_before {
            let error = AdcpError::new("SEND_BEFORE_PASSED", "It could not be sent before send_before.");
            self.settle_without_effect(State::Canceled, Source::Ledger, Some(error));
        }
    }
}
