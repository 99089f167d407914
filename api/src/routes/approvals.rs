//! Approving or declining a write that waits for a second person.

use adcp_ledger_core::{OperationView, Role};
use axum::{body::Body, extract::State, http::Uri};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    app::App,
    auth::Auth,
    problem::{Reply, ok},
    query::{Id, Params, Steps, Wait},
};

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(approve_operation)).routes(routes!(decline_operation))
}

/// What an approver adds to the history.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Verdict {
    /// Why.
    note: Option<String>,
}

/// Approve a write, and send it
///
/// It needs an operator other than the principal that staged the write.
#[utoipa::path(
    post, path = "/v1/operations/{id}/approve", tag = "money",
    params(Id, Wait),
    request_body = Option<Verdict>,
    responses(
        (status = 200, description = "The operation", body = OperationView),
        (status = 409, description = "`conflict`: it is not waiting for approval"),
    ),
)]
async fn approve_operation(
    State(app): State<App>,
    auth: Auth,
    Steps(id): Steps,
    uri: Uri,
    body: Body,
) -> Reply {
    let caller = auth.acting_as(Role::Operator)?;
    let patience = Params::read(&uri, Params::wait)?;
    let (Verdict { note }, _) = app.read(&caller, body).await?;
    let operation = app.ledger.approve(&caller, &id, note.as_deref()).await?;
    ok(&app.follow(&caller, operation, patience).await)
}

/// Decline a write, which cancels it
///
/// It needs an operator other than the principal that staged the write.
#[utoipa::path(
    post, path = "/v1/operations/{id}/decline", tag = "money",
    params(Id),
    request_body = Option<Verdict>,
    responses(
        (status = 200, description = "The operation, now `canceled`", body = OperationView),
        (status = 409, description = "`conflict`: it is not waiting for approval"),
    ),
)]
async fn decline_operation(
    State(app): State<App>,
    auth: Auth,
    Steps(id): Steps,
    uri: Uri,
    body: Body,
) -> Reply {
    let caller = auth.acting_as(Role::Operator)?;
    Params::none(&uri)?;
    let (Verdict { note }, _) = app.read(&caller, body).await?;
    ok(&app.ledger.decline(&caller, &id, note.as_deref()).await?)
}
