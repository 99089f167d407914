//! Keeping an operation's commitment in step with what is decided about it.

use rust_decimal::Decimal;

use super::{Budget, Currency, Money, Standing};
use crate::rules::{
    ids::MediaBuyId,
    machine::{Decision, Entry, EventKind, Intent, Keep, Operation},
};

/// How far a decision moves the totals of one currency.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Charge {
    pub currency: Currency,
    pub committed: Decimal,
    /// The part of that which is not settled.
    pub open: Decimal,
}

impl Operation {
    /// What it holds against the limits and in the report, unless that is nothing.
    pub fn counted(&self) -> Option<Money> {
        self.commitment.counted(match self.is_settled() {
            false => Standing::Open,
            true if self.had_no_effect() => Standing::NoEffect,
            true => Standing::Completed,
        })
    }

    /// What it adds to the totals as it stands.
    pub fn charge(&self) -> Option<Charge> {
        let Money { amount, currency } = self.counted()?;
        Some(Charge {
            currency,
            committed: amount,
            open: if self.is_settled() { Decimal::ZERO } else { amount },
        })
    }

    /// The buys that count beside its outcome. The empty id stands for an effect that the seller named no buy for.
    fn other_buys(&self) -> Vec<&str> {
        let named = self.claimed_buys.iter().map(MediaBuyId::as_str);
        let Some(winner) = self.settlement() else {
            // The first is taken for its own.
            return named.skip(1).filter(|_| self.intent == Intent::Purchase).collect();
        };
        let is_contradicted = self.had_no_effect() && !winner.dispute.rivals.is_empty();
        let mut others: Vec<_> = match self.intent {
            // A reviewer has said that nothing was bought, and the seller has not said otherwise since.
            _ if winner.dispute.frees_key && !is_contradicted => Vec::new(),
            Intent::Purchase => named.filter(|buy| winner.media_buy_id.as_deref() != Some(buy)).collect(),
            _ => Vec::new(),
        };
        others.extend((is_contradicted && others.is_empty()).then_some(""));
        others
    }

    /// Counts what the seller has booked beside the outcome. `shown` gives what was just heard of a buy.
    pub fn count_other_buys(&mut self, shown: impl Fn(&str) -> Option<Budget>) {
        let others = self.other_buys().into_iter().map(|buy| (buy.to_owned(), shown(buy))).collect();
        self.commitment.count_others(others);
    }

    /// What the seller's figures for a whole buy say of this write.
    pub fn share_of(&self, mut shown: Budget) -> Budget {
        let is_concerned = self.intent == Intent::Purchase || self.commitment.depends_on_its_buy();
        // Sellers show a total of zero for a buy that they have yet to price.
        shown.total = shown.total.filter(|total| is_concerned && !total.is_zero());
        shown
    }
}

/// Takes into a decision's commitment what its input says of budgets. `shown` gives that for a media buy.
pub fn account(decision: &mut Decision, shown: impl Fn(&str) -> Option<Budget>) {
    let Decision { next: op, effects, .. } = decision;
    let excess = op.commitment.excess();
    let own = || op.media_buy_id().and_then(|buy| shown(buy)).map(|budget| op.share_of(budget));
    let says_more = effects.keep == Keep::Latest || effects.events.contains(&EventKind::Disputed);
    if effects.keep == Keep::Result {
        let own = own().unwrap_or_default();
        op.commitment.confirm(&own);
    } else if says_more
        && !op.had_no_effect()
        && let Some(own) = own()
    {
        op.commitment.contest(&own);
    }
    op.count_other_buys(&shown);
    if op.commitment.excess() != excess
        && let Some(note) = op.commitment.describe_excess()
    {
        effects.events.push(EventKind::Overcommitted);
        effects.entries.push(Entry { kind: "observation", note: note.into() });
    }
}

/// How the totals move when an operation goes from `before`, or from not being stored, to `after`.
pub fn charges(before: Option<&Operation>, after: &Operation) -> Vec<Charge> {
    let (old, new) = (before.and_then(Operation::charge), after.charge());
    let undone = |it: Charge| Charge { committed: -it.committed, open: -it.open, ..it };
    match (old, new) {
        _ if old == new => Vec::new(),
        (Some(old), Some(new)) if old.currency == new.currency => {
            vec![Charge { committed: new.committed - old.committed, open: new.open - old.open, ..new }]
        }
        _ => old.map(undone).into_iter().chain(new).collect(),
    }
}
