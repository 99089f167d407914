//! Where a seller is, and how we prove who we are.

use std::{fmt, sync::Arc, time::Duration};

use http::HeaderName;
use serde::{Deserialize, Serialize};
use url::Url;

use super::redact;
use crate::{Release, Secret, Version, signing::SigningKey};

/// The protocol that carries AdCP calls.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// MCP over streamable HTTP.
    #[default]
    Mcp,
    /// A2A over JSON-RPC, 1.0 or 0.3.
    A2a,
}

/// The header that carries the token.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AuthHeader {
    /// `Authorization: Bearer <token>`.
    #[default]
    Authorization,
    /// `x-adcp-auth: <token>`.
    XAdcpAuth,
}

/// An OAuth client credentials grant.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OAuth {
    /// The issuer's token endpoint.
    pub token_url: Url,
    /// Our client id.
    pub client_id: String,
    /// Our client secret, sent by HTTP Basic, or in the form to an issuer that refuses that.
    pub client_secret: Secret,
    /// The scopes to ask for, separated by spaces.
    pub scope: Option<String>,
    /// The RFC 8707 resource to ask for.
    pub resource: Option<String>,
    /// The audience to ask for.
    pub audience: Option<String>,
}

/// What we show to a seller.
#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "there is one per seller")]
pub enum Credential {
    /// Nothing.
    None,
    /// A fixed token.
    Token(Secret),
    /// A token from an issuer.
    OAuth(OAuth),
}

/// Everything needed to call one seller.
#[derive(Clone)]
pub struct Endpoint {
    /// The agent's URL. The credential goes to this origin and no other.
    pub url: Url,
    /// MCP or A2A.
    pub transport: Transport,
    /// What we show.
    pub credential: Credential,
    /// Where the token goes.
    pub auth_header: AuthHeader,
    /// More headers for every call, such as a gateway's API key. They go where the credential goes.
    pub headers: Vec<(HeaderName, Secret)>,
    /// The release that calls are pinned to.
    pub release: Release,
    /// The prerelease of it to pin, such as `beta.4`, for a seller that lists nothing else.
    pub prerelease: Option<String>,
    /// The limit on one HTTP exchange, from connecting to the reply's last byte.
    pub timeout: Duration,
    /// The key for sellers that verify request signatures.
    pub signing_key: Option<Arc<SigningKey>>,
}

impl Endpoint {
    /// An MCP seller on the latest release, with no credential and a timeout of a minute.
    pub fn new(url: Url) -> Self {
        Self {
            url,
            transport: Transport::Mcp,
            credential: Credential::None,
            auth_header: AuthHeader::Authorization,
            headers: Vec::new(),
            release: Release::default(),
            prerelease: None,
            timeout: Duration::from_secs(60),
            signing_key: None,
        }
    }

    /// The version that calls are pinned to.
    pub fn version(&self) -> Version {
        Version { release: self.release, prerelease: self.prerelease.clone() }
    }

    /// The credential's secret, if there is one, and then each header's.
    pub fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let credential = match &self.credential {
            Credential::None => None,
            Credential::Token(secret) | Credential::OAuth(OAuth { client_secret: secret, .. }) => {
                Some(secret)
            }
        };
        credential.into_iter().chain(self.headers.iter().map(|(_, secret)| secret))
    }

    /// The name of a header that may be configured: any but those that carry the protocol itself.
    pub fn header_name(name: &str) -> Option<HeaderName> {
        const OURS: [&str; 8] =
            ["a2a-", "accept", "connection", "content-", "host", "mcp-", "signature", "transfer-encoding"];
        HeaderName::try_from(name)
            .ok()
            .filter(|name| !OURS.iter().any(|ours| name.as_str().starts_with(ours)))
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("url", &redact::url(&self.url))
            .field("transport", &self.transport)
            .field("release", &self.release)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// Signing keys are equal when their public halves and ids are.
impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        let Self {
            url,
            transport,
            credential,
            auth_header,
            headers,
            release,
            prerelease,
            timeout,
            signing_key,
        } = self;
        let same_key = match (signing_key, &other.signing_key) {
            (Some(a), Some(b)) => Arc::ptr_eq(a, b) || a.public_jwk() == b.public_jwk(),
            (a, b) => a.is_none() && b.is_none(),
        };
        same_key
            && (headers, prerelease) == (&other.headers, &other.prerelease)
            && (url, transport, credential) == (&other.url, &other.transport, &other.credential)
            && (auth_header, release, timeout) == (&other.auth_header, &other.release, &other.timeout)
    }
}
