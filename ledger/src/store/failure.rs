//! What PostgreSQL's errors mean to a caller.

use tokio_postgres::error::SqlState;

use crate::Error;

/// The server's message without its detail, which can quote a row.
pub(super) fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(server), _) => server.message().into(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        const MISSING: [SqlState; 3] =
            [SqlState::INVALID_SCHEMA_NAME, SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_FUNCTION];
        let Some(code) = error.code() else { return Self::Unavailable(describe(&error)) };
        let is_among = |classes: &[&str]| classes.iter().any(|class| code.code().starts_with(class));
        if MISSING.contains(code) {
            Self::NotMigrated
        } else if is_among(&["08", "57P", "25006"]) {
            // Connection trouble, a shutdown or a demoted primary: the connection is of no more use.
            Self::Unavailable(describe(&error))
        } else if is_among(&["40", "23505", "55P03", "57014", "53", "58"]) {
            // A deadlock, a key that another commit took, a timeout, or a lack of disk or memory.
            Self::Contended(describe(&error))
        } else {
            Self::Database(describe(&error))
        }
    }
}
