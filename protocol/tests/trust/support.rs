//! Keys, callbacks and the published vectors.

use std::path::PathBuf;

use adcp_ledger_protocol::{
    keys::KeySet,
    signing::{Profile, SigningKey},
    webhook::{Refusal, Request, Signed},
};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, Method};
use jiff::Timestamp;
use serde_json::{Value, json};

pub const CALLBACK_URL: &str = "https://buyer.example/callbacks/1";
pub const BODY: &[u8] = br#"{"status":"working"}"#;

pub fn ed25519_key(key_id: &str) -> SigningKey {
    SigningKey::from_pem(&SigningKey::generate_pem(), Some(key_id)).unwrap()
}

pub fn p256_key(key_id: &str) -> SigningKey {
    let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
    key_from_der(pair.to_pkcs8v1().unwrap().as_ref(), key_id)
}

pub fn key_from_der(der: &[u8], key_id: &str) -> SigningKey {
    let pem = format!("-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----", STANDARD.encode(der));
    SigningKey::from_pem(&pem, Some(key_id)).unwrap()
}

pub fn jwks(keys: &[&SigningKey]) -> Value {
    json!({"keys": keys.iter().map(|key| key.public_jwk()).collect::<Vec<_>>()})
}

pub fn callback<'a>(headers: &'a HeaderMap, body: &'a [u8]) -> Request<'a> {
    Request { method: "POST", url: CALLBACK_URL, headers, body }
}

pub fn callback_headers(key: &SigningKey, now: Timestamp) -> HeaderMap {
    key.sign_with(Profile::Webhook, &Method::POST, CALLBACK_URL, BODY, now, &[7; 16]).unwrap()
}

pub fn verify(request: &Request<'_>, keys: &KeySet, now: Timestamp) -> Result<(), Refusal> {
    Signed::parse(request, now)?.verify(keys).map(drop)
}

/// The verdict on a callback that `key` signs at `now`.
pub fn judge(key: &SigningKey, keys: &KeySet, now: Timestamp) -> Result<(), Refusal> {
    verify(&callback(&callback_headers(key, now), BODY), keys, now)
}

fn vectors_path(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("ADCP_TEST_VECTORS").expect("ADCP_TEST_VECTORS is not set")).join(path)
}

pub fn vector(path: &str) -> Value {
    serde_json::from_slice(&std::fs::read(vectors_path(path)).unwrap()).unwrap()
}

/// Every vector in a folder, with its file name.
pub fn vectors_in(folder: &str) -> Vec<(String, Value)> {
    let names = std::fs::read_dir(vectors_path(folder)).unwrap();
    let names = names.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.map(|name| (name.clone(), vector(&format!("{folder}/{name}")))).collect()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

pub fn instant(seconds: &Value) -> Timestamp {
    Timestamp::from_second(seconds.as_i64().unwrap()).unwrap()
}

/// The string members of an object, as headers.
pub fn header_map(members: &Value) -> HeaderMap {
    let members = members.as_object().unwrap().iter();
    members
        .filter_map(|(name, value)| Some((name.parse().unwrap(), value.as_str()?.parse().unwrap())))
        .collect()
}
