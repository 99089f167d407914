//! Answers, which stay in memory for as long as their readers take.

use std::sync::LazyLock;

use adcp_ledger_protocol::budget::{Budget, Party};
use axum::body::Body;

use crate::Rejection;

static ANSWERS: LazyLock<Budget> = LazyLock::new(|| Budget::new(64 << 10, 1 << 20, 32 << 20, 64 << 20));

/// A body that takes room until it has been sent. With too many large ones on their way, it is refused.
pub fn answer_body(mut bytes: Vec<u8>) -> Result<Body, Rejection> {
    let room = ANSWERS.try_take(Party::current(), bytes.len()).ok_or(Rejection::Busy)?;
    if !room.is_free() {
        bytes.shrink_to_fit();
    }
    Ok(room.keep_with(bytes.into()).into())
}
