//! Sessions, and one request within one.
//!
//! The cookie is an expiry, an id, the browser's name, and a digest of those and the principal's token under
//! the ledger key: every replica can check it, it dies with the token, and nobody can recover or guess the
//! token from it. Only the sessions that have been logged out are stored.

use std::sync::Arc;

use adcp_ledger_core::{Caller, Error, Freeze, Principal, Role};
use axum::{
    body::Body,
    extract::FromRequestParts,
    http::{HeaderMap, Method, Uri, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use maud::{Markup, html};
use subtle::ConstantTimeEq;
use uuid::Uuid;

use super::{
    cookies::{NOTICE, SESSION},
    form::Form,
    layout::Failure,
    parts::{HOME, LOGIN, Notice, link},
};
use crate::{
    app::{App, Shared},
    auth::Auth,
    problem::Problem,
    query::Params,
};

/// What a genuine, unexpired cookie says.
pub(super) struct Session {
    pub(super) id: Uuid,
    pub(super) expires_at: Timestamp,
    pub(super) browser: String,
    pub(super) principal: Arc<Principal>,
}

impl Shared {
    fn digest(&self, parts: &[&str]) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(self.ledger.keyed_digest(parts))
    }

    pub(super) fn new_session(
        &self,
        principal: &Principal,
        token: &str,
        browser: &str,
        now: Timestamp,
    ) -> String {
        let claims =
            format!("{}.{}.{browser}", (now + SESSION.lifetime).as_second(), Uuid::new_v4().simple());
        format!("{claims}.{}", self.digest(&["session", &claims, &principal.id, token]))
    }

    pub(super) fn session(&self, cookie: &str, now: Timestamp) -> Option<Session> {
        let (claims, digest) = cookie.rsplit_once('.')?;
        let [expiry, id, browser] = claims.split('.').collect::<Vec<_>>()[..] else { return None };
        let expires_at = Timestamp::from_second(expiry.parse().ok()?).ok().filter(|expiry| now < *expiry)?;
        let principal = self.directory.principals().into_iter().find(|principal| {
            let mut tokens = principal.tokens.iter().filter_map(|token| token.reveal().ok());
            tokens.any(|token| is_same(&self.digest(&["session", claims, &principal.id, &token]), digest))
        })?;
        Some(Session { id: id.parse().ok()?, expires_at, browser: browser.into(), principal })
    }

    /// Proves that a form came from one of our pages in this browser.
    pub(super) fn browser_token(&self, browser: &str) -> String {
        self.digest(&["browser", browser])
    }

    /// The same, and that the page was this principal's. It outlives a session, so an older tab still works.
    fn form_token(&self, Session { browser, principal, .. }: &Session) -> String {
        format!("{}.{}", self.browser_token(browser), self.digest(&["form", browser, &principal.id]))
    }

    /// A notice counts only on the page that it is for, and only if we wrote it.
    fn notice_for(&self, path: &str, cookie: &str) -> Option<Notice> {
        let (content, digest) = cookie.split_once('.')?;
        let json = BASE64_URL_SAFE_NO_PAD.decode(content).ok()?;
        serde_json::from_slice(&json)
            .ok()
            .filter(|_| is_same(&self.digest(&["notice", path, content]), digest))
    }
}

pub(super) fn is_same(one: &str, other: &str) -> bool {
    one.as_bytes().ct_eq(other.as_bytes()).into()
}

/// One request by a principal who has logged in. Its `tenant` parameter narrows what it sees.
pub(super) struct Visit {
    pub(super) app: App,
    pub(super) auth: Auth,
    pub(super) uri: Uri,
    pub(super) headers: HeaderMap,
    /// Those of all the principal's tenants.
    pub(super) freezes: Vec<Freeze>,
    /// What the action before this request led to.
    pub(super) notice: Option<Notice>,
    csrf: String,
}

impl Visit {
    /// The hidden field that every form needs.
    pub(super) fn csrf_field(&self) -> Markup {
        html! { input type="hidden" name="csrf" value=(self.csrf); }
    }

    pub(super) async fn form(&self, body: Body) -> Result<Form, Problem> {
        let received = self.app.intake.read(body).await?;
        Form::read(&received.body).if_ours(&self.headers, |offered| is_same(offered, &self.csrf))
    }

    /// Sends the browser to a page, which shows the notice once.
    pub(super) fn redirect(&self, address: &str, notice: &Notice) -> Response {
        let path = address.split('?').next().unwrap_or_default();
        let content = BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(notice).expect("it is two strings"));
        let cookie = format!("{content}.{}", self.app.digest(&["notice", path, &content]));
        NOTICE.set(&self.headers, &cookie, Redirect::to(address))
    }

    /// The page's own parameters.
    pub(super) fn params(&self) -> Params {
        let mut params = Params::of(&self.uri).without_blanks();
        for name in ["tenant", "live"] {
            params.text(name);
        }
        params
    }

    pub(super) fn param(&self, name: &'static str) -> Option<String> {
        Params::of(&self.uri).without_blanks().text(name)
    }

    pub(super) fn is(&self, role: Role) -> bool {
        self.auth.principal.role >= role
    }

    /// Another tenant's page is not found, as in the API.
    pub(super) fn caller(&self, tenant: &str) -> Result<Caller, Error> {
        self.auth.principal.caller(Some(tenant)).map_err(|_| Error::NotFound)
    }

    /// Whether this principal sees more than one tenant, so that rows must say whose they are.
    pub(super) fn has_several_tenants(&self) -> bool {
        self.auth.principal.tenants.only().is_none()
    }

    /// The heading of a table's tenant column, which is left out for a principal with one tenant.
    pub(super) fn tenant_heading(&self) -> &'static str {
        if self.has_several_tenants() { "Tenant" } else { "" }
    }

    /// A link that keeps the tenant that the visit is narrowed to.
    pub(super) fn link(&self, path: &str, query: &[(&str, &str)]) -> String {
        let tenant = self.auth.tenant.as_deref().map(|tenant| ("tenant", tenant));
        link(path, query.iter().copied().chain(tenant))
    }

    /// This request's parameters on `path`, with these changed, or dropped if they are `None`.
    pub(super) fn relink(&self, path: &str, changes: &[(&str, Option<&str>)]) -> String {
        let given: Vec<_> =
            url::form_urlencoded::parse(self.uri.query().unwrap_or_default().as_bytes()).collect();
        let is_kept =
            |(name, value): &(&str, &str)| !value.is_empty() && changes.iter().all(|it| it.0 != *name);
        let kept = given.iter().map(|(name, value)| (&**name, &**value)).filter(is_kept);
        link(path, kept.chain(changes.iter().filter_map(|(name, value)| Some((*name, (*value)?)))))
    }
}

impl FromRequestParts<App> for Visit {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Response> {
        let to_login = || {
            let next =
                parts.uri.path_and_query().filter(|next| **next != HOME).map(|next| ("next", next.as_str()));
            let dropped = (parts.method == Method::POST).then_some(("dropped", "form"));
            Redirect::to(&link(LOGIN, next.into_iter().chain(dropped))).into_response()
        };
        let cookie = SESSION.read(&parts.headers).unwrap_or_default();
        let session = app.session(cookie, Timestamp::now()).ok_or_else(to_login)?;
        let queries = app.ledger.queries();
        let read =
            tokio::try_join!(queries.is_logged_out(session.id), queries.freezes(&session.principal.tenants));
        let (false, freezes) = read.map_err(|error| Failure::from(error).into_response())? else {
            return Err(to_login());
        };
        let (csrf, tenant) =
            (app.form_token(&session), Params::of(&parts.uri).without_blanks().text("tenant"));
        Ok(Self {
            app: app.clone(),
            auth: Auth { principal: session.principal, tenant },
            uri: parts.uri.clone(),
            headers: parts.headers.clone(),
            freezes,
            notice: NOTICE.read(&parts.headers).and_then(|cookie| app.notice_for(parts.uri.path(), cookie)),
            csrf,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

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
        let cookie = app.new_session(&ann, "token", "browser", now);
        assert!(app.session(&cookie, now + SESSION.lifetime - Duration::from_secs(2)).is_some());
        assert!(app.session(&cookie, now + SESSION.lifetime).is_none());
        assert!(app.session(&format!("9{cookie}"), now).is_none());
        assert!(deployment().session(&cookie, now).is_none());
    }
}
