//! The HTTP API, the console and the metrics of adcp-ledger, as an axum [`Router`].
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

mod auth;
mod body;
mod console;
mod document;
mod events;
mod media_buys;
mod monitoring;
mod operations;
mod problem;
mod query;

use std::{sync::Arc, time::Duration};

use adcp_ledger_core::{Directory, Ledger, MAX_REQUEST_BYTES};
pub use adcp_ledger_http::serve;
use adcp_ledger_http::{Intake, MAX_CONNECTIONS};
use axum::{Router, http::StatusCode};
use tokio_util::sync::CancellationToken;

pub use self::{
    body::{operation_from_value, parse_json, parse_operation},
    document::openapi,
    problem::{Fault, Problem},
};

/// The largest request body: the largest AdCP request, and room for the members around it.
pub const MAX_BODY_BYTES: usize = MAX_REQUEST_BYTES + (64 << 10);

/// The longest `wait`. A longer one is cut to this.
pub const MAX_WAIT: Duration = Duration::from_secs(300);

const MAX_BYTES_IN_HAND: usize = 2 * MAX_BODY_BYTES;

/// What every handler shares.
struct Shared {
    ledger: Ledger,
    directory: Arc<Directory>,
    intake: Intake,
    /// A stranger's login form is read in a small room of its own, so that it cannot crowd out a buy.
    login_intake: Intake,
    shutdown: CancellationToken,
}

impl Shared {
    fn new(ledger: Ledger, directory: Arc<Directory>, shutdown: CancellationToken) -> Self {
        let intake = Intake::new(MAX_BODY_BYTES, MAX_CONNECTIONS, MAX_BYTES_IN_HAND);
        Self { ledger, directory, intake, login_intake: Intake::new(16 << 10, 64, 1 << 20), shutdown }
    }
}

type App = Arc<Shared>;

/// The API under `/v1`, the console under `/console`, `/openapi.json`, and the routes of
/// [`monitoring_router`]. Once `shutdown` is cancelled, long waits answer with what is known.
pub fn router(ledger: Ledger, directory: Arc<Directory>, shutdown: CancellationToken) -> Router {
    let app = Arc::new(Shared::new(ledger.clone(), directory, shutdown));
    let api = Router::from(document::routes()).merge(console::routes()).with_state(app);
    with_problems(api.merge(monitoring::router(ledger)))
}

/// `/healthz`, `/readyz` and `/metrics` alone, for a process without the API. None needs a token.
pub fn monitoring_router(ledger: Ledger) -> Router {
    with_problems(monitoring::router(ledger))
}

fn with_problems(router: Router) -> Router {
    router
        .fallback(async || {
            Problem::new(StatusCode::NOT_FOUND, "no_such_route", "there is no such route: see /openapi.json")
        })
        .method_not_allowed_fallback(async || {
            let detail = "the route does not take this method: see the Allow header";
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", detail)
        })
}
