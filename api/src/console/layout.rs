//! What surrounds every page.

use adcp_ledger_core::Error;
use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{Html, IntoResponse, Response},
};
use maud::{DOCTYPE, Markup, html};

use super::{HOME, parts::sentence, session::Visit};
use crate::problem::Problem;

const SECTIONS: [(&str, &str); 4] = [
    ("Overview", HOME),
    ("Operations", "/console/operations"),
    ("Media buys", "/console/media-buys"),
    ("Events", "/console/events"),
];

/// What a console handler gives back.
pub(super) type Page = Result<Response, Failure>;

/// A problem, shown as a page.
pub(super) struct Failure(Problem);

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let problem = self.0.for_client();
        let body = html! {
            main.gate { .card {
                h1 { (problem.title) }
                p { (sentence(&problem.detail)) }
                a.button href=(HOME) { "Go to the overview" }
            } }
        };
        let mut response = (problem.status_code(), document(problem.title, body)).into_response();
        if problem.status_code() == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

pub(super) fn document(title: &str, body: Markup) -> Html<String> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · adcp-ledger" }
                link rel="stylesheet" href="/console/console.css";
                link rel="icon" href="/console/icon.svg";
            }
            body { (body) }
        }
    };
    Html(page.into_string())
}

impl Visit {
    /// A page under the console's header.
    pub(super) fn page(&self, title: &str, content: Markup) -> Response {
        let (principal, here) = (&self.auth.principal, self.uri.path());
        let is_current = |path| if path == HOME { here == HOME } else { here.starts_with(path) };
        let body = html! {
            header.top { .inner {
                a.brand href=(HOME) { img src="/console/icon.svg" alt="" width="24" height="24"; "adcp-ledger" }
                nav aria-label="Sections" {
                    @for (name, path) in SECTIONS {
                        a href=(self.link(path, &[])) aria-current=[is_current(path).then_some("page")] { (name) }
                    }
                }
                form.search role="search" action="/console/search" {
                    input type="search" name="q" required aria-label="Search" value=[self.params().text("q")]
                        placeholder="Find an operation, order or media buy";
                }
                form.user method="post" action="/console/logout" {
                    (self.csrf_field())
                    span title=(format!("Role: {:?}", principal.role)) { (principal.id) }
                    button.quiet { "Log out" }
                }
            } }
            main {
                @if let Some(tenant) = self.auth.tenant.as_ref().filter(|_| self.has_several_tenants()) {
                    p.scope { "Showing only the tenant " strong { (tenant) } ". " a href=(here) { "Show all tenants" } }
                }
                (content)
            }
        };
        document(title, body).into_response()
    }
}
