//! What counts, and what frees it.

use adcp_ledger_core::{Adopt, Chore};
use adcp_ledger_sandbox::Outcome;

use super::*;
use crate::support::{api::Api, eventually, write_directly};

#[tokio::test]
async fn a_put_over_a_limit_is_refused_in_full_and_a_repeat_never_counts_twice() {
    let world = limited(Setup::default(), daily(1000)).await;
    let api = Api::start(&world).await;
    let (first, second) = (json!(order("sync-1", 999.9)), json!(order("sync-2", 0.11)));
    let bought = api.put("buyer", "sync-1?wait=30", &first).await.expect(201);
    assert_eq!(bought["commitment"], json!({"amount": 999.9, "currency": "USD"}));

    let problem = api.put("buyer", "sync-2", &second).await.problem(409, "limit_exceeded");
    assert_eq!(problem["exceeded"]["used"], bought["commitment"]);
    let detail = problem["detail"].as_str().unwrap();
    let resets_at = problem["exceeded"]["resets_at"].as_str().unwrap();
    for part in ["daily limit of 1,000.00 USD for tenant acme", "999.90 USD is used", resets_at] {
        assert!(detail.contains(part), "{detail}");
    }
    api.put("buyer", "sync-1", &first).await.expect(200);
    api.put("buyer", "again", &first).await.problem(409, "natural_key_held");
    api.put("buyer", "sync-2?wait=30", &json!(order("sync-2", 0.1))).await.expect(201);

    let limits = api.get("viewer", "/v1/limits").await.expect(200);
    assert_eq!(
        limits["items"][0]["per_day"],
        json!({"limit": 1000, "used": 1000, "left": 0, "resets_at": resets_at})
    );
    assert_eq!(api.get("rival", "/v1/limits").await.expect(200)["items"][0]["per_day"]["used"], 0);
    assert_eq!(world.events("sync-1", "settled").await[0]["data"]["commitment"], bought["commitment"]);
    let warnings = events(&world, "adcp.limit.nearly_reached").await;
    assert_eq!(warnings.iter().map(|it| &it["data"]["used"]).collect::<Vec<_>>(), [&bought["commitment"]]);
    assert_eq!((used(&world).await, world.sandbox.total_purchases()), (usd(1000), 2));
}

#[tokio::test]
async fn doubt_counts_and_only_settlement_without_effect_frees() {
    let world = limited(Setup::default(), daily(1000)).await;
    world.send("manual-1", order("manual-1", 900)).await;
    refused(&world, "sync-1", order("sync-1", 200)).await;
    world.sandbox.finish("manual-1", Outcome::Rejected).unwrap();
    world.reaches("manual-1", State::Rejected).await;
    assert_eq!(used(&world).await, usd(0));

    world.sandbox.hold_replies();
    world.ledger.submit(&world.buyer, "sync-2", order("sync-2", 900), Default::default()).await.unwrap();
    world.reaches("sync-2", State::Dispatching).await;
    refused(&world, "sync-1", order("sync-1", 200)).await;
    world.sandbox.release_replies();
    world.reaches("sync-2", State::Completed).await;
    assert_eq!(used(&world).await, usd(900));
}

#[tokio::test]
async fn what_a_seller_books_beyond_the_request_is_counted_in_full() {
    let world = limited(Setup::default(), daily(1000)).await;
    assert_eq!(complete(&world, "overbook-1", order("overbook-1", 100)).await.commitment, Some(usd(200)));
    let summary = &world.events("overbook-1", "overcommitted").await[0]["data"]["summary"];
    assert_eq!(summary, "The seller confirmed 200.00 USD where 100.00 USD was asked. All of it is counted.");

    world.send("double_book-1", order("double_book-1", 700)).await;
    let twice = world.until("double_book-1", |it| it.disputed).await;
    assert_eq!((twice.commitment, twice.counted), (Some(usd(700)), Some(usd(1400))));
    assert_eq!((used(&world).await, at_the_seller(&world)), (usd(1600), 1600.0));
    assert_eq!(refused(&world, "sync-1", order("sync-1", 1)).await.used, usd(1600));
}

#[tokio::test]
async fn many_changes_between_two_checks_are_each_counted_and_do_not_pile_up() {
    let world = limited(Setup::default().slow_polls().without_worker(), daily(1000)).await;
    let bought = buy(&world, "sync-1", 100).await;
    for amount in 101..=170 {
        complete(&world, &format!("to-{amount}"), change(&bought, total(amount))).await;
    }
    assert_eq!((used(&world).await, at_the_seller(&world)), (usd(170), 170.0));
    let kept = "select coalesce(cardinality(changes), 0) < 32 from @.media_buys";
    eventually("the changes to be folded", async || (world.sql(kept).await == "t").then_some(())).await;
}

#[tokio::test]
async fn a_failure_that_the_seller_contradicts_counts_again() {
    let world = limited(Setup::default().slow_polls(), daily(1000)).await;
    world.send("manual-1", order("manual-1", 600)).await;
    let review =
        serde_json::from_value(json!({"outcome": "failed", "note": "The seller denies it."})).unwrap();
    world.ledger.resolve(&world.operator, "manual-1", review).await.unwrap();
    assert_eq!(used(&world).await, usd(0));
    world.sandbox.finish("manual-1", Outcome::Completed).unwrap();
    world.until("manual-1", |it| it.disputed).await;
    assert_eq!(used(&world).await, usd(600));
}

#[tokio::test]
async fn an_adopted_write_counts_and_is_never_held_back() {
    let world = limited(
        Setup::default(),
        limit(|it| (it.per_day, it.approve_above) = (Some(10.into()), Some(5.into()))),
    )
    .await;
    let mut new = order("sync-1", 700);
    new.request["idempotency_key"] = uuid::Uuid::new_v4().to_string().into();
    new.request["adcp_version"] = "3.2".into();
    let deadline = std::time::Instant::now() + crate::support::PATIENCE;
    write_directly(&world, new.request.to_string().as_bytes(), deadline).await.unwrap();
    new.adopt = Some(Adopt::MediaBuyId(world.sandbox.order("sync-1").unwrap().media_buy_ids.remove(0)));
    complete(&world, "sync-1", new).await;
    assert_eq!(used(&world).await, usd(700));
}

#[tokio::test]
async fn the_report_has_what_was_committed_what_is_open_and_what_was_spent() {
    let world = limited(Setup::default(), daily(10_000)).await;
    let api = Api::start(&world).await;
    let bought = complete(&world, "sync-1", order("sync-1", 0.1)).await.media_buy_id.unwrap();
    complete(&world, "sync-2", order("sync-2", 0.2)).await;
    world.send("manual-1", order("manual-1", 50)).await;
    world.send("reject-1", order("reject-1", 7)).await;
    world.reaches("reject-1", State::Failed).await;
    let path = "/v1/reports/commitments?from=2020-01-01&to=2200-01-01";
    for spent in [0.04, 0.09, 0.07] {
        world.sandbox.set_delivery(&bought, spent, 10).unwrap();
        let expected = json!([{
            "tenant": TENANT, "seller": SELLER, "account": samples::ACCOUNT, "currency": "USD",
            "committed": 50.3, "open": 50, "spent": spent,
        }]);
        eventually("the spend", async || {
            (api.get("viewer", path).await.expect(200)["items"] == expected).then_some(())
        })
        .await;
        world.ledger.admin().prune(Chore::Totals).await.unwrap();
        assert_eq!(api.get("admin", path).await.expect(200)["items"], expected);
    }
    assert_eq!(api.get("rival", path).await.expect(200)["items"], json!([]));
    assert_eq!(
        api.get("viewer", "/v1/reports/commitments?from=2020-01-01&to=2021-01-01").await.expect(200)["items"],
        json!([])
    );
    api.get("viewer", "/v1/reports/commitments?from=2021-01-01&to=2020-01-01").await.problem(422, "invalid");
    api.get("viewer", "/v1/reports/commitments?from=yesterday").await.problem(400, "bad_query");
}

#[tokio::test]
async fn any_period_sums_exactly_its_own_quarters_of_an_hour() {
    let world = Setup::default().without_worker().start().await;
    let start: jiff::Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
    let append = format!(
        "insert into @.new_totals select '{start}'::timestamptz + n * interval '15 minutes', 'acme', 'news', '', '', \
         'USD', n, 0, 0 from generate_series(0, 499) n"
    );
    world.sql(&append).await;
    world.ledger.admin().prune(Chore::Totals).await.unwrap();
    world.sql(&append).await;
    for (from, to) in [(0, 96), (1, 95), (95, 97), (96, 288), (23, 407), (97, 192), (0, 500)] {
        let at = |quarter: i64| Some(start + jiff::SignedDuration::from_mins(15 * quarter));
        let report = world.ledger.money().report(&Tenants::All, at(from), at(to)).await.unwrap();
        assert_eq!(report.items[0].committed, Decimal::from(2 * (from..to).sum::<i64>()), "{from} to {to}");
    }
}

#[tokio::test]
async fn doctor_finds_totals_that_are_not_the_sum_of_the_operations() {
    let world = limited(Setup::default().without_worker(), daily(1000)).await;
    buy(&world, "sync-1", 100).await;
    world.sql("delete from @.new_totals where committed > 0").await;
    let findings = world.ledger.admin().check_invariants().await.unwrap();
    let failure = findings.iter().find(|it| it.health == Health::Failure).unwrap();
    assert!(failure.detail.contains("counts 0 USD (-100 open), and its operations hold 100"), "{failure:?}");
}
