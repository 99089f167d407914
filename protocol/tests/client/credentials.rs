//! Tokens, OAuth and request signatures.

use std::sync::Arc;

use adcp_ledger_protocol::{
    Failure::*,
    Secret,
    client::{AuthHeader, Client, Credential, Endpoint, OAuth, Write},
    signing::SigningKey,
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::mock::*;

fn oauth_client(seller: &Seller) -> Client {
    let token_url = seller.url.join("token").unwrap();
    let oauth =
        json!({"token_url": token_url, "client_id": "buyer:1", "client_secret": "p w", "scope": "a b"});
    let oauth: OAuth = serde_json::from_value(oauth).unwrap();
    Client::new(Endpoint { credential: Credential::OAuth(oauth), ..seller.endpoint() })
}

/// A seller that issues numbered tokens and refuses the first for the tool `refused`.
async fn issuer(refused: &'static str, expires_in: u64) -> Seller {
    Seller::start(move |call| match call.name.as_str() {
        "/token" => {
            Some(respond(200, json!({"access_token": format!("t{}", call.nth), "expires_in": expires_in})))
        }
        name => (name == refused && call.header("authorization") == Some("Bearer t0")).then(|| status(401)),
    })
    .await
}

async fn verifier(version: &str, signing: Value) -> Seller {
    let declared = json!({"adcp": {"supported_versions": [version]}, "request_signing": signing});
    Seller::answering(CAPABILITIES, move |call| call.payload(declared.clone())).await
}

fn signer(seller: &Seller) -> Client {
    let key = SigningKey::from_pem(&SigningKey::generate_pem(), None).unwrap();
    Client::new(Endpoint { signing_key: Some(Arc::new(key)), ..seller.endpoint() })
}

#[tokio::test]
async fn a_rotated_token_starts_afresh_and_a_missing_one_sends_nothing() {
    let (seller, folder) = (Seller::start(|_| None).await, tempfile::tempdir().unwrap());
    let file = folder.path().join("token");
    let credential = Credential::Token(Secret::file(&file));
    let client =
        Client::new(Endpoint { credential, auth_header: AuthHeader::XAdcpAuth, ..seller.endpoint() });
    assert_fails!(client.write(buy()).await, NotSent(why) if why.contains("no credential"));
    std::fs::write(&file, "old\n").unwrap();
    client.prepare().await.unwrap();
    std::fs::write(&file, "new\n").unwrap();
    while client.prepared().is_some() {
        tokio::task::yield_now().await;
    }
    client.write(buy()).await.unwrap();
    let sent = &seller.calls(BUY)[0];
    assert_eq!(
        ["x-adcp-auth", "authorization", "mcp-session-id"].map(|name| sent.header(name)),
        [Some("new"), None, Some("session-1")]
    );
    assert_eq!(seller.calls(CAPABILITIES).len(), 2);
}

#[tokio::test]
async fn concurrent_calls_share_one_grant() {
    let seller = issuer("nothing", 3600).await;
    let client = oauth_client(&seller);
    tokio::try_join!(client.write(buy()), client.read("a", json!({})), client.poll("a", None)).unwrap();
    let [grant] = &seller.calls("/token")[..] else { panic!("one grant should serve all") };
    assert_eq!(grant.raw, "grant_type=client_credentials&scope=a+b");
    assert_eq!(grant.header("authorization").unwrap(), format!("Basic {}", STANDARD.encode("buyer%3A1:p+w")));
}

#[tokio::test]
async fn an_expired_token_is_renewed_before_the_write() {
    let seller = issuer(BUY, 0).await;
    oauth_client(&seller).write(buy()).await.unwrap();
    assert_eq!(seller.calls(BUY).len(), 1);
}

#[tokio::test]
async fn a_refused_token_is_renewed_for_the_next_write_and_not_for_this_one() {
    let seller = issuer(BUY, 3600).await;
    let client = oauth_client(&seller);
    assert_fails!(client.write(buy()).await, Unauthenticated(_));
    assert_eq!(seller.calls(BUY).len(), 1);
    client.write(buy()).await.unwrap();
    assert_eq!(seller.calls(BUY)[1].header("authorization"), Some("Bearer t1"));
}

#[tokio::test]
async fn a_read_renews_a_refused_token_but_does_not_repeat_a_fixed_one() {
    let seller = issuer("get_media_buys", 3600).await;
    oauth_client(&seller).read("get_media_buys", json!({})).await.unwrap();
    assert_eq!(seller.calls("get_media_buys").len(), 2);

    let seller = Seller::answering("get_media_buys", |_| status(401)).await;
    assert_fails!(seller.client().read("get_media_buys", json!({})).await, Unauthenticated(_));
    assert_eq!(seller.calls("get_media_buys").len(), 1);
}

#[tokio::test]
async fn a_refused_grant_names_its_reason() {
    let seller = Seller::answering("/token", |_| respond(400, json!({"error": "invalid_client"}))).await;
    assert_fails!(oauth_client(&seller).write(buy()).await, Unauthenticated(why) if why.contains("invalid_client"));
    assert!(seller.calls("initialize").is_empty());
}

#[tokio::test]
async fn the_advertised_versions_choose_the_signing_profile() {
    for (version, covers, encoding) in [
        ("3.2-rc.7", "required", Some(STANDARD)),
        ("3.1", "either", Some(URL_SAFE_NO_PAD)),
        ("3.1", "forbidden", None),
    ] {
        let signing = json!({"supported": true, "warn_for": [BUY], "covers_content_digest": covers});
        let seller = verifier(version, signing).await;
        signer(&seller).write(buy()).await.unwrap();
        let sent = &seller.calls(BUY)[0];
        let digest =
            encoding.map(|encoding| format!("sha-256=:{}:", encoding.encode(Sha256::digest(&sent.raw))));
        assert_eq!(sent.header("content-digest"), digest.as_deref());
        assert!(sent.header("signature-input").unwrap().contains("adcp/request-signing/v1"));
        assert_eq!(sent.headers.get_all("content-type").iter().count(), 1);
    }
}

#[tokio::test]
async fn only_what_the_seller_asks_for_is_signed() {
    let signing = json!({"supported": true, "supported_for": ["get_task_status"], "protocol_methods_supported_for": ["tools/list"]});
    let seller = verifier("3.2", signing).await;
    let client = signer(&seller);
    client.write(buy()).await.unwrap();
    client.write(Write { legacy_callback: true, ..buy() }).await.unwrap();
    client.poll("a", None).await.unwrap();
    let calls = [BUY, "tools/list", "get_task_status"].map(|name| seller.calls(name)).concat();
    let signed: Vec<_> = calls.iter().map(|call| call.header("signature").is_some()).collect();
    assert_eq!(signed, [false, true, true, true]);
}

#[tokio::test]
async fn a_write_that_must_be_signed_is_never_sent_unsigned() {
    for (required, legacy_callback) in [(BUY, false), ("another_tool", true)] {
        let seller = verifier("3.2", json!({"supported": true, "required_for": [required]})).await;
        let outcome = seller.client().write(Write { legacy_callback, ..buy() }).await;
        assert_fails!(outcome, NotSent(why) if why.contains("no signing key"));
        assert!(seller.calls(BUY).is_empty());
    }
}

#[tokio::test]
async fn a_request_with_any_webhooks_secret_is_signed() {
    let seller = verifier("3.2", json!({"supported": true})).await;
    let arguments =
        br#"{"reporting_webhook":{"authentication":{"credentials":"s"},"url":"https://a.example"}}"#;
    signer(&seller).write(Write { arguments, ..buy() }).await.unwrap();
    assert!(seller.calls(BUY)[0].header("signature").is_some());
}

#[tokio::test]
async fn an_issuer_that_reads_only_the_form_is_asked_that_way_from_then_on() {
    let seller = Seller::answering("/token", |call| {
        match call.raw.contains("client_id=buyer%3A1&client_secret=p+w") {
            true if call.header("authorization").is_none() => {
                respond(200, json!({"access_token": "t", "expires_in": 0}))
            }
            _ => respond(401, json!({"error": "invalid_client"})),
        }
    })
    .await;
    oauth_client(&seller).write(buy()).await.unwrap();
    let by_basic: Vec<_> =
        seller.calls("/token").iter().map(|call| call.header("authorization").is_some()).collect();
    assert_eq!(by_basic[..3], [true, false, false]);
}

#[tokio::test]
async fn a_configured_header_goes_with_every_call_and_is_hidden_when_echoed() {
    let echo = |call: &Call| (status(500).status(), format!("no {}", call.header("x-api-key").unwrap()));
    let seller =
        Seller::answering(BUY, move |call| axum::response::IntoResponse::into_response(echo(call))).await;
    let headers = vec![(Endpoint::header_name("X-Api-Key").unwrap(), "gateway".into())];
    let outcome = Client::new(Endpoint { headers, ..seller.endpoint() }).write(buy()).await;
    assert_fails!(outcome, Broken { detail, .. } if detail == "HTTP 500: no [hidden]");
    assert_eq!(seller.calls("initialize")[0].header("x-api-key"), Some("gateway"));
    assert_eq!(Endpoint::header_name("Content-Length"), None);
}
