use adcp_ledger_protocol::{client, net::http_client};
use adcp_ledger_sandbox::{OAuth, PollTool, Proxy};

use super::*;

#[tokio::test]
async fn each_poll_tool_is_found() {
    for poll_tool in PollTool::ALL {
        let market = Market::open(Transport::Mcp, SellerOptions { poll_tool, ..quick() }).await;
        assert_eq!(market.client.poll_tool().await.unwrap(), Some(poll_tool.name()));
    }
}

#[tokio::test]
async fn an_oauth_seller_takes_only_the_tokens_that_it_issued() {
    let oauth = OAuth { client_id: "buyer:1".into(), client_secret: "a+b c&d=".into(), expires_in: 3600 };
    let mut market =
        Market::open(Transport::Mcp, SellerOptions { oauth: Some(oauth.clone()), ..quick() }).await;
    assert!(matches!(market.client.prepare().await, Err(Failure::Unauthenticated(_))));
    let credential = Credential::OAuth(client::OAuth {
        token_url: market.seller.token_url().parse().unwrap(),
        client_id: oauth.client_id,
        client_secret: oauth.client_secret.into(),
        scope: None,
        resource: None,
        audience: None,
    });
    market.client = Client::new(Endpoint { credential, ..market.client.endpoint().clone() });
    market.buy("sync-1").await;
    assert_eq!((market.seller.totals().tokens_issued, market.seller.total_purchases()), (1, 1));
}

#[tokio::test]
async fn a_seller_that_went_down_comes_back_with_its_books() {
    let market = Market::mcp().await;
    let request = market.staged(samples::buy("sync-1"));
    market.seller.hold_replies();
    let (lost, ()) = tokio::join!(market.send("buy_products", &request, None), async {
        until(async || market.seller.total_purchases() == 1).await;
        market.seller.go_down().await;
    });
    assert!(matches!(lost, Err(Failure::Lost { .. })));
    assert!(tokio::net::TcpStream::connect(market.seller.address()).await.is_err());
    market.seller.release_replies();
    market.seller.come_back().await.unwrap();
    assert_eq!(market.write("buy_products", &request).await.unwrap()["replayed"], true);
}

#[tokio::test]
async fn controls_over_http_need_the_token_and_show_in_the_audit() {
    let market = Market::mcp().await;
    let request = market.staged(samples::buy("manual-1"));
    market.write("buy_products", &request).await.unwrap();
    let finish = json!({"do": "finish", "order_ref": "manual-1", "outcome": "completed"});
    for (token, status) in [("wrong".into(), 401), (market.seller.token(), 200), (market.seller.token(), 400)]
    {
        let post = http_client().post(market.seller.url() + "/_control").bearer_auth(token).json(&finish);
        assert_eq!(post.send().await.unwrap().status(), status);
    }
    let audit: Value =
        http_client().get(market.seller.url() + "/_audit").send().await.unwrap().json().await.unwrap();
    assert_eq!(audit[request["idempotency_key"].as_str().unwrap()]["media_buys_created"], 1);
}

#[tokio::test]
async fn options_come_from_json_and_a_mistake_is_named() {
    let options = |text| serde_json::from_str::<SellerOptions>(text);
    assert_eq!(options(r#"{"poll_tool": "tasks/get"}"#).unwrap().poll_tool, PollTool::TasksSlashGet);
    assert!(options(r#"{"dealy_ms": 1}"#).unwrap_err().to_string().contains("dealy_ms"));
    let refusal = Seller::start(options(r#"{"listen": "0.0.0.0:0"}"#).unwrap()).await.err().unwrap();
    assert!(refusal.to_string().contains("token"));
}

#[tokio::test]
async fn a_proxy_drops_one_reply_after_delivering_its_request() {
    let mut market = Market::mcp().await;
    let proxy = Proxy::start(market.seller.address()).await.unwrap();
    let url = format!("http://{}/mcp", proxy.address()).parse().unwrap();
    market.client = Client::new(Endpoint { url, ..market.client.endpoint().clone() });
    let request = market.staged(samples::buy("sync-1"));
    proxy.drop_reply_to("sync-1");
    assert!(matches!(market.send("buy_products", &request, None).await, Err(Failure::Lost { .. })));
    assert_eq!((market.seller.total_purchases(), proxy.dropped_replies()), (1, 1));
    assert_eq!(market.write("buy_products", &request).await.unwrap()["replayed"], true);
}

#[tokio::test]
async fn a_proxy_cuts_stalls_and_delays() {
    const A_WHILE: Duration = Duration::from_millis(50);
    let sink = Sink::counting().await.unwrap();
    let target = sink.url().parse::<url::Url>().unwrap().socket_addrs(|| None).unwrap()[0];
    let proxy = Proxy::start(target).await.unwrap();
    let post = || http_client().post(format!("http://{}/", proxy.address())).send();
    proxy.cut().await;
    assert!(post().await.is_err());
    proxy.resume().await.unwrap();

    proxy.stall();
    let mut stalled = Box::pin(post());
    assert!(tokio::time::timeout(A_WHILE, &mut stalled).await.is_err());
    assert_eq!(sink.count(), 0);
    proxy.resume().await.unwrap();
    assert_eq!(stalled.await.unwrap().status(), 200);

    proxy.set_latency(A_WHILE);
    let started = Instant::now();
    post().await.unwrap();
    assert!(started.elapsed() >= 2 * A_WHILE);
    assert_eq!((sink.count(), sink.events().len()), (2, 0));
}
