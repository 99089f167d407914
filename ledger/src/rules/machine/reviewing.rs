//! What people can do to a settled operation. A person's word is checked against what the ledger knows.

use super::{
    Action, Commitment, EventKind, Intent, Resolution, Settlement, Source, State, Step, Verdict, WantedStop,
};
use crate::rules::ids::MediaBuyId;

pub(super) const OWNED_BY_ANOTHER: Verdict = Verdict::Declined("that media buy belongs to another operation");
const SETTLED: Verdict = Verdict::Declined("it is settled");

impl Step<'_, Settlement> {
    pub(super) fn act(&mut self, action: &Action) -> Verdict {
        match action {
            Action::Release { .. } | Action::Restored => Verdict::Duplicate,
            Action::Cancel { .. } if self.phase.state == State::Canceled => Verdict::Duplicate,
            Action::Check => self.check(),
            Action::Stop(_) if self.had_no_effect() && self.op.claimed_buys.is_empty() => {
                Verdict::Declined("it has bought nothing")
            }
            Action::Stop(stop) => {
                self.op.wanted_stop = Some(WantedStop { stop: *stop, place: None });
                self.phase.standing_stop = Some(*stop);
                self.go_on();
                Verdict::Accepted
            }
            Action::Resolve(Resolution::Completed { media_buy_id: Some(buy) }) => self.correct(buy),
            Action::Resolve(Resolution::Reviewed { evidence, stands, frees_key }) => {
                self.review(evidence.as_deref(), stands.as_ref(), *frees_key)
            }
            Action::Resume { .. } | Action::DeclinePause { .. } => {
                Verdict::Declined("it is not in a pause that can be resumed")
            }
            Action::Approve | Action::Decline | Action::Cancel { .. } | Action::Resolve(_) => SETTLED,
        }
    }

    fn check(&mut self) -> Verdict {
        let agenda = &mut self.op.agenda;
        agenda.ask.get_task = self.op.continuation.is_some() && self.op.seller_task_id.is_none();
        agenda.ask.read_back |= self.op.intent == Intent::Purchase;
        agenda.tries = 0;
        self.news(None);
        self.go_on();
        self.note("action", "A check was asked for.");
        Verdict::Accepted
    }

    /// Puts right the id that a reviewer gave, for as long as the seller has not confirmed it with a result.
    fn correct(&mut self, buy: &MediaBuyId) -> Verdict {
        let winner = &self.phase;
        let is_a_reviewers = winner.source == Source::Operator && winner.content.is_none();
        let is_another = winner.media_buy_id.as_ref().is_some_and(|given| given != buy);
        if !(is_a_reviewers && is_another && self.op.intent == Intent::Purchase) {
            return SETTLED;
        }
        if self.owner_of(buy).is_some() {
            return OWNED_BY_ANOTHER;
        }
        let fingerprint = Commitment::of_buy(Some(buy)).fingerprint;
        self.op.claimed_buys.retain(|claimed| claimed != buy);
        let Settlement { dispute, .. } = &mut self.phase;
        dispute.rivals.retain(|rival| *rival != fingerprint);
        dispute.is_open &= !dispute.rivals.is_empty();
        self.phase.fingerprint = fingerprint;
        self.effects.disowns = self.phase.media_buy_id.replace(buy.clone());
        self.effects.owns.push(buy.clone());
        self.effects.events.push(EventKind::Revised);
        let mistaken = self.effects.disowns.as_deref().unwrap_or_default();
        self.note("action", format!("The media buy was corrected from {mistaken:?} to {buy:?}."));
        Verdict::Accepted
    }

    fn review(&mut self, evidence: Option<&str>, stands: Option<&MediaBuyId>, frees_key: bool) -> Verdict {
        let dispute = &self.phase.dispute;
        let keeps_key = self.had_no_effect() && !self.op.claimed_buys.is_empty() && !dispute.frees_key;
        if !(dispute.is_open || (keeps_key && frees_key)) {
            return Verdict::Declined("it is not disputed");
        }
        if dispute.is_open && evidence.is_some_and(|seen| seen != dispute.evidence()) {
            return Verdict::Declined(
                "the seller has said more since that evidence was seen: look at it again",
            );
        }
        if frees_key && !self.had_no_effect() {
            return Verdict::Declined("a completed purchase keeps its natural key");
        }
        if let Some(buy) = stands.filter(|buy| Some(*buy) != self.phase.media_buy_id.as_ref()) {
            if self.owner_of(buy).is_some() {
                return OWNED_BY_ANOTHER;
            }
            self.op.claimed_buys.retain(|claimed| claimed != buy);
            self.op.claimed_buys.insert(0, buy.clone());
            self.effects.owns.push(buy.clone());
        }
        (self.phase.dispute.is_open, self.phase.dispute.frees_key) = (false, frees_key);
        let note = match stands {
            Some(buy) => format!("The dispute was reviewed, and media buy {buy:?} stands."),
            None if frees_key => "The dispute was reviewed, and the natural key was freed.".into(),
            None => "The dispute was reviewed.".into(),
        };
        self.note("action", note);
        Verdict::Accepted
    }
}
