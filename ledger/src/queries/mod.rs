//! Views, lists, history and the overview. Nothing here changes anything.

pub(crate) mod console;
mod freezes;
pub(crate) mod history;
pub(crate) mod list;
pub(crate) mod overview;
pub(crate) mod spreadsheet;
pub(crate) mod view;

use crate::Ledger;

/// Reads what the ledger holds. It comes from [`Ledger::queries`].
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub(crate) ledger: &'a Ledger,
}

impl Ledger {
    /// Lists, search, histories and the overview.
    pub fn queries(&self) -> Queries<'_> {
        Queries { ledger: self }
    }
}
