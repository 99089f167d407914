//! The routes under `/v1/media-buys`.

use adcp_ledger_core::{MediaBuy, MediaBuyPage};
use axum::{extract::State, http::Uri};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    app::{App, Shared},
    auth::Auth,
    problem::{Problem, Reply, ok},
    query::{Paging, Params, Steps},
};

pub(crate) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(list_media_buys)).routes(routes!(get_media_buy))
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
