#![no_main]

use std::sync::LazyLock;

use adcp_ledger_protocol::{
    keys::KeySet,
    signing::{Profile, SigningKey},
    webhook::{Nonce, Refusal, Request, Signed},
};
use http::{HeaderMap, HeaderValue, Method};
use jiff::Timestamp;

const URL: &str = "https://buyer.example/callbacks/1";
const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const HEADERS: [&str; 4] = ["signature", "signature-input", "content-digest", "content-type"];

/// A callback signed with the all-zero Ed25519 key, so that a finding can be reproduced.
static GENUINE: LazyLock<(HeaderMap, KeySet, Nonce)> = LazyLock::new(|| {
    let der = format!("MC4CAQAwBQYDK2VwBCIEI{}", "A".repeat(43));
    let pem = format!("-----BEGIN PRIVATE KEY-----\n{der}\n-----END PRIVATE KEY-----");
    let key = SigningKey::from_pem(&pem, Some("k1")).unwrap();
    let keys = KeySet::from_jwks("", &serde_json::json!({"keys": [key.public_jwk()]})).unwrap();
    let headers = key.sign_with(Profile::Webhook, &Method::POST, URL, b"{}", NOW, &[0; 16]).unwrap();
    let nonce = verify(&headers, &keys).unwrap();
    (headers, keys, nonce)
});

fn verify(headers: &HeaderMap, keys: &KeySet) -> Result<Nonce, Refusal> {
    let request = Request { method: "POST", url: URL, headers, body: b"{}" };
    Ok(Signed::parse(&request, NOW)?.verify(keys)?.nonce().cloned().expect("a signed callback has a nonce"))
}

// Editing a genuine callback reaches the late checks, which bytes made from nothing never would.
libfuzzer_sys::fuzz_target!(|edits: Vec<(u8, u8, u8, &[u8])>| {
    let (genuine, keys, nonce) = &*GENUINE;
    let mut values = HEADERS.map(|name| genuine[name].as_bytes().to_vec());
    for (header, start, length, inserted) in edits {
        let value = &mut values[usize::from(header) % HEADERS.len()];
        let start = usize::from(start).min(value.len());
        let end = (start + usize::from(length)).min(value.len());
        value.splice(start..end, inserted.iter().copied());
    }
    let mut headers = HeaderMap::new();
    for (name, value) in HEADERS.into_iter().zip(&values) {
        for line in value.split(|byte| *byte == b'\n').flat_map(HeaderValue::from_bytes) {
            headers.append(name, line);
        }
    }
    if let Ok(accepted) = verify(&headers, keys) {
        assert_eq!(&accepted, nonce);
    }
});
