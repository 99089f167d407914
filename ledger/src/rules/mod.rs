//! Everything that is decided. Nothing here reads a clock, a socket or a database.

pub(crate) mod adoption;
pub(crate) mod binding;
pub(crate) mod derived_key;
pub(crate) mod error;
pub mod ids;
pub(crate) mod incoming;
pub mod intent;
pub(crate) mod json;
pub mod line;
pub mod listing;
pub mod machine;
pub mod matching;
pub(crate) mod media_buy;
pub mod money;
pub mod natural_key;
pub(crate) mod new_operation;
pub(crate) mod newer;
pub(crate) mod parties;
pub(crate) mod reading;
pub(crate) mod redact;
pub(crate) mod request;
pub(crate) mod snapshot;
pub(crate) mod watch;
