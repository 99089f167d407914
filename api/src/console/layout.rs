//! What surrounds every page.

use adcp_ledger_core::{Error, Freeze, Role};
use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{Html, IntoResponse, Response},
};
use maud::{DOCTYPE, Markup, html};

use super::{
    cookies::NOTICE,
    parts::{
        APPROVALS, EVENTS, FREEZE, HOME, MEDIA_BUYS, MONEY, OPERATIONS, banner, link, relative, sentence,
    },
    session::Visit,
};
use crate::problem::Problem;

const SECTIONS: [(&str, &str); 6] = [
    ("Overview", HOME),
    ("Approvals", APPROVALS),
    ("Orders", OPERATIONS),
    ("Media buys", MEDIA_BUYS),
    ("Money", MONEY),
    ("Events", EVENTS),
];
/// How many freezes each page names. The page of freezes has them all.
pub(super) const MAX_FREEZES: usize = 3;

/// What a console handler gives back.
pub(super) type Page = Result<Response, Failure>;

/// A problem, shown as a page.
pub(super) struct Failure(Problem);

impl Failure {
    pub(super) fn no_such_page() -> Self {
        let why = "there is nothing of yours at this address. Check it, or search for the order";
        Self(Problem::new(StatusCode::NOT_FOUND, "not_found", why))
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        if problem.status_code() == StatusCode::NOT_FOUND { Self::no_such_page() } else { Self(problem) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Problem::from(error).into()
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
        let mut response = (problem.status_code(), document(problem.title, None, body)).into_response();
        if problem.status_code() == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

/// With `refresh`, the browser loads the page again after so many seconds.
pub(super) fn document(title: &str, refresh: Option<u64>, body: Markup) -> Html<String> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if let Some(seconds) = refresh { meta http-equiv="refresh" content=(seconds); }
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
        self.live_page(title, None, content)
    }

    /// The same, loaded again every so many `seconds` unless the reader has stopped that. It must have no field to type in.
    pub(super) fn live_page(&self, title: &str, seconds: Option<u64>, content: Markup) -> Response {
        let (here, refresh) = (self.uri.path(), seconds.filter(|_| self.param("live").is_none()));
        let body = html! {
            (self.header())
            main {
                @for freeze in self.freezes.iter().take(MAX_FREEZES) { (self.freeze_banner(freeze)) }
                @if self.freezes.len() > MAX_FREEZES { p.scope { a href=(FREEZE) { "See all " (self.freezes.len()) " freezes" } } }
                @if let Some(notice) = &self.notice { (notice) }
                @if let Some(tenant) = self.auth.tenant.as_ref().filter(|_| self.has_several_tenants()) {
                    p.scope {
                        "Showing only the tenant " strong { (tenant) } ". "
                        a href=(self.relink(here, &[("tenant", None), ("cursor", None)])) { "Show all tenants" }
                    }
                }
                (content)
                @if let Some(seconds) = refresh {
                    p.hint { "This page refreshes every " (seconds) " seconds. " a href=(self.relink(here, &[("live", Some("off"))])) { "Stop refreshing" } }
                } @else if seconds.is_some() {
                    p.hint { "This page is not refreshing. " a href=(self.relink(here, &[("live", None)])) { "Start refreshing" } }
                }
            }
        };
        let page = document(title, refresh, body);
        if self.notice.is_some() { NOTICE.set(&self.headers, "", page) } else { page.into_response() }
    }

    fn header(&self) -> Markup {
        let (principal, here) = (&self.auth.principal, self.uri.path());
        let is_current = |path| if path == HOME { here == HOME } else { here.starts_with(path) };
        html! {
            header.top { .inner {
                a.brand href=(HOME) { img src="/console/icon.svg" alt="" width="24" height="24"; "adcp-ledger" }
                nav aria-label="Sections" {
                    @for (name, path) in SECTIONS {
                        a href=(self.link(path, &[])) aria-current=[is_current(path).then_some("page")] { (name) }
                    }
                }
                form.search role="search" action="/console/search" {
                    input type="search" name="q" required aria-label="Search" value=[self.param("q")]
                        placeholder="Find an order or media buy";
                }
                form.user method="post" action="/console/logout" {
                    (self.csrf_field())
                    span { (principal.id) }
                    button.quiet { "Log out" }
                }
            } }
        }
    }

    pub(super) fn freeze_banner(&self, freeze: &Freeze) -> Markup {
        let tenant = Some(freeze.tenant.as_str()).filter(|tenant| *tenant != "*");
        let names = [("tenant", tenant), ("seller", freeze.seller.as_deref()), ("do", Some("thaw"))];
        let thaw = link(FREEZE, names.into_iter().filter_map(|(name, value)| Some((name, value?))));
        let content = html! {
            strong {
                "Sending is frozen"
                @if let Some(tenant) = tenant.filter(|_| self.has_several_tenants()) { " for " (tenant) }
                @if let Some(seller) = &freeze.seller { " to " (seller) }
                @if !freeze.thawed_sellers.is_empty() { ", except to " (freeze.thawed_sellers.join(", ")) }
                ". "
            }
            "Only pauses and cancellations go out. "
            @match &freeze.frozen_by {
                Some(principal) => { (principal) " froze it " }
                None => "The ledger was restored from a backup ",
            }
            (relative(freeze.frozen_at))
            @match &freeze.note { Some(note) => { ": " q { (note) } " " } None => ". " }
            @if self.is(Role::Operator) { a href=(thaw) { "Thaw…" } }
        };
        banner("warn", content)
    }
}
