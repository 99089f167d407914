//! An HTTP endpoint that records what it is sent.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, StatusCode, Uri},
};
use bytes::Bytes;
use serde_json::Value;
use tokio::sync::watch;

use crate::{
    listener::{LOOPBACK, Listener},
    lock,
};

const PATIENCE: Duration = Duration::from_secs(60);

type Rule = Box<dyn FnMut(&Received) -> Option<u16> + Send>;

/// One request to a [`Sink`].
#[derive(Debug, Clone)]
pub struct Received {
    /// The path and query.
    pub path: String,
    /// The headers.
    pub headers: HeaderMap,
    /// The body as it arrived.
    pub body: Bytes,
    /// The body as JSON, or null.
    pub json: Value,
}

/// A loopback endpoint that takes any request on any path. It stops when dropped.
pub struct Sink {
    listener: Listener,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    count_only: bool,
    log: Mutex<Log>,
    count: watch::Sender<usize>,
    stalled: watch::Sender<bool>,
}

#[derive(Default)]
struct Log {
    accepted: Vec<Received>,
    refused: Vec<Received>,
    rule: Option<Rule>,
}

impl Sink {
    /// A sink that keeps every request.
    pub async fn start() -> io::Result<Self> {
        Self::serve(Shared::default())
    }

    /// A sink that only counts, for benchmarks.
    pub async fn counting() -> io::Result<Self> {
        Self::serve(Shared { count_only: true, ..Shared::default() })
    }

    fn serve(shared: Shared) -> io::Result<Self> {
        let shared = Arc::new(shared);
        let router = Router::new().fallback(receive).layer(DefaultBodyLimit::max(64 << 20));
        Ok(Self { listener: Listener::http(LOOPBACK, router.with_state(shared.clone()))?, shared })
    }

    /// Where to send.
    pub fn url(&self) -> String {
        format!("http://{}/events", self.listener.address)
    }

    /// The accepted requests, oldest first.
    pub fn events(&self) -> Vec<Received> {
        lock(&self.shared.log).accepted.clone()
    }

    /// The refused requests, oldest first.
    pub fn refused(&self) -> Vec<Received> {
        lock(&self.shared.log).refused.clone()
    }

    /// How many requests were accepted.
    pub fn count(&self) -> usize {
        *self.shared.count.borrow()
    }

    /// Answers `status` to each request that `matches`, in place of any earlier rule.
    pub fn refuse(&self, status: u16, mut matches: impl FnMut(&Received) -> bool + Send + 'static) {
        lock(&self.shared.log).rule = Some(Box::new(move |request| matches(request).then_some(status)));
    }

    /// Answers 503 to everything.
    pub fn refuse_all(&self) {
        self.refuse(503, |_| true);
    }

    /// Goes on recording requests, but withholds the answers.
    pub fn stall(&self) {
        self.shared.stalled.send_replace(true);
    }

    /// Stops refusing and stalling.
    pub fn resume(&self) {
        lock(&self.shared.log).rule = None;
        self.shared.stalled.send_replace(false);
    }

    /// The first accepted request that `matches`, past or future.
    ///
    /// # Panics
    /// If there is none within a minute.
    pub async fn wait_for(&self, mut matches: impl FnMut(&Received) -> bool) -> Received {
        let (mut seen, mut found) = (0, None);
        self.wait(|| {
            let log = lock(&self.shared.log);
            found = log.accepted[seen..].iter().find(|request| matches(request)).cloned();
            seen = log.accepted.len();
            found.is_some()
        })
        .await;
        found.expect("the wait ends with a match")
    }

    /// Returns once `count` requests have been accepted.
    ///
    /// # Panics
    /// If that takes over a minute.
    pub async fn wait_for_count(&self, count: usize) {
        self.wait(|| self.count() >= count).await;
    }

    async fn wait(&self, mut done: impl FnMut() -> bool) {
        let mut changes = self.shared.count.subscribe();
        let waiting = async {
            while !done() {
                let _ = changes.changed().await;
            }
        };
        let in_time = tokio::time::timeout(PATIENCE, waiting).await.is_ok();
        assert!(in_time, "the sink did not get what was awaited; it accepted {} requests", self.count());
    }
}

async fn receive(State(sink): State<Arc<Shared>>, uri: Uri, headers: HeaderMap, body: Bytes) -> StatusCode {
    let refusal = sink.record(uri, headers, body);
    if refusal.is_none() {
        sink.count.send_modify(|count| *count += 1);
    }
    let _ = sink.stalled.subscribe().wait_for(|stalled| !stalled).await;
    refusal.map_or(StatusCode::OK, |status| StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST))
}

impl Shared {
    fn record(&self, uri: Uri, headers: HeaderMap, body: Bytes) -> Option<u16> {
        let mut log = lock(&self.log);
        if self.count_only && log.rule.is_none() {
            return None;
        }
        let json = serde_json::from_slice(&body).unwrap_or_default();
        let request = Received { path: uri.to_string(), headers, body, json };
        let refusal = log.rule.as_mut().and_then(|rule| rule(&request));
        match refusal {
            _ if self.count_only => {}
            Some(_) => log.refused.push(request),
            None => log.accepted.push(request),
        }
        refusal
    }
}
