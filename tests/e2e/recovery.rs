//! Waiting, doubt, review and what people can do about them.

use std::time::Duration;

use adcp_ledger_core::{Error, NewOperation, Outcome, Reason, Review, Seller, Source, State, Tenants};
use adcp_ledger_sandbox::{self as sandbox, Replay, SellerOptions, samples};
use futures_util::future::join_all;
use jiff::Timestamp;
use serde_json::json;

use crate::support::{
    Setup, World, until,
    world::{principals, result},
};

fn without_readback() -> Setup {
    Setup::default().sandbox(|seller| seller.disabled_tools = vec!["get_media_buys".into()])
}

#[tokio::test]
async fn a_rate_limit_is_no_failure_and_holds_back_the_account_on_every_replica() {
    let world = World::start().await;
    let limited = world.buy("rate_limit-1").await;
    assert_eq!((limited.is(State::Staged), limited.reason_code), (true, Some(Reason::SellerBusy)));
    world.sql("update @.backoffs set until = now() + interval '3 seconds'").await;
    let until: Timestamp = world.sql("select to_json(until) #>> '{}' from @.backoffs").await.parse().unwrap();

    let replica = world.fresh();
    replica.submit(&world.buyer, "sync-1", world.order("sync-1"), Duration::ZERO).await.unwrap();
    for order in ["rate_limit-1", "sync-1"] {
        assert!(world.ends(order, State::Completed, 1).await.settled_at.unwrap() >= until);
    }
}

#[tokio::test]
async fn an_unreachable_seller_leaves_it_staged_until_it_is_back() {
    let world = World::start().await;
    world.sandbox.go_down().await;
    let waiting = world.buy("sync-1").await;
    assert_eq!((waiting.is(State::Staged), waiting.reason_code), (true, Some(Reason::SellerUnreachable)));
    world.sandbox.come_back().await.unwrap();
    world.ends("sync-1", State::Completed, 1).await;
}

#[tokio::test]
async fn a_refused_credential_goes_to_review_and_recovers_when_it_is_renewed() {
    let world = Setup::default().quick_review().start().await;
    world.sandbox.set_token("the-new-token");
    world.buy("sync-1").await;
    assert_eq!(
        world.reaches("sync-1", State::NeedsReview).await.reason_code,
        Some(Reason::CredentialRefused)
    );
    world.reconfigure(|seller| *seller = seller.clone().with_token("the-new-token"));
    world.ends("sync-1", State::Completed, 1).await;
    assert_eq!(world.events("sync-1", "needs_review").await.len(), 1);
}

#[tokio::test]
async fn nothing_is_sent_after_send_before_and_what_never_ran_is_canceled() {
    let world = World::start().await;
    world.sandbox.go_down().await;
    let mut new = world.order("sync-1");
    new.send_before = Some(Timestamp::now() + Duration::from_millis(500));
    world.send("sync-1", new).await;
    assert_eq!(world.ends("sync-1", State::Canceled, 0).await.source, Some(Source::Ledger));

    world.sandbox.come_back().await.unwrap();
    let mut late = world.order("sync-2");
    late.send_before = Some(Timestamp::now() - Duration::from_secs(1));
    assert!(world.send("sync-2", late).await.is(State::Canceled));
    assert_eq!(world.sandbox.totals().writes, 0);
}

#[tokio::test]
async fn a_permit_does_not_outlast_send_before() {
    let world = Setup::default()
        .options(|options| options.lease = Duration::from_secs(600))
        .without_worker()
        .start()
        .await;
    let mut new = world.order("sync-1");
    new.send_before = Some(Timestamp::now() + Duration::from_secs(3));
    let replay = adcp_ledger_core::protocol::Replay::Unsupported;
    let (_, permit) = world.ledger.stage_and_begin(&world.buyer, "sync-1", new, replay).await.unwrap();
    tokio::time::sleep(Duration::from_millis(3100)).await;
    permit.unwrap().send_with(async |_, _| panic!("sent after send_before")).await.unwrap();
    assert!(world.ledger.dispatch(&world.buyer, "sync-1", None).await.unwrap().is(State::Canceled));
}

#[tokio::test]
async fn only_what_provably_never_ran_can_be_canceled() {
    let world = Setup::default().without_worker().start().await;
    world.ledger.stage(&world.buyer, "sync-1", world.order("sync-1")).await.unwrap();
    world.ledger.cancel(&world.buyer, "sync-1").await.unwrap();
    world.ledger.dispatch(&world.buyer, "sync-1", None).await.unwrap();
    world.ends("sync-1", State::Canceled, 0).await;
    for order in ["lost_reply-1", "manual-1"] {
        world.buy(order).await;
        assert!(matches!(world.ledger.cancel(&world.buyer, order).await, Err(Error::Conflict { .. })));
    }
}

#[tokio::test]
async fn a_seller_that_does_not_replay_is_sent_to_once() {
    let world =
        Setup::default().sandbox(|seller| seller.replay = Replay::Unsupported).quick_review().start().await;
    world.buy("lost_reply-1").await;
    assert_eq!(world.ends("lost_reply-1", State::Completed, 1).await.source, Some(Source::Readback));
    world.buy("drop-1").await;
    world.reaches("drop-1", State::NeedsReview).await;
    assert_eq!(world.sandbox.totals().writes, 2);
}

#[tokio::test]
async fn a_seller_that_declares_nothing_is_not_written_to_until_configured() {
    let world = Setup::default().sandbox(|seller| seller.replay = Replay::Undeclared).start().await;
    assert_eq!(world.buy("sync-1").await.reason_code, Some(Reason::ReplayUndeclared));
    assert_eq!(world.sandbox.totals().writes, 0);
    world.reconfigure(|seller| seller.resend_window = Some(Duration::ZERO));
    world.ends("sync-1", State::Completed, 1).await;
}

#[tokio::test]
async fn a_slow_reply_keeps_its_lease_and_is_not_resent() {
    let setup = Setup::default().sandbox(|seller| seller.delay_ms = 5000);
    let world = setup.options(|options| options.lease = Duration::from_secs(2)).start().await;
    let ledger = world.fresh();
    ledger.submit(&world.buyer, "slow-1", world.order("slow-1"), Duration::ZERO).await.unwrap();
    world.reaches("slow-1", State::Dispatching).await;
    let refused =
        world.ledger.resolve(&world.operator, "slow-1", Review::new(Outcome::Failed, "Too slow.")).await;
    assert!(matches!(refused, Err(Error::Conflict { why: "an attempt is in flight", .. })));
    assert_eq!(world.ends("slow-1", State::Completed, 1).await.attempts, 1);
}

#[tokio::test]
async fn a_task_that_the_seller_keeps_confirming_is_not_doubt_and_its_polls_slow_down() {
    let world =
        Setup::default().seller(|seller| seller.review_after = Duration::from_millis(50)).start().await;
    let first = world.buy("manual-1").await;
    let first_wait = first.next_due_at.unwrap().duration_since(Timestamp::now());
    until("many polls", || world.sandbox.totals().polls >= 10).await;
    assert!(world.get("manual-1").await.is(State::Submitted));
    assert_eq!(
        world.ledger.queries().history(&world.buyer, "manual-1").await.unwrap().len(),
        3,
        "routine polls leave no history"
    );
    world
        .until("manual-1", |it| {
            it.next_due_at.unwrap().duration_since(Timestamp::now())
                > first_wait.abs().max(Duration::from_millis(125).try_into().unwrap()) * 2
        })
        .await;

    world.sandbox.go_down().await;
    assert_eq!(world.reaches("manual-1", State::NeedsReview).await.reason_code, Some(Reason::TaskUnanswered));
    world.sandbox.come_back().await.unwrap();
    world.reaches("manual-1", State::Submitted).await;
}

#[tokio::test]
async fn a_reviewer_is_on_record_and_the_sellers_later_result_is_published_as_revised() {
    let world = without_readback().quick_review().start().await;
    world.sandbox.hold_callbacks();
    world.buy("no_task_id-1").await;
    assert!(
        world
            .reaches("no_task_id-1", State::NeedsReview)
            .await
            .reason
            .unwrap()
            .contains("resolve the operation")
    );
    let buy = world.sandbox.order("no_task_id-1").unwrap().media_buy_ids.remove(0);
    let resolve = async |caller, buy| {
        let mut review = Review::new(Outcome::Completed, "Confirmed by phone.");
        review.media_buy_id = Option::<&str>::map(buy, Into::into);
        world.ledger.resolve(caller, "no_task_id-1", review).await
    };
    assert!(matches!(resolve(&world.buyer, Some(&buy)).await, Err(Error::Forbidden(_))));
    assert!(matches!(resolve(&world.operator, None).await, Err(Error::Invalid(_))));
    assert_eq!(result(&resolve(&world.operator, Some(&buy)).await.unwrap()), json!({"media_buy_id": buy}));
    let history = world.ledger.queries().history(&world.buyer, "no_task_id-1").await.unwrap();
    assert!(
        history.iter().any(|it| (it.actor.as_deref(), it.detail.as_deref())
            == (Some("operator"), Some("Confirmed by phone.")))
    );

    world.sandbox.release_callbacks();
    assert_eq!(world.callback_statuses("no_task_id-1", 1).await, [200]);
    let operation = world.ends("no_task_id-1", State::Completed, 1).await;
    assert_eq!((operation.source, operation.disputed), (Some(Source::Operator), false));
    let revised = world.events("no_task_id-1", "revised").await;
    assert_eq!(revised[0]["data"]["evidence"]["result"]["accepted_proposal"]["media_buy_id"], buy);
}

#[tokio::test]
async fn check_asks_the_seller_now_without_a_worker() {
    let world = Setup::default().slow_polls().without_worker().start().await;
    world.buy("manual-1").await;
    assert!(world.ledger.check(&world.buyer, "manual-1").await.unwrap().is(State::Submitted));
    world.sandbox.finish_silently("manual-1", sandbox::Outcome::Completed).unwrap();
    assert_eq!(world.ledger.check(&world.buyer, "manual-1").await.unwrap().source, Some(Source::Poll));
    world.buy("lost_reply-1").await;
    assert_eq!(
        world.ledger.check(&world.buyer, "lost_reply-1").await.unwrap().source,
        Some(Source::Readback)
    );
    assert_eq!(world.sandbox.totals().writes, 2);
}

#[tokio::test]
async fn one_paged_scan_serves_every_uncertain_operation_of_an_account() {
    let world = Setup::default().without_worker().start().await;
    world.sandbox.add_buys(samples::ACCOUNT, 450);
    let orders: Vec<_> = (0..40).map(|n| format!("garble-{n}")).collect();
    join_all(orders.iter().map(|order| world.buy(order))).await;
    world.ledger.check(&world.buyer, &orders[0]).await.unwrap();
    assert_eq!(world.sandbox.totals().readback_pages, 5);
    for order in &orders {
        assert_eq!(world.ends(order, State::Completed, 1).await.source, Some(Source::Readback));
    }
}

#[tokio::test]
async fn two_buys_with_one_marker_raise_a_dispute() {
    // The seller claims to replay, forgets the key at once, and so books the resend too.
    let world = crate::support::Setup::default().late_listing().start().await;
    world.buy("forget-1").await;
    world.ends("forget-1", State::Completed, 2).await;
    let check = async || world.ledger.check(&world.buyer, "forget-1").await.ok().filter(|it| it.disputed);
    let operation = crate::support::eventually("both buys in the list", check).await;
    assert_eq!(
        (operation.disputed, &operation.other_media_buy_ids[..]),
        (true, &world.sandbox.order("forget-1").unwrap().media_buy_ids[..1])
    );
}

#[tokio::test]
async fn a_buy_that_is_listed_without_its_marker_is_known_by_its_terms() {
    let world = Setup::default().sandbox(|seller| seller.readback_context = false).start().await;
    world.buy("garble-1").await;
    let operation = world.ends("garble-1", State::Completed, 1).await;
    assert_eq!(
        operation.media_buy_id.as_ref(),
        world.sandbox.order("garble-1").unwrap().media_buy_ids.first()
    );
}

#[tokio::test]
async fn a_dead_seller_delays_no_other_and_calls_to_it_are_bounded() {
    let world = World::start().await;
    let stuck = sandbox::Seller::start(SellerOptions::default()).await.unwrap();
    stuck.hold_replies();
    let mut slow = Seller::new("stuck", stuck.mcp_url().parse().unwrap()).with_token(stuck.token());
    (slow.concurrency, slow.endpoint.timeout) = (4, Duration::from_secs(600));
    world
        .directory
        .replace(principals(), vec![(Tenants::All, world.seller.clone()), (Tenants::All, slow)])
        .unwrap();
    let orders: Vec<_> = (0..400).map(|n| format!("sync-{n}")).collect();
    join_all(orders.iter().map(|order| {
        world.ledger.stage(&world.buyer, order, NewOperation::new("stuck", order, samples::buy(order)))
    }))
    .await;
    until("the stuck seller to be called", || stuck.totals().writes >= 4).await;

    world.ledger.stage(&world.buyer, "silent-1", world.order("silent-1")).await.unwrap();
    world.ends("silent-1", State::Completed, 1).await;
    assert_eq!(stuck.totals().writes, 4);
}

#[tokio::test]
async fn after_a_restore_an_unsent_operation_is_read_back_and_not_bought_again() {
    let world =
        Setup::default().sandbox(|seller| seller.replay = Replay::Unsupported).without_worker().start().await;
    world.ledger.stage(&world.buyer, "sync-1", world.order("sync-1")).await.unwrap();
    world.sql("create table @.backup as table @.open_operations").await;
    world.ledger.dispatch(&world.buyer, "sync-1", None).await.unwrap();
    let columns =
        "key, due_at, version, disputed, tenant, principal, seller, tool, account, state, document, history";
    let restore = format!(
        "truncate @.settlements, @.outbox, @.media_buys; insert into @.open_operations ({columns}) select {columns} from @.backup"
    );
    world.sql(&restore).await;

    assert_eq!(world.ledger.admin().restored().await.unwrap(), 1);
    assert!(matches!(world.ledger.cancel(&world.buyer, "sync-1").await, Err(Error::Conflict { .. })));
    world.start_worker();
    assert_eq!(world.ends("sync-1", State::Completed, 1).await.source, Some(Source::Readback));
}
