//! The API on a real socket, and a client for it.

use adcp_ledger_core::Ledger;
use adcp_ledger_sandbox::samples;
use reqwest::{Method, RequestBuilder, header::HeaderMap, redirect::Policy};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::{PATIENCE, SELLER, World};

#[derive(Clone)]
pub struct Api {
    pub origin: String,
    pub shutdown: CancellationToken,
    pub client: reqwest::Client,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    /// Null if the text is not JSON.
    pub json: Value,
}

impl Api {
    /// Serves the world's ledger through a handle of its own, as another replica would.
    pub async fn start(world: &World) -> Self {
        Self::serve(world, world.fresh()).await
    }

    pub async fn serve(world: &World, ledger: Ledger) -> Self {
        let (listener, shutdown) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), world.shutdown.child_token());
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let router = adcp_ledger_api::router(ledger, world.directory.clone(), shutdown.clone());
        tokio::spawn(adcp_ledger_api::serve(listener, router, shutdown.clone()));
        Self::at(origin, shutdown)
    }

    /// A client of an API that is being served already.
    pub fn at(origin: String, shutdown: CancellationToken) -> Self {
        let client =
            reqwest::Client::builder().no_proxy().redirect(Policy::none()).timeout(PATIENCE).build().unwrap();
        Self { origin, shutdown, client }
    }

    pub fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.origin))
    }

    pub fn request(&self, who: &str, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, path).bearer_auth(format!("{who}-token"))
    }

    pub async fn get(&self, who: &str, path: &str) -> Answer {
        send(self.request(who, Method::GET, path)).await
    }

    /// Null is no body at all.
    pub async fn post(&self, who: &str, path: &str, body: Value) -> Answer {
        let request = self.request(who, Method::POST, path);
        send(if body.is_null() { request } else { request.json(&body) }).await
    }

    /// `id` may carry a query.
    pub async fn put(&self, who: &str, id: &str, body: &Value) -> Answer {
        send(self.request(who, Method::PUT, &format!("/v1/operations/{id}")).json(body)).await
    }
}

pub async fn send(request: RequestBuilder) -> Answer {
    let response = request.send().await.unwrap();
    let (status, headers) = (response.status().as_u16(), response.headers().clone());
    let text = response.text().await.unwrap();
    Answer { status, headers, json: serde_json::from_str(&text).unwrap_or_default(), text }
}

/// The body that buys `order`.
pub fn order(order: &str) -> Value {
    json!({"seller": SELLER, "natural_key": order, "request": samples::buy(order)})
}

impl Answer {
    /// The JSON, if the status is this.
    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        self.json
    }

    /// The document, if this is a well-formed problem of this status and code.
    #[track_caller]
    pub fn problem(self, status: u16, code: &str) -> Value {
        assert_eq!((self.status, &self.json["code"]), (status, &json!(code)), "{}", self.text);
        assert_eq!(self.headers["content-type"], "application/problem+json");
        assert!(
            self.json["status"] == status
                && self.json["title"].is_string()
                && self.json["detail"].is_string()
        );
        self.json
    }
}

/// One string member of each of a page's items.
pub fn column<'a>(page: &'a Value, member: &str) -> Vec<&'a str> {
    page["items"].as_array().unwrap().iter().map(|item| item[member].as_str().unwrap()).collect()
}
