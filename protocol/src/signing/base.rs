//! The signature base: the text that is signed.

use http::HeaderMap;

use super::CanonicalUrl;

/// The components that a signature covers, in the order that we sign them. Only the last is ever optional.
pub(crate) const COMPONENTS: [&str; 5] =
    ["@method", "@target-uri", "@authority", "content-type", "content-digest"];

/// The longest that a signature may be valid, in seconds.
pub(crate) const MAX_WINDOW: i64 = 300;

/// The `tag` that keeps a webhook's signature from passing as a request's, and the reverse.
pub(crate) const WEBHOOK_TAG: &str = "adcp/webhook-signing/v1";

/// The signature algorithms that AdCP allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Algorithm {
    Ed25519,
    Es256,
}

impl Algorithm {
    /// The name in a `Signature-Input` header.
    pub(crate) fn http_name(self) -> &'static str {
        match self {
            Self::Ed25519 => "ed25519",
            Self::Es256 => "ecdsa-p256-sha256",
        }
    }

    /// The name in a JWK or JWS.
    pub(crate) fn jose_name(self) -> &'static str {
        match self {
            Self::Ed25519 => "EdDSA",
            Self::Es256 => "ES256",
        }
    }
}

/// The base over `components`, or `None` if the message lacks one of them. `params` is the text of the
/// signature's member in `Signature-Input`.
pub(crate) fn signature_base<'a>(
    method: &str,
    url: &CanonicalUrl,
    headers: &HeaderMap,
    components: impl IntoIterator<Item = &'a str>,
    params: &str,
) -> Option<Vec<u8>> {
    let mut base = Vec::with_capacity(256 + url.target_uri.len() + params.len());
    for name in components {
        base.push(b'"');
        base.extend_from_slice(name.as_bytes());
        base.extend_from_slice(b"\": ");
        match name {
            "@method" => base.extend(method.bytes().map(|byte| byte.to_ascii_uppercase())),
            "@target-uri" => base.extend_from_slice(url.target_uri.as_bytes()),
            "@authority" => base.extend_from_slice(url.authority.as_bytes()),
            _ => {
                let mut lines = headers.get_all(name).into_iter().map(|line| line.as_bytes().trim_ascii());
                base.extend_from_slice(lines.next()?);
                for line in lines {
                    base.extend_from_slice(b", ");
                    base.extend_from_slice(line);
                }
            }
        }
        base.push(b'\n');
    }
    base.extend_from_slice(b"\"@signature-params\": ");
    base.extend_from_slice(params.as_bytes());
    Some(base)
}
