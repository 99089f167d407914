//! Past each stated limit a listener refuses, without waiting for the rest of the request, and goes on serving.

use std::{net::SocketAddr, time::Duration};

use adcp_ledger_core::{Access, AccessError, Authorizer, Ledger, Seller, State, async_trait, protocol::json};
use adcp_ledger_http::MAX_HEADER_BYTES;
use adcp_ledger_receiver::{MAX_BODY_BYTES, MAX_REQUESTS};
use adcp_ledger_sandbox::Outcome;
use axum::Router;
use futures_util::future::{join_all, select_all};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::support::{
    PATIENCE, Setup, World, eventually,
    process::{Deployment, Process},
};

const ORDER: &str = "manual-1";

/// A listener, with the start of a request that it would read a body for.
#[derive(Clone)]
struct Door {
    address: SocketAddr,
    start: String,
    max_body: usize,
}

/// A world whose seller has finished [`ORDER`] and not yet said so, with its receiver and an API.
async fn doors() -> (World, [Door; 2]) {
    let world = Setup::default().without_worker().start().await;
    world.buy(ORDER).await;
    world.sandbox.finish_silently(ORDER, Outcome::Completed).unwrap();
    let url: url::Url = world.sandbox.callback(ORDER).unwrap().url.parse().unwrap();
    let receiver = Door {
        address: url.socket_addrs(|| None).unwrap()[0],
        start: format!("POST {} HTTP/1.1\r\n", url.path()),
        max_body: MAX_BODY_BYTES,
    };
    let router = adcp_ledger_api::router(world.fresh(), world.directory.clone(), world.shutdown.clone());
    let api = Door {
        address: listen(&world, router).await,
        start: "PUT /v1/operations/one HTTP/1.1\r\nauthorization: Bearer buyer-token\r\n".into(),
        max_body: adcp_ledger_api::MAX_BODY_BYTES,
    };
    (world, [receiver, api])
}

async fn listen(world: &World, router: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(adcp_ledger_http::serve(listener, router, world.shutdown.clone()));
    address
}

impl Door {
    async fn open(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        stream.write_all(bytes).await.unwrap();
        stream
    }

    async fn send(&self, header: &str, body: &[u8]) -> TcpStream {
        let head = format!("{}host: here\r\ncontent-type: application/json\r\n{header}\r\n\r\n", self.start);
        self.open(&[head.as_bytes(), body].concat()).await
    }

    /// Promises `length` bytes and sends `sent` of them.
    async fn promise(&self, length: usize, sent: usize) -> TcpStream {
        self.send(&format!("content-length: {length}"), &vec![b' '; sent]).await
    }
}

/// The answer's first bytes, which are empty if the connection is closed without one.
async fn answer(stream: &mut TcpStream) -> String {
    let mut bytes = vec![0; 1024];
    let count = tokio::time::timeout(PATIENCE, stream.read(&mut bytes)).await.unwrap().unwrap();
    String::from_utf8_lossy(&bytes[..count]).replace("HTTP/1.1 ", "")
}

async fn assert_status(mut stream: TcpStream, status: &str) {
    let answer = answer(&mut stream).await;
    assert!(answer.starts_with(status), "{answer}");
}

/// Waits for one of the connections to be shed.
async fn assert_one_is_shed(streams: &mut [TcpStream]) {
    let (answer, ..) = select_all(streams.iter_mut().map(|stream| Box::pin(answer(stream)))).await;
    assert!(answer.starts_with("503") && answer.contains("retry-after: "), "{answer}");
}

async fn assert_callback_settles(world: &World) {
    assert_eq!(world.sandbox.send(&world.sandbox.callback(ORDER).unwrap()).await.unwrap(), 200);
    world.ends(ORDER, State::Completed, 1).await;
}

#[tokio::test]
async fn an_oversized_body_is_refused_whether_or_not_its_length_is_declared() {
    let (world, doors) = doors().await;
    for door in &doors {
        let over = door.max_body + 1;
        assert_status(door.promise(over, 0).await, "413").await;
        // A sender that reads nothing until it has written everything still gets its answer.
        assert_status(door.promise(over, over.min(4 << 20)).await, "413").await;
        let endless = [format!("{:x}\r\n", 2 * over).into_bytes(), vec![b' '; over]].concat();
        assert_status(door.send("transfer-encoding: chunked", &endless).await, "413").await;
    }
    let callback = world.sandbox.callback(ORDER).unwrap();
    let mut largest = callback.body.to_string().into_bytes();
    largest.resize(MAX_BODY_BYTES, b' ');
    let headers = world.sandbox.headers(&callback, &largest).unwrap();
    assert_eq!(world.sandbox.post(&callback.url, headers, largest).await.unwrap(), 200);
    world.ends(ORDER, State::Completed, 1).await;
}

#[tokio::test]
async fn deep_nesting_is_refused() {
    let (world, [_, api]) = doors().await;
    let callback = world.sandbox.callback(ORDER).unwrap();
    for depth in [json::MAX_DEPTH, 400_000] {
        let deep = format!("{{\"ext\":{}{},", "[".repeat(depth), "]".repeat(depth));
        let body = callback.body.to_string().replacen('{', &deep, 1).into_bytes();
        assert_status(api.send(&format!("content-length: {}", body.len()), &body).await, "400").await;
        let headers = world.sandbox.headers(&callback, &body).unwrap();
        assert_eq!(world.sandbox.post(&callback.url, headers, body).await.unwrap(), 401);
    }
    assert_eq!(world.get(ORDER).await.refused_callbacks[0].reason, "webhook_body_malformed");
    assert_callback_settles(&world).await;
}

#[tokio::test]
async fn oversized_and_too_many_headers_are_refused() {
    let (world, doors) = doors().await;
    for door in &doors {
        let unending = format!("{}cookie: {}", door.start, "a".repeat(2 * MAX_HEADER_BYTES));
        assert_status(door.open(unending.as_bytes()).await, "431").await;
        assert_status(door.send(&["x: y"; 101].join("\r\n"), b"").await, "431").await;
    }
    assert_callback_settles(&world).await;
}

#[tokio::test]
async fn slow_senders_are_cut_off_and_delay_nobody() {
    let (world, doors) = doors().await;
    let cut_off = doors.iter().map(async |door| {
        let (mut silent, mut in_headers) = (door.open(b"").await, door.open(door.start.as_bytes()).await);
        let mut dripping = door.promise(1000, 1).await;
        while tokio::time::timeout(Duration::from_millis(500), dripping.peek(&mut [0])).await.is_err() {
            dripping.write_all(b" ").await.unwrap();
        }
        assert_status(dripping, "408").await;
        assert_eq!([answer(&mut silent).await, answer(&mut in_headers).await], ["", ""]);
    });
    tokio::join!(join_all(cut_off), assert_callback_settles(&world));
}

#[tokio::test]
async fn large_bodies_share_a_budget_that_strangers_cannot_touch_and_small_ones_do_not_need() {
    let (world, [receiver, api]) = doors().await;
    let unknown_route = Door { start: receiver.start.replace("/news/", "/nobody/"), ..receiver.clone() };
    assert_status(unknown_route.promise(MAX_BODY_BYTES, 0).await, "404").await;
    let unknown_token = Door { start: api.start.replace("buyer-token", "guess"), ..api.clone() };
    assert_status(unknown_token.promise(MAX_BODY_BYTES, 0).await, "401").await;

    let mut stalled = Vec::new();
    for (door, count) in [(&api, 3), (&receiver, 17)] {
        stalled = join_all((0..count).map(|_| door.promise(door.max_body, door.max_body - 1))).await;
        assert_one_is_shed(&mut stalled).await;
    }
    assert_callback_settles(&world).await;
    drop(stalled);
}

struct Silent;

#[async_trait]
impl Authorizer for Silent {
    async fn authorize(&self, _: Access<'_>) -> Result<std::sync::Arc<Seller>, AccessError> {
        std::future::pending().await
    }
}

#[tokio::test]
async fn past_the_cap_on_callbacks_in_hand_load_is_shed() {
    let (world, [receiver, _]) = doors().await;
    let stuck = Ledger::new(world.options.clone(), std::sync::Arc::new(Silent)).unwrap();
    let stuck = Door { address: listen(&world, adcp_ledger_receiver::router(stuck)).await, ..receiver };
    let mut streams = Vec::new();
    for _ in 0..=MAX_REQUESTS {
        streams.push(stuck.promise(2, 2).await);
    }
    assert_one_is_shed(&mut streams).await;
}

#[tokio::test]
async fn connections_are_shed_before_they_use_up_the_open_files() {
    const FILES: usize = 256;
    let deployment = Deployment::new("").await;
    let mut command = tokio::process::Command::new("sh");
    let script = format!("ulimit -n {FILES} && exec \"$0\" serve --log-level info");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_adcp-ledger")]).current_dir(&deployment.dir);
    command.stderr(std::process::Stdio::piped()).kill_on_drop(true);
    let server = Process::spawn(command);
    let mut held = Vec::new();
    for role in ["receiver", "api"] {
        let address = server.url(role).await.replace("http://", "");
        let mut streams = Vec::new();
        for _ in 0..=FILES / 4 {
            streams.push(TcpStream::connect(&address).await.unwrap());
        }
        assert_one_is_shed(&mut streams).await;
        held.push(streams);
    }
    drop(held);
    let api = server.api().await;
    let is_ready =
        async || api.call(reqwest::Method::GET, "/readyz", None).await.ok().filter(|it| it.0 == 200);
    eventually("room", is_ready).await;
}
