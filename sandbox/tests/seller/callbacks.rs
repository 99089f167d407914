use adcp_ledger_protocol::{
    keys::KeyDirectory,
    webhook::{Envelope, Refusal, Request, Signed, verify_bearer, verify_hmac},
};
use adcp_ledger_sandbox::Received;
use jiff::Timestamp;

use super::*;

fn arrived<'a>(url: &'a str, received: &'a Received) -> Request<'a> {
    Request { method: "POST", url, headers: &received.headers, body: &received.body }
}

/// Verifies the newest callback with keys discovered afresh from the seller's capabilities.
async fn verify(market: &Market) -> Result<Value, Refusal> {
    let capabilities = market.client.prepare().await.unwrap();
    let directory = KeyDirectory::new(market.client.endpoint().url.clone(), None);
    let keys = directory.refresh(|| async { Ok(capabilities) }).await.unwrap();
    let (url, received) = (market.inbox.url(), market.inbox.events().pop().unwrap());
    Signed::parse(&arrived(&url, &received), Timestamp::now())?.verify(&keys)?.json()
}

#[tokio::test]
async fn a_callback_verifies_under_discovered_keys_until_its_key_is_revoked() {
    for transport in [Transport::Mcp, Transport::A2a] {
        let market = Market::open(transport, quick()).await;
        market.buy("async-1").await;
        market.inbox.wait_for_count(1).await;
        let body = verify(&market).await.unwrap();
        assert_valid(Release::V3_2, "buy_products", &body["result"]);
        assert!(Envelope::read(body).unwrap().status.is_terminal());

        market.seller.revoke_key(&market.seller.key_id());
        market.seller.rotate_key();
        assert_eq!(verify(&market).await.unwrap_err().code(), "webhook_signature_key_revoked");

        let mut callback = market.seller.callback("async-1").unwrap();
        callback.body["task_id"] = "edited".into();
        assert_eq!(market.seller.send(&callback).await.unwrap(), 200);
        assert_eq!(verify(&market).await.unwrap()["task_id"], "edited");

        market.buy("bad_signature-1").await;
        market.inbox.wait_for_count(3).await;
        assert_eq!(verify(&market).await.unwrap_err().code(), "webhook_signature_digest_mismatch");
    }
}

#[tokio::test]
async fn a_callback_is_retried_until_the_answer_is_final() {
    let market = Market::mcp().await;
    let mut tries = 0;
    market.inbox.refuse(503, move |_| {
        tries += 1;
        tries < 3
    });
    market.buy("early_callback-1").await;
    market.inbox.refuse(409, |_| true);
    market.buy("early_callback-2").await;
    let statuses = |order| {
        let attempts = market.seller.order(order).unwrap().webhooks;
        attempts.iter().map(|attempt| attempt.status.unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(
        (statuses("early_callback-1"), statuses("early_callback-2")),
        (vec![503, 503, 200], vec![409])
    );
    assert_eq!(market.inbox.refused()[0].body, market.inbox.events()[0].body);
}

#[tokio::test]
async fn a_seller_that_cannot_sign_calls_back_with_shared_secrets_and_polls_as_get_task() {
    for scheme in ["HMAC-SHA256", "Bearer"] {
        let market = Market::open(
            Transport::Mcp,
            SellerOptions {
                releases: vec![Release::V3_1],
                poll_tool: adcp_ledger_sandbox::PollTool::GetTask,
                signed_callbacks: false,
                ..SellerOptions::default()
            },
        )
        .await;
        let mut request = market.staged(samples::create_media_buy("async-1"));
        request["push_notification_config"]["authentication"] =
            json!({"schemes": [scheme], "credentials": SECRET});
        let submitted = market.write("create_media_buy", &request).await.unwrap();
        let (url, received) = (market.inbox.url(), market.inbox.wait_for(|_| true).await);
        let verified = match scheme {
            "Bearer" => verify_bearer(&arrived(&url, &received), SECRET),
            _ => verify_hmac(&arrived(&url, &received), SECRET, Timestamp::now()),
        };
        let result = verified.unwrap().json().unwrap()["result"].take();
        assert_valid(Release::V3_1, "create_media_buy", &result);
        assert_eq!(market.poll(&submitted).await["result"], result);
    }
}
