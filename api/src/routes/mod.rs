//! The handlers, one file for each resource. Each declares its own part of the OpenAPI document.

pub(crate) mod events;
pub(crate) mod monitoring;

mod approvals;
mod freezes;
mod media_buys;
mod money;
mod operations;

use utoipa_axum::router::OpenApiRouter;

use crate::app::App;

/// Every route under `/v1`.
pub(crate) fn v1() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .merge(operations::routes())
        .merge(events::routes())
        .merge(media_buys::routes())
        .merge(freezes::routes())
        .merge(money::routes())
        .merge(approvals::routes())
}
