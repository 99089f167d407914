//! What a look at the seller's books does to an open operation.

use std::time::Duration;

use adcp_ledger_protocol::AdcpError;
use jiff::Timestamp;

use super::{
    Commitment, Finding, Open, Progress, Readback, Reason, Resend, Shown, Source, Standing, State, Step,
    Values, Verdict, ordering::superseded, timing::add,
};
use crate::rules::ids::MediaBuyId;

impl Step<'_, Open> {
    pub(super) fn read_back(&mut self, readback: &Readback) -> Verdict {
        let is_current = readback.epoch == self.op.agenda.epoch;
        if self.phase.is_unsent() {
            return match self.op.intent.is_stop() {
                _ if !is_current || !self.op.agenda.ask.read_back => Verdict::Stale,
                true => self.read_the_revision(&readback.finding),
                false => self.looked_for_refused(readback),
            };
        }
        // Only a look that began after the seller's books had caught up shows what is not in them.
        let is_late_enough = is_current
            && self.phase.lease.is_none()
            && matches!(&self.phase.progress, Progress::Uncertain(it) if it.listed_by <= Some(readback.began_at));
        match &readback.finding {
            Finding::Found(buys) => self.found(buys, is_late_enough, readback.began_at),
            Finding::Shown(shown) => self.compare(shown, is_late_enough),
            Finding::Nothing if is_late_enough => self.not_in_the_books(),
            Finding::Nothing => {}
            Finding::Lead(lead) => self.follow_lead(lead),
            Finding::Failed | Finding::Impossible if is_current => self.could_not_look(&readback.finding),
            Finding::Failed | Finding::Impossible => {}
        }
        if self.winner.is_some() {
            return Verdict::Accepted;
        }
        if !is_current {
            return Verdict::Stale;
        }
        if let Progress::Unconfirmed { is_listed } = &mut self.phase.progress {
            *is_listed = matches!(readback.finding, Finding::Found(_) | Finding::Shown(_));
        }
        if readback.finding != Finding::Failed {
            self.phase.obstacle.take_if(|obstacle| *obstacle == Reason::NotAuthorized);
        }
        self.op.agenda.ask.read_back = false;
        self.schedule_after(readback);
        Verdict::Accepted
    }

    fn schedule_after(&mut self, readback: &Readback) {
        let listed_by = match &self.phase.progress {
            Progress::Uncertain(uncertain) => uncertain.listed_by.filter(|at| *at > readback.began_at),
            _ => None,
        };
        match listed_by {
            // A write that adds money has waited for the books already. Any other still owes its wait.
            _ if self.may_send() && self.op.intent.adds() && self.phase.obstacle.is_none() => {
                self.op.agenda.next_try = Some(self.now);
            }
            _ if self.may_send() => {
                self.op.agenda.tries = self.op.agenda.tries.saturating_sub(1);
                self.retry_later(None);
            }
            // The buy may show at any moment, so the first looks come closer together than the routine ones.
            Some(at) => {
                self.retry_later(None);
                self.op.agenda.next_try = self.op.agenda.next_try.min(Some(at.max(self.now)));
            }
            None => self.op.agenda.next_try = Some(self.next_question()),
        }
    }

    /// A purchase that replaces refused ones has had those looked for. A buy that is surely theirs has disputed them.
    fn looked_for_refused(&mut self, readback: &Readback) -> Verdict {
        match (&readback.finding, self.phase.refusals_listed_by) {
            (Finding::Nothing, Some(at)) if readback.began_at < at => {
                self.phase.lead = None;
                self.op.agenda.next_try = Some(at.max(self.now));
            }
            // After a clear refusal the look is a precaution, so one that proves nothing holds nothing back.
            (Finding::Nothing | Finding::Impossible, _) | (_, None) => {
                self.note("observation", "The refused purchase that it replaces was looked for first.");
                self.stop_looking();
                return Verdict::Accepted;
            }
            (Finding::Lead(lead), _) => {
                self.follow_lead(lead);
                self.retry_later(Some(self.policy.poll_interval));
            }
            _ => self.retry_later(None),
        }
        if self.phase.obstacle.replace(Reason::CheckingRefusal) != Some(Reason::CheckingRefusal) {
            self.aside(Verdict::Accepted, Reason::CheckingRefusal.advice());
        }
        Verdict::Accepted
    }

    /// The look that had to come before the first attempt is over.
    pub(super) fn stop_looking(&mut self) {
        self.phase.obstacle.take_if(|obstacle| *obstacle == Reason::CheckingRefusal);
        (self.phase.refusals_listed_by, self.phase.lead) = (None, None);
        (self.op.agenda.ask.read_back, self.op.agenda.tries) = (false, 0);
        self.news(Some(self.now));
    }

    /// The ledger's stop has met a `CONFLICT`, and has had its buy read.
    fn read_the_revision(&mut self, finding: &Finding) -> Verdict {
        match finding {
            Finding::Failed => self.retry_later(None),
            Finding::Shown(shown) if shown.values == Values::Shown => {
                self.settle_completed(&Commitment::of_buy(Some(&shown.media_buy_id)), Source::Readback);
            }
            Finding::Shown(Shown { revision: Some(revision), .. }) => {
                self.effects.new_revision = Some(*revision);
                self.note(
                    "observation",
                    format!("The media buy has moved on, so the stop now names revision {revision}."),
                );
                self.stop_looking();
            }
            _ => {
                let error = self.op.error.take();
                self.settle_without_effect(State::Failed, Source::Direct, error);
            }
        }
        Verdict::Accepted
    }

    fn follow_lead(&mut self, lead: &str) {
        if self.phase.lead.as_deref() != Some(lead) {
            self.phase.lead = Some(lead.into());
            self.aside(Verdict::Hint, "A readback found a lead, which proves nothing.");
        }
    }

    fn could_not_look(&mut self, finding: &Finding) {
        if self.phase.last_error.is_none() || self.op.agenda.ask.read_back {
            self.aside(Verdict::Stale, "A readback failed.");
        }
        if let Progress::Uncertain(uncertain) = &mut self.phase.progress
            && uncertain.resend == Resend::AfterReadbackOrOnTrust
            && *finding == Finding::Impossible
            && self.policy.trust_replay
        {
            uncertain.resend = Resend::Allowed;
            self.note("observation", "The seller cannot be read back, so its replay is trusted.");
        }
    }

    /// The books had caught up, and show nothing of the write. A seller may still have it queued, so only
    /// an attempt that it answered with a refusal is accounted for by that.
    fn not_in_the_books(&mut self) {
        self.phase.lead = None;
        let Progress::Uncertain(uncertain) = &mut self.phase.progress else { return };
        if let Some(attempt) = uncertain.half_refused.take() {
            uncertain.refused_as.get_or_insert(State::Failed);
            self.phase.unaccounted.retain(|other| *other != attempt);
            self.note("observation", format!("A readback agrees that attempt {attempt} had no effect."));
            if self.phase.unaccounted.is_empty() {
                self.never_ran(Source::Readback);
            }
        } else if matches!(uncertain.resend, Resend::AfterReadbackOrOnTrust | Resend::AfterReadback) {
            uncertain.resend = Resend::Allowed;
            self.note("observation", "A readback found no trace of it, so it may be sent again.");
        }
    }

    /// A readback found the purchase's own buys.
    fn found(&mut self, buys: &[(MediaBuyId, Standing)], is_late_enough: bool, began_at: Timestamp) {
        let (taken, buys): (Vec<_>, Vec<_>) = buys.iter().partition(|(buy, _)| self.owner_of(buy).is_some());
        // Once the seller has said that its task succeeded, no approval can be pending.
        let is_approved =
            self.phase.progress == Progress::Over && (self.phase.claimed_effect || self.op.attempts == 0);
        let with =
            |wanted: &dyn Fn(Standing) -> bool| buys.iter().copied().find(|(_, standing)| wanted(*standing));
        let is_live = |standing| !matches!(standing, Standing::Rejected | Standing::Canceled);
        // The booking that follows an approval has had its time to fail.
        let is_past_approval =
            self.phase.approved_at.is_some_and(|at| add(at, self.policy.poll_interval) <= began_at);
        // Making a buy can take several writes. Only one that came after the seller had answered can be its booking.
        let made_within = self.phase.taken_within.map_or(Duration::MAX, |it| Duration::from_secs(it.into()));
        let bought = with(&|standing| match standing {
            Standing::MayAwaitApproval => is_approved,
            Standing::Changed { after } => is_approved || (is_past_approval && made_within < after),
            standing => standing == Standing::Bought,
        });
        // A list that lags may show an earlier plan's rejected buy, and not yet this one's.
        let is_all_there =
            if self.phase.is_uncertain() { is_late_enough } else { self.phase.lease.is_none() };
        if let Some((winner, _)) = bought {
            let others = buys.iter().filter(|(buy, standing)| buy != winner && is_live(*standing));
            others.for_each(|(buy, _)| self.remember_buy(Some(buy)));
            self.settle_completed(&Commitment::of_buy(Some(winner)), Source::Readback);
        } else if let Some((buy, _)) = with(&is_live) {
            self.phase.named_buy = Some(buy.clone());
            if !matches!(self.phase.progress, Progress::Unconfirmed { .. } | Progress::Paused(_)) {
                self.note(
                    "observation",
                    format!("The seller lists media buy {buy:?}, and has not confirmed it."),
                );
                let said = self.op.error.take().filter(|_| self.phase.is_said_to_be_over);
                self.rest_with_seller(Progress::Unconfirmed { is_listed: true });
                self.op.error = said;
            }
        } else if let Some((buy, standing)) = buys.first().filter(|_| is_all_there) {
            let state = if *standing == Standing::Rejected { State::Rejected } else { State::Canceled };
            let message = format!("The seller lists media buy {buy:?} as {state}, and never confirmed it.");
            let error =
                self.op.error.take().unwrap_or_else(|| AdcpError::new("MEDIA_BUY_NOT_CONFIRMED", &message));
            self.op.claimed_buys.retain(|claimed| buys.iter().all(|(buy, _)| buy != claimed));
            self.phase.claimed_effect = false;
            self.settle_without_effect(state, Source::Readback, Some(error));
        } else if let Some((buy, _)) = taken.first() {
            self.follow_lead(&format!(
                "media buy {buy:?} looks like this write's, and another operation has it."
            ));
        }
    }

    /// A readback showed the buy that the write changes.
    fn compare(&mut self, shown: &Shown, is_late_enough: bool) {
        let is_stopped = self.is_stopped();
        let values = match (self.op.intent.resumes(), shown.is_running) {
            (false, _) => shown.values,
            (true, true) => shown.values.max(Values::Shown),
            // The pause may be the later stop's doing, so the other values say whether this write ran.
            (true, false) if is_stopped && shown.values != Values::NoneAsked => shown.values,
            (true, false) => Values::Differ,
        };
        let has_the_sellers_word = matches!(self.phase.progress, Progress::Unconfirmed { .. });
        match values {
            // A task that is still open may yet change the buy, whatever the buy shows now.
            _ if matches!(self.phase.progress, Progress::Paused(_)) => {}
            _ if self.is_being_resent() || self.is_open_at_the_seller() => {}
            // The buy may have been running anyway. A resume that is still on its way would then undo the next stop.
            Values::Shown if self.op.intent.resumes() && self.phase.is_uncertain() && !is_late_enough => {}
            Values::Shown => {
                self.settle_completed(&Commitment::of_buy(Some(&shown.media_buy_id)), Source::Readback)
            }
            Values::NoneAsked | Values::Unknown if has_the_sellers_word => {
                self.settle_completed(&Commitment::of_buy(Some(&shown.media_buy_id)), Source::Readback);
            }
            Values::Differ if is_late_enough && is_stopped => {
                self.settle_without_effect(State::Canceled, Source::Readback, Some(superseded()));
            }
            Values::Differ if is_late_enough => self.not_in_the_books(),
            Values::Differ => {}
            Values::NoneAsked | Values::Unknown => {
                let revision = shown.revision.map(|revision| format!(" It is at revision {revision}."));
                let lead = "the media buy does not show whether the change was made.";
                self.follow_lead(&format!("{lead}{}", revision.unwrap_or_default()));
            }
        }
    }
}
