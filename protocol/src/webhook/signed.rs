//! The RFC 9421 verifier. The order of the checks is the protocol's, and decides the refusal's code.

use jiff::Timestamp;
use sfv::{InnerList, ListEntry};
use sha2::{Digest, Sha256};

use super::{
    Mode, Nonce, Refusal, Request, Verified,
    headers::{bytes_member, member},
};
use crate::{
    keys::KeySet,
    signing::{
        MAX_KEY_ID_BYTES,
        base::{Algorithm, COMPONENTS, MAX_WINDOW, WEBHOOK_TAG, signature_base},
        canonical_url,
    },
};

const LABEL: &str = "sig1";

/// How far the seller's clock may be from ours, in seconds.
const MAX_SKEW: i64 = 60;

/// From the length of 16 bytes in base64url, up to what we are willing to store.
const NONCE_CHARS: std::ops::RangeInclusive<usize> = 22..=256;

/// Each component copies a header into the base, so their number is bounded.
const MAX_COMPONENTS: usize = 32;

/// A callback whose signature is well formed and timely, and not yet checked against any key.
pub struct Signed<'a> {
    request: Request<'a>,
    now: Timestamp,
    input_text: &'a str,
    input: InnerList,
    algorithm: Algorithm,
    signature: Vec<u8>,
    nonce: Nonce,
}

impl<'a> Signed<'a> {
    /// Makes every check that needs no key.
    pub fn parse(request: &Request<'a>, now: Timestamp) -> Result<Self, Refusal> {
        Mode::Signature.check(request.headers)?;
        let signature = bytes_member(request.headers, "signature", LABEL).ok_or(Refusal::HeaderMalformed)?;
        let input_text = member(request.headers, "signature-input", LABEL).ok_or(Refusal::HeaderMalformed)?;
        let input = parse_input(input_text).ok_or(Refusal::HeaderMalformed)?;

        let param = |name: &str| input.params.get(name).ok_or(Refusal::ParamsIncomplete);
        let number = |name| param(name)?.as_integer().map(i64::from).ok_or(Refusal::HeaderMalformed);
        let text = |name| param(name)?.as_string().map(|text| text.as_str()).ok_or(Refusal::HeaderMalformed);
        let (created, expires) = (number("created")?, number("expires")?);
        let (nonce, key_id, algorithm, tag) = (text("nonce")?, text("keyid")?, text("alg")?, text("tag")?);
        let base64url = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
        if !NONCE_CHARS.contains(&nonce.len())
            || !nonce.bytes().all(base64url)
            || !(1..=MAX_KEY_ID_BYTES).contains(&key_id.len())
        {
            return Err(Refusal::HeaderMalformed);
        }

        if tag != WEBHOOK_TAG {
            return Err(Refusal::TagInvalid);
        }
        let algorithm = [Algorithm::Ed25519, Algorithm::Es256]
            .into_iter()
            .find(|allowed| allowed.http_name() == algorithm)
            .ok_or(Refusal::AlgNotAllowed)?;
        let expires = accepted_until(created, expires, now).ok_or(Refusal::WindowInvalid)?;
        if !COMPONENTS.iter().all(|required| components(&input).any(|name| name == *required)) {
            return Err(Refusal::ComponentsIncomplete);
        }
        let nonce = Nonce { key_id: key_id.to_owned(), value: nonce.to_owned(), expires };
        Ok(Self { request: *request, now, input_text, input, algorithm, signature, nonce })
    }

    /// The key that the callback claims to be signed with.
    pub fn key_id(&self) -> &str {
        &self.nonce.key_id
    }

    /// Checks the key, the signature and the digest. `keys` must be those of the seller that the route names.
    pub fn verify(&self, keys: &KeySet) -> Result<Verified<'a>, Refusal> {
        let Request { method, url, headers, body } = self.request;
        let key = keys.callback_key(self.key_id(), self.algorithm, self.now)?;
        let url = canonical_url(url).map_err(|_| Refusal::TargetUriMalformed)?;
        let base = signature_base(method, &url, headers, components(&self.input), self.input_text);
        if !base.is_some_and(|base| key.verifies(&base, &self.signature)) {
            return Err(Refusal::Invalid);
        }
        if bytes_member(headers, "content-digest", "sha-256").as_deref() != Some(&Sha256::digest(body)[..]) {
            return Err(Refusal::DigestMismatch);
        }
        Ok(Verified { body, nonce: Some(self.nonce.clone()) })
    }
}

/// A list of distinct, plain component names, with the signature's parameters.
fn parse_input(text: &str) -> Option<InnerList> {
    let entries: sfv::List = sfv::Parser::new(text).parse().ok()?;
    let Ok([ListEntry::InnerList(input)]) = <[ListEntry; 1]>::try_from(entries) else { return None };
    let well_formed = input.items.len() <= MAX_COMPONENTS
        && input.items.iter().enumerate().all(|(index, item)| {
            item.bare_item.as_string().is_some()
                && item.params.is_empty()
                && !input.items[..index].contains(item)
        });
    well_formed.then_some(input)
}

fn components(input: &InnerList) -> impl Iterator<Item = &str> {
    input.items.iter().filter_map(|item| Some(item.bare_item.as_string()?.as_str()))
}

/// The last instant at which a signature is accepted, if it is accepted now. Structured-field integers
/// have at most 15 digits, so nothing overflows.
fn accepted_until(created: i64, expires: i64, now: Timestamp) -> Option<Timestamp> {
    let until = Timestamp::from_second(expires + MAX_SKEW).ok()?;
    let valid = (1..=MAX_WINDOW).contains(&(expires - created)) && created <= now.as_second() + MAX_SKEW;
    (valid && now <= until).then_some(until)
}
