//! What other operations, a freeze or a backoff mean for this one's turn to be sent.

use adcp_ledger_protocol::AdcpError;
use jiff::Timestamp;

use super::{
    Channel, Doubt, Intent, Lease, Open, Progress, Purpose, Reason, Resend, Source, State, Step, Verdict,
};
use crate::rules::{
    ids::{MediaBuyId, OperationId},
    line::{self, LineStop, Place},
    natural_key::{self, Grip},
};

/// Why a write that is ready cannot go out.
pub(super) enum Hindrance {
    /// It must wait, perhaps for another operation or until some time.
    Wait(Reason, Option<OperationId>, Option<Timestamp>),
    /// It must never go out, for the reason that this error gives.
    Never(AdcpError),
}

impl<P> Step<'_, P> {
    /// Whether another operation owns a buy, and its id unless it is another tenant's.
    pub(super) fn owner_of(&self, buy: &MediaBuyId) -> Option<Option<&OperationId>> {
        self.around.owned.iter().find(|(owned, _)| owned == buy).map(|(_, owner)| owner.as_ref())
    }

    /// The stop that this write may have undone by landing after it.
    pub(super) fn stop_at_risk(&self) -> Option<LineStop> {
        self.lines.first()?.stop_at_risk(self.op.place?.number, self.op.intent)
    }
}

pub(super) fn superseded() -> AdcpError {
    AdcpError::new("SUPERSEDED", "A later instruction has replaced it, and it is not in force.")
}

impl Step<'_, Open> {
    /// A stop that repeats another comes with that one's place, and leaves the line as it is.
    pub(super) fn join_lines(&mut self) {
        if self.op.place.is_none() && !self.lines.is_empty() {
            let number = line::next_place(&self.lines, self.now);
            self.lines.iter_mut().for_each(|line| line.join(number, self.op.intent));
            self.op.place = Some(Place { number, blocks: true });
        }
    }

    /// Whether a later stop has been asked for that this write would undo.
    pub(super) fn is_stopped(&self) -> bool {
        let is_at =
            |place: Place| self.lines.iter().any(|line| line.has_stopped(place.number, self.op.intent));
        self.op.place.is_some_and(is_at)
    }

    /// Whether sending it now would undo a later instruction.
    pub(super) fn is_superseded(&self) -> bool {
        let is_at =
            |place: Place| self.lines.iter().any(|line| line.has_overtaken(place.number, self.op.intent));
        self.is_stopped() || self.op.place.is_some_and(is_at)
    }

    /// What holds back a send or a resume. A stop waits for nothing.
    pub(super) fn hindrance(&self) -> Option<Hindrance> {
        let wait = |reason| Some(Hindrance::Wait(reason, None, None));
        if self.is_superseded() {
            return Some(Hindrance::Never(superseded()));
        }
        if self.phase.governed_until.is_some_and(|until| until <= self.now) && self.phase.pause().is_none() {
            return wait(Reason::GovernanceExpired);
        }
        if self.op.intent.is_stop() {
            return None;
        }
        if let Some(holder) = natural_key::holder(&self.around.holders, self.op.key_place.after) {
            let id = holder.id.clone();
            let message = format!("Operation {id} has bought this order.");
            return Some(match holder.grip {
                Grip::Undecided => Hindrance::Wait(Reason::NaturalKeyHeld, Some(id), None),
                _ => Hindrance::Never(AdcpError::new("NATURAL_KEY_HELD", &message)),
            });
        }
        if self.around.is_frozen {
            return wait(Reason::Frozen);
        }
        if let Some(ahead) = self.lines.iter().find_map(|line| line.ahead.clone()) {
            return Some(Hindrance::Wait(Reason::WaitingItsTurn, Some(ahead), None));
        }
        let until = self.around.backoff_until.filter(|until| *until > self.now)?;
        Some(Hindrance::Wait(Reason::SellerBusy, None, Some(until)))
    }

    pub(super) fn hinder(&mut self, hindrance: Hindrance) -> Verdict {
        match hindrance {
            Hindrance::Wait(reason, operation, until) => {
                let verdict = self.blocked(reason, until);
                self.phase.waits_for = operation;
                verdict
            }
            Hindrance::Never(error) => {
                self.forbid_sending(error);
                Verdict::Declined("it may no longer be sent")
            }
        }
    }

    /// One that never ran is called off. One that may have run is read back.
    pub(super) fn forbid_sending(&mut self, error: AdcpError) {
        match &mut self.phase.progress {
            Progress::Unsent => self.settle_without_effect(State::Canceled, Source::Ledger, Some(error)),
            Progress::Uncertain(uncertain) if uncertain.resend != Resend::Never => {
                (uncertain.resend, self.phase.obstacle) = (Resend::Never, None);
                self.note("timer", "It is not sent again, since another operation has taken its place.");
                self.cue();
            }
            _ => {}
        }
    }

    /// Whether a change is on the wire again. To settle it now would let the next write go, and the resend could undo that.
    pub(super) fn is_being_resent(&self) -> bool {
        let is_resend = |lease: Lease| matches!(lease.purpose, Purpose::Attempt(2..));
        self.op.intent.changes_a_buy() && self.phase.lease.is_some_and(is_resend)
    }

    /// The same, for the late reply to an attempt that a resend has followed.
    pub(super) fn was_resent_after(&self, channel: Channel) -> bool {
        let is_followed = |attempt| self.phase.unaccounted.iter().any(|later| *later > attempt);
        self.op.intent.changes_a_buy()
            && matches!(channel, Channel::Reply { attempt } if is_followed(attempt))
    }

    /// The same, for a change that the seller has as a task and still answers for, whatever the buy shows now.
    pub(super) fn is_open_at_the_seller(&self) -> bool {
        // One lost poll must not end the wait for a resume, since the buy may have been running anyway.
        let is_awaited =
            self.op.intent.resumes() && self.op.has_handle() && self.phase.doubt != Some(Doubt::InReview);
        let is_open = matches!(self.phase.progress, Progress::Submitted | Progress::Working);
        self.op.intent.changes_a_buy() && is_open && (is_awaited || !self.is_in_doubt())
    }

    /// Whether later writes to the same thing must wait for this one.
    pub(super) fn blocks_its_line(&self) -> bool {
        let (phase, op) = (&self.phase, &self.op);
        if phase.lease.is_some() {
            return true;
        }
        // The next write would overwrite what a first readback is about to look for.
        let is_being_read = op.agenda.ask.read_back && op.agenda.tries <= 1;
        let blocks = match &phase.progress {
            Progress::Unsent => !phase.holds.approval,
            Progress::Uncertain(uncertain) => {
                is_being_read || (uncertain.resend != Resend::Never && self.is_inside_its_windows(uncertain))
            }
            Progress::Over => is_being_read,
            // A creative can be under review for days, and must not keep its own correction waiting.
            _ => op.intent != Intent::Other,
        };
        blocks && phase.doubt != Some(Doubt::InReview)
    }
}
