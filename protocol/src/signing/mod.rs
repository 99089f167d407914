//! AdCP's profiles of HTTP message signatures (RFC 9421): the parts that a signer and a verifier share,
//! and the signer.
//!
//! ```
//! use adcp_ledger_protocol::signing::{Profile, SigningKey};
//!
//! let key = SigningKey::from_pem(&SigningKey::generate_pem(), None)?;
//! let headers = key.sign(Profile::Request32, "https://seller.example/mcp", b"{}")?;
//! assert!(headers.contains_key("signature"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub(crate) mod base;
mod canonical;
mod key;

pub use canonical::{CanonicalUrl, MalformedUrl, canonical_url};
pub use key::{KeyError, MAX_KEY_ID_BYTES, Profile, SigningKey};
