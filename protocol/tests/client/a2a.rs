//! Agent cards, both versions and both dialects.

use adcp_ledger_protocol::{
    Failure::*,
    TaskStatus,
    client::{Client, Continuation, Credential, Endpoint, NativePush, Transport, Write, read_push},
};
use bytes::Bytes;
use serde_json::{Value, json};

use crate::mock::*;

const PROFILE: &str = "https://adcontextprotocol.org/extensions/adcp/v3";

fn interface(version: &str) -> Value {
    json!({"url": "/rpc", "protocolBinding": "JSONRPC", "protocolVersion": version, "tenant": "east"})
}

pub async fn agent(card: Value) -> Seller {
    Seller::answering(CARD, move |_| respond(200, card.clone())).await
}

/// The request that resumes a Task with push, without its random message id.
async fn resumed(seller: &Seller) -> Call {
    let push = Some(NativePush { url: "https://buyer.example/push", secret: "s" });
    let continues = Some(Continuation { task_id: "t1", context_id: "c1" });
    let reply = seller.a2a_client().write(Write { push, continues, ..buy() }).await.unwrap();
    assert_eq!(reply.payload, Some(json!({"media_buy_id": "mb-1"})));
    let mut call = seller.calls(BUY).remove(0);
    assert!(call.raw.contains(FROZEN));
    assert!(call.body["params"]["message"].as_object_mut().unwrap().remove("messageId").is_some());
    call
}

fn frozen() -> Value {
    serde_json::from_str(FROZEN).unwrap()
}

#[tokio::test]
async fn version_1_is_preferred_and_the_profile_is_used_where_it_is_listed() {
    let capabilities = json!({"pushNotifications": true, "extensions": [{"uri": PROFILE}]});
    let interfaces = [interface("0.3"), interface("1.0")];
    let call =
        resumed(&agent(json!({"supportedInterfaces": interfaces, "capabilities": capabilities})).await).await;
    assert_eq!(["a2a-version", "a2a-extensions"].map(|name| call.header(name)), [Some("1.0"), Some(PROFILE)]);
    let parts = json!([{"data": {"skill": BUY, "input": frozen()}}]);
    let authentication = json!({"scheme": "Bearer", "credentials": "s"});
    let push = json!({"url": "https://buyer.example/push", "token": "s", "authentication": authentication});
    let expected = json!({
        "tenant": "east",
        "message": {"role": "ROLE_USER", "taskId": "t1", "contextId": "c1", "parts": parts},
        "configuration": {"taskPushNotificationConfig": push},
    });
    assert_eq!((&call.body["method"], &call.body["params"]), (&json!("SendMessage"), &expected));
}

#[tokio::test]
async fn a_plain_card_gets_parameters_and_no_push() {
    let call = resumed(&agent(json!({"supportedInterfaces": [interface("1.0")]})).await).await;
    assert_eq!(call.header("a2a-extensions"), None);
    assert_eq!(call.body["params"]["message"]["parts"][0]["data"]["parameters"], frozen());
    assert_eq!(call.body["params"]["configuration"], json!({}));
}

#[tokio::test]
async fn an_old_card_at_the_old_location_is_spoken_to_in_0_3() {
    let card =
        json!({"url": "/", "capabilities": {"pushNotifications": true, "extensions": [{"uri": PROFILE}]}});
    let call =
        resumed(&Seller::answering("/.well-known/agent.json", move |_| respond(200, card.clone())).await)
            .await;
    assert_eq!(["a2a-version", "a2a-extensions"].map(|name| call.header(name)), [None, None]);
    let parts = json!([{"kind": "data", "data": {"skill": BUY, "parameters": frozen()}}]);
    let authentication = json!({"schemes": ["Bearer"], "credentials": "s"});
    let push = json!({"url": "https://buyer.example/push", "token": "s", "authentication": authentication});
    let expected = json!({
        "message": {"kind": "message", "role": "user", "taskId": "t1", "contextId": "c1", "parts": parts},
        "configuration": {"blocking": true, "pushNotificationConfig": push},
    });
    assert_eq!((&call.body["method"], &call.body["params"]), (&json!("message/send"), &expected));
}

#[tokio::test]
async fn the_hosts_card_stands_in_for_a_missing_one_only_if_it_is_the_same_agents() {
    for (code, served, works) in
        [(404, "/east/rpc", true), (503, "/east", false), (404, "/", false), (404, "/eastern", false)]
    {
        let seller = Seller::start(move |call| match call.name.as_str() {
            CARD => Some(respond(200, json!({"url": served}))),
            path => path.starts_with("/east/").then(|| status(code)),
        })
        .await;
        let endpoint = Endpoint { transport: Transport::A2a, ..endpoint(seller.url.join("east").unwrap()) };
        assert_eq!(Client::new(endpoint).prepare().await.is_ok(), works, "{served}");
    }
}

#[tokio::test]
async fn a_url_that_names_a_card_is_that_card_and_no_other() {
    const OWN: &str = "/sports/.well-known/agent-card.json";
    for is_there in [true, false] {
        let own = json!({"supportedInterfaces": [{"url": "/sports", "protocolVersion": "1.0"}]});
        let seller = Seller::start(move |call| match call.name.as_str() {
            CARD => Some(respond(200, json!({"url": "/"}))),
            OWN => is_there.then(|| respond(200, own.clone())),
            _ => None,
        })
        .await;
        let endpoint = Endpoint { transport: Transport::A2a, ..endpoint(seller.url.join(OWN).unwrap()) };
        assert_eq!(Client::new(endpoint).write(buy()).await.is_ok(), is_there);
        assert!(seller.calls(CARD).is_empty());
        assert!(seller.calls(BUY).iter().all(|call| call.body["method"] == "SendMessage"));
    }
}

#[tokio::test]
async fn a_card_cannot_send_us_to_another_origin() {
    let elsewhere = Seller::start(|_| None).await;
    let seller = agent(json!({"url": elsewhere.url})).await;
    assert_fails!(seller.a2a_client().write(buy()).await, NotSent(why) if why.contains("credential may go only"));
    let anonymous = Endpoint { credential: Credential::None, ..seller.a2a_client().endpoint().clone() };
    assert_fails!(Client::new(anonymous).write(buy()).await, NotSent(why) if why.contains("HTTPS"));
    assert!(elsewhere.calls(CAPABILITIES).is_empty());
}

#[tokio::test]
async fn skills_name_the_poll_tool_and_get_task_accepts_only_the_task_asked_for() {
    let seller =
        agent(json!({"supportedInterfaces": [interface("1.0")], "skills": [{"id": "tasks/get"}]})).await;
    let client = seller.a2a_client();
    assert_eq!(client.poll_tool().await.unwrap(), Some("tasks/get"));
    assert_eq!(client.get_task("t1").await.unwrap().native.unwrap().state, TaskStatus::Completed);
    assert_eq!(seller.calls("GetTask")[0].body["params"], json!({"id": "t1", "tenant": "east"}));
    assert_fails!(client.get_task("t2").await, Broken { .. });
}

#[test]
fn a_push_gives_its_task_in_every_shape() {
    let read = |body: Value| read_push(Bytes::new(), body).and_then(|reply| reply.native);
    let (old, new) = (json!({"state": "input-required"}), json!({"state": "TASK_STATE_INPUT_REQUIRED"}));
    for (body, state) in [
        (json!({"kind": "task", "id": "t1", "status": old}), TaskStatus::InputRequired),
        (json!({"kind": "status-update", "taskId": "t1", "status": old}), TaskStatus::InputRequired),
        (json!({"kind": "artifact-update", "taskId": "t1", "artifact": {}}), TaskStatus::Unknown),
        (json!({"task": {"id": "t1", "status": new}}), TaskStatus::InputRequired),
        (json!({"statusUpdate": {"taskId": "t1", "status": new}}), TaskStatus::InputRequired),
        (json!({"artifactUpdate": {"taskId": "t1", "status": new}}), TaskStatus::Unknown),
        (json!({"message": {"taskId": "t1", "parts": []}}), TaskStatus::Unknown),
    ] {
        let task = read(body).unwrap();
        assert_eq!((task.id.as_deref(), task.state), (Some("t1"), state));
    }
    for body in
        [json!({"task": {"task": {"id": "t1"}}}), json!({"task_id": "a", "status": "failed"}), json!([])]
    {
        assert_eq!(read(body), None);
    }

    let pause = |text: &str| {
        let status = json!({"state": "input-required", "message": {"parts": [{"text": text}]}});
        read(json!({"id": "t1", "metadata": {"revision": 3.0}, "status": status})).unwrap()
    };
    assert_eq!((pause("a").revision, pause("a").text.as_deref()), (Some(3), Some("a")));
    assert_ne!(pause("a").status_digest, pause("b").status_digest);
}
