//! Logging in and out.

use axum::{
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Redirect, Response},
};
use jiff::Timestamp;
use maud::html;
use uuid::Uuid;

use super::{
    cookies::{BROWSER, SESSION},
    form::Form,
    layout::{Page, document},
    parts::{HOME, LOGIN, banner},
    session::is_same,
};
use crate::{app::App, problem::Problem};

fn browser(headers: &HeaderMap) -> Option<&str> {
    BROWSER.read(headers).filter(|name| name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

pub(super) async fn page(State(app): State<App>, headers: HeaderMap, uri: Uri) -> Response {
    render(&app, &headers, &Form::read(uri.query().unwrap_or_default().as_bytes()))
}

fn render(app: &App, headers: &HeaderMap, form: &Form) -> Response {
    let browser = browser(headers).map_or_else(|| Uuid::new_v4().simple().to_string(), Into::into);
    let body = html! {
        main.gate {
            form.card method="post" action=(LOGIN) {
                img src="/console/icon.svg" alt="" width="40" height="40";
                h1 { "Log in to adcp-ledger" }
                @if form.get("dropped").is_some() {
                    (banner("warn", html! { strong { "Nothing was done. " } "Your session had ended. Log in, and do it again." }))
                }
                input type="hidden" name="csrf" value=(app.browser_token(&browser));
                (form.hidden("next"))
                (form.hidden("dropped"))
                (form.field("token", "Token", "", html! {
                    input type="password" name="token" required autofocus autocomplete="current-password";
                }))
                button.primary { "Log in" }
                p.hint { "Whoever runs the ledger gives out its tokens." }
            }
        }
    };
    let status = if form.has_errors() { StatusCode::FORBIDDEN } else { StatusCode::OK };
    BROWSER.set(headers, &browser, (status, document("Log in", None, body)))
}

pub(super) async fn log_in(State(app): State<App>, headers: HeaderMap, body: Body) -> Page {
    let received = app.login_intake.read(body).await.map_err(Problem::from)?;
    let browser = browser(&headers).unwrap_or_default();
    let is_genuine = |offered: &str| !browser.is_empty() && is_same(offered, &app.browser_token(browser));
    let mut form = Form::read(&received.body).if_ours(&headers, is_genuine)?;
    let token = form.get("token").unwrap_or_default();
    let Some(principal) = app.directory.authenticate(token).filter(|_| !token.is_empty()) else {
        form.refuse("token", "No principal has this token.");
        return Ok(render(&app, &headers, &form));
    };
    tracing::info!(principal = principal.id, "logged in to the console");
    let is_ours = |next: &&str| next.starts_with(HOME) && next.bytes().all(|byte| byte.is_ascii_graphic());
    let session = app.new_session(&principal, token, browser, Timestamp::now());
    let reply =
        SESSION.set(&headers, &session, Redirect::to(form.get("next").filter(is_ours).unwrap_or(HOME)));
    // Only now may the browser have said that it speaks TLS.
    Ok(BROWSER.set(&headers, browser, reply))
}

/// Any of this browser's pages can log out, whichever session or principal it was made for.
pub(super) async fn log_out(State(app): State<App>, headers: HeaderMap, body: Body) -> Page {
    let Some(session) = SESSION.read(&headers).and_then(|cookie| app.session(cookie, Timestamp::now()))
    else {
        return Ok(Redirect::to(LOGIN).into_response());
    };
    let received = app.login_intake.read(body).await.map_err(Problem::from)?;
    let is_genuine = |offered: &str| {
        headers.contains_key("sec-fetch-site")
            || is_same(offered.split('.').next().unwrap_or_default(), &app.browser_token(&session.browser))
    };
    Form::read(&received.body).if_ours(&headers, is_genuine)?;
    app.ledger.admin().log_out(session.id, session.expires_at).await?;
    Ok(SESSION.set(&headers, "", Redirect::to(LOGIN)))
}
