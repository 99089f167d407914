//! Revocation lists.

use std::time::Duration;

use adcp_ledger_protocol::{
    keys::{KeyDirectory, Timings},
    signing::SigningKey,
    webhook::Refusal,
};
use aws_lc_rs::signature::Ed25519KeyPair;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

use crate::{
    site::{JWKS, Page, REVOCATIONS, Site, no_identity},
    support::{judge, key_from_der},
};

/// A key that signs lists as well as callbacks.
struct Signer {
    pair: Ed25519KeyPair,
    key: SigningKey,
}

impl Signer {
    fn new(key_id: &str) -> Self {
        let pair = Ed25519KeyPair::generate().unwrap();
        Self { key: key_from_der(pair.to_pkcs8v1().unwrap().as_ref(), key_id), pair }
    }

    fn parts(&self, typ: &str, claims: &Value) -> [String; 3] {
        let header = json!({"alg": "EdDSA", "kid": self.key.key_id(), "typ": typ});
        let [header, payload] = [&header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
        let signature = URL_SAFE_NO_PAD.encode(self.pair.sign(format!("{header}.{payload}").as_bytes()));
        [header, payload, signature]
    }

    fn list(&self, claims: &Value) -> Page {
        Page::Text(self.parts(TYP, claims).join("."))
    }
}

const TYP: &str = "adcp-gov-revocation+jws";

struct Seller {
    site: Site,
    good: Signer,
    leaked: Signer,
    directory: KeyDirectory,
}

impl Seller {
    /// Its list is polled by every callback once it is due.
    async fn start() -> Self {
        let (site, good, leaked) = (Site::start().await, Signer::new("good"), Signer::new("leaked"));
        site.publish(&[&good.key, &leaked.key]);
        let timings =
            Timings { failure: Duration::ZERO, revocation_poll: Duration::ZERO, ..Timings::default() };
        Self { directory: site.directory(timings), site, good, leaked }
    }

    /// A list of that age, good for ten minutes.
    fn claims(&self, minutes_old: i64, revoked: &[&str]) -> Value {
        let updated = Timestamp::now() - minutes_old.minutes();
        let next_update = updated + 10.minutes();
        json!({"issuer": self.site.url("/"), "updated": updated, "next_update": next_update, "revoked_kids": revoked})
    }

    fn revoke(&self, minutes_old: i64, revoked: &[&str]) {
        self.site.put(REVOCATIONS, self.good.list(&self.claims(minutes_old, revoked)));
    }

    async fn verdict(&self, signer: &Signer, minutes_on: i64) -> Result<(), Refusal> {
        let keys = self.directory.keys_for(signer.key.key_id(), no_identity).await.unwrap();
        judge(&signer.key, &keys, Timestamp::now() + minutes_on.minutes())
    }
}

#[tokio::test]
async fn a_list_is_polled_when_due_and_refuses_only_the_keys_that_it_names() {
    let seller = Seller::start().await;
    seller.revoke(11, &[]);
    assert_eq!(seller.verdict(&seller.leaked, 0).await, Ok(()));

    let [protected, payload, signature] = seller.good.parts(TYP, &seller.claims(0, &["leaked"]));
    let general =
        json!({"payload": payload, "signatures": [{"protected": protected, "signature": signature}]});
    seller.site.put_json(REVOCATIONS, general);
    assert_eq!(seller.verdict(&seller.leaked, 0).await, Err(Refusal::KeyRevoked));
    assert_eq!(seller.verdict(&seller.good, 0).await, Ok(()));
    assert_eq!(seller.site.hits(REVOCATIONS), 2);
}

#[tokio::test]
async fn nothing_brings_a_revoked_key_back() {
    let seller = Seller::start().await;
    seller.revoke(15, &["leaked"]);
    assert_eq!(seller.verdict(&seller.leaked, 0).await, Err(Refusal::KeyRevoked));
    for (page, problem) in [
        (Page::Status(500), Some("HTTP 500")),
        (Page::Status(404), Some("not found")),
        (seller.good.list(&seller.claims(20, &[])), Some("older than")),
        (seller.leaked.list(&seller.claims(0, &[])), Some("signed with a revoked key")),
        (seller.good.list(&seller.claims(0, &[])), None),
    ] {
        seller.site.put(REVOCATIONS, page);
        match (seller.directory.refresh(no_identity).await, problem) {
            (Err(error), Some(problem)) => assert!(error.to_string().contains(problem), "{error}"),
            (outcome, _) => assert!(outcome.is_ok() && problem.is_none(), "{outcome:?}"),
        }
        assert_eq!(seller.verdict(&seller.leaked, 0).await, Err(Refusal::KeyRevoked));
        assert_eq!(seller.verdict(&seller.good, 0).await, Ok(()));
    }
}

#[tokio::test]
async fn a_revocation_takes_effect_while_the_jwks_is_down() {
    let seller = Seller::start().await;
    seller.revoke(11, &[]);
    assert_eq!(seller.verdict(&seller.leaked, 0).await, Ok(()));
    seller.site.put(JWKS, Page::Status(503));
    seller.revoke(0, &["leaked"]);
    assert_eq!(seller.verdict(&seller.leaked, 0).await, Err(Refusal::KeyRevoked));
}

#[tokio::test]
async fn a_list_vouches_for_nothing_four_intervals_after_it_was_due() {
    let seller = Seller::start().await;
    seller.revoke(0, &[]);
    assert_eq!(seller.verdict(&seller.good, 45).await, Ok(()));
    assert_eq!(seller.verdict(&seller.good, 51).await, Err(Refusal::RevocationStale));
}

#[tokio::test]
async fn no_key_is_trusted_until_a_published_list_has_been_verified() {
    let seller = Seller::start().await;
    let (claims, mut foreign) = (seller.claims(0, &[]), seller.claims(0, &[]));
    foreign["issuer"] = json!("https://other.example");
    for (page, problem) in [
        (Page::Status(500), "HTTP 500"),
        (Page::Text(claims.to_string()), "not a JWS"),
        (Page::Text(seller.good.parts("JWT", &claims).join(".")), "another type"),
        (Signer::new("stranger").list(&claims), "not in the seller's JWKS"),
        (Signer::new("good").list(&claims), "does not verify"),
        (seller.good.list(&foreign), "another origin"),
        (seller.good.list(&seller.claims(-60, &[])), "in the future"),
    ] {
        seller.site.put(REVOCATIONS, page);
        let error = seller.directory.keys_for("good", no_identity).await.unwrap_err().to_string();
        assert!(error.starts_with("the revocation list at") && error.contains(problem), "{error}");
    }
}
