//! The console: pages rendered on the server, which need no script and nothing from elsewhere.
//!
//! A page that offers something which cannot be undone links to `?do=…` on itself. That asks first, and
//! posts back to the same address, which answers with a redirect and a notice that is shown once.

mod approvals;
mod chart;
mod cookies;
mod events;
mod export;
mod filters;
mod form;
mod freeze;
mod layout;
mod login;
mod media_buy;
mod media_buys;
mod money;
mod operation;
mod operations;
mod overview;
mod parts;
mod sellers;
mod session;
mod words;

use axum::{
    Router,
    http::{HeaderName, HeaderValue, header},
    middleware::map_response,
    response::{IntoResponse, Redirect, Response},
    routing::{any, get, post},
};

use self::parts::{APPROVALS, EVENTS, FREEZE, HOME, LOGIN, MEDIA_BUYS, MONEY, OPERATIONS};
use crate::app::App;

const POLICY: &str = "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; \
                      frame-ancestors 'none'; base-uri 'none'";

pub(crate) fn routes() -> Router<App> {
    let asset = |kind: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "max-age=300")], text))
    };
    let home = || get(async || Redirect::to(HOME));
    Router::new()
        .route("/", home())
        .route("/console/", home())
        .route(HOME, get(overview::page))
        .route(LOGIN, get(login::page).post(login::log_in))
        .route("/console/logout", post(login::log_out).merge(home()))
        .route("/console/search", get(operations::search))
        .route(APPROVALS, get(approvals::page))
        .route(OPERATIONS, get(operations::page))
        .route("/console/operations.csv", get(export::operations))
        .route("/console/operations/{tenant}/{id}", get(operation::page).post(operation::act))
        .route(MEDIA_BUYS, get(media_buys::page))
        .route("/console/media-buys/{tenant}/{seller}/{id}", get(media_buy::page).post(media_buy::stop))
        .route(MONEY, get(money::page))
        .route("/console/money.csv", get(export::report))
        .route(EVENTS, get(events::page).post(events::retry))
        .route(FREEZE, get(freeze::page).post(freeze::set))
        .route("/console/console.css", asset("text/css; charset=utf-8", include_str!("console.css")))
        .route("/console/icon.svg", asset("image/svg+xml", include_str!("icon.svg")))
        .route("/console/{*rest}", any(async || no_such_page()))
        .route_layer(map_response(harden))
}

/// What a browser gets for a wrong address.
pub(crate) fn no_such_page() -> Response {
    layout::Failure::no_such_page().into_response()
}

async fn harden(mut response: Response) -> Response {
    let defaults: [(HeaderName, _); 4] = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    for (name, value) in defaults {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
