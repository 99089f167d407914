//! Agents' own callbacks.

use std::sync::{Arc, Mutex};

use adcp_ledger_core::protocol::webhook::{Request, verify_bearer, verify_hmac};
use adcp_ledger_gateway::Gateway;
use adcp_ledger_worker::Worker;
use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::{Agent, configure, plan, start};
use crate::support::{Setup, World, api::send, eventually, world::principals};

pub const SECRET: &str = "the-agents-own-secret-0123456789abcdef";

#[derive(Clone)]
pub struct Heard {
    pub url: String,
    pub headers: HeaderMap,
    pub body: String,
}

/// An agent's callback endpoint, which answers its first few requests with 503.
pub struct Hooks {
    pub url: String,
    heard: Arc<Mutex<Vec<Heard>>>,
}

impl Hooks {
    pub async fn start(refusals: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let hooks = Self { url: format!("{origin}/hooks"), heard: Arc::default() };
        let heard = hooks.heard.clone();
        let hear = async move |uri: Uri, headers: HeaderMap, body: String| {
            let mut heard = heard.lock().unwrap();
            heard.push(Heard { url: format!("{origin}{uri}"), headers, body });
            if heard.len() <= refusals { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(hear)).into_future());
        hooks
    }

    /// Waits for a request, counted from 0.
    pub async fn nth(&self, n: usize) -> Heard {
        eventually("a callback", async || self.heard.lock().unwrap().get(n).cloned()).await
    }
}

async fn with_hooks(refusals: usize) -> (World, Agent, Hooks) {
    let ((world, agent), hooks) = (start(Setup::default()).await, Hooks::start(refusals).await);
    let mut principals = principals();
    principals[0].callback_urls = vec![hooks.url.parse().unwrap()];
    configure(&world, principals, |_| {});
    let callbacks = Gateway::new(world.fresh(), world.directory.clone()).callbacks();
    tokio::spawn(Worker::new(world.fresh()).stream(callbacks).run(world.shutdown.clone()));
    (world, agent, hooks)
}

fn calling_back(order: &str, config: Value) -> Value {
    let mut request = plan(order);
    (request["push_notification_config"], request["context"]) = (config, json!({"order": order}));
    request
}

#[tokio::test]
async fn a_callback_is_repeated_unchanged_until_it_is_taken_in_the_mode_that_was_registered() {
    let (world, agent, hooks) = with_hooks(1).await;
    let config = |scheme: &str| {
        let authentication = json!({"schemes": [scheme], "credentials": SECRET});
        json!({"url": hooks.url, "operation_id": "mine", "token": "the-token-to-echo", "authentication": authentication})
    };
    let bought = agent.write("buy_products", &calling_back("async-1", config("HMAC-SHA256"))).await;
    let (first, second) = (hooks.nth(0).await, hooks.nth(1).await);
    assert_eq!(first.body, second.body);
    let body: Value = serde_json::from_str(&second.body).unwrap();
    assert_eq!(
        (&body["operation_id"], &body["token"], &body["result"]),
        (&json!("mine"), &json!("the-token-to-echo"), &bought)
    );
    verify_hmac(&request(&second), SECRET, jiff::Timestamp::now()).unwrap();

    agent
        .rpc(
            "tools/call",
            json!({"name": "buy_products", "arguments": calling_back("fail-1", config("Bearer"))}),
        )
        .await;
    let third = hooks.nth(2).await;
    verify_bearer(&request(&third), SECRET).unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(&third.body).unwrap()["result"]["errors"][0]["code"],
        "POLICY_VIOLATION"
    );

    let id = body["task_id"].as_str().unwrap().strip_prefix("ledger:").unwrap();
    let shown = json!([world.get(id).await, world.story(id).await, world.all_events().await]).to_string();
    assert!(!shown.contains(SECRET) && !shown.contains(&hooks.url), "{shown}");
}

fn request(heard: &Heard) -> Request<'_> {
    Request { method: "POST", url: &heard.url, headers: &heard.headers, body: heard.body.as_bytes() }
}

#[tokio::test]
async fn only_a_url_that_the_principal_lists_is_registered() {
    let (world, agent, hooks) = with_hooks(0).await;
    let (url, origin) = (&hooks.url, hooks.url.trim_end_matches("/hooks"));
    let with_user = url.replace("://", "://someone@");
    for other in
        [format!("{url}-2"), format!("{url}/../admin"), format!("{url}/..%2Fadmin"), origin.into(), with_user]
    {
        let error = agent
            .refused("buy_products", &calling_back("async-1", json!({"url": other})), "INVALID_REQUEST")
            .await;
        assert_eq!(error["field"], "push_notification_config.url", "{other}");
    }
    let request = calling_back("async-1", json!({"url": url}));
    Agent { token: "colleague-token".into(), ..agent }
        .refused("buy_products", &request, "INVALID_REQUEST")
        .await;
    assert!(world.sandbox.order("async-1").is_none());
}

#[tokio::test]
async fn the_capabilities_lead_to_the_key_that_signs() {
    let (world, _, _) = with_hooks(0).await;
    let agent = Agent::of(&world, |gateway| gateway.public_url("https://ledger.example".parse().ok())).await;
    let fetch = async |url: &Value| {
        let url =
            url.as_str().unwrap().replace("https://ledger.example", agent.url.trim_end_matches("/mcp/news"));
        send(reqwest::Client::new().get(url)).await.expect(200)
    };
    let capabilities = agent.call("get_adcp_capabilities", &json!({})).await;
    let brand = fetch(&capabilities["identity"]["brand_json_url"]).await;
    assert_eq!(brand["agents"][0]["url"], "https://ledger.example/mcp/news");
    let key = &fetch(&brand["agents"][0]["jwks_uri"]).await["keys"][0];
    assert_eq!((&key["crv"], key.get("d")), (&json!("Ed25519"), None));
}
