//! Against a seller built on the official Python SDK, with caller, receiver and worker as separate processes.

use std::{
    net::SocketAddr,
    process::{Child, Command, Stdio},
    sync::LazyLock,
    time::Duration,
};

use adcp_ledger_sandbox::{Proxy, Sink, samples};
use axum::{
    Json, Router,
    body::Bytes,
    http::HeaderMap,
    routing::{get, post},
};
use serde_json::{Value, json};

use crate::support::{
    SELLER, eventually,
    process::{self, Deployment, Process, reserve_port, seller_entry, sink_entry},
};

const TOKEN: &str = "official-seller-token";

/// One seller for all these tests, since it is slow to start. It ends when this process closes its pipe.
async fn official_seller() -> SocketAddr {
    static SELLER: LazyLock<(SocketAddr, Child)> = LazyLock::new(|| {
        let var = |name| std::env::var(name).unwrap_or_else(|_| panic!("set {name}"));
        let address = reserve_port().0;
        let mut command = Command::new("sh");
        command.args([
            "-c",
            r#""$@" >/dev/null 2>&1 & read -r _; kill $!"#,
            "sh",
            &var("ADCP_TEST_PYTHON"),
            "-B",
            &var("ADCP_TEST_SELLER"),
        ]);
        command.args(["--port", &address.port().to_string(), "--token", TOKEN, "--delay", "0.5"]);
        (address, command.stdin(Stdio::piped()).spawn().unwrap())
    });
    let address = SELLER.0;
    for _ in 0..900 {
        if reqwest::get(format!("http://{address}/_audit")).await.is_ok() {
            return address;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    panic!("the official seller did not start");
}

/// The seller's card offers both A2A versions, and we prefer 1.0. This front offers 0.3 alone.
async fn a2a_0_3_front(seller: SocketAddr) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let mut card: Value = reqwest::get(format!("http://{seller}/.well-known/agent-card.json"))
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    card.as_object_mut().unwrap().remove("supportedInterfaces");
    card["url"] = json!(url);
    let relay = async move |mut headers: HeaderMap, body: Bytes| {
        assert!(!headers.contains_key("a2a-version"));
        headers.remove("host");
        let reply = reqwest::Client::new()
            .post(format!("http://{seller}/"))
            .headers(headers)
            .body(body)
            .send()
            .await
            .unwrap();
        (reply.status(), Json(reply.json::<Value>().await.unwrap()))
    };
    let router = Router::new()
        .route("/.well-known/agent-card.json", get(async move || Json(card)))
        .route("/", post(relay));
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

struct Run {
    seller: SocketAddr,
    deployment: Deployment,
    sink: Sink,
    _roles: [Process; 2],
}

impl Run {
    async fn start(url: &str, protocol: &str, poll_interval: &str) -> Self {
        let (seller, sink) = (official_seller().await, Sink::start().await.unwrap());
        let entry = seller_entry(SELLER, url, protocol, TOKEN);
        let keys = format!("jwks_url = \"http://{seller}/.well-known/jwks.json\"");
        let deployment = Deployment::new(&format!(
            "{entry}\n{keys}\npoll_interval = \"{poll_interval}\"\n{}",
            sink_entry(&sink.url())
        ))
        .await;
        let _roles = [deployment.serve("receiver").await, deployment.serve("worker").await];
        Self { seller, deployment, sink, _roles }
    }

    /// The caller process, which has exited by the time that this returns.
    async fn submit(&self, id: &str, tool: &str, request: Value) {
        let args =
            ["submit", "-", "--seller", SELLER, "--natural-key", id, "--id", id, "--tool", tool, "--json"];
        assert_eq!(self.deployment.feed(&args, request.to_string().as_bytes()).await.json()["id"], id);
    }

    async fn buy(&self, id: &str) {
        let mut request = samples::buy(id);
        request["idempotency_key"] = json!(self.key(id));
        self.submit(id, "buy_products", request).await;
    }

    fn key(&self, id: &str) -> String {
        format!("{}-{id}", self.deployment.schema)
    }

    async fn audit(&self, id: &str) -> Value {
        reqwest::get(format!("http://{}/_audit", self.seller)).await.unwrap().json::<Value>().await.unwrap()
            [self.key(id)]
        .take()
    }

    async fn event(&self, id: &str, kind: &str, matches: impl Fn(&Value) -> bool) -> Value {
        let kind = format!("adcp.operation.{kind}");
        self.sink
            .wait_for(|it| it.json["subject"] == id && it.json["type"] == kind && matches(&it.json["data"]))
            .await
            .json["data"]
            .take()
    }

    /// Checks the state and source, the one settlement event, and the seller's own count.
    async fn ends(&self, id: &str, state: &str, source: &str, purchases: usize) -> Value {
        let operation = self.event(id, "settled", |_| true).await;
        assert_eq!((&operation["state"], &operation["source"]), (&json!(state), &json!(source)), "{id}");
        let audit = self.audit(id).await;
        assert_eq!(audit["media_buys_created"], purchases, "{id}");
        assert_eq!(audit["media_buy_ids"][0], operation["result"]["media_buy_id"], "{id}");
        let events = self.sink.events();
        assert_eq!(
            events
                .iter()
                .filter(|it| it.json["subject"] == id && it.json["type"] == "adcp.operation.settled")
                .count(),
            1
        );
        operation
    }

    async fn the_usual_buys_end_rightly(&self) {
        let cases = [
            ("sync-1", "completed", "direct", 1),
            ("async-1", "completed", "callback", 1),
            ("fail-1", "failed", "callback", 0),
            ("reject-1", "failed", "direct", 0),
            ("garble-1", "completed", "readback", 1),
            ("silent-1", "completed", "poll", 1),
        ];
        futures_util::future::join_all(cases.map(|(id, ..)| self.buy(id))).await;
        for (id, state, source, purchases) in cases {
            self.ends(id, state, source, purchases).await;
            assert_eq!(self.audit(id).await["calls"], 1, "{id}");
        }
    }

    async fn pauses_end_rightly(&self) {
        for (id, pauses) in [("pause-1", 1), ("pause2-1", 2)] {
            self.buy(id).await;
            for generation in 1..=pauses {
                self.event(id, "paused", |it| it["pause"]["generation"] == generation).await;
                assert_eq!(
                    self.deployment
                        .run(&["resume", id, "--input", r#"{"ext": {"approved": true}}"#, "--json"])
                        .await
                        .json()["id"],
                    id
                );
            }
            self.ends(id, "completed", "resume", 1).await;
            assert_eq!(self.audit(id).await["resumes"].as_array().unwrap().len(), pauses);
        }
        self.buy("stall-1").await;
        let stalled = self.event("stall-1", "paused", |_| true).await;
        assert_eq!(
            (&stalled["pause"]["resumable"], &stalled["reason_code"]),
            (&json!(false), &json!("pause-not-resumable"))
        );
        assert_eq!(self.audit("stall-1").await["media_buys_created"], 0);
    }
}

/// Long enough that a callback comes first, even on a busy machine.
const POLL_AFTER: &str = "10s";

#[tokio::test]
#[ignore = "needs ADCP_TEST_SELLER and ADCP_TEST_PYTHON"]
async fn buys_over_mcp() {
    let run = Run::start(&format!("http://{}/mcp", official_seller().await), "mcp", POLL_AFTER).await;
    run.the_usual_buys_end_rightly().await;
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_SELLER and ADCP_TEST_PYTHON"]
async fn buys_and_pauses_over_a2a_1_0() {
    let run = Run::start(&format!("http://{}", official_seller().await), "a2a", POLL_AFTER).await;
    tokio::join!(run.the_usual_buys_end_rightly(), run.pauses_end_rightly());
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_SELLER and ADCP_TEST_PYTHON"]
async fn buys_and_pauses_over_a2a_0_3() {
    let run = Run::start(&a2a_0_3_front(official_seller().await).await, "a2a", POLL_AFTER).await;
    tokio::join!(run.the_usual_buys_end_rightly(), run.pauses_end_rightly());
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_SELLER and ADCP_TEST_PYTHON"]
async fn a_reply_dropped_by_a_proxy_is_made_good_by_a_readback() {
    let proxy = Proxy::start(official_seller().await).await.unwrap();
    let run = Run::start(&format!("http://{}/mcp", proxy.address()), "mcp", "200ms").await;
    proxy.drop_reply_to(run.key("sync-1"));
    run.buy("sync-1").await;
    run.ends("sync-1", "completed", "readback", 1).await;
    let audit = run.audit("sync-1").await;
    assert_eq!((proxy.dropped_replies(), &audit["calls"], &audit["executions"]), (1, &json!(1), &json!(1)));
}

#[tokio::test]
#[ignore = "needs ADCP_TEST_SELLER and ADCP_TEST_PYTHON"]
async fn a_created_media_buy_is_controlled_and_its_watch_sees_it() {
    let run = Run::start(&format!("http://{}/mcp", official_seller().await), "mcp", "200ms").await;
    let mut request = samples::create_media_buy("sync-1");
    request["idempotency_key"] = json!(run.key("create"));
    run.submit("create", "create_media_buy", request).await;
    let buy = run.ends("create", "completed", "direct", 1).await["media_buy_id"].take();

    let pause = json!({"account": {"account_id": samples::ACCOUNT}, "media_buy_id": buy, "revision": 1, "paused": true});
    run.submit("pause", "control_media_buy", pause.clone()).await;
    assert_eq!(run.event("pause", "settled", |_| true).await["result"]["revision"], 2);
    run.submit("stale", "control_media_buy", pause).await;
    assert_eq!(run.event("stale", "settled", |_| true).await["error"]["code"], "CONFLICT");
    let changed =
        async || run.sink.events().into_iter().find(|it| it.json["type"] == "adcp.media_buy.changed");
    assert_eq!(eventually("the watch", changed).await.json["data"]["status"], "paused");
}

/// This seller takes any answer for a yes, so a no must send it nothing.
#[tokio::test]
#[ignore = "needs ADCP_TEST_SELLER and ADCP_TEST_PYTHON"]
async fn in_the_console_a_yes_buys_and_a_no_sends_nothing() {
    let run = Run::start(&format!("http://{}", official_seller().await), "a2a", POLL_AFTER).await;
    let api = run.deployment.serve("api").await;
    let approver = crate::console::Visitor::with_token(&api.url("api").await, process::TOKEN).await;
    for (id, action) in [("pause-no", "refuse"), ("pause-yes", "resume")] {
        run.buy(id).await;
        run.event(id, "paused", |_| true).await;
        let answer = approver
            .post(&format!("/operations/acme/{id}"), &[("action", action), ("generation", "1")])
            .await;
        assert_eq!(answer.status, 303, "{}", answer.text);
    }
    run.ends("pause-yes", "completed", "resume", 1).await;
    run.ends("pause-no", "canceled", "operator", 0).await;
    let late_yes =
        approver.post("/operations/acme/pause-no", &[("action", "resume"), ("generation", "1")]).await;
    assert_eq!(late_yes.status, 409);
    assert_eq!(run.audit("pause-no").await["resumes"], json!([]));
}
