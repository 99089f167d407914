//! The console's three cookies.

use std::time::Duration;

use axum::{
    http::{HeaderMap, HeaderValue, header},
    response::{IntoResponse, Response},
};

use super::parts::HOME;

#[derive(Clone, Copy)]
pub(super) struct Cookie {
    name: &'static str,
    pub(super) lifetime: Duration,
}

pub(super) const SESSION: Cookie = Cookie { name: "adcp_ledger_session", lifetime: Duration::from_hours(12) };
/// A random name for the browser. Forms are tied to it, so that nobody can be logged in as someone else.
pub(super) const BROWSER: Cookie =
    Cookie { name: "adcp_ledger_login", lifetime: Duration::from_hours(30 * 24) };
/// What an action led to, on its way to the page that says so.
pub(super) const NOTICE: Cookie = Cookie { name: "adcp_ledger_notice", lifetime: Duration::from_secs(30) };

impl Cookie {
    pub(super) fn read(self, request: &HeaderMap) -> Option<&str> {
        // Another site's cookie on this host need not be text.
        let lines = request.get_all(header::COOKIE).into_iter();
        lines
            .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
            .filter_map(|pair| str::from_utf8(pair).ok())
            .find_map(|pair| pair.trim().strip_prefix(self.name)?.strip_prefix('='))
    }

    /// Adds it to a reply, or with an empty value removes it. Behind TLS, which a browser's `Origin` or a
    /// proxy tells of, it is never sent without.
    pub(super) fn set(self, request: &HeaderMap, value: &str, reply: impl IntoResponse) -> Response {
        let says_https = |name| request.get(name).is_some_and(|value| value.as_bytes().starts_with(b"https"));
        let secure = if says_https("origin") || says_https("x-forwarded-proto") { "; Secure" } else { "" };
        let (name, age) = (self.name, if value.is_empty() { 0 } else { self.lifetime.as_secs() });
        let line = format!("{name}={value}; Path={HOME}; Max-Age={age}; HttpOnly; SameSite=Lax{secure}");
        let mut response = reply.into_response();
        response
            .headers_mut()
            .append(header::SET_COOKIE, HeaderValue::try_from(line).expect("our values are ASCII"));
        response
    }
}
