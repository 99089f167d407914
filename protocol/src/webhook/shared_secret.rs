//! Callbacks authenticated by a secret that we gave the seller: AdCP's legacy modes and native A2A push.

use aws_lc_rs::hmac;
use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use jiff::Timestamp;
use subtle::ConstantTimeEq;

use super::{Mode, Refusal, Request, Verified};

pub(super) const HMAC_SIGNATURE: &str = "x-adcp-signature";
const HMAC_TIMESTAMP: &str = "x-adcp-timestamp";
const PUSH_TOKEN: &str = "x-a2a-notification-token";

/// How far an HMAC's timestamp may be from our clock, in seconds.
const HMAC_WINDOW: u64 = 300;

const MIN_LEGACY_SECRET_BYTES: usize = 32;

/// Verifies a callback registered with `HMAC-SHA256`. A secret under 32 bytes verifies nothing.
pub fn verify_hmac<'a>(request: &Request<'a>, secret: &str, now: Timestamp) -> Result<Verified<'a>, Refusal> {
    Mode::Hmac.check(request.headers)?;
    let header = |name| request.headers.get(name)?.to_str().ok();
    let timestamp = header(HMAC_TIMESTAMP).ok_or(Refusal::HeaderMalformed)?;
    let seconds: i64 = timestamp.parse().map_err(|_| Refusal::HeaderMalformed)?;
    if seconds.abs_diff(now.as_second()) > HMAC_WINDOW {
        return Err(Refusal::WindowInvalid);
    }
    let mut offered = [0; 32];
    header(HMAC_SIGNATURE)
        .and_then(|value| hex::decode_to_slice(value.strip_prefix("sha256=")?, &mut offered).ok())
        .ok_or(Refusal::HeaderMalformed)?;
    let expected = authenticator(secret, timestamp, request.body);
    verdict(request, is_strong(secret) && same(&offered, expected.as_ref()))
}

/// Verifies a callback registered with `Bearer`. A secret under 32 bytes verifies nothing.
pub fn verify_bearer<'a>(request: &Request<'a>, secret: &str) -> Result<Verified<'a>, Refusal> {
    Mode::Bearer.check(request.headers)?;
    let offered = bearer_token(request.headers).ok_or(Refusal::HeaderMalformed)?;
    verdict(request, is_strong(secret) && same(offered, secret.as_bytes()))
}

/// Verifies a native A2A push, whose secret comes in `X-A2A-Notification-Token` or as a bearer token.
pub fn verify_push<'a>(request: &Request<'a>, secret: &str) -> Result<Verified<'a>, Refusal> {
    let offered = [request.headers.get(PUSH_TOKEN).map(HeaderValue::as_bytes), bearer_token(request.headers)];
    if offered.iter().all(Option::is_none) {
        return Err(Refusal::HeaderMalformed);
    }
    let matches = offered.into_iter().flatten().any(|token| same(token, secret.as_bytes()));
    verdict(request, !secret.is_empty() && matches)
}

/// The headers with which a seller sends the JSON `body` in the `HMAC-SHA256` mode.
pub fn hmac_headers(secret: &str, body: &[u8], now: Timestamp) -> HeaderMap {
    let seconds = now.as_second();
    let signature = format!("sha256={}", hex::encode(authenticator(secret, &seconds.to_string(), body)));
    let mut headers = HeaderMap::new();
    headers.insert(http::header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(HMAC_TIMESTAMP, seconds.into());
    headers.insert(HMAC_SIGNATURE, signature.try_into().expect("hexadecimal digits are printable"));
    headers
}

pub(super) fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}

fn authenticator(secret: &str, timestamp: &str, body: &[u8]) -> hmac::Tag {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()));
    for part in [timestamp.as_bytes(), b".", body] {
        context.update(part);
    }
    context.sign()
}

/// The protocol forbids a secret that is short or one character repeated.
fn is_strong(secret: &str) -> bool {
    secret.len() >= MIN_LEGACY_SECRET_BYTES && secret.as_bytes().windows(2).any(|pair| pair[0] != pair[1])
}

fn same(offered: &[u8], expected: &[u8]) -> bool {
    offered.ct_eq(expected).into()
}

fn verdict<'a>(request: &Request<'a>, authentic: bool) -> Result<Verified<'a>, Refusal> {
    authentic.then_some(Verified { body: request.body, nonce: None }).ok_or(Refusal::Invalid)
}
