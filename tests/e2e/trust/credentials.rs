//! How the ledger proves itself to a seller.

use std::{collections::HashSet, sync::Arc};

use adcp_ledger_core::protocol::{
    Release,
    client::{Credential, OAuth},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::json;

use super::*;
use crate::support::tap::Tap;

#[tokio::test]
async fn an_oauth_token_is_renewed_before_the_seller_would_refuse_it() {
    let (client_id, secret) = ("buyer".to_owned(), "s3cret with/odd+characters");
    let client = sandbox::OAuth { client_id: client_id.clone(), client_secret: secret.into(), expires_in: 8 };
    let world = quiet().sandbox(|options| options.oauth = Some(client)).start().await;
    let token_url = world.sandbox.token_url().parse().unwrap();
    let grant = OAuth {
        token_url,
        client_id,
        client_secret: secret.into(),
        scope: None,
        resource: None,
        audience: None,
    };
    world.reconfigure(|seller| seller.endpoint.credential = Credential::OAuth(grant));

    world.buy(ORDER).await;
    eventually("a second token", async || {
        world.ledger.check(&world.buyer, ORDER).await.unwrap();
        (world.sandbox.totals().tokens_issued >= 2).then_some(())
    })
    .await;
    world.buy("sync-2").await;
    world.ends("sync-2", State::Completed, 1).await;
    let totals = world.sandbox.totals();
    assert!(totals.unauthenticated == 0 && totals.polls > totals.tokens_issued, "{totals:?}");
}

#[tokio::test]
async fn each_attempt_is_signed_afresh_in_the_sellers_profile() {
    for (release, profile) in
        [(Release::V3_1, Profile::Request31 { cover_digest: true }), (Release::V3_2, Profile::Request32)]
    {
        let demand = json!({"supported": true, "required_for": ["create_media_buy"]});
        let setup = quiet().sandbox(|options| {
            options.releases = vec![release];
            options.capabilities.insert("request_signing".into(), demand);
        });
        let world = setup.start().await;
        let tap = Tap::start(world.sandbox.url()).await;
        let url = format!("{}/mcp", tap.url);
        let key = Arc::new(SigningKey::from_pem(&SigningKey::generate_pem(), None).unwrap());
        let configure = |key| {
            world.reconfigure(|seller| {
                (seller.endpoint.url, seller.endpoint.release) = (url.parse().unwrap(), release);
                seller.endpoint.signing_key = key;
            });
        };
        configure(None);
        let mut new = world.order("lost_reply-1");
        new.request = sandbox::samples::create_media_buy("lost_reply-1");
        new.tool = Some("create_media_buy".into());
        assert!(world.send("lost_reply-1", new).await.is(State::Staged), "unsigned, it is not sent");
        assert_eq!(world.sandbox.totals().writes, 0);

        configure(Some(key.clone()));
        world.start_worker();
        world.ends("lost_reply-1", State::Completed, 1).await;
        let (mut nonces, requests) = (HashSet::new(), tap.requests());
        let is_write = |body: &[u8]| String::from_utf8_lossy(body).contains("idempotency_key");
        for write in requests.iter().filter(|request| is_write(&request.body)) {
            let input = write.headers["signature-input"].to_str().unwrap();
            let param =
                |name| input.split(';').find_map(|it| it.strip_prefix(name)).unwrap().trim_matches('"');
            let created = Timestamp::from_second(param("created=").parse().unwrap()).unwrap();
            let nonce = BASE64_URL_SAFE_NO_PAD.decode(param("nonce=")).unwrap().try_into().unwrap();
            // Ed25519 is deterministic, so this is the signature of exactly the bytes that arrived.
            let expected =
                key.sign_with(profile, &"POST".parse().unwrap(), &url, &write.body, created, &nonce);
            assert!(
                expected.unwrap().iter().all(|(name, value)| write.headers[name] == value),
                "{release:?}"
            );
            assert!(nonces.insert(nonce));
        }
        assert_eq!(nonces.len(), world.sandbox.totals().writes);
    }
}
