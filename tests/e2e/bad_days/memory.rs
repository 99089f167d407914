//! Large documents from callers and sellers, all at once. The peak is printed under `--nocapture`.

use std::sync::Arc;

use adcp_ledger_protocol::net::http_client;
use adcp_ledger_sandbox::{Seller, SellerOptions, samples};
use axum::{body::Bytes, extract::DefaultBodyLimit, http::HeaderMap};
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::support::{
    SELLER, eventually,
    process::{Api, Deployment, Process, seller_entry},
};

const MAX_MEGABYTES: u64 = 512;
const PLACE: &str = "\"§\"";

fn assert_within_its_memory(process: &Process) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let kibibytes = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    let peak = kibibytes.parse::<u64>().unwrap() * 1024 / 1_000_000;
    println!("peak: {peak} MB");
    assert!(peak < MAX_MEGABYTES, "it took {peak} MB");
}

/// An operation's body, with a list of `count` copies of `item` where the request has a `"§"`.
fn body(tool: &str, key: &str, request: Value, item: &str, count: usize) -> Bytes {
    let body = json!({"seller": SELLER, "natural_key": key, "tool": tool, "request": request}).to_string();
    body.replace(PLACE, &format!("[{}{item}]", format!("{item},").repeat(count - 1))).into()
}

/// Repeats a PUT for as long as the process has no room, as a client would.
async fn put(api: &Api, id: &str, body: Bytes) -> (u16, Value) {
    loop {
        let request = api.request(Method::PUT, &format!("/v1/operations/{id}")).body(body.clone());
        match request.send().await {
            Ok(answer) if answer.status() != 503 => {
                return (answer.status().as_u16(), answer.json().await.unwrap());
            }
            Err(error) if error.is_connect() => panic!("the process is gone: {error}"),
            _ => tokio::task::yield_now().await,
        }
    }
}

/// A front for `seller` that adds 30 MB to the reply to each order named `sync-large…`.
async fn padding(seller: &Seller, shutdown: CancellationToken) -> String {
    let (url, pad) = (
        seller.mcp_url(),
        Arc::new(format!(r#""structuredContent":{{"ext":{{"pad":"{}"}},"#, "x".repeat(30_000_000))),
    );
    let relay = async move |headers: HeaderMap, body: Bytes| {
        let is_large = memchr::memmem::find(&body, b"sync-large").is_some();
        let answer = http_client().post(url).headers(headers).body(body).send().await.unwrap();
        let (status, mut headers, text) =
            (answer.status(), answer.headers().clone(), answer.text().await.unwrap());
        headers.remove("content-length");
        (status, headers, if is_large { text.replacen(r#""structuredContent":{"#, &pad, 1) } else { text })
    };
    let router = axum::Router::new().fallback(relay).layer(DefaultBodyLimit::disable());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/mcp", listener.local_addr().unwrap());
    tokio::spawn(adcp_ledger_http::serve(listener, router, shutdown));
    url
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn large_requests_and_replies_at_once_stay_within_the_budget_and_small_buys_go_on() {
    let (seller, shutdown) =
        (Seller::start(SellerOptions::default()).await.unwrap(), CancellationToken::new());
    let entry = seller_entry(SELLER, &padding(&seller, shutdown.clone()).await, "mcp", &seller.token());
    let (_stop, mut deployment) =
        (shutdown.drop_guard(), Deployment::new(&(entry + "timeout = \"5m\"")).await);
    deployment.lease = "60s";
    deployment.save();
    let serve = deployment.serve("api,worker").await;
    let api = &serve.api().await;
    let buy = |key: &str, member: &str, item: &str, count| {
        let mut request = samples::buy(key);
        request[member] = if member == "ext" { json!({"list": "§"}) } else { json!("§") };
        body("buy_products", key, request, item, count)
    };

    let too_heavy = async {
        assert_eq!(put(api, "heavy", buy("sync-heavy", "ext", r#"{"a":1}"#, 1_250_000)).await.0, 413);
    };
    let invalid = async {
        let (status, problem) =
            put(api, "bad", buy("sync-bad", "purchases", r#"{"budget":"x"}"#, 250_000)).await;
        assert!(
            status == 422 && problem["detail"].as_str().unwrap().contains("/request/purchases/0/"),
            "{problem}"
        );
    };
    let audiences = (0..2).map(async |n| {
        let member = json!({"external_id": "customer-1", "hashed_email": "a1".repeat(32)}).to_string();
        let request = json!({"account": samples::buy("")["account"], "audiences": [{"audience_id": format!("a-{n}"), "add": "§"}]});
        let id = format!("audience-{n}");
        assert_eq!(put(api, &id, body("sync_audiences", &id, request, &member, 10_000_000 / member.len())).await.0, 201);
        let path = format!("/v1/operations/{id}?wait=60");
        let shown = async || {
            let answer = api.request(Method::GET, &path).send().await.unwrap().error_for_status().ok()?;
            Some(answer.text().await.unwrap()).filter(|text| text.contains(r#""state":"completed""#))
        };
        assert!(eventually("the upload", shown).await.len() > 10_000_000);
    });
    let replies = (0..2).map(async |n| assert_eq!(api.buy(&format!("sync-large-{n}"), 0).await.0, 201));
    let small = async {
        for n in 0..5 {
            assert_eq!(api.buy(&format!("sync-{n}"), 60).await.1["state"], "completed");
        }
    };
    tokio::join!(too_heavy, invalid, join_all(audiences), join_all(replies), small);
    let sql = "select count(*) from @.states where state = 'completed'";
    eventually("the large replies", async || (deployment.sql(sql).await == "9").then_some(())).await;

    assert_within_its_memory(&serve);
    assert_eq!(seller.total_purchases(), 7);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn large_requests_that_are_read_again_for_a_readback_or_a_repeat_stay_within_the_budget() {
    let seller = Seller::start(SellerOptions::default()).await.unwrap();
    let mut deployment = Deployment::with_sandbox(&seller, "timeout = \"5m\"").await;
    deployment.lease = "60s";
    deployment.save();
    let serve = deployment.serve("api,worker").await;
    let api = &serve.api().await;
    let ids: Vec<_> = (0..4).map(|n| format!("lost_reply-{n}")).collect();
    let buy = async |id: &String| {
        let mut request = samples::buy(id);
        request["ext"] = json!({"list": "§"});
        assert_eq!(put(api, id, body("buy_products", id, request, r#"{"a":1}"#, 200_000)).await.0, 201);
        // A small request under the same id must not bring the large one into memory.
        assert!(join_all((0..50).map(|_| api.buy(id, 0))).await.iter().all(|answer| answer.0 == 409));
    };
    join_all(ids.iter().map(buy)).await;
    let sql = "select count(*) from @.states where state = 'completed'";
    eventually("the readbacks", async || (deployment.sql(sql).await == "4").then_some(())).await;

    assert_within_its_memory(&serve);
    assert_eq!(seller.total_purchases(), 4);
}
