//! Logs and traces.

use std::io::{Read, Write};

use serde_json::Value;

use super::start;
use crate::support::{
    eventually, postgres,
    process::{Api, Process, Signal, TOKEN, reserve_port},
};

#[tokio::test]
async fn json_logs_at_trace_level_name_the_operation_and_hold_no_secret() {
    let (seller, mut deployment) = start("poll_interval = \"100ms\"").await;
    let (address, _port) = reserve_port();
    deployment.database_url = postgres().tcp_url().unwrap();
    deployment
        .write("adcp-ledger.toml", deployment.config().replacen("127.0.0.1:0", &address.to_string(), 1));
    deployment.env.push(("RUST_LOG".into(), "trace,tokio_postgres=trace,hyper=trace".into()));
    let mut serve = deployment.spawn(&["serve", "--log-format", "json"]);
    serve.logged("\"ready\"").await;
    let api = Api::new(format!("http://{address}"));
    for order in ["async-1", "lost_reply-1", "bad_signature-1"] {
        assert_eq!(api.buy(order, 30).await.1["state"], "completed");
    }
    serve.stop(Signal::SIGTERM).await;

    let logs = serve.logs();
    let lines: Vec<Value> = logs.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "settled" && line["operation"] == "async-1"));
    assert!(lines.iter().any(|line| line["level"] == "DEBUG"));
    assert!(lines.iter().all(|line| line["target"].as_str().unwrap().starts_with("adcp_ledger")));
    let ours = [TOKEN.into(), seller.token(), postgres().password().into(), deployment.keys[0].reveal()];
    for secret in seller.audit().into_keys().chain(ours) {
        assert!(!logs.contains(&secret), "{secret} is in the logs");
    }
}

#[tokio::test]
async fn a_blocked_standard_error_holds_up_neither_buys_nor_the_exit() {
    let (_seller, deployment) = start("").await;
    let (address, _port) = reserve_port();
    deployment
        .write("adcp-ledger.toml", deployment.config().replacen("127.0.0.1:0", &address.to_string(), 1));
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut filler = writer.try_clone().unwrap();
    std::thread::spawn(move || while filler.write_all(&[b'.'; 4096]).is_ok() {});
    reader.read_exact(&mut [0]).unwrap();

    let mut command = deployment.command(&["serve", "--log-level", "trace"]);
    command.stderr(writer);
    let (mut serve, api) = (Process::spawn(command), Api::new(format!("http://{address}")));
    eventually("the API", async || api.call(reqwest::Method::GET, "/readyz", None).await.ok()).await;
    for n in 0..20 {
        assert_eq!(api.buy(&format!("sync-{n}"), 30).await.1["state"], "completed");
    }
    assert!(serve.stop(Signal::SIGTERM).await.success());
}

#[cfg(feature = "otlp")]
#[tokio::test]
async fn spans_from_every_process_continue_the_callers_trace_and_a_stalled_collector_stops_no_buy() {
    use crate::support::{process::operation, until};

    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    const PARENT: &str = "00f067aa0ba902b7";
    let collector = adcp_ledger_sandbox::Sink::start().await.unwrap();
    let (_seller, mut deployment) = start("poll_interval = \"100ms\"").await;
    deployment.env.push(("OTEL_EXPORTER_OTLP_ENDPOINT".into(), collector.url()));
    deployment.env.push(("OTEL_EXPORTER_OTLP_HEADERS".into(), "authorization=Bearer%20collector".into()));
    deployment.env.push(("OTEL_BSP_SCHEDULE_DELAY".into(), "100".into()));
    let (mut caller, _worker) = (deployment.serve("api").await, deployment.serve("worker").await);
    let api = caller.api().await;
    for (order, flags) in [("sync-unsampled", "00"), ("silent-1", "01")] {
        let put = api.request(reqwest::Method::PUT, &format!("/v1/operations/{order}?wait=30"));
        let put = put.header("traceparent", format!("00-{TRACE}-{PARENT}-{flags}")).json(&operation(order));
        assert_eq!(put.send().await.unwrap().status(), 201);
    }
    let spans = || -> Vec<Value> {
        let batches = collector.events().into_iter().map(|post| post.json);
        batches
            .flat_map(|it| it["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap().clone())
            .collect()
    };
    for word in ["put", "write", "poll", "settlement"] {
        until(word, || spans().iter().any(|span| span.to_string().contains(&format!("{word:?}")))).await;
    }
    for span in spans() {
        assert_eq!((&span["traceId"], &span["parentSpanId"]), (&TRACE.into(), &PARENT.into()));
        assert!(span["attributes"].to_string().contains("silent-1"), "{span}");
    }
    let post = &collector.events()[0];
    assert!(post.path.ends_with("/v1/traces") && post.headers["authorization"] == "Bearer collector");

    collector.stall();
    for n in 0..20 {
        assert_eq!(api.buy(&format!("sync-{n}"), 30).await.1["state"], "completed");
    }
    assert!(caller.stop(Signal::SIGTERM).await.success());
}
