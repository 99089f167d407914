//! A2A sellers: the same outcomes as over MCP, durable pauses, and pushes that may be stale.

use std::time::Duration;

use adcp_ledger_core::{Caller, Error, OperationView, Reason, Role, Source, State};
use adcp_ledger_sandbox::{A2aVersion, Behaviour, Outcome};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{Setup, World, until};

fn a2a() -> Setup {
    Setup::default().a2a()
}

fn pushing() -> Setup {
    a2a().sandbox(|seller| seller.native_push = true)
}

fn approval(generation: u32) -> Value {
    json!({"ext": {"approval": generation}})
}

async fn paused(world: &World, id: &str, generation: u32) -> OperationView {
    world.until(id, |it| it.pause.as_ref().is_some_and(|pause| pause.generation == generation)).await
}

async fn approve(world: &World, id: &str, generation: u32) {
    paused(world, id, generation).await;
    let current = world.ledger.pause(&world.buyer, id, None).await.unwrap();
    world.ledger.resume(&world.buyer, id, &current.token, approval(generation)).await.unwrap();
}

fn approvals_received(world: &World, order: &str) -> Vec<f64> {
    world
        .sandbox
        .order(order)
        .unwrap()
        .resumes
        .iter()
        .map(|request| request["ext"]["approval"].as_f64().unwrap())
        .collect()
}

#[tokio::test]
async fn everything_that_works_over_mcp_works_in_each_version_and_dialect() {
    for (version, extension) in
        [(A2aVersion::V0_3, false), (A2aVersion::V1_0, false), (A2aVersion::V1_0, true)]
    {
        let world = a2a()
            .sandbox(|seller| (seller.a2a_versions, seller.a2a_extension) = (vec![version], extension))
            .start()
            .await;
        let cases = [
            ("sync-1", State::Completed, 1),
            ("async-1", State::Completed, 1),
            ("silent-1", State::Completed, 1),
            ("lost_reply-1", State::Completed, 1),
            ("lost_async-1", State::Completed, 1),
            ("garble-1", State::Completed, 1),
            ("internal_error-1", State::Completed, 1),
            ("open_task-1", State::Completed, 1),
            ("rate_limit-1", State::Completed, 1),
            ("resend_invalid-1", State::Completed, 1),
            ("fail-1", State::Failed, 0),
            ("reject-1", State::Failed, 0),
            ("task_canceled-1", State::Canceled, 0),
        ];
        join_all(cases.map(|(order, ..)| world.buy(order))).await;
        for (order, state, purchases) in cases {
            assert!(!world.ends(order, state, purchases).await.disputed, "{order}");
        }
    }
}

#[tokio::test]
async fn each_pause_is_a_generation_with_its_own_token_and_event() {
    let world = a2a().start().await;
    world.buy("pause5-1").await;
    let mut tokens = Vec::<String>::new();
    for generation in 1..=5 {
        assert!(paused(&world, "pause5-1", generation).await.pause.unwrap().question.is_some());
        for stale in &tokens {
            assert!(matches!(
                world.ledger.resume(&world.buyer, "pause5-1", stale, json!({})).await,
                Err(Error::Conflict { .. })
            ));
        }
        tokens.push(world.fresh().pause(&world.buyer, "pause5-1", None).await.unwrap().token);
        approve(&world, "pause5-1", generation).await;
    }
    world.ends("pause5-1", State::Completed, 1).await;
    assert_eq!(approvals_received(&world, "pause5-1"), [1.0, 2.0, 3.0, 4.0, 5.0]);
    let events = world.events("pause5-1", "paused").await;
    assert_eq!(events.len(), 5);
    assert!(tokens.iter().all(|token| !json!(events).to_string().contains(token)));
}

#[tokio::test]
async fn concurrent_resumes_send_once() {
    let world = a2a().start().await;
    world.start_worker();
    assert!(world.buy("auth_required-1").await.is(State::AuthRequired));
    let token = world.ledger.pause(&world.buyer, "auth_required-1", None).await.unwrap().token;
    let resumes = (1..=8)
        .map(async |n| world.fresh().resume(&world.buyer, "auth_required-1", &token, approval(n)).await);
    assert_eq!(join_all(resumes).await.iter().filter(|resumed| resumed.is_ok()).count(), 1);
    world.ends("auth_required-1", State::Completed, 1).await;
    assert_eq!(approvals_received(&world, "auth_required-1").len(), 1);
}

#[tokio::test]
async fn a_wrong_recovery_key_or_another_owner_learns_nothing() {
    let world = a2a().without_worker().start().await;
    let mut new = world.order("pause-1");
    new.recovery_key = Some("the recovery key".into());
    world.send("pause-1", new).await;
    let (colleague, rival) =
        (Caller::new("colleague", "acme", Role::Buyer), Caller::new("rival", "globex", Role::Operator));
    let key = Some("the recovery key");
    let refusals = [
        (&world.buyer, "unknown", key),
        (&world.buyer, "pause-1", Some("a guess")),
        (&world.buyer, "pause-1", None),
        (&colleague, "pause-1", key),
        (&rival, "pause-1", key),
    ];
    for (caller, id, key) in refusals {
        assert!(matches!(world.ledger.pause(caller, id, key).await, Err(Error::NotFound)));
    }
    let calls = world.sandbox.totals();
    let token = world.fresh().pause(&world.buyer, "pause-1", key).await.unwrap().token;
    assert_eq!(
        json!(world.sandbox.totals()),
        json!(calls),
        "a fresh process recovers the pause without the seller"
    );
    assert!(matches!(
        world.ledger.resume(&colleague, "pause-1", &token, json!({})).await,
        Err(Error::NotFound)
    ));
}

#[tokio::test]
async fn a_resume_is_the_frozen_request_with_the_inputs_members_and_never_another_identity() {
    let world = a2a().start().await;
    world.buy("pause-1").await;
    let token = world.ledger.pause(&world.buyer, "pause-1", None).await.unwrap().token;
    let resume = async |input| world.ledger.resume(&world.buyer, "pause-1", &token, input).await;
    let forbidden = [
        json!({"account": {"account_id": "acct-2"}}),
        json!({"idempotency_key": "another-key-0123456789"}),
        json!({"context": {"adcp_ledger": {}}}),
        json!({"context": null}),
        json!({"push_notification_config": {"url": "https://elsewhere.example"}}),
        json!({"approved": true}),
        json!("yes"),
    ];
    for input in forbidden {
        assert!(matches!(resume(input.clone()).await, Err(Error::Invalid(_))), "{input}");
    }
    resume(json!({"name": "Approved", "context": {"ticket": "T-1"}})).await.unwrap();
    assert_eq!(world.ends("pause-1", State::Completed, 1).await.source, Some(Source::Resume));
    let audit = world.sandbox.order("pause-1").unwrap();
    let mut expected: Value = serde_json::from_str(&audit.bodies[0]).unwrap();
    (expected["name"], expected["context"]["ticket"]) = (json!("Approved"), json!("T-1"));
    assert_eq!(
        adcp_ledger_core::protocol::json::digest(&audit.resumes[0]),
        adcp_ledger_core::protocol::json::digest(&expected)
    );
}

#[tokio::test]
async fn a_resume_that_may_have_arrived_is_never_sent_again() {
    let world = a2a().quick_review().start().await;
    for order in ["lost_resume-1", "lost_resume2-1", "drop_resume-1"] {
        world.buy(order).await;
        approve(&world, order, 1).await;
    }
    world.ends("lost_resume-1", State::Completed, 1).await;
    approve(&world, "lost_resume2-1", 2).await;
    world.ends("lost_resume2-1", State::Completed, 1).await;
    assert_eq!(approvals_received(&world, "lost_resume2-1"), [1.0, 2.0]);
    let stuck = world.reaches("drop_resume-1", State::NeedsReview).await;
    assert_eq!((stuck.reason_code, stuck.pause.unwrap().generation), (Some(Reason::ResumeUnconfirmed), 1));
    assert_eq!(world.sandbox.totals().resumes, 4);
}

#[tokio::test]
async fn a_resume_that_provably_did_not_arrive_is_tried_again() {
    let world = a2a().start().await;
    world.buy("pause-1").await;
    world.sandbox.go_down().await;
    approve(&world, "pause-1", 1).await;
    world.until("pause-1", |it| it.reason_code == Some(Reason::TaskUnanswered)).await;
    world.sandbox.come_back().await.unwrap();
    world.ends("pause-1", State::Completed, 1).await;
    assert_eq!(approvals_received(&world, "pause-1"), [1.0]);
}

#[tokio::test]
async fn a_callback_before_the_lease_prevents_the_resume() {
    let world = a2a().without_worker().start().await;
    world.buy("pause-1").await;
    approve(&world, "pause-1", 1).await;
    world.sandbox.finish_silently("pause-1", Outcome::Completed).unwrap();
    assert_eq!(world.sandbox.send(&world.sandbox.callback("pause-1").unwrap()).await.unwrap(), 200);
    world.start_worker();
    world.ledger.stage(&world.buyer, "sync-1", world.order("sync-1")).await.unwrap();
    world.ends("sync-1", State::Completed, 1).await;
    assert_eq!(
        (world.ends("pause-1", State::Completed, 1).await.source, world.sandbox.totals().resumes),
        (Some(Source::Callback), 0)
    );
}

#[tokio::test]
async fn a_terminal_callback_during_the_lease_gets_503_and_counts_on_retry() {
    let world = a2a().start().await;
    world.buy("pause-1").await;
    world.sandbox.hold_replies();
    approve(&world, "pause-1", 1).await;
    until("the purchase", || world.sandbox.purchases("pause-1") == 1).await;
    let callback = world.sandbox.callback("pause-1").unwrap();
    assert_eq!(world.sandbox.send(&callback).await.unwrap(), 503);
    assert!(!world.get("pause-1").await.settled);
    world.sandbox.release_replies();
    world.ends("pause-1", State::Completed, 1).await;
    assert_eq!(world.sandbox.send(&callback).await.unwrap(), 200);
}

#[tokio::test]
async fn a_pause_without_a_continuation_says_why_and_goes_to_review() {
    for (setup, order, why) in
        [(Setup::default(), "pause-1", "MCP"), (a2a(), "stall-1", "without an open A2A Task")]
    {
        let world = setup.quick_review().start().await;
        let pause = world.buy(order).await.pause.unwrap();
        assert!(!pause.resumable && pause.reason.unwrap().contains(why));
        assert!(matches!(world.ledger.pause(&world.buyer, order, None).await, Err(Error::Conflict { .. })));
        assert_eq!(
            world.reaches(order, State::NeedsReview).await.reason_code,
            Some(Reason::PauseNotResumable)
        );
        assert_eq!(world.sandbox.totals().writes, 1);
    }
}

#[tokio::test]
async fn a_pause_expires() {
    let world = a2a().seller(|seller| seller.pause_ttl = Duration::from_secs(2)).start().await;
    world.buy("pause-1").await;
    let token = world.ledger.pause(&world.buyer, "pause-1", None).await.unwrap().token;
    assert_eq!(world.reaches("pause-1", State::NeedsReview).await.reason_code, Some(Reason::PauseExpired));
    assert!(matches!(
        world.ledger.resume(&world.buyer, "pause-1", &token, json!({})).await,
        Err(Error::Conflict { .. })
    ));
}

#[tokio::test]
async fn a_push_is_confirmed_before_it_counts_and_needs_the_operations_secret() {
    for version in [A2aVersion::V0_3, A2aVersion::V1_0] {
        let world = pushing()
            .sandbox(|seller| seller.a2a_versions = vec![version])
            .slow_polls()
            .without_worker()
            .start()
            .await;
        world.buy("open_task-1").await;
        until("the push", || {
            world.sandbox.order("open_task-1").unwrap().webhooks.iter().any(|it| it.status == Some(200))
        })
        .await;
        assert!(!world.get("open_task-1").await.settled);

        let push = world.sandbox.push("open_task-1").unwrap();
        let forged = reqwest::Client::new()
            .post(&push.url)
            .bearer_auth("x".repeat(43))
            .json(&push.body)
            .send()
            .await
            .unwrap();
        assert_eq!(forged.status(), 401);
        world.start_worker();
        assert_eq!(world.ends("open_task-1", State::Completed, 1).await.source, Some(Source::Poll));
    }
}

#[tokio::test]
async fn a_serializing_sellers_push_applies_directly() {
    let world =
        pushing().seller(|seller| seller.serializes_terminal_writes = true).without_worker().start().await;
    world.sandbox.hold_callbacks();
    world.buy("open_task-1").await;
    world.sandbox.release_callbacks();
    assert_eq!(world.ends("open_task-1", State::Completed, 1).await.source, Some(Source::Callback));
    assert_eq!(world.sandbox.totals().task_gets, 0);
}

#[tokio::test]
async fn a_late_artifact_is_published_beside_the_winner() {
    let world = pushing().sandbox(|seller| seller.delay_ms = 1500).slow_polls().start().await;
    world.buy("late_artifact_pushed-1").await;
    let winner = world.ends("late_artifact_pushed-1", State::Completed, 1).await;
    let revised = world.until("late_artifact_pushed-1", |it| it.latest.is_some()).await;
    assert_eq!(
        (revised.disputed, revised.fingerprint, json!(revised.result)),
        (false, winner.fingerprint, json!(winner.result))
    );
    let events = world.events("late_artifact_pushed-1", "revised").await;
    assert_eq!(
        events.iter().map(|event| &event["data"]["evidence"]).collect::<Vec<_>>(),
        [&json!(revised.latest)]
    );
}

#[tokio::test]
async fn a_push_alone_never_raises_a_dispute() {
    let world = pushing().start().await;
    world.buy("open_task-1").await;
    world.ends("open_task-1", State::Completed, 1).await;
    let mut push = world.sandbox.push("open_task-1").unwrap();
    push.body["task"]["status"]["state"] = json!("TASK_STATE_CANCELED");
    push.body["task"]["metadata"] = json!({});
    let asked = world.sandbox.totals().task_gets;
    assert_eq!(world.sandbox.send(&push).await.unwrap(), 200);
    until("a GetTask", || world.sandbox.totals().task_gets > asked).await;
    assert!(!world.ledger.check(&world.buyer, "open_task-1").await.unwrap().disputed);
}

/// Forty terminal pushes a second, three in a hundred with a trailing artifact, and some racing a cancel.
#[tokio::test(flavor = "multi_thread")]
async fn stale_terminal_pushes_under_load_leave_no_stale_content_and_no_resurrected_task() {
    let world = pushing().seller(|seller| seller.poll_interval = Duration::from_millis(300)).start().await;
    let mix = [
        (Behaviour::OpenTask, 94),
        (Behaviour::LateArtifact, 2),
        (Behaviour::LateArtifactPushed, 1),
        (Behaviour::CancelRace, 3),
    ];
    let orders: Vec<_> =
        Behaviour::mix(1, &mix).take(400).enumerate().map(|(n, it)| (it, it.order(n))).collect();
    assert!(mix.iter().all(|(wanted, _)| orders.iter().any(|(behaviour, _)| behaviour == wanted)));
    let mut pace = tokio::time::interval(Duration::from_millis(25));
    for (_, order) in &orders {
        pace.tick().await;
        world.ledger.submit(&world.buyer, order, world.order(order), Duration::ZERO).await.unwrap();
    }
    for (behaviour, order) in &orders {
        let state = if *behaviour == Behaviour::CancelRace { State::Canceled } else { State::Completed };
        assert!(!world.reaches(order, state).await.disputed);
        assert_eq!(world.sandbox.purchases(order), behaviour.purchases());
        if matches!(behaviour, Behaviour::LateArtifact | Behaviour::LateArtifactPushed) {
            let latest = world.until(order, |it| it.latest.is_some()).await.latest;
            assert_eq!(
                json!(latest)["artifacts"],
                world.sandbox.push(order).unwrap().body["task"]["artifacts"]
            );
        }
    }
    let events = world.all_events().await;
    assert_eq!(events.iter().filter(|event| event["type"] == "adcp.operation.settled").count(), orders.len());
}

#[tokio::test]
async fn a_canceled_task_known_only_from_a_push_settles_its_one_attempt() {
    let world = pushing().without_worker().start().await;
    world.sandbox.hold_replies();
    let (uncertain, ()) = tokio::join!(world.buy("cancel_race-1"), async {
        world.callback_statuses("cancel_race-1", 1).await;
        world.sandbox.go_down().await;
    });
    assert!(uncertain.is(State::DispatchUncertain));
    world.sandbox.come_back().await.unwrap();
    assert!(world.ledger.check(&world.buyer, "cancel_race-1").await.unwrap().is(State::Canceled));
    assert_eq!(world.ends("cancel_race-1", State::Canceled, 0).await.attempts, 1);
}
