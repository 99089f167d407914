//! A private key, and the headers that it makes.

use std::fmt;

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use http::{HeaderMap, HeaderValue, Method, header::CONTENT_TYPE};
use jiff::Timestamp;
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    MalformedUrl,
    base::{Algorithm, COMPONENTS, MAX_WINDOW, WEBHOOK_TAG, signature_base},
    canonical_url,
};

/// The longest key id that we sign with or accept.
pub const MAX_KEY_ID_BYTES: usize = 256;

/// What is being signed, and for which release. They differ in tag, coverage and base64 alphabet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    /// A request to a seller that speaks only 3.0 or 3.1.
    Request31 {
        /// Whether to send and cover `Content-Digest`, which some of those sellers forbid.
        cover_digest: bool,
    },
    /// A request to a seller that advertises 3.2.
    Request32,
    /// A seller's callback.
    Webhook,
}

/// A key that cannot be used. The text never quotes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    /// No private key was found in the text.
    #[error("the signing key is not an unencrypted private key in PEM form")]
    NotPem,
    /// A key of another kind, such as RSA.
    #[error("the signing key is neither Ed25519 nor P-256")]
    Unsupported,
    /// A key id that a header cannot carry as it is.
    #[error("a key id is 1 to {MAX_KEY_ID_BYTES} printable ASCII characters, without quotes or backslashes")]
    KeyId,
}

/// An Ed25519 or P-256 private key with its key id. `Debug` shows only the id.
pub struct SigningKey {
    pair: Pair,
    key_id: String,
}

enum Pair {
    Ed25519(Ed25519KeyPair),
    Es256(EcdsaKeyPair),
}

impl SigningKey {
    /// A new Ed25519 key as PKCS#8 PEM.
    pub fn generate_pem() -> String {
        // Version 1 of PKCS#8 is the one that OpenSSL reads, and for Ed25519 it fits on one line.
        let der = Ed25519KeyPair::generate().and_then(|pair| pair.to_pkcs8v1());
        let der = der.expect("the system has a source of randomness");
        format!("-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n", STANDARD.encode(der))
    }

    /// The Ed25519 key of a secret seed, named by its RFC 7638 thumbprint.
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        let pair = Pair::Ed25519(Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed"));
        Self { key_id: pair.thumbprint(), pair }
    }

    /// Reads a PKCS#8 or SEC1 key. Without a `key_id` it is named by its RFC 7638 thumbprint.
    pub fn from_pem(pem: &str, key_id: Option<&str>) -> Result<Self, KeyError> {
        let pem = pem.trim_start_matches('\u{feff}').trim();
        let der = PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| KeyError::NotPem)?;
        let der = der.secret_der();
        let pair = Ed25519KeyPair::from_pkcs8(der)
            .map(Pair::Ed25519)
            .or_else(|_| {
                EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_FIXED_SIGNING, der).map(Pair::Es256)
            })
            .map_err(|_| KeyError::Unsupported)?;
        let plain = |byte: u8| (b' '..=b'~').contains(&byte) && byte != b'"' && byte != b'\\';
        let key_id = match key_id {
            None => pair.thumbprint(),
            Some(id) if (1..=MAX_KEY_ID_BYTES).contains(&id.len()) && id.bytes().all(plain) => id.to_owned(),
            Some(_) => return Err(KeyError::KeyId),
        };
        Ok(Self { pair, key_id })
    }

    /// The name by which a verifier finds the public key.
    pub fn key_id(&self) -> &str {
        &self.key_id
    }

    /// The public key, as an entry for a JWKS.
    pub fn public_jwk(&self) -> Value {
        let mut jwk = self.pair.public_members();
        jwk["kid"] = json!(self.key_id);
        jwk["alg"] = json!(self.pair.algorithm().jose_name());
        jwk["use"] = json!("sig");
        jwk["key_ops"] = json!(["verify"]);
        jwk["adcp_use"] = json!("request-signing");
        jwk
    }

    /// The headers for a POST of the JSON `body` to `url`, signed now under a fresh nonce.
    pub fn sign(&self, profile: Profile, url: &str, body: &[u8]) -> Result<HeaderMap, MalformedUrl> {
        self.sign_with(profile, &Method::POST, url, body, Timestamp::now(), &rand::random())
    }

    /// Like [`sign`](Self::sign), with the method, time and nonce given. A nonce is good for one message.
    pub fn sign_with(
        &self,
        profile: Profile,
        method: &Method,
        url: &str,
        body: &[u8],
        now: Timestamp,
        nonce: &[u8; 16],
    ) -> Result<HeaderMap, MalformedUrl> {
        const REQUEST_TAG: &str = "adcp/request-signing/v1";
        let url = canonical_url(url)?;
        let (tag, digest_encoding, signature_encoding) = match profile {
            Profile::Request31 { cover_digest } => {
                (REQUEST_TAG, cover_digest.then_some(&URL_SAFE_NO_PAD), &URL_SAFE_NO_PAD)
            }
            Profile::Request32 => (REQUEST_TAG, Some(&STANDARD), &STANDARD),
            Profile::Webhook => (WEBHOOK_TAG, Some(&STANDARD), &URL_SAFE_NO_PAD),
        };
        let value = |text: String| HeaderValue::try_from(text).expect("every part is printable ASCII");

        let mut headers = HeaderMap::with_capacity(8);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let components = match digest_encoding {
            Some(encoding) => {
                let digest = encoding.encode(Sha256::digest(body));
                headers.insert("content-digest", value(format!("sha-256=:{digest}:")));
                &COMPONENTS[..]
            }
            None => &COMPONENTS[..COMPONENTS.len() - 1],
        };
        let params = format!(
            r#"("{}");created={};expires={};nonce="{}";keyid="{}";alg="{}";tag="{tag}""#,
            components.join(r#"" ""#),
            now.as_second(),
            now.as_second() + MAX_WINDOW,
            URL_SAFE_NO_PAD.encode(nonce),
            self.key_id,
            self.pair.algorithm().http_name(),
        );
        let base = signature_base(method.as_str(), &url, &headers, components.iter().copied(), &params)
            .expect("every covered header was just set");
        let signature = signature_encoding.encode(self.pair.sign(&base));
        headers.insert("signature-input", value(format!("sig1={params}")));
        headers.insert("signature", value(format!("sig1=:{signature}:")));
        Ok(headers)
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("SigningKey").field("key_id", &self.key_id).finish_non_exhaustive()
    }
}

impl Pair {
    fn algorithm(&self) -> Algorithm {
        match self {
            Self::Ed25519(_) => Algorithm::Ed25519,
            Self::Es256(_) => Algorithm::Es256,
        }
    }

    fn thumbprint(&self) -> String {
        URL_SAFE_NO_PAD.encode(crate::json::digest(&self.public_members()))
    }

    /// The members of the JWK that its thumbprint covers.
    fn public_members(&self) -> Value {
        let encode = |bytes: &[u8]| URL_SAFE_NO_PAD.encode(bytes);
        match self {
            Self::Ed25519(pair) => {
                json!({"kty": "OKP", "crv": "Ed25519", "x": encode(pair.public_key().as_ref())})
            }
            Self::Es256(pair) => {
                let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
                json!({"kty": "EC", "crv": "P-256", "x": encode(x), "y": encode(y)})
            }
        }
    }

    fn sign(&self, message: &[u8]) -> aws_lc_rs::signature::Signature {
        match self {
            Self::Ed25519(pair) => pair.sign(message),
            Self::Es256(pair) => {
                pair.sign(&SystemRandom::new(), message).expect("the system has a source of randomness")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_saved_on_windows_is_the_same_key() {
        let pem = SigningKey::generate_pem();
        let saved = format!("\u{feff}{}\r\n", pem.replace('\n', "\r\n"));
        let jwk = |pem: &str| SigningKey::from_pem(pem, None).unwrap().public_jwk();
        assert_eq!(jwk(&saved), jwk(&pem));
        assert_eq!(jwk(&pem).get("d"), None);
    }

    #[test]
    fn an_unusable_key_is_refused_with_its_cause() {
        let refusal = |pem: &str, id| SigningKey::from_pem(pem, id).unwrap_err();
        assert_eq!(refusal("hunter2", None), KeyError::NotPem);
        let junk = "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----";
        assert_eq!(refusal(junk, None), KeyError::Unsupported);
        assert_eq!(refusal(&SigningKey::generate_pem(), Some("a\";tag=\"b")), KeyError::KeyId);
    }

    #[test]
    fn each_signature_has_its_own_nonce() {
        let key = SigningKey::from_pem(&SigningKey::generate_pem(), None).unwrap();
        let nonce = || {
            let headers = key.sign(Profile::Request32, "https://shop.test/mcp", b"{}").unwrap();
            let mut params = headers["signature-input"].to_str().unwrap().split(';');
            params.find(|param| param.starts_with("nonce=")).unwrap().to_owned()
        };
        assert_ne!(nonce(), nonce());
    }
}
