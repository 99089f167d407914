//! Compares a buy as it stands at the seller with the last instructions that the ledger accepted.

use crate::{
    checker::{Case, Record},
    plan::{Instruction, LIMITED},
    report::{FALSE, LOST, OVER_LIMIT, Report, STRANDED, UNDONE},
    sinks::Events,
};

impl Case {
    /// The changes that the ledger has, in the order staged.
    fn instructions(&self) -> impl DoubleEndedIterator<Item = (Instruction, &Record)> {
        let all = self.told.order.changes.iter().zip(&self.changes);
        all.map(|(change, record)| (change.instruction, record)).filter(|(_, record)| record.exists())
    }

    fn was_made(&self, change: &Record) -> bool {
        let mut made = self.buy.iter().flat_map(|buy| &buy.changes);
        made.any(|key| change.books.iter().any(|book| book.idempotency_key == *key))
    }

    /// A change that waited is priced again at its turn, and refused unsent if it no longer fits the limit.
    fn met_the_limit(&self, change: &Record) -> bool {
        let is_refused = change.is("canceled") && change.operation["error"]["code"] == "BUDGET_EXCEEDED";
        is_refused && change.books.is_empty() && self.told.order.tenant == LIMITED
    }

    pub fn highest_budget(&self) -> u64 {
        let budgets = self.instructions().filter_map(|(instruction, record)| match instruction {
            Instruction::Budget(amount) if self.was_made(record) => Some(amount),
            _ => None,
        });
        let bought = self.buy.as_ref().map(|_| self.told.order.budget);
        budgets.chain(bought).max().unwrap_or(0).into()
    }

    pub fn judge_changes(&self, events: &Events, report: &mut Report) {
        let is_complete =
            !self.purchase.is("completed") || self.changes.len() == self.told.order.changes.len();
        self.purchase.require(report, is_complete, STRANDED, "a change to its buy was never acknowledged");
        for (record, accepted) in self.changes.iter().zip(&self.told.changes).filter(|(it, _)| !it.exists()) {
            report.add("changes refused at the limit", usize::from(!accepted));
            record.require(report, !accepted, LOST, "it was acknowledged and is gone");
            record.require(report, record.books.is_empty(), OVER_LIMIT, "it was refused, and sent");
        }
        for (place, (instruction, record)) in self.instructions().enumerate() {
            let later = || self.instructions().skip(place + 1);
            let excuse = later().next().map(|_| "a later change to its buy went out while it was in doubt");
            record.judge("changes", excuse, events, report);
            // A pause or a resume also completes if the buy shows it already.
            let is_true = match instruction {
                _ if !record.is_settled() => true,
                Instruction::Budget(_) => record.is("completed") == self.was_made(record),
                Instruction::Pause => record.is("completed"),
                Instruction::Resume => record.is("completed") || later().any(|it| it.0 == Instruction::Pause),
            };
            record.require(report, is_true, FALSE, "the seller did otherwise");
        }
        self.judge_final_state(report);
    }

    fn judge_final_state(&self, report: &mut Report) {
        let Some(buy) = self.buy.as_ref().filter(|_| !self.changes.is_empty()) else { return };
        report.add("buys compared with their last instructions", 1);
        let standing = || self.instructions().filter(|it| !self.met_the_limit(it.1));
        report.add(
            "changes refused at the limit at their turn",
            self.instructions().count() - standing().count(),
        );
        let last = |is_budget| standing().rfind(|it| matches!(it.0, Instruction::Budget(_)) == is_budget);
        for (instruction, record) in [last(true), last(false)].into_iter().flatten() {
            let is_in_force = match instruction {
                Instruction::Budget(amount) => buy.budget == f64::from(amount),
                Instruction::Pause => buy.status == "paused",
                Instruction::Resume => buy.status != "paused",
            };
            let is_in_doubt = record.is("needs-review");
            report
                .add("buys that differ, and are shown as in doubt", usize::from(!is_in_force && is_in_doubt));
            report.require(is_in_force || is_in_doubt, UNDONE, || {
                let stories: String =
                    self.instructions().map(|it| format!("    {:?}\n{}", it.0, it.1.story())).collect();
                format!(
                    "{}: the last word was {instruction:?}, and the seller has {buy:?}\n{stories}",
                    record.name
                )
            });
        }
    }
}
