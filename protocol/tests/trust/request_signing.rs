//! Our signed requests, against AdCP's published vectors and the official SDK's verifier.

use std::{collections::BTreeMap, process::Command};

use adcp_ledger_protocol::signing::{Profile, SigningKey, canonical_url};
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED, ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair, UnparsedPublicKey,
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use crate::support::{
    ed25519_key, header_map, instant, key_from_der, list, p256_key, text, vector, vectors_in,
};

fn decode(value: &Value) -> Vec<u8> {
    URL_SAFE_NO_PAD.decode(text(value)).unwrap()
}

fn p256_point(jwk: &Value) -> Vec<u8> {
    [vec![4], decode(&jwk["x"]), decode(&jwk["y"])].concat()
}

fn private_key(jwk: &Value) -> SigningKey {
    let secret = decode(&jwk["_private_d_for_test_only"]);
    let der = if jwk["kty"] == "OKP" {
        Ed25519KeyPair::from_seed_unchecked(&secret).unwrap().to_pkcs8v1()
    } else {
        let algorithm = &ECDSA_P256_SHA256_FIXED_SIGNING;
        EcdsaKeyPair::from_private_key_and_public_key(algorithm, &secret, &p256_point(jwk))
            .unwrap()
            .to_pkcs8v1()
    };
    key_from_der(der.unwrap().as_ref(), text(&jwk["kid"]))
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn urls_take_their_canonical_form_or_are_refused() {
    let file = vector("request-signing/canonicalization.json");
    let mut refused = 0;
    for case in list(&file["cases"]) {
        let ours = canonical_url(text(&case["input_url"])).ok();
        let ours = ours.as_ref().map(|url| (url.target_uri.as_str(), url.authority.as_str()));
        let expected = case["expected_target_uri"].as_str().zip(case["expected_authority"].as_str());
        assert_eq!(ours, expected, "{}", case["name"]);
        refused += usize::from(case["reject"] == true);
    }
    assert_eq!((list(&file["cases"]).len(), refused), (37, 8));
}

/// Ed25519 is deterministic, so equal signatures prove equal bases. An ECDSA signature of ours must verify
/// over the expected base.
#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn the_signer_reproduces_each_published_request() {
    let keys = vector("request-signing/keys.json");
    let cases = ["request-signing/positive", "request-signing/profile-3.2/positive"].map(vectors_in);
    assert_eq!(cases.each_ref().map(Vec::len), [12, 1]);
    for (name, case) in cases.concat() {
        let (request, theirs) = (&case["request"], header_map(&case["request"]["headers"]));
        let first_member = |header| theirs[header].to_str().unwrap().split(", ").next().unwrap();
        let jwk = list(&keys["keys"]).iter().find(|jwk| jwk["kid"] == case["jwks_ref"][0]).unwrap();
        let nonce = first_member("signature-input").split("nonce=\"").nth(1).unwrap().split('"').next();
        let profile = match text(&case["signing_profile_version"]) {
            "3.2" => Profile::Request32,
            _ => Profile::Request31 { cover_digest: theirs.contains_key("content-digest") },
        };
        let key = private_key(jwk);
        assert!(
            jwk.as_object().unwrap().iter().all(|(k, v)| k.starts_with('_') || key.public_jwk()[k] == *v)
        );
        let ours = key
            .sign_with(
                profile,
                &text(&request["method"]).parse().unwrap(),
                text(&request["url"]),
                text(&request["body"]).as_bytes(),
                instant(&case["reference_now"]),
                &decode(&json!(nonce)).try_into().unwrap(),
            )
            .unwrap();

        assert_eq!(ours["signature-input"], first_member("signature-input"), "{name}");
        assert_eq!(ours.get("content-digest"), theirs.get("content-digest"), "{name}");
        if jwk["kty"] == "OKP" {
            assert_eq!(ours["signature"], first_member("signature"), "{name}");
        } else {
            let signature = decode(&json!(ours["signature"].to_str().unwrap().split(':').nth(1)));
            let public = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, p256_point(jwk));
            assert!(
                public.verify(text(&case["expected_signature_base"]).as_bytes(), &signature).is_ok(),
                "{name}"
            );
        }
    }
}

#[test]
#[ignore = "needs ADCP_TEST_PYTHON"]
fn the_official_sdk_accepts_our_requests_in_each_profile() {
    let (url, body) = ("https://Seller.example:443/a/../mcp?x=1", r#"{"name":"café"}"#);
    let (mut requests, mut expected) = (Vec::new(), Vec::new());
    for key in [ed25519_key("ed"), p256_key("ec")] {
        for (profile, version, digest) in [
            (Profile::Request31 { cover_digest: false }, "3.1", "forbidden"),
            (Profile::Request31 { cover_digest: true }, "3.1", "required"),
            (Profile::Request32, "3.2", "required"),
        ] {
            let headers = key.sign(profile, url, body.as_bytes()).unwrap();
            let headers: BTreeMap<_, _> =
                headers.iter().map(|(k, v)| (k.as_str(), v.to_str().unwrap())).collect();
            for (url, verdict) in [(url, "accepted"), ("https://other.example/", "request_signature_invalid")]
            {
                requests.push(json!({
                    "url": url, "headers": headers, "body": body,
                    "jwk": key.public_jwk(), "version": version, "digest": digest,
                }));
                expected.push(verdict);
            }
        }
    }
    let output = Command::new(std::env::var_os("ADCP_TEST_PYTHON").expect("ADCP_TEST_PYTHON is not set"))
        .args(["-c", include_str!("sdk_verifier.py"), &json!(requests).to_string()])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8(output.stdout).unwrap().lines().collect::<Vec<_>>(), expected);
}
