//! A scriptable AdCP seller and its surroundings, for demos and tests.
//!
//! | Part | What it is |
//! | --- | --- |
//! | [`Postgres`] | A real server that needs no setup, and can crash and fail over |
//! | [`Seller`] | An MCP and A2A seller that acts out the [`Behaviour`] a request names, and counts its purchases |
//! | [`samples`] | Valid requests and results |
//! | [`Sink`] | An HTTP endpoint that records what it is sent |
//! | [`Proxy`] | A TCP proxy that cuts, stalls and loses replies |
//!
//! ```
//! use adcp_ledger_sandbox::{Behaviour, Seller, SellerOptions, samples};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let seller = Seller::start(SellerOptions::default()).await?;
//! let order = Behaviour::LostReply.order(1);
//! let request = samples::buy(&order);
//! // Have the buyer under test send `request` to `seller.mcp_url()`; then there must be exactly one.
//! assert_eq!(seller.purchases(&order), 0);
//! # Ok(()) }
//! ```

pub mod samples;

mod goods;
mod listener;
mod proxy;
mod seller;
mod sink;

pub use adcp_ledger_postgres::{Postgres, PostgresBuilder, PostgresError};
pub use proxy::Proxy;
pub use seller::{
    A2aVersion, Behaviour, BuyAudit, Callback, Delivery, DeliveryDefault, Dialect, OAuth, OrderAudit,
    Outcome, PollTool, Replay, Seller, SellerError, SellerOptions, Totals,
};
pub use sink::{Received, Sink};

/// Locks state that stays usable after a failed assertion has unwound through it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
