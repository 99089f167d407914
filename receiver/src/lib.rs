//! Verified AdCP callbacks, as an axum [`Router`] that a host can mount.
//!
//! Mount it wherever the ledger's `public_url` leads. Signatures are checked against the URL stored
//! with each operation, so proxies may rewrite the host and the path.
//!
//! ```no_run
//! # async fn run(ledger: adcp_ledger_core::Ledger) -> std::io::Result<()> {
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:8421").await?;
//! adcp_ledger_receiver::serve(listener, adcp_ledger_receiver::router(ledger), Default::default()).await;
//! # Ok(()) }
//! ```

use adcp_ledger_core::{Ledger, Receipt, Route};
use adcp_ledger_http::{Intake, Limits, Rejection, SMALL_BODY_BYTES};
use axum::{
    Router,
    body::HttpBody,
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// A database behind a pooler can be down without refusing anything. The seller gets its 503 before its own timeout.
const ANSWER_WITHIN: std::time::Duration = std::time::Duration::from_secs(8);

/// The largest callback, as the protocol sets it.
pub const MAX_BODY_BYTES: usize = 1 << 20;

/// The most callbacks in hand at once. One more is answered 503.
pub const MAX_REQUESTS: usize = 1024;

const MAX_BYTES_IN_HAND: usize = 16 << 20;

/// The port is open to anyone, so it takes less than the API's does.
const LIMITS: Limits = Limits { connections: 2 * MAX_REQUESTS, header_bytes: 16 << 10 };

/// Serves `router` within the receiver's limits until `shutdown`, then lets the requests in flight finish.
pub async fn serve(listener: TcpListener, router: Router, shutdown: CancellationToken) {
    adcp_ledger_http::serve_within(LIMITS, listener, router, shutdown).await;
}

/// The callback and push routes, with `/healthz` and `/readyz`.
pub fn router(ledger: Ledger) -> Router {
    let intake = Intake::new(MAX_BODY_BYTES, MAX_REQUESTS, MAX_BYTES_IN_HAND);
    let health = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready));
    let callbacks = Router::new()
        .route("/adcp/webhook/{task_type}/{agent_id}/{operation_id}", axum::routing::any(receive))
        .route("/a2a/push/{agent_id}/{operation_id}", axum::routing::any(receive));
    // A proxy may pass the public URL's own path on, or strip it.
    let prefix = ledger.public_url().and_then(|url| url.splitn(4, '/').nth(3)).map(|path| format!("/{path}"));
    let prefixed = prefix.map_or_else(Router::new, |prefix| Router::new().nest(&prefix, callbacks.clone()));
    health.merge(callbacks).merge(prefixed).with_state((ledger, intake))
}

async fn ready(State((ledger, _)): State<(Ledger, Intake)>) -> Response {
    match ledger.ready().await {
        Ok(()) => "ok\n".into_response(),
        Err(_) => refuse(StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
    }
}

async fn receive(State((ledger, intake)): State<(Ledger, Intake)>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    if head.method != Method::POST {
        return ([(header::ALLOW, "POST")], refuse(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"))
            .into_response();
    }
    let Some(route) = route_of(head.uri.path()) else { return refuse(StatusCode::NOT_FOUND, "not_found") };
    let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let is = |wanted: &str| {
        content_type
            .and_then(|it| it.split(';').next())
            .is_some_and(|it| it.trim().eq_ignore_ascii_case(wanted))
    };
    if !(is("application/json") || (route.task_type.is_none() && is("application/a2a+json"))) {
        return refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type");
    }
    // Only someone who has been given a route may take a share of the room for large bodies.
    let size = body.size_hint().upper();
    let needs_room =
        size.is_none_or(|size| (SMALL_BODY_BYTES as u64 + 1..=MAX_BODY_BYTES as u64).contains(&size));
    if needs_room
        && let Err(receipt) =
            timeout(ANSWER_WITHIN, ledger.check_route(route)).await.unwrap_or(Err(Receipt::Retry))
    {
        return answer(receipt);
    }
    let received = match intake.read_for(if needs_room { route.agent_id } else { "" }, body).await {
        Ok(received) => received,
        Err(Rejection::Busy) => return refuse(StatusCode::SERVICE_UNAVAILABLE, "busy"),
        Err(rejection) => return refuse(rejection.status(), "body_refused"),
    };
    let mut receiving = Box::pin(async move {
        let received = received;
        match route_of(head.uri.path()) {
            Some(route) => ledger.receive(route, &head.headers, received.body.clone()).await,
            None => Receipt::NotFound,
        }
    });
    answer(timeout(ANSWER_WITHIN, &mut receiving).await.unwrap_or_else(|_| {
        // It runs on, keeping its room, so that a slow key fetch is done by the time of the retry.
        tokio::spawn(receiving);
        Receipt::Retry
    }))
}

fn route_of(path: &str) -> Option<Route<'_>> {
    match path.split('/').collect::<Vec<_>>()[..] {
        ["", "adcp", "webhook", task_type, agent_id, operation_id] => {
            Some(Route { task_type: Some(task_type), agent_id, operation_id })
        }
        ["", "a2a", "push", agent_id, operation_id] => {
            Some(Route { task_type: None, agent_id, operation_id })
        }
        _ => None,
    }
}

fn answer(receipt: Receipt) -> Response {
    match receipt {
        Receipt::Stored => StatusCode::OK.into_response(),
        Receipt::Malformed(code) => refuse(StatusCode::BAD_REQUEST, code),
        Receipt::Refused(refusal) => {
            let challenge = format!("Signature error=\"{}\"", refusal.code());
            ([(header::WWW_AUTHENTICATE, challenge)], refuse(StatusCode::UNAUTHORIZED, refusal.code()))
                .into_response()
        }
        Receipt::NotFound => refuse(StatusCode::NOT_FOUND, "not_found"),
        Receipt::Conflict => refuse(StatusCode::CONFLICT, "conflict"),
        Receipt::Full => refuse(StatusCode::TOO_MANY_REQUESTS, "too_many_deliveries"),
        Receipt::Retry => refuse(StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
    }
}

/// The body is one of a fixed few, so nothing that a sender wrote or an error said is reflected.
fn refuse(status: StatusCode, code: &'static str) -> Response {
    let mut response =
        (status, [(header::CONTENT_TYPE, "application/json")], format!("{{\"error\":\"{code}\"}}"))
            .into_response();
    if matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
