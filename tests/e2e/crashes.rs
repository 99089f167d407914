//! The real binary dies at each boundary between a commit and a network call, and a fresh one carries on.

use std::{os::unix::process::ExitStatusExt, time::Duration};

use adcp_ledger_core::{OperationView, Reason, Source, State};
use adcp_ledger_sandbox::{Outcome, Sink};
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    SELLER, Setup, TENANT, World, eventually,
    process::{Api, Deployment, Process, Signal, operation, seller_entry, sink_entry},
};

const COMMIT: [&str; 3] = ["before-commit", "after-commit", "commit-acknowledgement-lost"];
const SEND: [&str; 2] = ["before-send", "after-send"];
const PAUSING: &str = "pause2-1";

/// The stretch of an operation's life that the doomed process serves.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Flow {
    /// Two buys, since the second shares one commit between its staging and its attempt.
    Inline,
    Resend,
    Callback,
    Poll,
    Readback,
    Publish,
    Watch,
    PauseA,
    /// From the answer to the first pause, to the second pause.
    ResumeToPauseB,
    /// From the answer to the second pause, to the purchase.
    ResumeFromPauseB,
}

/// One schema and seller. The library sets the scene and looks on; only processes move it forward.
struct Scene {
    flow: Flow,
    world: World,
    deployment: Deployment,
    sink: Sink,
    /// What the caller has yet to get an acknowledgement for. It never repeats the rest.
    requests: Vec<(Method, String, Value)>,
}

impl Flow {
    fn orders(self) -> &'static [&'static str] {
        match self {
            Self::Inline => &["sync-1", "sync-2"],
            Self::Resend => &["drop-1"],
            Self::Callback | Self::Poll => &["manual-1"],
            Self::Readback => &["garble-1"],
            Self::Publish | Self::Watch => &["sync-1"],
            Self::PauseA | Self::ResumeToPauseB | Self::ResumeFromPauseB => &[PAUSING],
        }
    }

    /// The pause that the doomed process is given an answer to.
    fn answers(self) -> Option<u32> {
        match self {
            Self::ResumeToPauseB => Some(1),
            Self::ResumeFromPauseB => Some(2),
            _ => None,
        }
    }
}

impl Scene {
    async fn new(flow: Flow, lease: &'static str) -> Self {
        let (mut deployment, sink) = (Deployment::blank(), Sink::start().await.unwrap());
        let (public_url, is_a2a) = (deployment.public_url.clone().unwrap(), flow.orders() == [PAUSING]);
        let mut setup = Setup::default()
            .without_worker()
            .options(move |options| options.public_url = public_url.parse().ok())
            .sandbox(|seller| (seller.callback_attempts, seller.callback_retry_ms) = (1200, 100));
        if !matches!(flow, Flow::Poll | Flow::Watch | Flow::Inline | Flow::Resend) {
            setup = setup.slow_polls();
        }
        let world = if is_a2a { setup.a2a() } else { setup }.start().await;

        let (url, protocol) = (world.seller.endpoint.url.as_str(), if is_a2a { "a2a" } else { "mcp" });
        // A purchase is resent only once the seller's list has had this long to show it.
        let poll_interval =
            if matches!(flow, Flow::Inline | Flow::Resend | Flow::PauseA) { "200ms" } else { "1h" };
        deployment.rest = format!(
            "[[principals]]\nid = \"buyer\"\ntenant = {TENANT:?}\ntoken = \"buyer-token\"\nrole = \"buyer\"\n\
             {}poll_interval = {poll_interval:?}\nreview_after = \"1s\"\n{}",
            seller_entry(SELLER, url, protocol, &world.sandbox.token()),
            if flow == Flow::Publish { sink_entry(&sink.url()) } else { String::new() },
        );
        (deployment.schema, deployment.keys) = (world.options.schema.clone(), world.options.keys.clone());
        deployment.lease = lease;
        deployment.save();
        let mut scene = Self { flow, world, deployment, sink, requests: Vec::new() };
        scene.set().await;
        scene
    }

    async fn set(&mut self) {
        let (world, orders) = (&self.world, self.flow.orders());
        if matches!(self.flow, Flow::Inline | Flow::PauseA) {
            let put =
                |order: &&str| (Method::PUT, format!("/v1/operations/{order}?wait=5"), operation(order));
            return self.requests.extend(orders.iter().map(put));
        }
        let bought = world.buy(orders[0]).await;
        match self.flow {
            Flow::Callback => world.sandbox.finish(orders[0], Outcome::Completed).unwrap(),
            Flow::Poll => world.sandbox.finish_silently(orders[0], Outcome::Completed).unwrap(),
            Flow::Watch => world.sandbox.set_status(&bought.media_buy_id.unwrap(), "paused").unwrap(),
            Flow::ResumeFromPauseB => {
                self.answer(1).await;
                for due in world.ledger.work().claim_due(1, 1, &[]).await.unwrap() {
                    world.ledger.work().advance(&due, ()).await.unwrap();
                }
            }
            _ => {}
        }
        if let Some(generation) = self.flow.answers() {
            let body = json!({"token": self.token(generation).await, "input": approval(generation)});
            self.requests.push((Method::POST, format!("/v1/operations/{PAUSING}/resume"), body));
        }
    }

    async fn token(&self, generation: u32) -> String {
        self.world.until(PAUSING, |it| is_in_pause(it, generation)).await;
        self.world.ledger.pause(&self.world.buyer, PAUSING, None).await.unwrap().token
    }

    async fn answer(&self, generation: u32) {
        let (World { ledger, buyer, .. }, token) = (&self.world, self.token(generation).await);
        ledger.resume(buyer, PAUSING, &token, approval(generation)).await.unwrap();
    }

    /// The generation of each input that has reached the seller.
    fn inputs(&self) -> Vec<u32> {
        let resumes = self.world.sandbox.order(PAUSING).unwrap().resumes;
        resumes.iter().map(|request| request["ext"]["approval"].as_f64().unwrap() as u32).collect()
    }

    fn doomed(&self, roles: &str, point: &str, nth: usize) -> Process {
        let mut command = self.deployment.command(&["serve", "--role", roles, "--until-stdin-closes"]);
        command.env("ADCP_LEDGER_FAILPOINT", format!("{point}:{nth}"));
        Process::spawn(command)
    }

    /// Plays the caller until the flow is over, or the process is.
    async fn play(&mut self, process: &mut Process) {
        let api = if self.requests.is_empty() { None } else { Some(buyer_api(process).await) };
        eventually(&format!("the end of {:?}", self.flow), async || {
            if let (Some(api), Some((method, path, body))) = (&api, self.requests.first()) {
                match api.call(method.clone(), path, Some(body)).await {
                    Ok((200..=202, _)) => drop(self.requests.remove(0)),
                    // The answer was stored, and only the word of that was lost.
                    Ok((409, _)) if method == Method::POST => drop(self.requests.remove(0)),
                    Ok((503, _)) | Err(_) => {}
                    Ok(other) => panic!("{path} got {other:?}"),
                }
            }
            (!process.is_running() || (self.requests.is_empty() && self.is_over().await)).then_some(())
        })
        .await;
    }

    async fn is_over(&self) -> bool {
        let World { ledger, buyer, .. } = &self.world;
        let operations = join_all(self.flow.orders().iter().map(|order| self.world.get(order))).await;
        let first = &operations[0];
        match self.flow {
            Flow::Publish => self.world.sql("select count(*) from @.outbox").await == "0",
            Flow::Watch => {
                let buy = ledger.media_buy(buyer, SELLER, first.media_buy_id.as_ref().unwrap()).await;
                buy.unwrap().status.as_deref() == Some("paused")
            }
            Flow::Callback => self.callback_was_acknowledged(),
            Flow::PauseA => is_in_pause(first, 1),
            Flow::ResumeToPauseB => is_in_pause(first, 2) || self.was_cut_off(first),
            _ => operations.iter().all(|it| it.settled) || self.was_cut_off(first),
        }
    }

    fn callback_was_acknowledged(&self) -> bool {
        self.world.sandbox.order("manual-1").unwrap().webhooks.iter().any(|it| it.status == Some(200))
    }

    /// Whether a resume was recorded as sent and never left, which only a person can tell from one that did.
    fn was_cut_off(&self, operation: &OperationView) -> bool {
        self.flow.answers().is_some_and(|generation| !self.inputs().contains(&generation))
            && operation.is(State::NeedsReview)
            && operation.reason_code == Some(Reason::ResumeUnconfirmed)
    }

    async fn check(&self) {
        let (world, orders) = (&self.world, self.flow.orders());
        let first = world.get(orders[0]).await;
        let sent: Vec<_> = (1..=self.flow.answers().unwrap_or(0)).collect();
        match self.flow {
            _ if self.was_cut_off(&first) => {
                assert_eq!(
                    (&self.inputs()[..], world.sandbox.total_purchases()),
                    (&sent[..sent.len() - 1], 0)
                );
                assert!(world.events(PAUSING, "settled").await.is_empty());
            }
            Flow::PauseA | Flow::ResumeToPauseB => {
                assert_eq!((self.inputs(), world.sandbox.total_purchases()), (sent.clone(), 0));
                assert_eq!(world.events(PAUSING, "paused").await.len(), sent.len() + 1);
                assert_eq!(world.sandbox.order(PAUSING).unwrap().executions, sent.len() + 1);
            }
            Flow::Publish => {
                let mut bodies: Vec<_> = self.sink.events().into_iter().map(|event| event.json).collect();
                bodies.dedup();
                assert_eq!(bodies.iter().map(|event| &event["id"]).collect::<Vec<_>>(), ["acme/sync-1"]);
            }
            _ => {
                for order in orders {
                    assert!(!world.ends(order, State::Completed, 1).await.disputed);
                }
            }
        }
        match self.flow {
            Flow::Callback => assert_eq!(first.source, Some(Source::Callback)),
            Flow::Poll => assert_eq!(first.source, Some(Source::Poll)),
            Flow::Readback => assert_eq!(first.source, Some(Source::Readback)),
            Flow::Watch => assert_eq!(world.events(&first.media_buy_id.unwrap(), "changed").await.len(), 1),
            Flow::ResumeFromPauseB if first.settled => assert_eq!(self.inputs(), sent),
            _ => {}
        }
    }

    /// Stores the answer to the first pause, and has a worker die on it.
    async fn kill_resuming_worker(lease: &'static str, point: &str, nth: usize) -> Self {
        let scene = Self::new(Flow::ResumeToPauseB, lease).await;
        scene.answer(1).await;
        assert_eq!(scene.doomed("worker", point, nth).ended().await.signal(), Some(Signal::SIGABRT as i32));
        scene
    }

    /// What a fresh process without a worker shows of the pause, and its answer to a request for the token.
    async fn recover_pause(&self) -> (Value, (u16, Value)) {
        let (calls, fresh) = (self.world.sandbox.totals(), self.deployment.serve("api").await);
        let (api, path) = (buyer_api(&fresh).await, format!("/v1/operations/{PAUSING}"));
        let recovered =
            (api.get(&path).await.1["pause"].take(), api.post(&(path + "/pause"), &json!({})).await);
        assert_eq!(self.world.sandbox.totals(), calls, "the seller was called");
        recovered
    }

    /// Recovers the second pause in a fresh process, answers it, and checks the whole run at the seller.
    async fn finish_from_pause_b(&self) {
        let (_, (status, pause)) = self.recover_pause().await;
        assert_eq!((status, &pause["generation"]), (200, &json!(2)));
        let World { ledger, buyer, .. } = &self.world;
        ledger.resume(buyer, PAUSING, pause["token"].as_str().unwrap(), approval(2)).await.unwrap();
        let _worker = self.deployment.serve("worker").await;
        self.world.ends(PAUSING, State::Completed, 1).await;
        assert_eq!((self.inputs(), self.world.events(PAUSING, "paused").await.len()), (vec![1, 2], 2));
    }

    async fn work_until_pause_b(&self) {
        let mut worker = self.deployment.serve("worker").await;
        self.token(2).await;
        worker.stop(Signal::SIGTERM).await;
    }
}

async fn buyer_api(process: &Process) -> Api {
    let mut api = process.api().await;
    api.token = "buyer-token".into();
    api
}

fn approval(generation: u32) -> Value {
    json!({"ext": {"approval": generation}})
}

fn is_in_pause(operation: &OperationView, generation: u32) -> bool {
    operation.pause.as_ref().is_some_and(|pause| pause.generation == generation)
}

/// Trips each point at its first hit, then its second, and so on until the flow ends without reaching it.
async fn sweep(flow: Flow, points: &[&[&str]]) {
    const ROLES: &str = "api,receiver,worker";
    let trips_of = async |point: &str| {
        for nth in 1.. {
            let mut scene = Scene::new(flow, "2s").await;
            let mut doomed = scene.doomed(ROLES, point, nth);
            scene.play(&mut doomed).await;
            let status =
                if doomed.is_running() { doomed.stop(Signal::SIGTERM).await } else { doomed.ended().await };
            let has_tripped = doomed.logs().contains("fail point tripped");
            if !status.success() {
                assert!(has_tripped, "{point}:{nth} ended with {status}");
                let mut fresh = scene.deployment.serve(ROLES).await;
                scene.play(&mut fresh).await;
                assert!(fresh.stop(Signal::SIGTERM).await.success());
            }
            scene.check().await;
            if !has_tripped {
                assert!(nth > 1, "{flow:?} never reaches {point}");
                return nth - 1;
            }
            println!("{flow:?} survived {point}:{nth}");
        }
        unreachable!()
    };
    let trips: usize = join_all(points.concat().into_iter().map(trips_of)).await.into_iter().sum();
    println!("{flow:?}: {trips} faults");
}

#[tokio::test]
async fn an_inline_buy_survives_a_crash_at_every_step() {
    sweep(Flow::Inline, &[&COMMIT, &SEND]).await;
}

#[tokio::test]
async fn a_resend_survives_a_crash_at_every_step() {
    sweep(Flow::Resend, &[&["after-claim"], &COMMIT, &SEND]).await;
}

#[tokio::test]
async fn a_callback_survives_a_crash_at_every_step() {
    sweep(Flow::Callback, &[&COMMIT]).await;
}

#[tokio::test]
async fn a_poll_survives_a_crash_at_every_step() {
    sweep(Flow::Poll, &[&["after-claim", "after-poll"], &COMMIT]).await;
}

#[tokio::test]
async fn a_readback_survives_a_crash_at_every_step() {
    sweep(Flow::Readback, &[&["after-claim", "after-readback"], &COMMIT]).await;
}

#[tokio::test]
async fn publishing_survives_a_crash_at_every_step() {
    sweep(Flow::Publish, &[&["before-publish", "after-publish", "commit-acknowledgement-lost"]]).await;
}

#[tokio::test]
async fn a_delivery_watch_survives_a_crash_at_every_step() {
    sweep(Flow::Watch, &[&["before-watch", "after-watch"]]).await;
}

#[tokio::test]
async fn reaching_pause_a_survives_a_crash_at_every_step() {
    sweep(Flow::PauseA, &[&COMMIT, &SEND]).await;
}

#[tokio::test]
async fn a_resume_into_pause_b_survives_a_crash_at_every_step() {
    sweep(Flow::ResumeToPauseB, &[&["after-claim"], &COMMIT, &SEND]).await;
}

#[tokio::test]
async fn a_resume_out_of_pause_b_survives_a_crash_at_every_step() {
    sweep(Flow::ResumeFromPauseB, &[&["after-claim"], &COMMIT, &SEND]).await;
}

#[tokio::test]
async fn a_worker_killed_before_it_records_the_resume_leaves_it_to_be_sent_once() {
    let scene = Scene::kill_resuming_worker("3s", "before-commit", 1).await;
    assert_eq!(scene.recover_pause().await.0["generation"], 1);
    scene.work_until_pause_b().await;
    scene.finish_from_pause_b().await;
}

#[tokio::test]
async fn a_worker_killed_before_the_resumes_send_leaves_it_in_review_and_unsent() {
    let scene = Scene::kill_resuming_worker("3s", "before-send", 1).await;
    let (pause, (status, _)) = scene.recover_pause().await;
    assert_eq!((&pause["generation"], &pause["resumable"], status), (&json!(1), &json!(false), 409));
    let _worker = scene.deployment.serve("worker").await;
    let reviewed = scene.world.reaches(PAUSING, State::NeedsReview).await;
    assert_eq!((reviewed.reason_code, scene.inputs()), (Some(Reason::ResumeUnconfirmed), vec![]));
}

#[tokio::test]
async fn a_worker_killed_after_the_resumes_send_is_followed_to_pause_b_without_a_second_send() {
    let scene = Scene::kill_resuming_worker("3s", "after-send", 1).await;
    assert_eq!((&scene.recover_pause().await.0["generation"], scene.inputs()), (&json!(1), vec![1]));
    scene.work_until_pause_b().await;
    scene.finish_from_pause_b().await;
}

#[tokio::test]
async fn a_worker_killed_after_pause_b_is_stored_but_before_anyone_saw_it_loses_nothing() {
    // No renewal comes between the resume's own two commits.
    Scene::kill_resuming_worker("10m", "after-commit", 2).await.finish_from_pause_b().await;
}

#[tokio::test]
async fn a_caller_frozen_past_its_lease_changes_nothing_when_it_wakes() {
    let scene = Scene::new(Flow::Inline, "1s").await;
    let (world, mut caller) = (&scene.world, scene.deployment.serve("api").await);
    world.sandbox.hold_replies();
    assert_eq!(buyer_api(&caller).await.buy("sync-1", 0).await.0, 201);
    world.start_worker();
    crate::support::until("the purchase", || world.sandbox.purchases("sync-1") == 1).await;
    caller.signal(Signal::SIGSTOP);
    world.reaches("sync-1", State::Completed).await;
    world.sandbox.release_replies();
    let winner = world.ledger.wait(&world.buyer, "sync-1", Duration::from_secs(60)).await.unwrap();
    caller.signal(Signal::SIGCONT);
    assert!(caller.stop(Signal::SIGTERM).await.success());
    let last = world.ends("sync-1", State::Completed, 1).await;
    assert_eq!((last.settled_at, last.disputed), (winner.settled_at, false));
}
