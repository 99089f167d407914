//! Where a seller is, and how we prove who we are.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use url::Url;

use super::redact;
use crate::{Release, Secret, signing::SigningKey};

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
    /// Our client secret, sent by HTTP Basic.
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
    /// The release that reads are pinned to.
    pub release: Release,
    /// The limit on one HTTP exchange, from connecting to the reply's last byte.
    pub timeout: Duration,
    /// The key for sellers that verify request signatures.
    pub signing_key: Option<Arc<SigningKey>>,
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
        let Self { url, transport, credential, auth_header, release, timeout, signing_key } = self;
        let same_key = match (signing_key, &other.signing_key) {
            (Some(a), Some(b)) => Arc::ptr_eq(a, b) || a.public_jwk() == b.public_jwk(),
            (a, b) => a.is_none() && b.is_none(),
        };
        same_key
            && (url, transport, credential) == (&other.url, &other.transport, &other.credential)
            && (auth_header, release, timeout) == (&other.auth_header, &other.release, &other.timeout)
    }
}
