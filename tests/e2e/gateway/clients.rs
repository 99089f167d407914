//! Clients that we did not write: the official TypeScript and Python SDKs, and the official MCP client.

use std::{path::Path, process::Stdio};

use adcp_ledger_sandbox::{Seller, SellerOptions};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::{
    Agent,
    callbacks::{Hooks, SECRET},
    keyed, plan,
};
use crate::support::{
    PATIENCE, SELLER,
    process::{Deployment, Process, Signal, TOKEN, seller_entry},
    until,
};

/// A client's process, and a deployment for it to buy through.
struct Run {
    client: &'static str,
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
    seller: Seller,
    hooks: Hooks,
    deployment: Deployment,
    api: Process,
    url: String,
    _others: Process,
}

impl Run {
    async fn start(client: &'static str, mut command: Command, script: &str) -> Self {
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(script));
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        let seller = Seller::start(SellerOptions::default()).await.unwrap();
        let hooks = Hooks::start(0).await;
        let entry = seller_entry(SELLER, &seller.mcp_url(), "mcp", &seller.token());
        // The first line continues the principal's entry.
        let rest = format!("callback_urls = [{:?}]\n{entry}poll_interval = \"100ms\"", hooks.url);
        let mut deployment = Deployment::new(&rest).await;
        deployment.lease = "1s";
        deployment.save();
        let (api, _others) = tokio::join!(deployment.serve("api"), deployment.serve("receiver,worker"));
        let url = Agent::new(&api.url("api").await, TOKEN).url;
        let mut run = Self { client, child, answers, seller, hooks, deployment, api, url, _others };
        assert_eq!(run.hear().await, "ready");
        run
    }

    async fn tell(&mut self, mut command: Value) {
        (command["client"], command["url"], command["token"]) =
            (self.client.into(), json!(self.url), TOKEN.into());
        self.child.stdin.as_mut().unwrap().write_all(format!("{command}\n").as_bytes()).await.unwrap();
    }

    async fn hear(&mut self) -> Value {
        let line = tokio::time::timeout(3 * PATIENCE, self.answers.next_line()).await;
        serde_json::from_str(&line.expect("the client is silent").unwrap().expect("the client has ended"))
            .unwrap()
    }

    /// The typed result of a call, after any polls, or else `{adcp_error}`.
    async fn attempt(&mut self, tool: &str, request: &Value) -> Value {
        self.tell(json!({"tool": tool, "request": request})).await;
        self.hear().await
    }

    async fn call(&mut self, tool: &str, request: Value) -> Value {
        let response = self.attempt(tool, &request).await;
        assert!(response.get("adcp_error").is_none(), "{tool} by {}: {response}", self.client);
        response
    }

    fn bought(&self, order: &str) -> String {
        assert_eq!(self.seller.purchases(order), 1, "{order}");
        self.seller.order(order).unwrap().media_buy_ids[0].clone()
    }

    /// From discovery to delivery. The buy's reply is garbled, so it is settled by readback.
    async fn campaign(&mut self) {
        let (account, order) = (json!({"account_id": "acct-1"}), format!("garble-{}", self.client));
        let feed = self.call("list_products", json!({"account": account})).await;
        let mut request = plan(&order);
        request["purchases"][0]["product_id"] = feed["products"][1]["product_id"].clone();
        let bought = self.call("buy_products", request).await;
        let (id, package) = (self.bought(&order), &bought["purchase_bindings"][0]["package_id"]);
        assert_eq!(bought["media_buy_id"], id);

        let image =
            json!({"asset_type": "image", "url": "https://cdn.example/a.png", "width": 300, "height": 250});
        let creative =
            json!({"creative_id": order, "name": "A", "format_kind": "image", "assets": {"image": image}});
        let assignments = json!([{"creative_id": order, "package_id": package}]);
        let upload = json!({"account": account, "creatives": [creative], "assignments": assignments});
        assert_eq!(self.call("sync_creatives", keyed(upload)).await["creatives"][0]["action"], "created");

        let query = json!({"account": account, "media_buy_ids": [id]});
        let mut revision =
            self.call("get_media_buys", query.clone()).await["media_buys"][0]["revision"].take();
        for (member, value) in
            [("packages", json!([{"package_id": package, "budget": 1500}])), ("paused", json!(true))]
        {
            let change = json!({"account": account, "media_buy_id": id, "revision": revision, member: value});
            revision = self.call("control_media_buy", keyed(change)).await["revision"].take();
        }
        let buy = self.seller.buy(&id).unwrap();
        assert_eq!((&*buy.status, buy.budget), ("paused", 1500.0));

        self.seller.set_delivery(&id, 12.5, 1000).unwrap();
        let delivery = self.call("get_media_buy_delivery", query).await;
        assert_eq!(delivery["media_buy_deliveries"][0]["totals"]["spend"], 12.5);
    }

    /// The gateway dies after the seller has booked, and before it has heard so.
    async fn crash(&mut self) {
        let order = format!("sync-{}", self.client);
        let request = plan(&order);
        self.seller.hold_replies();
        self.tell(json!({"tool": "buy_products", "request": request})).await;
        until("the seller to book", || self.seller.purchases(&order) > 0).await;
        self.api.stop(Signal::SIGKILL).await;
        assert!(self.hear().await.get("adcp_error").is_some());
        self.seller.release_replies();
        self.api = self.deployment.serve("api").await;
        self.url = Agent::new(&self.api.url("api").await, TOKEN).url;

        let refusal = self.attempt("buy_products", &plan(&order)).await;
        assert_eq!(refusal["adcp_error"]["details"]["reason"], "already_ordered", "{refusal}");
        assert_eq!(self.call("buy_products", request).await["media_buy_id"], self.bought(&order));
    }

    /// The SDK's own receiver verifies the `nth` callback: by the gateway's key, or else by `secret`.
    async fn called_back(&mut self, nth: usize, secret: Option<&str>) {
        let order = format!("manual-hook-{nth}");
        let mut command =
            json!({"tool": "buy_products", "request": plan(&order), "callback": self.hooks.url});
        command["jwks"] = self.api.api().await.get("/.well-known/jwks.json").await.1;
        if let Some(secret) = secret {
            command["secret"] = secret.into();
        }
        self.tell(command.clone()).await;
        let submitted = self.hear().await;
        assert_eq!(submitted["status"], "submitted", "{submitted}");
        self.seller.finish(&order, adcp_ledger_sandbox::Outcome::Completed).unwrap();
        let heard = self.hooks.nth(nth).await;
        command["headers"] =
            heard.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
        (command["callback"], command["body"]) = (heard.url.into(), heard.body.into());
        self.tell(command).await;
        let result = self.hear().await;
        assert_eq!(result["media_buy_id"], self.bought(&order), "{result}");
    }

    /// The client polls a task of the ledger's.
    async fn slow_buy(&mut self) {
        let order = format!("manual-{}", self.client);
        self.tell(json!({"tool": "buy_products", "request": plan(&order)})).await;
        until("the seller's task", || self.seller.order(&order).is_some_and(|it| it.polls > 0)).await;
        tokio::time::sleep(std::time::Duration::from_millis(3500)).await;
        self.seller.finish(&order, adcp_ledger_sandbox::Outcome::Completed).unwrap();
        assert_eq!(self.hear().await["media_buy_id"], self.bought(&order));
    }
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_PYTHON"]
async fn the_python_sdk_and_the_mcp_client_run_a_campaign_and_buy_once_across_a_crash() {
    let python = Command::new(std::env::var_os("ADCP_TEST_PYTHON").unwrap());
    let mut run = Run::start("python", python, "tests/e2e/gateway/agent.py").await;
    run.slow_buy().await;
    run.called_back(0, None).await;
    // The MCP client's two modes: the stateless revision, and the handshake.
    for client in ["python", "auto", "legacy"] {
        run.client = client;
        run.campaign().await;
        run.crash().await;
    }
}

#[tokio::test]
#[ignore = "needs `npm ci` in examples/typescript"]
async fn the_typescript_sdk_runs_a_campaign_and_buys_once_across_a_crash() {
    let tsx =
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/typescript/node_modules/.bin/tsx"));
    let mut run = Run::start("typescript", tsx, "examples/typescript/tests/agent.ts").await;
    run.slow_buy().await;
    run.called_back(0, None).await;
    run.called_back(1, Some(SECRET)).await;
    run.campaign().await;
    run.crash().await;
}
