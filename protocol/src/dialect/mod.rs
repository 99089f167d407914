//! Sellers' dialects: the ways in which real sellers depart from the protocol and still make sense.
//!
//! Everything here is pure, and runs before any rule sees a payload. It mends only what commits
//! nothing: no id, amount or status is ever guessed, and the bytes that arrived are left as they are.

mod conform;
mod mend;
mod tasks;
mod words;

pub use conform::conform;
pub use mend::{Blemish, mend};
pub use tasks::APPROVED;
pub(crate) use tasks::mend_task;
pub(crate) use words::{Complaint, speaks_of_a_session};
