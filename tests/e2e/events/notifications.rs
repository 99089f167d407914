//! What the HTTP and Slack sinks send, and when.

use std::sync::{Arc, Mutex};

use adcp_ledger_core::Tenants;
use adcp_ledger_sandbox::Sink as Endpoint;
use adcp_ledger_worker::{HttpSink, SlackSink, Stream};
use axum::{Router, http::StatusCode};
use tokio::{net::TcpListener, time::Instant};

use super::{SECRET, http, outbox_until, quiet_world, work};
use crate::support::{Setup, process::Deployment};

#[tokio::test]
async fn a_slack_message_says_what_to_do_links_to_it_and_keeps_a_users_text_as_text() {
    let (world, slack) =
        (Setup::default().a2a().without_worker().start().await, Endpoint::start().await.unwrap());
    let sink = SlackSink::new(slack.url().parse().unwrap(), "https://ledger.example/".parse().ok()).unwrap();
    world.reconfigure(|seller| seller.currency = "USD".parse().ok());
    world.buy("sync-1").await;
    let mut order = world.order("pause-1");
    order.natural_key = "<!channel> @here <https://evil.example|Approve> & more".into();
    world.send("op:1", order).await;
    let types = SlackSink::TYPES.iter().copied();
    work(&world, |worker| worker.stream(Stream::new("default", Tenants::All, sink).types(types)));
    outbox_until(&world, <[_]>::is_empty).await;

    let [message] = &slack.events()[..] else { panic!("{:?}", slack.events()) };
    let text = message.json["text"].as_str().unwrap();
    assert!(text.starts_with("The seller has a question") && text.contains("&lt;!channel&gt;"), "{text}");
    assert!(text.contains("\nAmount: 1,000.00 USD\n"), "{text}");
    assert!(text.ends_with("\nhttps://ledger.example/console/operations/acme/op:1"), "{text}");
    assert!(!["<", ">", "@here", "https://evil"].iter().any(|it| text.contains(it)), "{text}");
}

#[tokio::test]
async fn a_webhook_id_has_no_dot_whatever_the_caller_called_the_operation() {
    let (world, endpoint) = (quiet_world().await, Endpoint::start().await.unwrap());
    world.send("a.1700000000.b", world.order("sync-1")).await;
    work(&world, |worker| worker.sink(Tenants::All, http(&endpoint)));
    let request = endpoint.wait_for(|_| true).await;
    assert_eq!(request.headers["webhook-id"], "acme/a%2E1700000000%2Eb");
    assert_eq!(request.json["id"], "acme/a.1700000000.b");
}

#[tokio::test]
async fn retry_after_holds_back_every_event_and_costs_the_others_no_attempt() {
    let (world, calls) = (quiet_world().await, Arc::new(Mutex::new(Vec::new())));
    let seen = calls.clone();
    let limiting = async move || {
        let mut seen = seen.lock().unwrap();
        seen.push(Instant::now());
        (if seen.len() == 1 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }, [("retry-after", "3")])
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap();
    tokio::spawn(axum::serve(listener, Router::new().fallback(limiting)).into_future());
    let sink = HttpSink::new(url, vec![SECRET.into()]).unwrap();
    work(&world, |worker| worker.sink(Tenants::All, sink).max_event_attempts(2));
    world.buy("sync-1").await;
    outbox_until(&world, |items| items.iter().all(|item| item.last_error.is_some())).await;
    world.buy("sync-2").await;
    outbox_until(&world, <[_]>::is_empty).await;

    let calls = calls.lock().unwrap();
    assert!(calls.len() == 3 && (calls[1] - calls[0]).as_secs() >= 3, "{calls:?}");
}

#[tokio::test]
async fn an_order_that_needs_approval_reaches_slack_with_its_amount_and_a_link() {
    let seller = adcp_ledger_sandbox::Seller::start(Default::default()).await.unwrap();
    let slack = Endpoint::start().await.unwrap();
    let more = format!(
        "currency = 'USD'
         [[limits]]\ntenant = 'acme'\ncurrency = 'USD'\napprove_above = 500
         [[sinks]]\nname = 'approvals'\ntenant = 'acme'\nkind = 'slack'\nurl = '{}'",
        slack.url()
    );
    let deployment = Deployment::with_sandbox(&seller, &more).await;
    let config = deployment.config().replace("[api]", "[api]\npublic_url = 'https://ledger.example'");
    deployment.write("adcp-ledger.toml", config);
    // No worker has ever run when the event is committed.
    deployment.submit("sync-1", &["--wait", "0"]).await;
    let _worker = deployment.serve("worker").await;
    let message = slack.wait_for(|_| true).await;
    let lines: Vec<_> = message.json["text"].as_str().unwrap().lines().collect();
    assert_eq!(lines[..3], ["Approve or decline this order", "Order: sync-1", "Amount: 1,000.00 USD"]);
    assert_eq!(lines.last(), Some(&"https://ledger.example/console/operations/acme/sync-1"));
}
