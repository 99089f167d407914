//! Every flow through the real binary at its most verbose, then a search of all that it shows or stores.

use std::{collections::BTreeMap, process::Command};

use adcp_ledger_sandbox::{self as sandbox, OAuth, Outcome, SellerOptions, Sink, samples};
use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{
    TENANT, eventually, postgres,
    process::{Api, Deployment, Signal, TOKEN, seller_entry, sink_entry},
    tap::{Tap, Tapped},
};

const SELLER_TOKEN: &str = "seller/token+of=the-sandbox";
const OAUTH_SECRET: &str = "oauth-client-secret-31415";
const RECOVERY_KEY: &str = "recovery-key-2718281828459045";
const GOVERNANCE_TOKEN: &str = "eyJhbGciOiJFZERTQSJ9.eyJzdWIiOiJwbGFuLTEifQ.c2lnbmF0dXJlLW9mLWdvdmVybmFuY2U";
const IBAN: &str = "DE89370400440532013000";
const REPORTING_SECRET: &str = "reporting-webhook-credential-1618033988";

/// Members that hold a secret in what the ledger sends.
const SENT_SECRETS: [&str; 3] = ["idempotency_key", "credentials", "token"];

fn strings_named(value: &Value, names: &[&str]) -> Vec<String> {
    match value {
        Value::Object(members) => members
            .iter()
            .flat_map(|(name, member)| match member.as_str().filter(|_| names.contains(&name.as_str())) {
                Some(text) => vec![text.to_owned()],
                None => strings_named(member, names),
            })
            .collect(),
        Value::Array(items) => items.iter().flat_map(|item| strings_named(item, names)).collect(),
        _ => Vec::new(),
    }
}

fn bearer(request: &Tapped) -> Option<&str> {
    request.headers.get("authorization")?.to_str().ok()?.strip_prefix("Bearer ")
}

/// A seller's words that quote every secret of a request, with nothing to say which is which.
fn blurted(request: &Value, token: &str) -> String {
    let names = [&SENT_SECRETS[..], &["iban", "governance_context"]].concat();
    format!("cannot book {} for {token}", strings_named(request, &names).join(", "))
}

/// Answers the orders named `echo_*` as a careless seller would, with slashes escaped as PHP does.
fn echo(tapped: &Tapped) -> Option<Response> {
    let call: Value = serde_json::from_slice(&tapped.body).ok()?;
    let request = &call["params"]["arguments"];
    let words = blurted(request, bearer(tapped)?);
    let error = json!({"code": "BUDGET_TOO_LOW", "message": words, "details": {"request": request}});
    let result = match request["purchase_order_ref"].as_str()?.split('-').next()? {
        "echo_http" => return Some((StatusCode::INTERNAL_SERVER_ERROR, words).into_response()),
        "echo_rpc" => {
            let error = json!({"code": -32603, "message": words, "data": request});
            return Some(Json(json!({"jsonrpc": "2.0", "id": call["id"], "error": error})).into_response());
        }
        "echo_error" => json!({"isError": true, "content": [], "structuredContent": {"adcp_error": error}}),
        "echo_result" => {
            let mut result = samples::commitment(request, request["purchase_order_ref"].as_str()?);
            (result["message"], result["ext"]) = (words.into(), json!({"request": request}));
            json!({"content": [{"type": "text", "text": result.to_string()}]})
        }
        _ => return None,
    };
    let body = json!({"jsonrpc": "2.0", "id": call["id"], "result": result}).to_string().replace('/', r"\/");
    Some(([("content-type", "application/json")], body).into_response())
}

/// A secret as it is, in hex, and in base64 of either alphabet at each alignment.
fn forms(secret: &str) -> Vec<String> {
    let mut forms = vec![
        secret.into(),
        secret.replace('/', r"\/"),
        secret.bytes().map(|it| format!("{it:02x}")).collect(),
    ];
    for skipped in 0..3 {
        let bytes = &secret.as_bytes()[skipped..];
        let encoded = BASE64_STANDARD_NO_PAD.encode(&bytes[..bytes.len() / 3 * 3]);
        forms.extend([encoded.replace('+', "-").replace('/', "_"), encoded]);
    }
    forms
}

struct Run {
    api: Api,
    ids: Vec<String>,
    /// Every answer of the API, apart from the two that exist to hand a secret to its owner.
    answers: String,
}

impl Run {
    async fn call(&mut self, method: Method, path: &str, body: Option<&Value>) -> (u16, Value) {
        let answer = self.api.call(method, &format!("/v1/{path}"), body).await.unwrap();
        self.answers += &format!("{}\n", answer.1);
        answer
    }

    /// Stages on hold, and dispatches with a governance token.
    async fn buy(&mut self, seller: &str, order: &str) {
        let mut request = samples::buy(order);
        request["invoice_recipient"] =
            json!({"legal_name": "Acme", "bank": {"account_holder": "Acme", "iban": IBAN}});
        request["reporting_webhook"] = json!({
            "url": "https://buyer.example/reports",
            "reporting_frequency": "daily",
            "authentication": {"schemes": ["HMAC-SHA256"], "credentials": REPORTING_SECRET},
        });
        let mut body = json!({
            "seller": seller, "natural_key": order, "request": request, "recovery_key": RECOVERY_KEY, "hold": true,
        });
        let path = format!("operations/{order}");
        let (status, held) = self.api.call(Method::PUT, &format!("/v1/{path}"), Some(&body)).await.unwrap();
        assert_eq!(status, 201, "{held}");
        let governed = json!({"governance_context": GOVERNANCE_TOKEN});
        assert!(self.call(Method::POST, &format!("{path}/dispatch"), Some(&governed)).await.0 < 300);
        body["request"]["invoice_recipient"]["bank"]["iban"] = format!("{IBAN} is not valid").into();
        assert_eq!(self.call(Method::PUT, &format!("{path}-invalid"), Some(&body)).await.0, 422);
        self.ids.push(order.into());
    }

    async fn until(&self, id: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let path = format!("/v1/operations/{id}");
        eventually(id, async || Some(self.api.get(&path).await.1).filter(&holds)).await
    }

    async fn settles(&self, id: &str, state: &str, source: &str) {
        let operation = self.until(id, |it| it["settled"] == true).await;
        assert_eq!(
            (&operation["state"], &operation["source"]),
            (&json!(state), &json!(source)),
            "{operation}"
        );
    }
}

#[tokio::test]
async fn no_secret_reaches_logs_metrics_events_history_views_or_a_dump() {
    let options = SellerOptions { token: SELLER_TOKEN.into(), native_push: true, ..Default::default() };
    let client = OAuth { client_id: "buyer".into(), client_secret: OAUTH_SECRET.into(), expires_in: 3600 };
    let issuer =
        sandbox::Seller::start(SellerOptions { oauth: Some(client), ..options.clone() }).await.unwrap();
    let seller = sandbox::Seller::start(options).await.unwrap();
    let taps = [Tap::answering(seller.url(), echo).await, Tap::answering(issuer.url(), echo).await];
    let sink = Sink::start().await.unwrap();

    let entry =
        |id, more: &str| seller_entry(id, &format!("{}/mcp", taps[0].url), "mcp", SELLER_TOKEN) + more + "\n";
    let configuration = [
        entry("signed", ""),
        entry("hmac", r#"callbacks = "hmac""#),
        entry("bearer", r#"callbacks = "bearer""#),
        entry("polled", r#"poll_interval = "100ms""#),
        seller_entry("a2a", &taps[0].url, "a2a", SELLER_TOKEN),
        format!(
            "[[sellers]]\nid = 'oauth'\ntenant = '{TENANT}'\nurl = '{}/mcp'\n\
             oauth = {{ token_url = '{}', client_id = 'buyer', client_secret = '{OAUTH_SECRET}' }}\n",
            taps[1].url,
            issuer.token_url()
        ),
        sink_entry(&sink.url()),
    ];
    let mut deployment = Deployment::new(&configuration.concat()).await;
    deployment.database_url = postgres().tcp_url().unwrap();
    deployment.env = ["ADCP_LEDGER_LOG", "RUST_LOG"].map(|name| (name.into(), "trace".into())).into();
    deployment.save();
    let mut server = deployment.serve("api,receiver,worker").await;
    let mut run = Run { api: server.api().await, ids: Vec::new(), answers: String::new() };

    for (seller, order, state, source) in [
        ("signed", "sync-1", "completed", "direct"),
        ("signed", "async-signed", "completed", "callback"),
        ("hmac", "async-hmac", "completed", "callback"),
        ("bearer", "async-bearer", "completed", "callback"),
        ("polled", "silent-1", "completed", "poll"),
        ("polled", "garble-1", "completed", "readback"),
        ("oauth", "sync-oauth", "completed", "direct"),
        ("hmac", "echo_error-hmac", "failed", "direct"),
        ("hmac", "echo_result-hmac", "completed", "direct"),
        ("oauth", "echo_error-oauth", "failed", "direct"),
        ("oauth", "echo_result-oauth", "completed", "direct"),
    ] {
        run.buy(seller, order).await;
        run.settles(order, state, source).await;
    }
    for (seller, order) in
        [("hmac", "echo_http-1"), ("oauth", "echo_http-2"), ("hmac", "echo_rpc-1"), ("oauth", "echo_rpc-2")]
    {
        run.buy(seller, order).await;
    }

    // A callback is read without the request at hand.
    for (order, outcome, state) in
        [("manual-1", Outcome::Failed, "failed"), ("manual-2", Outcome::Completed, "completed")]
    {
        run.buy("bearer", order).await;
        seller.finish_silently(order, outcome).unwrap();
        let request: Value = serde_json::from_str(&seller.order(order).unwrap().bodies[0]).unwrap();
        let (mut callback, words) = (seller.callback(order).unwrap(), blurted(&request, SELLER_TOKEN));
        match state {
            "failed" => {
                callback.body["result"] = json!({"errors": [{"code": "POLICY_VIOLATION", "message": words}]})
            }
            _ => callback.body["result"]["ext"] = json!({"note": words, "request": request}),
        }
        callback.body["message"] = words.into();
        assert_eq!(seller.send(&callback).await.unwrap(), 200);
        run.settles(order, state, "callback").await;
    }

    let mut secrets = [
        SELLER_TOKEN,
        OAUTH_SECRET,
        RECOVERY_KEY,
        GOVERNANCE_TOKEN,
        IBAN,
        REPORTING_SECRET,
        TOKEN,
        postgres().password(),
    ]
    .map(String::from)
    .to_vec();
    secrets.push(deployment.keys[0].reveal());
    run.buy("a2a", "open_task-1").await;
    run.buy("a2a", "pause2-1").await;
    for generation in [1, 2] {
        run.until("pause2-1", |it| it["pause"]["generation"] == generation).await;
        let (_, pause) =
            run.api.post("/v1/operations/pause2-1/pause", &json!({"recovery_key": RECOVERY_KEY})).await;
        secrets.push(pause["token"].as_str().unwrap().into());
        let answer = json!({"token": pause["token"], "input": {}});
        assert_eq!(run.call(Method::POST, "operations/pause2-1/resume", Some(&answer)).await.0, 202);
        assert_eq!(run.call(Method::POST, "operations/sync-1/resume", Some(&answer)).await.0, 409);
    }
    for id in ["open_task-1", "pause2-1"] {
        run.until(id, |it| it["state"] == "completed").await;
    }
    let is_pushed =
        || seller.order("open_task-1").unwrap().webhooks.iter().any(|it| it.native && it.status == Some(200));
    crate::support::until("a native push", is_pushed).await;

    for request in taps.iter().flat_map(Tap::requests) {
        secrets.extend(bearer(&request).map(String::from));
        secrets
            .extend(strings_named(&serde_json::from_slice(&request.body).unwrap_or_default(), &SENT_SECRETS));
    }
    secrets.sort();
    secrets.dedup();
    assert!(secrets.len() > run.ids.len() + 20, "each operation's key and callback secrets were seen");

    let mut places = BTreeMap::new();
    for id in run.ids.clone() {
        run.call(Method::GET, &format!("operations/{id}/history"), None).await;
        if run.call(Method::GET, &format!("operations/{id}"), None).await.1["settled"] == true {
            sink.wait_for(|event| event.json["subject"] == *id && event.json["data"]["settled"] == true)
                .await;
        }
    }
    for list in ["operations", "media-buys"] {
        assert_eq!(run.call(Method::GET, list, None).await.0, 200);
    }
    for arguments in [&["show", "echo_error-oauth"][..], &["show", "manual-1"], &["list"]] {
        let ran = deployment.run(arguments).await.succeeds();
        *places.entry("commands").or_default() += &*(ran.stdout + &ran.stderr);
    }
    places.insert("metrics", run.api.get("/metrics").await.1.to_string());
    places.insert("answers", run.answers);
    places.insert(
        "events",
        sink.events().iter().map(|event| format!("{:?} {}\n", event.headers, event.json)).collect(),
    );
    server.stop(Signal::SIGTERM).await;
    places.insert("logs", server.logs());
    let mut dump = Command::new(postgres().bin_dir().join("pg_dump"));
    let dump = dump.args(["-d", &postgres().url(), "-n", &deployment.schema]).output().unwrap();
    places.insert("dump", String::from_utf8(dump.stdout).unwrap());

    assert!(places["logs"].contains("DEBUG") && places["events"].contains("cannot book [redacted]"));
    let mut leaks = Vec::new();
    for (place, text) in &places {
        assert!(text.contains("oauth"), "the {place} are missing: {text}");
        for form in secrets.iter().flat_map(|secret| forms(secret)) {
            leaks.extend(text.find(&form).map(|at| {
                let before = text.floor_char_boundary(at.saturating_sub(200));
                format!("{place}: {}", &text[before..at + form.len()])
            }));
        }
    }
    assert!(leaks.is_empty(), "{}", leaks.join("\n\n"));
}
