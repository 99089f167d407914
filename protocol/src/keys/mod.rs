//! A seller's public keys: where they are, which are current and which are revoked.
//!
//! The chain runs from the seller's capabilities to its `brand.json`, the entry there for its agent, the
//! JWKS and the revocation list. A publisher's `adagents.json` may pin the keys.
//! [`KeyDirectory`] follows it and keeps the result.

mod directory;
mod discovery;
mod pin;
mod revocation;
mod set;

use std::fmt::Display;

use serde_json::Value;
use url::Url;

pub use directory::{KeyDirectory, Timings};
pub use set::KeySet;

/// The seller's keys cannot be known just now, so a callback should be retried and not refused. The text
/// is for the operator, and must not be sent to whoever called.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct KeyFetchError(String);

impl KeyFetchError {
    /// Names the link that failed, leaving out the parts of its URL that can hold a credential.
    fn at(document: &str, url: &Url, problem: impl Display) -> Self {
        Self(format!("{document} at {}{}: {problem}", url.origin().ascii_serialization(), url.path()))
    }
}

/// A document's place under `/.well-known/` on the origin of `url`.
fn well_known(url: &Url, name: &str) -> Url {
    let mut url = without_userinfo(url);
    url.set_path(&format!("/.well-known/{name}"));
    url.set_query(None);
    url.set_fragment(None);
    url
}

fn without_userinfo(url: &Url) -> Url {
    let mut url = url.clone();
    // These fail only for a URL that cannot have userinfo.
    let _ = (url.set_username(""), url.set_password(None));
    url
}

/// These documents are often written by hand, so they may start with a byte-order mark.
fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii()
}

fn parse_document(document: &str, url: &Url, bytes: &[u8]) -> Result<Value, KeyFetchError> {
    crate::json::parse(without_bom(bytes))
        .map_err(|error| KeyFetchError::at(document, url, format_args!("not JSON: {error}")))
}

/// The items of a member that should be an array.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
