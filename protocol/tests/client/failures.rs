//! Each failure claims only what is proved.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
    time::{Duration, Instant},
};

use adcp_ledger_protocol::{
    Failure::{self, *},
    Reply,
    client::{Client, Endpoint, Write},
    json::MAX_BYTES,
};
use axum::{
    body::{Body, Bytes},
    response::{IntoResponse, Response},
};
use http_body::Frame;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
};

use crate::mock::*;

/// The outcome of one write to a seller that answers it so.
pub async fn outcome(answer: impl Fn(&Call) -> Response + Send + Sync + 'static) -> Result<Reply, Failure> {
    let seller = Seller::answering(BUY, answer).await;
    let outcome = seller.client().write(buy()).await;
    assert_eq!(seller.calls(BUY).len(), 1, "a write is sent once");
    outcome
}

/// A body that sends its start and then stays open.
pub struct Endless(pub Option<Bytes>);

impl http_body::Body for Endless {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.take().map_or(Poll::Pending, |start| Poll::Ready(Some(Ok(Frame::data(start)))))
    }
}

fn limited(seconds: u64) -> Value {
    json!({"adcp_error": {"code": "RATE_LIMITED", "retry_after": seconds}})
}

#[tokio::test]
async fn a_refused_connection_is_not_sent_and_shows_no_url_secret() {
    let unlistening = TcpSocket::new_v4().unwrap();
    unlistening.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://me:hunter2@{}/?key=hunter2", unlistening.local_addr().unwrap());
    let client = Client::new(endpoint(url.parse().unwrap()));
    assert_fails!(client.write(buy()).await, NotSent(why) if why.contains("refused") && !why.contains("hunter2"));
    assert!(!format!("{client:?}").contains("hunter2"));
}

#[tokio::test]
async fn nothing_is_sent_after_the_deadline() {
    let seller = Seller::start(|_| None).await;
    let client = seller.client();
    client.prepare().await.unwrap();
    let late = Write { deadline: Instant::now(), ..buy() };
    assert_fails!(client.write(late).await, NotSent(why) if why.contains("deadline"));
    assert!(seller.calls(BUY).is_empty());
}

#[tokio::test]
async fn a_write_whose_deadline_passes_while_it_connects_is_not_sent() {
    // The seller closes each connection, so the write has to open its own.
    let closing = |call: &Call| ([("connection", "close")], call.payload(json!({}))).into_response();
    let seller = Seller::answering(CAPABILITIES, closing).await;
    let client = seller.client();
    client.prepare().await.unwrap();
    let deadline = Instant::now() + Duration::from_millis(100);
    // Blocking the test's only thread holds the connection back.
    let stall = async { std::thread::sleep(deadline.saturating_duration_since(Instant::now())) };
    let (outcome, ()) = tokio::join!(biased; client.write(Write { deadline, ..buy() }), stall);
    assert_fails!(outcome, NotSent(why) if why.contains("deadline"));
    client.read("barrier", json!({})).await.unwrap();
    assert!(seller.calls(BUY).is_empty());
}

#[tokio::test]
async fn doubt_about_the_handshake_is_no_doubt_about_the_write() {
    for name in ["initialize", CAPABILITIES] {
        for code in [500, 502] {
            let seller = Seller::answering(name, move |_| status(code)).await;
            assert_fails!(seller.client().write(buy()).await, NotSent(_));
            assert!(seller.calls(BUY).is_empty());
        }
    }
}

#[tokio::test]
async fn a_pooled_connection_that_dies_under_the_write_is_lost() {
    let seller = Seller::start(|_| None).await;
    let upstream = seller.url.socket_addrs(|| None).unwrap()[0];
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(endpoint(format!("http://{}/", relay.local_addr().unwrap()).parse().unwrap()));
    let cut = Arc::new(AtomicBool::new(false));
    let armed = cut.clone();
    tokio::spawn(async move {
        loop {
            let (mut near, mut far) =
                (relay.accept().await.unwrap().0, TcpStream::connect(upstream).await.unwrap());
            let armed = armed.clone();
            tokio::spawn(async move {
                let (mut up, mut down) = ([0; 4096], [0; 4096]);
                loop {
                    tokio::select! {
                        Ok(n @ 1..) = near.read(&mut up) => far.write_all(&up[..n]).await.unwrap(),
                        Ok(n @ 1..) = far.read(&mut down) => match armed.load(Ordering::SeqCst) {
                            true => break,
                            false => near.write_all(&down[..n]).await.unwrap(),
                        },
                        else => break,
                    }
                }
            });
        }
    });
    client.prepare().await.unwrap();
    cut.store(true, Ordering::SeqCst);
    assert_fails!(client.write(buy()).await, Lost { .. });
    assert_eq!(seller.calls(BUY).len(), 1);
}

#[tokio::test]
async fn a_reply_that_never_ends_is_lost() {
    let seller = Seller::answering(BUY, |_| Body::new(Endless(Some("{".into()))).into_response()).await;
    let client = Client::new(Endpoint { timeout: Duration::from_secs(1), ..seller.endpoint() });
    while client.prepare().await.is_err() {
        tokio::task::yield_now().await;
    }
    assert_fails!(client.write(buy()).await, Lost(detail) if detail.contains("timed out"));
}

#[tokio::test]
async fn a_redirect_is_lost_and_shows_its_location_without_secrets() {
    let elsewhere = Seller::start(|_| None).await;
    let shown = format!("{}moved,", elsewhere.url);
    let location = format!("http://me:pw@{}/moved?key=pw", elsewhere.url.authority());
    let redirect = move |_: &Call| (status(307).status(), [("location", location.clone())]).into_response();
    assert_fails!(outcome(redirect).await, Lost(detail) if detail.contains(&shown) && !detail.contains("pw"));
    assert!(elsewhere.calls(BUY).is_empty());
}

#[tokio::test]
async fn http_statuses_prove_what_they_prove() {
    let waiting = |code| move |_: &Call| ([("retry-after", "7")], status(code)).into_response();
    let seven = Some(Duration::from_secs(7));
    assert_fails!(outcome(|_| respond(401, limited(1))).await, Unauthenticated(_));
    assert_fails!(outcome(waiting(429)).await, TurnedAway { retry_after, .. } if *retry_after == seven);
    assert_fails!(outcome(|_| respond(429, limited(7))).await, TurnedAway { retry_after, .. } if *retry_after == seven);
    for code in [502, 503, 504] {
        assert_fails!(outcome(waiting(code)).await, Gateway { retry_after, .. } if *retry_after == seven);
    }
    for code in [202, 400, 403, 500] {
        assert_fails!(outcome(waiting(code)).await, Broken { .. });
    }
    assert_fails!(
        outcome(|_| respond(502, json!({"errors": [{"code": "INVALID_REQUEST"}]}))).await,
        Gateway { .. }
    );
}

#[tokio::test]
async fn codes_that_precede_dispatch_are_failures_even_with_an_adcp_error() {
    assert_fails!(outcome(|call| call.error(-32028, limited(9))).await, Unauthenticated(_));
    for code in [-32027, -32029] {
        let outcome = outcome(move |call| call.error(code, limited(9))).await;
        assert_fails!(outcome, TurnedAway { retry_after: Some(wait), .. } if wait.as_secs() == 9);
    }
    assert_fails!(
        outcome(|call| call.error(-32603, Value::Null)).await,
        Broken { rpc_code: Some(-32603), .. }
    );
}

#[tokio::test]
async fn an_adcp_error_is_a_reply_wherever_it_sits() {
    fn listed() -> Value {
        json!({"errors": [{"code": "RATE_LIMITED"}]})
    }
    let answers: [fn(&Call) -> Response; 7] = [
        |_| respond(500, limited(1)),
        |_| respond(400, listed()),
        |call| (status(503).status(), call.error(-32000, limited(1))).into_response(),
        |call| respond(422, call.message(json!({"isError": true, "structuredContent": limited(1)}))),
        |call| call.error(-32603, limited(1)),
        |call| call.result(json!({"isError": true, "structuredContent": listed()})),
        |call| {
            call.result(json!({"isError": true, "content": [{"type": "text", "text": listed().to_string()}]}))
        },
    ];
    for answer in answers {
        let reply = outcome(answer).await.unwrap();
        assert!(reply.is_error && reply.payload.is_none());
        assert_eq!(reply.errors.iter().map(|error| error.code()).collect::<Vec<_>>(), ["RATE_LIMITED"]);
    }
}

#[tokio::test]
async fn another_calls_response_is_never_accepted() {
    let success = |id| json!({"id": id, "result": {"structuredContent": {"media_buy_id": "mb-2"}}});
    for id in [json!("other"), Value::Null] {
        let outcome = outcome(move |_| respond(200, success(id.clone()))).await;
        assert_fails!(outcome, Broken { raw, .. } if raw.is_empty());
    }
    for code in [200, 400] {
        let refusal = json!({"id": "other", "error": {"code": -32029, "data": limited(1)}});
        assert_fails!(outcome(move |_| respond(code, refusal.clone())).await, Broken { .. });
    }
}

#[tokio::test]
async fn an_ambiguous_or_oversized_reply_is_broken() {
    let twice =
        |call: &Call| format!(r#"{{"id":{},"result":{{"a":1,"a":2}}}}"#, call.body["id"]).into_response();
    assert_fails!(outcome(twice).await, Broken { .. });
    let huge = |_: &Call| vec![b' '; MAX_BYTES + 1].into_response();
    assert_fails!(outcome(huge).await, Broken { detail, .. } if detail.contains("larger"));
}

#[tokio::test]
async fn a_seller_that_echoes_the_request_leaks_nothing_into_the_failure() {
    let echo = |call: &Call| {
        let text = format!("\x1b[2J\n{:?} {FROZEN} {}", call.header("authorization"), "and ".repeat(999));
        (status(500).status(), text).into_response()
    };
    let shown = format!("{:?}", outcome(echo).await.unwrap_err());
    assert!(shown.contains("idempotency_key") && !shown.contains(TOKEN) && !shown.contains(KEY), "{shown}");
    assert!(shown.len() < 300 && !shown.contains(char::is_control), "{shown}");
}
