//! The seller's URLs.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::{any, get, post},
};
use serde::Serialize;

use super::{Shared, a2a, book::Book, control, identity, mcp};

pub(super) fn router(seller: Arc<Shared>) -> Router {
    let mut router = Router::new();
    if !seller.options.is_prebid() {
        router = router.route("/mcp", post(mcp::post).delete(mcp::end_session));
    }
    router
        .route("/mcp/", post(mcp::post).delete(mcp::end_session))
        .route("/", post(a2a::post))
        .route("/.well-known/agent-card.json", get(a2a::card))
        .route("/.well-known/agent.json", get(a2a::card))
        .route("/.well-known/jwks.json", get(identity::jwks))
        .route("/.well-known/brand.json", get(identity::brand))
        .route("/.well-known/governance-revocations.json", get(identity::revocations))
        .route("/oauth/token", post(identity::token))
        .route("/elsewhere", any(elsewhere))
        .route("/_audit", get(async |seller, headers| report(seller, headers, Book::audit)))
        .route("/_audit/buys", get(async |seller, headers| report(seller, headers, Book::buy_audits)))
        .route("/_audit/totals", get(async |seller, headers| report(seller, headers, |book| book.totals)))
        .route("/_control", post(control::post))
        .layer(DefaultBodyLimit::max(adcp_ledger_protocol::json::MAX_BYTES))
        .with_state(seller)
}

/// The audit quotes requests, so beyond loopback it needs the token.
fn report<T: Serialize>(
    State(seller): State<Arc<Shared>>,
    headers: HeaderMap,
    read: fn(&Book) -> T,
) -> Response {
    let local = seller.options.listen.ip().is_loopback();
    if !local && !identity::bearer(&headers).is_some_and(|token| seller.is_token(token)) {
        return identity::unauthorized();
    }
    let report = read(&seller.book());
    Json(report).into_response()
}

async fn elsewhere(State(seller): State<Arc<Shared>>) -> StatusCode {
    seller.book().totals.redirects_followed += 1;
    StatusCode::NOT_FOUND
}
