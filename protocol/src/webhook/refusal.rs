//! The verifier's answers.

/// Why a callback is not accepted as the seller's, in the order of the checks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Refusal {
    /// Authenticated in another way than the registered one.
    #[error("the callback is not authenticated in the way that was registered")]
    ModeMismatch,
    /// A header is missing or does not parse.
    #[error("an authentication header is missing or malformed")]
    HeaderMalformed,
    /// A signature parameter is missing.
    #[error("the signature lacks one of created, expires, nonce, keyid, alg and tag")]
    ParamsIncomplete,
    /// Signed as something other than a webhook.
    #[error("the signature's tag is not that of a webhook")]
    TagInvalid,
    /// Signed with an algorithm outside the profile.
    #[error("the signature's algorithm is neither Ed25519 nor ECDSA P-256")]
    AlgNotAllowed,
    /// Expired, from the future, or valid for too long.
    #[error("the signature has expired, is not yet valid or is valid for too long; check both clocks")]
    WindowInvalid,
    /// Part of the request is left unsigned.
    #[error("the signature does not cover the method, URL, authority, content type and digest")]
    ComponentsIncomplete,
    /// Not one of this seller's keys.
    #[error("the seller does not publish the signing key")]
    KeyUnknown,
    /// A key that is not published for signing callbacks with this algorithm.
    #[error("the signing key is not published for this use and algorithm")]
    KeyPurposeInvalid,
    /// A key on the seller's revocation list.
    #[error("the seller has revoked the signing key")]
    KeyRevoked,
    /// The revocation list is too old to vouch for any key.
    #[error("the seller's revocation list is out of date")]
    RevocationStale,
    /// The nonce store is full. Its keeper raises this.
    #[error("too many live nonces")]
    RateAbuse,
    /// Our own callback URL has no canonical form.
    #[error("the callback URL is malformed")]
    TargetUriMalformed,
    /// The signature or the secret is wrong.
    #[error("the signature or secret does not match")]
    Invalid,
    /// The body is not the one that was signed.
    #[error("the body does not match its digest")]
    DigestMismatch,
    /// The nonce was seen before. The keeper of the nonce store raises this.
    #[error("the nonce has been used before")]
    Replayed,
    /// Authentic, but not strict JSON.
    #[error("the body is not JSON, or holds a key twice")]
    BodyMalformed,
}

impl Refusal {
    /// The protocol's code, for `WWW-Authenticate: Signature error="..."`.
    pub fn code(self) -> &'static str {
        match self {
            Self::ModeMismatch => "webhook_mode_mismatch",
            Self::HeaderMalformed => "webhook_signature_header_malformed",
            Self::ParamsIncomplete => "webhook_signature_params_incomplete",
            Self::TagInvalid => "webhook_signature_tag_invalid",
            Self::AlgNotAllowed => "webhook_signature_alg_not_allowed",
            Self::WindowInvalid => "webhook_signature_window_invalid",
            Self::ComponentsIncomplete => "webhook_signature_components_incomplete",
            Self::KeyUnknown => "webhook_signature_key_unknown",
            Self::KeyPurposeInvalid => "webhook_signature_key_purpose_invalid",
            Self::KeyRevoked => "webhook_signature_key_revoked",
            Self::RevocationStale => "webhook_signature_revocation_stale",
            Self::RateAbuse => "webhook_signature_rate_abuse",
            Self::TargetUriMalformed => "webhook_target_uri_malformed",
            Self::Invalid => "webhook_signature_invalid",
            Self::DigestMismatch => "webhook_signature_digest_mismatch",
            Self::Replayed => "webhook_signature_replayed",
            Self::BodyMalformed => "webhook_body_malformed",
        }
    }
}
