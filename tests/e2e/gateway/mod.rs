//! The gateway, as agents meet it.

mod callbacks;
mod clients;
mod limits;
mod reads;
mod storyboards;
mod transport;
mod writes;

use std::time::Duration;

use adcp_ledger_core::{Principal, Seller, Tenants, protocol::net::http_client};
use adcp_ledger_gateway::Gateway;
use adcp_ledger_sandbox::samples;
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::support::{PATIENCE, SELLER, Setup, TENANT, World, api::send, eventually, world::principals};

/// A plain MCP client of one gateway.
#[derive(Clone)]
struct Agent {
    url: String,
    token: String,
}

impl Agent {
    fn new(origin: &str, token: &str) -> Self {
        Self { url: format!("{origin}/mcp/{SELLER}"), token: token.into() }
    }

    /// Serves a gateway through a handle of its own, as another replica would.
    async fn of(world: &World, edit: impl FnOnce(Gateway) -> Gateway) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let agent = Self::new(&format!("http://{}", listener.local_addr().unwrap()), "buyer-token");
        let gateway = edit(Gateway::new(world.fresh(), world.directory.clone()));
        tokio::spawn(adcp_ledger_http::serve(listener, gateway.router(), world.shutdown.clone()));
        agent
    }

    fn post(&self) -> RequestBuilder {
        http_client().post(&self.url).bearer_auth(&self.token).timeout(PATIENCE)
    }

    async fn rpc(&self, method: &str, params: Value) -> Value {
        send(self.post().json(&message(method, params))).await.expect(200)["result"].take()
    }

    /// The AdCP response of a call that is no error.
    async fn call(&self, tool: &str, arguments: &Value) -> Value {
        let mut result = self.rpc("tools/call", json!({"name": tool, "arguments": arguments})).await;
        assert_ne!(result["isError"], true, "{result}");
        result["structuredContent"].take()
    }

    /// The AdCP error of a call that is refused with this code.
    async fn refused(&self, tool: &str, arguments: &Value, code: &str) -> Value {
        let mut result = self.rpc("tools/call", json!({"name": tool, "arguments": arguments})).await;
        let error = result["structuredContent"]["adcp_error"].take();
        assert_eq!((&result["isError"], &error["code"]), (&json!(true), &json!(code)), "{result}");
        error
    }

    /// Polls a task until it meets a condition.
    async fn poll_until(&self, submitted: &Value, holds: impl Fn(&Value) -> bool) -> Value {
        let poll =
            json!({"task_id": submitted["task_id"].as_str().expect("it is a task"), "include_result": true});
        eventually("the task", async || Some(self.call("get_task_status", &poll).await).filter(&holds)).await
    }

    /// The response to a write, polled for if need be.
    async fn write(&self, tool: &str, request: &Value) -> Value {
        match self.call(tool, request).await {
            task if task["status"] == "submitted" => {
                self.poll_until(&task, |task| task["status"] != "submitted").await["result"].take()
            }
            response => response,
        }
    }
}

fn message(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params})
}

/// Gives the seller's entry to the one tenant, since a shared entry is not served.
fn configure(world: &World, principals: Vec<Principal>, edit: impl FnOnce(&mut Seller)) {
    let mut seller = world.seller.clone();
    edit(&mut seller);
    world.directory.replace(principals, vec![(Tenants::one(TENANT), seller)]).unwrap();
}

/// A world, and a gateway that does not wait long.
async fn start(setup: Setup) -> (World, Agent) {
    let world = setup.start().await;
    configure(&world, principals(), |_| {});
    let agent = Agent::of(&world, |gateway| gateway.patience(Duration::from_millis(300))).await;
    (world, agent)
}

fn keyed(mut request: Value) -> Value {
    request["idempotency_key"] = uuid::Uuid::new_v4().to_string().into();
    request
}

/// A new plan for an order. The order's prefix picks the seller's behaviour.
fn plan(order: &str) -> Value {
    keyed(samples::buy(order))
}

fn operation_id(submitted: &Value) -> &str {
    submitted["task_id"].as_str().unwrap().strip_prefix("ledger:").unwrap()
}
