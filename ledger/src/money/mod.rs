//! What has been committed and spent, and how much of each limit is left.

mod audit;
mod limits;
mod report;

pub use self::{
    limits::{Allowance, LimitUsage},
    report::{Report, ReportItem},
};
use crate::Ledger;

/// A ledger's limits and totals. It only reads.
#[derive(Clone, Copy)]
pub struct Finances<'a>(&'a Ledger);

impl Ledger {
    /// Limits and totals.
    pub fn money(&self) -> Finances<'_> {
        Finances(self)
    }
}
