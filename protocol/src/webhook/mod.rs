//! Authenticating and reading a seller's callback.
//!
//! A signed callback is checked in two phases, so that its key can be fetched in between. What needs
//! storage is left to the caller: it must refuse a [`Nonce`] that it has seen before.
//!
//! ```
//! use adcp_ledger_protocol::{
//!     keys::KeySet,
//!     signing::{Profile, SigningKey},
//!     webhook::{Envelope, Request, Signed},
//! };
//!
//! let seller = SigningKey::from_pem(&SigningKey::generate_pem(), None)?;
//! let jwks = serde_json::json!({"keys": [seller.public_jwk()]});
//! let keys = KeySet::from_jwks("https://seller.example/jwks.json", &jwks)?;
//! let url = "https://buyer.example/callbacks/1";
//! let body = br#"{"idempotency_key": "delivery-00000001", "task_id": "t1", "status": "canceled"}"#;
//! let headers = seller.sign(Profile::Webhook, url, body)?;
//!
//! let request = Request { method: "POST", url, headers: &headers, body };
//! let verified = Signed::parse(&request, jiff::Timestamp::now())?.verify(&keys)?;
//! assert!(Envelope::read(verified.json()?)?.status.is_terminal());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod envelope;
mod headers;
mod refusal;
mod shared_secret;
mod signed;

use std::fmt;

use http::HeaderMap;
use jiff::Timestamp;
use serde_json::Value;

pub use envelope::{Envelope, EnvelopeError};
pub use refusal::Refusal;
pub use shared_secret::{hmac_headers, verify_bearer, verify_hmac, verify_push};
pub use signed::Signed;

/// A callback as it arrived. It has no `Debug`, since its headers may hold a secret.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The HTTP method.
    pub method: &'a str,
    /// The URL that we registered. It must never be rebuilt from headers, which the sender controls.
    pub url: &'a str,
    /// The headers.
    pub headers: &'a HeaderMap,
    /// The body, byte for byte.
    pub body: &'a [u8],
}

/// What makes a signed callback usable only once.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Nonce {
    /// The key that signed, within which the value is unique. At most 256 printable ASCII characters.
    pub key_id: String,
    /// The nonce as it was sent. At most 256 base64url characters.
    pub value: String,
    /// After this its signature is refused as too old, so the nonce may be forgotten.
    pub expires: Timestamp,
}

/// Proof that a body came from the seller. Only the verifiers of this module make one.
pub struct Verified<'a> {
    body: &'a [u8],
    nonce: Option<Nonce>,
}

impl Verified<'_> {
    /// The nonce of a signed callback. The modes that use a shared secret have none.
    pub fn nonce(&self) -> Option<&Nonce> {
        self.nonce.as_ref()
    }

    /// Parses the body strictly.
    pub fn json(&self) -> Result<Value, Refusal> {
        crate::json::parse(self.body).map_err(|_| Refusal::BodyMalformed)
    }
}

impl fmt::Debug for Verified<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Verified").field("nonce", &self.nonce).finish_non_exhaustive()
    }
}

/// How a callback is authenticated. The registration chooses, never the callback.
#[derive(Clone, Copy)]
enum Mode {
    Signature,
    Hmac,
    Bearer,
}

impl Mode {
    /// Tells a callback made for another mode from a merely broken one. Headers beside those of the
    /// registered mode grant nothing and are ignored, as a proxy may add its own `Authorization`.
    fn check(self, headers: &HeaderMap) -> Result<(), Refusal> {
        let offered = |mode: Self| match mode {
            Self::Signature => headers.contains_key("signature") || headers.contains_key("signature-input"),
            Self::Hmac => headers.contains_key(shared_secret::HMAC_SIGNATURE),
            Self::Bearer => shared_secret::bearer_token(headers).is_some(),
        };
        if !offered(self) && [Self::Signature, Self::Hmac, Self::Bearer].into_iter().any(offered) {
            return Err(Refusal::ModeMismatch);
        }
        Ok(())
    }
}
