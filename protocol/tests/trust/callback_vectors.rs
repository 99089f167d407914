//! AdCP's published vectors for receiving callbacks.

use adcp_ledger_protocol::{
    keys::KeySet,
    webhook::{Envelope, EnvelopeError, Refusal, Request, hmac_headers, verify_hmac},
};
use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

use crate::support::{BODY, callback, header_map, instant, list, text, vector, vectors_in, verify};

/// The verdict on a signing vector, in the state that it asks of the verifier.
fn verdict(case: &Value) -> Result<(), Refusal> {
    let (now, state) = (instant(&case["reference_now"]), &case["test_harness_state"]);
    let all = vector("webhook-signing/keys.json");
    let published = list(&all["keys"]).iter().filter(|jwk| list(&case["jwks_ref"]).contains(&jwk["kid"]));
    let published: Vec<_> =
        published.map(|jwk| case["jwks_override"].get(text(&jwk["kid"])).unwrap_or(jwk)).collect();
    let revoked: Option<Vec<String>> = serde_json::from_value(state["revoked_kids"].clone()).unwrap();
    let stale_after = now - state["revocation_list_stale_seconds"].as_i64().unwrap_or(0).seconds();
    let keys = KeySet::from_jwks("", &json!({"keys": published})).unwrap();

    let sent = &case["request"];
    let request = Request {
        method: text(&sent["method"]),
        url: text(&sent["url"]),
        headers: &header_map(&sent["headers"]),
        body: text(&sent["body"]).as_bytes(),
    };
    verify(&request, &keys.with_revocations(revoked.unwrap_or_default(), stale_after), now)
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn genuine_signatures_are_accepted() {
    let cases = vectors_in("webhook-signing/positive");
    assert_eq!(cases.len(), 8);
    for (name, case) in cases {
        assert_eq!(verdict(&case), Ok(()), "{name}");
    }
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn bad_signatures_are_refused_with_the_exact_code() {
    let (mut refused, mut left_to_the_nonce_store) = (0, 0);
    for (name, case) in vectors_in("webhook-signing/negative") {
        let expected = text(&case["expected_outcome"]["error_code"]);
        if [Refusal::Replayed.code(), Refusal::RateAbuse.code()].contains(&expected) {
            assert_eq!(verdict(&case), Ok(()), "{name}");
            left_to_the_nonce_store += 1;
        } else {
            assert_eq!(verdict(&case).map_err(Refusal::code), Err(expected), "{name}");
            refused += 1;
        }
    }
    assert_eq!((refused, left_to_the_nonce_store), (19, 2));
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn hmac_signatures_match_and_a_malformed_body_is_told_from_a_forged_one() {
    let file = vector("webhook-hmac-sha256.json");
    let (secret, mut malformed) = (text(&file["secret"]), Vec::new());
    assert_eq!(list(&file["vectors"]).len(), 15);
    for case in list(&file["vectors"]) {
        let (body, now) = (text(&case["raw_body"]).as_bytes(), instant(&case["timestamp"]));
        let headers = hmac_headers(secret, body, now);
        assert_eq!(headers["x-adcp-signature"], text(&case["expected_signature"]), "{}", case["id"]);
        if verify_hmac(&callback(&headers, body), secret, now).unwrap().json() == Err(Refusal::BodyMalformed)
        {
            malformed.push(text(&case["id"]));
        }
    }
    // The first two are authentic and not JSON at all.
    assert_eq!(malformed, ["empty-body", "null-bytes", "duplicate-keys-conflicting-values"]);
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn bad_hmac_signatures_and_weak_secrets_are_refused() {
    let file = vector("webhook-hmac-sha256.json");
    let (rejections, weak) = (list(&file["rejection_vectors"]), list(&file["secret_rejection_vectors"]));
    assert_eq!((rejections.len(), weak.len()), (10, 4));
    for case in rejections {
        let timestamp = case["timestamp"].to_string().replace('"', "");
        let headers =
            header_map(&json!({"x-adcp-timestamp": timestamp, "x-adcp-signature": case["signature"]}));
        let now = case["current_time"].as_i64().or(case["timestamp"].as_i64()).unwrap_or_default();
        let expected = match text(&case["id"]) {
            "timestamp-too-old" | "timestamp-too-future" => Refusal::WindowInvalid,
            "body-tampered" | "signer-spaced-wire-compact" => Refusal::Invalid,
            _ => Refusal::HeaderMalformed,
        };
        let request = callback(&headers, text(&case["raw_body"]).as_bytes());
        let refusal = verify_hmac(&request, text(&file["secret"]), instant(&now.into())).err();
        assert_eq!(refusal, Some(expected), "{}", case["id"]);
    }
    for case in weak {
        let (secret, now) = (text(&case["secret"]), Timestamp::now());
        let headers = hmac_headers(secret, BODY, now);
        assert_eq!(verify_hmac(&callback(&headers, BODY), secret, now).err(), Some(Refusal::Invalid));
    }
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn envelopes_are_told_from_other_bodies() {
    let file = vector("webhook-receiver-envelope.json");
    let (positive, negative) = (list(&file["positive"]), list(&file["negative"]));
    assert_eq!((positive.len(), negative.len()), (2, 3));
    for payload in positive.iter().map(|case| &case["payload"]) {
        let envelope = Envelope::read(payload.clone()).unwrap();
        assert_eq!(envelope.delivery_key, text(&payload["idempotency_key"]));
        assert_eq!(envelope.operation_id.as_deref(), payload["operation_id"].as_str());
        assert_eq!(envelope.timestamp.unwrap().to_string(), text(&payload["timestamp"]));
    }
    for case in negative {
        let code = Envelope::read(case["payload"].clone()).unwrap_err().code();
        assert_eq!(code, text(&case["expected_error"]), "{}", case["id"]);
    }
}

#[test]
#[ignore = "needs ADCP_TEST_VECTORS"]
fn the_result_is_extracted_from_each_mcp_payload() {
    let file = vector("webhook-payload-extraction.json");
    let (mut extracted, mut without_key) = (0, 0);
    for case in list(&file["vectors"]).iter().filter(|case| case["format"] == "mcp") {
        let mut payload = case["payload"].clone();
        // Some of these lack the delivery key that the envelope vectors require.
        if Envelope::read(payload.clone()) == Err(EnvelopeError::MissingDeliveryKey) {
            payload["idempotency_key"] = json!("delivery-00000001");
            without_key += 1;
        }
        let expected = Some(&case["expected_data"]).filter(|data| !data.is_null());
        assert_eq!(Envelope::read(payload).unwrap().result.as_ref(), expected, "{}", case["id"]);
        extracted += 1;
    }
    assert_eq!((extracted, without_key), (7, 3));
}
