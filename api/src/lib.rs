//! The HTTP API, the console and the metrics of adcp-ledger, as an axum [`Router`](axum::Router).
//!
//! ```no_run
//! # use std::sync::Arc;
//! # async fn run(ledger: adcp_ledger_core::Ledger, directory: Arc<adcp_ledger_core::Directory>) -> std::io::Result<()> {
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:8420").await?;
//! let shutdown = tokio_util::sync::CancellationToken::new();
//! let router = adcp_ledger_api::router(ledger, directory, shutdown.clone());
//! adcp_ledger_api::serve(listener, router, shutdown).await;
//! # Ok(()) }
//! ```

// Each module uses only those listed above it.
mod limits;

mod problem;

mod body;
mod query;

mod app;

mod auth;

mod routes;

mod console;
mod document;

mod router;

pub use adcp_ledger_http::serve;

pub use self::{
    body::{operation_from_value, parse_json, parse_operation},
    document::openapi,
    limits::{MAX_BODY_BYTES, MAX_WAIT},
    problem::{Fault, Problem},
    router::{monitoring_router, router},
};
