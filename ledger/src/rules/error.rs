//! What can go wrong, from the caller's point of view.

use adcp_ledger_protocol::Violation;

use super::money::Exceeded;

/// Why a call to the ledger did not do what was asked. No text holds a secret.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input is not valid, and nothing was stored. Pointers start at the operation's body, so those into the AdCP request begin with `/request`.
    #[error("invalid: {}", list(.0))]
    Invalid(Vec<Violation>),
    /// The id is taken by an operation with other content.
    #[error(
        "{0}. It was staged with other content, and nothing more has been sent: read that operation for its outcome"
    )]
    Drift(Box<Existing>),
    /// Another purchase holds the natural key.
    #[error("this order has been placed already: {}", Existing::describe(holder, state, media_buy_id.as_deref()))]
    NaturalKeyHeld {
        /// Its id.
        holder: String,
        /// Its state.
        state: String,
        /// Its buy, if one is known.
        media_buy_id: Option<String>,
    },
    /// The request's own `idempotency_key` belongs to another operation.
    #[error("this request has been staged already, under another operation id with the same idempotency_key")]
    IdempotencyKeyTaken,
    /// The write would pass a limit.
    #[error(transparent)]
    LimitExceeded(#[from] Box<Exceeded>),
    /// There is no such operation, or it is not this caller's to see.
    #[error("no such operation")]
    NotFound,
    /// The caller's role or authorization does not allow it.
    #[error("not allowed: {0}")]
    Forbidden(String),
    /// The operation's state does not allow it.
    #[error("cannot {action} operation {id}: {why}")]
    Conflict {
        /// What was asked.
        action: &'static str,
        /// Of which operation.
        id: String,
        /// Why not.
        why: &'static str,
    },
    /// A restore's freeze cannot safely be lifted yet.
    #[error("nothing was thawed: {0}")]
    StillFrozen(String),
    /// The database or the authorizer cannot be reached. A write may have been committed: repeat the call, which is safe.
    #[error("unavailable: {0}")]
    Unavailable(String),
    /// The database rolled the change back, because it lost a race or the server is short of something. Repeat the call.
    #[error("the database could not commit just now: {0}")]
    Contended(String),
    /// The database refused a statement, and nothing was written. It will refuse it again until the cause is put right.
    #[error("the database refused: {0}")]
    Database(String),
    /// The schema is missing or older than this release.
    #[error("the database schema is missing or out of date: run `adcp-ledger migrate`")]
    NotMigrated,
    /// The database holds data that is sealed under the ledger keys with these fingerprints, and this process lacks them.
    #[error(
        "the database is sealed with a ledger key that is not in database.keys (fingerprint {0}): \
         add that key, or if it is lost for good see `adcp-ledger keys forget`"
    )]
    MissingKey(String),
    /// Stored data cannot be read: a newer release wrote it, or its ledger key is not configured.
    #[error("cannot read stored data: {0}")]
    Unreadable(String),
    /// The configuration is wrong.
    #[error("{0}")]
    Config(String),
}

/// The operation that is stored under an id.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Existing {
    /// That id.
    pub id: String,
    /// Its state.
    pub state: String,
    /// The media buy that it created or changes.
    pub media_buy_id: Option<String>,
}

impl Existing {
    fn describe(id: &str, state: &str, media_buy_id: Option<&str>) -> String {
        let buy = media_buy_id.map(|buy| format!(", with media buy {buy:?}")).unwrap_or_default();
        format!("operation {id} exists and is {state}{buy}")
    }
}

impl std::fmt::Display for Existing {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&Self::describe(&self.id, &self.state, self.media_buy_id.as_deref()))
    }
}

impl Error {
    /// One violation.
    pub fn invalid(pointer: &str, message: impl Into<String>) -> Self {
        Self::Invalid(vec![Violation::new(pointer, message)])
    }

    /// A stable name for the kind of error.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Invalid(_) => "invalid",
            Self::Drift(_) => "drift",
            Self::NaturalKeyHeld { .. } => "natural_key_held",
            Self::IdempotencyKeyTaken => "idempotency_key_taken",
            Self::LimitExceeded(_) => "limit_exceeded",
            Self::NotFound => "not_found",
            Self::Forbidden(_) => "forbidden",
            Self::Conflict { .. } => "conflict",
            Self::StillFrozen(_) => "still_frozen",
            Self::Unavailable(_) | Self::Contended(_) | Self::Database(_) => "unavailable",
            Self::NotMigrated => "not_migrated",
            Self::Unreadable(_) => "unreadable",
            Self::Config(_) | Self::MissingKey(_) => "misconfigured",
        }
    }

    /// Whether the same call may succeed in a moment.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Contended(_))
    }
}

fn list(violations: &[Violation]) -> String {
    violations.iter().map(Violation::to_string).collect::<Vec<_>>().join("; ")
}
