//! Authenticating callbacks, without the published vectors.

use adcp_ledger_protocol::{
    keys::KeySet,
    signing::{Profile, SigningKey},
    webhook::{Refusal, Request, Signed, hmac_headers, verify_bearer, verify_hmac, verify_push},
};
use http::HeaderMap;
use jiff::{Timestamp, ToSpan};
use serde_json::json;

use crate::support::{
    BODY, CALLBACK_URL, callback, callback_headers, ed25519_key, header_map, judge, jwks, p256_key, verify,
};

const SECRET: &str = "a secret of more than thirty-two bytes";
const OTHER_SECRET: &str = "A secret of more than thirty-two bytes";
const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn published(key: &SigningKey) -> KeySet {
    KeySet::from_jwks("https://seller.example/keys", &jwks(&[key])).unwrap()
}

fn bearer(secret: &str) -> HeaderMap {
    header_map(&json!({"authorization": format!("bearer {secret}")}))
}

#[test]
fn a_signature_binds_the_key_the_route_and_the_body() {
    for make_key in [ed25519_key, p256_key] {
        let key = make_key("k1");
        let (keys, mut headers) = (published(&key), callback_headers(&key, NOW));
        headers.insert("host", "behind-a-proxy:8080".parse().unwrap());
        let genuine = callback(&headers, BODY);
        assert_eq!(verify(&genuine, &keys, NOW), Ok(()));
        for (request, refusal) in [
            (Request { body: b"{}", ..genuine }, Refusal::DigestMismatch),
            (Request { url: "https://buyer.example/callbacks/2", ..genuine }, Refusal::Invalid),
            (Request { method: "PUT", ..genuine }, Refusal::Invalid),
            (Request { url: "https:///callbacks/1", ..genuine }, Refusal::TargetUriMalformed),
        ] {
            assert_eq!(verify(&request, &keys, NOW), Err(refusal));
        }
        assert_eq!(judge(&make_key("k1"), &keys, NOW), Err(Refusal::Invalid));
    }
    assert_eq!(judge(&p256_key("k1"), &published(&ed25519_key("k1")), NOW), Err(Refusal::KeyPurposeInvalid));
}

#[test]
fn a_nonce_is_kept_for_exactly_as_long_as_its_signature_is_accepted() {
    let key = ed25519_key("k1");
    let (keys, headers) = (published(&key), callback_headers(&key, NOW));
    let request = callback(&headers, BODY);
    let verified = Signed::parse(&request, NOW).unwrap().verify(&keys).unwrap();
    let expires = verified.nonce().unwrap().expires;
    assert_eq!(expires, NOW + 360.seconds());
    for (now, verdict) in [
        (expires, Ok(())),
        (expires + 1.nanosecond(), Err(Refusal::WindowInvalid)),
        (NOW - 60.seconds(), Ok(())),
        (NOW - 61.seconds(), Err(Refusal::WindowInvalid)),
    ] {
        assert_eq!(verify(&request, &keys, now), verdict, "{now}");
    }
}

#[test]
fn odd_signature_parameters_are_refused_before_any_key_is_needed() {
    let genuine = callback_headers(&ed25519_key("k1"), NOW);
    let long = "x".repeat(257);
    for (from, to, refusal) in [
        ("keyid=\"", format!("keyid=\"{long}"), Refusal::HeaderMalformed),
        ("nonce=\"", format!("nonce=\"{long}"), Refusal::HeaderMalformed),
        ("nonce=\"B", "nonce=\"".into(), Refusal::HeaderMalformed),
        ("\"k1\"", "k1".into(), Refusal::HeaderMalformed),
        ("(", "(\"@method\" ".into(), Refusal::HeaderMalformed),
        ("\"content-digest\"", "\"content-digest\";key=\"md5\"".into(), Refusal::HeaderMalformed),
        ("expires=", "expires=99999".into(), Refusal::WindowInvalid),
        ("webhook-signing", "request-signing".into(), Refusal::TagInvalid),
    ] {
        let mut headers = genuine.clone();
        let input = genuine["signature-input"].to_str().unwrap().replace(from, &to);
        headers.insert("signature-input", input.parse().unwrap());
        assert_eq!(Signed::parse(&callback(&headers, BODY), NOW).err(), Some(refusal), "{input}");
    }
}

#[test]
fn an_authentic_body_with_a_duplicate_key_is_malformed() {
    let (key, body) = (ed25519_key("k1"), br#"{"status":"failed","status":"completed"}"#);
    let headers = key.sign(Profile::Webhook, CALLBACK_URL, body).unwrap();
    let signed = Signed::parse(&callback(&headers, body), Timestamp::now()).unwrap();
    assert_eq!(signed.verify(&published(&key)).unwrap().json(), Err(Refusal::BodyMalformed));
}

#[test]
fn only_the_registered_mode_is_accepted() {
    let key = ed25519_key("k1");
    let offers =
        [callback_headers(&key, NOW), hmac_headers(SECRET, BODY, NOW), bearer(SECRET), HeaderMap::new()];
    for (offered, headers) in offers.iter().enumerate() {
        let request = callback(headers, BODY);
        let verdicts = [
            verify(&request, &published(&key), NOW),
            verify_hmac(&request, SECRET, NOW).map(drop),
            verify_bearer(&request, SECRET).map(drop),
        ];
        let refusal = if headers.is_empty() { Refusal::HeaderMalformed } else { Refusal::ModeMismatch };
        for (registered, verdict) in verdicts.into_iter().enumerate() {
            assert_eq!(
                verdict.err(),
                (offered != registered).then_some(refusal),
                "{offered} for {registered}"
            );
        }
    }
}

#[test]
fn a_shared_secret_must_match_exactly() {
    let hmac = hmac_headers(SECRET, BODY, NOW);
    let refusal = |body, secret, now| verify_hmac(&callback(&hmac, body), secret, now).err();
    assert_eq!(refusal(BODY, SECRET, NOW + 300.seconds()), None);
    assert_eq!(refusal(BODY, SECRET, NOW + 301.seconds()), Some(Refusal::WindowInvalid));
    assert_eq!(refusal(BODY, OTHER_SECRET, NOW), Some(Refusal::Invalid));
    assert_eq!(refusal(b"{}", SECRET, NOW), Some(Refusal::Invalid));

    let token = |secret: &str| header_map(&json!({"x-a2a-notification-token": secret}));
    for (offered, secret, refusal) in [
        (SECRET, SECRET, None),
        (OTHER_SECRET, SECRET, Some(Refusal::Invalid)),
        (&SECRET[..32], SECRET, Some(Refusal::Invalid)),
        ("", "", Some(Refusal::Invalid)),
    ] {
        assert_eq!(verify_bearer(&callback(&bearer(offered), BODY), secret).err(), refusal);
        assert_eq!(verify_push(&callback(&bearer(offered), BODY), secret).err(), refusal);
        assert_eq!(verify_push(&callback(&token(offered), BODY), secret).err(), refusal);
    }
}
