//! A publisher's pin of a seller's keys.

use adcp_ledger_protocol::{
    keys::{KeySet, Timings},
    signing::SigningKey,
    webhook::Refusal,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    site::{JWKS, Page, Site, declaring, no_identity},
    support::{ed25519_key, judge},
};

const ADAGENTS: &str = "/.well-known/adagents.json";

/// A key as publishers write it: without `use`, `key_ops` or `adcp_use`.
fn bare(key: &SigningKey) -> Value {
    let jwk = key.public_jwk();
    json!({"kid": jwk["kid"], "kty": jwk["kty"], "crv": jwk["crv"], "x": jwk["x"]})
}

fn pin(seller: &Site, keys: Value) -> Value {
    json!({"authorized_agents": [
        {"url": "https://another.example/mcp", "signing_keys": [bare(&ed25519_key("theirs"))]},
        {"url": format!("{}/", seller.agent()), "signing_keys": keys},
    ]})
}

fn verdict(key: &SigningKey, keys: &KeySet) -> Result<(), Refusal> {
    judge(key, keys, Timestamp::now())
}

#[tokio::test]
async fn a_pin_outranks_the_sellers_own_keys() {
    let (seller, publisher) = (Site::start().await, Site::start().await);
    let [pinned, swapped, unpinned, revoked] = ["k1", "k1", "k2", "k3"].map(ed25519_key);
    seller.publish(&[&swapped, &unpinned, &revoked]);
    let mut withdrawn = bare(&revoked);
    withdrawn["revoked_at"] = json!("2020-01-01T00:00:00Z");
    publisher.put_json(ADAGENTS, json!({"authoritative_location": publisher.url("/all")}));
    publisher.put_json("/all", pin(&seller, json!([bare(&pinned), withdrawn])));

    let directory = seller.directory(Timings::default()).with_publishers(vec![publisher.url("/")]);
    let keys = directory.refresh(no_identity).await.unwrap();
    assert_eq!(verdict(&pinned, &keys), Ok(()));
    assert_eq!(verdict(&swapped, &keys), Err(Refusal::Invalid));
    assert_eq!(verdict(&unpinned, &keys), Err(Refusal::KeyUnknown));
    assert_eq!(verdict(&revoked, &keys), Err(Refusal::KeyRevoked));

    seller.put(JWKS, Page::Status(404));
    assert_eq!(verdict(&pinned, &directory.refresh(no_identity).await.unwrap()), Ok(()));
}

#[tokio::test]
async fn a_key_must_be_in_every_publishers_pin() {
    let (seller, first, second) = (Site::start().await, Site::start().await, Site::start().await);
    let [both, one] = ["k1", "k2"].map(ed25519_key);
    seller.publish(&[&both, &one]);
    first.put_json(ADAGENTS, pin(&seller, json!([{"kid": "k1", "kty": "OKP"}, bare(&one)])));
    second.put_json(ADAGENTS, pin(&seller, json!([{"kid": "k1", "kty": "OKP"}])));
    let directory =
        seller.directory(Timings::default()).with_publishers(vec![first.url("/"), second.url("/")]);
    let keys = directory.refresh(no_identity).await.unwrap();
    assert_eq!([verdict(&both, &keys), verdict(&one, &keys)], [Ok(()), Err(Refusal::KeyUnknown)]);
}

#[tokio::test]
async fn an_unknown_key_fetches_the_pin_again_and_a_known_pin_outlasts_its_files_fault() {
    let seller = Site::start().await;
    let [old, new, other] = ["k1", "k2", "k3"].map(ed25519_key);
    seller.publish(&[&old, &new, &other]);
    seller.put_json(ADAGENTS, pin(&seller, json!([bare(&old)])));
    let directory = seller.directory(Timings::default());
    directory.keys_for("k1", no_identity).await.unwrap();

    seller.put_json(ADAGENTS, pin(&seller, json!([bare(&new)])));
    assert_eq!(verdict(&new, &directory.keys_for("k2", no_identity).await.unwrap()), Ok(()));

    seller.put(ADAGENTS, Page::Text("<html>".into()));
    assert!(directory.refresh(no_identity).await.unwrap_err().to_string().contains("adagents.json"));
    let keys = directory.keys_for("k2", no_identity).await.unwrap();
    assert_eq!(verdict(&other, &keys), Err(Refusal::KeyUnknown));
}

#[tokio::test]
async fn governance_keys_that_share_an_origin_with_callback_keys_are_refused() {
    let seller = Site::start().await;
    seller.publish(&[&ed25519_key("k1")]);
    let origins = json!({"webhook_signing": seller.url("/"), "governance_signing": seller.url("/")});
    let directory = seller.directory(Timings::default());
    let error = directory.refresh(|| declaring(json!({"key_origins": origins}))).await.unwrap_err();
    assert!(error.to_string().contains("governance_signing"), "{error}");
}
