use adcp_ledger_sandbox::{DeliveryDefault, Outcome};

use super::*;

impl Market {
    async fn bought(&self) -> String {
        self.buy("sync-1").await["media_buy_id"].as_str().unwrap().into()
    }

    fn change(&self, id: &str, mut members: Value) -> Value {
        (members["account"], members["media_buy_id"]) = (json!({"account_id": samples::ACCOUNT}), id.into());
        self.staged(members)
    }

    async fn listed(&self, id: &str) -> Value {
        self.read("get_media_buys", json!({"media_buy_ids": [id]})).await["media_buys"][0].clone()
    }
}

#[tokio::test]
async fn budgets_and_new_packages_are_applied() {
    let market = Market::mcp().await;
    let id = market.bought().await;
    let package = json!({"product_id": "video-1", "pricing_option_id": "cpm-usd", "budget": 100});
    for (change, total, packages) in [
        (json!({"packages": [{"package_id": format!("{id}.0"), "budget": 300}]}), 300.0, vec![300.0]),
        (json!({"new_packages": [package]}), 400.0, vec![300.0, 100.0]),
        (json!({"total_budget": {"amount": 800, "currency": "USD"}}), 800.0, vec![600.0, 200.0]),
    ] {
        market.write("update_media_buy", &market.change(&id, change)).await.unwrap();
        let buy = market.seller.buy(&id).unwrap();
        assert_eq!((buy.budget, buy.package_budgets), (total, packages));
        assert_eq!(market.listed(&id).await["total_budget"], total);
    }
    let stray = market.change(&id, json!({"packages": [{"package_id": "other", "budget": 1}]}));
    assert_eq!(market.write("update_media_buy", &stray).await.unwrap_err(), "PACKAGE_NOT_FOUND");
    assert_eq!(market.seller.buys()[0].revision, 4);
}

#[tokio::test]
async fn a_careless_seller_runs_a_resent_change_again_at_a_stale_revision() {
    let options = SellerOptions { replay_changes: false, check_revisions: false, ..quick() };
    let market = Market::open(Transport::Mcp, options).await;
    let id = market.bought().await;
    let [pause, resume] =
        [true, false].map(|paused| market.change(&id, json!({"revision": 1, "paused": paused})));
    for request in [&resume, &pause, &resume] {
        market.write("control_media_buy", request).await.unwrap();
    }
    let buy = market.seller.buy(&id).unwrap();
    assert_eq!((buy.status.as_str(), buy.changes.len()), ("active", 3));
}

#[tokio::test]
async fn an_ignored_change_is_never_made_and_a_deferred_one_when_told() {
    let market = Market::mcp().await;
    let id = market.bought().await;
    for order in ["ignored-1", "deferred-1"] {
        let pause = market.change(&id, json!({"revision": 1, "paused": true, "context": {"sandbox": order}}));
        let result = market.write("control_media_buy", &pause).await.unwrap();
        assert_valid(Release::V3_2, "control_media_buy", &result);
        assert_eq!(result.get("implementation_date").is_some(), order == "deferred-1");
        assert_eq!(market.listed(&id).await["status"], "pending_creatives");
    }
    market.seller.finish("deferred-1", Outcome::Completed).unwrap();
    assert_eq!(market.listed(&id).await["status"], "paused");
}

#[tokio::test]
async fn a_proposal_amends_or_cancels_a_buy_and_buys_nothing() {
    let market = Market::mcp().await;
    let id = market.bought().await;
    for (kind, status) in [("amend", "pending_creatives"), ("cancel", "canceled")] {
        let mut request = samples::request(Release::V3_2.tool("accept_proposal").unwrap());
        request["proposal_id"] = format!("{kind}:{id}").into();
        request["total_budget"] = json!({"amount": 2500, "currency": "USD"});
        assert_valid(
            Release::V3_2,
            "accept_proposal",
            &market.write("accept_proposal", &request).await.unwrap(),
        );
        let listed = market.listed(&id).await;
        assert_eq!(listed["accepted_proposal_id"], request["proposal_id"]);
        assert_eq!((&listed["status"], &listed["total_budget"]), (&json!(status), &json!(2500.0)));
    }
    assert_eq!(market.seller.total_purchases(), 1);
}

#[tokio::test]
async fn an_unconfirmed_buy_is_listed_and_later_confirmed_or_rejected() {
    let market = Market::mcp().await;
    for (order, outcome, status) in [
        ("unconfirmed-1", Outcome::Completed, "pending_start"),
        ("provisional-1", Outcome::Rejected, "rejected"),
    ] {
        let result = market.buy(order).await;
        let id = result["media_buy_id"].as_str().unwrap();
        for told in [&result, &market.listed(id).await] {
            assert_eq!(told.get("confirmed_at"), Some(&Value::Null));
        }
        market.seller.finish(order, outcome).unwrap();
        let buy = market.seller.buy(id).unwrap();
        assert_eq!((buy.status.as_str(), buy.confirmed), (status, outcome == Outcome::Completed));
        assert_eq!(market.seller.purchases(order), 1);
    }
}

#[tokio::test]
async fn a_listing_can_lag_or_be_sparse_and_a_buy_can_be_larger_or_in_euros() {
    let lagging = Market::open(Transport::Mcp, SellerOptions { list_lag_ms: 600_000, ..quick() }).await;
    assert_eq!(lagging.listed(&lagging.bought().await).await, Value::Null);

    let options = SellerOptions { sparse_listing: true, currency: "EUR".into(), ..quick() };
    let market = Market::open(Transport::Mcp, options).await;
    let result = market.buy("overbook-1").await;
    assert_eq!(result["accepted_proposal"]["commercial_terms"]["purchases"][0]["budget"], 2000.0);
    let id = result["media_buy_id"].as_str().unwrap();
    let packages = json!([{"package_id": format!("{id}.0")}]);
    assert_eq!(
        market.listed(id).await,
        json!({"media_buy_id": id, "status": "pending_creatives", "currency": "EUR", "total_budget": 2000.0, "packages": packages})
    );
}

#[tokio::test]
async fn a_delivery_report_is_partial_unless_asked_for_the_whole() {
    for (delivery_default, by_default) in
        [(DeliveryDefault::ActiveBuys, Value::Null), (DeliveryDefault::Last30Days, json!(3000.0))]
    {
        let options = SellerOptions { delivery_default, package_finality: true, ..quick() };
        let market = Market::open(Transport::Mcp, options).await;
        let mut request = market.staged(samples::buy("sync-1"));
        request["start_time"] = "2020-01-01T00:00:00Z".into();
        let result = market.write("buy_products", &request).await.unwrap();
        let id = result["media_buy_id"].as_str().unwrap();
        market.seller.set_delivery(id, 3000.0, 10).unwrap();
        market.seller.age_delivery(id).unwrap();
        market.seller.set_delivery(id, 6000.0, 20).unwrap();
        market.seller.set_status(id, "completed").unwrap();

        let report = async |query| {
            market.read("get_media_buy_delivery", query).await["media_buy_deliveries"][0].clone()
        };
        assert_eq!(report(json!({"media_buy_ids": [id]})).await["totals"]["spend"], by_default);
        let whole = json!({"media_buy_ids": [id], "status_filter": "completed", "start_date": "2020-01-01"});
        let before = report(whole.clone()).await;
        assert_eq!((&before["totals"]["spend"], before.get("is_final")), (&json!(6000.0), None));
        assert_eq!(before["by_package"][0]["is_final"], false);
        market.seller.finalize_delivery(id).unwrap();
        assert_eq!(report(whole).await["by_package"][0]["is_final"], true);
    }
}

#[tokio::test]
async fn an_outage_turns_every_call_away_and_an_impairment_is_announced() {
    let market = Market::mcp().await;
    let id = market.bought().await;
    market.seller.start_outage(503, Some(45)).unwrap();
    let refused = market.send("buy_products", &market.staged(samples::buy("sync-2")), None).await;
    assert!(matches!(refused, Err(Failure::Gateway { retry_after: Some(wait), .. }) if wait.as_secs() == 45));
    market.seller.end_outage();
    assert_eq!(market.seller.total_purchases(), 1);

    market.seller.send(&market.seller.impair(&id).unwrap()).await.unwrap();
    let notice = market.inbox.wait_for(|_| true).await.json;
    assert_eq!(notice["result"]["impairment"], market.listed(&id).await["impairments"][0]);
}
