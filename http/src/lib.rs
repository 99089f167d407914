//! What the API and the receiver share: a server with limits on connections and headers, and
//! request bodies read within a size, a time and a memory budget.

mod answer;
mod intake;
mod server;

pub use self::{
    answer::answer_body,
    intake::{Intake, Received, Rejection, SMALL_BODY_BYTES},
    server::{HEADER_TIMEOUT, Limits, MAX_CONNECTIONS, MAX_HEADER_BYTES, serve, serve_within},
};
