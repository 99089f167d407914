//! The token that a request carries, fixed or from an OAuth issuer.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use http::{HeaderMap, HeaderName, HeaderValue, header};
use serde_json::Value;
use url::form_urlencoded::byte_serialize;

use super::{AuthHeader, Credential, FOR_GOOD, OAuth, REFRESH_AFTER, exchange, link::Link, redact};
use crate::{Failure, json, net};

const RENEW_EARLY: Duration = Duration::from_secs(60);

/// The headers that say who we are. Empty when the endpoint has no credential.
#[derive(Default)]
pub(super) struct Token {
    pub headers: HeaderMap,
    /// The secrets in them.
    pub values: Vec<Arc<str>>,
}

impl Token {
    /// The token for the link's secrets, and how long to use it.
    pub async fn obtain(link: &Link) -> Result<(Self, Duration), Failure> {
        let endpoint = &link.endpoint;
        let (credential, others) = link.secrets.split_at(link.secrets.len() - endpoint.headers.len());
        let mut token = Self::default();
        for ((name, _), value) in endpoint.headers.iter().zip(others) {
            token.add(name.clone(), value, value.clone())?;
        }
        let (value, life) = match (&endpoint.credential, credential.first()) {
            (_, None) => return Ok((token, FOR_GOOD)),
            (Credential::OAuth(oauth), Some(secret)) => grant_either_way(link, oauth, secret).await?,
            (_, Some(secret)) => (secret.clone(), FOR_GOOD),
        };
        match endpoint.auth_header {
            AuthHeader::Authorization => {
                token.add(header::AUTHORIZATION, &format!("Bearer {value}"), value)?
            }
            AuthHeader::XAdcpAuth => {
                token.add(HeaderName::from_static("x-adcp-auth"), &value, value.clone())?
            }
        }
        Ok((token, life))
    }

    fn add(&mut self, name: HeaderName, text: &str, secret: Arc<str>) -> Result<(), Failure> {
        let unfit =
            |_| Failure::NotSent(format!("the value for {name} holds a character that no HTTP header may"));
        let mut text = HeaderValue::try_from(text).map_err(unfit)?;
        text.set_sensitive(true);
        self.headers.insert(name, text);
        self.values.push(secret);
        Ok(())
    }
}

/// Every issuer must take HTTP Basic, and some read only the form.
async fn grant_either_way(link: &Link, oauth: &OAuth, secret: &Arc<str>) -> Result<Grant, Failure> {
    let (in_form, timeout) = (link.issuer_wants_form.load(Ordering::Relaxed), link.endpoint.timeout);
    let first = grant(oauth, secret, in_form, timeout).await;
    if matches!(first, Err(Failure::Unauthenticated(_)))
        && let Ok(granted) = grant(oauth, secret, !in_form, timeout).await
    {
        link.issuer_wants_form.store(!in_form, Ordering::Relaxed);
        return Ok(granted);
    }
    first
}

/// A token, and how long to use it.
type Grant = (Arc<str>, Duration);

async fn grant(oauth: &OAuth, secret: &Arc<str>, in_form: bool, timeout: Duration) -> Result<Grant, Failure> {
    let say = |what: &str| format!("the token endpoint {} {what}", redact::url(&oauth.token_url));
    let form = [
        ("grant_type", Some("client_credentials")),
        ("scope", oauth.scope.as_deref()),
        ("resource", oauth.resource.as_deref()),
        ("audience", oauth.audience.as_deref()),
        ("client_id", in_form.then_some(&oauth.client_id)),
        ("client_secret", in_form.then_some(secret)),
    ];
    // RFC 6749 form-encodes both halves before Basic joins them.
    let encode = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
    let mut request = net::http_client()
        .post(oauth.token_url.clone())
        .header(header::ACCEPT, "application/json")
        .form(&form);
    if !in_form {
        request = request.basic_auth(encode(&oauth.client_id), Some(encode(secret)));
    }
    let (status, body) = exchange::fetch(request, timeout)
        .await
        .map_err(|cause| Failure::NotSent(say(&format!("did not answer: {cause}"))))?;
    let body = json::parse(&body).unwrap_or_default();
    if !status.is_success() {
        let code = redact::excerpt(
            body["error"].as_str().unwrap_or("no reason given"),
            std::slice::from_ref(secret),
        );
        let detail = say(&format!("answered HTTP {}: {code}", status.as_u16()));
        return Err(match status.as_u16() {
            400 | 401 | 403 | 422 => Failure::Unauthenticated(detail),
            _ => Failure::NotSent(detail),
        });
    }
    match body["access_token"].as_str() {
        Some(token) if !token.is_empty() => Ok((token.into(), usable_life(&body["expires_in"]))),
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
