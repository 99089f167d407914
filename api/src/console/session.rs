//! Logging in, and telling the console's own forms from forged ones.
//!
//! No session is stored. The cookie is an expiry, a nonce, and a digest of those and the
//! principal's token under the ledger key: every replica can check it, it dies with the token, and
//! nobody can recover or guess the token from it.

use std::{sync::Arc, time::Duration};

use adcp_ledger_core::{Principal, Role};
use adcp_ledger_http::Intake;
use axum::{
    body::Body,
    extract::{FromRequestParts, State},
    http::{HeaderMap, Method, StatusCode, Uri, header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use maud::{Markup, html};
use subtle::ConstantTimeEq;

use super::{
    HOME,
    layout::{Failure, Page, document},
    parts::{banner, link},
};
use crate::{
    app::{App, Shared},
    auth::Auth,
    problem::Problem,
    query::Params,
};

const SESSION_COOKIE: &str = "adcp_ledger_session";
/// Ties the login form to one browser, so that nobody can be logged in as someone else.
const LOGIN_COOKIE: &str = "adcp_ledger_login";
const LOGIN: &str = "/console/login";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);

impl Shared {
    fn digest(&self, parts: &[&str]) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(self.ledger.keyed_digest(parts))
    }

    fn new_session(&self, principal: &Principal, token: &str, now: Timestamp) -> String {
        let claims = format!("{}.{}", (now + LIFETIME).as_second(), nonce());
        format!("{claims}.{}", self.digest(&["session", &claims, &principal.id, token]))
    }

    fn holder_of(&self, session: &str, now: Timestamp) -> Option<Arc<Principal>> {
        let (claims, digest) = session.rsplit_once('.')?;
        claims.split_once('.')?.0.parse::<i64>().ok().filter(|expiry| now.as_second() < *expiry)?;
        self.directory.principals().into_iter().find(|principal| {
            let mut tokens = principal.tokens.iter().filter_map(|token| token.reveal().ok());
            tokens.any(|token| is_same(&self.digest(&["session", claims, &principal.id, &token]), digest))
        })
    }

    fn csrf_token(&self, cookie: &str) -> String {
        self.digest(&["csrf", cookie])
    }
}

fn nonce() -> String {
    format!("{:032x}", rand::random::<u128>())
}

fn is_same(one: &str, other: &str) -> bool {
    one.as_bytes().ct_eq(other.as_bytes()).into()
}

fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    // Another site's cookie on this host need not be text.
    let pairs =
        headers.get_all(header::COOKIE).iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    pairs
        .filter_map(|pair| str::from_utf8(pair).ok())
        .find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

/// Behind TLS, which a browser's `Origin` or a proxy tells of, the cookie is never sent without it.
fn with_cookie(request: &HeaderMap, name: &str, value: &str, reply: impl IntoResponse) -> Response {
    let is_tls = ["origin", "x-forwarded-proto"]
        .iter()
        .any(|name| request.get(*name).is_some_and(|value| value.as_bytes().starts_with(b"https")));
    let (secure, age) =
        (if is_tls { "; Secure" } else { "" }, if value.is_empty() { 0 } else { LIFETIME.as_secs() });
    let cookie = format!("{name}={value}; Path={HOME}; Max-Age={age}; HttpOnly; SameSite=Lax{secure}");
    ([(header::SET_COOKIE, cookie)], reply).into_response()
}

/// A form's fields, if it came from one of our pages in the browser that holds the cookie.
async fn read_form(
    intake: &Intake,
    headers: &HeaderMap,
    body: Body,
    csrf: Option<&str>,
) -> Result<Params, Problem> {
    let mut fields = Params::parse(&intake.read(body).await?.body);
    let is_ours = headers.get("sec-fetch-site").is_none_or(|site| site == "same-origin");
    match fields.text("csrf").zip(csrf) {
        Some((offered, expected)) if is_ours && is_same(&offered, expected) => Ok(fields),
        _ => Err(Problem::new(
            StatusCode::FORBIDDEN,
            "forged_form",
            "the form is stale or came from another site: reload its page and try again",
        )),
    }
}

/// One request by a principal who has logged in. Its `tenant` parameter narrows what it sees.
pub(super) struct Visit {
    pub(super) app: App,
    pub(super) auth: Auth,
    pub(super) uri: Uri,
    headers: HeaderMap,
    csrf: String,
}

impl Visit {
    /// The hidden field that every form needs.
    pub(super) fn csrf_field(&self) -> Markup {
        html! { input type="hidden" name="csrf" value=(self.csrf); }
    }

    pub(super) async fn form(&self, body: Body) -> Result<Params, Problem> {
        Ok(read_form(&self.app.intake, &self.headers, body, Some(&self.csrf)).await?.without_blanks())
    }

    /// The page's own parameters.
    pub(super) fn params(&self) -> Params {
        let mut params = Params::of(&self.uri).without_blanks();
        params.text("tenant");
        params
    }

    pub(super) fn is(&self, role: Role) -> bool {
        self.auth.principal.role >= role
    }

    /// Whether this principal sees more than one tenant, so that rows must say whose they are.
    pub(super) fn has_several_tenants(&self) -> bool {
        self.auth.principal.tenants.only().is_none()
    }

    /// A link that keeps the tenant that the visit is narrowed to.
    pub(super) fn link(&self, path: &str, query: &[(&str, &str)]) -> String {
        let tenant = self.auth.tenant.as_deref().map(|tenant| ("tenant", tenant));
        link(path, query.iter().copied().chain(tenant))
    }
}

impl FromRequestParts<App> for Visit {
    type Rejection = Redirect;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Redirect> {
        let session = cookie(&parts.headers, SESSION_COOKIE).unwrap_or_default();
        let Some(principal) = app.holder_of(session, Timestamp::now()) else {
            let next =
                parts.uri.path_and_query().filter(|next| parts.method == Method::GET && **next != HOME);
            return Err(Redirect::to(&link(LOGIN, next.map(|next| ("next", next.as_str())))));
        };
        let auth = Auth { principal, tenant: Params::of(&parts.uri).without_blanks().text("tenant") };
        let csrf = app.csrf_token(session);
        Ok(Self { app: app.clone(), auth, uri: parts.uri.clone(), headers: parts.headers.clone(), csrf })
    }
}

pub(super) async fn login_page(State(app): State<App>, headers: HeaderMap, uri: Uri) -> Response {
    login_form(&app, &headers, Params::of(&uri).text("next"), None)
}

fn login_form(app: &App, headers: &HeaderMap, next: Option<String>, error: Option<&str>) -> Response {
    let is_nonce = |it: &&str| it.len() == 32 && it.bytes().all(|byte| byte.is_ascii_hexdigit());
    let browser = cookie(headers, LOGIN_COOKIE).filter(is_nonce).map_or_else(nonce, Into::into);
    let form = html! {
        main.gate {
            form.card method="post" action=(LOGIN) {
                img src="/console/icon.svg" alt="" width="40" height="40";
                h1 { "Log in to adcp-ledger" }
                @if let Some(error) = error { (banner("bad", html! { (error) })) }
                input type="hidden" name="csrf" value=(app.csrf_token(&browser));
                input type="hidden" name="next" value=[next];
                label { "Token" input type="password" name="token" required autofocus autocomplete="current-password"; }
                button.primary { "Log in" }
                p.hint { "Use the token of a principal in the ledger's configuration." }
            }
        }
    };
    let status = if error.is_some() { StatusCode::FORBIDDEN } else { StatusCode::OK };
    with_cookie(headers, LOGIN_COOKIE, &browser, (status, document("Log in", form)))
}

pub(super) async fn log_in(State(app): State<App>, headers: HeaderMap, body: Body) -> Page {
    let csrf = cookie(&headers, LOGIN_COOKIE).map(|browser| app.csrf_token(browser));
    let mut form =
        read_form(&app.login_intake, &headers, body, csrf.as_deref()).await.map_err(Failure::from)?;
    let (token, next) = (form.text("token").unwrap_or_default(), form.text("next"));
    let token = token.trim();
    let Some(principal) = app.directory.authenticate(token).filter(|_| !token.is_empty()) else {
        return Ok(login_form(&app, &headers, next, Some("No principal has this token.")));
    };
    tracing::info!(principal = principal.id, "logged in to the console");
    let next = next.filter(|next| next.starts_with(HOME) && next.bytes().all(|byte| byte.is_ascii_graphic()));
    let session = app.new_session(&principal, token, Timestamp::now());
    Ok(with_cookie(&headers, SESSION_COOKIE, &session, Redirect::to(next.as_deref().unwrap_or(HOME))))
}

pub(super) async fn log_out(visit: Visit, body: Body) -> Page {
    visit.form(body).await?;
    Ok(with_cookie(&visit.headers, SESSION_COOKIE, "", Redirect::to(LOGIN)))
}

#[cfg(test)]
mod tests {
    use adcp_ledger_core::{Directory, Ledger, LedgerKey, Options, Tenants};

    use super::*;

    #[tokio::test]
    async fn a_session_ends_at_its_expiry_which_cannot_be_moved() {
        let ann =
            Principal { tokens: vec!["token".into()], ..Principal::new("ann", Tenants::All, Role::Viewer) };
        let directory = Arc::new(Directory::new(vec![ann.clone()], Vec::new()).unwrap());
        let deployment = || {
            let options = Options::new("postgres://localhost/never-reached", LedgerKey::generate());
            Shared::new(
                Ledger::new(options, directory.clone()).unwrap(),
                directory.clone(),
                Default::default(),
            )
        };
        let (app, now) = (deployment(), Timestamp::now());
        let session = app.new_session(&ann, "token", now);
        assert!(app.holder_of(&session, now + LIFETIME - Duration::from_secs(2)).is_some());
        assert!(app.holder_of(&session, now + LIFETIME).is_none());
        assert!(app.holder_of(&format!("9{session}"), now).is_none());
        assert!(deployment().holder_of(&session, now).is_none());
    }
}
