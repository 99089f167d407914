//! Writes and their tasks, judged by the seller's count.

use adcp_ledger_core::{Ledger, Source, State, protocol::Release};
use adcp_ledger_gateway::Gateway;
use adcp_ledger_sandbox::{Outcome, samples};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{Agent, keyed, operation_id, plan, start};
use crate::support::{Setup, process::reserve_port};

#[tokio::test]
async fn a_retry_is_a_replay_at_any_replica_and_other_content_is_a_conflict() {
    let (world, agent) = start(Setup::default()).await;
    let mut request = plan("sync-1");
    request["context"] = json!({"trace": "t-1"});
    let mut bought = agent.write("buy_products", &request).await;
    assert_eq!(bought["context"], json!({"trace": "t-1"}));
    Release::V3_2.tool("buy_products").unwrap().check_response(&bought).unwrap();

    world.sandbox.forget_keys();
    let replica = Agent::of(&world, |gateway| gateway).await;
    request["context"] = json!({"trace": "t-2"});
    (bought["replayed"], bought["context"]) = (true.into(), request["context"].clone());
    assert_eq!(replica.call("buy_products", &request).await, bought);
    request["purchases"][0]["budget"] = 2000.into();
    replica.refused("buy_products", &request, "IDEMPOTENCY_CONFLICT").await;
    assert_eq!((world.sandbox.total_purchases(), world.sandbox.order("sync-1").unwrap().calls), (1, 1));

    let key = request["idempotency_key"].as_str().unwrap();
    let events = world.all_events().await;
    assert!(!events.is_empty() && !json!(events).to_string().contains(key));
}

#[tokio::test]
async fn racing_plans_for_one_order_buy_once_and_are_told_what_exists() {
    let (world, agent) = start(Setup::default()).await;
    let place = async |budget: u32| {
        let mut request = plan("manual-1");
        request["purchases"][0]["budget"] = budget.into();
        let call = json!({"name": "buy_products", "arguments": request});
        agent.rpc("tools/call", call).await["structuredContent"].take()
    };
    let (placed, refused): (Vec<_>, Vec<_>) =
        join_all((1000..1008).map(place)).await.into_iter().partition(|it| it["status"] == "submitted");
    assert_eq!(placed.len(), 1);
    for error in refused.iter().map(|it| &it["adcp_error"]) {
        assert_eq!(
            (&error["recovery"], &error["details"]["task_id"]),
            (&json!("terminal"), &placed[0]["task_id"])
        );
    }
    world.reaches(operation_id(&placed[0]), State::Submitted).await;
    world.sandbox.finish("manual-1", Outcome::Completed).unwrap();
    let task = agent.poll_until(&placed[0], |task| task["status"] == "completed").await;
    assert_eq!((&task["task_type"], task["result"].get("context")), (&json!("buy_products"), None));

    let error = agent.refused("buy_products", &plan("manual-1"), "POLICY_VIOLATION").await;
    assert_eq!(error["details"]["media_buy_id"], task["result"]["media_buy_id"]);
    assert!(["natural", "after", "new "].iter().all(|hint| !error.to_string().contains(hint)), "{error}");
    assert_eq!(world.sandbox.total_purchases(), 1);
}

#[tokio::test]
async fn an_agent_can_name_its_order_itself() {
    let (world, agent) = start(Setup::default()).await;
    let named = |order: &str, key: Value| {
        let mut request = plan(order);
        request["context"] = json!({"adcp_ledger": {"natural_key": key}});
        request
    };
    agent.write("buy_products", &named("sync-1", "line-1".into())).await;
    agent.write("buy_products", &named("sync-1", "line-2".into())).await;
    agent.refused("buy_products", &named("sync-2", "Line-1".into()), "POLICY_VIOLATION").await;
    for bad in [json!(7), json!("")] {
        let error = agent.refused("buy_products", &named("sync-3", bad), "INVALID_REQUEST").await;
        assert_eq!(error["field"], "context.adcp_ledger.natural_key");
    }
    assert_eq!(world.sandbox.total_purchases(), 2);
}

#[tokio::test]
async fn the_sellers_refusal_is_the_answer_and_frees_the_order() {
    let (world, _) = start(Setup::default()).await;
    let agent = Agent::of(&world, |gateway| gateway).await;
    let request = plan("reject-1");
    let error = agent.refused("buy_products", &request, "BUDGET_TOO_LOW").await;
    assert_eq!(agent.refused("buy_products", &request, "BUDGET_TOO_LOW").await, error);
    agent.refused("buy_products", &plan("reject-1"), "BUDGET_TOO_LOW").await;

    let impatient = Agent::of(&world, |gateway| gateway.patience(Default::default())).await;
    for (order, status) in
        [("fail-1", "failed"), ("task_canceled-1", "canceled"), ("task_rejected-1", "rejected")]
    {
        let submitted = impatient.call("buy_products", &plan(order)).await;
        let task = agent.poll_until(&submitted, |task| task["status"] != "submitted").await;
        assert!(task["status"] == status && task["error"]["message"].is_string(), "{task}");
    }
    assert_eq!(world.sandbox.total_purchases(), 0);
}

#[tokio::test]
async fn doubt_is_a_task_and_never_an_error() {
    let setup =
        Setup::default().quick_review().sandbox(|it| it.disabled_tools = vec!["get_media_buys".into()]);
    let (world, agent) = start(setup).await;
    let request = plan("garble-1");
    let submitted = agent.call("buy_products", &request).await;
    let says = |task: &Value, words| task["message"].as_str().unwrap().contains(words);
    let task = agent.poll_until(&submitted, |task| says(task, "a person to find out")).await;
    assert_eq!(task["status"], "submitted");
    assert_eq!(agent.call("buy_products", &request).await["task_id"], submitted["task_id"]);
    agent.refused("buy_products", &plan("garble-1"), "POLICY_VIOLATION").await;
    assert_eq!(world.sandbox.total_purchases(), 1);
}

#[tokio::test]
async fn a_pause_is_answered_by_a_person_and_the_task_goes_on() {
    let (world, agent) = start(Setup::default().a2a()).await;
    let submitted = agent.call("buy_products", &plan("pause-1")).await;
    let asks = |task: &Value| task["message"].as_str().unwrap().contains("answer the seller's question");
    assert_eq!(agent.poll_until(&submitted, asks).await["status"], "submitted");
    let api = crate::support::api::Api::start(&world).await;
    let path = format!("/v1/operations/{}", operation_id(&submitted));
    let pause = api.post("buyer", &format!("{path}/pause"), json!({})).await.expect(200);
    api.post("buyer", &format!("{path}/resume"), json!({"token": pause["token"], "input": {}})).await;
    agent.poll_until(&submitted, |task| task["status"] == "completed").await;
    assert_eq!(world.get(operation_id(&submitted)).await.source, Some(Source::Resume));
    assert_eq!(world.sandbox.total_purchases(), 1);
}

#[tokio::test]
async fn a_task_is_known_by_each_polls_name_and_only_at_its_own_seller() {
    let (world, agent) = start(Setup::default()).await;
    let submitted = agent.call("buy_products", &plan("manual-1")).await;
    let poll = json!({"task_id": submitted["task_id"], "context": {"poll": 1}});
    for name in ["get_task_status", "tasks/get", "tasks_get", "get_task"] {
        let task = agent.call(name, &poll).await;
        assert_eq!((&task["status"], &task["context"]), (&json!("submitted"), &poll["context"]));
    }
    let mut other = world.seller.clone();
    other.id = "other".into();
    let tenants = adcp_ledger_core::Tenants::one;
    let sellers = vec![(tenants("acme"), other), (tenants("globex"), world.seller.clone())];
    world.directory.replace(crate::support::world::principals(), sellers).unwrap();
    let elsewhere = Agent { url: agent.url.replace("/news", "/other"), ..agent.clone() };
    for stranger in [elsewhere, Agent { token: "rival-token".into(), ..agent }] {
        stranger.refused("get_task_status", &poll, "REFERENCE_NOT_FOUND").await;
        stranger.refused("get_task_status", &json!({"task_id": "ledger:\0"}), "REFERENCE_NOT_FOUND").await;
    }
}

#[tokio::test]
async fn a_bad_argument_is_named_and_nothing_is_stored() {
    let (world, agent) = start(Setup::default().without_worker()).await;
    for (pointer, value, field) in [
        ("/idempotency_key", json!(null), "idempotency_key"),
        ("/idempotency_key", json!("short"), "idempotency_key"),
        ("/purchases/0/budget", json!(-1), "purchases[0].budget"),
        ("/end_time", json!("tomorrow"), "end_time"),
        ("/account", json!("acct-1"), "account"),
    ] {
        let mut request = plan("sync-1");
        *request.pointer_mut(pointer).unwrap() = value;
        assert_eq!(agent.refused("buy_products", &request, "INVALID_REQUEST").await["field"], field);
    }
    assert_eq!(world.sql("select count(*) from @.operations").await, "0");
}

#[tokio::test]
async fn an_older_seller_is_written_to_in_its_own_release() {
    let setup = Setup::default().sandbox(|it| it.releases = vec![Release::V3_0]);
    let (world, agent) = start(setup.seller(|it| it.endpoint.release = Release::V3_0)).await;
    agent.refused("buy_products", &plan("sync-1"), "UNSUPPORTED_FEATURE").await;
    let bought = agent.write("create_media_buy", &keyed(samples::create_media_buy("sync-1"))).await;
    Release::V3_0.tool("create_media_buy").unwrap().check_response(&bought).unwrap();
    assert_eq!(world.sandbox.total_purchases(), 1);
}

#[tokio::test]
async fn without_the_database_a_write_is_refused_as_retryable_and_reads_go_on() {
    let (world, _) = start(Setup::default().without_worker()).await;
    let ((closed, _reserved), mut options) = (reserve_port(), world.options.clone());
    options.database_url = format!("postgres://nobody@{closed}/none");
    let ledger = Ledger::new(options, world.directory.clone()).unwrap();
    let agent = Agent::of(&world, |_| Gateway::new(ledger, world.directory.clone())).await;
    assert_eq!(
        agent.refused("buy_products", &plan("sync-1"), "SERVICE_UNAVAILABLE").await["recovery"],
        "transient"
    );
    agent.call("list_products", &json!({})).await;
    assert!(world.sandbox.order("sync-1").is_none());
}

#[tokio::test]
async fn an_agent_lists_its_own_tasks() {
    let (_world, agent) = start(Setup::default()).await;
    agent.write("buy_products", &plan("sync-1")).await;
    let open = agent.call("buy_products", &plan("manual-1")).await;
    let first = agent.call("list_tasks", &json!({"pagination": {"max_results": 1}})).await;
    assert_eq!(first["tasks"][0]["task_id"], open["task_id"]);
    let next =
        agent.call("list_tasks", &json!({"pagination": {"cursor": first["pagination"]["cursor"]}})).await;
    assert_eq!(
        (&next["tasks"][0]["status"], &next["pagination"]),
        (&json!("completed"), &json!({"has_more": false}))
    );
    let waiting = agent.call("list_tasks", &json!({"filters": {"statuses": ["submitted"]}})).await;
    assert_eq!(waiting["tasks"], first["tasks"]);
    let colleague = Agent { token: "colleague-token".into(), ..agent };
    assert_eq!(colleague.call("list_tasks", &json!({})).await["tasks"], json!([]));
}

#[tokio::test]
async fn the_sellers_cancellation_frees_a_derived_key_and_not_a_named_one() {
    let (world, agent) = start(Setup::default()).await;
    let named = || {
        let mut request = plan("sync-2");
        request["context"] = json!({"adcp_ledger": {"natural_key": "order-2"}});
        request
    };
    for request in [plan("sync-1"), named()] {
        let bought = agent.write("buy_products", &request).await;
        let (account, id) = (&request["account"], &bought["media_buy_id"]);
        let cancel = json!({"account": account, "media_buy_id": id, "revision": 1, "canceled": true});
        assert_eq!(agent.write("control_media_buy", &keyed(cancel)).await["media_buy_status"], "canceled");
    }
    agent.write("buy_products", &plan("sync-1")).await;
    agent.refused("buy_products", &plan("sync-1"), "POLICY_VIOLATION").await;
    agent.refused("buy_products", &named(), "POLICY_VIOLATION").await;
    assert_eq!(["sync-1", "sync-2"].map(|order| world.sandbox.purchases(order)), [2, 1]);
}

#[tokio::test]
async fn an_accepted_amendment_is_a_change_to_its_buy() {
    let (world, agent) = start(Setup::default()).await;
    let id = agent.write("buy_products", &plan("sync-1")).await["media_buy_id"].take();
    let mut request = samples::request(Release::V3_2.tool("accept_proposal").unwrap());
    request["proposal_id"] = format!("cancel:{}", id.as_str().unwrap()).into();
    request["context"] = json!({"adcp_ledger": {"media_buy_id": id}});
    assert_eq!(agent.write("accept_proposal", &request).await["media_buy_id"], id);
    assert_eq!((world.sandbox.total_purchases(), &*world.sandbox.buys()[0].status), (1, "canceled"));
}
