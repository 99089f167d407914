//! Faults that AdCP buyers have met, each judged by the seller's count of purchases and the published events.

use std::time::Duration;

use adcp_ledger_core::{
    Callbacks, NewOperation, Reason, Source, State,
    protocol::{Release, Replay, client::AuthHeader},
};
use adcp_ledger_sandbox::{Outcome, PollTool, SellerOptions, samples};

use crate::support::{SELLER, Setup, World, until, world::result, write_directly};

/// The seller gets the write, and the process that sent it dies before it hears the reply.
async fn send_and_die(world: &World, order: &str, window: Duration) {
    let caller = world.fresh();
    let (_, permit) = caller
        .stage_and_begin(&world.buyer, order, world.order(order), Replay::Window(window))
        .await
        .unwrap();
    let (sent, dies) = tokio::sync::oneshot::channel();
    let send = permit.unwrap().send_with(async |request, deadline| {
        sent.send(write_directly(world, &request, deadline).await.unwrap()).unwrap();
        std::future::pending().await
    });
    tokio::select! { _ = send => unreachable!(), _ = dies => {} }
}

fn legacy_purchase(order: &str) -> NewOperation {
    let mut new = NewOperation::new(SELLER, order, samples::create_media_buy(order));
    new.tool = Some("create_media_buy".into());
    new
}

#[tokio::test]
async fn case_01_a_reply_lost_with_our_process_is_resent_byte_for_byte() {
    let world = crate::support::Setup::default().trusting_replay().start().await;
    send_and_die(&world, "sync-1", Duration::from_secs(86400)).await;
    world.ends("sync-1", State::Completed, 1).await;
    let audit = world.sandbox.order("sync-1").unwrap();
    assert_eq!((audit.calls, audit.bodies.len(), world.sandbox.audit().len()), (2, 1, 1));
}

#[tokio::test]
async fn case_02_a_resend_failed_with_a_passing_error_waits_for_the_callback() {
    let world = World::start().await;
    for order in ["resend_in_flight-1", "resend_rate_limited-1", "resend_unavailable-1"] {
        world.buy(order).await;
        world.ends(order, State::Completed, 1).await;
        assert!(world.sandbox.order(order).unwrap().calls >= 2);
    }
}

#[tokio::test]
async fn case_03_a_refused_resend_says_nothing_about_the_first_attempt() {
    let world = crate::support::Setup::default().late_listing().start().await;
    for order in ["resend_unauthorized-1", "resend_invalid-1"] {
        world.buy(order).await;
        let operation = world.ends(order, State::Completed, 1).await;
        assert_eq!((operation.source, operation.attempts > 1), (Some(Source::Readback), true));
    }
}

#[tokio::test]
async fn case_04_past_the_replay_window_it_is_read_back_and_never_resent() {
    // The seller's window is two seconds longer than our margin, and the lease outlasts that.
    let window = Duration::from_secs(3 + 60 + 20 + 2);
    let world = Setup::default().without_worker().start().await;
    send_and_die(&world, "sync-1", window).await;
    world.sandbox.forget_keys();
    world.start_worker();
    assert_eq!(world.ends("sync-1", State::Completed, 1).await.source, Some(Source::Readback));
    assert_eq!(world.sandbox.order("sync-1").unwrap().calls, 1);
}

#[tokio::test]
async fn case_04_past_the_replay_window_without_readback_it_goes_to_review() {
    let setup = Setup::default().sandbox(|seller| seller.disabled_tools = vec!["get_media_buys".into()]);
    let world = setup
        .seller(|seller| seller.resend_window = Some(Duration::from_millis(1)))
        .quick_review()
        .start()
        .await;
    world.buy("forget-1").await;
    assert_eq!(world.reaches("forget-1", State::NeedsReview).await.reason_code, Some(Reason::Unconfirmed));
    assert_eq!(
        (world.sandbox.purchases("forget-1"), world.events("forget-1", "needs_review").await.len()),
        (1, 1)
    );
}

#[tokio::test]
async fn case_05_a_second_booking_is_disputed_by_name_and_the_first_stands() {
    let world = Setup::default().slow_polls().start().await;
    world.buy("double_book-1").await;
    world.until("double_book-1", |operation| operation.disputed).await;
    let operation = world.ends("double_book-1", State::Completed, 2).await;
    let buys = world.sandbox.order("double_book-1").unwrap().media_buy_ids;
    assert_eq!(
        (operation.media_buy_id.as_ref(), &operation.other_media_buy_ids[..]),
        (Some(&buys[0]), &buys[1..])
    );
    let disputes = world.events("double_book-1", "disputed").await;
    assert_eq!(
        disputes.iter().map(|event| &event["data"]["evidence"]["media_buy_id"]).collect::<Vec<_>>(),
        [&buys[1]]
    );
}

#[tokio::test]
async fn case_06_an_error_after_booking_is_read_back_and_not_resent() {
    let world = World::start().await;
    for order in ["garble-1", "unavailable-1", "bad_commitment-1"] {
        assert!(!world.buy(order).await.settled);
        let operation = world.ends(order, State::Completed, 1).await;
        assert_eq!(
            (operation.source, world.sandbox.order(order).unwrap().calls),
            (Some(Source::Readback), 1)
        );
        assert_eq!(result(&operation)["media_buy_id"], world.sandbox.order(order).unwrap().media_buy_ids[0]);
    }
}

#[tokio::test]
async fn case_06_an_outage_after_booking_is_not_resent_while_the_readback_is_inconclusive() {
    let blind: [fn(&mut SellerOptions); 2] = [
        |seller| seller.disabled_tools = vec!["get_media_buys".into()],
        |seller| seller.readback_context = false,
    ];
    for blind in blind {
        let world = Setup::default().sandbox(blind).quick_review().start().await;
        world.buy("unavailable-1").await;
        world.reaches("unavailable-1", State::NeedsReview).await;
        assert_eq!(world.sandbox.order("unavailable-1").unwrap().calls, 1);
    }
}

#[tokio::test]
async fn case_07_a_callback_that_beats_the_reply_settles_at_a_replica_that_never_saw_the_operation() {
    let world = Setup::default().without_worker().start().await;
    world.buy("early_callback-1").await;
    assert_eq!(world.ends("early_callback-1", State::Completed, 1).await.source, Some(Source::Callback));
    assert_eq!(world.callback_statuses("early_callback-1", 1).await, [200]);
}

#[tokio::test]
async fn case_08_a_bad_signature_is_shown_to_the_operator_and_polling_settles() {
    let world = Setup::default().without_worker().start().await;
    world.buy("bad_signature-1").await;
    assert_eq!(world.callback_statuses("bad_signature-1", 1).await, [401]);
    world.start_worker();
    let operation = world.ends("bad_signature-1", State::Completed, 1).await;
    assert_eq!(operation.source, Some(Source::Poll));
    assert_eq!(operation.refused_callbacks[0].reason, "webhook_signature_digest_mismatch");
}

#[tokio::test]
async fn case_09_submitted_without_a_task_id_gets_no_invented_handle() {
    let world = Setup::default()
        .sandbox(|seller| seller.disabled_tools = vec!["get_media_buys".into()])
        .quick_review()
        .start()
        .await;
    world.sandbox.hold_callbacks();
    assert_eq!(world.buy("no_task_id-1").await.seller_task_id, None);
    assert_eq!(world.reaches("no_task_id-1", State::NeedsReview).await.reason_code, Some(Reason::NoTaskId));
    world.sandbox.release_callbacks();
    assert_eq!(world.ends("no_task_id-1", State::Completed, 1).await.source, Some(Source::Callback));
    assert_eq!((world.sandbox.totals().polls, world.sandbox.totals().writes), (0, 1));
}

#[tokio::test]
async fn case_10_completed_without_a_result_publishes_nothing_until_a_readback() {
    let world = World::start().await;
    world.buy("no_result-1").await;
    assert_eq!(world.ends("no_result-1", State::Completed, 1).await.source, Some(Source::Readback));

    let blind = Setup::default()
        .sandbox(|seller| seller.disabled_tools = vec!["get_media_buys".into()])
        .start()
        .await;
    blind.buy("no_result-1").await;
    blind.reaches("no_result-1", State::TerminalResultPending).await;
    assert_eq!(blind.all_events().await, [] as [serde_json::Value; 0]);
}

#[tokio::test]
async fn case_11_one_failure_in_three_wordings_is_one_outcome() {
    let world = Setup::default().without_worker().start().await;
    world.sandbox.hold_callbacks();
    world.buy("fail_reworded-1").await;
    world.start_worker();
    assert_eq!(world.ends("fail_reworded-1", State::Failed, 0).await.source, Some(Source::Poll));
    world.sandbox.release_callbacks();
    assert_eq!(world.callback_statuses("fail_reworded-1", 2).await, [200, 200]);
    assert_eq!(world.all_events().await.len(), 1);
}

#[tokio::test]
async fn case_12_the_status_of_an_older_write_is_the_buys() {
    for release in [Release::V3_0, Release::V3_1] {
        let world = Setup::default()
            .seller(move |seller| seller.endpoint.release = release)
            .without_worker()
            .start()
            .await;
        for order in ["status_canceled-1", "status_pending-1"] {
            world.send(order, legacy_purchase(order)).await;
            assert_eq!(world.ends(order, State::Completed, 1).await.source, Some(Source::Direct));
        }
    }
}

#[tokio::test]
async fn case_13_a_revision_written_as_a_float_is_a_duplicate() {
    let world = Setup::default().without_worker().start().await;
    world.buy("float_revision-1").await;
    assert_eq!(world.callback_statuses("float_revision-1", 2).await, [200, 200]);
    assert!(!world.ends("float_revision-1", State::Completed, 1).await.disputed);
}

#[tokio::test]
async fn case_14_a_callback_under_another_task_id_rebinds_nothing_and_cues_a_poll() {
    let world = Setup::default().slow_polls().without_worker().start().await;
    world.sandbox.hold_callbacks();
    let bound = world.buy("other_task_id-1").await.seller_task_id;
    world.sandbox.release_callbacks();
    assert_eq!(world.callback_statuses("other_task_id-1", 1).await, [409]);
    assert!(!world.get("other_task_id-1").await.settled);
    world.start_worker();
    let operation = world.ends("other_task_id-1", State::Completed, 1).await;
    assert_eq!(
        (operation.source, operation.seller_task_id, operation.disputed),
        (Some(Source::Poll), bound, false)
    );
}

#[tokio::test]
async fn case_15_a_callback_without_an_operation_id_counts_under_the_bound_task() {
    let world = Setup::default().without_worker().start().await;
    world.sandbox.hold_callbacks();
    world.buy("no_operation_id-1").await;
    world.sandbox.release_callbacks();
    assert_eq!(world.callback_statuses("no_operation_id-1", 3).await, [200; 3]);
    assert_eq!(world.ends("no_operation_id-1", State::Completed, 1).await.source, Some(Source::Callback));
}

#[tokio::test]
async fn case_16_a_seller_with_shared_secrets_and_its_own_header_works_by_configuration_and_discovery() {
    for mode in [Callbacks::Hmac, Callbacks::Bearer] {
        let setup = Setup::default()
            .sandbox(|seller| {
                (seller.releases, seller.auth_header) = (vec![Release::V3_1], AuthHeader::XAdcpAuth);
                (seller.poll_tool, seller.event_stream, seller.signed_callbacks) =
                    (PollTool::GetTask, true, false);
            })
            .seller(move |seller| {
                (seller.endpoint.release, seller.endpoint.auth_header, seller.callbacks) =
                    (Release::V3_1, AuthHeader::XAdcpAuth, mode);
            });
        let world = setup.without_worker().start().await;
        world.send("async-1", legacy_purchase("async-1")).await;
        assert_eq!(world.ends("async-1", State::Completed, 1).await.source, Some(Source::Callback));

        world.start_worker();
        world.send("manual-1", legacy_purchase("manual-1")).await;
        until("two polls", || world.sandbox.order("manual-1").unwrap().polls >= 2).await;
        assert_eq!(world.get("manual-1").await.reason, None);
        world.sandbox.finish_silently("manual-1", Outcome::Completed).unwrap();
        assert_eq!(world.ends("manual-1", State::Completed, 1).await.source, Some(Source::Poll));
    }
}

#[tokio::test]
async fn case_17_the_poll_tool_is_found_under_each_of_its_names() {
    for tool in PollTool::ALL {
        let world = Setup::default().sandbox(|seller| seller.poll_tool = tool).start().await;
        world.buy("silent-1").await;
        assert_eq!(
            world.ends("silent-1", State::Completed, 1).await.source,
            Some(Source::Poll),
            "{}",
            tool.name()
        );
    }
}

#[tokio::test]
async fn case_18_a_forgotten_session_costs_a_handshake_and_a_recorded_attempt() {
    let world = World::start().await;
    assert!(world.buy("forget_session-1").await.is(State::Staged));
    assert_eq!(world.ends("forget_session-1", State::Completed, 1).await.attempts, 2);
}

#[tokio::test]
async fn case_19_nothing_is_resent_to_a_sellers_new_url() {
    let world = Setup::default().quick_review().without_worker().start().await;
    let moved = adcp_ledger_sandbox::Seller::start(SellerOptions::default()).await.unwrap();
    world.buy("lost_reply-1").await;
    world.reconfigure(|seller| seller.endpoint.url = moved.mcp_url().parse().unwrap());
    world.start_worker();
    assert_eq!(
        world.reaches("lost_reply-1", State::NeedsReview).await.reason_code,
        Some(Reason::SellerMoved)
    );
    assert_eq!(moved.totals().writes, 0);
    world.reconfigure(|_| {});
    world.ends("lost_reply-1", State::Completed, 1).await;
}

#[tokio::test]
async fn case_20_a_redirect_is_not_followed_and_its_location_is_shown() {
    let world = Setup::default().without_worker().start().await;
    let operation = world.buy("redirect-1").await;
    assert!(!operation.settled && operation.error.unwrap().message().contains("/elsewhere"));
    assert!(world.story("redirect-1").await.contains("/elsewhere"));
    assert_eq!(world.sandbox.totals().redirects_followed, 0);
}

#[tokio::test]
async fn case_21_an_old_working_does_not_end_a_pause() {
    let world = World::start().await;
    world.buy("stale_working-1").await;
    assert_eq!(world.callback_statuses("stale_working-1", 2).await, [200, 200]);
    assert!(world.get("stale_working-1").await.is(State::InputRequired));
    assert_eq!(world.events("stale_working-1", "paused").await.len(), 1);
}

#[tokio::test]
async fn case_22_a_task_failed_with_an_internal_error_after_booking_is_read_back() {
    let world = World::start().await;
    world.buy("internal_error-1").await;
    assert_eq!(world.ends("internal_error-1", State::Completed, 1).await.source, Some(Source::Readback));
    assert_eq!(world.sandbox.order("internal_error-1").unwrap().calls, 1);
}
