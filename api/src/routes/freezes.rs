//! The routes that freeze and thaw a tenant's writes.

use adcp_ledger_core::{Freeze, Role, Tenants};
use axum::{body::Body, extract::State, http::Uri};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    app::App,
    auth::Auth,
    problem::{Reply, ok},
    query::Params,
};

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(freeze)).routes(routes!(thaw)).routes(routes!(list_freezes))
}

/// The freezes in force.
#[derive(Serialize, ToSchema)]
struct Freezes {
    /// None, if writes flow.
    items: Vec<Freeze>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewFreeze {
    /// Only writes to this seller.
    seller: Option<String>,
    /// Why.
    #[schema(max_length = 4096)]
    note: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Thaw {
    /// Only writes to this seller.
    seller: Option<String>,
    /// Why.
    #[schema(max_length = 4096)]
    note: Option<String>,
    /// After a restore, thaws without first adopting what was bought since the backup.
    unchecked: Option<bool>,
}

async fn in_force(app: &App, tenants: &Tenants) -> Reply {
    ok(&Freezes { items: app.ledger.queries().freezes(tenants).await? })
}

/// Hold back the tenant's writes
///
/// It is in force on every replica once this answers. Stops still go, and outcomes are still
/// learned. It needs the operator role.
#[utoipa::path(
    post, path = "/v1/freeze", tag = "freezes", request_body = Option<NewFreeze>,
    responses((status = 200, description = "The tenant's freezes afterwards", body = Freezes)),
)]
async fn freeze(State(app): State<App>, auth: Auth, uri: Uri, body: Body) -> Reply {
    let caller = auth.acting_as(Role::Operator)?;
    Params::none(&uri)?;
    let (body, _room) = app.read::<NewFreeze>(&caller, body).await?;
    app.ledger.freeze(&caller, body.seller.as_deref(), body.note.as_deref()).await?;
    in_force(&app, &Tenants::one(caller.tenant)).await
}

/// Let the tenant's writes go
///
/// After a restore it first reads the sellers' books, and adopts what was bought since the backup.
/// It needs the operator role.
#[utoipa::path(
    post, path = "/v1/thaw", tag = "freezes", request_body = Option<Thaw>,
    responses(
        (status = 200, description = "The tenant's freezes afterwards", body = Freezes),
        (status = 409, description = "`still_frozen`: after a restore, a seller's books could not be read"),
    ),
)]
async fn thaw(State(app): State<App>, auth: Auth, uri: Uri, body: Body) -> Reply {
    let caller = auth.acting_as(Role::Operator)?;
    Params::none(&uri)?;
    let (Thaw { seller, note, unchecked }, _) = app.read(&caller, body).await?;
    let (seller, note, unchecked) = (seller.as_deref(), note.as_deref(), unchecked == Some(true));
    app.ledger.admin().thaw(&app.directory, &caller, seller, note, unchecked).await?;
    in_force(&app, &Tenants::one(caller.tenant)).await
}

/// List the freezes in force
#[utoipa::path(
    get, path = "/v1/freezes", tag = "freezes",
    responses((status = 200, description = "All of them", body = Freezes)),
)]
async fn list_freezes(State(app): State<App>, auth: Auth, uri: Uri) -> Reply {
    Params::none(&uri)?;
    in_force(&app, &auth.tenants()?).await
}
