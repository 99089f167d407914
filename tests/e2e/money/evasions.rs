//! The ways in which an agent might commit more than it may.

use adcp_ledger_core::protocol::Release;

use super::*;

fn new_package(budget: u32) -> Value {
    json!({"new_packages": order("any", budget).request["purchases"]})
}

fn packages(buy: &str, budgets: &[u32]) -> Value {
    let package = |(index, budget)| json!({"package_id": format!("{buy}.{index}"), "budget": budget});
    json!({"packages": budgets.iter().enumerate().map(package).collect::<Vec<_>>()})
}

#[tokio::test]
async fn increases_and_new_packages_count_and_decreases_and_cancellations_give_nothing_back() {
    let world = limited(Setup::default(), daily(1000)).await;
    let buy = buy(&world, "sync-1", 400).await;
    let changes = [(packages(&buy, &[500]), 100), (new_package(200), 200), (total(900), 200), (total(10), 0)];
    for (index, (members, adds)) in changes.into_iter().enumerate() {
        let changed = complete(&world, &format!("change-{index}"), change(&buy, members)).await;
        assert_eq!(changed.commitment, Some(usd(adds)), "change {index}");
    }
    for members in [total(111), new_package(101), packages(&buy, &[900])] {
        assert_eq!(refused(&world, "more", change(&buy, members)).await.used, usd(900));
    }
    assert_eq!(refused(&world, "more", change(samples::MEDIA_BUY_ID, total(101))).await.asked, usd(101));

    world.directory.set_limits(vec![(Tenants::All, daily(0))]);
    complete(&world, "cancel", change(&buy, json!({"canceled": true}))).await;
    assert_eq!(used(&world).await, usd(900));
}

#[tokio::test]
async fn a_low_total_does_not_hide_the_budgets_beside_it() {
    let world = limited(Setup::default(), daily(1000)).await;
    let mut large = order("sync-1", 5000);
    large.request["total_budget"] = total(1)["total_budget"].take();
    assert_eq!(refused(&world, "sync-1", large).await.asked, usd(5000));
}

#[tokio::test]
async fn a_change_counts_under_its_buys_account_whichever_it_names() {
    let of_account =
        limit(|it| (it.per_day, it.account) = (Some(1000.into()), Some(samples::ACCOUNT.into())));
    let world = limited(Setup::default(), of_account).await;
    let mut raise = change(&buy(&world, "sync-1", 400).await, total(1100));
    raise.request["account"] = json!({"account_id": "another"});
    assert_eq!(refused(&world, "raise", raise).await.asked, usd(700));
}

#[tokio::test]
async fn a_change_is_put_to_the_limits_again_when_its_turn_comes() {
    let world = limited(Setup::default(), daily(1000)).await;
    let mut two = order("sync-1", 500);
    two.request["purchases"] = json!([two.request["purchases"][0], two.request["purchases"][0]]);
    let buy = complete(&world, "sync-1", two).await.media_buy_id.unwrap();

    let mut restore = change(&buy, packages(&buy, &[500]));
    restore.hold = true;
    assert_eq!(
        world.ledger.stage(&world.buyer, "restore", restore).await.unwrap().operation.commitment,
        Some(usd(0))
    );
    assert_eq!(
        complete(&world, "move", change(&buy, packages(&buy, &[1, 999]))).await.commitment,
        Some(usd(0))
    );
    world.ledger.dispatch(&world.buyer, "restore", None).await.unwrap();
    assert_eq!(world.reaches("restore", State::Canceled).await.error.unwrap().code(), "BUDGET_EXCEEDED");
    assert_eq!((used(&world).await, at_the_seller(&world)), (usd(1000), 1000.0));
}

#[tokio::test]
async fn two_increases_in_one_line_end_up_counted_once() {
    let world = limited(Setup::default(), daily(1000)).await;
    let buy = buy(&world, "sync-1", 100).await;
    world.sandbox.hold_replies();
    for (id, amount) in [("first", 300), ("second", 600)] {
        world.ledger.stage(&world.buyer, id, change(&buy, total(amount))).await.unwrap();
    }
    assert_eq!(used(&world).await, usd(100 + 200 + 500));
    world.sandbox.release_replies();
    assert_eq!(world.reaches("second", State::Completed).await.commitment, Some(usd(300)));
    assert_eq!((used(&world).await, at_the_seller(&world)), (usd(600), 600.0));
}

#[tokio::test]
async fn small_increases_do_not_take_a_buy_past_the_approval_threshold() {
    let world = limited(Setup::default(), approving_above(500)).await;
    let buy = buy(&world, "sync-1", 300).await;
    awaits_approval(&world, "increase", change(&buy, total(501))).await;

    world.sandbox.hold_replies();
    for id in ["first", "second"] {
        let staged = world.ledger.stage(&world.buyer, id, change(&buy, new_package(150))).await.unwrap();
        assert_ne!(staged.operation.reason_code, Some(Reason::AwaitingApproval));
    }
    world.sandbox.release_replies();
    world.until("second", |it| it.reason_code == Some(Reason::AwaitingApproval)).await;
    assert_eq!(at_the_seller(&world), 450.0);
    world.ledger.approve(&world.operator, "second", None).await.unwrap();
    world.reaches("second", State::Completed).await;
    assert_eq!(at_the_seller(&world), 600.0);
}

#[tokio::test]
async fn an_answer_to_a_pause_that_raises_the_budget_is_checked_again() {
    let limit = limit(|it| (it.per_day, it.approve_above) = (Some(1000.into()), Some(500.into())));
    let world = limited(Setup::default().a2a(), limit).await;
    world.send("pause-1", order("pause-1", 100)).await;
    world.reaches("pause-1", State::InputRequired).await;
    let token = world.ledger.pause(&world.operator, "pause-1", None).await.unwrap().token;
    let answer = async |who, budget: Value| {
        let input = json!({"purchases": order("pause-1", budget).request["purchases"]});
        world.ledger.resume(who, "pause-1", &token, input).await
    };
    assert!(matches!(answer(&world.operator, json!(1001)).await, Err(Error::LimitExceeded(_))));
    assert!(matches!(answer(&world.buyer, json!(501)).await, Err(Error::Forbidden(_))));
    let mut unpriced = json!({"purchases": order("pause-1", 0).request["purchases"]});
    unpriced["purchases"][0].as_object_mut().unwrap().remove("budget");
    let unpriced = world.ledger.resume(&world.buyer, "pause-1", &token, unpriced).await;
    assert!(matches!(unpriced, Err(Error::Forbidden(_))), "{unpriced:?}");
    assert_eq!(used(&world).await, usd(100));

    assert_eq!(answer(&world.operator, json!(990)).await.unwrap().counted, Some(usd(990)));
    world.reaches("pause-1", State::Completed).await;
    assert_eq!(usd(at_the_seller(&world) as u32), used(&world).await);
    let history = world.ledger.queries().history(&world.buyer, "pause-1").await.unwrap();
    let answered = history.iter().find(|item| item.actor.as_deref() == Some("operator")).unwrap();
    assert!(answered.detail.as_ref().unwrap().contains("990"), "{answered:?}");
}

#[tokio::test]
async fn a_negative_huge_missing_or_foreign_amount_evades_nothing() {
    let world = limited(Setup::default(), daily(1000)).await;
    let negative = world.ledger.stage(&world.buyer, "negative", order("negative", -5000)).await;
    assert!(matches!(negative, Err(Error::Invalid(_))));
    for huge in [json!(9e15), json!(1e300), json!(f64::MAX)] {
        let outcome = world.ledger.stage(&world.buyer, "huge", order("huge", huge)).await;
        assert!(matches!(outcome, Err(Error::LimitExceeded(_) | Error::Invalid(_))), "{outcome:?}");
    }
    let mut hidden = NewOperation::new(SELLER, "hidden", samples::create_media_buy("hidden"));
    hidden.tool = Some("create_media_buy".into());
    (hidden.request["total_budget"], hidden.request["packages"][0]["budget"]) =
        (total(1)["total_budget"].take(), 5000.into());
    assert_eq!(refused(&world, "hidden", hidden).await.asked, usd(5000));

    let mut missing = order("missing", 0);
    missing.request["purchases"][0].as_object_mut().unwrap().remove("budget");
    assert_eq!(awaits_approval(&world, "missing", missing).await.commitment, None);
    let mut foreign = order("foreign", 5);
    foreign.request["total_budget"] = json!({"amount": 5, "currency": "KWD"});
    awaits_approval(&world, "foreign", foreign).await;
    for tool in ["accept_proposal", "acquire_rights", "activate_signal"] {
        let mut unpriced =
            NewOperation::new(SELLER, tool, samples::request(Release::V3_2.tool(tool).unwrap()));
        unpriced.tool = Some(tool.into());
        awaits_approval(&world, tool, unpriced).await;
    }
    assert_eq!((used(&world).await, world.sandbox.totals().writes), (usd(0), 0));
}

#[tokio::test]
async fn a_new_proposal_cannot_pass_as_an_amendment_that_adds_nothing() {
    let world = limited(Setup::default(), daily(1000)).await;
    let buy = buy(&world, "sync-1", 400).await;
    let accept = |proposal: &str, amount: u32| {
        let mut request = samples::request(Release::V3_2.tool("accept_proposal").unwrap());
        (request["proposal_id"], request["total_budget"]) =
            (proposal.into(), total(amount)["total_budget"].take());
        let mut new = NewOperation::new(SELLER, "amendment", request);
        (new.tool, new.media_buy_id) = (Some("accept_proposal".into()), Some(buy.clone()));
        new
    };
    assert_eq!(
        complete(&world, "true", accept(&format!("amend:{buy}"), 450)).await.commitment,
        Some(usd(50))
    );
    world.send("false", accept("something-new", 450)).await;
    assert_eq!(used(&world).await, usd(900), "{}", world.story("false").await);
    refused(&world, "again", accept("something-else", 450)).await;
}
