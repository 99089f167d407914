//! The console: pages rendered on the server, which need no script and nothing from elsewhere.

mod actions;
mod answer;
mod chart;
mod layout;
mod lists;
mod operation;
mod overview;
mod parts;
mod session;

use axum::{
    Router,
    http::{HeaderName, HeaderValue, header},
    middleware::map_response,
    response::{Redirect, Response},
    routing::{get, post},
};

use crate::app::App;

const HOME: &str = "/console";

const POLICY: &str = "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; \
                      frame-ancestors 'none'; base-uri 'none'";

pub(crate) fn routes() -> Router<App> {
    let asset = |kind: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "max-age=300")], text))
    };
    Router::new()
        .route("/", get(async || Redirect::to(HOME)))
        .route("/console/", get(async || Redirect::to(HOME)))
        .route(HOME, get(overview::page))
        .route("/console/login", get(session::login_page).post(session::log_in))
        .route("/console/logout", post(session::log_out))
        .route("/console/search", get(lists::search))
        .route("/console/operations", get(lists::operations))
        .route("/console/operations/{tenant}/{id}", get(operation::page).post(actions::act))
        .route("/console/media-buys", get(lists::media_buys))
        .route("/console/events", get(lists::events).post(actions::retry))
        .route("/console/console.css", asset("text/css; charset=utf-8", include_str!("console.css")))
        .route("/console/icon.svg", asset("image/svg+xml", include_str!("icon.svg")))
        .route_layer(map_response(harden))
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
