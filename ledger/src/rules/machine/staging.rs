//! How an operation begins.

use jiff::Timestamp;

use super::{
    Agenda, EventKind, Intent, Limited, Open, Operation, Phase, Progress, Staging, Step, Verdict,
    timing::{CALLER_GRACE, add},
};
use crate::rules::{
    ids::{MediaBuyId, SellerTaskId},
    natural_key,
};

impl Operation {
    /// An operation that has yet to be staged.
    pub fn new(intent: Intent, open: Open, send_before: Timestamp, now: Timestamp) -> Self {
        Self {
            intent,
            commitment: Default::default(),
            created_at: now,
            send_before,
            attempts: 0,
            pauses: 0,
            setbacks: 0,
            key_place: Default::default(),
            place: None,
            seller_task_id: None,
            continuation: None,
            error: None,
            claimed_buys: Vec::new(),
            wanted_stop: None,
            agenda: Agenda::default(),
            phase: Phase::Open(open),
        }
    }

    /// A write that another system sent, to be followed by its task id or confirmed by its media buy.
    pub fn adopted(
        intent: Intent,
        task_id: Option<SellerTaskId>,
        media_buy_id: Option<MediaBuyId>,
        now: Timestamp,
    ) -> Self {
        let progress = if task_id.is_some() { Progress::Submitted } else { Progress::Over };
        let open = Open { progress, unaccounted: vec![0], named_buy: media_buy_id, ..Open::default() };
        Self { seller_task_id: task_id, ..Self::new(intent, open, now, now) }
    }
}

impl Step<'_, Open> {
    pub(super) fn stage(&mut self, staging: &Staging) -> Verdict {
        if self.op.intent == Intent::Purchase {
            match natural_key::admit(&self.around.holders, &staging.grounds) {
                Ok(place) => self.op.key_place = place,
                Err(refusal) => return Verdict::KeyRefused(refusal),
            }
        }
        if !self.phase.is_unsent() {
            return self.adopt();
        }
        self.phase.holds.approval = staging.needs_approval && !self.op.intent.is_stop();
        if self.phase.holds.approval {
            self.effects.events.push(EventKind::ApprovalRequested);
        }
        if self.phase.holds.any() {
            let is_held = self.phase.holds.dispatch;
            self.note("staged", if is_held { "Staged and held." } else { "Staged, to wait for approval." });
            return Verdict::Accepted;
        }
        self.note("staged", "Staged.");
        self.make_ready();
        match (self.hindrance(), staging.begin) {
            (Some(hindrance), _) => self.hinder(hindrance),
            (None, Some(begin)) if self.may_send() && !self.op.agenda.ask.any() => self.begin(begin),
            (None, _) => Verdict::Accepted,
        }
    }

    pub(super) fn limited(&mut self, limited: &Limited) -> Verdict {
        match limited {
            _ if !self.phase.is_unsent() => {}
            Limited::Refused(error) => self.forbid_sending(error.clone()),
            Limited::NeedsApproval => {
                (self.phase.holds.approval, self.phase.obstacle, self.phase.waits_for) = (true, None, None);
                self.op.agenda.next_try = None;
                self.effects.events.push(EventKind::ApprovalRequested);
            }
        }
        Verdict::Declined("a limit holds it back")
    }

    fn adopt(&mut self) -> Verdict {
        if let Some(buy) = self.phase.named_buy.clone() {
            if self.owner_of(&buy).is_some() {
                return Verdict::Declined("that media buy belongs to another operation");
            }
            // Taking it now is what lets only one of two adoptions through.
            self.effects.owns.push(buy);
        }
        self.note("staged", "Adopted from another system.");
        self.op.agenda.next_try = Some(self.now);
        Verdict::Accepted
    }

    /// Nobody's word is needed any more, so the write takes its place and is left to its caller for a moment.
    pub(super) fn make_ready(&mut self) {
        self.join_lines();
        let is_a_new_plan = self.op.intent == Intent::Purchase && self.op.key_place.number > 0;
        for refused in
            natural_key::replaced(&self.around.holders, self.op.key_place).filter(|_| is_a_new_plan)
        {
            let listed_by =
                refused.doubtfully_refused_at.map(|at| add(at.min(self.now), self.policy.poll_interval));
            self.phase.refusals_listed_by = self.phase.refusals_listed_by.max(listed_by);
            self.op.agenda.ask.read_back = true;
        }
        self.op.agenda.next_try = Some(self.after(CALLER_GRACE));
    }
}
