//! Everything that is decided. Nothing here reads a clock, a socket or a database.

pub(crate) mod binding;
pub(crate) mod derived_key;
pub mod ids;
pub mod machine;
pub(crate) mod media_buy;
pub mod money;
pub mod natural_key;
pub(crate) mod reading;
pub(crate) mod redact;
pub(crate) mod request;
pub(crate) mod watch;
