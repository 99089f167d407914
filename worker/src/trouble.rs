//! Logging a lasting failure once.

use adcp_ledger_core::Error;

/// Whether a repeated step failed last time.
#[derive(Default)]
pub(crate) struct Trouble(bool);

impl Trouble {
    /// The step's value, or nothing if it failed. Only the first failure of a run is logged.
    pub(crate) fn or_default<T: Default>(&mut self, step: &str, outcome: Result<T, Error>) -> T {
        if let (false, Err(error)) = (std::mem::replace(&mut self.0, outcome.is_err()), &outcome) {
            tracing::warn!(%error, "cannot {step}; trying on");
        }
        outcome.unwrap_or_default()
    }
}
