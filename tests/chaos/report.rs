//! The verdict on a run.

use std::{collections::BTreeMap, fmt};

pub const DUPLICATE: &str = "duplicate purchases";
pub const TWICE: &str = "inputs sent twice";
pub const LOST: &str = "lost acknowledged writes";
pub const FALSE: &str = "false outcomes";
pub const SECOND_EVENT: &str = "second settlement events";
pub const NO_EVENT: &str = "missing events";
pub const STRANDED: &str = "stranded operations";
pub const UNDONE: &str = "buys that differ from their last instruction";
pub const OVER_LIMIT: &str = "limits passed or miscounted";
const BREACHES: [&str; 9] =
    [DUPLICATE, TWICE, LOST, FALSE, SECOND_EVENT, NO_EVENT, STRANDED, UNDONE, OVER_LIMIT];
/// The breaches that time can still mend.
const PASSING: [&str; 3] = [NO_EVENT, STRANDED, UNDONE];
const EXAMPLES: usize = 3;

#[derive(Default)]
pub struct Report {
    counts: BTreeMap<String, usize>,
    breaches: BTreeMap<&'static str, Vec<String>>,
}

impl Report {
    pub fn add(&mut self, what: impl Into<String>, count: usize) {
        *self.counts.entry(what.into()).or_default() += count;
    }

    /// Records a breach, unless the promise holds.
    pub fn require(&mut self, holds: bool, breach: &'static str, why: impl FnOnce() -> String) {
        if !holds {
            self.breaches.entry(breach).or_default().push(why());
        }
    }

    pub fn holds(&self) -> bool {
        self.breaches.is_empty()
    }

    /// Whether more time could change the verdict no longer.
    pub fn is_final(&self) -> bool {
        self.holds() || self.breaches.keys().any(|breach| !PASSING.contains(breach))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, count) in &self.counts {
            writeln!(out, "{count:>9}  {what}")?;
        }
        for breach in BREACHES {
            let cases = self.breaches.get(breach).map_or(&[][..], Vec::as_slice);
            writeln!(out, "{:>9}  {breach}", cases.len())?;
            cases.iter().take(EXAMPLES).try_for_each(|case| writeln!(out, "  {case}"))?;
        }
        Ok(())
    }
}
