//! An HTTP relay in front of a seller, which records each exchange and may answer in the seller's place.

use std::sync::{Arc, Mutex};

use adcp_ledger_core::protocol::net::http_client;
use axum::{
    Router,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

/// A request that reached the tap.
#[derive(Clone)]
pub struct Tapped {
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub struct Tap {
    /// Its origin.
    pub url: String,
    requests: Arc<Mutex<Vec<Tapped>>>,
    _stop: DropGuard,
}

impl Tap {
    /// Relays everything to the origin `target`.
    pub async fn start(target: String) -> Self {
        Self::answering(target, |_| None).await
    }

    /// Relays what `answer` leaves alone.
    pub async fn answering(target: String, answer: fn(&Tapped) -> Option<Response>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (requests, stop) = (Arc::new(Mutex::new(Vec::new())), CancellationToken::new());
        let seen = requests.clone();
        let relay = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
            let request = Tapped { headers, body };
            seen.lock().unwrap().push(request.clone());
            if let Some(response) = answer(&request) {
                return response;
            }
            let onward = http_client().request(method, format!("{target}{uri}"));
            match onward.headers(request.headers).body(request.body).send().await {
                Ok(reply) => {
                    (reply.status(), reply.headers().clone(), reply.bytes().await.unwrap()).into_response()
                }
                Err(_) => StatusCode::BAD_GATEWAY.into_response(),
            }
        };
        tokio::spawn(adcp_ledger_http::serve(listener, Router::new().fallback(relay), stop.clone()));
        Self { url, requests, _stop: stop.drop_guard() }
    }

    pub fn requests(&self) -> Vec<Tapped> {
        self.requests.lock().unwrap().clone()
    }
}
