//! The HTTP API, over real sockets.

mod events;
mod lists;
mod monitoring;
mod operations;
mod refusals;
