//! Exit codes.

use adcp_ledger_core::{Error, OperationView, State};

/// How a command ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Exit {
    #[default]
    Success = 0,
    Failure = 1,
    Usage = 2,
    Invalid = 3,
    Conflict = 4,
    Denied = 5,
    Unavailable = 6,
    NoEffect = 7,
    Open = 8,
    Interrupted = 130,
}

/// The same, for `--help`.
pub const HELP: &str = "Exit codes:
  0  Done
  1  A check failed, or an error not listed here
  2  The command line or the configuration is wrong
  3  The input is invalid, and nothing was stored
  4  Refused: a limit, a held natural key, a changed request, or the operation's state
  5  No such operation, or not allowed
  6  The database is down or not migrated; the command is safe to repeat
  7  The write did not happen: failed, rejected or canceled
  8  Not settled when --wait ended, a person is needed, or the books do not agree
130  The demo or a bulk submit was interrupted";

impl Exit {
    /// The code for an error.
    pub fn of_error(error: &Error) -> Self {
        match error {
            Error::Config(_) | Error::MissingKey(_) => Self::Usage,
            Error::Invalid(_) => Self::Invalid,
            Error::Drift(_)
            | Error::NaturalKeyHeld { .. }
            | Error::IdempotencyKeyTaken
            | Error::StillFrozen(_)
            | Error::LimitExceeded(_)
            | Error::Conflict { .. } => Self::Conflict,
            Error::NotFound | Error::Forbidden(_) => Self::Denied,
            Error::Unavailable(_) | Error::Contended(_) | Error::Database(_) | Error::NotMigrated => {
                Self::Unavailable
            }
            _ => Self::Failure,
        }
    }

    /// The code for a write's outcome. One that is still open is a success, unless it was waited for.
    pub fn of_outcome(operation: &OperationView, waited: bool) -> Self {
        match operation.settled {
            _ if operation.disputed => Self::Open,
            true if !operation.is(State::Completed) => Self::NoEffect,
            false if waited => Self::Open,
            _ => Self::Success,
        }
    }
}
