//! The routes, the console and the document, put together.

use std::sync::{Arc, LazyLock};

use adcp_ledger_core::{Directory, Ledger};
use axum::{
    Router,
    http::{HeaderMap, StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use tokio_util::sync::CancellationToken;

use crate::{
    app::Shared,
    console,
    document::openapi,
    problem::Problem,
    routes::{self, monitoring},
};

/// The API under `/v1`, the console under `/console`, `/openapi.json`, and the routes of
/// [`monitoring_router`]. Once `shutdown` is cancelled, long waits answer with what is known.
pub fn router(ledger: Ledger, directory: Arc<Directory>, shutdown: CancellationToken) -> Router {
    static JSON: LazyLock<String> = LazyLock::new(|| openapi().to_json().expect("it has only string keys"));
    let app = Arc::new(Shared::new(ledger.clone(), directory, shutdown));
    let api = Router::from(routes::v1())
        .route("/openapi.json", get(async || ([(header::CONTENT_TYPE, "application/json")], JSON.as_str())))
        .merge(console::routes())
        .with_state(app);
    with_problems(api.merge(monitoring::router(ledger))).fallback(async |request: HeaderMap| {
        let is_browser =
            request.get(header::ACCEPT).is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
        if is_browser { console::no_such_page() } else { no_such_route().into_response() }
    })
}

/// `/healthz`, `/readyz` and `/metrics` alone, for a process without the API. None needs a token.
pub fn monitoring_router(ledger: Ledger) -> Router {
    with_problems(monitoring::router(ledger))
}

fn no_such_route() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "no_such_route", "there is no such route: see /openapi.json")
}

fn with_problems(router: Router) -> Router {
    router.fallback(async || no_such_route()).method_not_allowed_fallback(async || {
        let detail = "the route does not take this method: see the Allow header";
        Problem::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", detail)
    })
}
