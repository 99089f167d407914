//! What can be read off an operation, whatever its phase.

use adcp_ledger_protocol::AdcpError;
use jiff::Timestamp;

use super::{
    Dispute, Doubt, Holds, Intent, Lease, Open, Operation, Pause, Phase, Progress, Questions, Reason, Resume,
    Settlement, Source, State,
};
use crate::rules::{
    ids::{Digest, MediaBuyId},
    natural_key::Grip,
};

impl Intent {
    /// Whether it is a pause or a cancellation with nothing else in it.
    pub fn is_stop(self) -> bool {
        matches!(self, Self::Stop { .. })
    }

    /// Whether it would undo a stop.
    pub fn resumes(self) -> bool {
        matches!(self, Self::Change { resumes: true, .. })
    }

    /// Whether doing it twice could buy twice.
    pub fn adds(self) -> bool {
        matches!(self, Self::Purchase | Self::Change { adds: true, .. })
    }

    /// Whether it is a write to a media buy that exists.
    pub fn changes_a_buy(self) -> bool {
        matches!(self, Self::Change { .. } | Self::Stop { .. })
    }
}

impl Holds {
    /// Whether anybody's word is needed.
    pub fn any(self) -> bool {
        self != Self::default()
    }
}

impl Questions {
    pub(super) fn any(self) -> bool {
        self != Self::default()
    }
}

impl Dispute {
    /// A name for all that has been said so far. It changes when the dispute grows.
    pub fn evidence(&self) -> String {
        let rivals: Vec<_> = self.rivals.iter().map(|rival| &rival.0[..]).collect();
        Digest::of(&rivals).to_string()[..16].into()
    }
}

impl Settlement {
    /// Whether it rests on nothing but a refusal that a seller may give after booking.
    pub(super) fn may_hide_a_booking(&self, error: Option<&AdcpError>) -> bool {
        let is_checked = matches!(self.source, Source::Readback | Source::Operator | Source::Ledger);
        self.state == State::Failed && !is_checked && !error.is_some_and(AdcpError::turns_down_the_terms)
    }
}

impl<P> Operation<P> {
    /// The same with another phase, and the one that it had.
    pub(super) fn swap_phase<Q>(self, new: Q) -> (Operation<Q>, P) {
        let op = Operation {
            intent: self.intent,
            commitment: self.commitment,
            created_at: self.created_at,
            send_before: self.send_before,
            attempts: self.attempts,
            pauses: self.pauses,
            setbacks: self.setbacks,
            key_place: self.key_place,
            place: self.place,
            seller_task_id: self.seller_task_id,
            continuation: self.continuation,
            error: self.error,
            claimed_buys: self.claimed_buys,
            wanted_stop: self.wanted_stop,
            agenda: self.agenda,
            phase: new,
        };
        (op, self.phase)
    }

    /// Whether there is a seller task or an open A2A Task to ask about.
    pub(super) fn has_handle(&self) -> bool {
        self.seller_task_id.is_some() || self.has_open_task()
    }

    pub(super) fn has_open_task(&self) -> bool {
        self.continuation.as_ref().is_some_and(|task| task.open)
    }
}

impl Open {
    /// What is known, by the name that users see.
    pub fn state(&self) -> State {
        match &self.progress {
            Progress::Unsent => State::Staged,
            Progress::Uncertain(_) if self.lease.is_some() => State::Dispatching,
            Progress::Uncertain(_) => State::DispatchUncertain,
            Progress::Submitted | Progress::Unconfirmed { .. } => State::Submitted,
            Progress::Working => State::Working,
            Progress::Paused(pause) => pause.state,
            Progress::Over => State::TerminalResultPending,
        }
    }

    /// The current pause.
    pub fn pause(&self) -> Option<&Pause> {
        if let Progress::Paused(pause) = &self.progress { Some(pause) } else { None }
    }

    pub(super) fn resume(&self) -> Option<Resume> {
        self.pause().map(|pause| pause.resume)
    }

    pub(crate) fn is_unsent(&self) -> bool {
        self.progress == Progress::Unsent
    }

    pub(super) fn is_uncertain(&self) -> bool {
        matches!(self.progress, Progress::Uncertain(_))
    }
}

impl Operation {
    /// What belongs to it while it has no winner.
    pub fn open(&self) -> Option<&Open> {
        if let Phase::Open(open) = &self.phase { Some(open) } else { None }
    }

    /// The winner.
    pub fn settlement(&self) -> Option<&Settlement> {
        if let Phase::Settled(winner) = &self.phase { Some(winner) } else { None }
    }

    /// What is known. It is never `NeedsReview`: see [`Operation::shown_state`].
    pub fn state(&self) -> State {
        match &self.phase {
            Phase::Open(open) => open.state(),
            Phase::Settled(winner) => winner.state,
        }
    }

    /// The state that users see. Review lies over what is known, because the ledger keeps trying there.
    pub fn shown_state(&self) -> State {
        if self.is_in_review() { State::NeedsReview } else { self.state() }
    }

    /// Why it has not settled, where there is more to say than its state.
    pub fn reason(&self) -> Option<Reason> {
        self.open()?.reason(self)
    }

    /// Who is on the wire.
    pub fn lease(&self) -> Option<Lease> {
        self.open()?.lease
    }

    /// The current pause.
    pub fn pause(&self) -> Option<&Pause> {
        self.open()?.pause()
    }

    /// Whose word it needs before it is sent.
    pub fn holds(&self) -> Holds {
        self.open().map(|open| open.holds).unwrap_or_default()
    }

    /// Whether a person has been asked for its outcome.
    pub fn is_in_review(&self) -> bool {
        self.open().is_some_and(|open| open.doubt == Some(Doubt::InReview))
    }

    /// Whether it has a winner.
    pub fn is_settled(&self) -> bool {
        self.settlement().is_some()
    }

    /// Whether it is settled as a write that did not happen.
    pub fn had_no_effect(&self) -> bool {
        self.settlement().is_some_and(|winner| winner.state != State::Completed)
    }

    /// Whether a dispute is open.
    pub fn is_disputed(&self) -> bool {
        self.settlement().is_some_and(|winner| winner.dispute.is_open)
    }

    /// The winner's buy, or else the one that stands although the purchase was settled without effect.
    pub fn media_buy_id(&self) -> Option<&MediaBuyId> {
        let Settlement { media_buy_id, dispute, .. } = self.settlement()?;
        let stands = self.intent == Intent::Purchase && !dispute.is_open && !dispute.frees_key;
        media_buy_id.as_ref().or(self.claimed_buys.first().filter(|_| stands))
    }

    /// How a purchase holds its natural key.
    pub fn grip(&self) -> Grip {
        match self.settlement() {
            None => Grip::Undecided,
            Some(winner) if winner.dispute.is_open => Grip::Undecided,
            Some(_) if !self.had_no_effect() || self.media_buy_id().is_some() => Grip::Bought,
            Some(_) if self.attempts > 0 => Grip::Refused,
            Some(_) => Grip::Unsent,
        }
    }

    /// When it was refused, if the seller may have booked it all the same.
    pub fn doubtfully_refused_at(&self) -> Option<Timestamp> {
        self.settlement()
            .filter(|winner| winner.may_hide_a_booking(self.error.as_ref()))
            .map(|winner| winner.at)
    }

    /// Whether a waiting caller should hear now: it is settled, in review, or paused with no answer under way.
    pub fn needs_attention(&self) -> bool {
        let unanswered = |pause: &Pause| !matches!(pause.resume, Resume::Stored | Resume::Sent);
        self.is_settled() || self.is_in_review() || self.pause().is_some_and(unanswered)
    }

    /// When a worker must next look at it. An unsettled operation without one is in review.
    pub fn due_at(&self) -> Option<Timestamp> {
        let Some(open) = self.open() else { return self.agenda.next_try };
        if let Some(lease) = open.lease {
            return Some(lease.until);
        }
        let lapse = match &open.progress {
            Progress::Unsent => Some(self.send_before),
            Progress::Paused(pause) if matches!(pause.resume, Resume::Awaited | Resume::Impossible) => {
                Some(pause.expires_at)
            }
            _ => None,
        };
        let review =
            if let Some(Doubt::Recent { review_at, .. }) = open.doubt { Some(review_at) } else { None };
        [self.agenda.next_try, review, lapse].into_iter().flatten().min()
    }
}
