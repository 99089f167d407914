use adcp_ledger_sandbox::Replay;

use super::*;

#[tokio::test]
async fn every_sample_is_valid_and_gets_a_valid_result_in_every_release() {
    for release in Release::ALL {
        let market = Market::open(Transport::Mcp, SellerOptions { releases: vec![release], ..quick() }).await;
        for tool in release.tools() {
            let request = samples::request(tool);
            assert_eq!(tool.check_request(&request), Ok(()), "{tool:?}: {request}");
            let result = market.write(tool.name(), &request).await.unwrap();
            assert_valid(release, tool.name(), &result);
            let open = ["submitted", "failed"].iter().any(|status| result["status"] == *status);
            assert!(!open && result.get("errors").is_none(), "{tool:?}: {result}");
        }
        assert_eq!(market.seller.audit().len(), release.tools().count());
    }
}

#[test]
fn the_large_sample_has_the_size_of_a_real_order() {
    let request = samples::large_buy("sync-0123456789");
    let result = samples::commitment(&request, "mb_01234567_100000");
    assert_valid(Release::V3_2, "buy_products", &result);
    let sizes = [&request, &result].map(|value| value.to_string().len());
    assert!((950..1150).contains(&sizes[0]) && (2650..2950).contains(&sizes[1]), "{sizes:?}");
}

#[tokio::test]
async fn a_resend_is_replayed_and_another_request_under_its_key_conflicts() {
    let market = Market::mcp().await;
    let mut request = market.staged(samples::buy("sync-1"));
    request["push_notification_config"]["authentication"] =
        json!({"schemes": ["Bearer"], "credentials": SECRET});
    let mut first = market.write("buy_products", &request).await.unwrap();

    request["context"] = json!({"is": "not hashed"});
    request["push_notification_config"]["authentication"]["credentials"] = SECRET.repeat(2).into();
    (first["replayed"], first["context"]) = (true.into(), request["context"].clone());
    assert_eq!(market.write("buy_products", &request).await, Ok(first));

    request["push_notification_config"]["operation_id"] = "op-2".into();
    assert_eq!(market.write("buy_products", &request).await.unwrap_err(), "IDEMPOTENCY_CONFLICT");
    assert_eq!(market.seller.purchases("sync-1"), 1);

    market.seller.forget_keys();
    market.write("buy_products", &request).await.unwrap();
    let audit = market.seller.order("sync-1").unwrap();
    assert_eq!((audit.calls, audit.bodies.len(), audit.media_buys_created), (4, 3, 2));
}

#[tokio::test]
async fn a_resend_buys_again_after_an_error_past_the_window_or_without_replay() {
    for (order, options) in [
        ("garble-1", quick()),
        ("sync-1", SellerOptions { replay_ttl_seconds: 0, ..quick() }),
        ("sync-1", SellerOptions { replay: Replay::Unsupported, ..quick() }),
    ] {
        let market = Market::open(Transport::Mcp, options).await;
        let request = market.staged(samples::buy(order));
        for _ in 0..2 {
            market.send("buy_products", &request, None).await.unwrap();
        }
        assert_eq!(market.seller.purchases(order), 2);
    }
}

#[tokio::test]
async fn a_resend_during_a_slow_reply_is_in_flight() {
    let market = Market::open(Transport::Mcp, SellerOptions { delay_ms: 600_000, ..quick() }).await;
    let request = market.staged(samples::buy("slow-1"));
    tokio::select! {
        _ = market.write("buy_products", &request) => panic!("the reply was not slow"),
        () = until(async || market.seller.purchases("slow-1") == 1) => {}
    }
    assert_eq!(market.write("buy_products", &request).await.unwrap_err(), "IDEMPOTENCY_IN_FLIGHT");
}

#[tokio::test]
async fn an_invalid_request_or_a_remote_callback_buys_nothing() {
    let market = Market::mcp().await;
    assert_eq!(market.write("buy_products", &samples::buy("sync-1")).await.unwrap_err(), "VALIDATION_ERROR");
    let mut request = market.staged(samples::buy("sync-1"));
    request["push_notification_config"]["url"] = "https://buyer.invalid/hook".into();
    assert_eq!(market.write("buy_products", &request).await.unwrap_err(), "INVALID_REQUEST");
    assert_eq!(market.seller.total_purchases(), 0);
}

#[tokio::test]
async fn readback_pages_through_one_account_and_filters_by_status() {
    let market = Market::open(Transport::Mcp, SellerOptions { page_size: 10, ..quick() }).await;
    market.seller.add_buys(samples::ACCOUNT, 24);
    market.seller.add_buys("another", 7);
    let mut request = market.staged(samples::buy("sync-1"));
    request["context"] = json!({"marker": 1});
    let bought = market.write("buy_products", &request).await.unwrap();

    let mut query = json!({"account": request["account"]});
    assert_eq!(market.read("get_media_buys", query.clone()).await["media_buys"], json!([]));
    query["status_filter"] = json!(["pending_creatives"]);
    let mut buys = Vec::new();
    loop {
        let page = market.read("get_media_buys", query.clone()).await;
        buys.extend(page["media_buys"].as_array().unwrap().clone());
        let Some(cursor) = page["pagination"].get("cursor") else { break };
        query["pagination"] = json!({"cursor": cursor});
    }
    assert_eq!((buys.len(), market.seller.totals().readback_pages), (25, 4));
    assert_eq!(
        (&buys[24]["context"], &buys[24]["accepted_proposal"]),
        (&request["context"], &bought["accepted_proposal"])
    );
}

#[tokio::test]
async fn a_buy_keeps_its_changes_history_and_delivery() {
    let market = Market::mcp().await;
    let id = market.buy("sync-1").await["media_buy_id"].take();
    let pause =
        json!({"account": {"account_id": "acct-1"}, "media_buy_id": id, "revision": 1, "paused": true});
    let paused = market.write("control_media_buy", &market.staged(pause.clone())).await.unwrap();
    assert_valid(Release::V3_2, "control_media_buy", &paused);
    assert_eq!(market.write("update_media_buy", &market.staged(pause)).await.unwrap_err(), "CONFLICT");

    market.seller.set_status(id.as_str().unwrap(), "completed").unwrap();
    market.seller.set_delivery(id.as_str().unwrap(), 12.5, 1000).unwrap();
    let query = json!({"media_buy_ids": [id], "include_history": 2});
    let buy = market.read("get_media_buys", query.clone()).await["media_buys"][0].take();
    assert_eq!((&buy["revision"], &buy["history"][1]["action"]), (&json!(3), &json!("paused")));
    let delivery = market.read("get_media_buy_delivery", query).await["media_buy_deliveries"][0].take();
    assert_eq!((&delivery["totals"]["spend"], &delivery["is_final"]), (&json!(12.5), &json!(true)));
}

#[tokio::test]
async fn a_creative_is_created_then_unchanged_then_updated() {
    let market = Market::mcp().await;
    let mut request = samples::request(Release::V3_2.tool("sync_creatives").unwrap());
    for (name, action) in [("a", "created"), ("a", "unchanged"), ("b", "updated")] {
        request["creatives"][0]["name"] = name.into();
        let result = market.write("sync_creatives", &market.staged(request.clone())).await.unwrap();
        assert_eq!(result["creatives"][0]["action"], action);
    }
}
