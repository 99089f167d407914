//! What people and the host can do to an operation.

use adcp_ledger_protocol::AdcpError;

use super::{
    Action, Commitment, Kind, Resend, Resolution, Resume, Source, State, Step, Verdict, timing::CALLER_GRACE,
};

impl Step<'_> {
    pub(super) fn act(&mut self, action: &Action) -> Verdict {
        self.expire_lease();
        match action {
            Action::Release => self.release(),
            Action::Check => self.check(),
            Action::Cancel => self.cancel(),
            Action::Resume { generation, input } => self.store_resume(*generation, input),
            Action::Resolve(resolution) => self.resolve(resolution),
            Action::Restored => self.restored(),
        }
    }

    fn release(&mut self) -> Verdict {
        self.expire_unsent();
        if !self.op.held {
            return Verdict::Duplicate;
        }
        self.op.held = false;
        self.op.next_try = Some(self.after(CALLER_GRACE));
        self.note("action", "Released.");
        Verdict::Accepted
    }

    fn check(&mut self) -> Verdict {
        match self.op.state {
            State::Staged => return Verdict::Duplicate,
            _ if self.op.is_settled() => {
                self.op.errands.get_task = self.op.continuation.is_some() && self.op.seller_task_id.is_none();
                self.op.errands.read_back = self.op.kind == Kind::Purchase;
                self.op.tries = 0;
                self.news(self.next_question());
            }
            _ => {
                self.cue();
                // A task that the seller confirms as open needs no readback; its answer asks for one otherwise.
                self.op.errands.read_back &= self.op.is_in_doubt();
            }
        }
        self.note("action", "A check was asked for.");
        Verdict::Accepted
    }

    fn cancel(&mut self) -> Verdict {
        match self.op.state {
            State::Canceled => Verdict::Duplicate,
            State::Staged => {
                self.note("action", "Canceled on request.");
                let error = AdcpError::new("CANCELED_ON_REQUEST", "It was canceled before it ran.");
                self.settle_without_effect(State::Canceled, Source::Operator, Some(error));
                Verdict::Accepted
            }
            _ if self.op.is_settled() => Verdict::Declined("it is settled"),
            _ => Verdict::Declined("it may have been executed"),
        }
    }

    fn resolve(&mut self, resolution: &Resolution) -> Verdict {
        match resolution {
            Resolution::Reviewed if !self.op.disputed => return Verdict::Declined("it is not disputed"),
            Resolution::Reviewed => {
                self.op.disputed = false;
                self.note("action", "The dispute was reviewed.");
            }
            _ if self.op.is_settled() => return Verdict::Declined("it is settled"),
            _ if self.op.lease.is_some() => return Verdict::Declined("an attempt is in flight"),
            Resolution::Completed { media_buy_id } => {
                self.note("action", "Resolved as completed.");
                self.settle_completed(&Commitment::of_buy(media_buy_id.as_ref()), Source::Operator);
            }
            Resolution::Failed => {
                self.note("action", "Resolved as failed.");
                let error =
                    AdcpError::new("RESOLVED_AS_FAILED", "A reviewer found that the write did not happen.");
                self.settle_without_effect(State::Failed, Source::Operator, Some(error));
            }
        }
        Verdict::Accepted
    }

    /// Whatever was unsent in the backup may have been sent since.
    fn restored(&mut self) -> Verdict {
        if self.op.is_settled() {
            return Verdict::Duplicate;
        }
        self.suspect_unrecorded_attempt();
        self.op.lease = None;
        if self.op.state == State::Dispatching {
            self.op.state = State::DispatchUncertain;
        }
        // The errors that forbade a resend may have been forgotten too.
        if self.op.kind == Kind::Purchase {
            self.op.resend = self.op.resend.max(Resend::AfterReadback);
        }
        if let Some(pause) = self.op.pause.as_mut().filter(|pause| pause.resume == Resume::Stored) {
            pause.resume = Resume::Sent;
        }
        self.cue();
        self.note("action", "The database was restored from a backup, so sends may have been forgotten.");
        Verdict::Accepted
    }
}
