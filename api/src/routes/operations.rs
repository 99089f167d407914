//! The routes under `/v1/operations`.

use adcp_ledger_core::{CurrentPause, HistoryItem, NewOperation, OperationView, Page, Review, Role};
use axum::{
    body::Body,
    extract::{Request, State},
    http::{StatusCode, Uri},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::Instrument;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    app::App,
    auth::Auth,
    body::{NoMembers, operation_from_value},
    problem::{Reply, json, ok},
    query::{Id, Paging, Params, Steps, Wait},
};

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(put_operation, get_operation))
        .routes(routes!(list_operations))
        .routes(routes!(get_history))
        .routes(routes!(dispatch_operation))
        .routes(routes!(check_operation))
        .routes(routes!(get_pause))
        .routes(routes!(resume_operation))
        .routes(routes!(resolve_operation))
        .routes(routes!(cancel_operation))
}

/// Stage a write and dispatch it
///
/// Once this answers 200 or 201 the write survives any crash. After a timeout or a 503, send the
/// same request again: the same id with the same content returns the stored operation.
#[utoipa::path(
    put, path = "/v1/operations/{id}", tag = "operations",
    params(Id, Wait, ("traceparent" = Option<String>, Header, nullable = false, description = "W3C trace context, carried to the seller and the events")),
    request_body(content = NewOperation, example = json!({
        "seller": "daily-news",
        "natural_key": "order-1",
        "request": {
            "account": {"account_id": "acct-1"},
            "brand": {"domain": "advertiser.example"},
            "feed_version": "feed-1",
            "purchases": [{"product_id": "display-1", "pricing_option_id": "cpm-usd", "budget": 1000}],
            "start_time": "asap",
            "end_time": "2099-01-01T00:00:00Z",
        },
    })),
    responses(
        (status = 201, description = "The operation is new", body = OperationView),
        (status = 200, description = "The same operation was staged before", body = OperationView),
        (status = 409, description = "`drift`, `natural_key_held` or `idempotency_key_taken`"),
    ),
)]
async fn put_operation(State(app): State<App>, auth: Auth, Steps(id): Steps, request: Request) -> Reply {
    let (head, body) = request.into_parts();
    let (caller, patience) = (auth.acting_as(Role::Buyer)?, Params::read(&head.uri, Params::wait)?);
    let (body, room) = app.read_json(&caller, body).await?;
    let mut new = operation_from_value(body)?;
    new.traceparent = head.headers.get("traceparent").and_then(|it| it.to_str().ok()).map(Into::into);
    drop(head);
    let span =
        tracing::info_span!("put", operation = id, tenant = caller.tenant, traceparent = new.traceparent);
    let staged = app.submit(caller, id, new, room, patience).instrument(span).await?;
    Ok(json(if staged.created { StatusCode::CREATED } else { StatusCode::OK }, &staged.operation))
}

/// Fetch an operation
#[utoipa::path(
    get, path = "/v1/operations/{id}", tag = "operations", params(Id, Wait),
    responses((status = 200, description = "The operation, with its redacted request", body = OperationView)),
)]
async fn get_operation(State(app): State<App>, auth: Auth, Steps(id): Steps, uri: Uri) -> Reply {
    ok(&app.wait(&auth.caller()?, &id, Params::read(&uri, Params::wait)?).await?)
}

/// List operations
///
/// The last staged comes first, or with `settled_from` or `settled_to` the last settled. Filters
/// match exactly. Without `X-Tenant` it covers all of the principal's tenants.
#[utoipa::path(
    get, path = "/v1/operations", tag = "operations",
    params(
        ("state" = Option<adcp_ledger_core::State>, Query, nullable = false),
        ("seller" = Option<String>, Query, nullable = false),
        ("tool" = Option<String>, Query, nullable = false),
        ("staged_by" = Option<String>, Query, nullable = false, description = "A principal"),
        ("account" = Option<String>, Query, nullable = false, description = "An account id"),
        ("natural_key" = Option<String>, Query, nullable = false),
        ("media_buy_id" = Option<String>, Query, nullable = false),
        ("purchase_order_ref" = Option<String>, Query, nullable = false),
        ("disputed" = Option<bool>, Query, nullable = false),
        ("settled_from" = Option<String>, Query, nullable = false, format = DateTime, description = "Settled at or after this time"),
        ("settled_to" = Option<String>, Query, nullable = false, format = DateTime, description = "Settled before this time"),
        Paging,
    ),
    responses((status = 200, description = "One page", body = Page)),
)]
async fn list_operations(State(app): State<App>, auth: Auth, uri: Uri) -> Reply {
    ok(&app.ledger.queries().list(&auth.tenants()?, &Params::read(&uri, Params::filter)?).await?)
}

/// An operation's history.
#[derive(Serialize, ToSchema)]
struct History {
    /// Attempts, observations and actions, oldest first.
    items: Vec<HistoryItem>,
}

/// Fetch an operation's history
#[utoipa::path(
    get, path = "/v1/operations/{id}/history", tag = "operations", params(Id),
    responses((status = 200, description = "Who said what and when, with the evidence", body = History)),
)]
async fn get_history(State(app): State<App>, auth: Auth, Steps(id): Steps, uri: Uri) -> Reply {
    Params::none(&uri)?;
    ok(&History { items: app.ledger.queries().history(&auth.caller()?, &id).await? })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Dispatch {
    /// A governance token that was got for the frozen request.
    governance_context: Option<String>,
}

/// Release a held operation
///
/// It answers once the seller has. Repeating it sends nothing more.
#[utoipa::path(
    post, path = "/v1/operations/{id}/dispatch", tag = "operations", params(Id, Wait),
    request_body = Option<Dispatch>,
    responses(
        (status = 200, description = "The operation afterwards", body = OperationView),
        (status = 409, description = "`conflict`: the frozen request can no longer change"),
    ),
)]
async fn dispatch_operation(
    State(app): State<App>,
    auth: Auth,
    Steps(id): Steps,
    uri: Uri,
    body: Body,
) -> Reply {
    let (caller, patience) = (auth.acting_as(Role::Buyer)?, Params::read(&uri, Params::wait)?);
    let (body, _) = app.read::<Dispatch>(&caller, body).await?;
    let operation = app.ledger.dispatch(&caller, &id, body.governance_context.as_deref()).await?;
    ok(&app.follow(&caller, operation, patience).await)
}

/// Ask the seller now
///
/// It polls or reads back, and never sends the write.
#[utoipa::path(
    post, path = "/v1/operations/{id}/check", tag = "operations", params(Id, Wait),
    responses((status = 200, description = "The operation once the seller has answered", body = OperationView)),
)]
async fn check_operation(
    State(app): State<App>,
    auth: Auth,
    Steps(id): Steps,
    uri: Uri,
    body: Body,
) -> Reply {
    let (caller, patience) = (auth.acting_as(Role::Buyer)?, Params::read(&uri, Params::wait)?);
    app.read::<NoMembers>(&caller, body).await?;
    let operation = app.ledger.check(&caller, &id).await?;
    ok(&app.follow(&caller, operation, patience).await)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Recovery {
    /// The recovery key, if the operation was staged with one.
    recovery_key: Option<String>,
}

/// Fetch the current pause and its resume token
///
/// Only the principal that staged the operation may. Another principal and a wrong recovery key get 404.
#[utoipa::path(
    post, path = "/v1/operations/{id}/pause", tag = "operations", params(Id),
    request_body = Option<Recovery>,
    responses(
        (status = 200, description = "The pause", body = CurrentPause),
        (status = 409, description = "`conflict`: it is not paused, or the pause cannot be resumed"),
    ),
)]
async fn get_pause(State(app): State<App>, auth: Auth, Steps(id): Steps, uri: Uri, body: Body) -> Reply {
    let caller = auth.caller()?;
    Params::none(&uri)?;
    let (body, _room) = app.read::<Recovery>(&caller, body).await?;
    ok(&app.ledger.pause(&caller, &id, body.recovery_key.as_deref()).await?)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Resume {
    /// The current pause's token.
    token: String,
    /// Members to put in place in the frozen request.
    #[schema(value_type = Object)]
    input: Value,
}

/// Answer a pause
///
/// The input is stored, and a worker sends it once.
#[utoipa::path(
    post, path = "/v1/operations/{id}/resume", tag = "operations", params(Id, Wait),
    request_body = Resume,
    responses(
        (status = 202, description = "The input is stored", body = OperationView),
        (status = 409, description = "`conflict`: the token is stale, or the pause cannot be resumed"),
    ),
)]
async fn resume_operation(
    State(app): State<App>,
    auth: Auth,
    Steps(id): Steps,
    uri: Uri,
    body: Body,
) -> Reply {
    let (caller, patience) = (auth.caller()?, Params::read(&uri, Params::wait)?);
    let (body, room) = app.read::<Resume>(&caller, body).await?;
    let operation = app.ledger.resume(&caller, &id, &body.token, body.input).await?;
    drop(room);
    Ok(json(StatusCode::ACCEPTED, &app.follow(&caller, operation, patience).await))
}

/// Settle an operation by hand, or close its dispute
///
/// It needs the operator role.
#[utoipa::path(
    post, path = "/v1/operations/{id}/resolve", tag = "operations", params(Id),
    request_body = Review,
    responses(
        (status = 200, description = "The operation afterwards", body = OperationView),
        (status = 409, description = "`conflict`: an attempt is in flight, it is settled, or it is not disputed"),
    ),
)]
async fn resolve_operation(
    State(app): State<App>,
    auth: Auth,
    Steps(id): Steps,
    uri: Uri,
    body: Body,
) -> Reply {
    let caller = auth.caller()?;
    Params::none(&uri)?;
    let (body, _room) = app.read::<Review>(&caller, body).await?;
    ok(&app.ledger.resolve(&caller, &id, body).await?)
}

/// Cancel an operation that never ran
#[utoipa::path(
    post, path = "/v1/operations/{id}/cancel", tag = "operations", params(Id),
    responses(
        (status = 200, description = "It is canceled", body = OperationView),
        (status = 409, description = "`conflict`: it may have been executed"),
    ),
)]
async fn cancel_operation(
    State(app): State<App>,
    auth: Auth,
    Steps(id): Steps,
    uri: Uri,
    body: Body,
) -> Reply {
    let caller = auth.acting_as(Role::Buyer)?;
    Params::none(&uri)?;
    app.read::<NoMembers>(&caller, body).await?;
    ok(&app.ledger.cancel(&caller, &id).await?)
}
