//! `/v1/limits` and `/v1/reports/commitments`.

use adcp_ledger_core::{LimitUsage, Report};
use axum::{extract::State, http::Uri};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    app::App,
    auth::Auth,
    problem::{Reply, ok},
    query::Params,
};

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(list_limits)).routes(routes!(report_commitments))
}

/// Every limit of the caller's tenants.
#[derive(Serialize, ToSchema)]
struct Limits {
    items: Vec<LimitUsage>,
}

/// List the limits, with what is used and what is left
#[utoipa::path(
    get, path = "/v1/limits", tag = "money",
    responses((status = 200, description = "Each limit as it stands now", body = Limits)),
)]
async fn list_limits(State(app): State<App>, auth: Auth, uri: Uri) -> Reply {
    Params::none(&uri)?;
    ok(&Limits { items: app.ledger.money().limits(&auth.tenants()?).await? })
}

/// Report what was committed and spent
///
/// `spent` is what sellers reported, and is no invoice.
#[utoipa::path(
    get, path = "/v1/reports/commitments", tag = "money",
    params(
        ("from" = Option<String>, Query, nullable = false, format = DateTime,
         description = "The period's start; a date is midnight UTC. The default is the start of this month"),
        ("to" = Option<String>, Query, nullable = false, format = DateTime,
         description = "The period ends just before this. The default is now"),
    ),
    responses((status = 200, description = "The totals, by tenant, seller, account and currency", body = Report)),
)]
async fn report_commitments(State(app): State<App>, auth: Auth, uri: Uri) -> Reply {
    let (from, to) = Params::read(&uri, |params| Ok((params.time("from")?, params.time("to")?)))?;
    ok(&app.ledger.money().report(&auth.tenants()?, from, to).await?)
}
