//! The token that a request carries, fixed or from an OAuth issuer.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use serde_json::Value;
use url::form_urlencoded::byte_serialize;

use super::{AuthHeader, Credential, Endpoint, FOR_GOOD, OAuth, REFRESH_AFTER, exchange, redact};
use crate::{Failure, json, net};

const RENEW_EARLY: Duration = Duration::from_secs(60);

/// Empty when the endpoint has no credential.
#[derive(Default)]
pub(super) struct Token {
    pub headers: HeaderMap,
    pub value: Option<String>,
}

impl Token {
    /// The token for the credential whose current value is `secret`, and how long to use it.
    pub async fn obtain(endpoint: &Endpoint, secret: Option<&str>) -> Result<(Self, Duration), Failure> {
        let (value, life) = match (&endpoint.credential, secret) {
            (_, None) => return Ok((Self::default(), FOR_GOOD)),
            (Credential::OAuth(oauth), Some(secret)) => grant(oauth, secret, endpoint.timeout).await?,
            (_, Some(secret)) => (secret.to_owned(), FOR_GOOD),
        };
        let (name, text) = match endpoint.auth_header {
            AuthHeader::Authorization => (header::AUTHORIZATION, format!("Bearer {value}")),
            AuthHeader::XAdcpAuth => (HeaderName::from_static("x-adcp-auth"), value.clone()),
        };
        let mut text = HeaderValue::try_from(text)
            .map_err(|_| Failure::NotSent("the token holds a character that no HTTP header may".into()))?;
        text.set_sensitive(true);
        Ok((Self { headers: HeaderMap::from_iter([(name, text)]), value: Some(value) }, life))
    }
}

async fn grant(oauth: &OAuth, secret: &str, timeout: Duration) -> Result<(String, Duration), Failure> {
    let say = |what: &str| format!("the token endpoint {} {what}", redact::url(&oauth.token_url));
    let form = [
        ("grant_type", Some("client_credentials")),
        ("scope", oauth.scope.as_deref()),
        ("resource", oauth.resource.as_deref()),
        ("audience", oauth.audience.as_deref()),
    ];
    // RFC 6749 form-encodes both halves before Basic joins them.
    let encode = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
    let request = net::http_client()
        .post(oauth.token_url.clone())
        .basic_auth(encode(&oauth.client_id), Some(encode(secret)))
        .header(header::ACCEPT, "application/json")
        .form(&form);
    let (status, body) = exchange::fetch(request, timeout)
        .await
        .map_err(|cause| Failure::NotSent(say(&format!("did not answer: {cause}"))))?;
    let body = json::parse(&body).unwrap_or_default();
    if !status.is_success() {
        let code = redact::excerpt(body["error"].as_str().unwrap_or("no reason given"), Some(secret));
        let detail = say(&format!("answered HTTP {}: {code}", status.as_u16()));
        return Err(match status.as_u16() {
            400 | 401 | 403 => Failure::Unauthenticated(detail),
            _ => Failure::NotSent(detail),
        });
    }
    match body["access_token"].as_str() {
        Some(token) if !token.is_empty() => Ok((token.to_owned(), usable_life(&body["expires_in"]))),
        _ => Err(Failure::NotSent(say("answered without an access_token"))),
    }
}

/// A token too brief to renew a minute early is used for half its life.
fn usable_life(expires_in: &Value) -> Duration {
    let seconds = json::whole_number(expires_in).or_else(|| expires_in.as_str()?.parse().ok());
    seconds.map_or(REFRESH_AFTER, |seconds| {
        let life = Duration::from_secs(seconds).min(FOR_GOOD);
        life - RENEW_EARLY.min(life / 2)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_token_is_renewed_early() {
        let lives = [json!(3600), json!("3600"), json!(30), json!(null)];
        assert_eq!(lives.map(|life| usable_life(&life).as_secs()), [3540, 3540, 15, 300]);
    }
}
