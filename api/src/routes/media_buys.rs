//! The routes under `/v1/media-buys`.

use std::time::Duration;

use adcp_ledger_core::{MediaBuy, MediaBuyPage, OperationView, Role, Stop};
use axum::{body::Body, extract::State, http::Uri};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    app::{App, Shared},
    auth::Auth,
    problem::{Problem, Reply, ok},
    query::{Paging, Params, Steps, Wait},
};

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_media_buys))
        .routes(routes!(get_media_buy))
        .routes(routes!(stop_media_buy))
}

impl Shared {
    /// The page of delivery watches that `params` ask for.
    pub(crate) async fn media_buy_page(
        &self,
        auth: &Auth,
        mut params: Params,
    ) -> Result<MediaBuyPage, Problem> {
        let (seller, status) = (params.text("seller"), params.text("status"));
        let (cursor, size, tenants) = (params.cursor(), params.page_size()?, auth.tenants()?);
        params.finish()?;
        Ok(self
            .ledger
            .media_buys(&tenants, seller.as_deref(), status.as_deref(), cursor.as_deref(), size)
            .await?)
    }
}

/// List media buys, with their delivery so far
#[utoipa::path(
    get, path = "/v1/media-buys", tag = "media buys",
    params(
        ("seller" = Option<String>, Query, nullable = false),
        ("status" = Option<String>, Query, nullable = false, description = "An AdCP media buy status"),
        Paging,
    ),
    responses((status = 200, description = "One page, the last bought first", body = MediaBuyPage)),
)]
async fn list_media_buys(State(app): State<App>, auth: Auth, uri: Uri) -> Reply {
    ok(&app.media_buy_page(&auth, Params::of(&uri)).await?)
}

/// Fetch a media buy, with its writes in order
#[utoipa::path(
    get, path = "/v1/media-buys/{seller}/{id}", tag = "media buys",
    params(("seller" = String, Path), ("id" = String, Path, description = "The seller's id for the media buy")),
    responses((status = 200, description = "What the seller last showed", body = MediaBuy)),
)]
async fn get_media_buy(
    State(app): State<App>,
    auth: Auth,
    Steps((seller, id)): Steps<(String, String)>,
    uri: Uri,
) -> Reply {
    Params::none(&uri)?;
    ok(&app.ledger.media_buy(&auth.caller()?, &seller, &id).await?)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct StopMediaBuy {
    /// Cancels the buy for good, instead of pausing it.
    cancel: Option<bool>,
}

/// Pause or cancel a media buy
///
/// The ledger writes the request, for the tool that the seller speaks and the buy's current
/// revision. It waits for no queue, limit or freeze. Given the id of a purchase that is still open,
/// it answers with that purchase, and stops its buy as soon as there is one.
#[utoipa::path(
    post, path = "/v1/media-buys/{seller}/{id}/stop", tag = "media buys",
    params(("seller" = String, Path), ("id" = String, Path, description = "The seller's id for the media buy, or its purchase's id"), Wait),
    request_body = Option<StopMediaBuy>,
    responses(
        (status = 200, description = "The operation. The buy is stopped once that is `completed`", body = OperationView),
        (status = 409, description = "`conflict`: the purchase bought nothing"),
    ),
)]
async fn stop_media_buy(
    State(app): State<App>,
    auth: Auth,
    Steps((seller, id)): Steps<(String, String)>,
    uri: Uri,
    body: Body,
) -> Reply {
    let (caller, patience) = (auth.acting_as(Role::Buyer)?, Params::read(&uri, Params::wait)?);
    let (StopMediaBuy { cancel }, _) = app.read(&caller, body).await?;
    let stop = if cancel == Some(true) { Stop::Cancel } else { Stop::Pause };
    let operation = app.ledger.stop(&caller, &seller, &id, stop, Duration::ZERO).await?;
    ok(&app.follow(&caller, operation, patience).await)
}
