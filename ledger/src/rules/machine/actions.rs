//! What people and the host can do to an open operation.

use adcp_ledger_protocol::AdcpError;

use super::{
    Action, Commitment, Doubt, Intent, Open, Progress, Reason, Resend, Resolution, Resume, Source, State,
    Step, Stop, Token, Uncertain, Verdict, WantedStop, reviewing::OWNED_BY_ANOTHER,
};

const NOT_AWAITING_APPROVAL: Verdict = Verdict::Declined("it is not waiting for approval");

impl Step<'_, Open> {
    pub(super) fn act(&mut self, action: &Action) -> Verdict {
        self.expire_lease();
        match action {
            Action::Release { by_operator, token } => self.release(*by_operator, *token),
            Action::Approve => self.approve(),
            Action::Decline if !self.phase.holds.approval => NOT_AWAITING_APPROVAL,
            Action::Decline => {
                self.call_off(true, "Declined.", AdcpError::new("DECLINED", "An approver declined it."))
            }
            Action::Check => self.check(),
            Action::Cancel { by_operator } => self.cancel(*by_operator),
            Action::Stop(stop) => self.want_stop(*stop),
            Action::Resume { generation, input } => self.store_resume(*generation, input),
            Action::DeclinePause { generation } => self.decline_pause(*generation),
            Action::Resolve(resolution) => self.resolve(resolution),
            Action::Restored => self.restored(),
        }
    }

    fn release(&mut self, by_operator: bool, token: Option<Token>) -> Verdict {
        self.expire_unsent();
        if self.winner.is_some() {
            return Verdict::Duplicate;
        }
        if let Some(token) = token {
            self.phase.governed_until = token.expires_at;
            self.note("action", "A governance token was put in the request.");
            if self.phase.obstacle.take_if(|obstacle| *obstacle == Reason::GovernanceExpired).is_some() {
                (self.op.agenda.next_try, self.op.agenda.tries) = (Some(self.now), 0);
            }
        }
        // An operator's word stands in for a list that has not been able to clear the refused purchase.
        if by_operator
            && self.phase.obstacle == Some(Reason::CheckingRefusal)
            && self.phase.doubt == Some(Doubt::InReview)
        {
            self.note("action", "Released, on the word that the refused purchase booked nothing.");
            self.stop_looking();
            return Verdict::Accepted;
        }
        let holds = &mut self.phase.holds;
        let is_restored = by_operator && std::mem::take(&mut holds.restored);
        if !(std::mem::take(&mut holds.dispatch) | is_restored | self.phase.barred.take().is_some()) {
            return if token.is_some() { Verdict::Accepted } else { Verdict::Duplicate };
        }
        // The operator's word stands in for a replay window that no attempt of ours ever opened.
        if let (Progress::Uncertain(uncertain), [0]) = (&mut self.phase.progress, &self.phase.unaccounted[..])
            && is_restored
        {
            (uncertain.first_sent_at, uncertain.resend_until) = (None, None);
        }
        // The person has answered, so it leaves the review queue.
        self.phase.doubt.take_if(|_| is_restored);
        self.go_ahead("Released.")
    }

    fn approve(&mut self) -> Verdict {
        self.expire_unsent();
        if self.winner.is_some() || !std::mem::take(&mut self.phase.holds.approval) {
            return NOT_AWAITING_APPROVAL;
        }
        self.go_ahead("Approved.")
    }

    fn go_ahead(&mut self, note: &'static str) -> Verdict {
        self.note("action", note);
        if !self.phase.holds.any() {
            self.op.agenda.tries = 0;
            self.make_ready();
        }
        Verdict::Accepted
    }

    fn check(&mut self) -> Verdict {
        if self.phase.is_unsent() {
            return Verdict::Duplicate;
        }
        self.cue();
        // A task that the seller confirms as open needs no readback; its answer asks for one otherwise.
        let is_unconfirmed = matches!(self.phase.progress, Progress::Unconfirmed { .. });
        self.op.agenda.ask.read_back &= self.is_in_doubt() || is_unconfirmed;
        self.note("action", "A check was asked for.");
        Verdict::Accepted
    }

    fn cancel(&mut self, by_operator: bool) -> Verdict {
        let error = AdcpError::new("CANCELED_ON_REQUEST", "It was canceled before it ran.");
        self.call_off(by_operator, "Canceled on request.", error)
    }

    /// Only a write that never ran can be called off. After a restore, an operator and a readback can vouch for that.
    fn call_off(&mut self, by_operator: bool, note: &'static str, error: AdcpError) -> Verdict {
        let Open { progress, holds, unaccounted, .. } = &self.phase;
        let was_not_found =
            matches!(progress, Progress::Uncertain(Uncertain { resend: Resend::Allowed, .. }))
                && !self.op.agenda.ask.any();
        if !(self.phase.is_unsent()
            || (by_operator && (holds.restored || holds.approval) && *unaccounted == [0] && was_not_found))
        {
            return Verdict::Declined("it may have been executed");
        }
        self.note("action", note);
        self.settle_without_effect(State::Canceled, Source::Operator, Some(error));
        Verdict::Accepted
    }

    fn want_stop(&mut self, stop: Stop) -> Verdict {
        if self.op.intent != Intent::Purchase {
            return Verdict::Declined("it is not a purchase");
        }
        if stop == Stop::Cancel && self.phase.is_unsent() {
            return self.cancel(false);
        }
        if self.op.wanted_stop.is_some_and(|wanted| wanted.stop >= stop) {
            return Verdict::Duplicate;
        }
        self.op.wanted_stop = Some(WantedStop { stop, place: None });
        self.note(
            "action",
            match stop {
                Stop::Pause => "Its media buy will be paused as soon as it exists.",
                Stop::Cancel => "Its media buy will be canceled as soon as it exists.",
            },
        );
        Verdict::Accepted
    }

    fn resolve(&mut self, resolution: &Resolution) -> Verdict {
        match resolution {
            Resolution::Reviewed { .. } => return Verdict::Declined("it is not disputed"),
            _ if self.phase.lease.is_some() => return Verdict::Declined("an attempt is in flight"),
            Resolution::Completed { .. } if self.phase.is_unsent() => {
                return Verdict::Declined("it was never sent, so it cannot have happened");
            }
            Resolution::Completed { media_buy_id: Some(buy) }
                if self.op.intent == Intent::Purchase && self.owner_of(buy).is_some() =>
            {
                return OWNED_BY_ANOTHER;
            }
            Resolution::Completed { media_buy_id } => {
                self.note("action", "Resolved as completed.");
                self.settle_completed(&Commitment::of_buy(media_buy_id.as_ref()), Source::Operator);
            }
            Resolution::Failed { frees_key } => {
                self.note("action", "Resolved as failed.");
                let error =
                    AdcpError::new("RESOLVED_AS_FAILED", "A reviewer found that the write did not happen.");
                self.settle_without_effect(State::Failed, Source::Operator, Some(error));
                self.winner.iter_mut().for_each(|winner| winner.dispute.frees_key = *frees_key);
            }
        }
        Verdict::Accepted
    }

    /// Whatever could still be sent in the backup may since have been sent, or called off.
    fn restored(&mut self) -> Verdict {
        self.phase.lease = None;
        self.suspect_unrecorded_attempt();
        if let Progress::Paused(pause) = &mut self.phase.progress
            && pause.resume == Resume::Stored
        {
            pause.resume = Resume::Sent;
        }
        self.cue();
        self.note("action", "The database was restored from a backup, so sends may have been forgotten.");
        if self.phase.is_uncertain() {
            (self.phase.holds.restored, self.phase.obstacle) = (true, None);
            self.ask_a_person("Unless a readback finds it, a person must say whether it is still wanted.");
        }
        Verdict::Accepted
    }
}
