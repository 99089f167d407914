//! Each boundary between a caller, a receiver and a worker converges on one winner and one event.

use std::time::Duration;

use adcp_ledger_core::{Source, State};
use adcp_ledger_sandbox::Outcome;
use serde_json::json;

use crate::support::{Setup, TENANT, World, world::result};

#[tokio::test]
async fn each_channel_settles_a_buy() {
    let world = World::start().await;
    assert_eq!(world.buy("sync-1").await.source, Some(Source::Direct));
    let bought = world.ends("sync-1", State::Completed, 1).await;
    assert_eq!(result(&bought)["media_buy_id"], world.sandbox.order("sync-1").unwrap().media_buy_ids[0]);

    assert!(world.buy("silent-1").await.is(State::Submitted));
    assert_eq!(world.ends("silent-1", State::Completed, 1).await.source, Some(Source::Poll));

    for (order, state, code) in [
        ("reject-1", State::Failed, Some("BUDGET_TOO_LOW")),
        ("fail-1", State::Failed, Some("POLICY_VIOLATION")),
        ("task_canceled-1", State::Canceled, None),
        ("task_rejected-1", State::Rejected, None),
    ] {
        world.buy(order).await;
        assert_eq!(world.ends(order, state, 0).await.error.as_ref().map(|error| error.code()), code);
    }
}

#[tokio::test]
async fn a_lost_reply_is_resent_with_the_same_bytes() {
    let world = crate::support::Setup::default().trusting_replay().start().await;
    assert!(world.buy("lost_reply-1").await.is(State::DispatchUncertain));
    let operation = world.ends("lost_reply-1", State::Completed, 1).await;
    let audit = world.sandbox.order("lost_reply-1").unwrap();
    assert_eq!((operation.attempts, audit.calls, audit.bodies.len()), (2, 2, 1));
    assert_eq!(result(&operation)["replayed"], true);
}

#[tokio::test]
async fn a_callback_before_the_submitted_reply_wins_and_the_reply_is_stale() {
    let world = Setup::default().without_worker().start().await;
    assert_eq!(world.buy("early_callback-1").await.source, Some(Source::Callback));
    world.ends("early_callback-1", State::Completed, 1).await;
    assert!(world.story("early_callback-1").await.contains("[direct] A status that came after settlement"));
}

#[tokio::test]
async fn a_callback_settles_in_another_process_after_the_caller_has_gone() {
    let world = Setup::default().without_worker().start().await;
    let caller = world.fresh();
    caller.stage(&world.buyer, "manual-1", world.order("manual-1")).await.unwrap();
    caller.dispatch(&world.buyer, "manual-1", None).await.unwrap();
    drop(caller);
    world.sandbox.finish("manual-1", Outcome::Completed).unwrap();
    assert_eq!(world.ends("manual-1", State::Completed, 1).await.source, Some(Source::Callback));
}

#[tokio::test]
async fn a_worker_dispatches_what_a_dead_caller_staged() {
    let world = World::start().await;
    world.fresh().stage(&world.buyer, "sync-1", world.order("sync-1")).await.unwrap();
    world.ends("sync-1", State::Completed, 1).await;
}

#[tokio::test]
async fn the_winner_and_its_event_commit_together_or_not_at_all() {
    let world = Setup::default().without_worker().start().await;
    world.buy("manual-1").await;
    world.sandbox.finish_silently("manual-1", Outcome::Completed).unwrap();
    let callback = world.sandbox.callback("manual-1").unwrap();

    world.sql("alter table @.outbox add constraint broken check (false)").await;
    assert_eq!(world.sandbox.send(&callback).await.unwrap(), 503);
    assert!(world.get("manual-1").await.is(State::Submitted));
    assert_eq!(world.sql("select count(*) from @.replay_keys").await, "0");

    world.sql("alter table @.outbox drop constraint broken").await;
    assert_eq!(world.sandbox.send(&callback).await.unwrap(), 200);
    world.ends("manual-1", State::Completed, 1).await;
}

#[tokio::test]
async fn an_event_whose_publisher_died_is_handed_out_again_with_the_same_id() {
    let world = Setup::default()
        .options(|options| options.lease = Duration::from_secs(1))
        .without_worker()
        .start()
        .await;
    world.buy("sync-1").await;
    let abandoned = world.fresh().claim_events(TENANT, 10, Duration::ZERO).await.unwrap();
    let again = world.ledger.claim_events(TENANT, 10, Duration::from_secs(30)).await.unwrap();
    assert_eq!((&*again.events[0].id, &again.events[0].body), ("acme/sync-1", &abandoned.events[0].body));
    assert_eq!(world.ledger.ack_events(TENANT, again.lease).await.unwrap(), 1);
}

#[tokio::test]
async fn repeated_terminal_observations_are_acknowledged_without_another_event() {
    let world = Setup::default().without_worker().start().await;
    world.buy("manual-1").await;
    world.sandbox.finish_silently("manual-1", Outcome::Completed).unwrap();
    let same_key = world.sandbox.callback("manual-1").unwrap();
    let callbacks: Vec<_> = (0..20)
        .map(|n| if n % 2 == 0 { same_key.clone() } else { world.sandbox.callback("manual-1").unwrap() })
        .collect();
    let statuses =
        futures_util::future::join_all(callbacks.iter().map(|callback| world.sandbox.send(callback))).await;
    assert!(statuses.into_iter().all(|status| status.unwrap() == 200));
    assert!(!world.ends("manual-1", State::Completed, 1).await.disputed);
    assert_eq!(world.all_events().await.len(), 1);
}

#[tokio::test]
async fn a_conflicting_terminal_observation_does_not_replace_the_winner() {
    let world = Setup::default().without_worker().start().await;
    world.buy("manual-1").await;
    world.sandbox.finish("manual-1", Outcome::Completed).unwrap();
    let winner = world.ends("manual-1", State::Completed, 1).await;

    let mut failure = world.sandbox.callback("manual-1").unwrap();
    failure.body["status"] = json!("failed");
    failure.body["result"] =
        json!({"errors": [{"code": "POLICY_VIOLATION", "message": "On second thoughts"}]});
    for _ in 0..2 {
        assert_eq!(world.sandbox.send(&failure).await.unwrap(), 409);
    }
    let after = world.ends("manual-1", State::Completed, 1).await;
    assert_eq!(
        (after.disputed, &after.fingerprint, result(&after)),
        (true, &winner.fingerprint, result(&winner))
    );
    let disputes = world.events("manual-1", "disputed").await;
    assert_eq!(disputes.len(), 1);
    assert_eq!(disputes[0]["data"]["evidence"]["error"]["code"], "POLICY_VIOLATION");
}

#[tokio::test]
async fn a_delivery_key_is_bound_to_its_first_body() {
    let world = Setup::default().without_worker().start().await;
    world.buy("manual-1").await;
    let first = world.sandbox.callback("manual-1").unwrap();
    assert_eq!(world.sandbox.send(&first).await.unwrap(), 200);
    world.sandbox.finish_silently("manual-1", Outcome::Completed).unwrap();
    let mut reused = world.sandbox.callback("manual-1").unwrap();
    reused.body["idempotency_key"] = first.body["idempotency_key"].clone();
    assert_eq!(world.sandbox.send(&reused).await.unwrap(), 409);
    assert!(!world.get("manual-1").await.settled);
}

#[tokio::test]
async fn a_terminal_callback_without_a_result_leaves_its_key_free_for_a_corrected_one() {
    let world = Setup::default().without_worker().start().await;
    world.buy("manual-1").await;
    world.sandbox.finish_silently("manual-1", Outcome::Completed).unwrap();
    let whole = world.sandbox.callback("manual-1").unwrap();
    let mut bare = whole.clone();
    bare.body.as_object_mut().unwrap().remove("result");
    assert_eq!(world.sandbox.send(&bare).await.unwrap(), 503);
    assert!(world.get("manual-1").await.is(State::TerminalResultPending));
    assert_eq!(world.sandbox.send(&whole).await.unwrap(), 200);
    assert!(!world.ends("manual-1", State::Completed, 1).await.disputed);
}

#[tokio::test(flavor = "multi_thread")]
async fn reply_callback_and_poll_racing_for_one_operation_make_one_winner() {
    let world = Setup::default()
        .slow_polls()
        .options(|options| options.lease = Duration::from_secs(30))
        .without_worker()
        .start()
        .await;
    let poller = world.fresh();
    for round in 0..25 {
        let order = format!("manual-{round}");
        world.ledger.stage(&world.buyer, &order, world.order(&order)).await.unwrap();
        // The seller takes the write, and its direct reply is still on the way when the task ends.
        let replay = adcp_ledger_core::protocol::Replay::Window(Duration::from_secs(86400));
        let permit = world.ledger.begin(&world.buyer, &order, replay).await.unwrap().unwrap();
        let (ready, start) = tokio::sync::oneshot::channel();
        let direct = permit.send_with(async |request, deadline| {
            let mut reply = crate::support::write_directly(&world, &request, deadline).await?;
            let bind = world.sandbox.callback(&order).unwrap();
            assert_eq!(world.sandbox.send(&bind).await.unwrap(), 200);
            world.sandbox.finish_silently(&order, Outcome::Completed).unwrap();
            let callback = world.sandbox.callback(&order).unwrap();
            reply.payload = Some(callback.body["result"].clone());
            ready.send(callback).unwrap();
            tokio::time::sleep(Duration::from_micros(round * 400)).await;
            Ok(reply)
        });
        let others = async {
            let callback = start.await.unwrap();
            let answer = json!({"task_id": callback.body["task_id"], "status": "completed", "result": callback.body["result"]});
            let poll = adcp_ledger_core::protocol::Reply { payload: Some(answer), ..Default::default() };
            tokio::join!(world.sandbox.send(&callback), poller.record_poll(&world.buyer, &order, poll))
        };
        let (direct, (status, polled)) = tokio::join!(direct, others);
        assert_eq!((direct.unwrap().fingerprint, status.unwrap()), (polled.unwrap().fingerprint, 200));
        assert!(!world.ends(&order, State::Completed, 1).await.disputed);
    }
    assert_eq!(world.all_events().await.len(), 25);
}

#[tokio::test]
async fn what_a_process_remembers_never_hides_what_another_has_committed() {
    let world = Setup::default().without_worker().start().await;
    let other = world.fresh();
    for (elsewhere, here, state, disputed) in [
        ("completed", "completed", State::Completed, false),
        ("completed", "working", State::Completed, false),
        ("canceled", "completed", State::Canceled, true),
        ("working", "input-required", State::InputRequired, false),
    ] {
        let order = format!("manual-{elsewhere}-{here}");
        let task_id = world.buy(&order).await.seller_task_id;
        world.sandbox.finish_silently(&order, Outcome::Completed).unwrap();
        let result = world.sandbox.callback(&order).unwrap().body["result"].take();
        let poll = |status: &str| {
            let result = (status == "completed").then_some(&result);
            let payload = Some(json!({"task_id": task_id, "status": status, "result": result}));
            adcp_ledger_core::protocol::Reply { payload, ..Default::default() }
        };
        other.record_poll(&world.buyer, &order, poll(elsewhere)).await.unwrap();
        let seen = world.ledger.record_poll(&world.buyer, &order, poll(here)).await.unwrap();
        assert_eq!((&*seen.state, seen.disputed), (state.as_str(), disputed), "{order}");
        assert_eq!(world.events(&order, "settled").await.len(), usize::from(state.is_settled()));
    }
}

#[tokio::test]
async fn the_winners_evidence_is_kept_whole_in_less_room_than_its_result() {
    let world = Setup::default().without_worker().start().await;
    world.buy("manual-1").await;
    world.sandbox.finish_silently("manual-1", Outcome::Completed).unwrap();
    let callback = world.sandbox.callback("manual-1").unwrap();
    assert_eq!(world.sandbox.send(&callback).await.unwrap(), 200);
    let history = world.ledger.queries().history(&world.buyer, "manual-1").await.unwrap();
    let evidence = history.iter().rev().find_map(|item| item.evidence.as_ref()).unwrap();
    assert_eq!(evidence["result"], callback.body["result"]);
    let sizes = "select length(evidence) < length(result) from @.settlements s, unnest(s.history) h where h.version = s.version";
    assert_eq!(world.sql(sizes).await, "t");
}
